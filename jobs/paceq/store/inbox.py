"""Waiting without polling: one thread and one connection a process receive the wake-ups of all its waiters."""

import itertools
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from paceq.context import INTERRUPTIBLE, running
from paceq.forks import stop_in_fork
from paceq.store.connection import topology
from paceq.store.connection.connection import Connection
from paceq.store.connection.patience import ONCE
from paceq.store.connection.urls import Client

T = TypeVar("T")

SLOW_LOOK = 5.0  # the safety net: a wake-up can be lost with a connection
_BLOCK = 2  # under the socket timeout
_FOLLOW = 1.0  # the least time between two questions to the Sentinels


class Inbox:
    def __init__(self, connection: Connection) -> None:
        self.pid = os.getpid()
        # By topic: an outcome that came with its wake-up, to save a look. It counts only if it bears the ticket of the
        # latest listener, since one asked for by an earlier wait may be from before a retry.
        self.enclosed: dict[str, bytes] = {}
        self.tickets: dict[str, str] = {}
        self._serial = itertools.count()
        self._connection = connection
        self._name = secrets.token_hex(8)
        self._lock = threading.Lock()
        self._listeners: dict[str, list[Callable[[], object]]] = {}
        self._receiving = False
        self._asked = time.monotonic()

    @contextmanager
    def listen(self, topic: str, wake: Callable[[], object]) -> Iterator[str]:
        """Call `wake`, from another thread, when `topic` deserves a look. Gives the address that scripts take."""
        with self._lock:
            self._listeners.setdefault(topic, []).append(wake)
            self.tickets[topic] = str(next(self._serial))
            self.enclosed.pop(topic, None)
            if not self._receiving:
                self._receiving = True
                threading.Thread(target=self._receive, name="paceq-inbox", daemon=True).start()
        try:
            yield f"{self._name} {topic}"
        finally:
            with self._lock:
                self._listeners[topic].remove(wake)
                if not self._listeners[topic]:
                    del self._listeners[topic], self.tickets[topic]
                    self.enclosed.pop(topic, None)

    def wait(self, topic: str, look: Callable[[str], T | None], timeout: float | None = None) -> T | None:
        """Call `look(address)` now and at each wake-up, until it returns something or the time is up."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # Not an Event, since a job's interrupt could leave its lock held.
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        step = INTERRUPTIBLE if running.get() else SLOW_LOOK
        with self.listen(topic, lambda: woken.put(None)) as address:
            while (found := look(address)) is None and (now := time.monotonic()) < deadline:
                due = min(deadline, now + SLOW_LOOK)
                while (left := due - time.monotonic()) > 0:
                    with suppress(queue.Empty):
                        woken.get(timeout=min(left, step))
                        break
                while not woken.empty():
                    woken.get()
        return found

    def wake(self, topic: str) -> None:
        with self._lock:
            for wake in self._listeners.get(topic, ()):
                wake()

    def _open(self, letter: bytes) -> str:
        name, _, rest = letter.partition(b"\xff")
        ticket, _, enclosed = rest.partition(b" ")
        topic = name.decode()
        if enclosed:
            with self._lock:
                if ticket.decode() == self.tickets.get(topic):
                    self.enclosed[topic] = enclosed
        return topic

    def _pop(self, client: Client) -> Any:
        # Every worker and collector has this thread, so it also keeps them on the master that the Sentinels name.
        if time.monotonic() - self._asked > _FOLLOW:
            topology.ask_sentinels(topology.master_of(client, self._connection.prefix).connection_pool)
            self._asked = time.monotonic()
        key = f"{self._connection.prefix}inbox:{self._name}"
        try:
            return self._connection.execute(client, "BLMPOP", _BLOCK, 1, key, "LEFT", "COUNT", 999)
        except Exception:
            stop_in_fork(self.pid)
            # A wake-up may have gone with the connection, even if the next try succeeds.
            for topic in self._listeners.copy():
                self.wake(topic)
            raise

    def _receive(self) -> None:
        while True:
            try:
                popped = self._connection.persist(self._pop, ONCE)
                topics = set(map(self._open, popped[1])) if popped else set()
            except Exception:
                # The store is away, or was closed under this thread.
                time.sleep(0.2)
                topics = set(self._listeners.copy())
            stop_in_fork(self.pid)
            for topic in topics:
                self.wake(topic)
            with self._lock:
                # After a wake-up, stay: the next wait is likely near, and a thread is slow to start.
                if not self._listeners and not topics:
                    self._receiving = False
                    return
