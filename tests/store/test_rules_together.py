"""Where the store's rules meet each other, a repeated call, or the last release."""

import msgspec
import pytest
from msgspec.structs import replace

from driver import DAY, entry, route
from paceq.outcome import Error
from paceq.store import pack, views
from paceq.store.records import LimitSpec, Send

KEYED = LimitSpec(name="tenant", concurrency=1000, keyed=True)


def raised(held, kind, delay=None):
    """The report of an attempt that raised. With a `delay`, the item is retried."""
    error = Error(kind, "")
    return (
        held.report("retry", pack(held.entry), delay=delay, error=error) if delay else held.end("failed", error=error)
    )


def submit_on_trial(driver, count):
    place = driver.open("batch", route(), max_streak=1000)
    driver.store.report_batch(driver.append(place, route(), [(None, ())] * count), "sealed")


def batch_view(driver):
    return views.batch(driver.store, "batch")[0]


def test_a_probe_is_retried_though_the_trial_had_parked_its_lane(driver):
    worker = driver.worker()
    submit_on_trial(driver, 300)
    *alike, other = worker.exchange(99)
    worker.exchange(0, *(raised(held, "KeyError") for held in alike[:-1]), raised(alike[-1], "KeyError", delay=1))
    # Another type of error starts the count again, and the first probe is held back like any other item.
    running = worker.exchange(200, raised(other, "ValueError"))
    assert len(running) == 99
    driver.wait(2)
    assert not worker.exchange(200)
    worker.exchange(0, *(raised(held, "ValueError", delay=1) for held in running))
    for _ in range(5):
        driver.wait(2)
        worker.exchange(0, *(raised(held, "ValueError") for held in worker.exchange(200)))
    assert batch_view(driver).stopped == "failures"


def test_the_last_release_can_retry_a_batch_that_its_trial_stopped(driver, released):
    worker = driver.worker()
    submit_on_trial(driver, 200)
    worker.exchange(0, *(raised(held, "KeyError") for held in worker.exchange(100)))
    driver.store.upkeep()
    assert batch_view(driver).stopped == "failures"
    with released():
        assert driver.store.control_batch("retry", "batch") == 200
    # The job has been mended, and the workers learn of its limits anew.
    worker.exchange(0, *(held.report("moved", pack(held.entry), route=route()) for held in worker.exchange(200)))
    assert len(worker.exchange(200)) == 200


def test_an_incomplete_batch_that_the_last_release_revives_calls_back_again(driver, released):
    worker, on_done = driver.worker(), (Send(route(actor="b")), entry("callback"))
    driver.store.report_batch(driver.open("batch", route(), on_done), "abandoned")
    driver.store.control_batch("cancel", "batch")
    (first,) = worker.exchange(5)
    worker.exchange(0, first.end())
    with released():
        place = driver.append(driver.open("batch", route(), on_done), route(), [(None, ())])
        driver.store.control_batch("retry", "batch")
        driver.store.report_batch(place, "sealed")
    (item,) = worker.exchange(5)
    assert [held.route.actor for held in worker.exchange(5, item.end())] == ["b"]


def test_a_repeated_send_does_not_bring_forward_what_its_job_has_sent(driver):
    worker, poll = driver.worker(), (Send(route(), unique="key"), pack(entry("poll")))
    driver.store.send(*poll)
    (held,) = worker.exchange(1)
    driver.send(route(), unique="key", sender="poll", delay=DAY)
    worker.exchange(0, held.end())
    assert driver.store.send(*poll) == "poll"
    assert not worker.exchange(1)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_repeated_send_that_was_renamed_adds_nothing_once_its_first_id_is_free(driver, has_ended):
    worker = driver.worker()
    driver.store.send(Send(route()), pack(entry("shared")))
    copy = Send(route()), pack(msgspec.structs.replace(entry("shared"), since=2.0, payload=b"other"))
    renamed = driver.store.send(*copy)
    first, second = worker.exchange(2)
    worker.exchange(0, first.end(), *[second.end()] * has_ended)
    assert driver.store.send(*copy) == renamed
    assert not worker.exchange(1)


def test_many_lanes_that_wait_for_memory_do_not_hold_back_other_jobs(driver, monkeypatch):
    worker = driver.worker()
    driver.submit("large", route(KEYED), [([str(key)], ()) for key in range(1100)])
    (held,) = worker.exchange(1)
    small = driver.send(route(actor="b", priority=1))
    exchange = driver.store.exchange
    monkeypatch.setattr(driver.store.connection, "permits_transactions", lambda: False)  # A full server refuses them.
    monkeypatch.setattr(driver.store, "exchange", lambda args, *rest: exchange(replace(args, full=True), *rest))
    worker.exchange(0, held.end(value=b"1" * 300_000))
    driver.wait(1)
    claimed = worker.exchange(1)
    assert [each.entry.id for each in claimed] == [small]
