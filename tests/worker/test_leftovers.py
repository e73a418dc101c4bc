"""What a stopped job started does not run on in the next job's slot."""

import asyncio
import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import paceq
from servers import wait_until

# Each of these scripts writes the id of a long-lived process to the file `pid`.
GRANDCHILD = "sleep 60 & echo $! > pid; wait"
ORPHAN = "sleep 60 & echo $! > pid"
DEAF = "trap '' TERM; " + GRANDCHILD
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for path in tmp_path.glob("*pid"):
        if is_alive(pid := int(path.read_text())):
            os.kill(pid, 9)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def pid_in(name="pid"):
    return int(wait_until(lambda: Path(name).exists() and Path(name).read_text()))


def shell(script, **options):
    return lambda: subprocess.run(script, shell=True, capture_output=True, **options)


def in_the_background():
    subprocess.run(ORPHAN, shell=True)
    while True:
        time.sleep(0.01)


def in_a_fork():
    (process := FORK.Process(target=os.system, args=[GRANDCHILD])).start()
    process.join()


async def on_the_loop():
    await (await asyncio.create_subprocess_shell(GRANDCHILD)).wait()


async def on_a_thread():
    await asyncio.to_thread(shell(GRANDCHILD))


async def on_the_executor():
    await asyncio.get_running_loop().run_in_executor(None, shell(GRANDCHILD))


async def blocking_the_loop():
    shell(GRANDCHILD)()


WAYS = {
    "a shell's child": shell(GRANDCHILD),
    "an orphan that holds the pipe": shell(ORPHAN),
    "one that ignores SIGTERM": shell(DEAF),
    "its own session and environment": shell(ORPHAN, start_new_session=True, env={"PATH": os.defpath}),
    "an emptied environment": shell(f"exec env -i sh -c '{GRANDCHILD}'"),
    "os.system": lambda: os.system(GRANDCHILD),
} | {way.__name__: way for way in (in_the_background, in_a_fork, on_the_loop, on_a_thread, on_the_executor)}


def stop_and_follow(work, look, how="cancel", has_begun=pid_in):
    """Stop a job, and return what `look` gives in the next job of its limit."""
    limits = [paceq.Limit("one", concurrency=1)]
    first = paceq.job(work, actor_name="first", limits=limits, max_retries=0, time_limit=(how == "timeout") * 500)
    second = paceq.job(look, actor_name="second", limits=limits, priority=-1)
    with paceq.Worker(shutdown_timeout=0) as worker:
        message = first.send()
        has_begun()
        following = second.send()
        if how == "cancel":
            paceq.cancel(message.message_id)
        elif how == "lost lease":
            first.broker.store.release(worker.slots.lease.id, "stopped")
            paceq.cancel(message.message_id)
            worker.slots.lease.post(None)
        return paceq.result(following, timeout=20)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("way", [*WAYS, "blocking the loop"])
def test_a_cancelled_jobs_programs_end_before_the_next_job_starts(broker, way):
    assert not stop_and_follow(WAYS.get(way, blocking_the_loop), lambda: is_alive(pid_in()))


@pytest.mark.parametrize("way", ["a shell's child", "on_the_loop"])
def test_so_do_those_of_a_job_that_times_out(broker, way):
    assert not stop_and_follow(WAYS[way], lambda: is_alive(pid_in()), "timeout")


def test_a_lost_lease_ends_them_too(broker):
    stop_and_follow(shell(GRANDCHILD), lambda: None, "lost lease")
    wait_until(lambda: not is_alive(pid_in()), 10)


def test_a_worker_that_stops_leaves_none_behind(broker):
    paceq.job(shell(DEAF)).send()
    with paceq.Worker(shutdown_timeout=0):
        pid = pid_in()
    wait_until(lambda: not is_alive(pid), 10)


def test_a_program_can_clean_up_and_so_can_its_job(broker):
    def work():
        try:
            shell(f"trap 'echo program >> cleaned' TERM; {GRANDCHILD}")()
        finally:
            shell("sleep 0.3; echo job >> cleaned")()

    assert stop_and_follow(work, lambda: Path("cleaned").read_text().split()) == ["program", "job"]


