"""`paceq.run`: a batch on a worker inside this process."""

import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal, TypeVar, Unpack, overload

import dramatiq
from dramatiq import Actor

from paceq import Broker, InvalidInput, JobFailed, Outcome, PaceqError, job
from paceq.batches.definition import BatchOptions
from paceq.batches.inputs import check_items
from paceq.batches.rows import Row
from paceq.context import refuse_to_wait_in_job, running
from paceq.options.declared_limit import check_name, parse_numbers
from paceq.outcome import CANCELLED
from paceq.units import plural
from paceq_worker.runs.code.fingerprint import changed_part, with_known_state, without_state
from paceq_worker.runs.code.reach import fingerprint_of
from paceq_worker.runs.display.terminal import say
from paceq_worker.runs.identity import identity_of
from paceq_worker.runs.journal import Journal, JournalError
from paceq_worker.runs.journals import open_journal
from paceq_worker.runs.loop import RunLoop, new_queue
from paceq_worker.runs.queued import Queued, noting_sends
from paceq_worker.runs.recovery import InputChanged, recover, start_anew
from paceq_worker.runs.sizing import DEFAULT_SLOTS, bound_of
from paceq_worker.worker import Worker

R = TypeVar("R")


class RunOptions(BatchOptions, total=False):
    name: str | None
    restart: bool
    keep_results: bool
    setup: Any
    progress: bool


@overload
def run(
    fn: Callable[..., Coroutine[Any, Any, R]],
    items: Iterable[Any],
    *,
    return_exceptions: Literal[False] = False,
    **options: Unpack[RunOptions],
) -> list[R]: ...
@overload
def run(
    fn: Callable[..., R],
    items: Iterable[Any],
    *,
    return_exceptions: Literal[False] = False,
    **options: Unpack[RunOptions],
) -> list[R]: ...
@overload
def run(
    fn: Callable[..., Any], items: Iterable[Any], *, return_exceptions: bool, **options: Unpack[RunOptions]
) -> list[Any]: ...
def run(
    fn: Callable[..., Any], items: Iterable[Any], *, return_exceptions: bool = False, **options: Unpack[RunOptions]
) -> list[Any]:
    """Call `fn` on each item, on a worker inside this process, and return the values in input order.

    >>> points = paceq.run(geocode, addresses, concurrency=20, rate="50/s", name="addresses")

    `fn` is any function, sync or async, or a job. If an item fails, the others finish, and then `JobFailed` is
    raised with all of them in `.outcomes`; with `return_exceptions`, one stands in the list for each failed item.
    Beside the options of `map`, it takes:

    name            calling again with this name keeps the earlier successes, and runs only the other items
    restart         drops those successes first
    keep_results    keeps them although `fn`, or a value that it reads, has changed; else that raises `InvalidInput`
    setup           a context manager, or a function that returns one, entered once: `paceq.current().resource`
    progress        False writes nothing to standard error
    """
    refuse_to_wait_in_job()
    check_items(items)
    name, restart = options.pop("name", None), options.pop("restart", False)
    keep_results, shown = options.pop("keep_results", False), options.pop("progress", True)
    if restart and keep_results:
        raise InvalidInput("restart=True drops the results that keep_results=True keeps; pass one of them")
    source = None if name is None else "name:" + check_name(name, "name")
    with _job_for(fn, options.pop("setup", None)) as (actor, broker):
        broker.store.open("create")
        with open_journal(identity_of(actor, options), source, None, resume=False) as journal:
            try:
                (start_anew if restart else recover)(journal, broker)
                recording = _recording_code(actor, journal, keep_results) if source else nullcontext()
                with recording, _reporting_queued(journal.id) if shown else nullcontext():
                    rows = _collect(actor, broker, items, journal, shown, options)
                outcomes = [row.decode(broker.signature_of(actor.actor_name)) for row in rows]
            except InputChanged as error:
                raise InvalidInput(f"{error}; pass restart=True to drop the earlier results, or another name") from None
            except BaseException:
                if source is None and journal.is_empty:
                    journal.remove()
                elif source is None and journal.is_on_disk:
                    say(f"paceq: `paceq results {journal.id}` writes what had finished; with name=, a run can resume")
                raise
            if source is None:
                journal.remove()
    return _answer(outcomes, return_exceptions)


