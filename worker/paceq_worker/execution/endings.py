"""From how an attempt ended, through the middleware, to what the store is told."""

import logging
import time
import traceback
from pathlib import Path
from typing import Any

import msgspec
from dramatiq import RateLimitExceeded, Retry
from dramatiq.middleware import SkipMessage

from paceq import values
from paceq.context import PutBack
from paceq.errors import EncodeError
from paceq.outcome import CANCELLED, Error
from paceq.store import pack
from paceq.store.connection.connection import ALWAYS_FITS
from paceq.store.records import Ending, Report, Result, State
from paceq.units import is_amount
from paceq.values import messages
from paceq_worker.calls import refusals
from paceq_worker.execution.attempt import Attempt
from paceq_worker.execution.meaning import Cancelled, interpret

log = logging.getLogger("paceq.job")

_HERE = str(Path(__file__).parents[1])
_LONGEST_TEXT = 10_000


class Declined(SkipMessage):
    """A hook failed the message before its function, without raising."""


def succeed(attempt: Attempt, value: Any) -> None:
    plan = attempt.plan
    try:
        data = None
        if plan.stores:
            data = values.encode(value) if plan.signature else messages.encode_result(value, plan.header is not None)
            if data and len(data) > ALWAYS_FITS:  # Asked now, so that the hooks see a failure and not a success.
                plan.broker.store.check_size(len(data))
    except EncodeError as error:
        return fail(attempt, error)
    if not plan.hooks.idle_on_success:
        attempt.after_function = True
        # Pipelines and callbacks pass the value on, perhaps to an actor that takes only plain JSON.
        passed = values.decode(data) if data and plan.signature else value
        plan.hooks.emit(plan.hooks.after_success, attempt, result=passed)
        if attempt.broken:
            attempt.outbox = None
            attempt.stuff_exception(attempt.broken)
            return _settle(attempt, attempt.broken)
        return _settle(attempt, None, data)
    if attempt.retry or attempt.outbox or attempt.settled:
        return _settle(attempt, None, data)
    attempt.blobs = [pack(("succeeded", attempt.entry.attempts + 1, None, data))]  # a `Result`
    return None


def fail(attempt: Attempt, error: BaseException) -> None:
    hooks = attempt.plan.hooks
    attempt.after_function = True
    if isinstance(error, SkipMessage):
        if attempt.failed:
            attempt.stuff_exception(error)
        if isinstance(error, Declined):
            hooks.emit(hooks.after_no_attempt, attempt, result=None)
        else:
            hooks.emit(hooks.after_skip, attempt)
        return _settle(attempt, error if attempt.failed else None, b"null" if attempt.plan.stores else None)

    attempt.overloaded = refusals.status_of(error) == 503
    kind, error, refusal = interpret(error, attempt.plan, attempt.entry.attempts, attempt.stopping)
    no_attempt = kind in ("stopped", "throttled")
    if kind == "final":
        attempt.fail()
    attempt.stuff_exception(error)
    trace = error.__traceback__
    try:
        raise error  # hooks read the traceback from `sys.exc_info()`
    except BaseException:
        error.__traceback__ = trace
        if no_attempt:
            put_back = PutBack(type(error).__name__)
            put_back.__cause__ = error
            hooks.emit(hooks.after_no_attempt, attempt, exception=put_back)
        else:
            hooks.emit(hooks.after_last_error if attempt.failed else hooks.after_error, attempt, exception=error)

    if not no_attempt:
        return _settle(attempt, error)
    if refusal is not None:
        report = _report(attempt, "throttled")
        report.retry_after = float(refusal.retry_after) if is_amount(refusal.retry_after) else None
        report.limit = getattr(refusal.limit, "name", None)
        return None
    return hand_back(attempt)


def hand_back(attempt: Attempt) -> None:
    """End an attempt that does not count: it never started, or was stopped from outside."""
    if attempt.stopping is Cancelled:
        _conclude(attempt, "cancelled", Error(CANCELLED, "cancelled before it finished"))
    else:
        _report(attempt, "returned")


def reject(attempt: Attempt, error: BaseException) -> None:
    """Fail a job that cannot even be given to the middleware."""
    described = describe(error)
    log.error("Job %s cannot be run: %s", attempt.id, described)
    attempt.outbox, attempt.error_type = None, described.type
    _conclude(attempt, "failed", described)


