"""Reading a whole table of the store in short steps, so that no call holds Redis for long."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec import Struct

from paceq.store.connection.wire import ScriptArgs
from paceq.store.store import Store


class ScanArgs(ScriptArgs, kw_only=True):
    cursor: str | None = None  # Where the step begins. `scan` sets it.


class Scanned(Struct):
    """The reply to one step of a scan, whose records are attached."""

    now: float  # The store's time.
    cursor: str = "0"  # Where the next step begins, or "0" after the last.


T = TypeVar("T")
S = TypeVar("S", bound=Scanned)


def scan(store: Store, script: str, args: ScanArgs, reply: type[S], kind: type[T]) -> tuple[S, list[T]]:
    """Return the last step's reply, and all the records. One may come twice, if the table shrinks meanwhile."""
    args.cursor, found = "0", []
    while True:
        scanned, some = store.connection.call(script, args, reply, kind)
        found += some
        if scanned.cursor == "0":
            return scanned, found
        args.cursor = scanned.cursor


def steps(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Divide `items` into slices of at most `size`."""
    return (items[start : start + size] for start in range(0, len(items), size))


class TableArgs(ScanArgs):
    """The arguments of `inspect_records`."""

    table: str  # Which records to read: "groups" or "workers".
