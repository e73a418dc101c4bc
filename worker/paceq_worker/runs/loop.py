"""The loop behind `paceq run` and `paceq.run`: each outcome goes to the journal first, and then to the output."""

import secrets
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from dramatiq import Actor

from paceq.batches.feed import BatchOptions, Feed
from paceq.batches.inputs import is_tied_to_caller
from paceq.batches.stream import Stream
from paceq.broker import Broker
from paceq.errors import PaceqError, StoreError
from paceq.options.policy import DAY
from paceq_worker.runs.display.progress import ProgressLine
from paceq_worker.runs.display.summary import Tally
from paceq_worker.runs.journal import PAGE_BYTES, Journal
from paceq_worker.runs.recovery import earlier_outcome
from paceq_worker.runs.row import Row, rows_of

_ORPHANED = 7 * DAY  # how long the batch of a killed run waits for a resume
_TICK = 0.1


class Workers(Protocol):
    @property
    def error(self) -> object: ...

    def stop(self) -> object:
        """Claim no more, and return once running jobs have finished or been handed back."""


class Run:
    """Runs the `items` that `journal`, locked and loaded, has no outcome for, on `workers` that serve `queue`.

    `total` is how many items there are, where that is known. Then every item gets a row, even in a run that was
    stopped early; otherwise such a run reads no further. With `retry`, items that had failed run again.
    """

    def __init__(
        self,
        actor: Actor[Any, Any],
        options: BatchOptions,
        items: Iterable[Any],
        journal: Journal,
        workers: Workers,
        meter: ProgressLine,
        *,
        queue: str,
        total: int | None,
        window: int,
        ordered: bool = True,
        retry: bool = False,
    ) -> None:
        limit = journal.state.limit or journal.id  # It outlasts the batch, so the rate's window carries over.
        feed = Feed(actor, options, name=journal.id, streamed=True, keep=_ORPHANED, queue=queue, limit_name=limit)
        self.stream = Stream(
            feed, self._unanswered(items), window, read_on=total is not None, tied=is_tied_to_caller(items)
        )
        self.tally = Tally()
        self.found_concurrency: int | None = None  # by "auto"
        self._journal, self._workers, self._meter = journal, workers, meter
        self._queue, self._total, self._ordered, self._retry = queue, total, ordered, retry

        self._broker: Broker = actor.broker  # type: ignore[assignment]
        self._auto = [spec.name for spec in feed.policy.specs if spec.auto]
        self._auto += [options.get("share") or limit] if options.get("concurrency") == "auto" else []
        self._auto_due = 0.0

        self._seen = 0  # items read
        self._sent: deque[int] = deque()  # of those, the ones that went to the store, from `_next` on
        self._next = 0  # the first item that the output has not passed
        self._early: dict[int, Row] = {}
        self._interrupted = False
        self._stopping = threading.Thread(target=workers.stop, name="paceq-stop", daemon=True)
        self._stop_once = threading.Lock()

    @property
    def stopped(self) -> str | None:
        """Why the run ended early, if it did: "cancelled" or "failures"."""
        progress = self.stream.progress
        return progress.stopped if progress and (self.tally.cancelled or not self.stream.read_all) else None

    def pump(self, write: Callable[[list[Row]], None], signals: Iterable[int] = (signal.SIGINT,)) -> None:
        """Return once `write` has had every row. After a signal or an error, running jobs finish and are kept."""
        state = self._journal.state
        state.queue, state.total = self._queue, self._total
        state.finished = state.spent = False
        self._journal.save()
        with self._catching(signals), self.stream, self._meter:
            try:
                self._deliver(write)
            except Exception as error:
                self._stop_workers()
                # Another take would free what the journal could not keep. That stays in the batch, for a resume.
                if not isinstance(error, StoreError):
                    with suppress(PaceqError):
                        self._drain()
                self._stopping.join()
                raise
            if self._interrupted:
                self._meter.say("Stopping: running jobs finish, and are kept. Interrupt again to stop at once.")
                self._drain()
                raise KeyboardInterrupt
            state.total = self._seen if self.stream.read_all else self._total
            self._forget_batch()

    def rows_at_hand(self) -> Iterator[Row]:
        """After `pump` has failed: the outcomes that it had but did not write, in order, with gaps for the others."""
        seen, sent = self._seen, set(self._sent)
        for index in range(self._next, seen):
            if row := self._early.get(index) if index in sent else self._journal.get(index):
                yield row

    def _unanswered(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Runs on the input's thread."""
        journal = self._journal
        for index, item in enumerate(items):
            row = earlier_outcome(journal, index, item) if index < journal.extent else None
            if row is None or (row.error and self._retry):
                self._sent.append(index)
                self._seen = index + 1
                yield index, item
            else:
                self._seen = index + 1

    def _deliver(self, write: Callable[[list[Row]], None]) -> None:
        def emit(rows: list[Row]) -> None:
            self.tally.add(rows)
            self._meter.make_room()
            write(rows)

        more = False
        while not self._interrupted:
            if error := self._workers.error:
                raise error if isinstance(error, Exception) else PaceqError(error)
            rows = self._take(0 if more else _TICK)
            if self._ordered:
                self._early.update((row.index, row) for row in rows)
            elif rows:
                emit(rows)
                self.stream.release(len(rows))
            more = self._advance(emit)
            self._show()
            if rows and self._auto and time.monotonic() > self._auto_due:
                self._note_auto_level()
            if not more and self.stream.done:
                while self._advance(emit):  # the input's thread may have read on meanwhile
                    pass
                return

    def _take(self, timeout: float) -> list[Row]:
        rows = rows_of(self.stream.take(timeout))
        self._journal.append(rows)
        return rows

    def _advance(self, emit: Callable[[list[Row]], None]) -> bool:
        """Pass on what is next in input order. Returns whether there may be more of that already."""
        seen, sent, early, index = self._seen, self._sent, self._early, self._next
        rows, fresh, room = [], 0, PAGE_BYTES
        while index < seen and room > 0:
            if not sent or sent[0] != index:
                row = self._journal.get(index)
                assert row
                rows.append(row)
                room -= row.size
            elif index in early:
                rows.append(early.pop(sent.popleft()))
                fresh += 1
            elif self._ordered:
                break
            else:
                sent.popleft()
            index += 1
        self._next = index
        if rows:
            self.tally.reused += len(rows) - fresh
            emit(rows)
            self.stream.release(fresh)
        return room <= 0

    def _show(self) -> None:
        self._meter.show_first_error(self.stream.progress)
        if not (self._meter.is_due() and (progress := self.stream.progress)):
            return
        stream, held_by = self.stream, None
        ended = progress.succeeded + progress.failed + progress.cancelled
        if ended + progress.running + progress.delayed >= stream.read and not stream.read_all:
            if stream.read - stream.released < stream.window:
                held_by = "the input"
            else:
                held_by = f"slow item {self._next}" if self._early else "a full window"
        total = self._seen if stream.read_all else self._total
        self._meter.show(progress, total, self._seen - stream.read, held_by)

    def _note_auto_level(self) -> None:
        from paceq_worker.runs.display.causes import auto_level

        self.found_concurrency = auto_level(self._broker, self._auto) or self.found_concurrency
        self._auto_due = time.monotonic() + 0.5

    def _drain(self) -> None:
        while self._stopping.is_alive():
            if not self._take(_TICK):
                time.sleep(0.01)  # `take` does not wait once the batch is over
        while self._take(0):
            pass
        self._forget_batch()

    def _forget_batch(self) -> None:
        self.stream.feed.stop()
        self.stream.delete()
        self._journal.state.queue = None
        self._journal.save()

    def _stop_workers(self) -> None:
        if self._stop_once.acquire(blocking=False):
            self._stopping.start()

    @contextmanager
    def _catching(self, signals: Iterable[int]) -> Iterator[None]:
        """Keep the first signal from landing between taking an outcome and writing it down."""

        def interrupt(*_: object) -> None:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
            self._stop_workers()  # here, since the loop may be blocked on its output

        can_catch = threading.current_thread() is threading.main_thread()
        heeded = [each for each in signals if can_catch and signal.getsignal(each) not in (signal.SIG_IGN, None)]
        before = {each: signal.signal(each, interrupt) for each in heeded}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)


def new_queue() -> str:
    """A queue that only this run's workers serve."""
    return f"run-{secrets.token_hex(6)}"


def identity_of(actor: Actor[Any, Any], options: BatchOptions, *more: Any) -> list[Any]:
    """What, beside its input, makes a run the same run: not its code, limits or output."""
    return [actor.actor_name, dict(options.get("params") or {}), options.get("column"), *more]