@contextmanager
def _recording_code(actor: Actor[Any, Any], journal: Journal, keep_results: bool) -> Iterator[None]:
    """Refuse the successes of other code, and record this code. A value that the run changes is state, not code."""
    state, code = journal.state, fingerprint_of(actor)
    if journal.succeeded and not keep_results and (changed := changed_part(state.code, code)):
        raise InvalidInput(
            f"{changed} has changed since the earlier run of this name, which holds "
            f"{plural(journal.succeeded, 'result')} ({journal.id}); "
            "pass keep_results=True to keep them, or restart=True to run every item again"
        )
    state.code = with_known_state(code, state.code) if journal.extent else code
    try:
        yield
    finally:
        state.code = without_state(state.code, fingerprint_of(actor))
        with suppress(JournalError):  # It must not take the place of the run's values, or of its own error.
            journal.save()


@contextmanager
def _reporting_queued(run_id: str) -> Iterator[None]:
    """At the end, name the jobs that this run's own have queued. The rest of the process may be sending others."""
    queued = Queued()

    def note(name: str, file: str | None, count: int) -> None:
        if (sender := running.get()) and sender.batch == run_id:
            queued.add(name, file, count)

    try:
        with noting_sends(note):
            yield
    finally:
        if lines := queued.report():
            say(*lines)


@contextmanager
def _job_for(fn: Callable[..., Any], setup: Any) -> Iterator[tuple[Actor[Any, Any], Broker]]:
    """A plain function gets a broker of its own, so that it neither replaces a job nor is served by another worker."""
    if isinstance(fn, Actor):
        if setup is not None:
            raise InvalidInput(f"{fn.actor_name} is a job already; give setup= where it is declared")
        if not isinstance(fn.broker, Broker):
            raise InvalidInput(f"{fn.actor_name} belongs to a {type(fn.broker).__name__}; pass its function, .fn")
        yield fn, fn.broker
        return
    broker, chosen = Broker(), dramatiq.broker.global_broker
    own = broker.store
    if isinstance(chosen, Broker):
        broker.store = chosen.store
        for middleware in chosen.middleware:  # the application's own, such as tracing
            if not isinstance(middleware, tuple(map(type, broker.middleware))):
                broker.add_middleware(middleware)
    try:
        yield job(fn, broker=broker, setup=setup), broker
    finally:
        own.close()


class _InProcess:
    error = None

    def __init__(self, worker: Worker, queue: str) -> None:
        self._worker, self.queue, self._stopped = worker, queue, False

    def stop(self, timeout: int | None = None) -> None:
        if not self._stopped:
            self._worker.stop(timeout)
            self._stopped = True


def _collect(
    actor: Actor[Any, Any], broker: Broker, items: Iterable[Any], journal: Journal, shown: bool, options: BatchOptions
) -> list[Row]:
    began, queue, rows = time.monotonic(), new_queue(), list[Row]()
    slots = bound_of(parse_numbers(concurrency=options.get("concurrency")), broker.policy_of(actor.actor_name))
    worker = Worker(broker, concurrency=slots or DEFAULT_SLOTS, queues=[queue], actors=[actor.actor_name])
    workers = _InProcess(worker, queue)
    total = len(items) if isinstance(items, Sized) else None
    run = RunLoop(actor, options, items, journal, workers, total=total, retry=True, shown=shown)
    worker.start()
    try:
        run.run(rows.extend)
    finally:
        workers.stop(0)
    journal.finish(not run.stopped)
    if run.line.was_shown or (shown and run.tally.reused):
        say(f"paceq: {run.tally.headline(time.monotonic() - began)}")
    if shown and run.found_concurrency:
        say(f'concurrency="auto" settled on {run.found_concurrency} at once.')
    if run.stopped == "cancelled" and not run.tally.cancelled:
        raise PaceqError(f"{journal.id} was cancelled")  # ending quietly would pass for the end of the input
    if not run.window.read_all:
        outcomes = [row.decode(broker.signature_of(actor.actor_name)) for row in rows]
        raise JobFailed(next(each for each in outcomes if not each.ok), outcomes)
    return rows


def _answer(outcomes: list[Outcome], return_exceptions: bool) -> list[Any]:
    failed = [each for each in outcomes if each.error]
    if failed and not return_exceptions:
        first = next((each for each in failed if each.error and each.error.type != CANCELLED), failed[0])
        error = JobFailed(first, outcomes)
        if first.error and first.error.traceback:
            error.add_note(first.error.traceback.rstrip())
        raise error
    return [each.value if each.ok else JobFailed(each) for each in outcomes]
