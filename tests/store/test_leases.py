"""A lease is renewed on time while its process lives, and ends on time once that has died."""

import asyncio
import time

import dramatiq
import pytest

import paceq
from driver import Driver, route
from paceq.store.records import LimitSpec
from servers import Proxy

ONE = route(LimitSpec(name="one", concurrency=1))


@pytest.fixture
def driver(broker):
    return Driver(broker.store)


def visit(driver, after):
    """A process starts after so many seconds of silence, asks for a job and ends. Returns the jobs that it got."""
    driver.now += after
    visitor = driver.worker()
    claimed = visitor.exchange(1)
    visitor.release()
    return claimed


@pytest.mark.parametrize(("gap", "visits"), [(3, 4), (6, 3), (60, 2), (86400, 2)])
def test_a_dead_lease_ends_though_only_short_processes_follow(driver, gap, visits):
    driver.send(ONE)
    assert driver.worker().exchange(1)
    assert [len(visit(driver, gap)) for _ in range(visits)] == [0] * (visits - 1) + [1]


def test_a_live_lease_outlasts_each_outage_whoever_calls_first(driver):
    driver.send(ONE)
    holder = driver.worker()
    assert holder.exchange(1)
    for outage in (60, 6, 11, 60, 60, 6, 60):
        assert not visit(driver, outage)
        assert not visit(driver, 4)
        holder.exchange()
        assert not holder.reply.lost


def test_a_dead_producer_is_given_up_though_only_short_processes_follow(driver):
    idle = route(actor="unserved")
    driver.append(driver.open("submitted", idle), idle, [(None, ())])
    driver.append(driver.open("mapped", idle, keep=20, streamed=True), idle, [(None, ())])
    for _ in range(5):
        visit(driver, 6)
    assert driver.store.read_batch("submitted")[0].progress.abandoned
    with pytest.raises(paceq.NotFound):
        driver.store.read_batch("mapped")


@pytest.fixture
def distant(broker, server):
    """The global broker, behind a proxy."""
    with Proxy(server, delay=0.005) as proxy:
        dramatiq.set_broker(distant := paceq.Broker(proxy.url))
        yield proxy
        distant.close()


def test_a_crowd_of_waiters_shares_exchanges_and_costs_no_holder_its_slot(distant, monkeypatch):
    held, free = paceq.Limit("held", concurrency=2), paceq.Limit("free", concurrency=100_000)
    connection, calls = held.broker.store.connection, []
    call = connection.call
    monkeypatch.setattr(
        connection, "call", lambda *words, **named: calls.append(time.monotonic()) or call(*words, **named)
    )

    async def use(limit, **options):
        async with limit.acquire(**options):
            pass

    async def crowd(limit, **options):
        return await asyncio.gather(*(use(limit, **options) for _ in range(3000)), return_exceptions=True)

    with held.acquire(), held.acquire():
        assert asyncio.run(crowd(free)) == [None] * 3000
        assert {type(each) for each in asyncio.run(crowd(held, timeout=0.3))} == {TimeoutError}
        with pytest.raises(TimeoutError), held.acquire(timeout=0.2):
            pass
    assert len(calls) < 600
    with held.acquire(timeout=30), held.acquire(timeout=30):  # Those who gave up have left the line.
        pass


def test_a_waiter_that_can_never_start_is_told_even_behind_a_crowd(broker):
    held, tokens = paceq.Limit("held", concurrency=1), paceq.Limit("tokens", rate="10/hour", burst=10)

    async def use(limit, **options):
        async with limit.acquire(**options):
            pass

    async def main():
        crowd = [asyncio.create_task(use(held)) for _ in range(1100)]
        await use(tokens, cost=10)
        waiter = asyncio.create_task(use(tokens, cost=8, timeout=15))
        await asyncio.sleep(0.5)
        tokens.set(rate="5/hour")
        with pytest.raises(paceq.InvalidInput, match="can never start"):
            await waiter
        for task in crowd:
            task.cancel()

    with held.acquire():
        asyncio.run(main())


def test_a_waiter_keeps_waiting_when_its_lease_is_lost(broker):
    calls = paceq.Limit("calls", concurrency=1)
    calls.pause()

    async def main():
        waiter = asyncio.create_task(calls.acquire(timeout=30).__aenter__())
        connection = broker.store.connection
        while not (leases := connection.persist(lambda sockets: sockets.client.hkeys(connection.prefix + "leases"))):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        broker.store.release(leases[0].decode(), "died")
        calls.resume()
        await waiter

    asyncio.run(main())
