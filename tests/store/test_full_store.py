"""A server that is at its `maxmemory`, or that caps the size of a request."""

import asyncio
import re
import time
from contextlib import ExitStack

import dramatiq
import pytest
from dramatiq.results import ResultFailure

import paceq
from paceq.batches import thread_driver
from paceq.errors import EncodeError, StoreError
from paceq.store.connection.connection import Connection
from servers import Server, wait_until

KB, MB = 10**3, 10**6


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a server with these options, and makes it the global broker's and that of `paceq.run`."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def serve(*options):
            server = stack.enter_context(Server(tmp_path / "redis", *options))
            monkeypatch.setenv("PACEQ_URL", server.url)
            dramatiq.set_broker(broker := paceq.Broker())
            stack.callback(broker.close)
            return server

        yield serve


def memory(server, figure="used_memory"):
    return server.call("INFO", "memory")[figure]


def fill(server):
    """Leave the server full, whatever paceq frees."""
    server.call("CONFIG", "SET", "maxmemory", 1)


def refusals(server):
    figures = server.call("INFO", "errorstats").get("errorstat_OOM", 0)
    return int(re.sub(r"\D", "", str(figures)))  # Only later versions of redis-py parse them.


def inflate(size):
    return "x" * size


def echo(text):
    return text


@pytest.mark.parametrize("how", ["submit", "send"])
def test_jobs_whose_results_fill_the_server_wait_for_room(serve, caplog, how):
    server, runs = serve("--maxmemory", "8mb"), []
    work = paceq.job(lambda size: runs.append(size) or inflate(size))
    sent = work.submit([100 * KB] * 400) if how == "submit" else [work.send(100 * KB) for _ in range(400)]
    with paceq.Worker(concurrency=4):
        wait_until(lambda: refusals(server) > 15 or len(runs) == 400)
        assert memory(server) < 11 * MB
        assert "jobs wait for room" in caplog.text
        waiting = sent.status() if how == "submit" else paceq.status(sent[-1].message_id)
        assert [reason.kind for reason in waiting.reasons] == ["memory"]
        server.call("CONFIG", "SET", "maxmemory", "100mb")
        values = sent.values() if how == "submit" else (message.get_result(block=True) for message in sent)
        assert list(map(len, values)) == [100 * KB] * 400
    assert len(runs) == 400


def test_jobs_that_free_memory_run_on_a_full_server_beside_those_that_wait(serve):
    server, runs = serve(), []
    grow, shrink = paceq.job(inflate), paceq.job(lambda text: runs.append(len(text)))
    large, small = grow.submit([100 * KB] * 200), grow.submit([1] * 300)
    for _ in range(600):
        shrink.send(inflate(2 * KB))
    fill(server)
    with paceq.Worker(concurrency=4):
        assert list(small.values()) == ["x"] * 300
        wait_until(lambda: len(runs) == 600)
    assert large.status().succeeded < 20


def test_acquire_works_on_a_full_server(serve):
    server, calls = serve(), paceq.Limit("calls", concurrency=1)

    @paceq.job(max_retries=0)
    def work(item):
        with calls.acquire(timeout=30):
            return item

    batch = work.submit(range(20))
    fill(server)
    with calls.acquire(timeout=30), pytest.raises(TimeoutError), calls.acquire(timeout=0.1):
        pass
    with paceq.Worker():
        assert list(batch.values()) == list(range(20))


def test_a_job_that_has_started_can_send_on_a_full_server_but_not_without_end(serve):
    server, child = serve(), paceq.job(echo, queue_name="unserved")
    parent = paceq.job(lambda size: child.send(inflate(size)) and None, max_retries=0)
    batch = parent.submit([100 * KB] * 100)
    fill(server)
    with paceq.Worker(concurrency=2, queues=["default"]):
        wait_until(lambda: refusals(server) > 40 or batch.status().failed)
        assert 0 < batch.status().succeeded < 10
        server.call("CONFIG", "SET", "maxmemory", 0)
        assert list(batch.values()) == [None] * 100


def by_map(function, items):
    work = paceq.job(function)
    with paceq.Worker(concurrency=4):
        return list(work.map(items))


def by_amap(function, items):
    work = paceq.job(function)

    async def collect():
        return [value async for value in work.amap(items)]

    with paceq.Worker(concurrency=4):
        return asyncio.run(collect())


def by_run(function, items):
    return paceq.run(function, items, concurrency=4)


