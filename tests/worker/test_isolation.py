"""Nothing passes from one job to the next, and each sees what its imports and its own `setup` prepared."""

import asyncio
import contextlib
import decimal
import gc
import threading
from contextvars import ContextVar

import dramatiq
import pytest

import paceq

tenant = ContextVar("tenant", default="unset")
kinds = pytest.mark.parametrize("is_async", [False, True])


def declare(function, is_async, **options):
    async def on_loop(item):
        return function(item)

    return paceq.job(on_loop if is_async else function, max_retries=0, **options)


def swap(name):
    before = tenant.get()
    tenant.set(name)
    return before


@contextlib.contextmanager
def tenant_of(name):
    token = tenant.set(name)
    yield
    tenant.reset(token)


@contextlib.asynccontextmanager
async def async_tenant_of(name):
    with tenant_of(name):
        yield


@kinds
def test_each_job_starts_from_the_context_in_which_the_worker_started(broker, is_async):
    job = declare(swap, is_async)
    with tenant_of("imported"), paceq.Worker(concurrency=1):
        assert list(job.map(list("abc"))) == ["imported"] * 3


@kinds
@pytest.mark.parametrize("manager", [tenant_of, async_tenant_of])
def test_what_a_setup_sets_reaches_all_its_jobs_and_no_others(broker, caplog, is_async, manager):
    own = declare(swap, is_async, actor_name="own", setup=lambda: manager("set up"))
    other = declare(swap, is_async, actor_name="other")
    with paceq.Worker(concurrency=3):
        assert list(own.map(list("abcdef"))) == ["set up"] * 6
        assert list(other.map(list("abcdef"))) == ["unset"] * 6
    assert "failed to close" not in caplog.text


@kinds
def test_a_job_changes_its_own_decimal_precision(broker, is_async):
    def narrow(_):
        before, decimal.getcontext().prec = decimal.getcontext().prec, 2
        return before

    job = declare(narrow, is_async)
    with decimal.localcontext(prec=9), paceq.Worker(concurrency=1):
        assert list(job.map(list("abc"))) == [9] * 3


def test_what_a_hook_sets_for_a_thread_reaches_each_of_its_jobs(broker):
    class Boot(dramatiq.Middleware):
        def after_worker_thread_boot(self, broker, thread):
            tenant.set("booted")

    broker.add_middleware(Boot())
    job = declare(swap, False)
    with paceq.Worker(concurrency=1):
        assert list(job.map(list("ab"))) == ["booted"] * 2


@kinds
@pytest.mark.parametrize("is_stuck", [False, True])
def test_hooks_run_in_the_context_of_their_job(broker, is_async, is_stuck):
    seen, release = [], threading.Event()

    class Spy(dramatiq.Middleware):
        loop_safe = True

        def before_process_message(self, broker, message):
            seen.append(swap("hook"))

        def after_process_message(self, broker, message, *, result=None, exception=None):
            seen.append(swap("after"))

    def work(_):
        seen.append(swap("job"))
        if is_stuck:
            release.wait()

    broker.add_middleware(Spy())
    job = declare(work, is_async, time_limit=100 if is_stuck else None)
    count = 1 if is_stuck else 2
    with paceq.Worker(concurrency=1):
        job.submit(range(count)).wait(30)
        release.set()
    assert seen == ["unset", "hook", "job"] * count


def test_a_worker_started_inside_an_acquire_does_not_lend_it_to_jobs(broker):
    limit = paceq.Limit("tokens", rate="100/s")
    job = declare(lambda _: limit.settle(1), False)
    with limit.acquire(), paceq.Worker():
        [outcome] = job.submit([0]).outcomes()
    assert not outcome.ok


@kinds
def test_a_job_declared_again_gets_its_own_setup(broker, is_async):
    with paceq.Worker(concurrency=1):
        for number in range(20):
            job = declare(
                lambda _: paceq.current().resource, is_async, setup=lambda n=number: contextlib.nullcontext(n)
            )
            assert paceq.result(job.send(0), timeout=30) == number
            gc.collect(1)


def test_a_call_on_the_loops_executor_leaves_nothing_for_the_next_job(broker):
    @paceq.job
    async def work(name):
        return await asyncio.get_running_loop().run_in_executor(None, swap, name)

    with paceq.Worker(concurrency=1):
        assert list(work.map(list("abcdefghij"))) == ["unset"] * 10