def move(attempt: Attempt) -> None:
    """Send a job to the lane of the limits that its producer did not know."""
    plan, header = attempt.plan, attempt.plan.header
    keys, costs = plan.policy.weigh((attempt.args, attempt.kwargs), attempt.noted)
    queue = attempt.claim.route.queue
    route = plan.policy.batch_route(queue, header.name, header.limits) if header else plan.policy.route(queue)
    report = _report(attempt, "moved", pack(msgspec.structs.replace(attempt.entry, costs=costs)))
    # A job sent under an alias keeps it: the store counts unfinished jobs by that name.
    report.route, report.keys = msgspec.structs.replace(route, actor=attempt.claim.route.actor), keys
    if not header and (priority := attempt.options.get("priority")) is not None:
        report.route.priority = priority


def describe(error: BaseException) -> Error:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
        trace = trace.tb_next
    try:
        message, text = str(error), "".join(traceback.format_exception(type(error), error, trace, limit=-30))
    except BaseException:
        message, text = "(its message cannot be shown)", ""
    name = type(error).__name__
    if name == CANCELLED:  # which says that paceq stopped the job
        name = f"{type(error).__module__}.{name}"
    return Error(*map(values.encodable, (name, message[:_LONGEST_TEXT], text[-_LONGEST_TEXT:])))


def _settle(attempt: Attempt, error: BaseException | None, data: bytes | None = None) -> None:
    """Ack or nack an attempt that counts."""
    hooks = attempt.plan.hooks
    if attempt.failed or (error is not None and not attempt.retry):
        attempt.fail()
        hooks.emit(hooks.nack, attempt)
        described = Error("Failed", "a middleware failed it") if error is None else describe(error)
        _conclude(attempt, "failed", described)
    else:
        hooks.emit(hooks.ack, attempt)
        if attempt.retry:
            payload, delay = attempt.retry
            # A message that was put back without failing, by itself or by a middleware, has used no retry.
            attempts = attempt.entry.attempts + (error is not None)
            entry = msgspec.structs.replace(attempt.entry, attempts=attempts, refused=0, payload=payload)
            _report(attempt, "retry", pack(entry)).delay = delay
        else:
            _conclude(attempt, "succeeded", None, data)
    if error is not None:
        attempt.error_type = type(error).__name__
        _log(attempt, error)
        if attempt.plan.header and not isinstance(error, Retry | RateLimitExceeded):
            _tell_batch(attempt, error)


def _tell_batch(attempt: Attempt, error: BaseException) -> None:
    """The store counts a batch's errors by type, and keeps the first traceback. Those are slow to format."""
    assert attempt.ending
    plan, now = attempt.plan, time.monotonic()
    attempt.ending.error = describe(error) if now > plan.described + 1 else Error(type(error).__name__, "")
    if attempt.ending.error.traceback:
        plan.described = now


def _log(attempt: Attempt, error: BaseException) -> None:
    throws = attempt.plan.policy.actor.options.get("throws") or ()
    expected = isinstance(error, (Retry, RateLimitExceeded, SkipMessage, throws))
    # An item's failure goes to whoever collects its batch; a single job may have nobody watching.
    level = logging.INFO if expected or attempt.plan.header else logging.ERROR if attempt.failed else logging.WARNING
    if log.isEnabledFor(level):
        then = "" if attempt.failed else "; it will be retried"
        summary = f"Job {attempt.claim.route.actor} {attempt.id} failed on attempt {attempt.attempt}{then}"
        log.log(level, "%s: %s", summary, describe(error), exc_info=error if attempt.failed and not expected else None)


def _conclude(attempt: Attempt, state: State, error: Error | None, data: bytes | None = None) -> None:
    attempts = attempt.entry.attempts + (state != "cancelled" or attempt.started > 0)
    report = _report(attempt, state, pack(Result(state, attempts, error, data)))
    if state == "succeeded":
        report.keep = attempt.plan.keep


def _report(attempt: Attempt, ending: Ending, *blobs: bytes) -> Report:
    claim = attempt.claim
    report = Report(claim.grant.lane, [attempt.entry.id], ending, len(blobs), settled=attempt.settled)
    report.permit = claim.permit(attempt.place)
    report.unused = claim.grant.starts is not None and not attempt.started
    outbox = attempt.outbox if ending in ("succeeded", "failed", "retry") else None
    report.sends = [send for send, _ in outbox] if outbox else None
    attempt.ending, attempt.blobs = report, [*blobs, *(entry for _, entry in outbox or ())]
    attempt.ended = attempt.ended or time.monotonic()
    return report
