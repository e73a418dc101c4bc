"""From a URL to a redis-py client, and from redis-py's exceptions to ours."""

from __future__ import annotations

import logging
import os
import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel

from paceq.errors import InvalidInput, StoreError, StoreFull, StoreUnavailable
from paceq.store.constants import OLDEST_SERVER

Client = redis.Redis | redis.RedisCluster

log = logging.getLogger("paceq.store")

# How each kind of URL is written, for error messages.
_FORMS = {
    "redis": "redis://[user:password@]host:6379/0",
    "unix": "unix:///path/to/socket?db=0",
    "sentinel": "redis+sentinel://[user:password@]host1:26379,host2:26379/master/0",
    "cluster": "redis+cluster://[user:password@]host1:6379,host2:6379",
}
_URL = re.compile(
    r"(?P<scheme>rediss?)(?:\+(?P<kind>sentinel|cluster))?://(?P<login>[^/?#]*@)?(?P<hosts>[^/?#]*)"
    r"(?P<path>[^?#@]*)(?P<query>\?(?:\w+=[^#&]*(?:&|$))*)?",
    re.IGNORECASE,
)
# What may follow the hosts, in each kind of URL.
_PATHS = {"redis": r"/?(?P<db>\d*)/?", "sentinel": r"/(?P<master>[^/]+)/?(?P<db>\d*)/?", "cluster": r"/?(?P<db>0?)"}

REPLY_TIMEOUT = 5  # The seconds to wait for a reply, unless the URL says otherwise.
_TIMEOUTS = {"socket_connect_timeout": 2, "socket_timeout": REPLY_TIMEOUT}
# These are the options that a URL cannot change. CLIENT SETINFO is left on, because with no greeting at all, redis-py
# takes TLS 1.3's session tickets for a stray reply.
_FIXED = {
    "decode_responses": False,
    "retry": Retry(NoBackoff(), 0),  # A blind retry would run a script twice when only its reply was lost.
    "protocol": 2,  # This spares the HELLO, and the looking for push messages and maintenance notifications.
}
_UNBOUNDED = 2**31  # The size of the pool, so that no thread fails for want of a connection.

# What to tell the user, by the code that begins the server's error.
_REMEDIES = {
    "NOPERM": "the ACL user needs every key of the namespace and the commands that docs/stores.md lists",
    "OOM": "it is out of memory: let workers drain it, delete finished batches, or raise maxmemory",
    "MISCONF": "it cannot write to its disk: free some space, or see the server's log",
    "MOVED": "it is a Cluster node: begin the URL with redis+cluster://",
}
# redis-py takes these codes out of a reply's text, and only its later versions keep them as `status_code`.
_CODES: dict[type[Exception], str] = {
    exceptions.NoPermissionError: "NOPERM",
    exceptions.OutOfMemoryError: "OOM",
    exceptions.MovedError: "MOVED",
    exceptions.ReadOnlyError: "READONLY",
    exceptions.TryAgainError: "TRYAGAIN",
}
# These errors pass by themselves. They come from a server that is loading, running a long script, or changing roles.
_PASSING_REPLIES = {"BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "NOREPLICAS", "READONLY", "TRYAGAIN", "UNBLOCKED"}
_PASSING_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    OSError,
)


def connect(url: str) -> Client:
    """Return a client that replies in bytes and never repeats a command by itself.

    A Cluster client asks for the cluster's layout at once, so it can raise `StoreError`. Others connect on first use.
    """
    kind, addresses, master, options = _parse(url)
    if kind == "cluster":
        options.pop("db", None)
        nodes = [ClusterNode(host, port) for host, port in addresses]
        try:
            # A namespace lives on one shard, so trouble on another must not stop it.
            return redis.RedisCluster(startup_nodes=nodes, require_full_coverage=False, reinitialize_steps=1, **options)
        except (exceptions.RedisError, exceptions.RedisClusterException) as error:
            raise translate(error, redact(url)) from error
    if kind == "sentinel":
        login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        sentinel = Sentinel(addresses, sentinel_kwargs=options | login | {"db": 0})
        client: redis.Redis = sentinel.master_for(master, **options)
        return client
    return redis.Redis.from_pool(redis.ConnectionPool(**options))


def required_replicas(url: str) -> int | None:
    """Return the URL's `?replicas=N` or None. It is paceq's own option and not redis-py's."""
    text = parse_qs(url.partition("?")[2], keep_blank_values=True).get("replicas", [None])[-1]
    if text is not None and not re.fullmatch("[0-9]{1,4}", text):
        raise InvalidInput(
            f"the store's URL (--url or PACEQ_URL) has replicas={text!r}; "
            "write how many replicas must have each job, like ?replicas=1, or 0 to wait for none"
        )
    return None if text is None else int(text)


def _parse(url: str) -> tuple[str, list[tuple[str, int]], str, dict[str, Any]]:
    """Split a URL into its kind, its hosts, its Sentinel master's name and redis-py's options."""
    kind = next((name for name in _FORMS if url.lower().partition(":")[0].endswith(name)), "redis")
    addresses, master = [], ""
    try:
        if kind == "unix":
            _match(r"(?i)unix://([^/]*@)?/.+", url)
            given = parse_url(url)
        else:
            parts = _match(_URL, url)
            path = _match(_PATHS[kind], parts["path"])
            hosts = parts["hosts"] if kind == "redis" else ""
            given = parse_url(f"{parts['scheme']}://{parts['login']}{hosts}/{path['db']}{parts['query']}")
            if kind != "redis":
                addresses = [
                    _address(host, 26379 if kind == "sentinel" else 6379) for host in parts["hosts"].split(",")
                ]
                master = unquote(path.get("master", ""))
    except ValueError:
        # Neither the URL nor the parser's message is shown: in a malformed URL, any part may be the password.
        raise InvalidInput(
            f"the store's URL (--url or PACEQ_URL) is malformed; write it like {_FORMS[kind]}, "
            "with any of / ? # @ in a password percent-encoded"
        ) from None

    given.pop("replicas", None)
    options = _TIMEOUTS | given | _FIXED
    _check_options(options, kind)
    if url.lower().startswith("rediss") and redis.VERSION < (6,):
        _check_host_names(options, kind)
    if kind in ("sentinel", "cluster") and options.pop("connection_class", None):
        options["ssl"] = True
    return kind, addresses, master, {"max_connections": _UNBOUNDED} | options


