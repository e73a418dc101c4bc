"""The waits of this process's running jobs for other jobs.

A job that waits keeps its slots, so it may be holding back the very job that it waits for. Each such wait is listed
in `under_way`. The worker reads that list to find waits that can never end, and ends one of them with `refuse`.
"""

import contextvars
import itertools
import threading
from collections.abc import Callable
from typing import Literal, Protocol, Self, TypeVar

from paceq.context import running
from paceq.errors import WouldDeadlock
from paceq.store.inbox import Inbox

T = TypeVar("T")

under_way: set["Wait"] = set()  # The waits that running jobs are in. A wait outside a job is not listed.
_serial = itertools.count()


class HasInbox(Protocol):
    """A `Store`, or what stands in for one under `paceq.testing.inline()`."""

    @property
    def inbox(self) -> Inbox: ...


class Wait:
    """A wait for the outcome of the job `topic`, or for room in the backlog of the job of that name.

    A thread calls `block`. An asyncio task instead waits inside a `with` block, and passes its look through `guard`.
    """

    deadlock: str | None = None  # Why the wait can never end, or None until it is refused.
    blocked_thread: threading.Thread | None = None  # The thread that is inside `block`, or None for a task.

    def __init__(self, store: HasInbox, kind: Literal["outcome", "room"], topic: str) -> None:
        self.store, self.kind, self.topic = store, kind, topic

    def __enter__(self) -> Self:
        self.job = running.get()  # The job that waits, or None outside a job.
        if self.job:
            self.serial = next(_serial)  # It tells this wait from the job's next one.
            self.variables = contextvars.copy_context()  # It shows which slots `acquire` holds around the wait.
            under_way.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        under_way.discard(self)

    def block(self, look: Callable[[str], T | None], timeout: float | None) -> T | None:
        """Wait as `Inbox.wait` does, or raise `WouldDeadlock`."""
        self.blocked_thread = threading.current_thread()
        with self:
            return self.store.inbox.wait(self.topic, self.guard(look), timeout)

    def guard(self, look: Callable[[str], T | None]) -> Callable[[str], T | None]:
        """Return a look that raises `WouldDeadlock` if it finds nothing after `refuse`."""

        def guarded(address: str) -> T | None:
            found = look(address)
            if found is None and self.deadlock:
                raise WouldDeadlock(self.deadlock)
            return found

        return guarded

    def refuse(self, why: str) -> None:
        """Make the wait raise `WouldDeadlock`, unless its next look finds what it waits for."""
        self.deadlock = why
        self.store.inbox.wake(self.topic)
