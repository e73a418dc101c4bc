"""The options of one call, as given to `send_with_options`.

Dramatiq stores any option on a message, for whichever middleware reads it, so a misspelt `delay` would silently start
the job at once. paceq refuses the names that are surely mistakes. It lets all others pass, since the application's
own middleware may read them.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from numbers import Real
from typing import Any

from paceq.errors import InvalidInput
from paceq.options.policy import OPTIONS
from paceq.units import is_amount

# The options that name a message to send when a job ends. A call that has one is never merged into an unfinished call
# of a unique job, since that call would not send the message.
FOLLOW_UPS = frozenset({"pipe_target", "on_success", "on_failure", "on_retry_exhausted", "group_completion_callbacks"})

# What one call may set, besides the options of middleware.
_OF_ONE_CALL = {"args", "kwargs", "delay", "priority", "queue_name", "when_full", "store_results", "result_ttl"}
# What only a job's declaration may set.
_OF_THE_JOB = (OPTIONS | {"actor_name", "retry_when", "throws"}) - _OF_ONE_CALL
# How other queues name the time at which a job starts.
_TIMES = {"at", "countdown", "eta", "run_after", "run_at"}
# What other queues, and paceq's batches, call these options.
_SPELLINGS = {"retries": "max_retries", "timeout": "time_limit", "queue": "queue_name"}


def closest_option(name: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    """Return the known option that `name` most likely stands for."""
    from difflib import get_close_matches  # It is loaded on first use, to keep start-up quick.

    return next(iter(get_close_matches(_SPELLINGS.get(name, name), known, cutoff=cutoff)), None)


def check_names(names: Iterable[str], of_middleware: Iterable[str]) -> None:
    """Refuse options that would be ignored. `of_middleware` are those that the broker's middleware declares."""
    _check_names(frozenset(names), frozenset(of_middleware))


@lru_cache(maxsize=256)
def _check_names(names: frozenset[str], of_middleware: frozenset[str]) -> None:
    for name in sorted(names - _OF_ONE_CALL):
        if name in _OF_THE_JOB:
            remedy = "give it to @paceq.job"
        elif name in of_middleware:
            continue
        elif name in _TIMES:
            remedy = "pass delay=timedelta(...)"
        elif close := closest_option(name, _OF_ONE_CALL | of_middleware, cutoff=0.8):
            remedy = f"did you mean {close}? If it is your middleware's, list it in that middleware's actor_options"
        else:
            continue
        raise InvalidInput(f"{name} is not an option of one call; {remedy}")


def parse_delay(delay: Any) -> float | None:
    """Return the seconds in a `delay`, which is in milliseconds as in Dramatiq, or None if it is zero."""
    if not (isinstance(delay, Real) and is_amount(abs(delay))):
        raise InvalidInput(f"delay {delay!r} is not a number of milliseconds; pass one, or a timedelta")
    return float(delay) / 1000 or None


def check_queue(name: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9._-]*", name)):
        raise InvalidInput(f"queue_name {name!r} cannot be used; write it in letters, digits and . _ -, a letter first")
    return name
