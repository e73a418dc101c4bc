"""Limits, as they are declared to the store, and the permits that it gives under them."""

from msgspec import Struct


class Numbers(Struct, omit_defaults=True):
    """A limit's bounds."""

    count: float | None = None  # The most cost that may start in any `period`. None means that there is no rate.
    period: float | None = None  # The length of the rate's window, in seconds. It is set whenever `count` is.
    burst: float | None = None  # How much cost may start at once. With None, starts are evenly spaced.
    concurrency: int | None = None  # The most jobs that may run at once. None sets no bound.
    auto: bool = False  # Whether the store finds the level of concurrency by itself.


class LimitSpec(Numbers, kw_only=True):
    """A limit as code declares it."""

    name: str  # Every declaration of one name shares the same quota.
    keyed: bool = False  # Whether the bounds apply to each key separately.
    weighted: bool = False  # Whether each job has a cost of its own. Otherwise each costs 1.
    slotless: bool = False  # Whether this use spends the rate without taking a slot of the concurrency.


class Permit(Struct):
    """A job's permission to start."""

    time: float  # The earliest start, by the store's clock.
    allowance: float  # How many seconds after that the job may still start.
