"""Which server holds a namespace, when a Sentinel or a Cluster can change that.

paceq sends its commands to that server itself, and not through redis-py's Cluster client, because that client follows
an ASK redirect. A script uses many keys that it does not declare, so it would then run on a node that has only some of
them. The one key that a script does declare, the namespace's prefix, never exists. The old node therefore answers ASK
from the start of a move to its end, and paceq waits for that end.
"""

from contextlib import suppress
from typing import Any

from redis import Redis, RedisCluster, exceptions
from redis.sentinel import SentinelConnectionPool

from paceq.store.connection.urls import Client

_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException)


def master_of(client: Client, key: str) -> Redis:
    """Return a client of the one server that, as far as `client` knows, takes the writes to `key`."""
    if isinstance(client, RedisCluster):
        master: Redis = client.get_redis_connection(client.get_node_from_key(key))
        return master
    return client


def can_fail_over(client: Client) -> bool:
    """Whether a replica can take the master's place by itself, as in a Cluster or under Sentinels."""
    return isinstance(client, RedisCluster) or isinstance(client.connection_pool, SentinelConnectionPool)


def is_moving(client: Client | None, error: Exception) -> bool:
    """Whether a Cluster answered that the namespace is on its way to another node (ASK), or has arrived (MOVED).

    A read of several keys gets TRYAGAIN in place of ASK while only some of them have left.
    """
    moving = exceptions.AskError | exceptions.MovedError | exceptions.TryAgainError
    return isinstance(client, RedisCluster) and isinstance(error, moving)


def rediscover(client: Client | None, error: Exception) -> None:
    """After a failure, make the next command find the master anew.

    Idle connections to the Sentinels or the nodes are closed first, since whatever broke one may have broken them all.
    """
    if client is None or type(error) is exceptions.AskError:  # Until a move ends, the master is the same.
        return
    if isinstance(client, RedisCluster):
        _close_idle([node.redis_connection for node in client.get_nodes() if node.redis_connection])
        with suppress(*_ERRORS):  # The next command fails too, and its error is the one to report.
            client.nodes_manager.initialize()
    elif isinstance(pool := client.connection_pool, SentinelConnectionPool):
        _close_idle(pool.sentinel_manager.sentinels)


def _close_idle(clients: list[Redis]) -> None:
    for client in clients:
        client.connection_pool.disconnect(inuse_connections=False)


def ask_sentinels(pool: Any) -> tuple[str, int] | None:
    """Return the master's address, if `pool` has Sentinels that answer. It then drops connections to any other.

    A master that was replaced while it is up gives no error: it takes writes for ten seconds more, and then drops them.
    """
    if isinstance(pool, SentinelConnectionPool):
        with suppress(*_ERRORS):
            address: tuple[str, int] = pool.get_master_address()
            return address
    return None
