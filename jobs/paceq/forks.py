"""State that belongs to one process: threads, and the locks and queues that they share.

Web servers often import an application and then fork. uWSGI does so from C, which runs none of Python's at-fork
hooks, so a fork is told by its process id. gunicorn's gevent worker then replaces `threading` and `queue`, so locks
and queues are made on first use, and looked up in their modules at that time: `queue.SimpleQueue()`.
"""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """Return a function that gives the calling process's own `make()`. Of two that are made at once, one is kept."""
    made: dict[int, T] = {}

    def get() -> T:
        pid = os.getpid()
        return made[pid] if pid in made else made.setdefault(pid, make())

    return get


def stop_in_fork(owner: int) -> None:
    """For a background thread's loop: never return, unless this is the process `owner`.

    Under gevent a thread is a greenlet, and lives on in a fork, where it would act in its parent's name. It waits
    for ever because `threading` has forgotten it, and would print an error if it ended.
    """
    if os.getpid() != owner:
        threading.Event().wait()
