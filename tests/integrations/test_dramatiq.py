"""Existing Dramatiq applications. The "reference" runs the same tests on Dramatiq's own Redis broker."""

import asyncio
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import dramatiq
import pytest
from dramatiq.errors import QueueJoinTimeout
from dramatiq.results import ResultFailure, ResultMissing, Results
from dramatiq.results.backends import RedisBackend

import dramatiq_app
import paceq
from leaks import assert_no_leaks
from servers import wait_until

PATIENCE = 30_000
STOCK = ["dramatiq", "dramatiq_app", "--processes", "1", "--threads", "4"]
COMMANDS = {"paceq": ["paceq_cli", "worker", "dramatiq_app"], "dramatiq": STOCK, "reference": STOCK}
SETUPS = ["paceq json", "paceq pickle", "dramatiq json", "dramatiq pickle", "reference json"]


@pytest.fixture(scope="module", params=SETUPS)
def running_app(request, server):
    settings = [server.url, f"app-{secrets.token_hex(4)}", *request.param.split()]
    environment = os.environ | {"DRAMATIQ_APP": json.dumps(settings), "dramatiq_worker_timeout": "20"}
    command = [sys.executable, "-m", *COMMANDS[settings[2]]]
    process = subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, start_new_session=True)
    encoder = dramatiq.get_encoder()
    app = dramatiq_app.build(*settings)
    app.process = process
    dramatiq.set_encoder(encoder)
    yield app
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    app.broker.close()
    app.client.close()
    assert_no_leaks(server, app.name)


@pytest.fixture
def app(running_app, isolated, monkeypatch):
    dramatiq.set_broker(running_app.broker)
    monkeypatch.setattr("dramatiq.message.global_encoder", running_app.encoder)
    return running_app


@pytest.fixture
def topic():
    return secrets.token_hex(4)


def value(message):
    return message.get_result(block=True, timeout=PATIENCE)


def failure(message):
    with pytest.raises(ResultFailure) as raised:
        value(message)
    return raised.value.orig_exc_type


def heard(app, topic, count=1):
    """The notes on a topic, once there are so many and nothing more is to run."""
    wait_until(lambda: len(app.notes(topic)) >= count, PATIENCE / 1000)
    for queue in "default", "other":
        app.broker.join(queue, interval=5, timeout=PATIENCE)
    return app.notes(topic)


# Under each worker command


def test_results(app):
    assert value(app.add.send(1, b=2)) == 3
    with pytest.raises(ResultMissing):
        app.add.message(1).get_result()


def test_the_encoder_carries_arguments_and_results(app):
    if app.flavour == "pickle":
        steps = app.add.message(Fraction(1, 3)) | app.add.message(Fraction(1, 6))
        assert list(steps.run().get_results(block=True, timeout=PATIENCE)) == [Fraction(1, 3), Fraction(1, 2)]
    else:
        with pytest.raises(TypeError):
            app.add.send(Fraction(1, 3))


def test_pipelines(app):
    ignoring = app.add.message_with_options(args=(10,), pipe_ignore=True, delay=20)
    steps = (app.add.message(1, 2) | app.add.message(3) | ignoring | app.Triple.message()).run()
    assert list(steps.get_results(block=True, timeout=PATIENCE)) == [3, 6, 10, 30]
    assert (steps.completed, steps.completed_count) == (True, 4)


def test_a_pipeline_ends_at_a_failure_and_outlasts_a_retry(app, topic):
    broken = (app.flaky.message(f"{topic} a", 9) | app.tell.message(topic)).run()
    assert failure(broken.messages[0]) == "ValueError"
    (app.flaky.message(f"{topic} b", 1) | app.tell.message(topic)).run()
    assert heard(app, topic) == ["fine"]


def test_an_actor_can_extend_its_own_pipeline(app):
    app.extend.send()
    assert heard(app, "extended") == ["step"]


