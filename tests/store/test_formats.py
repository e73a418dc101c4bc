"""When a namespace is raised to format 2."""

import msgspec
import pytest

from driver import route
from paceq.store import formats
from paceq.store.arguments import ExchangeArgs


@pytest.fixture(autouse=True)
def always_ask(monkeypatch):
    monkeypatch.setattr(formats, "_TRUSTED", -1)


def start_earlier_worker(driver):
    """Open a lease whose record does not say which format it reads."""
    info = {"host": "host", "pid": 1, "slots": 1, "queues": ["q"], "actors": ["a"], "limits": []}
    driver.store.exchange(ExchangeArgs("old", 1, "old wake", 0, [], 0.005, worker=info))


def test_only_a_process_that_may_stamp_raises_the_format(driver, server):
    driver.worker()
    assert not driver.store.allows_format_2(may_stamp=False)
    with server.client() as client:
        assert msgspec.msgpack.decode(client.hget(f"{driver.store.connection.prefix}meta", "meta"))["format"] == 1
    assert driver.store.allows_format_2()
    assert driver.store.allows_format_2(may_stamp=False)


def test_an_earlier_worker_holds_the_format_until_it_stops(driver):
    start_earlier_worker(driver)
    assert not driver.store.allows_format_2()
    driver.store.release("old", "stopped")
    assert driver.store.allows_format_2()


def test_an_earlier_worker_outlasts_an_outage_but_not_its_lease(driver):
    start_earlier_worker(driver)
    driver.now += 600
    assert not driver.store.allows_format_2()
    driver.now += 600
    assert driver.store.allows_format_2()
    driver.store.upkeep()


def test_a_worker_is_told_that_this_release_sent_the_work(driver):
    driver.send(route())
    driver.submit("batch", route(actor="b"), [(None, ())])
    worker = driver.worker()
    held = worker.exchange(2)
    assert [each.route.sender_format for each in held] == [2, 2]
    worker.exchange(0, *[each.end() for each in held])
