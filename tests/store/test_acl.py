"""The ACL user of docs/stores.md, made with the very commands that the page gives."""

import re
from pathlib import Path

import dramatiq
import pytest
import redis

import paceq
from servers import Cluster, Server

TENANT, WITH_FUNCTIONS = re.findall("(?m)^ACL SETUSER .*", (Path(__file__).parents[2] / "docs/stores.md").read_text())


def login(url):
    return url.replace("://", "://app:password@")


def work_as_a_user_would(url):
    dramatiq.set_broker(broker := paceq.Broker(login(url)))
    calls = paceq.Limit("calls", rate="1000/s", concurrency=2)

    @paceq.job(limits=[calls], max_retries=0)
    def invert(number):
        return 1 / number

    try:
        with paceq.Worker(), calls.acquire(timeout=30):
            assert invert.send(4).get_result(block=True) == 0.25
            assert list(invert.map([1, 2])) == [1, 0.5]
            batch = invert.submit([1, 0, 2])
            batch.wait(60)
            assert batch.retry() == 1
            batch.wait(60)
            assert [outcome.ok for outcome in batch.outcomes()] == [True, False, True]
            assert batch.status().failed == 1
            calls.set(concurrency=3)
            batch.delete()
    finally:
        broker.close()


def refused(server):
    """What the server's log says that users were denied, less paceq's try of functions and redis-py's greeting."""
    with server.client(decode_responses=True) as client:
        return {entry["object"] for entry in client.acl_log(100)} - {"fcall", "client|setinfo"}


@pytest.mark.parametrize("commands", [[TENANT], [TENANT, WITH_FUNCTIONS]], ids=["scripts", "functions"])
def test_the_documented_user_can_do_everything_that_paceq_does(tmp_path, commands):
    with Server(tmp_path) as server:
        for command in commands:
            server.call(*command.split())
        work_as_a_user_would(server.url)
        assert refused(server) == set()
        assert bool(server.call("FUNCTION", "LIST")) == (WITH_FUNCTIONS in commands)


def test_the_documented_user_works_on_a_cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        for node in cluster.nodes:
            node.call(*TENANT.split())
        work_as_a_user_would(cluster.url)


def test_the_documented_user_may_run_every_command_of_the_lua(tmp_path):
    source = "".join(path.read_text() for path in Path(paceq.__file__).parent.rglob("*.lua"))
    commands = set(re.findall(r"call\((?:[\w.]+ and )?'([A-Z]+)'", source))
    assert len(commands) > 30
    with Server(tmp_path) as server:
        server.call(*TENANT.split())
        for command in commands:
            arity = server.call("COMMAND", "INFO", command)[command.lower()]["arity"]
            words = ["{paceq}:key"] * (abs(arity) - 1)
            assert server.call("ACL", "DRYRUN", "app", command, *words) == b"OK", command


def test_the_documented_user_reaches_no_other_tenant(tmp_path):
    library = "#!lua name=theirs\nredis.register_function('theirs', function() return 1 end)"
    forbidden = [
        *map(str.split, ["FUNCTION FLUSH", "FUNCTION DELETE theirs", "FUNCTION LIST", "FUNCTION DUMP"]),
        *map(str.split, ["FUNCTION KILL", "FCALL theirs 0", "SCRIPT FLUSH", "SCRIPT KILL", "FLUSHDB", "FLUSHALL"]),
        *map(str.split, ["SCAN 0", "KEYS *", "RANDOMKEY", "SELECT 1", "SWAPDB 0 1", "PUBLISH news hello"]),
        *map(str.split, ["PUBSUB CHANNELS", "CLIENT LIST", "CLIENT PAUSE 1", "CONFIG GET *", "SLOWLOG GET"]),
        *map(str.split, ["GET {other}:meta", "GET {paceq}-other:meta", "SORT {paceq}:list BY *"]),
        ["FUNCTION", "LOAD", "REPLACE", library],
    ]
    with Server(tmp_path) as server, redis.Redis.from_url(login(server.url), protocol=2) as tenant:
        server.call(*TENANT.split())
        server.call("FUNCTION", "LOAD", library)
        for words in forbidden:
            with pytest.raises(redis.exceptions.NoPermissionError):
                tenant.execute_command(*words)
        with pytest.raises(redis.ResponseError, match=r"(?i)can't access|no permissions"):
            tenant.eval("return redis.call('GET', '{other}:meta')", 0)
