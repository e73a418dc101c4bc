"""Reads an HTTP client's exception as a refusal, so that a plain function is paced without importing paceq."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from operator import attrgetter
from typing import Any, NamedTuple

from dramatiq import Retry

from paceq.errors import Fail, Throttled
from paceq.values.codec import reason

# Request Timeout and Misdirected Request (RFC 9110) and Too Early (RFC 8470) may be repeated as they are.
_TRANSIENT = (408, 421, 425)
_MAX_CAUSES = 10

_ON_RESPONSE = attrgetter("response.status_code", "response.headers")
# By package and class: plenty of exceptions have a `status` or `code` that is no HTTP status.
_CLIENTS = {
    ("requests", "HTTPError"): _ON_RESPONSE,
    ("httpx", "HTTPStatusError"): _ON_RESPONSE,
    ("httpx2", "HTTPStatusError"): _ON_RESPONSE,
    ("openai", "APIStatusError"): _ON_RESPONSE,
    ("anthropic", "APIStatusError"): _ON_RESPONSE,
    ("aiohttp", "ClientResponseError"): attrgetter("status", "headers"),
    ("urllib", "HTTPError"): attrgetter("code", "headers"),
}


class _Reply(NamedTuple):
    status: int
    headers: Any
    error: Any


def classify(error: BaseException) -> Throttled | Fail | None:
    """Say what an HTTP client's error means for its job, or None for an ordinary failure, which is retried.

    429, and 503 with `Retry-After`, give `Throttled`. A quota that is spent for good, and any other 4xx that would
    be refused again, give `Fail`. The client's error may be behind `raise ... from`. Never raises.
    """
    reply = _reply(error)
    if reply is None:
        return None
    if reply.status == 429 and _quota_is_spent(reply.error):
        return Fail(f"HTTP 429, and the quota is spent: {reason(reply.error)}")
    names_a_time = bool(_header(reply, "Retry-After"))
    if reply.status == 429 or (reply.status == 503 and names_a_time):
        return Throttled(_retry_after(reply))
    if reply.status == 413 and names_a_time:  # Temporary, by RFC 9110.
        return None
    if 400 <= reply.status < 500 and reply.status not in _TRANSIENT:
        return Fail(f"HTTP {reply.status}: {reason(reply.error)}")
    return None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind a known client's error, or None. Never raises."""
    reply = _reply(error)
    return reply.status if reply else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    # Not __context__: a bug in the handler of a 404 is not a 404.
    for _ in range(_MAX_CAUSES):
        if error is None or isinstance(error, Fail | Throttled | Retry):  # The job has decided for itself.
            return
        yield error
        # In a task group, the first error is the one that ended the others.
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _reply(error: BaseException) -> _Reply | None:
    with suppress(Exception):
        for cause in _causes(error):
            for kind in type(cause).__mro__:
                if read := _CLIENTS.get((kind.__module__.partition(".")[0], kind.__name__)):
                    status, headers = read(cause)
                    return _Reply(int(status), headers, cause)
    return None


def _header(reply: _Reply, name: str) -> str:
    with suppress(Exception):  # An error built by hand may have no headers.
        return str(reply.headers.get(name, ""))
    return ""


def _quota_is_spent(error: Any) -> bool:
    # Only a body that is already in memory: reading one could block.
    with suppress(Exception):
        return b'"insufficient_quota"' in error.response._content
    return False


def _retry_after(reply: _Reply) -> float | None:
    for name, unit in (("Retry-After-Ms", 0.001), ("Retry-After", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(_header(reply, name)) * unit) < math.inf:
                return seconds
    due = _timestamp(_header(reply, "Retry-After"))
    if due is None:
        return None
    # By the server's own clock if it tells it, since ours may differ.
    return max(0.0, due - (_timestamp(_header(reply, "Date")) or time.time()))


def _timestamp(text: str) -> float | None:
    from email.utils import parsedate_to_datetime

    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
