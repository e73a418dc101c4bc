"""A batch in which nothing has succeeded does not pay for every item and all its retries."""

import subprocess
import threading

import dramatiq
import pytest

import paceq
from servers import wait_until

TYPO = """
import paceq

@paceq.job(min_backoff=200)
def label(item):
    with open("calls", "a") as calls:
        calls.write(".")
    return {"label": item}["lable"]
"""


@pytest.mark.parametrize("slots", [1, 16, 120])
def test_a_typo_stops_the_batch_after_about_a_hundred_calls(broker, slots):
    calls = []
    label = paceq.job(lambda item: calls.append(item) or {}["lable"], min_backoff=300, max_backoff=300)
    with paceq.Worker(concurrency=slots):
        outcomes = list(label.submit(range(1000)).outcomes())
    assert 100 < len(calls) <= 150
    failed = [each for each in outcomes if each.error.type == "KeyError"]
    assert failed and {each.attempts for each in failed} == {4}
    assert {each.error.type for each in outcomes} == {"KeyError", "Cancelled"}


def test_all_go_on_once_a_retry_succeeds(broker):
    calls, mended = [], threading.Event()

    @paceq.job(min_backoff=50, max_backoff=50, max_retries=1000)
    def fetch(item):
        calls.append(item)
        if not mended.is_set():
            raise ConnectionError
        return item

    with paceq.Worker():
        batch = fetch.submit(range(1000))
        wait_until(lambda: len(calls) > 130)
        assert len(set(calls)) <= 100
        mended.set()
        assert list(batch.values()) == list(range(1000))


def test_a_retry_of_the_batch_is_on_trial_again(broker):
    calls = []
    label = paceq.job(lambda item: calls.append(item) or {}["lable"], min_backoff=100, max_backoff=100)
    with paceq.Worker():
        batch = label.submit(range(1000))
        batch.wait(60)
        calls.clear()
        batch.retry()
        batch.wait(60)
    assert 100 < len(calls) <= 150


@pytest.mark.parametrize("case", ["max_failures", "a success", "polling"])
def test_no_trial_holds_back_these(broker, case):
    @paceq.job(min_backoff=60_000)
    def work(item):
        if case == "polling":
            raise dramatiq.Retry
        assert case == "a success" and item == 0

    with paceq.Worker(concurrency=1):
        batch = work.submit(range(300), **({"max_failures": "none"} if case == "max_failures" else {}))
        wait_until(lambda: batch.status().delayed >= 299)


@pytest.mark.parametrize("command", ["run", "submit"])
def test_the_first_traceback_shows_before_the_end(broker, spawn, tmp_path, command):
    (tmp_path / "typo.py").write_text(TYPO)
    (tmp_path / "items.txt").write_text("item\n" * 1000)
    if command == "submit":
        spawn("-m", "paceq_cli", "worker", "typo.py", stderr=subprocess.DEVNULL)
    arguments = [command, "typo.py:label", "items.txt", *["--wait"] * (command == "submit")]
    process = spawn("-m", "paceq_cli", *arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    early, _, late = process.stderr.read().partition("x KeyError")
    assert process.wait() == 1
    assert "the first error" in early and "KeyError: 'lable'" in early and "KeyError: 'lable'" in late
    assert len((tmp_path / "calls").read_text()) <= 150
