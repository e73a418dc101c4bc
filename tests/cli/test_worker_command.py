"""`paceq worker`, as an operator meets it."""

import http.client
import json
import os
import re
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

import paceq
from daemons import ACT, is_gone, outcomes, started, starts
from paceq_cli.main import main
from paceq_worker.targets import ImportFailed
from servers import free_port, wait_until

APP = """
import os, time, paceq

@paceq.job
def version(wait_for):
    with open("starts", "a") as file:
        file.write(f"{wait_for} {os.getpid()} 0\\n")
    while not os.path.exists(wait_for):
        time.sleep(0.05)
    return %d
"""


def sender(name):
    return paceq.job(lambda item: None, actor_name=name)


def probe(daemon, path):
    daemon.says("/readyz on port")
    connection = http.client.HTTPConnection("127.0.0.1", int(re.search(r"on port (\d+)", daemon.log)[1]), timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    finally:
        connection.close()


def test_sigterm_lets_jobs_finish_and_a_second_signal_hands_back_the_rest(daemon, supervise, act):
    worker = daemon(ACT, "--health", "127.0.0.1:0", "--log-format", "json", "--shutdown-timeout", "5min")
    finishing, endless = act.submit(["hold:soon"]), act.submit(["hold:later"], retries=0)
    child = started("hold", 2)
    wait_until(lambda: probe(worker, "/readyz") == 200)
    assert probe(worker, "/other") == 404

    os.killpg(worker.process.pid, signal.SIGINT)  # as Ctrl-C does
    worker.says("Stopping")
    assert (probe(worker, "/livez"), probe(worker, "/readyz")) == (200, 503)
    Path("soon").touch()
    assert outcomes(finishing)[0].value == child
    act.submit(["unclaimed"])

    assert worker.stop() == 130
    assert is_gone(child) and not starts("unclaimed")
    assert {json.loads(line)["pid"] for line in worker.log.splitlines()} == {worker.process.pid, child}
    Path("later").touch()
    supervise(ACT)
    assert [(each.ok, each.attempts) for each in outcomes(endless)] == [(True, 1)]


def test_the_shutdown_timeout_hands_jobs_back(daemon, act):
    worker = daemon(ACT, "--shutdown-timeout", "0.2")
    outcomes(act.submit(["print"]))
    batch = act.submit(["sleep"], retries=0)
    child = started("sleep")
    assert worker.stop() == 0
    assert is_gone(child) and "printed by a job" in worker.log and worker.process.stdout.read() == ""
    status = batch.status()
    assert (status.running, status.failed, status.succeeded) == (0, 0, 0)


def test_reload_repeats_no_job_and_survives_broken_code(daemon):
    Path("app.py").write_text(APP % 1)
    worker = daemon("app", "--watch", ".", "--shutdown-timeout", "0")
    version = sender("app.version")
    running, unknown = version.send("release"), sender("app.added").send(0)
    old = started("release")

    Path("app.py").write_text("1 / 0")
    worker.says("ZeroDivisionError")
    assert paceq.result(version.send("."), 60) == 1

    Path("app.py").write_text(APP % 2 + "\n@paceq.job\ndef added(item): return 'new'")
    assert paceq.result(unknown, 60) == "new"
    wait_until(lambda: paceq.result(version.send("."), 60) == 2)
    Path("release").touch()
    assert paceq.result(running, 60) == 1 and len(starts("release")) == 1
    wait_until(lambda: is_gone(old))

    ready = worker.log.count("Ready")
    worker.process.send_signal(signal.SIGHUP)
    worker.says("Ready", ready + 1)
    assert worker.stop() == 0


def test_a_module_with_its_own_broker_and_middleware(daemon, server, broker):
    Path("own.py").write_text(f"""
import os, time, dramatiq, paceq

def note(name):
    with open("starts", "a") as file:
        file.write(f"{{name}} {{os.getpid()}} 0\\n")

def beside():
    note("fork")
    time.sleep(3600)

class Extra(dramatiq.Middleware):
    forks = [beside]
    def after_worker_shutdown(self, broker, worker):
        note("shutdown")

broker = paceq.Broker(url={server.url!r}, namespace={broker.store.namespace!r})
broker.add_middleware(Extra())
dramatiq.set_broker(broker)

@dramatiq.actor
def plain(item):
    note(item)
    time.sleep(3600)
""")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PACEQ_")}
    worker = daemon("own.py", "--processes", "2", "--shutdown-timeout", "0", env=environment)
    batch = sender("plain").submit(["item"])
    fork, child = started("fork"), started("item")
    assert worker.stop() == 0
    assert batch.status().running == 0, "the supervisor did not release the lease"
    assert len(starts("fork")) == 1 and is_gone(fork) and fork != child
    assert len(starts("shutdown")) == 2 and not Path(".paceq").exists()


def test_a_script_beside_the_file_reaches_it_and_other_jobs_are_left(supervise):
    Path("a").mkdir()
    Path("a/geo.py").write_text(
        "import paceq\n@paceq.job(concurrency=1)\ndef lookup(x): return x + 1\n@paceq.job\ndef other(x): pass"
    )
    left = sender("a.geo.other").submit([0])
    supervise("a/geo.py:lookup")
    assert paceq.result(sender("geo.lookup").send(1), 60) == 2
    assert [each.value for each in outcomes(sender("geo.lookup").submit([2, 3]))] == [3, 4]
    assert paceq.result(sender("a.geo.lookup").send(4), 60) == 5
    assert left.status().succeeded == 0


def test_an_unreachable_store_ends_it_with_status_3(daemon):
    worker = daemon(ACT, "--url", f"redis://:hunter2@127.0.0.1:{free_port()}/0")
    assert worker.process.wait(60) == 3
    assert worker.log.count("\n") == 1 and "cannot reach" in worker.log and "hunter2" not in worker.log


def test_a_module_that_cannot_be_imported_ends_it(supervise):
    Path("bad.py").write_text("raise ValueError('no key')")
    supervisor = supervise("bad.py", daemon=True)
    assert supervisor.wait(60)
    assert isinstance(supervisor.error, ImportFailed) and "ValueError: no key" in str(supervisor.error)


@pytest.mark.parametrize(
    "option",
    [
        "--concurrency=0",
        "--concurrency=1.5",
        "--processes=-1",
        "--max-jobs=0",
        "--max-memory=512",
        "--shutdown-timeout=soon",
        "--queues=a,,b",
        "--watch=no-such-folder",
    ],
)
def test_a_bad_option_is_named(option):
    result = CliRunner().invoke(main, ["worker", ACT, option])
    assert result.exit_code == 2 and option.partition("=")[0] in result.stderr
