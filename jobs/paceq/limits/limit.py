"""`Limit`: a budget that holds across the whole fleet."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from paceq import values
from paceq.context import running
from paceq.errors import InvalidInput, PaceqError
from paceq.store.records import LimitSpec, Numbers
from paceq.units import is_amount, parse_count, parse_rate, parse_timeout

if TYPE_CHECKING:
    from paceq.broker import Broker
    from paceq.limits.acquire import Acquisition

Concurrency = int | Literal["auto"]

_LONGEST_KEY = 200


def parse_numbers(rate: Any = None, burst: Any = None, concurrency: Any = None, prefix: str = "") -> Numbers:
    """`prefix` comes before each setting's name in an error: `--` for a command line."""
    count, period = (None, None) if rate is None else parse_rate(rate, f"{prefix}rate")
    auto = concurrency == "auto"
    return Numbers(
        count,
        period,
        None if burst is None else parse_count(burst, f"{prefix}burst"),
        None if auto or concurrency is None else parse_count(concurrency, f"{prefix}concurrency"),
        auto,
    )


def check_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= 200 or "|" in name or not name.isprintable():
        raise InvalidInput(f"{what} {name!r} cannot be used; write up to 200 printable characters, other than |")
    return name


def key_text(key: Any) -> str:
    """Return a key as it is stored. Text stays as it is. Equal values are one key, and so are 7 and "7"."""
    if isinstance(key, float) and key.is_integer():
        key = int(key)
    if type(key) is int and key.bit_length() <= 64:
        return str(key)
    if not isinstance(key, str):
        key = values.strict(key)
        key = key if isinstance(key, str) else values.sorted_json(key).decode()
    text = values.encodable(key)
    if len(text) > _LONGEST_KEY:
        return f"{text[:100]}...{hashlib.sha256(text.encode()).hexdigest()}"
    return text


def named_limits(names: list[str], actor: str) -> list[str]:
    """Leave out of a job's limits its own name, where that was only added after the others for operators to use."""
    return names[:-1] if len(names) > 1 and names[-1] == actor else names


def check_cost(cost: Any, limit: str) -> float:
    if not is_amount(cost):
        raise InvalidInput(f"limit {limit!r} got the cost {values.brief(cost)}; a cost is a number, 0 or more")
    return float(cost)


class Limit:
    """A budget that everything which names it shares, on every machine.

    `rate` bounds the starts in any window of its period, evenly spaced unless `burst` lets some go together.
    `concurrency` bounds how many run at once; "auto" finds the level past which the callee only gets slower.
    `key` gives each tenant or host a budget of its own, and `cost` makes a job count as more than one start.
    Both take those of the job's arguments that they name, or else its first ones.

    >>> tokens = paceq.Limit("llm-tokens", rate="200000/min", cost=lambda doc: len(doc["text"]) // 4)
    >>> tenant = paceq.Limit("tenant", concurrency=2, key=lambda doc: doc["tenant"])
    >>> @paceq.job(limits=[tokens, tenant])
    ... def summarize(doc): ...
    """

    def __init__(
        self,
        name: str,
        rate: str | None = None,
        burst: int | None = None,
        concurrency: Concurrency | None = None,
        key: Callable[..., Any] | None = None,
        cost: Callable[..., float] | None = None,
        *,
        broker: Broker | None = None,
    ) -> None:
        self.name = check_name(name, "the limit's name")
        for setting, function in {"key": key, "cost": cost}.items():
            if function is not None and not callable(function):
                raise InvalidInput(
                    f"{setting}={function!r} of limit {name!r} must be a function of the job's arguments"
                )
        if burst is not None and rate is None:
            raise InvalidInput(f"burst={burst!r} needs a rate, such as 50/s")
        self.key, self.cost = key, cost
        numbers = msgspec.structs.asdict(parse_numbers(rate, burst, concurrency))
        self.spec = LimitSpec(name=name, keyed=key is not None, weighted=cost is not None, **numbers)
        self._broker = broker
        # Without numbers, this may only be a handle on a limit that other code declares, with keys or without.
        self._has_numbers = rate is not None or concurrency is not None

    def __repr__(self) -> str:
        return f"<Limit {self.name!r}>"

    @property
    def broker(self) -> Broker:
        from paceq.broker import current_broker

        return self._broker or current_broker()

    def settle(self, cost: float) -> None:
        """Inside a job or an `acquire` block: replace the estimated cost by the true one."""
        from paceq.limits.acquire import held

        cost = check_cost(cost, self.name)
        if acquisition := held.get().get(self.name):
            return acquisition.settle(cost)
        context = running.get()
        if context is None or all(spec.name != self.name for spec in context.limits):
            raise PaceqError(f"limit {self.name!r} can be settled only inside a job or acquire() that uses it")
        context.settled = {**(context.settled or {}), self.name: cost}
        return None

    def acquire(self, timeout: float | str | None = None, *, key: Any = None, cost: float = 1) -> Acquisition:
        """Spend this budget from code that is not a job. Raises `TimeoutError` if it is not admitted in time.

        >>> with calls.acquire(timeout=5):  # or `async with`
        ...     call_the_service()
        """
        from paceq.limits.acquire import Acquisition

        if self.spec.keyed and key is None:
            raise InvalidInput(f"limit {self.name!r} has a budget for each key; say which, with acquire(key=...)")
        self._refuse_stray(key)
        return Acquisition(self, parse_timeout(timeout), self._key(key), check_cost(cost, self.name))

    def set(
        self,
        *,
        key: Any = None,
        rate: str | None = None,
        burst: int | None = None,
        concurrency: Concurrency | None = None,
    ) -> None:
        """Override the code's numbers until `reset`, for one key or the whole limit, queued jobs included."""
        numbers = parse_numbers(rate, burst, concurrency)
        if numbers == Numbers():
            raise InvalidInput("nothing to set; give a rate, a burst or a concurrency")
        if self._has_numbers:
            self._refuse_stray(key)
        self.broker.store.control_limit(self.name, self._key(key), numbers=numbers)

    def reset(self, *, key: Any = None) -> None:
        """Go back to the code's numbers."""
        self.broker.store.control_limit(self.name, self._key(key), reset=True)

    def pause(self, *, key: Any = None) -> None:
        """Start nothing more under this limit until `resume`."""
        if self._has_numbers:
            self._refuse_stray(key)
        self.broker.store.control_limit(self.name, self._key(key), paused=True)

    def resume(self, *, key: Any = None) -> None:
        self.broker.store.control_limit(self.name, self._key(key), paused=False)

    def _refuse_stray(self, key: Any) -> None:
        if key is not None and not self.spec.keyed:
            raise InvalidInput(
                f"limit {self.name!r} has no keys, so key={values.brief(key)} is no part of its budget; "
                "leave that out, or declare the limit with key="
            )

    @staticmethod
    def _key(key: Any) -> str | None:
        return None if key is None else key_text(key)
