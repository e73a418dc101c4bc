"""Rates, concurrency, keys, costs and pauses hold back jobs and callers of `acquire`, mostly on real workers."""

import asyncio
import threading
import time

import pytest

import paceq
from driver import route
from servers import wait_until
from timing import Gauge, busiest


def test_no_window_holds_too_many_cold_or_after_idling(driver):
    limited = route(paceq.Limit("calls", rate="2/300ms", burst=2).spec)
    workers, starts = [driver.worker(), driver.worker()], []
    for round, idle in enumerate([0, 0.25, 0.7], 1):  # The pauses end inside the last window, and then past it.
        driver.wait(idle)
        for _ in range(5):
            driver.send(limited)
        for worker in workers * 100:
            for held in worker.exchange(5):
                starts.append(held.permit.time)
                worker.exchange(0, held.end())
            if len(starts) == 5 * round:
                break
            driver.wait(0.01)
    assert len(starts) == 15
    assert busiest(starts, 0.3) == 2


def test_waiting_for_a_rate_uses_no_attempt(broker):
    work = paceq.job(lambda item: item, rate="200/s")
    with paceq.Worker():
        assert {(each.ok, each.attempts) for each in work.submit(range(200)).outcomes()} == {(True, 1)}


def test_a_held_job_delays_no_other(broker):
    slow = paceq.job(lambda item: item, actor_name="slow", rate="1/min")
    quick = paceq.job(lambda: "done", actor_name="quick")
    slow.submit(range(1000))
    with paceq.Worker(concurrency=1):
        assert quick.send().get_result(block=True, timeout=30_000) == "done"


def test_concurrency_is_reached_and_never_passed(broker):
    gauge, shared = Gauge(expect=5), paceq.Limit("shared", concurrency=5)
    first = paceq.job(lambda _: gauge.hold(0.02), actor_name="first", limits=[shared])
    second = paceq.job(lambda _: gauge.hold(0.02), actor_name="second", limits=[shared])
    batches = [first.submit(range(40)), second.submit(range(40), concurrency=4)]
    with paceq.Worker(), paceq.Worker():
        for batch in batches:
            batch.wait()
    assert gauge.peak == 5


@pytest.mark.parametrize("numbers", [{"concurrency": 1}, {"rate": "100/s"}])
def test_a_busy_worker_does_not_keep_a_shared_limit_to_itself(broker, numbers):
    shared = paceq.Limit("shared", **numbers)
    bulk = paceq.job(lambda _: time.sleep(0.01), actor_name="bulk", limits=[shared])
    rare = paceq.job(lambda: "done", actor_name="rare", limits=[shared])
    batch = bulk.submit(range(20_000))
    with paceq.Worker(actors=["bulk"]), paceq.Worker(actors=["rare"]):
        next(batch.outcomes())
        assert rare.send().get_result(block=True, timeout=30_000) == "done"


def test_keys_have_their_own_budgets_and_take_turns(broker):
    gauges, order = {"big": Gauge(expect=2), "small": Gauge(expect=2)}, []
    first_four = threading.Event()

    @paceq.job(limits=[paceq.Limit("tenant", concurrency=2, key=lambda tenant: tenant)])
    def work(tenant):
        order.append(tenant)
        if len(order) >= 4:
            first_four.set()
        first_four.wait(30)  # No slot is freed before the threads of the first claim have all begun.
        gauges[tenant].hold(0.02)

    batch = work.submit(["big"] * 40 + ["small"] * 4)
    with paceq.Worker():
        batch.wait()
    assert [gauge.peak for gauge in gauges.values()] == [2, 2]
    assert "small" in order[:4]


def test_any_text_is_a_key_and_one_can_have_other_numbers(broker):
    keys = ["", "a|b", "{x}", "\0", "é" * 5000, "é" * 5001]
    tenant = paceq.Limit("tenant", concurrency=1, key=lambda key: key)
    everyone = threading.Barrier(len(keys) + 2)
    work = paceq.job(lambda key: everyone.wait(30) and None, limits=[tenant], max_retries=0)
    batch = work.submit([*keys, "a|b", "a|b"])
    with paceq.Worker():
        wait_until(lambda: everyone.n_waiting == len(keys))
        tenant.set(key="a|b", concurrency=3)
        assert all(each.ok for each in batch.outcomes())


def test_costs_fill_the_window_and_one_too_high_fails_alone(broker):
    tokens = paceq.Limit("tokens", rate="100/200ms", cost=lambda cost: cost)
    work = paceq.job(lambda cost: time.monotonic(), limits=[tokens])
    with paceq.Worker():
        outcomes = list(work.submit([60, 101, 30, -1, "x", 60, 10, 90]).outcomes())
    failed = {each.item: each.error.message for each in outcomes if not each.ok}
    assert list(failed) == [101, -1, "x"]
    assert "allows 100 in 0.2 s" in failed[101] and "a cost is a number" in failed[-1]
    started = [each for each in outcomes if each.ok]
    assert busiest([each.value for each in started], 0.2, [each.item for each in started]) <= 100


