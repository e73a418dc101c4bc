"""An actor's paceq options, checked once, and what they make of each call: its route, keys and costs."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

from dramatiq import Actor

from paceq import values
from paceq.errors import InvalidInput
from paceq.options.binding import Arguments as Arguments
from paceq.options.binding import Bound, bind, parameters_of
from paceq.options.cron import Cron
from paceq.options.declared_limit import DeclaredLimit, check_cost, key_text
from paceq.store.records import LimitSpec, Route
from paceq.units import parse_count, parse_duration
from paceq.values.notes import Note
from paceq.values.signature import Signature

OPTIONS = {"rate", "burst", "concurrency", "limits", "setup", "keep", "unique", "max_pending", "when_full"}
OPTIONS |= {"cron", "timezone", "store_results", "result_ttl"}

DAY = 86400.0
KEEP_FAILED = 14 * DAY  # a job that did not succeed must still be there when someone is back from a holiday


def parse_when_full(choice: Any) -> Literal["raise", "wait"] | float:
    if choice in ("raise", "wait"):
        return choice  # type: ignore[no-any-return]
    return parse_duration(choice, 'when_full, if not "raise" or "wait",')


class Policy:
    """`signature` is given for a `paceq.job`, whose arguments and results go by paceq's table of values."""

    def __init__(self, actor: Actor[Any, Any], signature: Signature | None) -> None:
        options = actor.options
        self.actor, self.signature = actor, signature
        if not (isinstance(actor.priority, int | float) and abs(actor.priority) < 1e15):
            raise InvalidInput(f"priority {actor.priority!r} is not a number; write it like 0 or 10, lowest first")

        named = options.get("limits") or []
        self.limits: list[DeclaredLimit] = [named] if isinstance(named, DeclaredLimit) else list(named)
        if not all(isinstance(limit, DeclaredLimit) for limit in self.limits):
            raise InvalidInput(f"limits={named!r} must be a list of paceq.Limit")
        own = {name: options[name] for name in ("rate", "burst", "concurrency") if options.get(name) is not None}
        if own:
            self.limits.insert(0, DeclaredLimit(actor.actor_name, **own))
        self.specs = self._distinct([limit.spec for limit in self.limits])
        self._keyed, self._weighted = (
            [
                (i, limit.name, self._bound(getattr(limit, part), f"the {part} of limit {limit.name!r}"))
                for i, limit in enumerate(self.limits)
                if getattr(limit, part)
            ]
            for part in ("key", "cost")
        )
        self.varies = bool(self._keyed or self._weighted)

        self.keep = None if options.get("keep") is None else parse_duration(options["keep"], "keep")
        limit = options.get("max_pending")
        self.max_pending = None if limit is None else parse_count(limit, "max_pending")
        self.when_full = parse_when_full(options.get("when_full", "raise"))
        self.unique = options.get("unique") or None
        if not (self.unique is None or self.unique is True or callable(self.unique)):
            raise InvalidInput(f"unique={self.unique!r} must be True, or a function of the job's arguments")
        self._identify = self._bound(self.unique, "unique") if callable(self.unique) else self._by_name
        self.cron = Cron(options["cron"], options.get("timezone", "UTC")) if options.get("cron") else None
        try:
            if self.cron:
                self._parameters.bind()
        except TypeError as error:
            raise InvalidInput(
                f"cron calls {actor.actor_name} with no arguments, but it is {error}; give that a default"
            ) from None
        self._routes: dict[str, Route] = {}

    def _distinct(self, specs: list[LimitSpec]) -> list[LimitSpec]:
        names = [spec.name for spec in specs]
        for name in names:
            if names.count(name) > 1:
                raise InvalidInput(
                    f"job {self.actor.actor_name!r} uses limit {name!r} already; `paceq limit set` changes its numbers"
                )
        return specs

    def route(self, queue: str) -> Route:
        """The route of a single job."""
        if queue not in self._routes:
            self._routes[queue] = self._route(queue, self.specs)
        return self._routes[queue]

    def batch_route(self, queue: str, name: str, own: Sequence[LimitSpec]) -> Route:
        return self._route(queue, self._distinct([*self.specs, *own]) or [LimitSpec(name=f"batch:{name}")])

    def _route(self, queue: str, specs: list[LimitSpec]) -> Route:
        # Every call counts under the job's name, with numbers or without, so that an operator can pause or slow it.
        if all(spec.name != self.actor.actor_name for spec in specs):
            specs = [*specs, LimitSpec(name=self.actor.actor_name)]
        return Route(queue, self.actor.actor_name, self.actor.priority, self.keep or KEEP_FAILED, specs)

    def weigh(self, arguments: Arguments, notes: Sequence[Note] = ()) -> tuple[list[str] | None, list[float]]:
        """Return a call's keys and costs, in the order of the job's limits. `arguments` are as they arrive."""
        if not self.varies:
            return None, []
        arguments = self.signature.restore(*arguments, notes) if self.signature else arguments
        keys, costs = [""] * len(self.limits), [1.0] * len(self.limits)
        for place, _, key in self._keyed:
            keys[place] = key_text(key(arguments))
        for place, name, cost in self._weighted:
            costs[place] = check_cost(cost(arguments), name)
        return keys if self._keyed else None, costs if self._weighted else []

    def unique_key(self, arguments: Arguments, notes: Sequence[Note] = ()) -> str:
        arguments = self.signature.restore(*arguments, notes) if self.signature else arguments
        key = self._identify(arguments)
        text = values.sorted_json(key)
        if notes and self.unique is True:
            # Arguments can differ though their JSON is the same. How each was passed does not count.
            text += b"".join(sorted(values.encode([path[1:], *rest]) for path, *rest in notes))
        return f"{self.actor.actor_name} {hashlib.sha256(text).hexdigest()[:32]}"

    @cached_property
    def _parameters(self) -> inspect.Signature:
        return parameters_of(self.actor.fn)

    def _by_name(self, arguments: Arguments) -> dict[str, Any]:
        return bind(self._parameters, arguments).arguments

    def _bound(self, function: Callable[..., Any], what: str) -> Callable[[Arguments], Any]:
        """Prepare a user's function of the job's arguments. Whatever it raises is an error of that call."""
        bound = Bound(function, self._parameters)

        def apply(arguments: Arguments) -> Any:
            try:
                return bound(arguments)
            except Exception as error:
                raise InvalidInput(f"{what} raised {type(error).__name__}: {values.reason(error)}") from error

        return apply
