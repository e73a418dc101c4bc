"""A rate is neither passed nor stalled when its numbers change, on a clock that the test moves."""

import pytest

import paceq
from driver import DAY, route
from paceq.options.declared_limit import parse_numbers
from paceq.store.records import LimitSpec
from simulation import Reply, Simulation
from timing import busiest


def spec(rate, burst=None, **options):
    numbers = parse_numbers(rate, burst)
    return LimitSpec(name="api", count=numbers.count, period=numbers.period, burst=burst, **options)


def work_for(seconds, worker, step=1):
    """Run whatever may start in that time, and return the permits' times."""
    driver, starts = worker.driver, []
    end = driver.now + seconds
    while driver.now < end:
        claimed = worker.exchange(1000)
        due = worker.reply.look_again
        starts += [held.permit.time for held in claimed]
        if claimed:
            worker.exchange(0, *(held.end() for held in claimed))
        driver.wait(max(0.02, min(due, step, end - driver.now)))
    return starts


class Changing:
    """A backlog under one limit, whose numbers `change` replaces by an override, a key's override or a deploy."""

    def __init__(self, driver, how, rate, burst=None, items=200, cost=None):
        self.driver, self.how = driver, how
        self.options = {"keyed": how == "key", "weighted": cost is not None}
        self.worker = driver.worker(limits=[spec(rate, burst, **self.options)])
        self.first = rate, burst
        bare = LimitSpec(name="api", **self.options)
        driver.submit("batch", route(bare), [(["k"], [cost] if cost else ())] * items)

    def change(self, rate, burst=None):
        if self.how == "deploy":
            old, self.worker = self.worker, self.driver.worker(limits=[spec(rate, burst, **self.options)])
            old.release()
        else:
            self.driver.store.control_limit("api", self.key, numbers=parse_numbers(rate, burst or 1))

    def change_back(self):
        if self.how == "deploy":
            self.change(*self.first)
        else:
            self.driver.store.control_limit("api", self.key, reset=True)

    @property
    def key(self):
        return "k" if self.how == "key" else None

    def run(self, seconds, step=1):
        return work_for(seconds, self.worker, step)


every_way = pytest.mark.parametrize("how", ["override", "key", "deploy"])


@every_way
def test_a_window_still_counts_after_a_spell_with_a_shorter_one(driver, how):
    limit = Changing(driver, how, "30/min", burst=30)
    spent = limit.run(1)
    limit.change("1/5s")
    between = limit.run(12)
    limit.change_back()
    assert (len(spent), len(between), limit.run(45)) == (30, 2, [])
    assert len(limit.run(5)) == 28


@pytest.mark.parametrize("how", ["override", "key"])
def test_starts_under_an_override_count_in_the_window_of_the_code(driver, how):
    limit = Changing(driver, how, "30/min", burst=30)
    limit.change("2/s")
    assert len(limit.run(20)) > 30
    limit.change_back()
    assert limit.run(35) == []


@every_way
@pytest.mark.parametrize("burst", [None, 1000])
def test_a_faster_rate_with_a_shorter_period_holds_at_once(driver, how, burst):
    limit = Changing(driver, how, "1000/day", burst, items=1200)
    assert limit.run(3)
    limit.change("20/s")
    starts = limit.run(5)
    assert len(starts) >= 90
    assert busiest(starts, 1) <= 20


@every_way
def test_a_burst_that_was_spent_is_not_paid_off_at_a_slower_rate(driver, how):
    limit = Changing(driver, how, "100/s", burst=100, items=110)
    assert len(limit.run(0.1)) == 100
    limit.change("1/10s")
    assert len(limit.run(25)) == 2


def test_a_daily_budget_reopens_on_time(driver):
    limit = Changing(driver, "override", "1000/day", burst=1000, items=2100)
    first = limit.run(2)
    driver.wait(DAY - 5)
    second = limit.run(8)
    assert len(first) == len(second) == 1000
    assert second[0] >= first[-1] + DAY


