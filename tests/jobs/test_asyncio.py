import asyncio
import itertools
import os
import threading
import time

import pytest

import paceq
from paceq import aio
from servers import Server, wait_until


async def numbers(count):
    for number in range(count):
        yield number
        await asyncio.sleep(0)


def test_a_thousand_waiters_share_a_few_threads_and_connections(broker, server):
    double = paceq.job(lambda number: number * 2)
    threads, clients = threading.active_count(), len(server.call("CLIENT LIST"))

    async def main():
        sent = await asyncio.gather(*map(double.asend, range(1000)))
        results = asyncio.gather(*map(paceq.aresult, sent))
        maps = asyncio.gather(*(collect(double.amap([number])) for number in range(50)))
        while len(broker.store.inbox._listeners) < 1050:
            await asyncio.sleep(0.01)
        assert threading.active_count() - threads <= aio.THREADS + 1
        assert len(server.call("CLIENT LIST")) - clients <= aio.THREADS + 4
        with paceq.Worker():
            assert await results == [number * 2 for number in range(1000)]
            assert await maps == [[number * 2] for number in range(50)]

    asyncio.run(main())


async def collect(values):
    return [value async for value in values]


def test_aresult_tells_every_ending_apart(broker):
    @paceq.job
    async def check(number: int) -> tuple[int, int]:
        if number < 0:
            raise paceq.Fail("negative")
        return number, number

    async def main():
        good, bad = await check.asend(1), await check.asend(-1)
        with pytest.raises(TimeoutError):
            await paceq.aresult(good.message_id, timeout=0.01)
        with pytest.raises(paceq.NotFound):
            await paceq.aresult("nonsense")
        with pytest.raises(TypeError):
            await check.asend()
        with paceq.Worker():
            assert await paceq.aresult(good.message_id) == (1, 1)
            with pytest.raises(paceq.JobFailed, match="negative"):
                await paceq.aresult(bad.message_id)
        assert (await paceq.astatus(good.message_id)).state == "succeeded"

    asyncio.run(main())


@pytest.mark.parametrize("make", [range, numbers, lambda count: iter(range(count))])
def test_amap_and_asubmit_keep_order(broker, make):
    square = paceq.job(lambda number: number**2)

    async def main():
        assert await collect(square.amap(make(0))) == []
        assert await collect(square.amap(make(1100), window=400)) == expected
        return await square.asubmit(make(1100))

    expected = [number**2 for number in range(1100)]
    with paceq.Worker():
        assert list(asyncio.run(main()).values()) == expected


def test_amap_reads_only_its_window_and_cleans_up(broker, server):
    echo, read = paceq.job(lambda number: number), []

    async def endless():
        for number in itertools.count():
            read.append(number)
            yield number

    async def main():
        values = echo.amap(endless(), window=5)
        assert [await anext(values) for _ in range(3)] == [0, 1, 2]
        await values.aclose()

    with paceq.Worker():
        asyncio.run(main())
    assert len(read) <= 8
    assert not server.call("EXISTS", broker.store.connection.prefix + "names")


def test_failures_and_a_broken_input(broker):
    invert = paceq.job(lambda number: 1 / number, max_retries=0)

    async def broken():
        yield 1
        raise OSError("gone")

    async def main():
        with pytest.raises(paceq.JobFailed, match="item 1"):
            await collect(invert.amap([1, 0, 2]))
        first, failure, last = await collect(invert.amap([1, 0, 2], return_exceptions=True))
        assert (first, failure.outcome.error.type, last) == (1, "ZeroDivisionError", 0.5)
        values = invert.amap(broken())
        assert await anext(values) == 1
        with pytest.raises(OSError, match="gone"):
            await anext(values)
        with pytest.raises(OSError, match="gone"):
            await invert.asubmit(broken(), name="partial")

    with paceq.Worker():
        asyncio.run(main())
        with pytest.raises(paceq.Incomplete):
            paceq.Batch("partial").wait()


def test_an_input_that_blocks_does_not_block_the_loop(broker):
    echo, go_on = paceq.job(lambda number: number), threading.Event()

    def slow():
        yield 1
        assert go_on.wait(30)
        yield 2

    async def main():
        values = echo.amap(slow())
        assert await anext(values) == 1
        go_on.set()
        assert await collect(values) == [2]

    with paceq.Worker():
        asyncio.run(main())


def test_sends_wait_for_room_without_threads(broker):
    echo = paceq.job(lambda number: number, max_pending=2, when_full="wait")
    threads = threading.active_count()

    async def main():
        sends = [asyncio.create_task(echo.asend(number)) for number in range(100)]
        while sum(send.done() for send in sends) < 2:
            await asyncio.sleep(0.01)
        for choice in ("raise", 0.05):
            with pytest.raises(paceq.BacklogFull):
                await echo.asend_with_options(args=(0,), when_full=choice)
        assert sum(send.done() for send in sends) == 2
        assert threading.active_count() - threads <= aio.THREADS + 1
        with paceq.Worker():
            assert [await paceq.aresult(await send) for send in sends] == list(range(100))

    asyncio.run(main())


def test_waits_and_maps_outlast_a_restart_and_new_calls_fail_together(tmp_path):
    with Server(tmp_path, persistent=True) as server:
        broker = paceq.Broker(server.url)
        echo = paceq.job(lambda number: number, broker=broker)
        halfway, away = asyncio.Barrier(aio.THREADS + 3), asyncio.Event()

        async def interrupted():
            yield 1
            await halfway.wait()
            await away.wait()
            yield 2

        async def main():
            message = await echo.asend(7)
            waiter = asyncio.create_task(paceq.aresult(message, broker=broker))
            await asyncio.to_thread(wait_until, lambda: server.call("KEYS", "*watch*"))
            # More maps than there are threads, each with an item to store while the store is away.
            maps = asyncio.gather(*(collect(echo.amap(interrupted())) for _ in range(aio.THREADS + 2)))
            await halfway.wait()
            server.stop()
            away.set()
            await asyncio.sleep(0.05)
            began = time.monotonic()
            errors = await asyncio.gather(*map(echo.asend, range(500)), return_exceptions=True)
            assert {type(error) for error in errors} == {paceq.StoreUnavailable}
            assert time.monotonic() - began < 30  # in turns of eight, they would take two minutes
            server.start()
            with paceq.Worker(broker):
                assert await waiter == 7
                assert await maps == [[1, 2]] * (aio.THREADS + 2)

        asyncio.run(main())
        broker.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(broker):
    echo = paceq.job(lambda number: number)

    async def trip(number):
        return await asyncio.wait_for(paceq.aresult(await echo.asend(number)), 30)

    with paceq.Worker():
        assert asyncio.run(trip(1)) == 1
        if not (pid := os.fork()):
            status = 1
            try:
                status = asyncio.run(trip(42))
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 42
