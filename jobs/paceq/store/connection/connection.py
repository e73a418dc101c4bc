"""The connection to one namespace, and the calling of scripts through it."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import hiredis
import msgspec
import redis
from redis import RedisCluster, exceptions
from redis.sentinel import MasterNotFoundError

from paceq import errors
from paceq.errors import EncodeError, InvalidInput, NotReplicated, StoreError, StoreUnavailable
from paceq.store.connection import scripts, topology
from paceq.store.connection.patience import BRIEF, Patience
from paceq.store.connection.replicas import LAG, Replicas
from paceq.store.connection.urls import (
    REPLY_TIMEOUT,
    Client,
    check_server,
    connect,
    redact,
    required_replicas,
    translate,
)
from paceq.store.local.server import Access, LocalStore, open_local

T = TypeVar("T")
A = TypeVar("A")

log = logging.getLogger("paceq.store")
pack = msgspec.msgpack.Encoder().encode

LONGEST_MOVE = 30.0  # how long every caller waits for a Cluster that is moving the namespace
ALWAYS_FITS = 500_000  # bytes of a request; no server's cap can be set below twice this
# What follows a command on the same connection. It is given the pool and the connection.
Sequel = Callable[[Any, Any], None]

_opening = threading.RLock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening._at_fork_reinit)  # type: ignore[attr-defined]


class _Refusal(msgspec.Struct):
    refused: str | None = None
    message: str = ""


_MAP_OF_2 = b"\x82"  # as a refusal is


@cache
def _decoder(kind: type) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind).decode


def _borrow(pool: Any) -> Any:
    # redis-py needs a command's name here before 5.3, and warns about one from then on.
    return pool.get_connection("FCALL") if redis.VERSION < (5, 3) else pool.get_connection()


def _drop(pool: Any, connection: Any, others: list[Any]) -> None:
    with suppress(IndexError):
        while True:
            connection.disconnect()
            pool.release(connection)
            connection = others.pop()


def _execute_borrowed(pool: Any, words: tuple[Any, ...], then: Sequel | None) -> Any:
    """Run a command on a connection that goes straight back to its pool, which the application may be using too."""
    connection = _borrow(pool)
    try:
        connection.send_packed_command([hiredis.pack_command(words)])
        if connection.socket_timeout is None and not connection.can_read(REPLY_TIMEOUT):
            raise exceptions.TimeoutError(f"no reply within {REPLY_TIMEOUT} s")
        reply = connection.read_response()
        if then:
            then(pool, connection)
        return reply
    except exceptions.OutOfMemoryError:
        raise  # The connection is sound.
    except BaseException:
        connection.disconnect()  # It may be half way through a reply, or lead to a master that was demoted.
        raise
    finally:
        pool.release(connection)


class Connection:
    """Touches no server until it is used. With neither `url` nor `client`, that is PACEQ_URL, else the local store."""

    def __init__(self, url: str | None = None, namespace: str | None = None, client: Client | None = None) -> None:
        self.namespace = namespace or os.environ.get("PACEQ_NAMESPACE") or "paceq"
        if not re.fullmatch(r"[\w.:-]{1,100}", self.namespace, re.ASCII):
            raise InvalidInput(f"namespace {self.namespace!r} cannot be used; write it in letters, digits and . : _ -")
        if client is not None and client.get_encoder().decode_responses:
            raise InvalidInput("client= must be made with decode_responses=False, as jobs are stored as bytes")
        self.prefix = f"{{{self.namespace}}}:"
        self.url = url
        self.clock: Callable[[], float] | None = None  # stands in for the server's, in tests
        self._client = client
        self._own_client = client is None
        self._local: dict[Access, LocalStore] = {}
        self._checked = False
        self._has_functions = True
        self._replicas: Replicas | None = None  # None where no call waits for replicas
        self._idle: dict[Client, list[Any]] = {}  # by client, as a call may outlast `close`

    @property
    def location(self) -> str:
        """Where the store is, fit to be shown."""
        for local in self._local.values():
            return str(local.directory)
        return redact(self.url) if self.url else "the given client"

    @property
    def is_given(self) -> bool:
        """Whether it uses the caller's own client, which no other process can make again."""
        return not self._own_client

    def open(self, access: Access = "guest") -> None:
        """Settle which store this is. `access` says what may be done about a local one: see `open_local`."""
        with _opening:
            self.url = self.url or os.environ.get("PACEQ_URL") or None
            if self._own_client and not self.url and access not in self._local:
                self._local[access] = open_local(access)

    def close(self) -> None:
        """Let go of the server. The next use connects again."""
        with _opening:
            if self._own_client and self._client is not None:
                self._idle.clear()
                self._client.close()
                self._client = None
            while self._local:
                self._local.popitem()[1].close()

    def call(
        self,
        name: str,
        arguments: dict[str, Any],
        reply: type[T],
        attached: type[A] = object,  # type: ignore[assignment]
        blobs: Sequence[bytes] = (),
        patience: Patience = BRIEF,
        replicate: bool = False,
        promise: Callable[[T], str | None] | None = None,
    ) -> tuple[T, list[A]]:
        """Run the script `lua/<name>.lua`. Every script is safe to repeat, which this does if the reply is lost.

        `replicate` waits for the store's replicas: see replicas.py. A call that accepts work also has a `promise`,
        which gives that work's id from the reply. Under `?replicas=N`, it raises `NotReplicated` if too few have it.
        """
        if self.clock:
            arguments = {**arguments, "now": self.clock()}
        if replicate and not self._checked:
            self.persist(lambda _: None, patience)  # Connecting settles whether there is anything to wait for.
        kept, then = True, None
        if replicate and (replicas := self._replicas):
            arguments, insist = {**arguments, "replicate": True}, bool(promise and replicas.required)

            def then(pool: Any, connection: Any) -> None:
                nonlocal kept
                kept = replicas.wait(pool, connection, insist) or not insist

        words = (1, self.prefix, pack(arguments), *blobs)
        parts = self.persist(lambda client: self._request(client, name, words, then), patience)
        data = parts.pop()
        if data.startswith(_MAP_OF_2) and (refusal := _decoder(_Refusal)(data)).refused:
            raise getattr(errors, refusal.refused)(refusal.message)
        answer = _decoder(reply)(data)  # type: ignore[arg-type]
        if not kept and promise and (id := promise(answer)):
            raise NotReplicated(
                f"{id} is stored and will run, but a failover could lose it: fewer replicas than ?replicas= asks for "
                f"confirmed it within {LAG:g} s; check the replicas of the store at {self.location}",
                id,
            )
        return answer, parts and list(map(_decoder(attached), parts))  # type: ignore[arg-type]

    def persist(self, command: Callable[[Client], T], patience: Patience = BRIEF) -> T:
        """Run `command`, and try it again for as long as the store is unavailable and `patience` lasts."""
        first_failure, pause, warned = 0.0, 0.0, False
        while True:
            try:
                result = command(self._client if self._checked and self._client else self._connect())
            except (exceptions.RedisError, exceptions.RedisClusterException, StoreUnavailable) as cause:
                if not isinstance(error := self._explain(cause), StoreUnavailable):
                    raise error from None
                # A connection that was dropped in silence shows only as a timeout, which may use up all the caller's
                # time. That says nothing of the server, so a new connection always gets a try.
                dropped = not first_failure and isinstance(cause, exceptions.TimeoutError | MasterNotFoundError)
                first_failure = first_failure or time.monotonic()
                topology.rediscover(self._client, cause)
                away = time.monotonic() - first_failure
                moving = topology.is_moving(self._client, cause) and away < LONGEST_MOVE
                if not (dropped or moving or (patience if self._checked else BRIEF).lasts(away)):
                    raise error from None
                if away > BRIEF.outage and not warned:
                    log.warning("%s; still trying", error)
                    warned = True
                time.sleep(pause)
                pause = min(2 * pause + 0.02, 0.4)
                for local in list(self._local.values())[:1]:
                    local.ensure()
            else:
                if warned:
                    log.warning("the store at %s answers again", self.location)
                return result

    def _explain(self, cause: Exception) -> StoreError:
        if topology.is_moving(self._client, cause):
            return StoreUnavailable(f"the Cluster at {self.location} is moving the namespace to another node")
        return cause if isinstance(cause, StoreError) else translate(cause, self.location)

    def _request(self, client: Client, name: str, words: tuple[Any, ...], then: Sequel | None) -> Any:
        """Run a script, or raise `EncodeError` if the server takes no request this large, however often it is tried."""
        try:
            return self._evaluate(client, name, words, then)
        except (exceptions.ConnectionError, exceptions.ResponseError) as error:
            size = sum(map(len, words[2:]))
            unexplained = isinstance(error, exceptions.ConnectionError) or type(error) is exceptions.ResponseError
            if size > ALWAYS_FITS and unexplained and self._is_past_cap(client, words):
                raise EncodeError(
                    f"{size / 1e6:.1f} MB is more than the store at {self.location} takes in one request; keep large "
                    "data elsewhere and pass its address, or raise the server's proto-max-bulk-len and "
                    "client-query-buffer-limit"
                ) from None
            raise

    def _is_past_cap(self, client: Client, words: tuple[Any, ...]) -> bool:
        """Most servers just close the connection on a request past their cap, as they do when they go away.

        So this sends a script that does nothing, small and large in turn. Only a cap fails just the large ones.
        """

        def takes(*probe: Any) -> bool:
            try:
                self._evaluate(client, "probe", probe, None)
            except (exceptions.ConnectionError, exceptions.ResponseError):
                return False
            return True

        small, large = (1, self.prefix, pack({})), (*words, bytes(100))  # Its name may be shorter than the script's.
        return all(takes(*small) and not takes(*large) for _ in range(2)) and takes(*small)

    def _evaluate(self, client: Client, name: str, words: tuple[Any, ...], then: Sequel | None) -> Any:
        while self._has_functions:
            try:
                return self.execute(client, "FCALL", scripts.function_name(name), *words, then=then)
            except exceptions.ResponseError as error:
                if not re.search("Function not found|unknown command|'fcall'", str(error), re.IGNORECASE):
                    raise
                self._has_functions = "not found" in str(error) and self._install(client)
        sha, source = scripts.standalone(name)
        try:
            return self.execute(client, "EVALSHA", sha, *words, then=then)
        except exceptions.NoScriptError:
            return self.execute(client, "EVAL", source, *words, then=then)

    def _install(self, client: Client) -> bool:
        try:
            scripts.install(topology.master_of(client, self.prefix))
        except exceptions.ResponseError as error:  # not offered, not permitted, or out of memory
            if isinstance(translate(error, ""), StoreUnavailable):
                raise
            log.info("the store takes no functions (%s); using scripts, which are slower", error)
            return False
        return True

    def execute(self, client: Any, *words: Any, then: Sequel | None = None) -> Any:
        """Run a command on the namespace's master, once, and follow no redirect.

        Connections to a single server are held between calls, since redis-py's pool and packing take two thirds of a
        call's time.
        """
        if (idle := self._idle.get(client)) is None:
            return _execute_borrowed(topology.master_of(client, self.prefix).connection_pool, words, then)
        pool = client.connection_pool
        try:
            connection = idle.pop()
        except IndexError:
            connection = _borrow(pool)
        # They may be the parent's, or lead to a master that Sentinel has replaced.
        if connection.pid != os.getpid() or not pool.owns_connection(connection):
            _drop(pool, connection, idle)
            connection = _borrow(pool)
        try:
            connection.send_packed_command([hiredis.pack_command(words)], check_health=False)
            reply = connection.read_response()
            if then:
                then(pool, connection)
        except exceptions.OutOfMemoryError:
            idle.append(connection)
            raise
        except BaseException:
            # It may be half way through a reply. If the server went, the others are dead too.
            _drop(pool, connection, idle)
            raise
        idle.append(connection)
        return reply

    def _connect(self) -> Client:
        with _opening:
            if self._client is None:
                if not self._local:
                    self.open()
                self._client = connect(self.url or next(iter(self._local.values())).url)
                if not isinstance(self._client, RedisCluster):
                    self._idle[self._client] = []
            client = self._client
        check_server(client, self.prefix)
        required = required_replicas(self.url) if self.url and self._own_client else None
        if required or (required is None and topology.can_fail_over(client)):
            self._replicas = self._replicas or Replicas(required, self.location)
        self._checked = True
        return client
