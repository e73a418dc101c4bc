"""Every message that a supervisor and its children send to each other.

The usual life of a child is:

    supervisor -> child    Boot
    child -> supervisor    LeaseOpened, Ready      (or Failed, and the child exits)
    supervisor -> child    Retire or Stop          (or the child decides to leave by itself)
    child -> supervisor    Leaving, Closing
                           Gone

Messages cross as JSON, so a field holds only what JSON can. This module imports only the standard library, because
`process.head_start` needs it before paceq is loaded.
"""

from typing import Any, NamedTuple

# From the supervisor to a child.


class Boot(NamedTuple):
    """Tells a child what to run. It is always the first message."""

    settings: dict[str, Any]  # The fields of `Settings`.
    environ: dict[str, str]  # The supervisor's environment, which may have changed since the child was started.
    lease: str  # The id under which the child holds its jobs.
    fork: str | None  # A middleware's `module:function` to run in place of jobs, or None.
    is_relay: bool  # The child runs no jobs, and only obeys `RenewLeases` and `ReleaseLease`. See `lease_renewer.py`.


class Retire(NamedTuple):
    """Claim no more jobs, and exit when the running ones have ended, however long they take."""


class Stop(NamedTuple):
    """Claim no more jobs, and hand back those that are still running after `timeout` seconds."""

    timeout: float


# From a child to the supervisor.


class LeaseOpened(NamedTuple):
    """The child holds a lease, for its jobs or for `Limit.acquire`, which the supervisor is to renew."""

    lease: str
    store: tuple[str | None, str] | None  # Its URL and namespace, or None if only the user's code can reach it.


class LeaseClosed(NamedTuple):
    """The child has ended a lease by itself, so the supervisor can forget it."""

    lease: str


class Ready(NamedTuple):
    """The child has booted, and is about to claim jobs."""

    forks: list[str]  # Each `module:function` that its middleware wants run in a process of its own.


class Failed(NamedTuple):
    """The child cannot start, and is about to exit."""

    kind: str  # The name of the error's class: `ImportFailed`, or one from `paceq.errors`.
    message: str


class JobsSent(NamedTuple):
    """The jobs of a run have queued single jobs, which the run's summary mentions."""

    name: str  # The name of the job that was queued.
    file: str | None  # The file that defines that job, if it is known.
    number: int  # How many were queued.


class Leaving(NamedTuple):
    """The child claims no more jobs, so its replacement can start."""


class Closing(NamedTuple):
    """The child has stopped waiting for jobs, so its exit from now on is no crash."""


class Gone(NamedTuple):
    """The child has exited. `Process` adds this on its behalf, after the last message that it sent."""


# Between the supervisor and a lease relay, which answers each request with `Done`.


class RenewLeases(NamedTuple):
    """Call `Store.renew` for these leases."""

    leases: list[str]


class ReleaseLease(NamedTuple):
    """Call `Store.release` for this lease."""

    lease: str
    cause: Any  # A `Cause` of the store.


class Done(NamedTuple):
    """The relay has made the call."""

    error: str | None  # The message of the `StoreError` that it raised, or None if it succeeded.


ToChild = Boot | Retire | Stop | RenewLeases | ReleaseLease
ToSupervisor = LeaseOpened | LeaseClosed | Ready | Failed | JobsSent | Leaving | Closing | Gone | Done
Message = ToChild | ToSupervisor