def test_a_long_window_is_kept_in_few_entries_and_still_holds(driver, server):
    limit = Changing(driver, "override", "600/h", burst=600, items=0)
    starts = []
    for _ in range(650):
        driver.send(route(LimitSpec(name="api")))
        starts += limit.run(0.01)
        driver.wait(2)
    assert len(starts) == 600
    assert server.call("STRLEN", f"{driver.store.connection.prefix}bucket:api") < 3500
    driver.wait(starts[0] + 3590 - driver.now)
    starts += limit.run(60)
    assert len(starts) > 615
    assert busiest(starts, 3600) == 600


@every_way
def test_an_overrun_is_not_paid_off_under_new_numbers(driver, how):
    limit = Changing(driver, how, "100000/day", cost=10)
    (held,) = limit.worker.exchange(1)
    limit.worker.exchange(0, held.end(settled={"api": 50_000}))
    limit.change("100/s")
    assert len(limit.run(5)) >= 25


def test_an_overrun_holds_others_back_for_one_period_at_most(driver):
    limit = Changing(driver, "override", "100/min", cost=10)
    (held,) = limit.worker.exchange(1)
    limit.worker.exchange(0, held.end(settled={"api": 50_000}))
    assert limit.run(59) == []
    assert limit.run(3)


def test_a_refund_for_a_start_that_was_forgotten_frees_no_other(driver):
    limit = Changing(driver, "override", "100/s", burst=100, cost=50)
    (slow,) = limit.worker.exchange(1)
    driver.wait(5)
    assert len(limit.run(0.01)) == 2
    limit.change("100/min", burst=100)
    assert limit.worker.exchange(5, slow.end(settled={"api": 0})) == []
    assert limit.run(50) == []


def test_a_refund_reaches_a_window_that_is_not_in_force(driver):
    limit = Changing(driver, "override", "100/min", burst=100, items=2, cost=90)
    (slow,) = limit.worker.exchange(1)
    limit.change("100/s")
    driver.wait(5)
    (unused,) = limit.worker.exchange(1)
    limit.worker.exchange(0, slow.end(settled={"api": 5}), unused.report("returned", unused=True))
    limit.change_back()
    assert len(limit.run(1)) == 1


@pytest.mark.parametrize("how", ["override", "key"])
def test_a_reset_ends_a_pause(driver, how):
    limit = Changing(driver, how, "10/s")
    (held,) = limit.worker.exchange(1)
    limit.worker.exchange(0, held.report("throttled", retry_after=3000))
    assert limit.run(2) == []
    limit.change_back()
    assert len(limit.run(2)) >= 19


@pytest.mark.parametrize("refused", [[10], [10, 100]])
def test_a_refusal_does_not_use_up_a_daily_burst(broker, refused):
    work = paceq.job(lambda item: item, rate="1000/day", burst=1000)
    work.submit(range(300))
    run = Simulation(work, lambda *_: Reply(0.02, refused=len(run.calls) in refused, retry_after=1))
    run.run(20)
    assert len(run.accepted()) == 300


def test_a_rate_that_was_learned_yesterday_does_not_slow_a_daily_burst(broker):
    work = paceq.job(lambda item: item, rate="50/day", burst=50)
    work.submit(range(50))
    run = Simulation(work, lambda *_: Reply(0.02, refused=len(run.calls) == 49, retry_after=1), slots=64)
    run.run(5).idle(DAY + 60)
    work.submit(range(40))
    assert len(run.run(5).accepted(DAY)) == 41


@every_way
def test_a_rate_that_was_learned_under_a_slow_one_does_not_hold_back_a_faster_one(driver, how):
    limit = Changing(driver, how, "1000/day")
    (held,) = limit.worker.exchange(1)
    limit.worker.exchange(0, held.report("throttled", retry_after=3))
    limit.change("20/s")
    assert limit.run(2.5) == []
    assert len(limit.run(3)) >= 40
