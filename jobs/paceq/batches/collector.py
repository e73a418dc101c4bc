"""The collecting side of a streamed batch, as both drivers use it: from the store to the window, and on to `map`."""

import time
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from typing import Any

from dramatiq import Actor

from paceq.batches.definition import BatchDefinition, BatchOptions
from paceq.batches.inputs import check_items
from paceq.batches.rows import Row, rows_of
from paceq.batches.window import Window
from paceq.batches.writer import BatchWriter
from paceq.context import refuse_to_wait_in_job
from paceq.errors import JobFailed, NotFound, PaceqError, StoreError
from paceq.result_backend import value_of
from paceq.store import PAGE
from paceq.store.connection.patience import BRIEF, Patience
from paceq.store.constants import PAGE_BYTES
from paceq.store.records import Progress

_MAP_KEEP = 60  # How many seconds the batch of a `map` outlives a caller that was killed.


class Collector:
    """Takes the outcomes of what `writer` stores into `window`.

    When the batch is stopped, by a cancel or by its failures, the collector closes the window. With `read_on` it does
    not, and every further item comes back cancelled. That suits an input which is known to end.

    `keep` is called with each page of new outcomes. The store frees a page only at the next look, so an outcome is
    always in the store or kept.
    """

    def __init__(
        self, writer: BatchWriter, window: Window, *, read_on: bool, keep: Callable[[list[Row]], None] | None = None
    ) -> None:
        self.writer, self.window = writer, window
        self.progress: Progress | None = None  # The store's counts at the last look, or None before the first.
        self.taken: list[str] = []  # The ids in the last page, which the next look frees.
        self._read_on, self._keep = read_on, keep
        self._page_size = 16  # It starts small, since the size of an outcome is not known yet.

    def look(self, address: str, patience: Patience = BRIEF) -> list[Row] | None:
        """Take a page, and return its new outcomes. None means that the caller should wait for a wake-up."""
        writer, window = self.writer, self.window
        stored = writer.stored  # Read before the call, since the writer goes on meanwhile.
        try:
            page, found = writer.store.take_outcomes(writer.name, self.taken, self._page_size, address, patience)
            if page.progress.total < stored:
                raise NotFound
        except NotFound:
            raise StoreError(
                f"batch {writer.name} was deleted, or the store lost it in a restart or failover"
            ) from None
        self.progress = page.progress
        if page.progress.stopped and not self._read_on:
            window.is_open = False
        self.taken = [each.entry.id for each in found]
        if not found:
            if writer.error:
                raise writer.error
            return None if window.expects_outcomes else []

        largest = max([each.entry_size + len(each.result.value or b"") for each in found])
        self._page_size = max(1, min(PAGE, PAGE_BYTES // largest))
        rows = window.receive(rows_of(found))
        if self._keep:
            self._keep(rows)
        return rows

    def delete(self) -> None:
        """Drop the batch. If the store is away, the batch expires by itself."""
        with suppress(PaceqError):
            self.writer.store.control_batch("delete", self.writer.name)


class Map:
    """What `map` and `amap` have in common: their checks, their parts, and what they yield."""

    def __init__(
        self, actor: Actor[Any, Any], items: object, size: int, return_exceptions: bool, options: BatchOptions
    ) -> None:
        refuse_to_wait_in_job()
        check_items(items)
        self.writer = BatchWriter(BatchDefinition(actor, options, streamed=True, keep=_MAP_KEEP))
        self.window = Window(size)
        self.collector = Collector(self.writer, self.window, read_on=isinstance(items, Sized))
        self._return_exceptions = return_exceptions
        self._last_failure: JobFailed | None = None

    def next_values(self) -> Iterator[Any]:
        """Yield the values whose turn has come."""
        signature = self.writer.definition.signature
        for row in self.window.next_rows():
            if row.error is None:
                yield value_of(row.value, None, signature)
                continue
            self._last_failure = JobFailed(row.decode(signature))
            if not self._return_exceptions:
                raise self._last_failure
            yield self._last_failure

    def check_end(self) -> None:
        """Raise if the batch was stopped early, since a quiet end would be taken for the end of the input."""
        if not self.window.read_all:
            raise self._last_failure or PaceqError(f"batch {self.writer.name} was cancelled")


def let_gather(just_read: int, outstanding: int) -> None:
    """Pause after a small page while the workers have plenty to do, so that the next page is larger.

    Otherwise a collector makes a call for each call of a worker. The pause makes `map` 1.15 times as fast.
    """
    if 0 < just_read < PAGE // 2 and outstanding > max(100, 4 * just_read):
        time.sleep(0.01)
