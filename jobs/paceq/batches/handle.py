"""`Batch`: a submitted batch, from anywhere."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dramatiq import Actor, Message

from paceq.batches.feed import BatchOptions, Feed
from paceq.batches.inputs import check_items
from paceq.batches.stream import let_gather
from paceq.broker import Broker, current_broker
from paceq.context import refuse_to_wait_in_job
from paceq.errors import Expired, Incomplete, InvalidInput, JobFailed, NotFound, StoreError
from paceq.outcome import Outcome
from paceq.results import outcome_of
from paceq.store import PAGE
from paceq.store.connection.patience import BRIEF, FOREVER, Patience
from paceq.store.records import Finished, Page, Progress
from paceq.units import parse_count, parse_timeout

if TYPE_CHECKING:
    from paceq.inspection import BatchStatus


class Batch:
    """A handle on a batch in the store. `Batch(id)` reopens one from any process.

    >>> batch = lookup.submit(addresses)
    >>> for outcome in paceq.Batch(batch.id).outcomes():
    ...     print(outcome.index, outcome.value if outcome.ok else outcome.error)
    """

    def __init__(self, id: str, broker: Broker | None = None) -> None:
        if not isinstance(id, str):
            raise InvalidInput(f"a batch's id is text, such as batch.id, and not a {type(id).__name__}")
        self.id = id
        self.broker = broker or current_broker()
        self.progress: Progress | None = None  # as of the last read
        self._stored = 0

    def __repr__(self) -> str:
        return f"Batch({self.id!r})"

    def outcomes(self, start: int = 0) -> Iterator[Outcome]:
        """Yield each item's outcome in input order, as it comes. A failed item does not raise."""
        for page in self.pages(start):
            assert self.progress
            signature = self.broker.signature_of(self.progress.actor)
            for finished in page:
                yield outcome_of(finished, signature)

    def values(self) -> Iterator[Any]:
        """Yield each item's value in input order. Raises `JobFailed` at the first that has none."""
        for outcome in self.outcomes():
            if not outcome.ok:
                raise JobFailed(outcome)
            yield outcome.value

    def pages(
        self, start: int = 0, *, wait: bool = True, failed_only: bool = False, tick: float | None = None
    ) -> Iterator[list[Finished]]:
        """Yield outcomes as stored, many at a time. Without `wait`, items that have none yet are skipped.

        With `tick`, an empty page comes after that many seconds of waiting.
        """
        index = parse_count(start, "start", least=0)
        while True:

            def look(address: str | None, index: int = index) -> tuple[Page, list[Finished]] | None:
                patience = FOREVER if address else BRIEF
                page, found = self._read(index, PAGE, address, patience, failed_only=failed_only, skip_pending=not wait)
                if page.next > index or not wait or self._is_over(index):
                    return page, found
                refuse_to_wait_in_job()
                return None

            answer = self.broker.store.inbox.wait(f"{self.id} {index}", look, tick) if wait else look(None)
            if answer is None:
                yield []
            elif answer[0].next > index:
                count, index = answer[0].next - index, answer[0].next
                yield answer[1]
                let_gather(count, self._stored - index)
            else:
                return

    def wait(self, timeout: float | str | None = None) -> None:
        """Return once every item has an outcome. Raises `TimeoutError` if that takes longer than `timeout`."""
        timeout = parse_timeout(timeout)

        def look(address: str) -> bool | None:
            progress = self._read(0, 0, address, FOREVER if timeout is None else BRIEF)[0].progress
            if self._is_over(progress.succeeded + progress.failed + progress.cancelled) and not progress.requeuing:
                return True
            refuse_to_wait_in_job()
            return None

        if not self.broker.store.inbox.wait(f"{self.id} end", look, timeout):
            raise TimeoutError(f"batch {self.id!r} did not end within {timeout} s")

    def status(self) -> BatchStatus:
        """Return how far the batch is, the time left, and what it is waiting for."""
        from paceq.inspection import Inspector

        return Inspector(self.broker).batch(self.id)

    def cancel(self) -> int:
        """Stop what has not finished. Returns how many items that was."""
        return self.broker.store.control_batch("cancel", self.id)

    def retry(self) -> int:
        """Queue the items that failed or were cancelled again. Returns how many."""
        return self.broker.store.control_batch("retry", self.id)

    def delete(self) -> None:
        """Cancel the batch and drop it, results and all."""
        self.broker.store.control_batch("delete", self.id)

    def _read(
        self, start: int, count: int, address: str | None, patience: Patience, **which: bool
    ) -> tuple[Page, list[Finished]]:
        try:
            page, found = self.broker.store.read_batch(self.id, start, count, address, patience, **which)
            if page.progress.total < self._stored:
                raise NotFound
        except NotFound as error:
            # Deleting and expiring both leave a mark.
            if isinstance(error, Expired) or not (self._stored or self.progress):
                raise
            raise StoreError(f"the store lost batch {self.id!r}, or part of it, in a restart or failover") from None
        self.progress, self._stored = page.progress, page.progress.total
        return page, found

    def _is_over(self, seen: int) -> bool:
        """Whether nothing comes after so many outcomes."""
        progress = self.progress
        assert progress
        if progress.streamed:
            raise NotFound(f"batch {self.id!r} belongs to a run or a map, which collects its results itself")
        if seen < progress.total:
            if progress.ended:
                raise StoreError(f"the store lost outcomes of batch {self.id!r}")
            return False
        if progress.abandoned:
            raise Incomplete(
                f"the submit of batch {self.id!r} stopped after {progress.total} items; "
                "if it has a name, submit it again to complete it"
            )
        return progress.sealed


def submit(
    actor: Actor[Any, Any], items: Iterable[Any], name: str | None, on_done: Message[Any] | None, options: BatchOptions
) -> Batch:
    check_items(items)
    feed = Feed(actor, options, name=name, on_done=on_done)
    numbered = enumerate(items)
    feed.open()
    try:
        feed.extend(numbered)
    except BaseException as error:
        feed.abandon()
        note_what_runs(error, feed)
        raise
    feed.seal()
    return batch_of(feed, actor)


def note_what_runs(error: BaseException, feed: Feed) -> None:
    if error is not feed.error:
        error.add_note(f"the {feed.stored} items before that are stored as batch {feed.name}, and will run")


def batch_of(feed: Feed, actor: Actor[Any, Any]) -> Batch:
    """A handle that knows how many items were stored, and so notices if the store loses some."""
    batch = Batch(feed.name, actor.broker)  # type: ignore[arg-type]
    batch._stored = feed.stored
    batch.broker.note_sent(actor.actor_name, feed.stored)
    return batch
