"""What crosses between Python and Lua, as MessagePack. Lua's side of each is named in `lua/`."""

from typing import Any, Literal

from msgspec import Struct

from paceq.outcome import Error

State = Literal["succeeded", "failed", "cancelled"]
Ending = State | Literal["retry", "moved", "returned", "throttled", "released"]
Cause = Literal["stopped", "died", "overdue"]
Action = Literal["cancel", "retry", "delete"]


class Record(Struct, omit_defaults=True):
    """Fields at their default are left out, and so are nil in Lua."""


class Numbers(Record):
    """A limit's bounds: at most `count` of cost in any `period`, and `concurrency` at once."""

    count: float | None = None
    period: float | None = None
    burst: float | None = None
    concurrency: int | None = None
    auto: bool = False


class LimitSpec(Numbers, kw_only=True):
    """A limit as code declares it. A `slotless` use of it spends rate but takes no slot."""

    name: str
    keyed: bool = False
    weighted: bool = False
    slotless: bool = False


class Route(Record):
    """What picks a job's group. `keep` is how long the outcome of a single job that did not succeed stays."""

    queue: str
    actor: str
    priority: float
    keep: float
    limits: list[LimitSpec] = []
    unresolved: bool = False


class Entry(Struct, array_like=True, gc=False):
    """A stored job. `id` is a message id, or an item's index as text; `costs` follow its route's limits."""

    id: str
    attempts: int
    losses: int
    since: float
    refused: float
    costs: list[float]
    payload: bytes


class Result(Struct, array_like=True, gc=False):
    state: State
    attempts: int
    error: Error | None = None
    value: bytes | None = None  # None when the job keeps no result


class Origin(Struct):
    queue: str
    actor: str
    ended: float


class Finished(Struct, array_like=True, gc=False):
    """A stored outcome. The sizes let Lua find its parts; only a single job has an origin."""

    entry_size: int
    entry: Entry
    result: Result
    origin: Origin | None = None
    origin_size: int = 0


class Send(Record):
    """Where a single job goes. `keys` follow the route's limits, with "" for one that has no key."""

    route: Route
    keys: list[str] | None = None
    delay: float | None = None
    unique: str | None = None
    sender: str | None = None  # with `unique`: the id of the job that is sending, which is no twin of this one
    max_pending: int | None = None


class Header(Record):
    """What the items of a batch have in common. Lua stores it unread."""

    name: str
    params: bytes
    options: dict[str, Any]
    limits: list[LimitSpec]
    column: str | None = None


class NewBatch(Record):
    id: str
    name: str
    identity: str
    queue: str
    actor: str
    priority: float
    keep: float
    streamed: bool = False
    max_failures: int | None = None
    max_streak: int | None = None
    on_done: Send | None = None
    run_limit: str | None = None  # the name of a run's own limit, whose overrides go with this batch


class Opened(Struct):
    id: str
    total: int
    digest: str = ""
    sealed: bool = False


class ChunkPart(Record):
    """So many entries of a chunk that share their limit keys."""

    count: int
    keys: list[str] | None = None


class Progress(Struct):
    actor: str
    total: int
    succeeded: int
    failed: int
    cancelled: int
    running: int
    delayed: int
    sealed: bool = False
    ended: bool = False
    abandoned: bool = False
    streamed: bool = False
    requeuing: bool = False
    has_error: bool = False  # some attempt has raised, and the batch's view has its traceback
    stopped: Literal["cancelled", "failures"] | None = None


class Page(Struct):
    progress: Progress
    next: int = 0


class WorkerInfo(Record):
    """Who holds a lease. A `private` one serves only its own queue, which goes with it."""

    host: str
    pid: int
    slots: int
    queues: list[str]
    actors: list[str]
    limits: list[LimitSpec]
    private: bool = False


class Permit(Struct):
    """When a job was let start, by the store's clock, and how much later it might."""

    time: float
    allowance: float


class Timing(Record):
    claimed: float
    seconds: float
    overloaded: bool = False


class Report(Record):
    """The end of one attempt, or of several that succeeded plainly. Its blobs are followed by its sends' entries."""

    lane: str
    ids: list[str]
    ending: Ending
    blobs: int = 0
    keep: float | None = None
    delay: float | None = None
    route: Route | None = None
    keys: list[str] | None = None
    sends: list[Send] | None = None
    abandoned_as: str | None = None  # the job has not stopped, and keeps its slot under this id
    permit: Permit | None = None
    unused: bool = False
    settled: dict[str, float] | None = None
    retry_after: float | None = None
    limit: str | None = None
    runs: list[Timing] | None = None
    error: Error | None = None  # what an item's attempt raised; most reports give only its type


class Requests(Record):
    """What changes among a process's callers of `Limit.acquire`. The entries of those `asked` travel as blobs."""

    asked: list[Send] = []
    withdrawn: list[str] = []
    watched: list[str] = []  # The reply names those of these that have ended.


class Ended(Struct):
    """A request that is no longer in line. It has an error if the store failed it, and none if it was dropped."""

    id: str
    error: Error | None = None


class Grant(Struct):
    """So many claimed entries of one lane. `starts` are offsets from the exchange, if a rate applies."""

    lane: str
    group: str
    count: int
    batch: str | None = None
    keys: list[str] | None = None
    starts: list[float] | None = None
    allowance: float = 0


class Exchanged(Struct):
    lost: bool = False
    time: float = 0
    look_again: float = 0
    grants: list[Grant] = []
    groups: dict[str, Route] = {}
    headers: list[str] = []
    cancels: list[str] = []
    ended: list[Ended] = []
    held_back: bool = False  # The server is full, and jobs wait for room.
