"""What workers tell each other about their jobs that wait for other jobs."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, msgpack

from paceq.store.connection.connection import Connection

_STEP = 250


class Need(Struct, frozen=True, array_like=True):
    """What a job waits for."""

    # A running job's end, by its id; a queued job's start, by its lane; or room in a backlog, by the job's name.
    kind: Literal["job", "lane", "room"]
    name: str


class Waiter(Struct, array_like=True):
    """A running job that cannot go on until one of its `needs` is met."""

    id: str
    actor: str
    waits: tuple[int, ...]  # serial numbers, which tell one long wait from a series of short ones
    holds: set[tuple[str, str | None]]  # the limits, with their keys, of which it has a slot
    needs: set[Need]


class Waiting(Struct):
    """One worker's waiters, as they were at `time` by the store's clock."""

    lease: str
    time: float
    slots: int  # 0 if it has stopped claiming
    waiters: list[Waiter]


class _Reply(Struct):
    now: float
    lanes: list[str] = []


def queued(connection: Connection, ids: Sequence[str]) -> tuple[float, dict[str, str]]:
    """Return the store's time, and the lanes of those of these jobs that are waiting or delayed."""
    replies = [
        connection.call("inspect_queued", {"ids": ids[start : start + _STEP]}, _Reply)[0]
        for start in range(0, len(ids) or 1, _STEP)
    ]
    lanes = [lane for reply in replies for lane in reply.lanes]
    return replies[0].now, {id: lane for id, lane in zip(ids, lanes, strict=True) if lane}


def share(connection: Connection, lease: str, own: Waiting | None) -> list[Waiting]:
    """Publish a worker's waiters and return every worker's; or, with None, withdraw them."""
    return connection.call(
        "share_waits", {"lease": lease}, _Reply, Waiting, blobs=[msgpack.encode(own)] if own else []
    )[1]
