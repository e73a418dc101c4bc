"""State that belongs to one process: threads, and the locks and queues that they share.

Web servers often import an application and then fork, and a fork inherits such state without the threads. uWSGI forks
from C, which runs none of Python's at-fork hooks, so paceq recognises a fork by its process id.

gunicorn's gevent worker also patches `threading` and `queue` after the fork. So make locks and queues on first use, and
look their classes up only then: write `per_process(lambda: queue.SimpleQueue())`.
"""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """Return a function that gives the calling process's own `make()`, making it on first use.

    If two threads make it at once, both get the same one and the other is dropped.
    """
    made: dict[int, T] = {}

    def get() -> T:
        pid = os.getpid()
        return made[pid] if pid in made else made.setdefault(pid, make())

    return get


def stop_in_fork(owner: int) -> None:
    """Block for ever, unless this is the process `owner`. A background thread calls it each time round its loop.

    Under gevent a thread is a greenlet, and lives on in a fork, where it would act in its parent's name. It blocks
    rather than ends, because `threading` has forgotten it, and would print an error if it ended.
    """
    if os.getpid() != owner:
        threading.Event().wait()
