"""Looking at the store: a typed function for each read-only script, and the measures that workers add."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from msgspec import Raw, Struct, msgpack

from paceq.outcome import Error
from paceq.store.connection.connection import Connection
from paceq.store.connection.patience import ONCE
from paceq.store.records import Entry, Finished, LimitSpec, Numbers, Record, WorkerInfo

T = TypeVar("T")


class Scanned(Struct):
    now: float
    cursor: str = "0"
    paused: dict[str, bool] = {}  # queues
    out_of_memory: bool = False  # Some jobs wait for room on a full server.
    failed: int = 0
    after: str | None = None
    names: list[str] = []
    size: int = 0


class LaneGroup(Struct):
    id: str
    queue: str
    actor: str
    limits: list[LimitSpec]
    waiting: int
    delayed: int
    running: int
    turns: int
    alone: bool = False


class BatchView(Struct, gc=False):
    id: str
    name: str
    actor: str
    queue: str
    created: float
    total: int
    waiting: int
    delayed: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    started: float | None = None  # when its first outcome came
    ended: float | None = None
    sealed: bool = False
    streamed: bool = False
    abandoned: bool = False
    stopped: Literal["cancelled", "failures"] | None = None
    max_failures: int | None = None
    max_streak: int | None = None
    first_error: Error | None = None  # only in the view of one batch


class Vitals(Struct, omit_defaults=True):
    number: int
    memory: int
    cpu: float
    lag: float | None = None
    batches: dict[str, float] = {}  # outcomes a second, of late


class WorkerView(WorkerInfo, kw_only=True):
    id: str
    since: float
    heard: float
    running: int
    alive: bool
    vitals: Vitals | None = None


class BucketState(Struct):
    """What one limit, under one key, says to a lane's next job."""

    limit: str
    running: int
    key: str | None = None
    count: float | None = None
    period: float | None = None
    auto: bool = False
    paused: bool = False
    key_paused: bool = False
    slots: int | None = None
    gap: float | None = None
    throttled_until: float = 0
    opens: float = 0


class Lane(Struct):
    id: str
    group: str
    waiting: int
    buckets: list[BucketState]
    batch: str | None = None
    since: float | None = None  # of its next job
    due: float | None = None  # of its first delayed job


class Sample(Struct):
    lanes: list[Lane]
    groups: list[LaneGroup]


class Setting(Numbers):
    paused: bool = False


class HolderView(Struct):
    """Who uses one declaration of a limit, as `holders.lua` tells it. With no `kind`, it is a run that has died."""

    counts: bool
    kind: Literal["worker", "acquire", "batch", "queued"] | None = None
    who: str = ""


class LimitView(Struct):
    name: str
    running: int
    declared: list[LimitSpec]
    holders: list[HolderView] = []  # one for each declaration, if there are several
    numbers: Setting | None = None
    override: Setting | None = None
    used: float = 0
    gap: float | None = None
    throttled_until: float = 0
    level: float | None = None
    keys: dict[str, Setting] = {}
    key_count: int = 0


class JobView(Struct):
    now: float
    lane: str | None = None
    group: LaneGroup | None = None
    attempts: int = 0
    progress: list[float | None] | None = None  # Lua drops a total that is nil
    cancelling: bool = False
    ahead: int | None = None
    due: float | None = None
    worker: str | None = None


class Interval(Struct, omit_defaults=True):
    """Sums over an interval. `ran` and `waited` count attempts by the bin of their time."""

    start: float = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    errors: int = 0
    retries: int = 0
    timeouts: int = 0
    refusals: int = 0
    cost: float = 0
    busy: float = 0  # seconds spent in jobs, those that are still running included
    run_seconds: float = 0
    wait_seconds: float = 0
    ran: dict[int, int] = {}
    waited: dict[int, int] = {}
    # The store sets these: a limit's bounds at the time, and how long a level of concurrency was seen.
    concurrency: float | None = None
    rate: float | None = None
    seconds: float = 0


class Aborted(Struct):
    """So many jobs that the store failed by itself, with this type of error."""

    actor: str
    limits: list[str]
    error: str
    count: int


class Resolution(Struct):
    step: int
    size: int


class Series(Record):
    name: str
    cell: Interval
    pool: str | None = None
    size: int = 0
    limit: str | None = None


def _scan(connection: Connection, script: str, arguments: dict[str, Any], kind: type[T]) -> tuple[Scanned, list[T]]:
    """A record may come twice, if the hash shrinks meanwhile."""
    cursor, found = "0", []
    while True:
        scanned, some = connection.call(script, {**arguments, "cursor": cursor}, Scanned, kind)
        found += some
        if (cursor := scanned.cursor) == "0":
            return scanned, found