def test_groups_and_their_completion_callbacks(app, topic):
    group = dramatiq.group([app.add.message(1), app.add.message(2) | app.add.message(3), app.add.message(4)])
    group.add_completion_callback(app.tell.message(topic, "all done"))
    assert list(group.run().get_results(block=True, timeout=PATIENCE)) == [1, 5, 4]
    assert (heard(app, topic), group.completed_count) == (["all done"], 3)
    nested = dramatiq.group([dramatiq.group([app.add.message(n), app.add.message(n, 1)]) for n in (0, 10)])
    assert list(nested.run().get_results(block=True, timeout=PATIENCE)) == [[0, 1], [10, 11]]


def test_callbacks_hear_of_each_attempt(app, topic):
    app.flaky.send_with_options(args=(topic, 2), on_success=app.callback, on_failure=app.callback)
    assert sorted(heard(app, topic, 3), key=str) == ["fine", *[{"type": "ValueError", "message": "no"}] * 2]
    assert app.notes(f"{topic} tries") == [0, 1, 2]


def test_on_retry_exhausted(app, topic):
    assert failure(app.flaky.send_with_options(args=(topic, 9), on_retry_exhausted="callback")) == "ValueError"
    assert heard(app, topic) == [{"retries": 2, "max_retries": 2}]


def test_throws_is_not_retried(app, topic):
    assert failure(app.flaky.send(topic, 9, "KeyError")) == "KeyError"
    assert heard(app, f"{topic} tries") == [0]


def test_delays_and_retry_with_a_delay(app, topic):
    sent = time.time()
    app.come_back.send_with_options(args=(topic,), delay=100)
    first, second = heard(app, topic, 2)
    assert min(first - sent, second - first) >= 0.099


def test_current_message(app):
    message = app.whoami.send()
    assert value(message) == [message.message_id, "whoami", "default", message.message_timestamp]


def test_age_limit(app, topic):
    assert failure(app.tell.send_with_options(args=(topic,), max_age=10, delay=30)) == "SkipMessage"
    app.tell.send_with_options(args=(topic, "young"), max_age=3_600_000)
    assert heard(app, topic) == ["young"]


def test_time_limit(app, topic):
    messages = (
        app.spin.send_with_options(args=(topic,), time_limit=20),
        app.nap.send_with_options(args=(3600,), time_limit=20),
    )
    assert [failure(message) for message in messages] == ["TimeLimitExceeded"] * 2


def test_async_actors(app):
    messages = [app.nap.send(0.01) for _ in range(3)]
    assert [value(message) for message in messages] == [message.message_id for message in messages]


def test_generic_actors_and_actor_classes(app):
    assert (value(app.Triple.send(2)), value(app.greet.send("you"))) == (6, "HELLO YOU")


@pytest.mark.parametrize(
    ("meddle", "argument", "after", "ending"),
    [
        (None, 1, "after_process_message", "ack"),
        (None, "not a number", "after_process_message error", "nack"),
        ("crash", 1, "after_process_message", "ack"),
        ("skip", "never run", "after_skip_message", "ack"),
        ("fail", "never run", "after_process_message", "nack"),
    ],
)
def test_the_order_of_hooks(app, topic, meddle, argument, after, ending):
    app.add.send_with_options(args=(argument,), topic=topic, meddle=meddle, max_retries=0)
    inward, outward = ("outer", "inner"), ("inner", "outer")
    steps = [("before_process_message", inward), (after, outward), (f"before_{ending}", inward)]
    steps.append((f"after_{ending}", outward))
    assert heard(app, topic, 8) == [f"{label} {event}" for event, labels in steps for label in labels]


def test_middleware_can_skip_change_and_postpone_a_message(app, topic):
    assert value(app.add.send_with_options(args=(1,), meddle="skip")) is None
    assert value(app.add.send_with_options(args=(1,), meddle="inject")) == 101
    assert value(app.add.send_with_options(args=(1,), meddle="keep", store_results=False)) == 1
    app.flaky.send_with_options(args=(topic, 0), meddle="postpone")
    assert heard(app, f"{topic} tries") == [0]  # it used no retry


def test_dramatiqs_own_rate_limiters(app, topic):
    for _ in range(3):
        app.locked.send(topic)
    assert heard(app, topic, 3) == [1, 1, 1]


def test_limits_on_plain_actors(app, topic):
    if app.engine == "reference":
        pytest.skip("Dramatiq has no such option")
    for _ in range(4):
        app.limited.send(topic)
    assert heard(app, topic, 4) == [1] * 4


