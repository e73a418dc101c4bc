"""Which server program runs the local store: one on PATH, else a Valkey fetched once into the user's cache."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from paceq.errors import StoreError
from paceq.store.constants import OLDEST_SERVER

_FETCH_TIMEOUT = 300  # The most seconds that a download may take.


class Release(NamedTuple):
    """A kind of server and its version. It reads the data files of its own kind, up to its own version."""

    kind: str  # "Redis" or "Valkey".
    major: int  # The first number of its version.
    minor: int  # The second number.

    @classmethod
    def parse(cls, text: str) -> Release | None:
        """Read a server's `--version`, or this class's own `str`."""
        found = re.search(r"(\d+)\.(\d+)", text)
        return found and cls("Redis" if text.startswith("Redis") else "Valkey", int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.kind} {self.major}.{self.minor}"

    def reads(self, writer: Release | None) -> bool:
        """Whether this release can run a store whose files `writer` wrote. None stands for a new store."""
        return self.major >= OLDEST_SERVER and (writer is None or (self.kind == writer.kind and self >= writer))


def find_server(writer: Release | None = None) -> tuple[str, Release] | None:
    """Return the path and release of a server that reads what `writer` wrote, fetching one if that can help."""
    for name in ("valkey-server", "redis-server"):
        if found := _usable(shutil.which(name), writer):
            return found
    return _usable(fetch_server(), writer) if writer is None or writer.kind == "Valkey" else None


def _usable(path: str | None, writer: Release | None) -> tuple[str, Release] | None:
    if path is None:
        return None
    release = Release.parse(subprocess.run([path, "--version"], capture_output=True, text=True).stdout)
    return (os.path.abspath(path), release) if release and release.reads(writer) else None


def fetch_server() -> str:
    """Return the path of conda-forge's Valkey in the user's cache, downloading it the first time."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "paceq"
    prefix = cache / "valkey"
    if not prefix.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with open(cache / "fetch.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not prefix.exists():
                _download(prefix)
    return str(prefix / "bin" / "valkey-server")


def _download(prefix: Path) -> None:
    print(f"paceq: fetching a Valkey server from conda-forge into {prefix} (once)", file=sys.stderr, flush=True)
    command = [sys.executable, "-P", str(Path(__file__).with_name("fetch.py")), str(prefix)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_FETCH_TIMEOUT)
        reason = (done.stdout or done.stderr).strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        reason = f"not done after {_FETCH_TIMEOUT} s"
    if not prefix.exists():
        raise StoreError(
            f"the local store needs valkey-server or redis-server {OLDEST_SERVER}+, and fetching one failed "
            f"({reason}); install one (apt install redis-server, brew install valkey), or set PACEQ_URL"
        )
