"""Which of a limit's declarations and overrides are in force."""

import msgspec
import pytest
from click.testing import CliRunner

import paceq
from driver import DAY, route
from paceq.inspection import Inspector
from paceq.store import pack, views
from paceq.store.records import BatchPosition, Header, LimitSpec, NewBatch, Numbers
from paceq_cli.main import main
from simulation import Reply, Simulation

SLOW, FAST, FASTER = (LimitSpec(name="api", count=count, period=1) for count in (2, 50, 1000))


def in_force(driver, name="api"):
    (view,) = (each for each in views.limits(driver.store) if each.name == name)
    return view.numbers and view.numbers.count


def submit_sharing(driver, name, spec, queue="q", **options):
    """A batch that was given `spec` as its own limit."""
    batch = NewBatch(f"id-{name}", name, "same", queue, "a", 0, DAY, **options)
    opened = driver.store.open_batch(batch, [pack(pack(Header(name, b'{"limits": 1}', {"limits": [1]}, [spec])))])
    place = BatchPosition(opened.id, batch.id, 0)
    driver.store.report_batch(driver.append(place, route(spec, queue=queue), [(None, ())] * 3), "sealed")


def test_queued_work_yields_to_live_workers_and_the_strictest_of_those_holds(driver):
    driver.send(route(SLOW), delay=30 * DAY)
    driver.send(route(FASTER))
    driver.worker()
    assert in_force(driver) == 2
    newest = driver.worker(limits=[FASTER])
    assert in_force(driver) == 1000
    new, old = driver.worker(limits=[FAST]), driver.worker(limits=[SLOW])
    for worker, count in ((old, 2), (new, 50), (newest, 1000)):
        newest.exchange(1)
        assert in_force(driver) == count
        worker.release()
    assert in_force(driver) == 2


def test_a_submitted_batch_keeps_its_own_numbers_until_it_ends(driver):
    driver.send(route(SLOW, actor="b"), delay=30 * DAY)
    worker = driver.worker(limits=[FAST])
    submit_sharing(driver, "batch", SLOW)
    for _ in range(3):
        assert in_force(driver) == 2
        (held,) = worker.exchange(5)
        worker.exchange(0, held.end())
        driver.wait(0.6)
    assert in_force(driver) == 50


def test_a_dead_run_loses_its_numbers_with_its_lease(driver):
    dead = driver.worker(queues=["run-1"])
    submit_sharing(driver, "first", SLOW, "run-1", streamed=True)
    live = driver.worker(queues=["run-2"])
    submit_sharing(driver, "second", FASTER, "run-2", streamed=True)
    driver.workers.remove(dead)
    for _ in range(3):
        assert in_force(driver) == 2
        driver.wait(4)
        live.exchange()
    assert in_force(driver) == 1000
    assert len(live.exchange(5)) == 3
    for name in ("first", "second"):
        driver.store.control_batch("delete", name)


def test_a_job_that_has_lost_its_own_rate_is_not_held_by_an_old_one(driver):
    driver.send(route(msgspec.structs.replace(SLOW, name="a")), delay=30 * DAY)
    worker = driver.worker()
    assert in_force(driver, "a") == 2
    for _ in range(5):
        driver.send(route(LimitSpec(name="a")))
    assert len(worker.exchange(5)) == 5


def test_acquire_holds_its_numbers_while_it_is_in_use(broker):
    def rate():
        return next(each.bounds.rate for each in Inspector(broker).limits() if each.name == "api")

    old = paceq.job(lambda: None, actor_name="old", limits=[paceq.Limit("api", rate="1/day")])
    old.send_with_options(delay=30 * DAY * 1000)
    with paceq.Limit("api", rate="50/s").acquire(timeout=30):
        assert rate() == "50/s"
    paceq.job(lambda: None, actor_name="new", limits=[paceq.Limit("api", rate="1000/s")])
    with paceq.Worker(actors=["new"]), paceq.Limit("api", rate="50/s").acquire(timeout=30):
        assert rate() == "50/s"


