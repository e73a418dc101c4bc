"""Running attempts: sync jobs on threads, async jobs as tasks, by the same steps."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from queue import SimpleQueue
from time import monotonic, sleep
from types import CoroutineType
from typing import Any

from dramatiq.middleware import Interrupt, MiddlewareError, TimeLimitExceeded
from dramatiq.threading import raise_thread_exception

from paceq.context import running
from paceq.errors import InvalidInput
from paceq.options.policy import Arguments
from paceq.store.lease import Lease
from paceq_worker.execution import endings, variables
from paceq_worker.execution.attempt import Attempt
from paceq_worker.execution.event_loop import loop_thread, run_on_loop
from paceq_worker.execution.meaning import NotStarted
from paceq_worker.execution.resources import Resources

log = logging.getLogger("paceq.worker")

_UNSEEN = BaseException()  # ends an attempt of which the middleware has heard nothing


class Runner:
    """Each attempt given to `start` is posted to the lease exactly once, by whoever takes it out of `active`."""

    def __init__(self, lease: Lease, emit: Callable[[str, threading.Thread], None]) -> None:
        self.active: dict[Attempt, bool] = {}
        self.resources = Resources()
        self.on_started: Callable[[Attempt], None] | None = None  # just before the function, on its thread
        self._lease, self._emit = lease, emit
        self._queue: SimpleQueue[Attempt | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._tasks: set[asyncio.Task[None]] = set()  # the loop keeps only weak references
        self._interrupting = threading.Lock()
        self._variables = variables.for_worker()

    def start(self, attempts: list[Attempt], threads_needed: int) -> None:
        self.active.update(dict.fromkeys(attempts, True))
        tasks = []
        for attempt in attempts:
            if attempt.plan.on_loop:
                tasks.append(attempt)
            else:
                self._queue.put(attempt)
        if tasks:
            loop_thread().loop.call_soon_threadsafe(self._create_tasks, tasks)
        while len(self._threads) < threads_needed:
            thread = threading.Thread(
                target=self._variables.copy().run, args=[self._serve], name="paceq-slot", daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:  # the jobs wait for the threads that there are
                log.error("Only %d of %d slots have a thread: %s", len(self._threads), threads_needed, error)
                return
            self._threads.append(thread)

    def close(self, timeout: float) -> None:
        for _ in self._threads:
            self._queue.put(None)
        deadline = monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0, deadline - monotonic()))
        self.resources.close()

    # The steps of an attempt

    def _prepare(self, attempt: Attempt) -> bool:
        """Returns whether the job is to run here."""
        try:
            attempt.decode()
            if not attempt.misrouted:
                return True
            endings.move(attempt)
        except BaseException as error:  # users' code runs here too: an encoder, or a limit's key
            endings.reject(attempt, error)
        self.active.pop(attempt)
        attempt.variables = None
        self._post(attempt)
        return False

    @contextmanager
    def _watching_setup(self, attempt: Attempt, inside: int | asyncio.Task[None] | None) -> Iterator[None]:
        """Let a timeout or a cancel reach a setup that hangs."""
        try:
            attempt.setup_since, attempt.inside = monotonic(), inside
            yield
        finally:
            attempt.inside, attempt.setup_since = None, 0
            if attempt.stopping and isinstance(inside, int):
                self._absorb_interrupt()

    def _begin(self, attempt: Attempt, earliest: float, latest: float) -> Arguments | None:
        """Run the hooks before the function. Returns its arguments, or None if the job goes back unseen."""
        plan = attempt.plan
        variables.copy_decimal_settings()
        unseen = plan.hooks.before and (attempt.stopping or monotonic() > latest)
        if plan.hooks.before and not unseen:
            attempt.announce()
        if earliest:
            # After the hooks: if the allowance left them out, a slow one would make the job miss every permit.
            claim = attempt.claim
            self._lease.lags.append(monotonic() - earliest + claim.received - claim.sent)
        if plan.hooks.before:
            if unseen:
                return None
            if attempt.failed:
                raise endings.Declined("a middleware failed it")
            if options := attempt.options | plan.hooks.unasked | attempt.asked:  # a hook may have set some
                attempt.plan = plan.with_options(options)
        if plan.signature:
            try:
                return plan.signature.restore(attempt.args, attempt.kwargs, attempt.noted)
            except InvalidInput:
                attempt.fail()
                raise
        return attempt.args, attempt.kwargs

    def _end(self, attempt: Attempt, value: Any, error: BaseException | None) -> None:
        if self.active.pop(attempt, False):
            self.decide(attempt, value, error)
        else:
            self._lease.post((attempt,))  # it was given up on, and only now lets go of its slot
        attempt.variables = None  # they refer to the attempt, which would then wait for the garbage collector

    def decide(self, attempt: Attempt, value: Any, error: BaseException | None) -> None:
        try:
            if error is None:
                endings.succeed(attempt, value)
            elif error is _UNSEEN:
                endings.hand_back(attempt)
            else:
                running.set(attempt)  # its setup may have failed, or this may be the watchdog's thread
                with suppress(MiddlewareError):
                    attempt.announce()
                if attempt.stopping is TimeLimitExceeded and isinstance(
                    error, TimeLimitExceeded | asyncio.CancelledError
                ):
                    ran = f"it ran for more than its timeout of {attempt.plan.timeout:g} s"
                    overdue = TimeLimitExceeded(ran if attempt.started else "its setup did not end in time")
                    error = overdue.with_traceback(error.__traceback__)
                endings.fail(attempt, error)
        except BaseException as surprise:  # from a hook, or from an exception that misbehaves
            endings.reject(attempt, surprise)
        self._post(attempt)

    def _post(self, attempt: Attempt) -> None:
        attempt.ended = attempt.ended or monotonic()
        self._lease.post(attempt)

    # On a thread

    def _serve(self) -> None:
        thread = threading.current_thread()
        self._emit("boot", thread)
        get, ident = self._queue.get, threading.get_ident()
        while attempt := get():
            attempt.variables = context = copy_context()
            context.run(self._run, attempt, ident)
            del attempt, context  # or an idle thread would keep its last job's data
        self._emit("shutdown", thread)

    def _run(self, attempt: Attempt, ident: int) -> None:
        if not self._prepare(attempt):
            return None
        plan = attempt.plan
        earliest, latest = attempt.claim.window(attempt.place)
        try:
            if plan.setup is not None:
                with self._watching_setup(attempt, ident):
                    attempt.resource = self.resources.enter(plan.setup)
            if earliest and (early := earliest - monotonic()) > 0:
                sleep(early)
            running.set(attempt)
            arguments = self._begin(attempt, earliest, latest)
            if arguments is None:
                return self._end(attempt, None, _UNSEEN)
            try:
                attempt.inside = ident
                if plan.is_async:
                    value = run_on_loop(self._enter(attempt, latest, arguments))
                else:
                    self._check(attempt, latest)
                    value = plan.function(*arguments[0], **arguments[1])
                    if type(value) is CoroutineType:  # an async function under a plain decorator
                        value = run_on_loop(value)
            finally:
                attempt.inside = None
                if attempt.stopping:
                    self._absorb_interrupt()
        except BaseException as error:
            self._clear_up(attempt, ident)
            return self._end(attempt, None, error)
        if attempt.stopping:
            self._clear_up(attempt, ident)
        return self._end(attempt, value, None)

    def _clear_up(self, attempt: Attempt, ident: int) -> None:
        """A stopped job keeps its slot until what it started has gone. If that takes long, it counts as stuck."""
        if attempt.stopping and attempt.offspring:
            with self._interrupting:  # so that the interrupt cannot be sent only now
                attempt.inside = ident
            attempt.offspring.end()
            attempt.inside = None

    def _absorb_interrupt(self) -> None:
        """An interrupt that was sent as the function returned must land here, and not in the next job."""
        with suppress(Interrupt):
            with self._interrupting:
                pass
            sleep(0)

    # On the loop

    def _create_tasks(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            attempt.variables = self._variables.copy()
            task = asyncio.create_task(self._run_async(attempt), context=attempt.variables)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run_async(self, attempt: Attempt) -> None:
        if not self._prepare(attempt):
            return None
        plan = attempt.plan
        earliest, latest = attempt.claim.window(attempt.place)
        try:
            if plan.setup is not None:
                with self._watching_setup(attempt, asyncio.current_task()):
                    attempt.resource = await self.resources.aenter(plan.setup)
            while earliest and (early := earliest - monotonic()) > 0:  # the loop's timers may fire early
                await asyncio.sleep(early)
            running.set(attempt)
            arguments = self._begin(attempt, earliest, latest)
            if arguments is None:
                return self._end(attempt, None, _UNSEEN)
            try:
                attempt.inside = asyncio.current_task()
                value = await self._enter(attempt, latest, arguments)
            finally:
                if attempt.stopping and attempt.offspring:
                    await attempt.offspring.aend()
                attempt.inside = None
        except BaseException as error:
            return self._end(attempt, None, error)
        return self._end(attempt, value, None)

    # From outside

    def interrupt(self, attempt: Attempt, reason: type[BaseException]) -> None:
        """Tell a job to stop, once. One that has not started never will."""
        with self._interrupting:
            if attempt.stopping:
                return
            # Set before `inside` is read, while the job's thread clears `inside` before it reads this.
            attempt.stopping_since, attempt.stopping = monotonic(), reason
            inside = attempt.inside
            if attempt.offspring:
                attempt.offspring.doom()
            if isinstance(inside, int):
                raise_thread_exception(inside, reason)
            elif inside and attempt.runs:
                inside.get_loop().call_soon_threadsafe(lambda: attempt.inside and inside.cancel())

    def _check(self, attempt: Attempt, latest: float) -> None:
        """The last thing before the function: this is the moment that the promise of a rate is about."""
        now = monotonic()
        if now > latest or attempt.stopping:
            raise NotStarted
        attempt.started = now
        if self.on_started:
            self.on_started(attempt)

    async def _enter(self, attempt: Attempt, latest: float, arguments: Arguments) -> Any:
        self._check(attempt, latest)
        return await attempt.plan.function(*arguments[0], **arguments[1])
