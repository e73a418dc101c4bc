"""The window of a streamed batch: which items are in flight, and which outcomes come next. It does no I/O.

An item goes through four steps:

    admit       it was read from the input, and is to be stored
    receive     its outcome came from the store, in any order
    next_rows   its outcome is given to the caller, in input order
    release     the caller is done with it

The window is full when `size` items are between the first step and the last. That bounds the memory of the caller
and of the store alike, however long the input is.

An item that has an earlier outcome skips those steps. It takes no room, and its row is read back when its turn comes.

One thread may call `admit` while another calls the rest. There is no lock, so the order of the lines in `admit`
matters.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

from paceq.batches.rows import Row
from paceq.units import parse_count

WINDOW = 10_000  # The default size, in items.
_EARLIER_BYTES = 1 << 20  # About how much of the earlier outcomes one call of `next_rows` reads back.


class EarlierOutcomes(Protocol):
    """Where a window looks an item up before it lets it run."""

    def has(self, index: int, item: Any) -> bool:
        """Whether the item has an outcome that stands, so that it need not run."""

    def get(self, index: int) -> Row:
        """Return the outcome of an item for which `has` was true."""


class Window:
    """Without `ordered`, each new outcome is given as soon as it is received."""

    def __init__(self, size: int, *, ordered: bool = True, earlier: EarlierOutcomes | None = None) -> None:
        self.size = parse_count(size, "window")
        self.is_open = True  # Whether more items may be admitted. The driver or the collector clears it.
        self.read_all = False  # Set by the driver when the input has ended by itself.
        self.input_error: BaseException | None = None  # Set by the driver if the input raised.
        self.read = 0  # How many items were read, which is also the next item's index.
        self.admitted = 0  # How many of those were to be stored.
        self.reused = 0  # How many earlier outcomes were given.
        self.next_index = 0  # The first item whose turn to be given has not passed.
        self.has_more = False  # Whether the last `next_rows` left earlier outcomes that it could have given.
        self._ordered, self._earlier = ordered, earlier
        self._given = self._released = 0  # Of the admitted items.
        self._in_line: deque[int] = deque()  # The admitted items from `next_index` on.
        self._pending: set[int] = set()  # The admitted items whose outcome has not been received.
        self._received: dict[int, Row] = {}  # The outcomes that were received and not yet given.

    @property
    def is_full(self) -> bool:
        return self.admitted - self._released >= self.size

    @property
    def pending(self) -> int:
        """How many items are waiting for an outcome from the store."""
        return len(self._pending)

    @property
    def expects_outcomes(self) -> bool:
        """Whether the store has, or will have, an outcome that was not received."""
        return self.is_open or bool(self._pending)

    @property
    def is_held_up(self) -> bool:
        """Whether outcomes are waiting for that of a slower item, `next_index`."""
        return bool(self._received)

    def is_done(self) -> bool:
        """Whether every outcome has been given. Only then is an error of the input raised."""
        done = not self.expects_outcomes and not self._received and self.next_index >= self.read
        if done and self.input_error:
            raise self.input_error
        return done

    def admit(self, item: Any) -> int | None:
        """Take the input's next item. Returns its index, or None if it has an outcome or the window has closed."""
        index = self.read
        if self._earlier and self._earlier.has(index, item):
            self.read = index + 1
            return None
        # The item counts as pending before the check, so that a collector that closes the window cannot miss it.
        self._pending.add(index)
        if not self.is_open:
            self._pending.discard(index)
            return None
        # It is in line before it counts as read, or `next_rows` would take it for one that has an earlier outcome.
        self._in_line.append(index)
        self.admitted += 1
        self.read = index + 1
        return index

    def receive(self, rows: list[Row]) -> list[Row]:
        """Take outcomes from the store, and return the new ones. After a failover, a store can give one twice."""
        new = {row.index: row for row in rows if row.index in self._pending}
        self._received.update(new)
        self._pending.difference_update(new)
        return list(new.values())

    def next_rows(self) -> list[Row]:
        """Return the outcomes whose turn has come, which may be none."""
        read, in_line, received, index = self.read, self._in_line, self._received, self.next_index
        rows, reused, room = list[Row](), 0, _EARLIER_BYTES
        if not self._ordered:
            rows += received.values()
            received.clear()
        while index < read and room > 0:
            if not in_line or in_line[0] != index:
                assert self._earlier
                rows.append(row := self._earlier.get(index))
                reused += 1
                room -= row.size
            elif index in received:
                rows.append(received.pop(in_line.popleft()))
            elif self._ordered:
                break
            else:
                in_line.popleft()
            index += 1
        self.next_index, self.has_more = index, room <= 0
        self.reused += reused
        self._given += len(rows) - reused
        return rows

    def release(self) -> None:
        """Free the room of every outcome that was given."""
        self._released = self._given

    def rows_at_hand(self) -> Iterator[Row]:
        """For a caller that must give up: the outcomes that were not given, in order, with gaps for the missing."""
        read, in_line = self.read, set(self._in_line)
        for index in range(self.next_index, read):
            if index in self._received:
                yield self._received[index]
            elif index not in in_line and self._earlier:
                yield self._earlier.get(index)
