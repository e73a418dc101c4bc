"""What an HTTP client's exception says: that the service refused for now, or that it will always refuse.

This lets a plain function be paced with no code of paceq's in it. No client is imported. Their exceptions are known by
the names of their package and class, and the status and headers are read from the response that they carry.
"""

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
_MAX_CAUSES = 10  # How far a chain of `raise ... from` is followed. A chain can be circular.

_ON_RESPONSE = attrgetter("response.status_code", "response.headers")
# How to get the status and headers from each client's error. Only these classes are read, because many other
# exceptions have a `status` or `code` that is not an HTTP status.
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
    """The HTTP response behind an error."""

    status: int
    headers: Any  # The client's own mapping. It may be None in an error that was built by hand.
    error: Any  # The client's exception, which may be a cause of the one that the job raised.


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
    if reply.status == 413 and names_a_time:  # RFC 9110 says that it is then temporary.
        return None
    if 400 <= reply.status < 500 and reply.status not in _TRANSIENT:
        return Fail(f"HTTP {reply.status}: {reason(reply.error)}")
    return None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind a known client's error, or None. Never raises."""
    reply = _reply(error)
    return reply.status if reply else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes. `__context__` is not followed, as a bug in the handler of a 404 is not a 404."""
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
    """Whether the body has OpenAI's code for an account with no credit, which waiting does not cure."""
    # Only a body that is already in memory is looked at, since reading one could block.
    with suppress(Exception):
        return b'"insufficient_quota"' in error.response._content
    return False


def _retry_after(reply: _Reply) -> float | None:
    """Return the seconds that the service asked us to wait, or None if it named no usable time."""
    for name, unit in (("Retry-After-Ms", 0.001), ("Retry-After", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(_header(reply, name)) * unit) < math.inf:
                return seconds
    due = _timestamp(_header(reply, "Retry-After"))
    if due is None:
        return None
    # A date is compared with the server's own clock if the response gives it, since ours may differ.
    return max(0.0, due - (_timestamp(_header(reply, "Date")) or time.time()))


def _timestamp(text: str) -> float | None:
    from email.utils import parsedate_to_datetime  # It is imported late to keep a worker's start-up short.

    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
