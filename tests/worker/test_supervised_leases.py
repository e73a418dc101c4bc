"""A supervisor keeps its children's leases while they live, and no longer."""

import os
import signal
import time
from pathlib import Path

import pytest

import paceq
from daemons import ACT, is_gone, outcomes, started, starts
from paceq.store.constants import LEASE_TERM
from servers import wait_until

SHORT_TERM = 2
BEFORE_EXPIRY = LEASE_TERM - 3  # On the usual term, whatever is free this soon was released, and did not expire.
GIVEN = f"""
import os, sys, dramatiq, paceq, redis
dramatiq.set_broker(paceq.Broker(client=redis.Redis.from_url(os.environ["PACEQ_URL"])))
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
import troubles
act = paceq.job(troubles.act, queue_name="given")
"""


@pytest.fixture
def worker(daemon, monkeypatch):
    """Starts `paceq worker` on short leases. Another stands by, since only an exchange notices an expired lease."""
    monkeypatch.setenv("PACEQ_TEST_LEASE_TERM", str(SHORT_TERM))
    made = [daemon(ACT, "--queues", "unused")]

    def worker(*arguments):
        made.append(daemon(*arguments, "--shutdown-timeout", "0"))
        for each in made:
            each.says("Ready")
        return made[-1]

    yield worker
    for each in made:
        each.process.terminate()
    for each in made:
        each.process.wait(60)


@pytest.fixture
def own_client(act, tmp_path):
    """The job of `given.py`, whose Redis client the supervisor cannot make for itself."""
    (tmp_path / "given.py").write_text(GIVEN)
    return paceq.job(act.fn, queue_name="given")


def test_a_job_that_holds_the_gil_for_three_leases_runs_once(worker, act):
    worker(ACT)
    (outcome,) = outcomes(act.submit([f"gil:{3 * SHORT_TERM}"]))
    assert [pid for pid, _ in starts("gil")] == [outcome.value]


def test_with_a_client_of_its_own_a_dead_process_is_released(supervise, own_client):
    supervise("given.py", queues=["given"])
    batch = own_client.submit(["hold:given"])
    os.kill(started("hold:given"), signal.SIGKILL)
    wait_until(lambda: batch.status().running == 0 or starts("hold:given")[1:], BEFORE_EXPIRY)
    Path("given").touch()
    assert outcomes(batch)[0].ok


def test_with_a_client_of_its_own_a_lease_is_kept_even_after_a_reload(worker, own_client):
    supervisor = worker("given.py", "--queues", "given")
    (before,) = outcomes(own_client.submit(["before"]))
    supervisor.process.send_signal(signal.SIGHUP)
    wait_until(lambda: is_gone(before.value))
    (outcome,) = outcomes(own_client.submit([f"gil:{3 * SHORT_TERM}"]))
    assert [pid for pid, _ in starts("gil")] == [outcome.value]


def test_what_a_job_acquired_is_held_while_it_holds_the_gil(worker, act):
    worker(ACT)
    batch = act.submit(["acquire:gil:3599"])
    holder = started("gil:3599")
    batch.cancel()
    with pytest.raises(TimeoutError), paceq.Limit("one-at-a-time", concurrency=1).acquire(timeout=2 * SHORT_TERM):
        pass
    os.kill(holder, signal.SIGKILL)


def test_what_a_job_acquired_is_freed_when_its_process_dies(supervise, act):
    supervise(ACT)
    batch = act.submit(["acquire:gil:3599"])
    holder = started("gil:3599")
    batch.cancel()
    os.kill(holder, signal.SIGKILL)
    with paceq.Limit("one-at-a-time", concurrency=1).acquire(timeout=BEFORE_EXPIRY):
        pass


def test_a_frozen_process_loses_its_job_and_overwrites_nothing(worker, supervise, act):
    worker(ACT)
    batch = act.submit(["hold:thaw"])
    frozen = started("hold:thaw")
    os.kill(frozen, signal.SIGSTOP)
    other = supervise(ACT)
    Path("thaw").touch()
    assert [each.value for each in outcomes(batch)] == other.pids
    other.stop()
    os.kill(frozen, signal.SIGCONT)
    assert outcomes(act.submit(["thawed"]))[0].value == frozen
    assert outcomes(batch)[0].value != frozen


def test_children_die_with_their_supervisor_and_their_jobs_come_back(worker, act):
    doomed = worker(ACT)
    batch = act.submit(["hold:adopted"])
    child = started("hold:adopted")
    endless = [act.submit(["program"])]
    program = started("its-program")
    endless.append(act.submit(["gil:3600"]))
    started("gil:3600")
    doomed.stop(signal.SIGKILL)
    wait_until(lambda: is_gone(child) and is_gone(program))
    for each in endless:
        each.cancel()
    Path("adopted").touch()
    worker(ACT)
    assert [(each.ok, each.attempts) for each in outcomes(batch)] == [(True, 1)]


def test_a_delay_longer_than_a_lease_outlasts_a_restart(worker, act):
    first = worker(ACT)
    due = time.time() + SHORT_TERM + 2
    message = act.send_with_options(args=("delayed",), delay=(SHORT_TERM + 2) * 1000)
    time.sleep(SHORT_TERM + 0.5)
    first.stop()
    worker(ACT)
    paceq.result(message, 60)
    assert [when >= due for _, when in starts("delayed")] == [True]
