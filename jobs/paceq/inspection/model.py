"""What an inspection returns. Durations are seconds, and moments are Unix times by the store's clock.

Names, keys, items and errors are users' text, as it came: whoever shows them must escape them.
"""

from typing import Any, Literal

from msgspec import Struct, field

from paceq.outcome import Error

Kind = Literal[
    "stopped",  # after too many failures
    "cancelled",
    "incomplete",  # its submit died
    "paused",
    "no_worker",
    "throttled",
    "concurrency",
    "rate",
    "key",  # a key is at its concurrency
    "slots",
    "alone",  # suspected of killing its process
    "memory",  # the store is full
    "delayed",
    "input",
    "ready",  # nothing is in the way
]


class Reason(Struct, frozen=True):
    """One thing that jobs wait for, and what would change it. `until` is when it ends by itself."""

    kind: Kind
    text: str
    remedy: str = ""
    limit: str | None = None
    key: str | None = None
    until: float | None = None

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}" if self.remedy else self.text


class Explained(Struct, kw_only=True):
    """`reasons` come weightiest first, and `waiting_for` is the first in words, or None if nothing waits."""

    reasons: list[Reason] = []
    waiting_for: str | None = None

    def __post_init__(self) -> None:
        self.waiting_for = str(self.reasons[0]) if self.reasons else None


class Times(Struct):
    """A distribution of durations. Percentiles are within 10%, and None if `count` is 0."""

    count: int = 0
    sum: float = 0
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


class Measures(Struct):
    """What happened in the `seconds` from `start`."""

    start: float = 0
    seconds: float = 0
    succeeded: int = 0
    failed: int = 0  # for good
    cancelled: int = 0
    errors: int = 0  # attempts that raised, whether retried or not, and jobs that the store failed
    retries: int = 0
    timeouts: int = 0
    refusals: int = 0
    throughput: float = 0  # successes a second
    running: float = 0  # at once, on average
    spent: float = 0  # starts a second, or cost for a limit that has costs
    waited: Times = field(default_factory=Times)  # from being due to the first attempt
    ran: Times = field(default_factory=Times)
    concurrency_bound: float | None = None  # for a limit: its bounds then, which are each key's if it has keys
    rate_bound: float | None = None  # a second, like `spent`


class Level(Struct):
    """How the work went during the `seconds` in which about `concurrency` jobs ran at once."""

    concurrency: float
    throughput: float
    p50: float | None
    p95: float | None
    seconds: float


class History(Struct):
    """`points` are `step` seconds each, oldest first and with no gaps. `levels` cover up to a day."""

    step: int
    points: list[Measures]
    summary: Measures
    levels: list[Level]


class Totals(Struct):
    """Counts that only grow, until a job or limit has been idle for a day. Batches' own limits are left out."""

    jobs: dict[str, Measures]
    limits: dict[str, Measures]


class Backlog(Explained, kw_only=True):
    """Unfinished jobs, batches' items included. `oldest` is an age, taken from a sample if there are many keys."""

    waiting: int = 0
    delayed: int = 0
    running: int = 0
    oldest: float | None = None


class QueueStatus(Backlog):
    name: str
    paused: bool
    workers: int


class ActorStatus(Backlog):
    """All the calls of one job. `recent` is the last minute."""

    name: str
    workers: int
    recent: Measures


class BatchStatus(Backlog):
    """`total` still grows until the batch is `sealed`. `eta` is the seconds left for those, if that can be told."""

    id: str
    actor: str
    queue: str
    state: Literal["waiting", "running", "succeeded", "failed", "stopped", "cancelled", "incomplete"]
    total: int
    succeeded: int
    failed: int
    cancelled: int
    sealed: bool
    streamed: bool  # it belongs to a run or a map
    created: float
    ended: float | None
    throughput: float | None
    eta: float | None


class Bounds(Struct):
    """A limit's numbers. `rate` is `count` in any `period`, as a user writes it."""

    rate: str | None = None
    count: float | None = None
    period: float | None = None
    burst: float | None = None
    concurrency: int | Literal["auto"] | None = None
    paused: bool = False

    def __str__(self) -> str:
        parts = [
            self.rate,
            self.burst and self.burst > 1 and f"burst {self.burst:g}",
            self.concurrency and ("auto concurrency" if self.concurrency == "auto" else f"{self.concurrency} at once"),
            self.paused and "paused",
        ]
        return ", ".join(part for part in parts if part) or "no bound"


class Holder(Struct):
    """Who declares a limit with these `bounds`, and whether they count. `who` is one example, in words."""

    bounds: Bounds
    who: str
    counts: bool

    def __str__(self) -> str:
        if self.counts:
            return f"{self.bounds} is held by {self.who}"
        return f"{self.bounds} does not count: only {self.who} carry it"


class LimitStatus(Backlog):
    name: str
    bounds: Bounds  # in force; each key's, if `keyed`
    source: Literal["code", "override"]
    declared: list[Bounds]  # the declarations that count, of which the strictest holds. Empty: perhaps a typo
    holders: list[Holder]  # of every declaration, if there are several
    override: Bounds | None
    keyed: bool
    used: float | None  # of `bounds.count`, in the window that ends now; None without a rate, or with keys
    learned_rate: float | None  # a second, while refusals keep it below the declared one
    auto_level: int | None
    throttled_until: float | None
    key_overrides: dict[str, Bounds]  # at most 50 of `key_override_count`
    key_override_count: int
    blocked_keys: list[Reason]  # a sample
    recent: Measures


class WorkerStatus(Struct):
    """One process. `memory` is bytes, `cpu` a share of one core, and `loop_lag` None if it has no event loop."""

    id: str
    host: str
    pid: int
    slots: int
    running: int
    queues: list[str]
    actors: list[str]
    started: float
    heard: float
    alive: bool
    memory: int | None
    cpu: float | None
    loop_lag: float | None


class StoreStatus(Struct):
    location: str  # with no password
    namespace: str
    time: float


class Overview(Struct):
    store: StoreStatus
    batches: list[BatchStatus]  # every unfinished one, oldest first, then those that ended last
    ended_batches: int  # shown or not
    queues: list[QueueStatus]
    jobs: list[ActorStatus]
    limits: list[LimitStatus]
    workers: list[WorkerStatus]
    failed: int  # single jobs
    recent: Measures  # the whole fleet's last minute


class JobProgress(Struct):
    done: float
    total: float | None = None


class JobStatus(Explained):
    """One job. An item of a batch is `pending` until it has an outcome, whether it waits or runs."""

    id: str
    actor: str
    queue: str
    state: Literal["waiting", "delayed", "running", "pending", "succeeded", "failed", "cancelled"]
    attempts: int = 0  # counting one that is running
    value: Any = None
    error: Error | None = None
    progress: JobProgress | None = None
    ahead: int | None = None  # while it waits: how many with the same limits and keys are before it
    ended: float | None = None


class Failure(Struct):
    """A single job that failed, or with `batch`, an item. `arguments` is a short text."""

    id: str
    actor: str
    queue: str
    error: Error
    attempts: int
    arguments: str
    ended: float | None
    batch: str | None = None


class FailedPage(Struct):
    """Pass `cursor` back for the next page; it is None on the last."""

    jobs: list[Failure]
    cursor: str | None


class FailureGroup(Struct):
    """Failures of one job whose errors differ only in numbers and quoted text. `count` is of those sampled."""

    actor: str
    type: str
    message: str
    count: int
    examples: list[Failure]
    batches: list[str]
