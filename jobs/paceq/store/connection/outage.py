"""What a call does between two tries, while the store is unavailable."""

import logging
import time

from redis import exceptions
from redis.sentinel import MasterNotFoundError

from paceq.errors import StoreError, StoreUnavailable
from paceq.store.connection import topology
from paceq.store.connection.patience import BRIEF, Patience
from paceq.store.connection.urls import Client, translate

log = logging.getLogger("paceq.store")

# The seconds for which every call waits, whatever its patience, while a Cluster moves the namespace to another node.
LONGEST_MOVE = 30.0


class Outage:
    """The failures in a row of one call. It is made at the first of them. `location` names the store in messages."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._began = time.monotonic()
        self._pause = 0.0  # The seconds to sleep before the next try. It is 0 only at the first failure.
        self._warned = False  # Whether the log has been told, and so must be told of the end too.

    def pause_or_raise(self, cause: Exception, client: Client | None, patience: Patience) -> None:
        """Return when it is time for the next try, or raise a `StoreError` if there is to be none."""
        moving = topology.is_moving(client, cause)
        error: StoreError
        if moving:
            error = StoreUnavailable(f"the Cluster at {self._location} is moving the namespace to another node")
        else:
            error = cause if isinstance(cause, StoreError) else translate(cause, self._location)
        if not isinstance(error, StoreUnavailable):
            raise error from None

        topology.rediscover(client, cause)
        away = time.monotonic() - self._began
        # A socket that was dropped in silence shows only as a timeout, which may use up all the caller's time. That
        # says nothing about the server, so a new socket always gets one try.
        dropped = not self._pause and isinstance(cause, exceptions.TimeoutError | MasterNotFoundError)
        if not (dropped or (moving and away < LONGEST_MOVE) or patience.lasts(away)):
            raise error from None
        if away > BRIEF.outage and not self._warned:
            log.warning("%s; still trying", error)
            self._warned = True
        time.sleep(self._pause)
        self._pause = min(2 * self._pause + 0.02, 0.4)

    def end(self) -> None:
        """Note that a try has succeeded."""
        if self._warned:
            log.warning("the store at %s answers again", self._location)
