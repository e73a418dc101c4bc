import subprocess
import time

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker

import paceq
from paceq.store import dramatiq_import
from servers import wait_until


@pytest.fixture
def old(server, broker):
    old = RedisBroker(url=server.url, namespace=f"old-{broker.store.namespace}")
    old.declare_queue("default")
    yield old
    old.client.close()


def note(old, *args, delay=None):
    return old.enqueue(dramatiq.Message("default", "note", args, {}, {}), delay=delay)


def move(server, old, broker):
    return dramatiq_import.move_messages(server.url, old.namespace, broker.store, broker.prepare)


def declare(broker):
    seen = {}
    dramatiq.actor(lambda what: seen.setdefault(what, []).append(time.time()), actor_name="note")
    return seen


def test_waiting_delayed_and_dead_messages_move_once(server, broker, old, spawn):
    @dramatiq.actor(broker=old, actor_name="note", max_retries=0)
    def refuse(what):
        raise ValueError(what)

    dead = refuse.send("dead")
    worker = dramatiq.Worker(old, worker_threads=1, worker_timeout=20)
    worker.start()
    wait_until(lambda: old.client.zcard(f"{old.namespace}:default.XQ"))
    worker.stop()
    for number in range(250):
        note(old, number)
    late, never = note(old, "late", delay=2500), note(old, "never", delay=3_600_000)

    def command():
        words = ["import-dramatiq", server.url, "--from-namespace", old.namespace]
        process = spawn("-m", "paceq_cli", *words, stderr=subprocess.PIPE)
        return process.stderr.read(), process.wait()

    assert command() == ("Moved 250 waiting, 2 delayed and 1 dead messages.\n", 0)
    assert not move(server, old, broker)
    assert old.client.keys(f"{old.namespace}:default*") == []
    with pytest.raises(paceq.JobFailed, match="DeadLettered"):
        paceq.result(dead)

    seen = declare(broker)
    with paceq.Worker(concurrency=1):
        wait_until(lambda: "late" in seen and 249 in seen)
        assert [each for each in seen if each != "late"] == list(range(250))
        broker.store.control_jobs("retry", [dead.message_id])
        wait_until(lambda: "dead" in seen)
    assert seen["late"][0] >= late.options["eta"] / 1000
    assert all(len(times) == 1 for times in seen.values())
    assert broker.store.job_result(never.message_id) == (None, True)


def test_an_interrupted_move_neither_loses_nor_repeats(server, broker, old, monkeypatch):
    sent = [note(old, number) for number in range(150)]
    add = dramatiq_import._Move._add

    def add_then_stop(*args):
        add(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dramatiq_import._Move, "_add", add_then_stop)
        move(server, old, broker)
    seen = declare(broker)
    with paceq.Worker():
        broker.join("default")
        broker.store.control_jobs("delete", [each.message_id for each in sent])  # as if they had expired
        assert move(server, old, broker) == {"repeated": 100, "waiting": 50}
        broker.join("default")
    assert {what: len(times) for what, times in seen.items()} == dict.fromkeys(range(150), 1)


def test_unacked_messages_stay_until_their_worker_is_gone(server, broker, old, monkeypatch):
    message = note(old, "held")
    assert next(old.consume("default", prefetch=1)).message_id == message.message_id
    assert move(server, old, broker) == {"held": 1}
    monkeypatch.setattr(dramatiq_import, "HEARTBEAT", 0)
    assert move(server, old, broker) == {"abandoned": 1}
    assert broker.store.job_result(message.message_id) == (None, True)
    assert not move(server, old, broker)


def test_a_message_that_is_not_json_stays_where_dramatiq_finds_it(server, broker, old, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dramatiq.message, "global_encoder", dramatiq.PickleEncoder())
        pickled = note(old, "pickled")
    note(old, "plain")
    assert move(server, old, broker) == {"waiting": 1, "unreadable": 1}
    assert move(server, old, broker) == {"unreadable": 1}
    monkeypatch.setattr(dramatiq.message, "global_encoder", dramatiq.PickleEncoder())
    assert next(old.consume("default")).message_id == pickled.message_id
