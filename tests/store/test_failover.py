"""Replicas that lag, masters that are replaced, and connections that die in silence."""

import asyncio
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import dramatiq
import pytest
import redis
from dramatiq.brokers.redis import RedisBroker

import paceq
from paceq.store import dramatiq_import
from paceq.store.connection import connection, replicas
from paceq.store.connection.patience import BRIEF
from servers import HOST, Cluster, Proxy, SentinelSet, Server, wait_until


@pytest.fixture
def use(stack):
    """Makes the global broker one for this store, and returns a job of it."""

    def use(url=None, client=None):
        dramatiq.set_broker(stack.enter_context(closing(paceq.Broker(url, client=client))))
        return paceq.job(lambda item: item, actor_name="work")

    return use


@pytest.fixture
def servers(stack, tmp_path):
    servers = stack.enter_context(SentinelSet(tmp_path))
    with servers.master.client() as client:  # A new replica gets no writes until its first report, a second later.
        client.set("ready", 1)
        wait_until(lambda: client.wait(1, 100))
    return servers


@pytest.fixture
def own(stack, tmp_path):
    return stack.enter_context(Server(tmp_path / "own"))


@pytest.fixture
def short_lag(monkeypatch):
    monkeypatch.setattr(replicas, "LAG", 0.2)


def waits(server):
    return server.call("INFO", "commandstats").get("cmdstat_wait", {}).get("calls", 0)


def has(server, message):
    return server.call("HEXISTS", "{paceq}:jobs", message.message_id)


def sentinel_client(servers, **options):
    return redis.Sentinel([(HOST, servers.sentinel.port)]).master_for(servers.name, **options)


# Waiting for replicas


def test_no_acknowledged_job_is_lost_in_a_failover_to_a_replica_that_is_behind(use, servers, monkeypatch):
    monkeypatch.setattr(replicas, "LAG", 60)
    monkeypatch.setattr(BRIEF, "outage", 60)
    work, pool = use(servers.url), ThreadPoolExecutor(4)
    calls = [
        lambda: work.send(1),
        lambda: asyncio.run(work.asend(2)),
        lambda: work.submit([3, 4]),
        lambda: asyncio.run(work.asubmit([5, 6])),
    ]
    monkeypatch.setattr("paceq.batches.sender.SUBMIT_PATIENCE", 60)
    work.send(0)
    futures = []

    def produce():
        futures.extend(map(pool.submit, calls))
        wait_until(lambda: servers.master.call("INFO")["blocked_clients"] == 4 or all(f.done() for f in futures))

    with pool:
        servers.failover(lag=produce)
    one, two, *batches = (future.result() for future in futures)
    with paceq.Worker():
        assert [paceq.result(one, 60), paceq.result(two, 60)] == [1, 2]
        assert [list(batch.values()) for batch in batches] == [[3, 4], [5, 6]]


@pytest.mark.parametrize("given", [False, True], ids=["url", "client"])
def test_waiting_stops_while_a_replica_lags_and_resumes_when_it_has_caught_up(use, servers, short_lag, caplog, given):
    work = use(client=sentinel_client(servers)) if given else use(servers.url)
    before = waits(servers.master)  # The fixture asks as often as it takes for the replica to start.
    servers.wire.hold()
    for item in range(20):
        last = work.send(item)
        time.sleep(0.02)
    assert waits(servers.master) == before + 1  # Only the first send waited, and its time ran out.
    assert caplog.text.count("nothing waits for them") == 1

    servers.wire.resume()
    wait_until(lambda: (info := servers.master.call("INFO"))["slave0"]["offset"] == info["master_repl_offset"])
    assert has(servers.replica, last)
    replicas.LAG, servers.wire.delay = 60, 0.1
    assert has(servers.replica, work.send(0))
    assert "have caught up" in caplog.text


