"""How the jobs of one actor, or of one batch, are run: worked out once, and not for each of them."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

from dramatiq import Actor
from dramatiq.middleware import ShutdownNotifications, TimeLimit
from dramatiq.results import Results

from paceq.broker import Broker
from paceq.errors import InvalidInput
from paceq.options.policy import DAY, Policy
from paceq.results import ResultBackend
from paceq.store.records import Header, Route
from paceq.units import is_amount
from paceq_worker.execution.hooks import WAKING_OPTIONS, Hooks

M = TypeVar("M")

_TIME_LIMIT = 600_000
_REMEMBERED = 60  # a job that keeps no result is known for this long, so that a repeated send adds nothing
_LONGEST = 36500 * DAY  # stands for "for ever", which Redis does not take as a TTL
_OPTIONS = ("time_limit", "notify_shutdown", "store_results", "result_ttl")


def _function_of(actor: Actor[Any, Any]) -> tuple[Callable[..., Any], bool]:
    """What to call, and whether it is to be awaited."""
    if type(actor).__call__ is not Actor.__call__:
        return actor, inspect.iscoroutinefunction(actor.fn)
    function = actor.fn
    # Dramatiq wraps a coroutine function in one that blocks a thread.
    if getattr(getattr(function, "__code__", None), "co_qualname", "").startswith("async_to_sync."):
        return function.__wrapped__, True  # type: ignore[attr-defined]
    return function, any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _installed(broker: Broker, kind: type[M]) -> M | None:
    return next((each for each in broker.middleware if isinstance(each, kind)), None)


class Plan:
    """It is made on the lease's thread, so a bad option does not raise: it is a `fault`, which fails each job."""

    fault: str | None = None
    described = -math.inf  # when the store was last sent the traceback of an item's error; monotonic

    def __init__(self, broker: Broker, policy: Policy, header: Header | None = None) -> None:
        self.broker, self.policy, self.header, self.signature = broker, policy, header, policy.signature
        self._apply(header.options if header else {})
        self.function, self.is_async = _function_of(policy.actor)
        self.on_loop = self.is_async and not self.hooks.unsafe_on_loop()
        self.setup = policy.actor.options.get("setup")
        self.has_params = header is not None and header.params != b"{}"
        self._variants: dict[tuple[object, ...], Plan] = {}  # shared with each of them

    def with_options(self, given: dict[str, Any]) -> "Plan":
        """The plan for a job whose message has these options."""
        key = (*[repr(given.get(name)) for name in _OPTIONS], *[not given.get(name) for name in WAKING_OPTIONS])
        plan = self._variants.get(key)
        if plan is None:
            plan = copy.copy(self)
            plan._apply(given)
            if plan.fault:
                raise InvalidInput(plan.fault)
            if len(self._variants) < 100:
                self._variants[key] = plan
        return plan

    def _apply(self, given: dict[str, Any]) -> None:
        broker, is_job = self.broker, self.signature is not None
        options = self.policy.actor.options | {name: value for name, value in given.items() if value is not None}
        # As in Dramatiq, an empty one of these on a message leaves the actor's in force.
        options |= {name: True for name in WAKING_OPTIONS if self.policy.actor.options.get(name)}

        limiter, notifier = _installed(broker, TimeLimit), _installed(broker, ShutdownNotifications)
        default = limiter.time_limit if limiter else _TIME_LIMIT if is_job else None
        self.timeout = self._seconds("time_limit", options.get("time_limit") or default) or math.inf
        self.stops_at_shutdown = bool(options.get("notify_shutdown", notifier and notifier.notify_shutdown))

        # A plain actor's result goes where its `Results` middleware says, if it has one.
        results = _installed(broker, Results)
        elsewhere = results is not None and not isinstance(results.backend, ResultBackend)
        asked = options.get("store_results", results and results.store_results)
        self.stores = bool(self.header or (options.get("store_results", True) if is_job else asked and not elsewhere))
        usual = results.result_ttl if results and self.stores and not is_job else None
        stays = self._seconds("result_ttl", options.get("result_ttl") or usual)
        stays = stays or (DAY if is_job else 600 if self.stores else _REMEMBERED)
        self.keep: float | None = None if self.header else min(self.policy.keep or stays, _LONGEST)
        # `Results` would only warn that a value is discarded, which a job's is not.
        self.hooks = Hooks(broker, options, ignored=(Results,) if self.stores and not asked else ())

    def _seconds(self, option: str, milliseconds: Any) -> float | None:
        if not milliseconds:
            return None
        if not (is_amount(milliseconds) or milliseconds in (math.inf, "Infinity")):  # as JSON has it
            self.fault = f"{option}={milliseconds!r} is not a number of milliseconds"
            return None
        return float(milliseconds) / 1000

    def accepts(self, route: Route) -> bool:
        """Whether the job's producer knew every limit that this code puts on it."""
        known = {(spec.name, spec.keyed, spec.weighted) for spec in route.limits}
        return not route.unresolved and all(
            (spec.name, spec.keyed, spec.weighted) in known for spec in self.policy.specs
        )
