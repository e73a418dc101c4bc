"""What a web process would do. It starts the worker itself, so that it can look at tasks before they run."""

import asyncio
import os
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from json import JSONDecodeError

import django
import dramatiq
import pytest
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone

import paceq

django.setup()
call_command("migrate", verbosity=0)

import shop  # noqa: E402
from django_dramatiq.models import Task  # noqa: E402
from django_dramatiq.tasks import delete_old_tasks  # noqa: E402


def finished(result):
    deadline = time.monotonic() + 60
    while not result.is_finished and time.monotonic() < deadline:
        time.sleep(0.02)
        result.refresh()
    return result


broker = dramatiq.get_broker()
with pytest.raises(ZeroDivisionError), transaction.atomic():
    transaction.on_commit(partial(shop.clock.enqueue, "rolled back"))
    raise ZeroDivisionError
with transaction.atomic():
    transaction.on_commit(partial(shop.clock.enqueue, "committed"))
    assert broker.store.queue_size("default") == 0
assert broker.store.queue_size("default") == 1

with pytest.raises(TypeError):
    shop.clock.enqueue()
with pytest.raises(paceq.django.exceptions.TaskResultDoesNotExist):
    shop.clock.get_result("nonsense")

low = shop.clock.enqueue("low")
high = shop.clock.using(priority=10, queue_name="mail").enqueue(label="high")
waiting = shop.clock.get_result(high.id)
assert (waiting.status, waiting.kwargs, waiting.task.priority) == ("READY", {"label": "high"}, 10)
stranger = broker.enqueue(dramatiq.Message("default", "os.getpid", (), {}, {}))

with subprocess.Popen(
    [sys.executable, "-m", "paceq_cli", "worker", "shop", "--processes=1", "--concurrency=1"]
) as worker:
    try:
        assert finished(low).return_value - finished(high).return_value > 0.15
        done = shop.clock.get_result(low.id)
        assert (done.args, done.attempts) == (["low"], 1)
        assert done.enqueued_at <= done.started_at <= done.finished_at

        due = timezone.now() + timedelta(seconds=0.5)
        assert finished(shop.clock.using(run_after=due).enqueue("later")).return_value >= due.timestamp()

        retried = finished(shop.flaky.enqueue())
        assert (retried.return_value, retried.attempts) == (retried.id, 2)

        failed = shop.parse.get_result(finished(shop.parse.enqueue("{")).id)
        assert (failed.status, failed.args, failed.attempts) == ("FAILED", ["{"], 1)
        assert failed.errors[0].exception_class is JSONDecodeError
        assert finished(shop.parse.enqueue(1)).errors[0].exception_class is TypeError

        for task in (shop.query, shop.query, shop.query_async, shop.query_async):
            assert finished(asyncio.run(task.aenqueue())).return_value is False

        message = shop.plain.send(1)
        assert paceq.result(message) == 2
        assert Task.tasks.get(id=message.message_id).actor_name == "plain"
        assert Task.tasks.filter(status=Task.STATUS_DONE).exists()
        assert paceq.status(stranger.message_id).state == "waiting"

        apart = paceq.Broker()  # without AdminMiddleware, whose writes would wait for this transaction
        echo = paceq.job(lambda name: name, queue_name="own", broker=apart)
        with paceq.Worker(apart), transaction.atomic():
            Task.tasks.filter(id=message.message_id).update(queue_name="uncommitted")
            rows = Task.tasks.filter(queue_name="uncommitted").iterator()
            assert list(echo.map(row.actor_name for row in rows)) == ["plain"]
    finally:
        worker.terminate()

bin_path = {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
with subprocess.Popen(
    [sys.executable, *["-m", "django", "rundramatiq", "-p", "1", "-t", "2"]], env=os.environ | bin_path
) as worker:
    try:
        paceq.result(delete_old_tasks.send(0), timeout=60)
        assert not Task.tasks.filter(id=message.message_id).exists()
    finally:
        worker.terminate()

with paceq.testing.inline(), transaction.atomic():
    assert finished(shop.query.enqueue()).return_value is True  # the test's own connection
    assert finished(shop.parse.enqueue("{")).status == "FAILED"
