"""What a job's module sets up as it is imported, in real worker processes: logging, Sentry and monkey patches."""

import json
import subprocess
import sysconfig
from pathlib import Path

import pytest

import paceq
from commands import Shell, finish
from servers import wait_until

# Logging

FAILING = """
import logging.config, paceq

{at_import}

@paceq.job(max_retries=0)
def work(item):
    {in_job}
    raise KeyError(item)
"""
CONSOLE = """{"version": 1, "root": {"level": "INFO", "handlers": ["console"]},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "own"}},
    "formatters": {"own": {"format": "own %(paceq_attempt)s %(message)s"}}}"""
INI = """
[loggers]
keys=root
[handlers]
keys=console
[formatters]
keys=
[logger_root]
level=INFO
handlers=console
[handler_console]
class=StreamHandler
"""
LOGGING = {
    "no handlers": ("logging.config.dictConfig({'version': 1})", ""),
    "dictConfig": (f"logging.config.dictConfig({CONSOLE}); logging.info('importing')", ""),
    "fileConfig": ("logging.config.fileConfig('logging.ini')", ""),
    "Django": ("", ""),
    "in the job": ("", f"logging.config.dictConfig({CONSOLE})"),
}


def send(name, *args):
    """Send to a job that only the worker has imported."""
    return paceq.job(lambda *_: None, actor_name=name).send(*args)


@pytest.mark.parametrize("way", LOGGING)
def test_a_workers_lines_and_tracebacks_outlast_the_applications_logging_setup(daemon, tmp_path, monkeypatch, way):
    (tmp_path / "app.py").write_text(FAILING.format(at_import=LOGGING[way][0], in_job=LOGGING[way][1]))
    (tmp_path / "logging.ini").write_text(INI)
    if way == "Django":
        (tmp_path / "settings.py").write_text(f"LOGGING = {CONSOLE}")
        monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    worker, message = daemon("app"), send("app.work", "lost")
    with pytest.raises(paceq.JobFailed):
        paceq.result(message, 60)
    worker.stop()
    assert "Ready, with 50 slots" in worker.log
    assert "raise KeyError(item)" in worker.log
    assert "Logging error" not in worker.log
    assert ("own 1 Job app.work" in worker.log) == (way in ("dictConfig", "Django", "in the job"))


def test_a_run_logs_as_its_module_asks(broker, spawn, tmp_path):
    (tmp_path / "app.py").write_text(FAILING.format(at_import=LOGGING["dictConfig"][0], in_job=""))
    done = Shell(spawn, tmp_path)("run", "app.py:work", input="a")
    assert "own 1 Job app.work" in done.err
    assert "Logging error" not in done.err


# Sentry, and others that add their middleware to each new broker

SENTRY = """
import json, sentry_sdk
from sentry_sdk.integrations.dramatiq import DramatiqIntegration

class ToFile(sentry_sdk.Transport):
    '''As the real transport does, it sends in the background, so events are lost unless it is flushed.'''
    events = []

    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            self.events.append([event["transaction"], event["exception"]["values"][-1]["type"]])

    def flush(self, *_, **__):
        with open("events", "a") as file:
            while self.events:
                print(json.dumps(self.events.pop()), file=file)

sentry_sdk.init(
    "http://key@127.0.0.1/1", transport=ToFile, integrations=[DramatiqIntegration()], auto_enabling_integrations=False
)
"""
TROUBLED = """
import pathlib, time, urllib.error, paceq
seen = set()

@paceq.job(max_retries=1, min_backoff=1)
def work(item):
    is_first = item not in seen
    seen.add(item)
    if item == "throttled" and is_first:
        raise paceq.Throttled(0.01)
    if item == "429" and is_first:
        raise urllib.error.HTTPError("", 429, "", {"Retry-After": "0"}, None)
    if item == "bad":
        raise KeyError(item)
    while item == "endless":
        pathlib.Path("started").touch()
        time.sleep(0.01)

@paceq.job(max_retries=0)
async def awaited():
    raise IndexError

@paceq.job(max_retries=0, setup=lambda: 1 / 0)
def unprepared(): ...

@paceq.job(max_retries=0, time_limit=100)
def deaf():
    time.sleep(60)
"""


