"""The local store: a real server on a Unix socket in `.paceq/store/`, started on demand.

File locks say who is there, because the kernel frees them however their holder dies:

    users.lock    shared by every process that has the store open; the keeper stops the server once it is free
    workers.lock  shared by the workers among them
    server.lock   held by the server and its keeper, so that there is only ever one
    guests.lock   held for a moment by a process that is checking workers.lock
"""

from __future__ import annotations

import contextvars
import fcntl
import hashlib
import os
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from paceq.context import PROGRAM_MARK
from paceq.errors import StoreError, StoreUnavailable
from paceq.store.local.binary import Release, find_server
from paceq.store.local.directory import find_directory

__all__ = ["Access", "LocalStore", "find_directory", "open_local"]

# What a process may do about the local store. `open_local` explains each.
Access = Literal["guest", "existing", "create", "serve"]

_SOCKET = "socket"
_LONGEST_SOCKET_PATH = 100  # The kernel's limit is 104 bytes on macOS and 108 on Linux.
_START_TIMEOUT = 60  # The most seconds to wait for a server that neither answers nor is loading its data.
# Paths are relative to the data folder, so that its depth does not matter to the server.
_SETTINGS = {"port": "0", "unixsocket": _SOCKET, "unixsocketperm": "600", "appendonly": "yes", "save": ""}

_open: set[LocalStore] = set()  # The uses of local stores that this process has open.


def open_local(access: Access) -> LocalStore:
    """Open the local store, starting its server if need be.

    "create" and "serve" (a worker) make the store if there is none, and "existing" needs its folder to be there.
    "guest" is for library code, which must not fill a queue that nobody serves: it needs a worker or this very
    process to have the store open, or `PACEQ_DIR` to name it.
    """
    creates = access in ("create", "serve")
    invited = access == "guest" and bool(os.environ.get("PACEQ_DIR"))
    store = LocalStore(find_directory(create=creates or invited))
    try:
        with _explained(store.directory):
            if access == "guest" and not invited and not store._has_host():
                raise StoreError(
                    f"PACEQ_URL is not set, and no worker has the local store in {store.directory} open; "
                    "set PACEQ_URL to your Redis, or start `paceq worker` here"
                )
            store._join(announce=creates, serve=access == "serve")
        store.ensure()
    except BaseException:
        store.close()
        raise
    return store


