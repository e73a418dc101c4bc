"""For how long a call keeps trying while the store is unavailable."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class Patience:
    """When to give up on a store that does not answer. With no field set, the answer is never.

    A store that has never been reached gets only `BRIEF`, whatever is asked for, so that a wrong URL fails at once.
    """

    # The time to give up at, by `time.monotonic`. Another thread may change it while a call is waiting.
    deadline: float = math.inf
    # How many seconds to go on for after the first failure.
    outage: float = math.inf
    # Gives up as soon as this returns true. It is asked after each failure.
    unless: Callable[[], bool] | None = None

    def lasts(self, away: float = 0) -> bool:
        """Whether to try again, now that the store has been unavailable for `away` seconds."""
        return not (self.unless and self.unless()) and away <= self.outage and time.monotonic() < self.deadline


BRIEF = Patience(outage=2)  # The default, for a call that someone is waiting for.
FOREVER = Patience()
ONCE = Patience(deadline=-math.inf)
