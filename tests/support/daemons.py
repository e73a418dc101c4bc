"""Fixtures and helpers for tests of supervised processes."""

import signal
import subprocess
from pathlib import Path

import pytest

import paceq
import troubles
from paceq_worker.supervisor.channel import Settings
from paceq_worker.supervisor.parent import Supervisor
from servers import wait_until

ACT, ACT_ASYNC = f"{troubles.__file__}:act", f"{troubles.__file__}:act_async"


def starts(item):
    """The process and the time of each start of this item, or of all whose names begin so."""
    lines = Path("starts").read_text().splitlines() if Path("starts").exists() else []
    return [(int(pid), float(when)) for name, pid, when in map(str.split, lines) if name.startswith(item)]


def started(item, count=1):
    """Wait for so many starts, and return the process of the last."""
    return wait_until(lambda: starts(item)[count - 1 :])[0][0]


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] in ("", "Z")  # an orphan may wait long to be reaped


def outcomes(batch):
    batch.wait(90)
    return list(batch.outcomes())


class Daemon:
    """`paceq worker`, with what it writes to standard error in `log`."""

    def __init__(self, spawn, path, arguments, options):
        self._path = path
        with path.open("w") as log:
            command = ["-P", "-m", "paceq_cli", "worker", *arguments]
            self.process = spawn(*command, stdout=subprocess.PIPE, stderr=log, **options)

    @property
    def log(self):
        return self._path.read_text()

    def says(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count or self.process.poll() is not None)
        assert self.log.count(text) >= count, self.log

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)


@pytest.fixture
def daemon(broker, spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = []

    def daemon(*arguments, **options):
        made.append(Daemon(spawn, tmp_path / f"daemon-{len(made)}.log", arguments, options))
        return made[-1]

    return daemon


@pytest.fixture
def supervise(broker, tmp_path, monkeypatch):
    """Starts a supervisor in this process, which saves starting an interpreter for it."""
    monkeypatch.chdir(tmp_path)
    made = []

    def supervise(*targets, **settings):
        made.append(supervisor := Supervisor(Settings(targets, quiet=True, **settings)))
        supervisor.start()
        return supervisor

    yield supervise
    for supervisor in made:
        supervisor.kill()


@pytest.fixture
def act(broker):
    return paceq.job(troubles.act)


@pytest.fixture
def act_async(broker):
    return paceq.job(troubles.act_async)