def _steps(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def groups(connection: Connection) -> dict[str, LaneGroup]:
    return {group.id: group for group in _scan(connection, "inspect_records", {"table": "groups"}, LaneGroup)[1]}


def unfinished_batches(connection: Connection) -> list[BatchView]:
    return [
        *{each.id: each for each in _scan(connection, "inspect_batches", {"list": "unfinished"}, BatchView)[1]}.values()
    ]


def latest_batches(
    connection: Connection, which: Literal["ended", "failing"], count: int
) -> tuple[list[BatchView], int]:
    """Return up to `count` of them, latest first, and how many there are beyond those."""
    found: dict[str, BatchView] = {}
    start = 0
    while True:
        step = min(100, count - start)
        scanned, some = connection.call(
            "inspect_batches", {"list": which, "start": start, "count": step}, Scanned, BatchView
        )
        found |= {each.id: each for each in some}
        if (start := start + step) >= min(count, scanned.size):
            return [*found.values()], max(0, scanned.size - start)


def workers(connection: Connection) -> tuple[Scanned, list[WorkerView]]:
    scanned, found = _scan(connection, "inspect_records", {"table": "workers"}, WorkerView)
    return scanned, [*{each.id: each for each in found}.values()]


def limits(connection: Connection) -> list[LimitView]:
    return [*{each.name: each for each in _scan(connection, "inspect_limits", {}, LimitView)[1]}.values()]


def sample(
    connection: Connection,
    *,
    lanes: Sequence[str] = (),
    groups: Sequence[str] = (),
    owners: Sequence[str] = (),
    timers: bool = False,
) -> Sample:
    """Read about 32 lanes a call."""
    steps: list[dict[str, Any]] = [{"lanes": lanes, "timers": timers}] if lanes or timers else []
    steps += [{"groups": some} for some in _steps(groups, 32)] + [{"owners": some} for some in _steps(owners, 4)]
    samples = [connection.call("inspect_lanes", step, Sample)[0] for step in steps]
    found = {lane.id: lane for each in samples for lane in each.lanes}
    return Sample([*found.values()], [group for each in samples for group in each.groups])


def batch(
    connection: Connection, name: str, index: int | None = None, failures: int = 0
) -> tuple[BatchView, list[Finished]]:
    arguments = {"name": name, "index": None if index is None else str(index), "failures": failures or None}
    return connection.call("inspect_batch", arguments, BatchView, Finished)


def job(connection: Connection, job_id: str) -> tuple[JobView, list[Finished]]:
    return connection.call("inspect_job", {"id": job_id}, JobView, Finished)


def entry(connection: Connection, job_id: str) -> Entry | None:
    """A single job as it is stored. One that succeeded has no payload."""
    view, found = connection.call("inspect_job", {"id": job_id, "entry": True}, JobView, Raw)
    if not found:
        return None
    return msgpack.decode(found[0], type=Entry) if view.group else msgpack.decode(found[0], type=Finished).entry


def failed(
    connection: Connection, count: int, actor: str | None, within: float | None, after: str | None
) -> tuple[list[Finished], str | None]:
    arguments = {"count": count, "actor": actor, "within": within, "after": after}
    scanned, found = connection.call("inspect_failed", arguments, Scanned, Finished)
    return found, scanned.after


def measured(connection: Connection, pool: str | None = None) -> Scanned:
    """Return the store's time, and the names of a pool's series."""
    return connection.call("inspect_measures", {"pool": pool}, Scanned)[0]


def cells(connection: Connection, series: Sequence[str], fields: list[str]) -> dict[str, list[Interval | None]]:
    found: list[Interval | None] = []
    kind: Any = Interval | None
    for some in _steps(series, max(1, 200 // len(fields))):
        found += connection.call("inspect_measures", {"series": some, "fields": fields}, Scanned, kind)[1]
    return {name: list(row) for name, row in zip(series, _steps(found, len(fields)), strict=True)}


def add_measures(
    connection: Connection, lease: str, vitals: Vitals, at: float, rings: Sequence[Resolution], series: Sequence[Series]
) -> tuple[float, list[Aborted]]:
    """Try once. Return the store's time, and failures that the caller must report next."""
    arguments = {"lease": lease, "vitals": vitals, "at": at, "rings": rings, "series": series}
    scanned, aborted = connection.call("measure", arguments, Scanned, Aborted, patience=ONCE)
    return scanned.now, aborted