def _match(pattern: str | re.Pattern[str], text: str) -> dict[str, str]:
    if found := re.fullmatch(pattern, text):
        return found.groupdict("")
    raise ValueError


def _address(text: str, default_port: int) -> tuple[str, int]:
    parts = urlsplit(f"//{text}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or default_port


def _check_options(options: dict[str, Any], kind: str) -> None:
    """Refuse a misspelt query option now: redis-py would raise TypeError at the first command, or ignore it."""
    others = {"connection_class", "max_connections"}
    if kind == "sentinel":
        others |= {"sentinel_username", "sentinel_password"}
    try:
        options.get("connection_class", redis.Connection)(**{k: v for k, v in options.items() if k not in others})
    except (TypeError, exceptions.RedisError) as error:
        raise InvalidInput(
            f"the store's URL (--url or PACEQ_URL) has an option that cannot be used: {error}; "
            "note that ssl_ options need rediss://"
        ) from None


def _check_host_names(options: dict[str, Any], kind: str) -> None:
    """redis-py 5 accepts a certificate for any host unless told not to, and its Cluster client cannot be told."""
    if options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none") and kind == "cluster":
        raise StoreError(
            f"redis-py {redis.__version__} cannot check the host names in a Cluster's TLS certificates; "
            "install redis>=6, or accept the risk with ?ssl_check_hostname=false in the URL"
        )


def redact(url: str) -> str:
    """Return the URL with `***` for every password, fit for a log."""
    url = re.sub(r"(?i)([?&]\w*password=)[^&]*", r"\1***", url)
    # This hides all up to the last @, because a password may hold one. A lone word before it may be a password too.
    return re.sub(r"(?s)^([\w+]+://(?!/)|(?![\w+]+://))([^:@/]*:)?.*@", r"\1\2***@", url)


def check_server(client: Client, key: str) -> None:
    """Raise `StoreError` if the server that holds `key` is too old or may evict keys.

    Errors of redis-py pass through, for the caller to retry or translate.
    """
    try:
        # This reads INFO, because hosted services block CONFIG.
        if isinstance(client, redis.RedisCluster):
            info: Any = client.info(target_nodes=client.get_node_from_key(key))
        else:
            info = client.info()
    except exceptions.ResponseError as error:
        if not is_withheld(error):
            raise
        info = {}
    version = str(info.get("redis_version", OLDEST_SERVER))
    if int(version.partition(".")[0]) < OLDEST_SERVER:
        raise StoreError(f"the store runs Redis {version}; upgrade it to Redis {OLDEST_SERVER} or newer, or to Valkey")
    if os.environ.get("PACEQ_ALLOW_EVICTION") == "1":
        return
    if not (policy := info.get("maxmemory_policy")):
        log.warning(
            "could not check whether the store may evict jobs, as its INFO is withheld or shows no maxmemory-policy; "
            "make sure that the policy is noeviction, then silence this with PACEQ_ALLOW_EVICTION=1"
        )
    elif policy != "noeviction" and info.get("maxmemory") != 0:  # Hosted servers have a cap that they may not show.
        raise StoreError(
            f"the store may evict jobs when it fills up: its maxmemory-policy is {policy}; "
            "set maxmemory-policy to noeviction, or accept the risk with PACEQ_ALLOW_EVICTION=1"
        )


def is_withheld(error: exceptions.ResponseError) -> bool:
    """Whether the server does not offer the command, or does not permit it to this user."""
    return isinstance(error, exceptions.NoPermissionError) or "unknown command" in str(error)


def translate(error: Exception, where: str) -> StoreError:
    """Return `StoreUnavailable` if trying again may help, else `StoreError`. `where` must be redacted already."""
    if isinstance(error, exceptions.RedisClusterException) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The wrapper says only that no node could be used.
    text = str(error).rstrip(".")
    code = getattr(error, "status_code", None) or _CODES.get(type(error)) or text.partition(" ")[0]

    if isinstance(error, MasterNotFoundError):
        if "AuthenticationError" in text:
            return StoreError(f"the Sentinels at {where} refused the login; set ?sentinel_password= in the URL")
        if "CERTIFICATE_VERIFY_FAILED" not in text:
            return StoreUnavailable(
                f"cannot reach the store at {where}: no Sentinel answers with a master of that name"
            )
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return StoreError(
            f"the TLS certificate of the store at {where} cannot be verified; check the host name, "
            "or name the certificate's authority with ?ssl_ca_certs=FILE in the URL"
        )
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return StoreError(f"the store at {where} refused the login ({text}); check the user and password in the URL")
    if "Cluster mode is not enabled" in text or "cluster support disabled" in text:
        return StoreError(f"the store at {where} is not a Cluster; begin the URL with redis://")
    if code in _REMEDIES:
        kind = StoreFull if code == "OOM" else StoreError
        return kind(f"the store at {where} refused a command ({text}); {_REMEDIES[code]}")
    if code in _PASSING_REPLIES or isinstance(error, _PASSING_ERRORS):
        return StoreUnavailable(f"cannot reach the store at {where}: {text}")
    return StoreError(f"the store at {where} failed: {text}")
