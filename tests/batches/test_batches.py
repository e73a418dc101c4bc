import asyncio
import itertools
import random
import sqlite3
import threading
import time
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date

import pytest

import paceq
from servers import wait_until


def test_result_i_belongs_to_item_i(broker):
    @paceq.job(min_backoff=1, max_retries=1)
    def work(item):
        time.sleep(random.random() / 100)
        if item == "bad" or (item == "flaky" and paceq.current().attempt == 1):
            raise ValueError(item)
        return [item, paceq.current().index]

    items = ["a", "flaky", "a", "bad", "b"] * 20
    with paceq.Worker():
        outcomes = list(work.submit(items).outcomes())

    assert [(each.index, each.item) for each in outcomes] == list(enumerate(items))
    for each in outcomes:
        assert each.attempts == (2 if each.item in ("flaky", "bad") else 1)
        if each.item == "bad":
            assert (each.ok, each.error.type, each.error.message) == (False, "ValueError", "bad")
            assert "raise ValueError(item)" in each.error.traceback
        else:
            assert (each.ok, each.value) == (True, [each.item, each.index])


def test_falsy_values_are_successes(broker):
    echo = paceq.job(lambda item: item)
    items = [None, 0, "", [], False]
    with paceq.Worker():
        assert repr(list(echo.map(items))) == repr(items)
        assert repr([echo.send(item).get_result(block=True) for item in items]) == repr(items)


def test_map_reads_an_endless_input_only_a_window_ahead(broker):
    double = paceq.job(lambda n: 2 * n)
    numbers = itertools.count()
    with paceq.Worker():
        values = double.map(numbers, window=50)
        assert list(itertools.islice(values, 200)) == list(range(0, 400, 2))
        values.close()
    assert next(numbers) <= 250


def test_map_gives_results_while_its_input_is_silent(broker):
    echo = paceq.job(lambda item: item)
    seen = threading.Event()

    def items():
        yield 1
        assert seen.wait(60)
        yield 2

    with paceq.Worker():
        values = echo.map(items())
        assert next(values) == 1
        seen.set()
        assert list(values) == [2]


def test_map_raises_or_returns_failures(broker):
    invert = paceq.job(lambda n: 1 / n, max_retries=0)
    with paceq.Worker():
        with pytest.raises(paceq.JobFailed, match="item 1 failed: ZeroDivisionError"):
            list(invert.map([1, 0, 2]))
        one, failure, half = invert.map([1, 0, 2], return_exceptions=True)
    assert (one, failure.outcome.item, half) == (1, 0, 0.5)


def test_map_raises_its_inputs_error_after_the_items_before_it(broker):
    echo = paceq.job(lambda item: item)

    def items():
        yield from range(3)
        raise OSError("disk")

    got = []
    with paceq.Worker(), pytest.raises(OSError, match="disk"):
        got.extend(echo.map(items()))
    assert got == [0, 1, 2]


def test_map_and_run_read_a_cursor_on_its_own_thread(broker, tmp_path, monkeypatch):
    monkeypatch.setenv("PACEQ_DIR", str(tmp_path))
    first = paceq.job(lambda row: row[0])
    with closing(sqlite3.connect(":memory:")) as database, paceq.Worker():
        query = "with recursive n(i) as (select 0 union all select i + 1 from n limit 20) select i from n"
        for window in (1, 5, 100):
            assert list(first.map(database.execute(query), window=window)) == list(range(20))
        assert paceq.run(first, database.execute(query), progress=False) == list(range(20))
        with pytest.raises(sqlite3.ProgrammingError, match="pass a list"):
            list(first.map(row for row in database.execute(query)))


def test_maps_input_sees_the_callers_context(broker):
    echo, tenant = paceq.job(lambda item: item), ContextVar("tenant")
    tenant.set("acme")
    with paceq.Worker():
        assert list(echo.map(tenant.get() for _ in range(2))) == ["acme", "acme"]


def test_empty_input(broker):
    echo = paceq.job(lambda item: item)
    assert list(echo.map([])) == []
    assert list(echo.submit([]).outcomes()) == []


def test_async_jobs_share_one_thread(broker):
    barrier = asyncio.Barrier(200)

    @paceq.job
    async def meet(_):
        await barrier.wait()
        return threading.get_ident()

    with paceq.Worker(concurrency=200):
        assert len(set(meet.map(range(200)))) == 1


@dataclass
class Visit:
    day: date


def test_items_params_and_values_are_restored(broker):
    @paceq.job
    def move(visit: Visit, year: int) -> Visit:
        return Visit(visit.day.replace(year=year))

    with paceq.Worker():
        assert list(move.map([Visit(date(2020, 1, 2))], params={"year": "2030"})) == [Visit(date(2030, 1, 2))]


def test_what_cannot_be_encoded_fails_alone_and_at_once(broker):
    work = paceq.job(lambda item: object() if item == "bad value" else item)
    with paceq.Worker():
        outcomes = list(work.submit([1, object(), "bad value", 4]).outcomes())
    assert [(each.ok, each.attempts) for each in outcomes] == [(True, 1), (False, 0), (False, 1), (True, 1)]
    assert all("<object object" in each.error.message for each in outcomes[1:3])


