"""What a job says about its own retries comes before what paceq reads from an HTTP client's error."""

import asyncio
import time
import urllib.error

import dramatiq
import pytest
from dramatiq.middleware import Retries

import paceq
import paceq.testing


def http_error(status):
    return urllib.error.HTTPError("http://service.test", status, "no", {"Retry-After": "0"}, None)


def caused(error, cause):
    error.__cause__ = cause
    return error


def nested(*errors):
    return ExceptionGroup("outer", [OSError("a sibling"), ExceptionGroup("inner", errors)])


def ending(error, **options):
    """Run a job that raises `error` once. Returns its calls, its attempts and the type of its final error."""
    calls = []

    @paceq.job(min_backoff=1, **options)
    def work(_):
        calls.append(None)
        if len(calls) == 1:
            raise error

    with paceq.Worker():
        [outcome] = work.submit([0]).outcomes()
    return len(calls), outcome.attempts, outcome.error and outcome.error.type


RETRIED, THROTTLED = (2, 2, None), (2, 1, None)


@pytest.mark.parametrize(
    ("error", "options", "expected"),
    [
        (caused(dramatiq.Retry(delay=1), http_error(404)), {}, RETRIED),
        (caused(dramatiq.Retry(delay=1), http_error(429)), {}, RETRIED),
        (ExceptionGroup("tasks", [http_error(404), dramatiq.Retry(delay=1)]), {}, RETRIED),
        (http_error(404), {"retry_when": lambda retries, error: error.code == 404}, RETRIED),
        (http_error(404), {"retry_when": lambda retries, error: False}, (1, 1, "HTTPError")),
        (http_error(429), {"retry_when": lambda retries, error: True}, THROTTLED),
        (http_error(429), {"retry_when": lambda retries, error: False}, (1, 1, "HTTPError")),
        (http_error(429), {"throws": urllib.error.HTTPError}, (1, 1, "HTTPError")),
        (http_error(429), {"throws": KeyError}, THROTTLED),
        (nested(KeyError()), {"throws": (KeyError, IndexError)}, (1, 1, "KeyError")),
        (nested(KeyError()), {}, RETRIED),
        (nested(paceq.Throttled(0), paceq.Fail("no")), {}, (1, 1, "Fail")),
        (nested(dramatiq.Retry(), paceq.Throttled(0)), {}, THROTTLED),
        (nested(paceq.WouldDeadlock()), {}, (1, 1, "WouldDeadlock")),
        (paceq.Fail("no"), {"retry_when": lambda retries, error: True}, (1, 1, "Fail")),
        (paceq.Throttled(0), {"throws": Exception}, THROTTLED),
    ],
)
def test_the_jobs_own_word_wins(broker, error, options, expected):
    assert ending(error, **options) == expected


def test_retry_when_of_the_middleware_counts_too(broker):
    [retries] = [each for each in broker.middleware if isinstance(each, Retries)]
    retries.retry_when = lambda retries, error: True
    assert ending(http_error(404)) == RETRIED


def test_a_task_group_passes_on_a_failure_and_the_delay_of_a_retry(broker):
    starts = []

    async def step():
        raise dramatiq.Retry(delay=1) if len(starts) == 1 else paceq.Fail("no such account")

    @paceq.job(min_backoff=600_000)
    async def work():
        starts.append(time.monotonic())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(step())

    with paceq.Worker(), pytest.raises(paceq.JobFailed, match="Fail: no such account") as raised:
        paceq.result(work.send(), timeout=20)
    assert raised.value.outcome.attempts == len(starts) == 2
    assert "in step" in raised.value.outcome.error.traceback


def test_a_job_can_ask_whether_an_error_will_have_it_run_again(broker):
    errors = [ValueError(), KeyError(), paceq.Fail("no"), paceq.Throttled(0), dramatiq.Retry(), http_error(404)]
    errors += [http_error(429), nested(paceq.Fail("no")), nested(KeyError()), nested(paceq.Throttled(0))]
    choices = [{"max_retries": 0}, {"max_retries": 1, "throws": KeyError}, {"retry_when": lambda *_: False}]
    predicted, ran_again = {}, set()

    def work(choice, index):
        if (choice, index) in predicted:
            return ran_again.add((choice, index))
        predicted[choice, index] = paceq.current().will_run_again(errors[index])
        raise errors[index]

    jobs = [paceq.job(work, actor_name=f"work{n}", min_backoff=1, **options) for n, options in enumerate(choices)]
    with paceq.testing.inline(raise_errors=False):
        for choice, job in enumerate(jobs):
            for index in range(len(errors)):
                job.send(choice, index)
    assert {case for case, again in predicted.items() if again} == ran_again
    assert 0 < len(ran_again) < len(predicted) == 30
