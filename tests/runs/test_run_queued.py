"""A run names the jobs that its own jobs have queued, and says how to run them."""

import shlex

import paceq
from commands import Shell
from servers import wait_until

JOBS = """
from pathlib import Path
import paceq

@paceq.job
def notify(item):
    Path(f"notified-{item}").touch()

@paceq.job(unique=True)
def tidy():
    pass

@paceq.job(min_backoff=1, on_success="shop.thank")
def work(item):
    notify.send(item)
    tidy.send()
    if item == "again" and paceq.current().attempt == 1:
        raise ValueError(item)
    if item == "many":
        notify.submit(["x", "y", "z"])

@paceq.job
def thank(message, result):
    pass
"""


def test_the_command_counts_what_its_jobs_stored_and_its_advice_runs_them(broker, spawn, tmp_path):
    shell = Shell(spawn, tmp_path)
    (tmp_path / "shop.py").write_text(JOBS)
    done = shell("run", "shop.py:work", "-q", "--processes", "2", input="once\nagain\nmany\n")
    assert done.status == 0
    assert "queued 11 jobs that it does not run: 7 x shop.notify, 3 x shop.thank, 1 x shop.tidy" in done.err
    assert "queued" not in shell("run", "geo.py:work", input="a\n").err

    worker = shell.start(*shlex.split(done.err.splitlines()[-1])[1:])
    wait_until(lambda: len([*tmp_path.glob("notified-*")]) == 6)
    broker.join("default", timeout=60_000)
    worker.terminate()
    worker.wait(60)


def test_the_function_counts_only_what_its_own_jobs_sent(broker, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    other = paceq.job(lambda number: number, actor_name="other")

    def items():
        for number in range(3):
            other.send("sent by the caller")
            yield number

    paceq.run(lambda number: other.send(number) and None, items())
    assert "queued 3 jobs that it does not run: 3 x other" in capsys.readouterr().err
    broker.flush_all()
