"""What became of a job, as users see it."""

from typing import Any

import msgspec

CANCELLED = "Cancelled"  # The error type of a job that was stopped, or never started.


class Error(msgspec.Struct, frozen=True, array_like=True):
    """Why a job did not succeed."""

    type: str  # The exception's name, or one of paceq's own such as `Cancelled`.
    message: str  # The exception's text.
    traceback: str = ""  # Empty if no code raised it.

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


class Outcome(msgspec.Struct, frozen=True):
    """The final result of one item, or of a job that was sent alone."""

    index: int | None  # The item's position in the input, from 0. It is None for a job that was sent alone.
    item: Any  # The item as it was stored. It is None for a job that was sent alone.
    ok: bool  # Whether the job succeeded.
    value: Any  # What the function returned, if it succeeded.
    error: Error | None  # None if it succeeded.
    attempts: int  # How many times the job was started.