def by_map_of_a_tied_input(function, items):
    """The thread that collects also reads the input, as it does for a database's cursor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thread_driver, "is_tied_to_caller", lambda _: True)
        return by_map(function, items)


COLLECTORS = [by_map, by_amap, by_run, by_map_of_a_tied_input]


def echo_the_first_late(text):
    time.sleep(0.5 if text.startswith("0 ") else 0)
    return text


@pytest.mark.parametrize("collect", COLLECTORS)
def test_a_stream_larger_than_the_server_ends_in_order(serve, collect):
    server = serve("--maxmemory", "8mb")
    items = [f"{index} {inflate(200 * KB)}" for index in range(80)]
    assert collect(echo_the_first_late, items) == items
    assert refusals(server) > 0


@pytest.mark.parametrize("collect", COLLECTORS)
def test_a_stream_goes_on_when_others_have_filled_the_server(serve, collect):
    server = serve()

    def items():
        yield "first"
        wait_until(lambda: server.call("HLEN", "{paceq}:batches"))
        fill(server)
        yield from [inflate(400 * KB)] * 8

    assert list(map(len, collect(echo, items()))) == [5] + [400 * KB] * 8


def test_a_submit_that_fills_the_server_says_so_and_can_be_completed(serve):
    server, work = serve("--maxmemory", "8mb"), paceq.job(lambda text: len(text))
    items = [inflate(100 * KB)] * 150
    with pytest.raises(StoreError, match="out of memory"):
        work.submit(items, name="large")
    server.call("CONFIG", "SET", "maxmemory", "100mb")
    with paceq.Worker():
        assert list(work.submit(items, name="large").values()) == [100 * KB] * 150


# A cap on requests. One is on each word of a request, and the other on the whole; both close the connection.

CAPS = ["--proto-max-bulk-len", "--client-query-buffer-limit"]


@pytest.mark.parametrize("cap", CAPS)
def test_a_value_past_the_servers_cap_fails_its_job_alone(serve, cap):
    serve(cap, "10mb")
    runs = []
    work = paceq.job(lambda size: runs.append(size) or inflate(size))
    batch, message = work.submit([1, 11 * MB, 2, 7 * MB, 7 * MB, 3]), work.send(11 * MB)
    with paceq.Worker():
        batch.wait(60)
        with pytest.raises(ResultFailure, match=r"EncodeError.*11\.0 MB"):
            message.get_result(block=True, timeout=60_000)
    outcomes = list(batch.outcomes())
    assert [each.ok and len(each.value) for each in outcomes] == [1, False, 2, 7 * MB, 7 * MB, 3]
    assert (outcomes[1].error.type, outcomes[1].attempts, len(runs)) == ("EncodeError", 1, 7)


@pytest.mark.parametrize("cap", CAPS)
def test_a_send_past_the_servers_cap_is_refused(serve, cap):
    serve(cap, "2mb")
    work = paceq.job(lambda text, more="": len(text))
    with pytest.raises(EncodeError, match=r"3\.0 MB.*raise the server's"):
        work.send(inflate(3 * MB))
    with pytest.raises(EncodeError, match=r"3\.0 MB"):
        work.submit(["a"], params={"more": inflate(3 * MB)})
    with paceq.Worker():
        assert work.send("abc").get_result(block=True) == 3


@pytest.mark.parametrize("cap", CAPS)
def test_an_item_past_the_servers_cap_fails_alone(serve, cap):
    serve(cap, "1mb")
    work = paceq.job(lambda text: len(text))
    sizes = [1, 700 * KB, 700 * KB, 3 * MB, 2]
    batch = work.submit(map(inflate, sizes), name="texts")
    with paceq.Worker():
        batch.wait(60)
        mapped = list(work.map(map(inflate, sizes), return_exceptions=True))
    expected = [1, 700 * KB, 700 * KB, "EncodeError", 2]
    assert [each.value or each.error.type for each in batch.outcomes()] == expected
    assert [each if isinstance(each, int) else each.outcome.error.type for each in mapped] == expected
    assert batch.retry() == 0  # The job must never run on what stands for the item.
    assert work.submit(map(inflate, sizes), name="texts").status().total == 5


def test_a_value_past_the_servers_cap_is_a_failure_to_callbacks_too(serve):
    serve("--proto-max-bulk-len", "2mb")
    heard = []
    on_success = dramatiq.actor(lambda *_: heard.append("success"), actor_name="on_success")
    on_failure = dramatiq.actor(lambda _, error: heard.append(error["type"]), actor_name="on_failure")
    paceq.job(inflate).send_with_options(args=[3 * MB], on_success=on_success, on_failure=on_failure)
    with paceq.Worker():
        assert wait_until(lambda: heard) == ["EncodeError"]


def test_values_that_pass_the_servers_cap_only_together_are_all_stored(serve, monkeypatch):
    serve("--client-query-buffer-limit", "1mb")
    call = Connection.call

    def capped(self, name, arguments, reply, attached=object, blobs=(), *rest, **named):
        """Redis 7.0 caps each word of a request. This pads the words to one, for a cap on the whole."""
        padding = [bytes(sum(map(len, blobs)))] if name == "exchange" else []
        time.sleep(0.05 if name == "exchange" else 0)  # Results gather meanwhile.
        return call(self, name, arguments, reply, attached, [*blobs, *padding], *rest, **named)

    monkeypatch.setattr(Connection, "call", capped)
    batch = paceq.job(inflate).submit([400 * KB] * 16)
    with paceq.Worker():
        assert list(map(len, batch.values())) == [400 * KB] * 16


def test_a_callback_past_the_servers_cap_fails_the_job_that_sends_it(serve):
    serve("--proto-max-bulk-len", "2mb")
    first, second = dramatiq.actor(inflate), dramatiq.actor(echo)
    pipeline = (first.message(3 * MB) | second.message()).run()
    with paceq.Worker():
        wait_until(lambda: paceq.status(pipeline.messages[0].message_id).state == "failed")
