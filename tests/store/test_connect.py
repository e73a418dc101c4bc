import pytest
import redis

from paceq.errors import InvalidInput, StoreError, StoreFull, StoreUnavailable
from paceq.store.connection.sockets import borrow
from paceq.store.connection.urls import check_server, connect, redact, translate
from servers import Cluster, Proxy, Sentinel, SentinelSet, Server, TlsServer, free_port, wait_until

INCREMENT = "return redis.call('INCR', KEYS[1])"


@pytest.fixture
def own(tmp_path):
    with Server(tmp_path) as server:
        yield server


def increment(client, key="{n}:count"):
    return client.eval(INCREMENT, 1, key)


def failure(url, action=increment):
    with connect(url) as client, pytest.raises((redis.RedisError, redis.exceptions.RedisClusterException)) as caught:
        action(client)
    return translate(caught.value, redact(url))


def assert_final(error, words, kind=StoreError):
    assert type(error) is kind
    assert words in str(error)
    assert "hunter2" not in str(error)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:6379",
        "http://:hunter2@127.0.0.1",
        "redis://user:hunter2",
        "redis://:hunter2/x@127.0.0.1",
        "redis://:1/hunter2@127.0.0.1",
        "redis://:hunter2#x@127.0.0.1",
        "redis://:1?hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:99999",
        "redis://:hunter2@127.0.0.1/zero",
        "redis://:hunter2@127.0.0.1?socket_timeout=soon",
        "redis://:hunter2@127.0.0.1?colour=red",
        "redis://:hunter2@127.0.0.1?ssl_ca_certs=ca.pem",
        "unix://:hunter2@socket",
        "redis+sentinel://:hunter2@127.0.0.1",
        "redis+sentinel://:hunter2@127.0.0.1,/main",
        "redis+cluster://:hunter2@127.0.0.1:x",
        "redis+cluster://:hunter2@127.0.0.1/3",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(InvalidInput, match="PACEQ_URL") as caught:
        connect(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://host:1/0", "redis://host:1/0"),
        ("unix:///home/a@b/socket", "unix:///home/a@b/socket"),
        ("rediss://app:p@s/s@host/0", "rediss://app:***@host/0"),
        ("redis://secret@host", "redis://***@host"),
        ("redis+sentinel://:s@a,b/m?sentinel_password=t", "redis+sentinel://:***@a,b/m?sentinel_password=***"),
        ("unix:///socket?password=a@b&db=1", "unix:///socket?password=***&db=1"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


def test_the_url_picks_the_database_but_replies_stay_bytes(own):
    with connect(own.url.replace("/0", "/3?decode_responses=yes")) as client:
        client.set("key", "value")
        assert client.get("key") == b"value"
    assert list(own.call("INFO", "keyspace")) == ["db3"]


def test_a_lost_reply_does_not_run_the_script_twice(own):
    with Proxy(own) as proxy:
        proxy.drop_next_reply(b"INCR")
        assert isinstance(failure(proxy.url), StoreUnavailable)
        assert own.call("GET", "{n}:count") == b"1"


def test_a_slow_or_absent_server_is_worth_retrying(own):
    with Proxy(own, delay=1) as proxy:
        assert isinstance(failure(proxy.url + "?socket_timeout=0.05"), StoreUnavailable)
    own.stop()
    assert isinstance(failure(own.url), StoreUnavailable)
    assert isinstance(failure(f"redis+sentinel://127.0.0.1:{own.port}/main"), StoreUnavailable)
    with pytest.raises(StoreUnavailable):
        connect(f"redis+cluster://127.0.0.1:{own.port}")


def test_more_than_a_hundred_connections(own):
    with connect(own.url) as client:
        held = [borrow(client.connection_pool) for _ in range(120)]
        assert client.info()["connected_clients"] > len(held)


def test_passwords_and_acl_users(own):
    with connect(own.add_user(password="a/b@c").replace("a/b@c", "a%2Fb%40c")) as client:
        check_server(client, "{n}")
        assert increment(client) == 1
    assert_final(failure(own.url.replace("://", "://app:hunter2@")), "password")

    narrow = own.add_user(password="hunter2", rules=["~other:*", "+@all", "-info"])
    with connect(narrow) as client:
        check_server(client, "{n}")
    assert_final(failure(narrow), "ACL")

    own.call("CONFIG", "SET", "requirepass", "hunter2")
    assert_final(failure(own.url), "password")


def test_a_server_that_may_evict_is_refused(own, monkeypatch):
    with connect(own.url) as client:
        client.config_set("maxmemory-policy", "volatile-lru")
        check_server(client, "{n}")
        client.config_set("maxmemory", "1gb")
        with pytest.raises(StoreError, match="set maxmemory-policy to noeviction"):
            check_server(client, "{n}")
        monkeypatch.setenv("PACEQ_ALLOW_EVICTION", "1")
        check_server(client, "{n}")


def test_an_old_server_is_refused(own):
    with connect(own.url) as client:
        client.set_response_callback("INFO", lambda *_, **__: {"redis_version": "6.2.14"})
        with pytest.raises(StoreError, match=r"6\.2\.14; upgrade"):
            check_server(client, "{n}")


def test_a_full_server_is_final_but_a_replica_is_not(own, tmp_path):
    with Server(tmp_path / "replica", "--replicaof", "127.0.0.1", own.port) as replica:
        assert isinstance(failure(replica.url), StoreUnavailable)
    own.call("CONFIG", "SET", "maxmemory", "1")
    assert_final(failure(own.url), "maxmemory", StoreFull)


def test_a_server_busy_with_a_script_is_worth_retrying(own):
    own.call("CONFIG", "SET", "busy-reply-threshold", "1")
    with connect(own.url) as client:
        borrow(client.connection_pool).send_command("EVAL", "while true do end", 0)
        error = failure(own.url, lambda other: [increment(other) for _ in range(10_000)])
    assert isinstance(error, StoreUnavailable)
    assert "BUSY" in str(error)


def test_tls(tmp_path):
    with TlsServer(tmp_path) as server:
        with connect(server.url) as client:
            assert increment(client) == 1
        assert_final(failure(server.url.partition("?")[0]), "ssl_ca_certs")


def test_tls_checks_the_host_name_unless_told_not_to(tmp_path):
    with TlsServer(tmp_path) as server:
        misnamed = server.url.replace("127.0.0.1", "localhost")
        assert_final(failure(misnamed), "check the host name")
        for waiver in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
            with connect(f"{misnamed}&{waiver}") as client:
                assert client.ping()


def test_a_cluster_over_tls(tmp_path):
    options = ["--cluster-enabled", "yes", "--cluster-port", free_port(), "--cluster-announce-ip", "127.0.0.1"]
    with TlsServer(tmp_path, *options, "--tls-cluster", "yes", "--tls-ca-cert-file", "authority.pem") as node:
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, Cluster.SLOTS - 1)
        url = node.url.replace("rediss", "rediss+cluster")
        if redis.VERSION < (6,):
            with pytest.raises(StoreError, match="cannot check the host names"):
                connect(url)
        waiver = "ssl_check_hostname=false" if redis.VERSION < (6,) else ""
        with connect(f"{url}&{waiver}") as client:
            assert wait_until(lambda: increment(client)) == 1
        with pytest.raises(StoreError) as caught:
            connect(f"{url.partition('?')[0]}?{waiver}")
        assert_final(caught.value, "ssl_ca_certs")


def test_sentinel_over_tls(tmp_path):
    with TlsServer(tmp_path / "master") as master:
        keys = master.directory / "server.pem"
        tls = ["--tls-cert-file", keys, "--tls-key-file", keys, "--tls-ca-cert-file", master.authority]
        port = free_port()
        sentinel = Sentinel(
            tmp_path, master, *tls, "--tls-port", port, "--tls-replication", "yes", "--tls-auth-clients", "no"
        )
        url = f"rediss+sentinel://127.0.0.1:{port}/main"
        with sentinel, connect(f"{url}?ssl_ca_certs={master.authority}") as client:
            assert increment(client) == 1
            assert_final(failure(url), "ssl_ca_certs")


def test_sentinel_follows_failovers(tmp_path):
    with SentinelSet(tmp_path) as servers, connect(servers.url) as client:
        check_server(client, "{n}")
        assert increment(client) == 1
        for count in (2, 3):
            servers.failover()
            assert wait_until(lambda: increment(client)) == count


def test_sentinels_have_a_password_of_their_own(tmp_path):
    with SentinelSet(tmp_path) as servers:
        servers.master.add_user()
        servers.sentinel.call("ACL", "SETUSER", "default", ">hunter2")
        url = servers.url.replace("://", "://app:secret@")
        assert_final(failure(url), "sentinel_password")
        with connect(url + "?sentinel_password=hunter2") as client:
            assert client.acl_whoami() in ("app", b"app")


def test_cluster(tmp_path):
    with Cluster(tmp_path) as cluster, connect(cluster.url) as client:
        assert increment(client) == 1
        cluster.move("{n}")
        assert increment(client) == 2

        holder = client.get_node_from_key("{n}").port
        other, owner = sorted(cluster.nodes, key=lambda node: node.port == holder)
        assert_final(failure(other.url), "redis+cluster://")
        for node in cluster.nodes:
            node.add_user()
        with connect(cluster.url.replace("://", "://app:secret@")) as user:
            assert increment(user) == 3

        other.call("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        check_server(client, "{n}")
        owner.call("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(StoreError, match="noeviction"):
            check_server(client, "{n}")


def test_a_cluster_url_for_a_plain_server_says_so(own):
    with pytest.raises(StoreError) as caught:
        connect(f"redis+cluster://127.0.0.1:{own.port}")
    assert_final(caught.value, "not a Cluster")
