"""Producers in web servers that import the application first, and then fork or turn to gevent."""

import asyncio
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest

import paceq

# A lost wake-up is made up for by a slow look after 5 s. With that put off, a wait that is not woken never ends.
SITE = """
import asyncio, json, time
import paceq, paceq.batches.asyncio_driver, paceq.limits.acquire, paceq.aio, paceq.store.inbox

paceq.aio.SLOW_LOOK = paceq.store.inbox.SLOW_LOOK = 600
double = paceq.job(lambda number: None, actor_name="double")
one = paceq.Limit("one", concurrency=1)

def result():
    return paceq.result(double.send(1))

def map():
    return list(double.map([1, 2]))

def submit():
    batch = double.submit([1, 2])
    values = list(batch.values())
    batch.delete()
    return values

def acquire():
    with one.acquire():
        time.sleep(0.01)
    return "admitted"

def with_asyncio():
    async def main():
        async with one.acquire():
            return [await paceq.aresult(await double.asend(1)), *[each async for each in double.amap([2])]]
    return asyncio.run(main())

def new_broker():
    return paceq.result(double.send(1), broker=paceq.Broker())

def everything():
    return [result(), map(), submit(), acquire(), with_asyncio()]

def app(environ, respond):
    respond("200 OK", [])
    return [json.dumps(globals()[environ["PATH_INFO"][1:]]()).encode()]
"""
EVERYTHING = [2, [2, 4], [2, 4], "admitted", [2, 4]]


@pytest.fixture
def site(broker, tmp_path):
    """Writes the application, whose job runs on a worker in the test's own process."""

    @paceq.job(actor_name="double")
    async def double(number):

        await asyncio.sleep(0.05)  # so that the caller has to be woken
        return number * 2

    with paceq.Worker():
        yield lambda before="", after="": (tmp_path / "web.py").write_text(before + SITE + after)


@pytest.mark.parametrize("warm_up", ["", "everything()"], ids=["imported", "used"])
def test_gunicorn_with_gevent_after_the_application_was_loaded(site, spawn, warm_up):
    site(after=warm_up)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"-k gevent --preload --no-control-socket -b fd://{listener.fileno()} web:app"
        spawn("-m", "gunicorn", *options.split(), pass_fds=[listener.fileno()])

        def get(path):
            with urlopen(f"http://127.0.0.1:{listener.getsockname()[1]}/{path}", timeout=30) as reply:
                return json.load(reply)

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(get, ["acquire"] * 4)) == ["admitted"] * 4
            assert list(pool.map(get, ["result"] * 4)) == [2] * 4
        assert get("new_broker") == 2
        assert get("everything") == EVERYTHING


def test_a_fork_that_runs_no_python_hooks_as_uwsgi_makes(site, spawn):
    site()
    program = """
import ctypes, json, os, time, web
web.everything()
time.sleep(1)  # A thread that wants the GIL at the very moment of such a fork leaves Python itself stuck.
if ctypes.PyDLL(None).fork():
    os.wait()
print(json.dumps(web.everything()))
"""
    process = spawn("-c", program, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, err = process.communicate(timeout=30)
    assert ([*map(json.loads, out.splitlines())], err) == ([EVERYTHING] * 2, "")


def test_greenlets_that_a_fork_inherits_leave_the_parents_lease_and_wake_ups_alone(site, spawn):
    site(before="from gevent import monkey; monkey.patch_all()")
    program = """
import web, json, os, time
with web.one.acquire():
    if not os.fork():
        time.sleep(600)
    time.sleep(2.5)  # past the next renewal of the lease, and the one reply that both were waiting for at the fork
    print(json.dumps([web.result() for _ in range(6)]))
print(json.dumps([web.acquire() for _ in range(6)]), flush=True)
"""
    process = spawn("-uc", program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert [process.stdout.readline().strip() for _ in range(2)] == [json.dumps([each] * 6) for each in (2, "admitted")]
    assert process.wait(30) == 0
