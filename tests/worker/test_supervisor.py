"""Whatever a job or its process does, every item gets one outcome."""

import os
import signal
from pathlib import Path

import pytest

import paceq
from daemons import ACT, ACT_ASYNC, is_gone, outcomes, started, starts
from servers import Proxy, Server, wait_until

SLOW_BOOT = """
import time, dramatiq
class Slow(dramatiq.Middleware):
    def after_worker_boot(self, broker, worker):
        time.sleep(0.3)
dramatiq.get_broker().add_middleware(Slow())
"""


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


def test_blocked_jobs_time_out_and_spare_their_neighbour(supervise, act):
    supervise(ACT)
    neighbour = act.submit(["hold:spared"])
    old = started("hold:spared")
    ended = outcomes(act.submit(["sleep:timeout", "listen", "program"], timeout=0.5, retries=0))
    assert [each.error.type for each in ended] == ["TimeLimitExceeded"] * 3
    wait_until(lambda: outcomes(act.submit(["next"]))[0].value != old)
    Path("spared").touch()
    assert [each.value for each in outcomes(neighbour)] == [old]
    wait_until(lambda: is_gone(old) and is_gone(started("its-program")))


def test_a_cancelled_job_keeps_its_slot_until_it_is_gone(supervise, act):
    supervise(ACT)
    blocked = act.submit(["sleep:cancel"], concurrency=1, share="one")
    neighbour = act.submit(["hold:done"])
    old = started("sleep:cancel")
    started("hold:done")
    waiting = act.submit(["after-cancel"], concurrency=1, share="one")
    blocked.cancel()
    assert outcomes(blocked)[0].error.type == "Cancelled"
    wait_until(lambda: outcomes(act.submit(["next"]))[0].value != old)
    assert not starts("after-cancel")
    Path("done").touch()
    assert outcomes(waiting)[0].ok and outcomes(neighbour)[0].ok and is_gone(old)


def test_async_jobs_stop_even_if_they_block_the_loop(supervise, act_async):
    supervise(ACT_ASYNC)
    polite = act_async.submit(["await:polite"])
    old = started("await:polite")
    polite.cancel()
    assert outcomes(polite)[0].error.type == "Cancelled"
    act_async.submit(["await:neighbour"], retries=0)
    assert started("await:neighbour") == old
    blocking = act_async.submit(["sleep:async"])
    started("sleep:async")
    blocking.cancel()
    assert outcomes(blocking)[0].error.type == "Cancelled"
    assert started("await:neighbour", 2) != old and is_gone(old)


def test_a_job_that_holds_the_gil_fails_alone(supervise, act):
    supervise(ACT)
    ended = outcomes(act.submit(["x", "gil:3600", "y"], timeout=0.5, retries=0))
    assert [each.error and each.error.type for each in ended] == [None, "TimeLimitExceeded", None]


def test_a_messages_own_time_limit_counts(supervise, act):
    supervise(ACT)
    message = act.send_with_options(args=("gil:3601",), time_limit=500)
    with pytest.raises(paceq.JobFailed, match="TimeLimitExceeded"):
        paceq.result(message, 90)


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
