"""Each assumption that the worker makes about Dramatiq's insides, checked against Dramatiq's own classes."""

import asyncio
import copy
import itertools
import sys
import threading
import time
from unittest.mock import Mock

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import Callbacks, Interrupt, Retries, ShutdownNotifications, TimeLimit

from paceq_worker import dramatiq_compat as compat


@pytest.fixture
def stub():
    return StubBroker()


def declare(stub, function=lambda: None, name="work", **options):
    return dramatiq.actor(function, actor_name=name, broker=stub, **options)


def test_a_lazy_proxy_behaves_as_a_proxy_and_builds_its_message_once_needed(stub):
    sent, built = declare(stub).message(1), []

    class Lazy(compat.LazyMessageProxy):
        def __init__(self):
            pass

        def _build(self):
            built.append(sent)
            return sent

    lazy, stock = Lazy(), dramatiq.MessageProxy(sent)
    assert (lazy.failed, {lazy: 1}[lazy], built) == (False, 1, [])
    assert {name: getattr(lazy, name) for name in vars(stock)} == vars(stock)
    assert (lazy, repr(lazy), lazy.asdict(), copy.copy(lazy)) == (stock, repr(stock), sent.asdict(), sent)
    assert len(built) == 1


def test_the_function_of_an_actor_is_found_behind_dramatiqs_wrapper(stub):
    class Wrapping(dramatiq.Actor):
        def __call__(self):
            pass

    def blocking():
        pass

    async def waiting():
        pass

    assert compat.function_of(declare(stub, blocking, "blocking")) == (blocking, False)
    assert compat.function_of(declare(stub, waiting, "waiting")) == (waiting, True)
    wrapping = declare(stub, blocking, "wrapping", actor_class=Wrapping)
    assert compat.function_of(wrapping) == (wrapping, False)


@pytest.mark.parametrize(("kind", "option"), compat.IDLE_WITHOUT.items())
def test_idle_middleware_acts_on_a_success_only_with_its_option(stub, kind, option):
    actor = declare(stub)
    values = {"max_age": 1, "on_success": "work", "pipe_target": actor.message().asdict()}

    def acts(options):
        stub.flush_all()
        message = dramatiq.MessageProxy(actor.message().copy(options=options, message_timestamp=0))
        try:
            kind().before_process_message(stub, message)
        except dramatiq.middleware.SkipMessage:
            return True
        kind().after_process_message(stub, message, result=1)
        return message.failed or message.options != options or not stub.queues["default"].empty()

    assert not acts({name: value for name, value in values.items() if name != option})
    assert acts(values) == bool(option)


@pytest.mark.parametrize("on_actor", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"max_retries": 2}, {"max_retries": None}, {"on_failure": "other"}, {"on_retry_exhausted": "other"}]
)
def test_idle_middleware_only_fails_a_last_attempt_unless_an_option_asks_for_more(stub, options, on_actor):
    declare(stub, name="other")
    actor = declare(stub, **{"max_retries": 1} | (options if on_actor else {}))
    message = dramatiq.MessageProxy(actor.message().copy(options={"retries": 1} | ({} if on_actor else options)))
    predicted = compat.only_fails(Retries(), actor, message.options, 1)
    for kind in compat.IDLE_WITHOUT:
        kind().after_process_message(stub, message, exception=ValueError())
    assert predicted == (message.failed and all(queue.empty() for queue in stub.queues.values())) == (not options)


def test_a_job_with_retry_when_is_always_asked(stub):
    assert not compat.only_fails(Retries(), declare(stub, max_retries=0, retry_when=lambda *_: True), {}, 0)
    assert not compat.only_fails(Retries(retry_when=lambda *_: True), declare(stub, name="b", max_retries=0), {}, 0)


def test_an_inherited_hook_is_stock_and_an_override_is_not():
    class Changed(Callbacks):
        def before_ack(self, broker, message):
            pass

    assert compat.is_stock(Changed().after_process_message, [Callbacks])
    assert not compat.is_stock(Changed().after_process_message, [dramatiq.Middleware])
    assert not compat.is_stock(Changed().before_ack, [Callbacks, dramatiq.Middleware])


def test_time_limits_and_shutdown_notices_can_be_diverted(stub):
    message, asked = declare(stub, time_limit=1234, notify_shutdown=True).message(), []
    limiter, notifier = TimeLimit(), ShutdownNotifications()
    compat.divert_time_limit(limiter, asked.append)
    compat.divert_shutdown_notice(notifier, lambda: asked.append("notice"))
    for middleware in limiter, notifier:
        middleware.before_process_message(stub, message)
        middleware.after_process_message(stub, message)
    assert asked == [1234, "notice"]


def test_a_retry_is_predicted_as_the_middleware_decides_it():
    declared = [{}, {"max_retries": 0}, {"max_retries": None}, {"throws": KeyError}, {"retry_when": lambda n, _: n > 0}]
    sent = [{}, {"max_retries": 2}, {"max_retries": None}]
    defaults = [{"max_retries": 1}, {"retry_when": lambda _, error: isinstance(error, KeyError)}]
    cases = itertools.product(declared, sent, defaults, range(3), [KeyError(), dramatiq.Retry()])
    for own, options, default, retries, error in cases:
        stub = StubBroker(middleware=[middleware := Retries(**default)])
        actor = declare(stub, **own)
        message = dramatiq.MessageProxy(actor.message_with_options(**options, retries=retries))
        predicted = compat.would_retry(stub, actor, options, retries, error)
        middleware.after_process_message(stub, message, exception=error)
        assert predicted == (not message.failed), (own, options, default, retries, error)
    bare = StubBroker(middleware=[])
    assert not compat.would_retry(bare, declare(bare), {}, 0, KeyError())


def test_an_exception_can_be_raised_in_another_thread():
    inside, caught = threading.Event(), threading.Event()

    def wait():
        try:
            inside.set()
            for _ in range(3000):
                time.sleep(0.01)
        except Interrupt:
            caught.set()

    (thread := threading.Thread(target=wait, daemon=True)).start()
    assert inside.wait(30)
    compat.raise_in_thread(thread.ident, Interrupt)
    assert caught.wait(30)


def test_the_loops_thread_outlives_an_exit():
    (thread := compat.LastingLoopThread()).start()
    thread.loop.call_soon_threadsafe(sys.exit)
    assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "alive"), thread.loop).result(30) == "alive"
    thread.stop()
    assert thread.daemon and not thread.is_alive()


def test_a_stock_worker_drives_a_stand_in_for_its_threads(stub):
    stand_in = Mock()

    class Equip(dramatiq.Middleware):
        def before_worker_boot(self, broker, worker):
            compat.start_no_threads(worker)
            compat.replace_threads(worker, stand_in, stand_in.wait_until_idle)

    stub.add_middleware(Equip())
    worker = dramatiq.Worker(stub, queues={"mail"})
    assert (compat.queues_of(worker), compat.queues_of(dramatiq.Worker(stub))) == ({"mail"}, None)
    for action in worker.start, worker.pause, worker.resume, worker.join, worker.stop:
        action()
    assert worker.workers == [stand_in]
    called = [name for name, *_ in stand_in.mock_calls]
    assert called == ["pause", "paused_event.wait", "resume", "wait_until_idle", "stop", "join"]
