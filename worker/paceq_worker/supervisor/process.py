"""One child process, as its supervisor sees it."""

from __future__ import annotations

import fcntl
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import TYPE_CHECKING, Any

from paceq_worker.supervisor.channel import BEATS, DEADLINE, SHARED_SIZE, Channel, Settings, map_shared

if TYPE_CHECKING:
    from paceq.store.records import Cause

# Of a store: its URL, or None for the local one, and the namespace. If only the user's code can reach it, the count
# of reloads instead, since new code may mean another store.
Address = tuple[str | None, str] | int

_SILENCE = 6  # looks in a row with no beat. Counted, not timed, so that a stall of the whole machine is not one
_GRACE = 1.0  # past a deadline, for the child to deal with it
_CLOSING = 3.0  # past the shutdown timeout, to commit outcomes and run hooks


class _Blank:
    """A child that imports paceq, and then waits to be told what to run."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self.lifeline = map(io.FileIO, os.pipe(), "rw")
        with theirs, lifeline, tempfile.TemporaryFile() as memory:
            memory.truncate(SHARED_SIZE)
            self.shared = map_shared(memory.fileno())
            descriptors = theirs.fileno(), memory.fileno()
            self.popen = subprocess.Popen(
                # -P, or a queue.py in the working directory would stand in for the standard library's.
                [sys.executable, "-P", "-m", "paceq_worker.supervisor.child", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[*descriptors, lifeline.fileno()],
                start_new_session=True,  # Ctrl-C must not reach it, and what its jobs start must end with it.
            )
            _kill_on_close(lifeline, self.popen.pid)
        self.channel = Channel(ours)


_early: list[_Blank] = []


@contextmanager
def head_start() -> Iterator[None]:
    """Start the next child now, so that it and this process do their imports side by side."""
    _early.append(_Blank())
    try:
        yield
    finally:
        while _early:
            unused = _early.pop()
            unused.popen.kill()
            unused.popen.wait()
            unused.channel.close()
            unused.lifeline.close()


class Process:
    """Runs jobs, or the middleware's function `fork`. `tell` gets its messages on other threads, "gone" last."""

    def __init__(
        self, settings: Settings, tell: Callable[[Process, str, dict[str, Any]], None], fork: str | None = None
    ) -> None:
        self.fork = fork
        self.lease = os.urandom(8).hex()
        self.leases: dict[str, Address] = {}  # that one, and those of `Limit.acquire`. Replaced, never changed
        self.ready_at: float | None = None
        self.outdated = False  # a reload was asked for since it started
        self.leaving = False
        self.frozen = False  # by SIGSTOP
        self.failure: Exception | None = None
        self.cause: Cause = "died"
        self.kill_at = inf
        self._beats, self._silence = 0.0, 0
        self._signalling, self._is_ours = threading.Lock(), True

        blank = _early.pop() if _early else _Blank()
        self._popen, self.channel = blank.popen, blank.channel
        self._lifeline, self._shared = blank.lifeline, blank.shared
        self.pid = self._popen.pid
        self.channel.send("boot", settings=vars(settings), lease=self.lease, fork=fork, environ=dict(os.environ))
        threading.Thread(target=self._follow, args=[tell], name="paceq-process", daemon=True).start()

    @property
    def serving(self) -> bool:
        return self.ready_at is not None and not self.leaving

    @property
    def has_worked(self) -> bool:
        return self._shared[DEADLINE] != 0

    @property
    def ending(self) -> str:
        status = self._popen.returncode
        return f"exited with status {status}" if status >= 0 else f"got signal {-status} ({signal.strsignal(-status)})"

    def retire(self) -> None:
        """Have it claim no more, and exit when its jobs have ended, however long they take."""
        if not self.leaving:
            self.leaving = True
            self.channel.send("retire")

    def stop(self, timeout: float) -> None:
        self.leaving = True
        self.kill_at = min(self.kill_at, time.monotonic() + timeout + _CLOSING)
        self.channel.send("stop", timeout=timeout)

    def kill(self, cause: Cause) -> None:
        self.leaving, self.kill_at = True, inf
        with self._signalling:
            if self._is_ours:
                self.cause = cause
                self._kill_group()

    def is_overdue(self) -> bool:
        """Take a look: whether it cannot run a thread, and no job of it has any time left."""
        beats = self._shared[BEATS]
        self._silence = self._silence + 1 if beats == self._beats and not self.frozen else 0
        self._beats = beats
        return self._silence >= _SILENCE and 0 < self._shared[DEADLINE] < time.monotonic() - _GRACE

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _await_end(self) -> None:
        """Follow its stops and continues until it has ended, and leave it unreaped."""
        changes, ends = os.WSTOPPED | os.WCONTINUED, (os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED)
        while (news := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | changes)) and news.si_code not in ends:
            if change := os.waitid(os.P_PID, self.pid, changes | os.WNOHANG):
                self.frozen = change.si_code == os.CLD_STOPPED

    def _follow(self, tell: Callable[[Process, str, dict[str, Any]], None]) -> None:
        def read() -> None:
            for word, details in self.channel:
                tell(self, word, details)

        reader = threading.Thread(target=read, name="paceq-channel", daemon=True)
        reader.start()
        if hasattr(os, "waitid"):  # macOS has it from Python 3.13
            # Once it is reaped, its id may be another's. So its group is killed first, and never signalled again.
            with suppress(ChildProcessError):  # the system has reaped it, as this process ignores SIGCHLD
                self._await_end()
                self._kill_group()
            with self._signalling:
                self._is_ours = False
        self._popen.wait()
        self._is_ours = False
        self.channel.hang_up()
        reader.join()
        self.channel.close()
        self._lifeline.close()
        tell(self, "gone", {})


def _kill_on_close(pipe: io.FileIO, group: int) -> None:
    """Have Linux kill a process group when the other end of its pipe closes, as it does however we die.

    The child also watches its channel, but cannot while a job holds the GIL. PR_SET_PDEATHSIG would spare the
    programs that its jobs started.
    """
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
