"""What a job's error means for its next attempt.

The job's own word comes first: an exception that it raises to paceq or Dramatiq, then its options `throws` and
`retry_when`. Only where it says nothing is an HTTP client's error read as a refusal or a lasting failure.
"""

from collections.abc import Iterator

from dramatiq import Retry
from dramatiq.middleware import Retries

from paceq.errors import EncodeError, Fail, Throttled, WouldDeadlock
from paceq.values.signature import ArgumentError
from paceq_worker.calls import refusals
from paceq_worker.execution.attempt import Attempt

FINAL = (Fail, EncodeError, ArgumentError, WouldDeadlock)  # another attempt would end the same way


def interpret(attempt: Attempt, error: BaseException) -> tuple[BaseException, BaseException]:
    """Return the error to report, which may be one member of a group, and the error to act on."""
    plan = attempt.plan
    options = plan.policy.actor.options
    # If a group's members disagree, the one that is most against running the job again wins.
    for kind in (FINAL, Throttled, options.get("throws") or (), Retry):
        for member in _members(error):
            if isinstance(member, kind):
                return member, member

    # Plain Dramatiq actors keep their own retry rules.
    inferred = refusals.classify(error) if plan.signature else None
    if inferred is None:
        return error, error
    default = next((each.retry_when for each in plan.broker.middleware if isinstance(each, Retries)), None)
    retry_when = options.get("retry_when", default)
    # A refused job that agrees to run again still pauses the fleet. In every other case `Retries` asks the job.
    if retry_when is None or (isinstance(inferred, Throttled) and retry_when(attempt.entry.attempts, error)):
        return error, inferred
    return error, error


def _members(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and, if it is a group, every error inside it at any depth."""
    yield error
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _members(member)
