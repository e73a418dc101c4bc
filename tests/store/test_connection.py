"""What outlives a call: held connections, installed functions, decoded records and outcomes sent with wake-ups."""

import os
import secrets
import threading

import pytest

from driver import Driver, route
from paceq.errors import StoreError
from paceq.store import Store
from paceq.store.records import LimitSpec
from servers import SentinelSet, Server, wait_until
from timing import busiest


@pytest.fixture
def own(tmp_path):
    with Server(tmp_path) as server:
        yield server


@pytest.fixture
def drive(server):
    stores = []

    def drive(url=server.url):
        stores.append(Store(url, f"test-{secrets.token_hex(4)}"))
        return Driver(stores[-1])

    yield drive
    for store in stores:
        store.close()


def held_connections(store):
    return store.connection._sockets._idle


def echo(store, text):
    return store.connection.persist(lambda sockets: sockets.execute(("ECHO", text))).decode()


def wait_a_moment(store, job):
    return store.inbox.wait(job, lambda address: store.job_result(job, address)[0], 0.2)


@pytest.mark.parametrize("rule", ["-function", "-fcall"])
def test_a_server_that_refuses_functions_gets_scripts(drive, own, rule):
    driver = drive(own.add_user(rules=["~*", "+@all", rule]))
    job, worker = driver.send(route()), driver.worker()
    own.call("SCRIPT", "FLUSH")
    worker.exchange(0, worker.exchange(1)[0].end())
    assert driver.store.job_result(job)[0].result.state == "succeeded"
    assert own.call("INFO", "commandstats")["cmdstat_evalsha"]["calls"] >= 4


def test_functions_of_past_releases_go_and_others_stay(drive, own):
    for name in ["theirs", *(f"paceq_{n}" for n in range(8))]:
        own.call("FUNCTION", "LOAD", f"#!lua name={name}\nredis.register_function('{name}', function() return 1 end)")
    drive(own.url).send(route())
    assert len(own.call("FUNCTION", "LIST")) == 2
    assert own.call("FCALL", "theirs", 0) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_connections_alone(drive):
    store = drive().store

    def identify():
        return store.connection.persist(lambda sockets: sockets.execute(("CLIENT", "ID")))

    parents = identify()
    if not (pid := os.fork()):
        try:
            shared = identify() == parents
            store.close()
            os._exit(shared)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert identify() == parents


def test_an_interrupted_call_leaves_its_reply_to_nobody(drive, monkeypatch):
    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    store = drive().store
    echo(store, "first")
    monkeypatch.setattr(held_connections(store)[0], "read_response", interrupt)
    with pytest.raises(KeyboardInterrupt):
        echo(store, "second")
    assert echo(store, "third") == "third"


def test_a_call_that_ends_after_close_leaves_no_connection_to_the_next_client(drive, own, monkeypatch):
    store = drive(own.url).store
    echo(store, "first")
    [connection] = held_connections(store)
    read = connection.read_response
    monkeypatch.setattr(connection, "read_response", lambda: (read(), store.close())[0])
    assert echo(store, "second") == "second"
    assert echo(store, "third") == "third"
    assert connection not in held_connections(store)
    store.close()
    wait_until(lambda: own.call("INFO")["connected_clients"] == 1)


def test_once_a_new_master_is_known_no_call_goes_to_the_old_one(drive, tmp_path):
    with SentinelSet(tmp_path) as servers:
        store = drive(servers.url).store
        sockets = store.connection.persist(lambda sockets: sockets)
        echo(store, "held")
        # The old master is alive, and takes writes: it has not heard that it was replaced.
        servers.replica.call("REPLICAOF", "NO", "ONE")
        servers.sentinel.call("SENTINEL", "REMOVE", "main")
        servers.sentinel.call("SENTINEL", "MONITOR", "main", "127.0.0.1", servers.replica.port, 1)
        wait_until(sockets.client.ping)  # a new connection, as another thread would make
        sockets.execute(("SET", "written", 1))
        assert servers.replica.call("EXISTS", "written")


def test_records_are_not_carried_between_namespaces_or_out_of_a_failed_call(drive):
    one, other = drive(), drive()
    limited = route(LimitSpec(name="api", concurrency=2))
    for driver in (one, other):
        driver.submit("same", limited, [(None, [])] * 3)
    first, second = one.worker(), other.worker()
    held = first.exchange(1)
    assert len(second.exchange(3)) == 2
    with pytest.raises(StoreError):  # after it has changed the lease and the lane in memory
        first.exchange(0, held[0].report("no such ending"))
    first.number -= 1
    assert len(first.exchange(3)) == 1


@pytest.mark.parametrize("burst", [None, 1000])
def test_permits_in_groups_keep_the_window(drive, burst):
    driver = drive()
    driver.submit("fast", route(LimitSpec(name="api", count=1999, period=0.1, burst=burst)), [(None, [])] * 6000)
    worker, permits = driver.worker(allowance=0.001), []
    while len(permits) < 6000:
        permits += [held.permit for held in worker.exchange(997)]
        driver.wait(0.02)
    assert len({permit.time for permit in permits}) < 1000
    for cut in permits[::200]:
        times = [min(max(cut.time, permit.time), permit.time + permit.allowance) for permit in permits]
        assert 1900 < busiest(times, 0.1 - 1e-5) <= 1999


def test_an_outcome_comes_with_its_wake_up(drive):
    driver = drive()
    store, job, worker, woken = driver.store, driver.send(route()), driver.worker(), threading.Event()
    with store.inbox.listen(job, woken.set) as address:
        store.job_result(job, address)
        worker.exchange(0, worker.exchange(1)[0].end())
        assert woken.wait(60)
        store.control_jobs("delete", [job])
        assert store.job_result(job, address)[0].result.state == "succeeded"


def test_a_wait_after_a_retry_ignores_the_outcome_that_another_waiter_was_sent(drive):
    driver = drive()
    store, job, woken = driver.store, driver.send(route()), threading.Event()
    with store.inbox.listen(job, woken.set) as address:
        store.job_result(job, address)
        store.control_jobs("cancel", [job])
        assert woken.wait(60)
        store.control_jobs("retry", [job])
        assert wait_a_moment(store, job) is None


def test_a_wait_after_a_retry_ignores_an_outcome_that_was_still_on_its_way(drive):
    driver = drive()
    store, job = driver.store, driver.send(route())
    assert wait_a_moment(store, job) is None
    wait_until(lambda: not store.inbox._receiving)
    store.control_jobs("cancel", [job])
    store.control_jobs("retry", [job])
    assert wait_a_moment(store, job) is None


def test_a_topic_may_hold_any_character(drive):
    driver = drive()
    driver.ids = iter(["\0 \xff"])
    store, job, woken = driver.store, driver.send(route()), threading.Event()
    with store.inbox.listen(job, woken.set) as address:
        store.job_result(job, address)
        store.control_jobs("cancel", [job])
        assert woken.wait(10)
        assert store.job_result(job, address)[0].result.state == "cancelled"
