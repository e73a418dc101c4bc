"""`paceq.testing.inline()`: a worker's own steps, taken by whoever sends a job."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Self

import msgspec
from dramatiq import Actor

from paceq.batches.collector import Map
from paceq.batches.definition import BatchOptions
from paceq.batches.writer import BatchWriter
from paceq.broker import Broker
from paceq.errors import PaceqError
from paceq.limits.acquire import held
from paceq.limits.limit import Limit
from paceq.options.declared_limit import check_cost
from paceq.store import Store
from paceq.store.records import Entry, Header, Result, Route
from paceq_worker.execution import endings
from paceq_worker.execution.attempt import Attempt, Ending
from paceq_worker.execution.plan import Plan
from paceq_worker.execution.resources import Resources
from paceq_worker.execution.steps import run_here
from paceq_worker.outcomes import Outcomes

_MOST_TRIES = 100  # with no backoff, a job that is always retried or throttled would spin

_decode = msgspec.msgpack.decode


class Inline:
    """One `inline()` block."""

    def __init__(self, raise_errors: bool) -> None:
        self.resources = Resources()
        self.active: set[Attempt] = set()
        self._raise_errors = raise_errors
        self._stores: dict[Broker, Store] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()

    def store_of(self, broker: Broker) -> Store:
        if broker not in self._stores:
            self._stores[broker] = Outcomes(broker, self)
        return self._stores[broker]

    def replacements(self) -> dict[str, Any]:
        """What would otherwise read the fleet, or use a thread that a test's transaction does not reach."""
        return {
            "paceq.batches.thread_driver.Sender": _Sender,
            "paceq.jobs.map_values": _map,
            "paceq.limits.acquire.Acquisition": _Acquisition,
            "paceq.store.views.job": Outcomes.view_job,
            "paceq.store.views.entry": Outcomes.view_entry,
            "paceq.store.views.batch": Outcomes.view_batch,
            "paceq.inspection.single.unfinished": lambda broker, id, _: broker.store.unfinished(id),
            "paceq.inspection.single.explained": lambda broker, view: broker.store.batch_status(view),
        }

    def run(self, broker: Broker, route: Route, entry: Entry, header: Header | None) -> tuple[Result, Ending]:
        """Make attempts until one is final."""
        policy = broker.policy_of(route.actor)
        if policy is None:
            raise PaceqError(f"inline() cannot run {route.actor}: no such job is declared; import its module")
        plan = Plan(broker, policy, header)
        for tries in range(1, _MOST_TRIES + 1):
            attempt = Attempt.unclaimed(plan, route, entry)
            self.active.add(attempt)
            ending = run_here(attempt, self.resources)
            self.active.remove(attempt)
            if isinstance(ending.error, KeyboardInterrupt):
                raise ending.error
            if ending.kind in ("succeeded", "failed"):
                break
            if tries == _MOST_TRIES:
                ending = endings.rejected(attempt, ending.error or PaceqError(f"it put itself back {tries} times"))
            elif ending.kind == "retry":
                entry = _decode(ending.record, type=Entry)
        return _decode(ending.record, type=Result), ending

    def check(self, result: Result, ending: Ending) -> None:
        if self._raise_errors and result.error:
            raise ending.error or PaceqError(str(result.error))


class _Sender:
    def __init__(self, writer: BatchWriter) -> None:
        self._writer, self.start = writer, writer.open

    def extend(self, items: Iterable[tuple[int, Any]]) -> None:
        for index, item in items:
            self._writer.add(index, item)
            self._writer.flush()

    def seal(self) -> None:
        self._writer.flush("sealed")

    def abandon(self) -> None:
        self._writer.flush("abandoned")


def _map(
    actor: Actor[Any, Any], items: Iterable[Any], window: int, return_exceptions: bool, options: BatchOptions
) -> Iterator[Any]:
    mapping = Map(actor, items, window, return_exceptions, options)
    mapping.writer.open()

    def values() -> Iterator[Any]:
        for index, item in enumerate(items):
            mapping.window.admit(item)
            mapping.writer.add(index, item)
            mapping.writer.flush()
            mapping.collector.look("")
            yield from mapping.next_values()

    return values()


class _Acquisition:
    """Admitted at once."""

    def __init__(self, limit: Limit, *_: Any) -> None:
        self._name = limit.name

    def settle(self, cost: float) -> None:
        check_cost(cost, self._name)

    def __enter__(self) -> Self:
        self._outer = held.get()
        held.set({**self._outer, self._name: self})  # type: ignore[dict-item]
        return self

    def __exit__(self, *_: object) -> None:
        held.set(self._outer)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
