"""What a supervisor and its child share: settings, lines of JSON on a socket, and two numbers in memory.

Neither side imports more than the standard library before the child has been started.
"""

import json
import mmap
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

SHUTDOWN_TIMEOUT = 25.0  # inside the 30 s that Kubernetes gives

# The shared numbers: a count that grows while the child's interpreter can run a thread, and the monotonic time by
# which every job that it runs is overdue. That is 0 before its first job, and infinite while it runs none.
BEATS, DEADLINE = range(2)
SHARED_SIZE = 16

DEPUTY = "deputy"  # in place of a fork: see renewer.py


@dataclass(frozen=True)
class Settings:
    targets: Sequence[str] = ()
    processes: int = 1
    concurrency: int = 16
    queues: Sequence[str] | None = None
    shutdown_timeout: float = SHUTDOWN_TIMEOUT
    factory: tuple[str, str] | None = None  # "module:function", and the text from which it makes the only actor
    quiet: bool = False  # children leave logging as the job's own code sets it
    daemon: bool = False  # run middleware's forks, and once started, never give up on replacing a process
    max_jobs: int | None = None
    max_memory: int | None = None  # bytes
    log_level: str = "INFO"
    log_json: bool = False
    code: dict[str, str] | None = None  # the digest that each of these files must still have, by its path


class Channel:
    """A message is a word and its details. When the other side has gone, sending does nothing and reading ends."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._lines = end.makefile("rb")
        self._sending = threading.RLock()  # a signal handler may send too

    def send(self, word: str, **details: Any) -> None:
        with self._sending, suppress(OSError):
            self._socket.sendall(json.dumps([word, details]).encode() + b"\n")

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        with suppress(OSError):
            while (line := self._lines.readline()).endswith(b"\n"):
                yield json.loads(line)

    def hang_up(self) -> None:
        """End the reading once it has had all that was sent, though a job's own fork may still hold the other end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


def map_shared(descriptor: int) -> "memoryview[float]":
    return memoryview(mmap.mmap(descriptor, SHARED_SIZE)).cast("d")
