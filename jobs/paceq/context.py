"""What a running job can know about itself."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from dramatiq import Message, Retry

from paceq.errors import PaceqError, WouldDeadlock

if TYPE_CHECKING:
    from paceq.store.records import LimitSpec, Send

INTERRUPTIBLE = 0.1  # how long a job may block at a time: a thread sees its interrupt only when it wakes
PROGRAM_MARK = "PACEQ_PROGRAM"  # the environment variable by which the programs of a stopped job are found


class PutBack(Retry):
    """What middleware is told of an attempt that does not count: it was refused, stopped from outside, or late.

    Error trackers know that Dramatiq's `Retry` is no failure. What the job raised is its `__cause__`.
    """


class Context:
    """The attempt that is running, from `paceq.current()`.

    id          the job's id; for an item of a batch, `<batch>:<index>`
    batch       the id of the item's batch, or of the batch whose `on_done` this is; else None
    index       the item's place in its batch, from 0; else None
    attempt     1 for the first
    cancelled   whether the job has been told to stop, by a cancel, its timeout or a shutdown
    resource    what the job's `setup` gave
    """

    id: str
    batch: str | None
    index: int | None
    attempt: int
    cancelled: bool
    resource: Any

    def report(self, done: float, total: float | None = None) -> None:
        """Publish how far the job is, for `paceq.status`. It is cheap enough to call in a loop."""
        raise NotImplementedError

    # The rest is between the library and whatever runs the job.

    message_id: str  # as middleware knows it: for a single job, its `id`
    limits: list[LimitSpec]
    settled: dict[str, float] | None = None

    def will_run_again(self, error: BaseException) -> bool:
        """Whether the job will get another attempt if it raises `error` now."""
        raise NotImplementedError

    def holds(self, limit: str, key: str | None) -> bool:
        """Whether the job has a slot of this limit and key."""
        return False

    def defer_retry(self, message: Message[Any], delay: float | None) -> bool:
        """If `message` is this very job, note that it is to run again, and return True."""
        return False

    def defer_send(self, message: Message[Any], send: Send | Exception, entry: bytes) -> bool:
        """If this send (or the error in making it) is to be committed with the outcome, keep it and return True."""
        return False


running: ContextVar[Context | None] = ContextVar("paceq.running", default=None)
importing: ContextVar[bool] = ContextVar("paceq.importing", default=False)  # a module, to find its jobs


def current() -> Context:
    """Return the job that the caller is running in.

    >>> @paceq.job
    ... def convert(pages):
    ...     for done, page in enumerate(pages, 1):
    ...         paceq.current().report(done, len(pages))
    """
    context = running.get()
    if context is None:
        raise PaceqError("paceq.current() works only inside a running job")
    return context


def refuse_to_wait_in_import() -> None:
    if importing.get():
        raise WouldDeadlock(
            "this module waits for jobs as it is imported, and workers must import it before they can run any; "
            'put that code under `if __name__ == "__main__":`'
        )


def refuse_to_wait_in_job() -> None:
    refuse_to_wait_in_import()
    if running.get() is not None:
        raise WouldDeadlock(
            "a job must not wait for a batch: if every slot did so, none would be left to run its items; "
            "use submit(items, on_done=message) to go on when the batch ends"
        )