@pytest.mark.parametrize(("pool", "seconds"), [("to_thread", 0.3), (None, 0.3), (ThreadPoolExecutor, 0.3), (None, 1.5)])
def test_a_call_on_a_thread_keeps_the_slot_until_it_ends(broker, pool, seconds):
    began, ended = threading.Event(), threading.Event()

    def slow():
        began.set()
        time.sleep(seconds)
        ended.set()

    async def work():
        if pool == "to_thread":
            await asyncio.to_thread(slow)
        await asyncio.get_running_loop().run_in_executor(pool and pool(), slow)

    assert stop_and_follow(work, lambda: ended.is_set(), has_begun=began.wait)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_nothing_else_is_ended(broker):
    def start(name):
        subprocess.run(f"sleep 60 & echo $! > {name}-pid", shell=True)

    @contextlib.contextmanager
    def setup():
        start("setup")
        with ProcessPoolExecutor(1, FORK) as pool:  # its process starts with the first call
            yield pool

    @paceq.job(setup=setup, max_retries=0)
    def work(name):
        pool = paceq.current().resource.submit(os.getpid).result()
        if name == "stopped":
            threading.Thread(target=start, args=["thread"]).start()
            shell(GRANDCHILD)()
        start(name)
        return pool

    with paceq.Worker(concurrency=1):
        earlier = paceq.job(start).send("earlier")
        paceq.result(earlier, timeout=20)
        message = work.send("stopped")
        pid_in(), pid_in("thread-pid")
        start("outside")  # Only now: a pool that forks while Popen starts a program makes Popen hang.
        paceq.cancel(message.message_id)
        assert is_alive(paceq.result(work.send("later"), timeout=20))
        assert not is_alive(pid_in())
    assert all(is_alive(pid_in(f"{name}-pid")) for name in ("setup", "earlier", "thread", "outside", "later"))


def test_a_program_starts_as_it_would_outside_a_job(broker):
    code = (
        "import os, signal; os.environ.pop('PACEQ_PROGRAM', 0); "
        "print(os.getpgrp(), os.getsid(0), signal.getsignal(2), signal.pthread_sigmask(0, []), dict(os.environ))"
    )

    def look():
        seen = [subprocess.check_output([sys.executable, "-c", code], text=True, env=env) for env in (None, {"A": "b"})]
        return [*seen, os.system("""test "$0" = sh && exit 3"""), os.system("kill $$")]

    os.putenv("SET_BY_A_LIBRARY", "yes")
    try:
        outside, job = look(), paceq.job(look)
        with paceq.Worker():
            assert paceq.result(job.send(), timeout=20) == outside
    finally:
        os.unsetenv("SET_BY_A_LIBRARY")


def test_the_local_store_outlives_a_stopped_job_that_started_it(broker, monkeypatch, tmp_path):
    broker.store.open("serve")
    monkeypatch.delenv("PACEQ_URL")
    monkeypatch.setenv("PACEQ_DIR", str(tmp_path / "local"))
    local, servers = paceq.Broker(), []

    def work():
        local.store.open("create")
        servers.append(local.store.connection.persist(lambda sockets: sockets.client.info()["process_id"]))
        shell(GRANDCHILD)()

    try:
        assert stop_and_follow(work, lambda: is_alive(servers[0]))
    finally:
        local.close()


def test_a_daemon_ends_a_jobs_programs_and_keeps_its_process(broker, daemon):
    Path("work.py").write_text(
        "import os, subprocess\ndef run(script): subprocess.run(script, shell=True); return os.getpid()"
    )
    worker = daemon("work.py:run", "--concurrency", "1")
    run = paceq.job(lambda script: None, actor_name="work.run")
    before = paceq.result(run.send("true"), timeout=60)
    message = run.send(GRANDCHILD)
    pid = pid_in()
    paceq.cancel(message.message_id)
    assert paceq.result(run.send("true"), timeout=20) == before
    assert not is_alive(pid)
    assert worker.stop() == 0