def test_shutdown_notifications(app, topic):
    """The last for each worker, as it stops it."""
    app.spin.send(topic)
    wait_until(lambda: app.notes(topic))
    app.process.terminate()
    assert (app.process.wait(60), app.notes(topic)) == (0, ["started", "notified"])


# In this process


@pytest.fixture
def start(broker, monkeypatch):
    """Starts `dramatiq.Worker`s."""
    monkeypatch.setattr("dramatiq.worker.CONSUMER_RESTART_DELAY_SECS", 0)
    workers = []

    def start(**options):
        workers.append(worker := dramatiq.Worker(broker, worker_timeout=20, **options))
        worker.start()
        return worker

    yield start
    for worker in workers:
        worker.stop(1000)


def test_priorities_hold_across_the_whole_backlog(broker, start):
    order = []
    for priority in 10, -5, 0:
        actor = dramatiq.actor(lambda n: order.append(n), actor_name=f"at {priority}", priority=priority)
        for _ in range(5):
            actor.send(priority)
    start(worker_threads=1)
    broker.join("default", timeout=PATIENCE)
    assert order == [-5] * 5 + [0] * 5 + [10] * 5


def test_pause_resume_join_and_stop(broker, start):
    began, ended = threading.Event(), []
    slow = dramatiq.actor(lambda n: began.set() or time.sleep(0.3) or ended.append(n), actor_name="slow")
    worker = start()
    for n, wait_for_it in enumerate([worker.join, worker.pause, worker.stop]):
        began.clear()
        slow.send(n)
        if wait_for_it == worker.stop:  # it is still paused
            assert not began.wait(0.1)
            worker.resume()
        assert began.wait(PATIENCE / 1000)
        wait_for_it()
        assert (ended[n:], broker.store.queue_size("default")) == ([n], 0)


def test_join_and_flush(broker, start):
    ran = []
    actors = [dramatiq.actor(lambda n: ran.append(n), actor_name=name, queue_name=name) for name in "abc"]
    for actor in actors:
        actor.send("now")
        actor.send_with_options(args=("later",), delay=50)
    with pytest.raises(QueueJoinTimeout):
        broker.join("a", timeout=20)
    broker.flush("a")
    start(queues={"a", "b"})
    for queue in "ab":
        broker.join(queue, timeout=PATIENCE)
    assert (sorted(ran), broker.store.queue_size("c")) == (["later", "now"], 2)
    broker.flush_all()
    assert broker.store.queue_size("c") == 0


def test_actors_and_middleware_added_after_the_worker_started(broker, start):
    seen = []

    class Late(dramatiq.Middleware):
        def after_ack(self, broker, message):
            seen.append(message.actor_name)

    start()
    late = dramatiq.actor(lambda: "here", actor_name="late", queue_name="new", store_results=True, rate="100/s")
    assert value(late.send()) == "here"
    broker.add_middleware(Late())
    assert (value(late.send()), seen) == ("here", ["late"])


def test_a_result_goes_only_through_the_backend_that_the_application_chose(broker, server, start, caplog):
    backend = RedisBackend(url=server.url, encoder=dramatiq.PickleEncoder())
    broker.add_middleware(Results(backend=backend))
    third = dramatiq.actor(lambda: Fraction(1, 3), actor_name="third", store_results=True)

    @paceq.job
    async def where():
        return await asyncio.sleep(0, "here")

    start()
    assert (value(third.send()), value(where.send())) == (Fraction(1, 3), "here")
    assert caplog.messages == []  # nothing of discarded values, or of leaving the loop


def test_a_worker_that_cannot_reach_its_store_leaves_no_thread_to_hold_the_process(tmp_path):
    broker = paceq.Broker(f"unix://{tmp_path}/absent", middleware=[dramatiq.middleware.AsyncIO()])
    before = set(threading.enumerate())
    with pytest.raises(dramatiq.errors.BrokerConnectionError):
        dramatiq.Worker(broker).start()
    assert [thread for thread in set(threading.enumerate()) - before if not thread.daemon] == []