def test_retry_never_runs_a_job_on_the_repr_of_an_item(broker):
    results = iter([object(), "second try"])
    batch = paceq.job(lambda item: next(results)).submit([object(), "item"])
    with paceq.Worker():
        batch.wait()
        assert batch.retry() == 1
        assert [each.value or each.error.type for each in batch.outcomes()] == ["EncodeError", "second try"]


def test_nothing_expires_until_the_batch_ends(broker, server):
    def move_clock(hours):
        broker.store.connection.clock = lambda: time.time() + hours * 3600
        broker.store.upkeep()

    turn = paceq.Limit("turn", concurrency=1, key=lambda item: item)
    batch = paceq.job(lambda item: item, limits=[turn], keep="1h").submit(["late", "a", "b"])
    turn.pause(key="late")
    with paceq.Worker():
        wait_until(lambda: batch.status().succeeded == 2)
    [outcomes] = server.call("KEYS", broker.store.connection.prefix + "outcomes:*")
    assert server.call("TTL", outcomes) == -1
    move_clock(2)
    turn.resume(key="late")
    with paceq.Worker():
        assert list(batch.values()) == ["late", "a", "b"]
    assert 3000 < server.call("TTL", outcomes) <= 3600
    move_clock(3.1)
    with pytest.raises(paceq.Expired):
        list(batch.outcomes())
    with pytest.raises(paceq.NotFound) as unknown:
        list(paceq.Batch("nonsense").outcomes())
    assert unknown.type is paceq.NotFound


def test_failures_stop_a_batch_and_retry_reopens_it(broker):
    healthy = threading.Event()

    @paceq.job
    def work(item):
        if not healthy.is_set():
            raise paceq.Fail("down")
        return item

    with paceq.Worker(concurrency=1):
        batch = work.submit(range(1500), max_failures=3)
        kinds = [outcome.error.type for outcome in batch.outcomes()]
        assert kinds == ["Fail"] * 3 + ["Cancelled"] * 1497
    healthy.set()
    assert batch.retry() == 1500
    with paceq.Worker():
        assert list(batch.values()) == list(range(1500))


def test_a_hundred_failures_in_a_row_stop_a_batch(broker):
    invert = paceq.job(lambda n: 1 / n, max_retries=0)
    with paceq.Worker(concurrency=1):
        outcomes = list(invert.submit([0] * 99 + [1] + [0] * 150).outcomes())
    assert sum(not each.ok and each.error.type == "Cancelled" for each in outcomes) == 50


def test_cancel_stops_running_and_waiting_items(broker):
    started = threading.Semaphore(0)

    @paceq.job
    def work(_):
        started.release()
        while True:
            time.sleep(0.01)

    with paceq.Worker(concurrency=2):
        batch = work.submit(range(5))
        assert started.acquire(timeout=60) and started.acquire(timeout=60)
        assert batch.cancel() == 5
        assert [(each.error.type, each.attempts) for each in batch.outcomes()] == [
            ("Cancelled", n) for n in (1, 1, 0, 0, 0)
        ]


def test_a_named_submit_is_completed_and_never_doubled(broker):
    calls = []
    work = paceq.job(lambda item: calls.append(item))

    def broken():
        yield from range(1200)
        raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        work.submit(broken(), name="night")
    with paceq.Worker():
        with pytest.raises(paceq.Incomplete, match="1200"):
            paceq.Batch("night").wait()
        for _ in range(2):
            work.submit(range(2500), name="night").wait()
        for other in (range(2499), range(2501), range(1, 2501)):
            with pytest.raises(paceq.InvalidInput, match="other items"):
                work.submit(other, name="night")
        assert len(list(paceq.Batch("night").outcomes())) == 2500
    assert sorted(calls) == list(range(2500))


@pytest.mark.parametrize("ending", ["failure", "cancel", "delete"])
def test_on_done_runs_once_however_the_batch_ends(broker, ending):
    told = []
    report = paceq.job(lambda: told.append(paceq.current().batch), actor_name="report")
    invert = paceq.job(lambda n: 1 / n, max_retries=0)
    batch = invert.submit([1, 0, 2], on_done=report.message())
    if ending != "failure":
        getattr(batch, ending)()
    with paceq.Worker():
        wait_until(lambda: told)
        broker.join("default")
    assert told == [batch.id]


def test_a_job_may_not_wait_for_a_batch(broker):
    inner = paceq.job(lambda item: item, actor_name="inner")
    outer = paceq.job(lambda items: list(inner.map(items)))
    with paceq.Worker():
        [outcome] = outer.submit([[1]]).outcomes()
    assert (outcome.error.type, outcome.attempts) == ("WouldDeadlock", 1)
    assert "on_done" in outcome.error.message


def test_wait_times_out(broker):
    with pytest.raises(TimeoutError):
        paceq.job(lambda item: item).submit([1]).wait(0.05)