def test_a_key_that_raises_is_an_error_of_that_send(broker):
    work = paceq.job(lambda doc: doc, limits=[paceq.Limit("tenant", concurrency=1, key=lambda doc: doc["tenant"])])
    with pytest.raises(paceq.InvalidInput, match="the key of limit 'tenant' raised KeyError"):
        work.send({})


def test_key_and_cost_may_take_fewer_arguments_than_the_job(broker):
    limit = paceq.Limit("mixed", rate="5/h", key=lambda tenant: tenant, cost=len)
    work = paceq.job(lambda text, tenant: text, limits=[limit])
    with paceq.Worker():
        outcomes = list(work.submit(["short", "too long"], params={"tenant": "acme"}).outcomes())
    assert [each.ok for each in outcomes] == [True, False]


def test_settling_returns_what_was_not_used(broker):
    tokens = paceq.Limit("tokens", rate="100/h", cost=lambda _: 100)
    work = paceq.job(lambda _: tokens.settle(0), limits=[tokens])
    with paceq.Worker():
        work.submit(range(5)).wait(30)


@pytest.mark.parametrize(
    "numbers",
    [{"concurrency": n} for n in (0, -1, 1.5, True)] + [{"rate": r} for r in ("0/s", "-1/s", "5 per", "5/0s", 5, "5/")],
)
def test_bad_numbers_are_refused_when_declared(numbers):
    [(setting, value)] = numbers.items()
    for declare in (lambda: paceq.Limit("name", **numbers), lambda: paceq.job(print, **numbers)):
        with pytest.raises(paceq.InvalidInput, match=f"{setting} {value!r}"):
            declare()


def test_an_override_acts_on_queued_jobs_until_it_is_reset(broker):
    calls = paceq.Limit("calls", rate="1/h")
    work = paceq.job(lambda item: item, limits=[calls])
    with paceq.Worker():
        batch = work.submit(range(20))
        next(batch.outcomes())
        calls.set(rate="1000/s")
        batch.wait(30)
        calls.reset()
        with pytest.raises(TimeoutError):
            work.submit(range(2)).wait(0.3)


def test_a_pause_holds_jobs_until_resumed(broker):
    tenant = paceq.Limit("tenant", concurrency=1, key=lambda key: key)
    work = paceq.job(lambda key: key, limits=[tenant])
    with paceq.Worker():
        for key in (None, "a"):
            tenant.pause(key=key)
            batch = work.submit(["a", "a"])
            with pytest.raises(TimeoutError):
                batch.wait(0.2)
            tenant.resume(key=key)
            batch.wait(30)


def test_a_worker_applies_limits_that_the_producer_did_not_know(broker):
    old = paceq.job(lambda _: None, actor_name="work", broker=paceq.Broker())
    batch, gauge = old.submit(range(12)), Gauge()
    paceq.job(lambda _: gauge.hold(0.01), actor_name="work", concurrency=1)
    with paceq.Worker():
        assert {each.attempts for each in batch.outcomes()} == {1}
    assert gauge.peak == 1


def test_throttled_pauses_and_uses_no_attempt(broker):
    starts = []

    @paceq.job(max_retries=0)
    def work(_):
        starts.append(time.monotonic())
        if len(starts) == 1:
            raise paceq.Throttled(retry_after=0.3)

    with paceq.Worker(concurrency=1):
        assert [(each.ok, each.attempts) for each in work.submit([1]).outcomes()] == [(True, 1)]
    assert starts[1] - starts[0] >= 0.3


def test_acquire_shares_the_budget_with_jobs(broker):
    gauge, calls = Gauge(expect=2), paceq.Limit("calls", concurrency=2)
    work = paceq.job(lambda _: gauge.hold(0.01), limits=[calls])

    async def use():
        async with calls.acquire(timeout=60):
            await asyncio.to_thread(gauge.hold, 0.01)

    async def use_often():
        await asyncio.gather(*(use() for _ in range(20)))

    with paceq.Worker():
        batch = work.submit(range(30))
        asyncio.run(use_often())
        batch.wait()
    assert gauge.peak == 2


def test_acquire_keeps_the_rate_and_times_out(broker):
    calls, starts = paceq.Limit("calls", rate="1/100ms", concurrency=1), []
    with calls.acquire():  # This starts the process's lease, which would otherwise count as waiting.
        pass
    began = time.monotonic()
    for _ in range(4):
        with calls.acquire():
            starts.append(time.monotonic())
    # A busy machine can read the clock late, which shortens the next gap, but never early.
    assert all(start - began >= 0.1 * earlier for earlier, start in enumerate(starts))
    with calls.acquire(), pytest.raises(TimeoutError), calls.acquire(timeout=0.2):
        pass
    with calls.acquire(timeout=30):
        pass
    with pytest.raises(paceq.InvalidInput, match="can never start"), calls.acquire(cost=2):
        pass


def test_acquire_inside_a_job_takes_no_second_slot(broker):
    calls = paceq.Limit("calls", concurrency=1)

    @paceq.job(limits=[calls], max_retries=0)
    def work():
        with calls.acquire(timeout=30):
            return "in"

    with paceq.Worker():
        assert work.send().get_result(block=True) == "in"
