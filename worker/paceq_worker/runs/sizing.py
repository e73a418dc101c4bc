"""How many slots a run's workers need."""

from paceq.options.policy import Policy
from paceq.store.records import Numbers

DEFAULT_SLOTS = 16
_AMPLE = 512  # for "auto", which must find the callee's level and not ours


def bound_of(asked: Numbers, policy: Policy | None = None) -> int | None:
    """What the run asked for, else the job's own bound. A bound for each key says nothing about the whole."""
    own = [spec for spec in policy.specs if not spec.keyed] if policy else []
    return _bound(asked) or min(filter(None, map(_bound, own)), default=None)


def _bound(numbers: Numbers) -> int | None:
    return _AMPLE if numbers.auto else numbers.concurrency