def test_a_cluster_waits_only_while_the_shard_has_a_replica(use, stack, tmp_path, caplog):
    cluster = stack.enter_context(Cluster(tmp_path, size=1))
    [master], work = cluster.nodes, use(cluster.url)
    work.send(0)
    assert (waits(master), caplog.text) == (0, "")

    replica = cluster.add_node()
    wait_until(lambda: replica.call("CLUSTER", "REPLICATE", master.call("CLUSTER", "MYID")))
    wait_until(lambda: master.call("INFO").get("slave0", {}).get("state") == "online")
    os.kill(replica.process.pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        send = pool.submit(work.send, 1)
        wait_until(lambda: master.call("INFO")["blocked_clients"] or send.done())
        assert not send.done()
        os.kill(replica.process.pid, signal.SIGCONT)
    wait_until(lambda: b"slave" in master.call("CLUSTER", "NODES"))
    replica.call("CLUSTER", "FAILOVER")
    wait_until(lambda: replica.call("INFO")["role"] == "master")
    with paceq.Worker():
        assert [paceq.result(message, 60) for message in (send.result(), work.send(2))] == [1, 2]


def test_plain_urls_and_replicas_0_wait_for_none_and_acquire_never_does(use, servers):
    before = waits(servers.master)
    for url in (servers.master.url, servers.url + "?replicas=0"):
        work = use(url)
        work.send(1)
        work.submit([1])
    use(servers.url + "?replicas=1")
    with paceq.Limit("api", concurrency=1).acquire():
        assert waits(servers.master) == before


def test_with_replicas_required_whatever_accepts_work_raises_with_its_id(use, servers, short_lag):
    work = use(servers.master.url + "?replicas=1")
    replicas.LAG = 60
    job, batch = work.send(0), work.submit([0])
    paceq.cancel(job.message_id)
    batch.cancel()
    replicas.LAG = 0.05
    servers.wire.hold()

    def unconfirmed(call):
        with pytest.raises(paceq.NotReplicated, match="is stored and will run") as caught:
            call()
        assert caught.value.id in str(caught.value)
        return pickle.loads(pickle.dumps(caught.value)).id

    jobs = [
        unconfirmed(lambda: paceq.retry(job.message_id)),
        unconfirmed(lambda: work.send(1)),
        unconfirmed(lambda: asyncio.run(work.asend(2))),
    ]
    batches = [
        unconfirmed(batch.retry),
        unconfirmed(lambda: work.submit([1])),
        unconfirmed(lambda: asyncio.run(work.asubmit([2]))),
    ]
    with paceq.Worker():
        assert [paceq.result(id, 60) for id in jobs] == [0, 1, 2]
        assert [list(paceq.Batch(id).values()) for id in batches] == [[0], [1], [2]]
        assert list(work.map([3])) == [3]  # It accepts nothing for later, so it goes on.


def test_a_repeated_send_that_changes_nothing_still_waits(use, servers, stack, short_lag):
    proxy = stack.enter_context(Proxy(servers.master))
    work = use(proxy.url + "?replicas=1")
    servers.wire.hold()
    proxy.drop_next_reply(b"_send\r\n")
    with pytest.raises(paceq.NotReplicated):
        work.send(1)
    assert proxy.dropped == 1

    # From Redis 7.2 on, WAIT returns at once on a connection that has written nothing.
    message, store = work.message(2), work.broker.store
    prepared, offsets = work.broker.prepare(message), []
    for _ in range(2):
        with pytest.raises(paceq.NotReplicated):
            store.send(*prepared)
        offsets.append(servers.master.call("INFO")["rdb_changes_since_last_save"])
    assert offsets[1] > offsets[0]


def test_an_import_deletes_nothing_that_the_replicas_lack(use, servers, own, short_lag):
    broker, old = use(servers.url + "?replicas=1").broker, RedisBroker(url=own.url)
    message = old.enqueue(dramatiq.Message("default", "work", (1,), {}, {}))
    servers.wire.hold()
    with pytest.raises(paceq.StoreError, match="stay with Dramatiq"):
        dramatiq_import.move_messages(own.url, "dramatiq", broker.store, broker.prepare)
    assert own.call("HLEN", "dramatiq:default.msgs") == 1
    servers.wire.resume()
    replicas.LAG = 60
    dramatiq_import.move_messages(own.url, "dramatiq", broker.store, broker.prepare)
    assert has(servers.replica, message)
    assert own.call("HLEN", "dramatiq:default.msgs") == 0
    old.client.close()


def test_a_server_that_withholds_info_and_wait_costs_one_warning(use, servers, caplog):
    servers.master.add_user(rules=["~*", "+@all", "-info", "-wait"])
    url = servers.url.replace("://", "://app:secret@")
    work = use(url)
    assert all(has(servers.master, work.send(item)) for item in range(3))
    assert caplog.text.count("nothing waits for them") == 1
    with pytest.raises(paceq.StoreError, match=r"(?i)wait"):
        use(url + "?replicas=1").send(0)


@pytest.mark.parametrize("value", ["", "all", "-1", "1.5"])
def test_a_number_of_replicas_that_is_none_is_refused(use, server, value):
    with pytest.raises(paceq.InvalidInput, match=r"like \?replicas=1"):
        use(f"{server.url}?replicas={value}").send(1)


# A master that is replaced, and stays up


def promote_behind_the_masters_back(servers):
    servers.replica.call("REPLICAOF", "NO", "ONE")
    servers.sentinel.call("SENTINEL", "REMOVE", "main")
    servers.sentinel.call("SENTINEL", "MONITOR", "main", HOST, servers.replica.port, 1)


@pytest.mark.parametrize("given", [False, True], ids=["url", "client"])
def test_a_worker_leaves_a_master_that_has_not_heard_of_its_replacement(use, servers, given):
    use(client=sentinel_client(servers)) if given else use(servers.url)
    with paceq.Worker():
        promote_behind_the_masters_back(servers)
        producer = use(servers.replica.url)
        assert paceq.result(producer.send(1), 20) == 1


def test_a_send_to_a_master_that_has_not_heard_of_its_replacement_goes_to_the_new_one(use, servers, short_lag):
    work = use(servers.url)
    work.send(0)
    promote_behind_the_masters_back(servers)
    assert has(servers.replica, work.send(1))


def test_a_given_client_leaves_a_demoted_master(use, servers, stack):
    address = stack.enter_context(Proxy(servers.master))  # as a hosted service's name is, which moves to the new one
    work = use(client=stack.enter_context(redis.Redis(HOST, address.port)))
    with paceq.Worker():
        assert work.send(1).get_result(block=True) == 1
        servers.replica.call("REPLICAOF", "NO", "ONE")
        address.target = servers.replica.port
        servers.master.call("REPLICAOF", HOST, servers.replica.port)
        assert paceq.result(work.send(2), 60) == 2


# Connections that are dropped in silence


@pytest.mark.parametrize("kind", ["url", "client", "sentinel"])
def test_a_producer_whose_idle_connections_were_dropped_connects_again(use, stack, kind, monkeypatch, request):
    monkeypatch.setattr(BRIEF, "outage", 0.1)  # By default too, this is less than a reply's timeout.
    monkeypatch.setattr(connection, "REPLY_TIMEOUT", 0.5, raising=False)
    if kind == "sentinel":
        servers = request.getfixturevalue("servers")
        proxies = [stack.enter_context(Proxy(each)) for each in (servers.master, servers.sentinel)]
        ports = [b"$%d\r\n%d\r\n" % (len(str(each.port)), each.port) for each in (servers.master, proxies[0])]
        proxies[1].rewrite = lambda data: data.replace(*ports)
        work = use(f"redis+sentinel://{HOST}:{proxies[1].port}/main?socket_timeout=0.5")
    else:
        proxies = [stack.enter_context(Proxy(request.getfixturevalue("own")))]
        client = stack.enter_context(redis.Redis(HOST, proxies[0].port, socket_timeout=None))
        work = use(client=client) if kind == "client" else use(proxies[0].url + "?socket_timeout=0.5")

    def forget():
        for proxy in proxies:
            proxy.forget()

    def items():
        forget()
        yield 1

    work.send(0)
    forget()
    message, batch = work.send(1), work.submit(items())
    forget()
    with pytest.raises(dramatiq.results.ResultTimeout):  # and not StoreUnavailable, though its time ran out
        message.get_result(block=True, timeout=1)
    assert (work.broker.store.queue_size("default"), batch.status().total) == (3, 1)


# Servers that show little of themselves


def test_a_server_that_may_evict_is_refused_though_it_shows_no_cap(use, own, stack):
    own.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
    proxy = stack.enter_context(Proxy(own))
    proxy.rewrite = lambda data: data.replace(b"\nmaxmemory:", b"\nsomething:")
    with pytest.raises(paceq.StoreError, match="maxmemory-policy to noeviction"):
        use(proxy.url).send(1)


@pytest.mark.parametrize("how", ["renamed", "forbidden", "no policy"])
def test_a_server_that_cannot_be_checked_is_used_with_a_warning(use, stack, tmp_path, caplog, how):
    server = stack.enter_context(Server(tmp_path, *(["--rename-command", "INFO", ""] if how == "renamed" else [])))
    proxy = stack.enter_context(Proxy(server))
    proxy.rewrite = lambda data: data.replace(b"\nmaxmemory_policy:", b"\nsomething_policy:")
    work = use(server.add_user(rules=["~*", "+@all", "-info"]) if how == "forbidden" else proxy.url)
    assert has(server, work.send(1)) and has(server, work.send(2))
    assert caplog.text.count("could not check whether the store may evict") == 1
