"""An outcome on its way to a journal or an output, with its JSON left as it was stored."""

from typing import Any

import msgspec

from paceq import values
from paceq.outcome import Error
from paceq.store.records import Finished


class Row(msgspec.Struct, gc=False):
    """One item's outcome. `item` and `value` are single-line JSON; `error` is None on success."""

    index: int
    item: bytes
    value: bytes | None
    error: Error | None
    attempts: int

    @property
    def size(self) -> int:
        """About the bytes that it takes in memory."""
        return 200 + len(self.item) + len(self.value or b"") + (len(self.error.traceback) if self.error else 0)

    def is_for(self, item: Any) -> bool:
        """Whether this is the outcome of an item with the same JSON. Raises `EncodeError` if `item` has none."""
        data = values.encode(item)
        return data == self.item or values.canonical(data) == values.canonical(self.item)


def rows_of(page: list[Finished]) -> list[Row]:
    """The notes that follow an item's JSON were for its worker, and are left out."""
    return [
        Row(int(each.entry.id), each.entry.payload.rstrip(), each.result.value, each.result.error, each.result.attempts)
        for each in page
    ]
