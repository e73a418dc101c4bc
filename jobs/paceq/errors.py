"""Every exception that paceq raises, and the two that a job raises to paceq."""

from typing import Protocol

from dramatiq.errors import BrokerConnectionError

from paceq.outcome import Outcome


class PaceqError(Exception):
    """The base of paceq's errors. Its message names the cause and, where there is one, the remedy."""


class InvalidInput(PaceqError, ValueError):
    """A setting, file, argument or value that cannot be used as given."""


class EncodeError(InvalidInput):
    """A value that has no JSON form, or is past the limits of size or nesting."""


class StoreError(PaceqError):
    """The store cannot be used: it is unset, refuses us, is full, or lost data."""


class StoreUnavailable(StoreError, BrokerConnectionError):
    """The store cannot be reached just now."""

    def __init__(self, message: str) -> None:
        self.message = message


class StoreFull(StoreError):
    """The store is at its `maxmemory`, and took nothing from this call."""


class NotReplicated(StoreError):
    """The job or batch `id` is stored, but fewer replicas than the URL's `?replicas=N` confirmed that they have it."""

    def __init__(self, message: str, id: str) -> None:
        super().__init__(message, id)
        self.id = id

    def __str__(self) -> str:
        return str(self.args[0])


class NotFound(PaceqError, LookupError):
    """No job or batch has this id."""


class Expired(NotFound):
    """The job or batch existed, but its results expired or were deleted."""


class Incomplete(PaceqError):
    """The batch's producer stopped before it had submitted every item."""


class BacklogFull(PaceqError):
    """The job already has `max_pending` unfinished calls."""


class WouldDeadlock(PaceqError):
    """A job tried to wait for a batch, which may need its very slot; or a module that a worker imports, for a job."""


class JobFailed(PaceqError):
    """A job did not succeed. `outcome` is the first such; `outcomes` holds every outcome that the caller had."""

    def __init__(self, outcome: Outcome, outcomes: list[Outcome] | None = None) -> None:
        super().__init__(outcome, outcomes)
        self.outcome = outcome
        self.outcomes = outcomes or [outcome]

    def __str__(self) -> str:
        failed = sum(not outcome.ok for outcome in self.outcomes)
        others = f" (and {failed - 1} more)" if failed > 1 else ""
        subject = "the job" if self.outcome.index is None else f"item {self.outcome.index}"
        return f"{subject} failed{others}: {self.outcome.error}"


class Fail(Exception):
    """Raise inside a job to fail it with no further attempt."""


class _NamedLimit(Protocol):
    """A `paceq.Limit`. Only its name is used here."""

    name: str


class Throttled(Exception):
    """Raise inside a job when the service refuses it for going too fast.

    The job goes back without using an attempt, and the whole fleet pauses for `retry_after` seconds on
    `limit`, else on the job's own key, else on its limits, else on its batch or on the job.
    """

    def __init__(self, retry_after: float | None = None, limit: _NamedLimit | None = None) -> None:
        super().__init__("the service refused the call for going too fast")
        self.retry_after = retry_after
        self.limit = limit
