"""The waits of running jobs for other jobs, which a worker reads to find those that can never end."""

import contextvars
import itertools
import threading
from collections.abc import Callable
from typing import Literal, Self, TypeVar

from paceq.context import running
from paceq.errors import WouldDeadlock
from paceq.store import Store

T = TypeVar("T")

under_way: set["Wait"] = set()
_serial = itertools.count()


class Wait:
    """A wait for the outcome of the job `topic`, or for room in the backlog of the job of that name.

    A thread calls `block`. A task enters it around its wait, and passes its look through `guard`.
    """

    deadlock: str | None = None
    blocked_thread: threading.Thread | None = None

    def __init__(self, store: Store, kind: Literal["outcome", "room"], topic: str) -> None:
        self.store, self.kind, self.topic = store, kind, topic

    def __enter__(self) -> Self:
        self.job = running.get()
        if self.job:
            self.serial = next(_serial)
            self.variables = contextvars.copy_context()
            under_way.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        under_way.discard(self)

    def block(self, look: Callable[[str], T | None], timeout: float | None) -> T | None:
        """As `Inbox.wait`."""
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
        self.deadlock = why
        self.store.inbox.wake(self.topic)
