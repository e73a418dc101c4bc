"""A process's slots: they turn claims into attempts, and finished attempts into reports."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from dramatiq.middleware import Shutdown

from paceq.broker import Broker
from paceq.store import PAGE
from paceq.store.lease import Claim, Lease, describe
from paceq.store.outgoing import Outgoing
from paceq.store.records import Header, Report, Timing, WorkerInfo
from paceq_worker.execution import offspring
from paceq_worker.execution.attempt import Attempt
from paceq_worker.execution.meaning import Cancelled
from paceq_worker.execution.plan import Plan
from paceq_worker.execution.runner import Runner
from paceq_worker.execution.watchdog import Watchdog
from paceq_worker.services.deadlocks import Deadlocks
from paceq_worker.services.measures import Measurer
from paceq_worker.services.scheduler import Scheduler

log = logging.getLogger("paceq.worker")

_EXCHANGE_BYTES = 8 << 20  # a call too large for the socket's timeout would be repeated for ever


class Slots:
    """Runs the jobs of the actors that `broker` has declared, or of those in `actors`, at most `size` at once.

    It stands where a Dramatiq worker keeps its threads, and so has their `pause`, `resume`, `stop` and `join`.
    """

    def __init__(
        self,
        broker: Broker,
        size: int,
        queues: set[str] | None = None,
        actors: set[str] | None = None,
        lease_id: str | None = None,
    ) -> None:
        broker.bind_jobs()
        self.broker, self.size = broker, size
        self._chosen = actors, queues
        self.lease = Lease(broker.store, self._take_stock(), self, lease_id)
        self.runner = Runner(self.lease, self._emit_thread)
        self.watchdog = Watchdog(self.runner, self.lease)
        self.measurer = Measurer(broker.store, self.lease.id, self.runner.active)
        self.scheduler = Scheduler(broker)
        self.deadlocks = Deadlocks(broker.store, self.lease.id, self.runner.active, lambda: self.size * self.claiming)

        self.busy = 0  # slots, counting jobs that were given up on but still run
        self.ended = 0  # attempts, ever
        self.claiming = True
        self.paused_event = threading.Event()  # set while nothing is claimed and every outcome is committed
        # Called on the lease's thread, so they must be quick.
        self.on_ended: list[Callable[[list[Attempt]], None]] = [self.measurer.observe]

        self._on_threads = 0
        self._abandoned: set[Attempt] = set()
        self._stopped_early: set[Attempt] = set()  # given up on, and heard to have stopped before their outcome came
        self._plans: dict[tuple[str, str | None, int], Plan] = {}
        self._uncommitted = self._stopping = self._finished = self._warned = False

    def _take_stock(self) -> WorkerInfo:
        broker, (actors, queues) = self.broker, self._chosen
        self.policies = {name: policy for name in list(actors or broker.actors) if (policy := broker.policy_of(name))}
        self.queues = sorted(queues or broker.get_declared_queues())
        limits = {repr(spec): spec for policy in self.policies.values() for spec in policy.specs}
        return describe(self.size, self.queues, list(self.policies), [*limits.values()])

    def _on_declared(self) -> None:
        self.lease.update(self._take_stock())
        self.scheduler.follow(self.policies.values(), self.queues)

    @property
    def is_idle(self) -> bool:
        """Whether every job that was claimed has had its outcome committed."""
        return self.busy == len(self._abandoned) and not self._uncommitted

    def start(self) -> None:
        offspring.track()
        self.lease.start()
        self.watchdog.start()
        self.measurer.start()
        self.deadlocks.start()
        self.broker.on_declared.append(self._on_declared)
        self.scheduler.follow(self.policies.values(), self.queues)

    def pause(self) -> None:
        if not self._finished:
            self.claiming = False
            self.paused_event.clear()
            self.lease.post(None)

    def resume(self) -> None:
        if not self._stopping:
            self.claiming = True
            self.paused_event.clear()
            self.lease.post(None)

    def stop(self) -> None:
        """Claim no more, and tell the jobs that asked to hear of a shutdown."""
        if self._stopping or self.lease.is_inherited:
            return
        self._stopping = True
        self.broker.on_declared.remove(self._on_declared)
        self.pause()
        self.scheduler.stop()
        for attempt in list(self.runner.active):
            if attempt.plan.stops_at_shutdown:
                self.runner.interrupt(attempt, Shutdown)

    def join(self, timeout: float | None = None) -> None:
        """After `stop`: wait for running jobs, then hand back the rest. One that will not stop keeps its slot."""
        if self._finished or self.lease.is_inherited:
            return
        self._wind_down(timeout)
        for attempt in list(self.runner.active):
            self.watchdog.abandon(attempt)
        self._close()
        if stuck := [attempt for attempt in self.watchdog.abandoned if attempt.runs]:
            log.warning("%d of the jobs did not stop when told to; each keeps its slot until it does", len(stuck))
            self.lease.release_after(lambda: any(attempt.runs for attempt in stuck))
        else:
            self.lease.release()

    def finish(self, timeout: float | None) -> None:
        """`join`, but the lease stays, for a supervisor to release once this process is really gone."""
        self._wind_down(timeout)
        self._close()

    def wait_until_idle(self, timeout: float | None = None) -> bool:
        """It asks nothing of the store, so an idle worker stops at once even if that is away."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (self.is_idle or self._finished) and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.is_idle

    def _wind_down(self, timeout: float | None) -> None:
        if not self.wait_until_idle(timeout):
            self.lose()
            self.wait_until_idle(0.5)

    def _close(self) -> None:
        self.watchdog.stop()
        self.deadlocks.stop()
        self.lease.stop(0.5 if self.is_idle else 5)
        self.measurer.stop()
        self.runner.close(1 if self.busy == 0 else 0.1)
        self._finished = True
        self.paused_event.set()

    # As the lease's holder

    def outgoing(self, events: list[Any]) -> Outgoing:
        outgoing = Outgoing(progress=self.watchdog.take_progress())
        term, ended = self.lease.term, []
        self._uncommitted = bool(events)  # before `busy` falls
        plain: dict[tuple[str, float | None], list[Attempt]] = {}
        room = _EXCHANGE_BYTES
        for event in events:
            if room <= 0:
                self.lease.post(event)
                continue
            if type(event) is tuple:
                self._let_go(event[0], outgoing)
                continue
            for blob in event.blobs:
                room -= len(blob)
            ended.append(event)
            if event.abandoned and event in self._stopped_early:
                self._stopped_early.remove(event)
                event.abandoned = False
            if event.abandoned:
                self._abandoned.add(event)
            else:
                self.busy -= 1
                self._on_threads -= not event.plan.on_loop
            if event.claim.term != term:
                continue
            if event.ending is None:
                plain.setdefault((event.claim.grant.lane, event.plan.keep), []).append(event)
            else:
                event.clear_exception()  # its traceback holds the attempt, and all the job's locals
                event.ending.abandoned_as = _abandoned_id(event) if event.abandoned else None
                _add(outgoing, event.ending, [event])
        for (lane, keep), attempts in plain.items():
            for start in range(0, len(attempts), PAGE):
                some = attempts[start : start + PAGE]
                _add(outgoing, Report(lane, [each.entry.id for each in some], "succeeded", len(some), keep), some)

        self.ended += len(ended)
        if ended:
            _tell(self.on_ended, ended)
        outgoing.free = self.size - self.busy if self.claiming else 0
        return outgoing

    def _let_go(self, attempt: Attempt, outgoing: Outgoing) -> None:
        if attempt not in self._abandoned:  # it ended while its timeout was being dealt with
            self._stopped_early.add(attempt)
            return
        self.busy -= 1
        self._abandoned.remove(attempt)
        self._on_threads -= not attempt.plan.on_loop
        if attempt.claim.term == self.lease.term:
            outgoing.reports.append(Report(attempt.claim.grant.lane, [_abandoned_id(attempt)], "released"))

    def incoming(self, claims: list[Claim], cancels: list[str]) -> None:
        attempts = []
        for claim in claims:
            plan = self._plan(claim.route.actor, claim.grant.batch, claim.header)
            made = [Attempt(claim, place, entry, plan) for place, entry in enumerate(claim.entries)]
            for attempt in () if plan.accepts(claim.route) else made:
                attempt.misrouted = True
            self._on_threads += 0 if plan.on_loop else len(made)
            attempts += made
        # Before the new ones start: after a cancel and a retry, they are the same jobs, and are to run.
        for attempt in list(self.runner.active) if cancels else ():
            if (attempt.claim.grant.batch or attempt.entry.id) in cancels:
                self.runner.interrupt(attempt, Cancelled)
        if attempts:
            self.busy += len(attempts)
            for attempt in attempts if self._stopping else ():  # claimed as the stop came
                attempt.stopping = Shutdown
            self.runner.start(attempts, self._on_threads)
            self.watchdog.wake()
        self._uncommitted = False
        if not self.claiming and self.is_idle:
            self.paused_event.set()

    def lose(self) -> None:
        for attempt in list(self.runner.active):
            self.runner.interrupt(attempt, Shutdown)

    def _plan(self, actor: str, batch: str | None, header: Header | None) -> Plan:
        key, policy = (actor, batch, len(self.broker.middleware)), self.policies[actor]
        plan = self._plans.get(key)
        if plan is None or plan.policy is not policy:  # an actor can be declared again, and middleware added
            if len(self._plans) > 100:  # each holds its batch's params
                self._plans.clear()
            plan = self._plans[key] = Plan(self.broker, policy, header)
            if plan.is_async and not plan.on_loop and not self._warned:
                self._warned = True
                log.warning(
                    "Async jobs take a thread each, because this middleware may not be safe on an event loop: %s. "
                    "If it never blocks and keeps nothing by thread, give it `loop_safe = True`.",
                    ", ".join(sorted(plan.hooks.unsafe_on_loop())),
                )
        return plan

    def _emit_thread(self, event: str, thread: threading.Thread) -> None:
        emit = self.broker.emit_after if event == "boot" else self.broker.emit_before
        emit(f"worker_thread_{event}", thread)


def _tell(observers: list[Callable[[list[Attempt]], None]], attempts: list[Attempt]) -> None:
    for observe in observers:
        try:
            observe(attempts)
        except Exception:
            log.exception("Unexpected failure in %r.", observe)


def _abandoned_id(attempt: Attempt) -> str:
    """Not the job's own id, since its retry may be claimed by this same process."""
    return f"~{id(attempt)}"


def _add(outgoing: Outgoing, report: Report, attempts: list[Attempt]) -> None:
    if any(spec.auto for spec in attempts[0].claim.route.limits):
        started = [each for each in attempts if each.started]
        report.runs = [Timing(each.claim.time, each.ended - each.started, each.overloaded) for each in started]
    outgoing.reports.append(report)
    for attempt in attempts:
        outgoing.blobs += attempt.blobs
