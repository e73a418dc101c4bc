"""What an id can stand for: a batch, a single job, or an item of a batch, which is written `<batch>:<index>`."""

import re
from collections.abc import Callable
from typing import TypeVar

from paceq import values
from paceq.errors import Expired, InvalidInput, NotFound

B = TypeVar("B")
J = TypeVar("J")


def checked_id(id: str) -> str:
    """Return a job's id in a form that the store accepts, or raise `InvalidInput` if it is not text."""
    if not isinstance(id, str):
        raise InvalidInput(f"a job's id is text, such as message.message_id, and not a {type(id).__name__}")
    return values.encodable(id)


def split_item_id(id: str) -> tuple[str, int] | None:
    """Return the batch and the index in an item's id, or None if the id does not have that form."""
    found = re.fullmatch(r"(.+):(\d{1,15})", id, re.ASCII)
    return (found[1], int(found[2])) if found else None


def batch_or_job(as_batch: Callable[[], B], as_job: Callable[[], J], unknown: str) -> B | J:
    """Try an id as a batch's and then as a job's, and return the first result. Each try may raise `NotFound`.

    If both do, an `Expired` among them is raised, since it tells the user more. Otherwise `unknown` is the message.
    """
    error = NotFound(unknown)
    lookups: list[Callable[[], B | J]] = [as_batch, as_job]
    for lookup in lookups:
        try:
            return lookup()
        except Expired as expired:
            error = expired
        except NotFound:
            pass
    raise error
