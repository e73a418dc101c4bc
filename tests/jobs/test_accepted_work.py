"""Every accepted send runs, or is merged into a twin that is going to succeed or fail on its behalf."""

import threading
import time
from datetime import UTC, datetime, timedelta

import dramatiq
import pytest

import paceq
from paceq.inspection import Inspector
from servers import wait_until

DAY = 86400


@pytest.fixture
def called(broker):
    """A job, and the batch or argument of each of its calls."""
    calls = []
    return paceq.job(lambda *args: calls.append(args[0] if args else paceq.current().batch), actor_name="called"), calls


def run_until_cancelled(started):
    started.set()
    while True:
        time.sleep(0.01)


# Callbacks of batches


def test_one_message_calls_back_for_each_batch(called):
    report, calls = called
    echo, message = paceq.job(lambda item: item), report.message()
    batches = [echo.submit([1], on_done=message) for _ in range(10)]
    with paceq.Worker(actors=[echo.actor_name]):
        for batch in batches:
            batch.wait(30)
    with paceq.Worker():
        wait_until(lambda: len(calls) == 10)
    assert sorted(calls) == sorted(batch.id for batch in batches)


def test_a_batch_that_ends_again_while_its_callback_runs_calls_back_again(broker):
    tries, endings = [], []

    @paceq.job(max_retries=0)
    def flaky(item):
        tries.append(item)
        assert len(tries) > 1

    @paceq.job
    def report():
        batch = paceq.Batch(paceq.current().batch)
        endings.append(batch.status().state)
        if batch.retry():
            wait_until(lambda: batch.status().ended)

    with paceq.Worker():
        flaky.submit([1], on_done=report.message())
        wait_until(lambda: len(endings) == 2)
    assert endings == ["failed", "succeeded"]


def test_a_callback_that_failed_is_not_replaced_by_the_next(broker):
    echo, report = paceq.job(lambda item: item), paceq.job(lambda: 1 / 0, actor_name="report", max_retries=0)
    message = report.message()
    with paceq.Worker():
        for count in (1, 2):
            echo.submit([1], on_done=message)
            wait_until(lambda count=count: len(Inspector().failed().jobs) == count)


def test_a_callback_that_was_cancelled_is_not_replaced_by_the_next(called):
    report, calls = called
    echo, message = paceq.job(lambda item: item), report.message()
    echo.submit([], name="first", on_done=message)
    paceq.cancel(message.message_id)
    echo.submit([], name="second", on_done=message)
    assert paceq.retry(message.message_id)
    with paceq.Worker():
        wait_until(lambda: sorted(calls) == ["first", "second"])