class LocalStore:
    """One use of the local store, from `open_local`. The server stays up until every use is closed or has died."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory  # The `.paceq/` folder.
        self._data = directory / "store"  # The server's own folder.
        self._socket = self._data / _SOCKET  # `ensure` replaces it with a shorter path, if it is too long.
        self._locks: list[int] = []  # The descriptors of the shared locks that this use holds.

    @property
    def url(self) -> str:
        return f"unix://{quote(os.fsencode(self._socket))}"

    def ensure(self) -> None:
        """Return once the server answers, starting it if it is not running."""
        with _explained(self.directory):
            self._socket = _short_path(self._data) / _SOCKET
            if self._probe() == "up":
                return
            path, release = self._choose_server()
            launched = False
            deadline = time.monotonic() + _START_TIMEOUT
            while (state := self._probe()) != "up":
                if state == "down" and time.monotonic() > deadline:
                    raise StoreUnavailable(f"the local store's server does not answer; see {self._data / 'server.log'}")
                with _try_lock(self._data / "server.lock") as lock:
                    if lock is not None:
                        if launched:
                            raise StoreError(
                                f"the local store in {self.directory} did not start: {self._last_log_line()}"
                            )
                        self._launch(path, lock)
                        launched = True
                time.sleep(0.002 if state == "down" else 0.02)
            if launched:
                (self._data / "written-by").write_text(f"{release}\n")

    def close(self) -> None:
        _open.discard(self)
        while self._locks:
            os.close(self._locks.pop())  # It is not unlocked, as a forked child shares the lock and may need it.

    def _has_host(self) -> bool:
        """Whether a worker, or this process itself, has the store open."""
        if any(store.directory == self.directory for store in list(_open)):
            return True
        if not self._data.is_dir():
            return False
        with open(self._data / "guests.lock", "a") as turn:
            # Guests check one at a time. Otherwise one would take another's hold on the lock for a worker's.
            fcntl.flock(turn, fcntl.LOCK_EX)
            with _try_lock(self._data / "workers.lock") as lock:
                return lock is None

    def _join(self, announce: bool, serve: bool) -> None:
        """Take the shared locks that keep the server up and, with `serve`, show that a worker is there."""
        with suppress(FileExistsError):
            self._data.mkdir(mode=0o700)
            if announce:
                print(f"paceq: PACEQ_URL is not set; created a local store in {self.directory}", file=sys.stderr)
        for name in ("users.lock", "workers.lock") if serve else ("users.lock",):
            self._locks.append(_open_lock(self._data / name))
            fcntl.flock(self._locks[-1], fcntl.LOCK_SH)
        _open.add(self)

    def _probe(self) -> Literal["up", "loading", "down"]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(2)
            try:
                connection.connect(str(self._socket))
                connection.sendall(b"PING\r\n")
                reply = connection.recv(256)
            except (TimeoutError, BlockingIOError):
                return "up"  # The server is there, but busy.
            except (ConnectionError, FileNotFoundError):
                return "down"
        return "loading" if reply.startswith(b"-LOADING") else "up" if reply else "down"

    def _choose_server(self) -> tuple[str, Release]:
        """Return the path and release of a server program that can read the store's files."""
        record = self._data / "written-by"
        writer = Release.parse(record.read_text()) if record.exists() else None
        if found := find_server(writer):
            return found
        if writer is None:
            raise StoreError("the fetched server does not run here; install valkey-server or redis-server 7+")
        raise StoreError(
            f"the local store was written by {writer}, and no server here reads its files; put {writer} or a newer "
            f"{writer.kind} on PATH, or delete {self._data} and the jobs in it"
        )

    def _launch(self, server: str, lock: int) -> None:
        """Start the keeper, which starts the server. Both inherit `lock`, and hold it until they end."""
        keeper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), "users.lock"]
        settings = [word for name, value in _SETTINGS.items() for word in (f"--{name}", value)]
        with open(self._data / "server.log", "w") as log:
            # A job may be what starts the server. Without that job's context and mark, it is not stopped with the job.
            contextvars.Context().run(
                subprocess.run,
                [*keeper, server, *settings],
                cwd=self._data,
                # The server refuses to start in a locale that is not installed.
                env=os.environ | {"LC_ALL": "C", PROGRAM_MARK: ""},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,  # Ctrl-C must leave it up, for workers to hand their jobs back.
            )

    def _last_log_line(self) -> str:
        log = (self._data / "server.log").read_text(errors="replace").strip()
        return log.rpartition("\n")[2] or "its server wrote no log; is the disk full?"


@contextmanager
def _explained(directory: Path) -> Iterator[None]:
    """Turn an `OSError` into a `StoreError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot use the local store in {directory}: {error}") from error


def _open_lock(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


@contextmanager
def _try_lock(path: Path) -> Iterator[int | None]:
    """Yield the descriptor of an exclusive lock on `path`, or None if it is taken."""
    lock = _open_lock(path)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = False
        except BlockingIOError:
            taken = True
        yield None if taken else lock
    finally:
        os.close(lock)


def _short_path(folder: Path) -> Path:
    """Return `folder`, or a link to it if a socket's address has no room for its path."""
    if len(os.fsencode(folder / _SOCKET)) <= _LONGEST_SOCKET_PATH and str(folder).isprintable():
        return folder
    links = Path(f"/tmp/paceq-{os.geteuid()}")  # TMPDIR is not used, as its own path may be long.
    links.mkdir(mode=0o700, exist_ok=True)
    status = links.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise StoreError(f"{links} is not a private folder of yours; remove it, or set PACEQ_DIR to a shorter path")
    link = links / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    with suppress(FileExistsError):
        link.symlink_to(folder)
    return link