def events(folder):
    return sorted(map(json.loads, (folder / "events").read_text().splitlines()))


@pytest.mark.parametrize("source", [SENTRY + TROUBLED, TROUBLED + SENTRY], ids=["first", "last"])
def test_sentry_hears_of_each_failure_and_of_nothing_else(daemon, broker, tmp_path, source):
    (tmp_path / "app.py").write_text(source)
    worker, endless = daemon("app"), send("app.work", "endless")
    wait_until((tmp_path / "started").exists)
    paceq.cancel(endless.message_id)
    for item in ("throttled", "429", "bad", "good"):
        send("app.work", item)
    for name in ("awaited", "unprepared"):
        send(f"app.{name}")
    broker.join("default", timeout=60_000)
    with pytest.raises(paceq.JobFailed):
        paceq.result(send("app.deaf"), 60)
    worker.stop()
    assert events(tmp_path) == [
        ["app.awaited", "IndexError"],
        ["app.deaf", "TimeLimitExceeded"],
        ["app.unprepared", "ZeroDivisionError"],
        *[["app.work", "KeyError"]] * 2,
    ]
    assert "CRITICAL" not in worker.log
    assert "take a thread each" not in worker.log


def test_sentry_hears_of_the_failures_of_a_run(broker, spawn, tmp_path):
    (tmp_path / "app.py").write_text(SENTRY + TROUBLED)
    done = Shell(spawn, tmp_path)("run", "app.py:work", input="throttled\nbad\ngood")
    assert done.values == [None, "KeyError", None]
    assert events(tmp_path) == [["app.work", "KeyError"]] * 2


def test_the_default_broker_gains_middleware_from_each_patch_once(broker, spawn):
    program = """
import dramatiq, paceq

def patch(name):
    def before_enqueue(self, broker, message, delay):
        print(name)
    kind, original = type(name, (dramatiq.Middleware,), {"before_enqueue": before_enqueue}), dramatiq.Broker.__init__

    def __init__(self, *args, **options):
        original(self, *args, **options)
        self.add_middleware(kind())
    dramatiq.Broker.__init__ = __init__

patch("before")
work = paceq.job(print)
patch("after")
work.send()
"""
    assert finish(spawn("-c", program, stdout=subprocess.PIPE)).out.split() == ["before", "after"]


# gevent

PATCHED = """
from gevent import monkey
monkey.patch_all({})
import dramatiq, paceq
dramatiq.set_broker(paceq.Broker())

@paceq.job
def work(item): ...
"""
COMMANDS = {
    "worker": ["-m", "paceq_cli", "worker", "app"],
    "run": ["-m", "paceq_cli", "run", "app.py:work"],
    "paceq.run": ["-c", "import app, paceq; paceq.run(str, [1])"],
    "dramatiq-gevent": [Path(sysconfig.get_path("scripts"), "dramatiq-gevent"), "app", "-p", "1"],
}


@pytest.mark.parametrize(("command", "patches"), [*((each, "") for each in COMMANDS), ("worker", "thread=False")])
def test_a_worker_refuses_to_start_under_gevent(broker, spawn, tmp_path, command, patches):
    (tmp_path / "app.py").write_text(PATCHED.format(patches))
    process = spawn(*COMMANDS[command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = process.communicate("a", timeout=30)[0]
    assert process.returncode != 0
    assert "a worker cannot stop jobs or keep limits under gevent's monkey patches" in said
    assert "Exception ignored" not in said


def test_a_job_that_monkey_patches_as_it_runs_fails_alone(daemon, tmp_path):
    patch = "from gevent import monkey; item == 'patch' and monkey.patch_all()"
    (tmp_path / "app.py").write_text(FAILING.format(at_import="", in_job=patch))
    daemon("app")
    for item, error in (("patch", "under gevent's monkey patches"), ("next", "KeyError")):
        with pytest.raises(paceq.JobFailed, match=error):
            paceq.result(send("app.work", item), 20)