def test_work_that_the_last_release_queued_yields_and_its_batches_do_not(driver, released):
    with released():
        driver.send(route(SLOW), delay=30 * DAY)
        submit_sharing(driver, "batch", FAST)
    driver.worker(limits=[FASTER])
    assert in_force(driver) == 50
    with released():
        assert in_force(driver) == 2
        driver.store.control_batch("delete", "batch")
    assert in_force(driver) == 1000


def test_a_worker_of_the_last_release_holds_though_the_count_of_users_stays_the_same(driver, released):
    delayed = driver.send(route(SLOW), delay=30 * DAY)
    new = driver.worker(limits=[FAST])
    driver.send(route(FAST))
    assert new.exchange(1)
    with released():
        driver.worker(limits=[SLOW])
        driver.store.control_jobs("cancel", [delayed])
    assert in_force(driver) == 2


@pytest.mark.parametrize("ended_by", ["this release", "the last release"])
def test_parked_lanes_wake_when_the_last_strict_worker_goes(driver, released, ended_by):
    strict, loose = (LimitSpec(name="api", count=1, period=period, keyed=True) for period in (DAY, 1))
    old, new = driver.worker(limits=[strict]), driver.worker(limits=[loose])
    for _ in range(2):
        driver.send(route(strict), ["key"])
    for claims in (1, 0, 0):
        assert len(new.exchange(2)) == claims
        driver.wait(2)
    if ended_by == "this release":
        old.release()
    else:
        with released():
            old.release()
    driver.wait(2)
    assert len(new.exchange(2) + new.exchange(2)) == 1


def test_the_list_says_who_holds_the_numbers(broker):
    def declare(name, rate):
        return paceq.job(lambda _: None, actor_name=name, limits=[paceq.Limit("api", rate=rate)] if rate else [])

    declare("old", "2/s").send_with_options(args=[0], delay=30 * DAY * 1000)
    declare("bulk", None).submit([0], share="api", rate="10/s", name="backfill")
    declare("new", "50/s")
    with paceq.Worker(actors=["new"]):
        said = CliRunner().invoke(main, ["limit", "list"]).output
    assert "10/s is held by batch backfill" in said
    assert "50/s is held by worker " in said
    assert "2/s does not count: only queued jobs of old carry it" in said


@pytest.mark.parametrize("gone_by", ["delete", "expiry"])
def test_an_override_goes_with_its_batch(broker, gone_by):
    work = paceq.job(lambda item: item, keep=10)
    first, own = work.submit(range(3), name="b2"), paceq.Limit("batch:b2")
    own.set(rate="1000/s")
    run = Simulation(work, lambda *_: Reply(0.01)).run(1)
    own.pause()
    first.delete() if gone_by == "delete" else run.run(11)
    work.submit(range(5), name="b2", rate="1/min")
    assert len(run.run(30).calls) == 3 + 1


@pytest.mark.parametrize("run", ["run-1", "run-2"])  # A repeated run takes over the limit of the first.
def test_an_override_goes_with_its_run(driver, run):
    submit_sharing(driver, run, msgspec.structs.replace(SLOW, name="run-1"), streamed=True, run_limit="run-1")
    driver.store.control_limit("run-1", numbers=Numbers(1000, 1))
    driver.store.control_batch("delete", run)
    assert not list(views.limits(driver.store))


def test_an_override_of_a_shared_limit_outlasts_a_batch_of_that_name(driver):
    submit_sharing(driver, "api", SLOW)
    driver.store.control_limit("api", numbers=Numbers(1000, 1))
    driver.store.control_batch("delete", "api")
    assert in_force(driver) == 1000


@pytest.mark.parametrize("own", [{}, {"concurrency": 5}, {"share": "work", "concurrency": 5}])
@pytest.mark.parametrize("named", [[], [paceq.Limit("tenant", concurrency=5, key=str)]])
def test_the_name_of_a_job_controls_all_its_calls(broker, named, own):
    work = paceq.job(lambda item: item, actor_name="work", limits=named)
    limit, run = paceq.Limit("work"), Simulation(work, lambda *_: Reply(0.01))
    limit.pause()
    work.submit(range(5), **own)
    assert run.run(1).calls == []
    limit.set(rate="2/min", burst=2)
    limit.resume()
    assert len(run.run(5).calls) == 2