def test_an_incomplete_batch_calls_back_once_when_it_is_cancelled(called):
    report, calls = called
    echo = paceq.job(lambda item: item)

    def rows():
        yield from range(2500)
        raise OSError("the source went away")

    with pytest.raises(OSError, match="went away"):
        echo.submit(rows(), name="import", on_done=report.message())
    paceq.Batch("import").cancel()
    with paceq.Worker():
        wait_until(lambda: calls)
        paceq.Batch("import").delete()
        report.broker.join("default", timeout=30_000)
    assert calls == ["import"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_callback_given_to_a_second_submit_of_a_name_is_kept(called, has_ended):
    report, calls = called
    echo = paceq.job(lambda item: item)
    batch = echo.submit([1], name="import")
    if has_ended:
        batch.cancel()
    for _ in range(2):
        echo.submit([1], name="import", on_done=report.message())
    with paceq.Worker():
        report.broker.join("default", timeout=30_000)
    assert calls == ["import"]


# Unique jobs and pipelines


def test_a_unique_job_can_send_itself_again(broker):
    polls = []

    @paceq.job(unique=True)
    def poll(export):
        polls.append(paceq.current().id)
        if len(polls) < 3:
            poll.send_with_options(args=(export,), delay=10)

    with paceq.Worker():
        poll.send(7)
        wait_until(lambda: len(set(polls)) == 3)


def test_the_successor_of_a_unique_job_takes_over_its_key(broker):
    @paceq.job(unique=True)
    def poll():
        return poll.send_with_options(delay=timedelta(hours=1)).message_id

    with paceq.Worker():
        successor = paceq.result(poll.send(), 30)
        assert poll.send_with_options(delay=timedelta(hours=2)).message_id == successor


@pytest.mark.parametrize("place", ["first", "middle", "last"])
def test_pipelines_go_on_through_a_unique_step(broker, place):
    plain = paceq.job(lambda *values: 1, actor_name="plain")
    unique = paceq.job(lambda *values: 1, actor_name="unique", unique=True)
    jobs = [unique if each == place else plain for each in ("first", "middle", "last")]
    pipelines = [dramatiq.pipeline(job.message() for job in jobs).run() for _ in range(5)]
    with paceq.Worker():
        assert [each.get_result(block=True, timeout=10_000) for each in pipelines] == [1] * 5


def test_a_unique_send_keeps_its_own_callback(called):
    report, calls = called
    sync = paceq.job(lambda: None, unique=True)
    sync.send()
    sync.send_with_options(on_success=report)
    with paceq.Worker():
        wait_until(lambda: calls)


def test_pipelines_that_share_a_message_each_run_it(called):
    report, calls = called
    echo, last = paceq.job(lambda item: item), report.message()
    for number in range(5):
        (echo.message(number) | last).run()
    with paceq.Worker(actors=[echo.actor_name]):
        wait_until(lambda: [job.name for job in Inspector().jobs() if job.waiting or job.running] == ["called"])
    with paceq.Worker():
        wait_until(lambda: sorted(calls) == [0, 1, 2, 3, 4])


def test_a_group_reads_the_result_of_the_twin_that_a_member_was_merged_into(broker):
    double = paceq.job(lambda number: 2 * number, unique=True)
    group = dramatiq.group([double.message(1), double.message(1)]).run()
    with paceq.Worker():
        assert list(group.get_results(block=True, timeout=10_000)) == [2, 2]


def test_a_copy_of_a_message_with_other_arguments_is_a_job_of_its_own(broker):
    echo = paceq.job(lambda item: item)
    message = echo.message("a")
    sent = [broker.enqueue(each) for each in (message, message.copy(), message.copy(args=("b",)))]
    assert sent[0].message_id == sent[1].message_id != sent[2].message_id
    with paceq.Worker():
        assert [paceq.result(each, 30) for each in sent] == ["a", "a", "b"]


def test_the_earlier_time_of_two_twins_holds(broker):
    remind = paceq.job(lambda: "sent", unique=True)
    first = remind.send_with_options(delay=timedelta(days=30))
    remind.send_with_options(delay=timedelta(days=40))
    assert paceq.status(first.message_id).state == "delayed"
    assert remind.send().message_id == first.message_id
    with paceq.Worker():
        assert paceq.result(first, 10) == "sent"


def test_a_twin_does_not_cut_a_backoff_short(broker):
    sync = paceq.job(lambda: 1 / 0, unique=True, min_backoff=600_000)
    with paceq.Worker():
        id = sync.send().message_id
        wait_until(lambda: paceq.status(id).state == "delayed")
    assert sync.send().message_id == id
    assert paceq.status(id).state == "delayed"


def test_a_send_is_not_merged_into_a_twin_that_was_cancelled(broker):
    started, go_on = threading.Event(), threading.Event()

    @paceq.job(unique=True)
    def sync():
        if not started.is_set():
            try:
                run_until_cancelled(started)
            finally:
                go_on.wait(30)
        return "done"

    with paceq.Worker():
        first = sync.send()
        assert started.wait(30)
        paceq.cancel(first.message_id)
        second = sync.send()
        go_on.set()
        assert paceq.result(second, 30) == "done"


# Cancel and retry


@pytest.mark.parametrize("alone", [False, True])
def test_a_retry_takes_back_a_cancel_that_has_not_yet_stopped_its_job(broker, alone):
    started, retried = threading.Event(), threading.Event()

    @paceq.job(concurrency=1)
    def work(item):
        if not started.is_set():
            try:
                run_until_cancelled(started)
            finally:
                retried.wait(30)
        return item

    with paceq.Worker():
        sent = work.send(0) if alone else work.submit(range(5))
        assert started.wait(30)
        if alone:
            assert paceq.cancel(sent.message_id) and paceq.retry(sent.message_id)
        else:
            assert sent.cancel() == sent.retry() == 5
        retried.set()
        assert paceq.result(sent, 30) == 0 if alone else list(sent.values()) == [0, 1, 2, 3, 4]


def test_a_retry_keeps_the_priority_and_the_unique_key(broker):
    order, broken = [], True

    @paceq.job(unique=True, max_retries=0, concurrency=1)
    def sync(name):
        assert not broken
        order.append(name)

    with paceq.Worker(), pytest.raises(paceq.JobFailed):
        paceq.result(urgent := sync.send_with_options(args=("urgent",), priority=-1), 30)
    broken = False
    sync.send("ordinary")
    assert paceq.retry(urgent.message_id)
    assert sync.send("urgent").message_id == urgent.message_id
    with paceq.Worker(concurrency=1):
        wait_until(lambda: len(order) == 2)
    assert order == ["urgent", "ordinary"]


def test_failed_jobs_are_retried_oldest_first(broker):
    order, broken = [], True

    @paceq.job(max_retries=0)
    def sync(number):
        assert not broken
        order.append(number)

    for number in range(120):
        sync.send(number)
    with paceq.Worker():
        broker.join("default", timeout=30_000)
    broken = False
    assert Inspector().control_failed("retry") == 120
    with paceq.Worker(concurrency=1):
        wait_until(lambda: len(order) == 120)
    assert order == list(range(120))


@pytest.mark.parametrize(("options", "days"), [({}, 14), ({"keep": "2d"}, 2)])
@pytest.mark.parametrize("declare", [paceq.job, dramatiq.actor])
def test_a_failed_job_stays_for_two_weeks(broker, server, declare, options, days):
    message = declare(lambda: 1 / 0, actor_name="divide", max_retries=0, **options).send()
    with paceq.Worker():
        wait_until(lambda: paceq.status(message.message_id).state == "failed")
    with server.client() as client:
        assert client.ttl(f"{broker.store.connection.prefix}done:{message.message_id}") == pytest.approx(
            days * DAY, abs=120
        )


# The options of one call


def test_a_call_goes_to_the_queue_that_it_names(broker):
    echo = paceq.job(lambda item: item)
    sent = echo.send_with_options(args=(1,), queue_name="bulk")
    piped = broker.enqueue(echo.message_with_options(args=(2,), queue_name="bulk"))
    assert {paceq.status(each.message_id).queue for each in (sent, piped)} == {"bulk"}
    with paceq.Worker(queues=["bulk"]):
        assert [paceq.result(sent, 30), paceq.result(piped, 30)] == [1, 2]


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ({"run_at": datetime.now(UTC)}, "pass delay="),
        ({"dealy": 5}, "did you mean delay"),
        ({"max_retry": 5}, "did you mean max_retries"),
        ({"timeout": 5}, "did you mean time_limit"),
        ({"queue": "bulk"}, "did you mean queue_name"),
        ({"cron": "* * * * *"}, "give it to @paceq.job"),
        ({"unique": True}, "give it to @paceq.job"),
        ({"keep": "1h"}, "give it to @paceq.job"),
        ({"queue_name": "two words"}, "letters, digits"),
        ({"time_limit": "5min"}, "not a number of milliseconds"),
        ({"min_backoff": timedelta(seconds=1)}, "not a number of milliseconds"),
        ({"max_retries": "many"}, "not a whole number"),
    ],
)
@pytest.mark.parametrize("method", ["send_with_options", "message_with_options"])
def test_an_option_that_would_be_ignored_is_refused(broker, method, option, remedy):
    with pytest.raises(paceq.InvalidInput, match=remedy):
        getattr(paceq.job(lambda: None), method)(**option)
    assert broker.store.queue_size("default") == 0


def test_the_result_ttl_of_one_call_comes_before_the_keep_of_its_job(broker, server):
    message = paceq.job(lambda: 1, keep="1h").send_with_options(result_ttl=600_000)
    with paceq.Worker():
        paceq.result(message, 30)
    with server.client() as client:
        assert client.ttl(f"{broker.store.connection.prefix}done:{message.message_id}") == pytest.approx(600, abs=120)


def test_other_options_reach_the_users_own_middleware(broker):
    seen = []

    class Tenants(dramatiq.Middleware):
        actor_options = frozenset({"timeout"})

        def before_process_message(self, broker, message):
            seen.append(dict(message.options))

    broker.add_middleware(Tenants())
    options = {"tenant": "acme", "request_id": "7", "date": "today", "timeout": 3}
    with paceq.Worker():
        paceq.result(paceq.job(lambda: None, actor_name="nothing").send_with_options(**options), 30)
    assert seen == [options]
