"""concurrency="auto", in simulated time. Calls take a second when the service is not overloaded."""

import random
import statistics

import pytest
from examples.service import SlidingWindow

import paceq
from simulation import Capacity, Reply, Simulation


def simulate(service, items, seconds, slots=1000):
    work = paceq.job(lambda item: item, concurrency="auto")
    work.submit(range(items))
    return Simulation(work, service, slots, tick=0.04).run(seconds)


@pytest.mark.parametrize("spread", [0, 1], ids=["even", "heavy tail"])
@pytest.mark.parametrize("capacity", [8, 40, 400])
def test_a_hidden_capacity_is_found(broker, capacity, spread):
    draw = random.Random(1).lognormvariate
    run = simulate(Capacity(capacity, lambda: draw(-(spread**2) / 2, spread)), capacity * 65, 60)
    settled = run.accepted(30)
    assert len(settled) >= 0.88 * capacity * 30
    assert statistics.mean(call.reply.seconds for call in settled) < 2


def test_the_level_does_not_outgrow_the_slots(broker):
    run = simulate(lambda *_: Reply(1), 2000, 60, slots=16)
    assert run.peak(0) == 16
    run.slots = 1000
    assert run.run(1).peak(60) <= 32


def test_a_service_that_gets_slower_by_itself_is_not_starved(broker):
    run = simulate(lambda now, _: Reply(1 if now < 20 else 3), 4000, 120, slots=64)
    assert run.peak(100) == 64


def test_overload_lowers_the_level_and_a_stray_503_does_not(broker):
    ends, stray = [], random.Random(1).random

    def service(now, _):
        ends[:] = [end for end in ends if end > now] + [now + 1]
        return Reply(1, overloaded=len(ends) > 50 or stray() < 0.005)

    run = simulate(service, 4000, 80)
    assert run.peak(30) < 70
    assert len(run.accepted(30)) >= 30 * 50


@pytest.mark.parametrize("quota", [20, 60], ids=["the quota binds", "the capacity binds"])
def test_quick_refusals_are_not_taken_for_the_base_latency(broker, quota):
    window, work = SlidingWindow(quota), Capacity(40, lambda: 1)

    def service(now, item):
        if window.wait(now, 1):
            return Reply(0.005, refused=True)
        window.spend(now, 1)
        return work(now, item)

    run = simulate(service, 4000, 90)
    assert len(run.accepted()) < len(run.calls) or quota == 60
    settled = run.accepted(30)
    assert len(settled) >= 0.75 * min(quota, 40) * 60
    assert statistics.mean(call.reply.seconds for call in settled) < 2
