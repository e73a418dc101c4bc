"""Whatever a job or its process does, every item gets one outcome."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import paceq
from daemons import ACT, ACT_ASYNC, is_gone, outcomes, started, starts
from servers import Proxy, Server, wait_until

LEASE = 10
GIVEN = f"""
import os, sys, dramatiq, paceq, redis
dramatiq.set_broker(paceq.Broker(client=redis.Redis.from_url(os.environ["PACEQ_URL"])))
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
import troubles
act = paceq.job(troubles.act, queue_name="given")
"""
SLOW_BOOT = """
import time, dramatiq
class Slow(dramatiq.Middleware):
    def after_worker_boot(self, broker, worker):
        time.sleep(0.3)
dramatiq.get_broker().add_middleware(Slow())
"""


def side_by_side(*scenarios):
    """They spend their time waiting for timeouts and leases."""
    with ThreadPoolExecutor(len(scenarios)) as pool:
        for future in [pool.submit(scenario) for scenario in scenarios]:
            future.result()


def on_queue(job, queue):
    """The same job for a worker of its own."""
    return paceq.job(job.fn, queue_name=queue)


def test_killing_the_holder_of_slots_again_and_again_keeps_the_limit_and_uses_no_attempt(supervise, act):
    supervise(ACT)
    batch = act.submit([f"hold:go{i}" for i in range(6)], concurrency=2, retries=0)
    for round in range(3):
        # Each pair is killed once, and must come back before the next may start.
        pid = started("hold", 4 * round + 2)
        assert len(starts("hold")) == 4 * round + 2
        os.kill(pid, signal.SIGKILL)
        assert started("hold", 4 * round + 4) != pid
        assert len(starts("hold")) == 4 * round + 4
        for i in (2 * round, 2 * round + 1):
            Path(f"go{i}").touch()
    assert [(each.ok, each.attempts) for each in outcomes(batch)] == [(True, 1)] * 6


def test_whatever_a_job_does_it_gets_an_outcome_and_its_neighbours_succeed(supervise, act):
    supervise(ACT)
    expected = {
        "exit": "SystemExit",
        "interrupt": "KeyboardInterrupt",
        "recurse": "RecursionError",
        "huge": "EncodeError",
        "object": "EncodeError",
    }
    first, *failed, last = outcomes(act.submit(["first", *expected, "last"], retries=0, concurrency=1))
    assert {each.item: each.error.type for each in failed} == expected
    assert first.value == last.value, "the process did not live"

    ended = outcomes(act.submit(["a", "kill", "b", "_exit", "c"]))
    assert [each.error and each.error.type for each in ended] == [None, "WorkerLost", None, "WorkerLost", None]


def test_a_job_that_kills_the_first_process_at_once_is_no_failed_boot(supervise, act):
    Path("slow.py").write_text(SLOW_BOOT)
    batch = act.submit(["kill"])
    supervisor = supervise("slow.py", ACT)
    wait_until(lambda: supervisor.error or starts("kill")[1:])
    assert not supervisor.error
    batch.cancel()


def test_timeouts_and_cancels_really_stop_jobs(supervise, act, act_async):
    def blocked_jobs_time_out_and_spare_their_neighbour():
        supervise(ACT, queues=["timeout"])
        job = on_queue(act, "timeout")
        neighbour = job.submit(["hold:spared"])
        old = started("hold:spared")
        ended = outcomes(job.submit(["sleep:timeout", "listen", "program"], timeout=0.5, retries=0))
        assert [each.error.type for each in ended] == ["TimeLimitExceeded"] * 3
        wait_until(lambda: outcomes(job.submit(["next"]))[0].value != old)
        Path("spared").touch()
        assert [each.value for each in outcomes(neighbour)] == [old]
        wait_until(lambda: is_gone(old) and is_gone(started("its-program")))

    def a_cancelled_job_keeps_its_slot_until_it_is_gone():
        supervise(ACT, queues=["cancel"])
        job = on_queue(act, "cancel")
        blocked = job.submit(["sleep:cancel"], concurrency=1, share="one")
        neighbour = job.submit(["hold:done"])
        old = started("sleep:cancel")
        started("hold:done")
        waiting = job.submit(["after-cancel"], concurrency=1, share="one")
        blocked.cancel()
        assert outcomes(blocked)[0].error.type == "Cancelled"
        wait_until(lambda: outcomes(job.submit(["next"]))[0].value != old)
        assert not starts("after-cancel")
        Path("done").touch()
        assert outcomes(waiting)[0].ok and outcomes(neighbour)[0].ok and is_gone(old)

    def async_jobs_stop_even_if_they_block_the_loop():
        supervise(ACT_ASYNC, queues=["async"])
        job = on_queue(act_async, "async")
        polite = job.submit(["await:polite"])
        old = started("await:polite")
        polite.cancel()
        assert outcomes(polite)[0].error.type == "Cancelled"
        job.submit(["await:neighbour"], retries=0)
        assert started("await:neighbour") == old
        blocking = job.submit(["sleep:async"])
        started("sleep:async")
        blocking.cancel()
        assert outcomes(blocking)[0].error.type == "Cancelled"
        assert started("await:neighbour", 2) != old and is_gone(old)

    def a_job_that_holds_the_gil_fails_alone():
        supervise(ACT, queues=["gil"])
        ended = outcomes(on_queue(act, "gil").submit(["x", "gil:3600", "y"], timeout=0.5, retries=0))
        assert [each.error and each.error.type for each in ended] == [None, "TimeLimitExceeded", None]

    def a_messages_own_time_limit_counts():
        supervise(ACT, queues=["short"])
        message = on_queue(act, "short").send_with_options(args=("gil:3601",), time_limit=500)
        with pytest.raises(paceq.JobFailed, match="TimeLimitExceeded"):
            paceq.result(message, 90)

    side_by_side(
        blocked_jobs_time_out_and_spare_their_neighbour,
        a_cancelled_job_keeps_its_slot_until_it_is_gone,
        async_jobs_stop_even_if_they_block_the_loop,
        a_job_that_holds_the_gil_fails_alone,
        a_messages_own_time_limit_counts,
    )


def test_leases(supervise, daemon, act):
    def a_job_that_holds_the_gil_for_three_leases_runs_once():
        supervise(ACT, queues=["long"])
        (outcome,) = outcomes(on_queue(act, "long").submit([f"gil:{3 * LEASE}"]))
        assert [pid for pid, _ in starts(f"gil:{3 * LEASE}")] == [outcome.value]

    def so_it_does_with_a_client_of_its_own():
        Path("given.py").write_text(GIVEN)
        supervisor = supervise("given.py", queues=["given"])
        job = on_queue(act, "given")
        batch = job.submit(["hold:given"])
        os.kill(started("hold:given"), signal.SIGKILL)
        wait_until(lambda: batch.status().running == 0 or starts("hold:given")[1:], LEASE - 3)
        Path("given").touch()
        assert outcomes(batch)[0].ok
        supervisor.reload()
        (old,) = supervisor.pids
        wait_until(lambda: is_gone(old))
        (outcome,) = outcomes(job.submit([f"gil:{LEASE + 5}"]))
        assert [pid for pid, _ in starts(f"gil:{LEASE + 5}")] == [outcome.value]

    def what_a_job_acquired_is_held_as_long_and_freed_when_its_process_dies():
        supervise(ACT, queues=["acquire"])
        limit = paceq.Limit("one-at-a-time", concurrency=1)
        batch = on_queue(act, "acquire").submit(["acquire:gil:3599"])
        holder = started("gil:3599")
        batch.cancel()
        with pytest.raises(TimeoutError), limit.acquire(timeout=2 * LEASE):
            pass
        os.kill(holder, signal.SIGKILL)
        with limit.acquire(timeout=LEASE - 3):
            pass

    def a_frozen_process_loses_its_job_and_overwrites_nothing():
        job = on_queue(act, "frozen")
        supervise(ACT, queues=["frozen"])
        batch = job.submit(["hold:thaw"])
        frozen = started("hold:thaw")
        os.kill(frozen, signal.SIGSTOP)
        other = supervise(ACT, queues=["frozen"])
        Path("thaw").touch()
        assert [each.value for each in outcomes(batch)] == other.pids
        other.stop()
        os.kill(frozen, signal.SIGCONT)
        assert outcomes(job.submit(["thawed"]))[0].value == frozen
        assert outcomes(batch)[0].value != frozen

    def children_die_with_their_supervisor_and_their_jobs_come_back():
        doomed = daemon(ACT, "--queues", "orphan")
        job = on_queue(act, "orphan")
        batch = job.submit(["hold:adopted"])
        child = started("hold:adopted")
        endless = [job.submit(["program"])]
        program = started("its-program")
        endless.append(job.submit(["gil:3600"]))
        started("gil:3600")
        doomed.stop(signal.SIGKILL)
        wait_until(lambda: is_gone(child) and is_gone(program))
        for each in endless:
            each.cancel()
        Path("adopted").touch()
        supervise(ACT, queues=["orphan"])
        assert [(each.ok, each.attempts) for each in outcomes(batch)] == [(True, 1)]

    def a_long_delay_outlasts_restarts():
        first = supervise(ACT, queues=["delay"])
        due = time.time() + LEASE + 2
        message = on_queue(act, "delay").send_with_options(args=("delayed",), delay=(LEASE + 2) * 1000)
        time.sleep(LEASE + 1.5)
        first.stop()
        supervise(ACT, queues=["delay"])
        paceq.result(message, 60)
        assert [when >= due for _, when in starts("delayed")] == [True]

    side_by_side(
        a_job_that_holds_the_gil_for_three_leases_runs_once,
        so_it_does_with_a_client_of_its_own,
        what_a_job_acquired_is_held_as_long_and_freed_when_its_process_dies,
        a_frozen_process_loses_its_job_and_overwrites_nothing,
        children_die_with_their_supervisor_and_their_jobs_come_back,
        a_long_delay_outlasts_restarts,
    )


def test_an_outage_does_not_stall_replacement(supervise, act, server, monkeypatch):
    with Proxy(server) as proxy:
        batch = act.submit(["hold:back"])
        monkeypatch.setenv("PACEQ_URL", proxy.url)
        supervisor = supervise(ACT)
        old = started("hold:back")
        proxy.delay = 30
        os.kill(old, signal.SIGKILL)
        wait_until(lambda: supervisor.pids not in ([], [old]), 20)
        assert not supervisor.is_ready
        proxy.delay = 0
        proxy.cut()
        Path("back").touch()
        assert outcomes(batch)[0].ok and not supervisor.error
        supervisor.stop()


def test_a_reload_waits_for_the_store_and_an_idle_stop_does_not(supervise, tmp_path, monkeypatch, caplog):
    with Server(tmp_path / "own") as server:
        monkeypatch.setenv("PACEQ_URL", server.url)
        supervisor = supervise(ACT, daemon=True, shutdown_timeout=3600)
        wait_until(lambda: supervisor.is_ready)
        (old,) = supervisor.pids
        server.kill()
        supervisor.reload()
        wait_until(lambda: "cannot reach" in caplog.text)
        server.start()
        wait_until(lambda: is_gone(old) and supervisor.is_ready)
        server.kill()
        supervisor.request_stop()
        assert supervisor.wait(60)


def test_a_group_is_killed_only_while_its_leader_is_unreaped(supervise, act, monkeypatch):
    killpg, unreaped = os.killpg, []

    def checked(group, number):
        os.waitid(os.P_PID, group, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises unless it is still our child
        unreaped.append(group)
        killpg(group, number)

    monkeypatch.setattr(os, "killpg", checked)
    supervisor = supervise(ACT)
    batch = act.submit(["program"])
    program, child = started("its-program"), started("program")
    batch.cancel()
    os.kill(child, signal.SIGKILL)
    wait_until(lambda: is_gone(program) and child not in supervisor.pids)
    assert unreaped == [child]


def test_processes_are_recycled_by_jobs_and_by_memory(supervise, act):
    supervisor = supervise(ACT, max_jobs=3)
    pids = [each.value for each in outcomes(act.submit([f"job{i}" for i in range(7)]))]
    assert sorted(map(pids.count, set(pids))) == [1, 3, 3] and len(starts("job")) == 7
    supervisor.stop()

    supervise(ACT, max_memory=140 << 20)
    small, grown = outcomes(act.submit(["small", "grow"], concurrency=1))
    assert small.value == grown.value
    wait_until(lambda: is_gone(grown.value))
    assert outcomes(act.submit(["after"]))[0].ok
