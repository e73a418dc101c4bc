"""A Cluster moves a namespace to another node while it is in use."""

import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import dramatiq
import pytest

import paceq
from audit import audit
from paceq.store.connection import outage
from paceq.store.connection.patience import BRIEF
from servers import HOST, Cluster, wait_until

TAG = "{paceq}"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), "--cluster-allow-replica-migration", "no") as cluster:
        yield cluster


@pytest.fixture
def cluster(nodes):
    """An empty Cluster whose every node has paceq's functions."""
    with closing(paceq.Broker(nodes.url)) as broker:
        for _ in range(2):
            broker.store.upkeep()
            nodes.move(TAG)
    for node in nodes.nodes:
        node.call("FLUSHALL")
    return nodes


@pytest.fixture
def broker(cluster, request):
    with cluster.client() as client:
        broker = paceq.Broker(client=client) if getattr(request, "param", "") == "client" else paceq.Broker(cluster.url)
        dramatiq.set_broker(broker)
        with closing(broker):
            yield broker


def send_throughout(work, action):
    """Send a hundred jobs a second while `action` runs, and check that each of them has a result."""
    sent, done = [], threading.Event()

    def produce():
        while not done.wait(0.01):
            sent.append(work.send(len(sent)))

    with ThreadPoolExecutor() as pool:
        producer = pool.submit(produce)
        try:
            wait_until(lambda: len(sent) > 30 or producer.done())
            action()
            count = len(sent)
            wait_until(lambda: len(sent) > count + 5 or producer.done())
        finally:
            done.set()
        producer.result()
    assert [paceq.result(message, 60) for message in sent] == list(range(len(sent)))


@pytest.mark.parametrize("broker", ["url", "client"], indirect=True)
def test_producers_workers_and_collectors_lose_nothing_in_a_slow_move(cluster, broker):
    runs, items = [], list(range(200))
    work = paceq.job(lambda item: item, actor_name="work")
    paced = paceq.job(lambda item: runs.append(item) or item, actor_name="paced", rate="200/s")
    with paceq.Worker(), ThreadPoolExecutor() as pool:
        collectors = [pool.submit(list, paced.map(items, window=20)), pool.submit(list, paced.submit(items).values())]
        send_throughout(work, lambda: cluster.move(TAG, between=lambda: time.sleep(0.1)))
        assert [collector.result(60) for collector in collectors] == [items, items]
    assert sorted(runs) == sorted(items * 2)
    audit(cluster.owner(TAG).client(), broker.store.connection.prefix)


def test_a_send_waits_out_the_move_of_a_namespace_that_is_still_empty(cluster, broker, monkeypatch):
    monkeypatch.setattr(BRIEF, "outage", 0.05)  # A move is waited for longer than an outage is.
    work, sends = paceq.job(lambda item: item), []

    def send_meanwhile():
        sends.append(pool.submit(work.send, 1))
        time.sleep(0.5)
        assert [node.call("DBSIZE") for node in cluster.nodes] == [0] * len(cluster.nodes)

    with ThreadPoolExecutor() as pool:
        cluster.move(TAG, between=send_meanwhile)
    with paceq.Worker():
        assert paceq.result(sends[0].result(), 60) == 1


def test_a_move_that_never_ends_is_an_error_that_says_so(cluster, broker, monkeypatch):
    monkeypatch.setattr(BRIEF, "outage", 0.05)
    monkeypatch.setattr(outage, "LONGEST_MOVE", 0.2)

    def send():
        with pytest.raises(paceq.StoreUnavailable, match="is moving the namespace"):
            paceq.job(lambda: None).send()

    cluster.move(TAG, between=send)


def test_outcomes_that_expire_or_are_deleted_during_a_move_stay_gone(cluster, broker):
    brief = paceq.job(lambda item: item, actor_name="brief", keep=0.5)
    lasting = paceq.job(lambda item: item, actor_name="lasting")
    with paceq.Worker():
        kept, deleted = ([lasting.send(item) for item in range(15)] for _ in range(2))
        expiring = [brief.send(item) for item in range(15)]
        broker.join("default")
    deletions = []

    def delete_meanwhile():
        if not deletions:
            deletions.append(pool.submit(broker.store.control_jobs, "delete", [each.message_id for each in deleted]))
        time.sleep(0.2)

    with ThreadPoolExecutor() as pool:
        cluster.move(TAG, between=delete_meanwhile)
    assert deletions[0].result() == (15, 15)
    assert [paceq.result(message) for message in kept] == list(range(15))
    for message in deleted + expiring:
        with pytest.raises(paceq.NotFound):
            paceq.result(message)


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="it needs redis-cli")
def test_redis_cli_reshards_to_a_node_that_has_just_joined(tmp_path):
    with Cluster(tmp_path, size=1) as cluster, closing(paceq.Broker(cluster.url, "3560")) as broker:
        dramatiq.set_broker(broker)
        [old], work = cluster.nodes, paceq.job(lambda item: item)
        assert old.call("CLUSTER", "KEYSLOT", "{3560}") == 0  # the first that redis-cli moves
        with paceq.Worker():
            work.send(0).get_result(block=True)
            new = cluster.add_node()
            new.call("FUNCTION", "RESTORE", old.call("FUNCTION", "DUMP"))
            old.call("EVAL", "for i = 1, 3000 do redis.call('SET', KEYS[1] .. i, '') end", 1, "{3560}:padding")
            ids = [node.call("CLUSTER", "MYID").decode() for node in (old, new)]
            command = f"redis-cli --cluster reshard {HOST}:{old.port} --cluster-slots 1 --cluster-yes"
            command += f" --cluster-from {ids[0]} --cluster-to {ids[1]} --cluster-pipeline 1"
            wait_until(lambda: not subprocess.run(["redis-cli", "--cluster", "check", f"{HOST}:{old.port}"]).returncode)
            send_throughout(work, lambda: subprocess.run(command.split(), check=True))
        assert old.call("DBSIZE") == 0
