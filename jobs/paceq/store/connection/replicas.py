"""Waiting until replicas have a write, so that a failover does not lose what a caller was told is stored.

Redis's WAIT counts the replicas that have the last write of the connection that asks. So it goes on the connection that
made the call, and the script always writes something, even when it only repeats a call whose reply was lost.

A producer must not slow to one job every two seconds because a replica is behind or absent. After one wait has run out,
each call only reads how far the replicas are, and waiting resumes once they have caught up. A call that was promised
`?replicas=N` always waits.
"""

import logging
import re
import time
from typing import Any, NamedTuple

from redis import exceptions

from paceq.store.connection.topology import ask_sentinels
from paceq.store.connection.urls import is_withheld

log = logging.getLogger("paceq.store")

LAG = 2.0  # The longest wait for replicas, in seconds.
_BLIND_PAUSE = 60.0  # The seconds for which waiting stays off, if the server does not show how far its replicas are.


class _Position(NamedTuple):
    """A point in a master's stream of writes."""

    stream: str  # The stream's id, which changes with the master. It is empty if the server does not show it.
    offset: int  # The bytes of the stream up to this point.
    time: float  # When the master was there, by `time.monotonic`.


class Replicas:
    """The replicas of one store. `where` names the store in messages."""

    def __init__(self, required: int | None, where: str) -> None:
        self.required = required  # The URL's `?replicas=N`. With None, one replica is waited for if it keeps up.
        self._count, self._where = required or 1, where
        # While waiting is off, this is the position that replicas must reach for it to resume. Otherwise it is None.
        # Waiting begins off, as there may be no replica.
        self._goal: _Position | None = _Position("", 0, -_BLIND_PAUSE)
        self._lagging = False  # Whether the log was told that the replicas are behind.
        self._master_checked = time.monotonic()  # When the Sentinels were last asked for the master.

    def wait(self, pool: Any, connection: Any, insist: bool) -> bool:
        """Return whether enough replicas have the last write on `connection`. `insist` waits even if they lag."""
        if insist or self._keep_up(connection):
            if self._acknowledgements(connection, insist) >= self._count:
                if self._lagging:
                    log.warning("the replicas of the store at %s have caught up", self._where)
                self._goal, self._lagging = None, False
                return True
            self._goal = _progress(connection)[0]
            if not (self._lagging or insist):
                self._lagging = True
                log.warning(
                    "the replicas of the store at %s did not confirm a write within %g s; until they catch up, %s",
                    self._where,
                    LAG,
                    "send and submit raise"
                    if self.required
                    else "nothing waits for them, and a failover could lose jobs",
                )
        # A master also has no replica when that replica has just been promoted in its place.
        if time.monotonic() - self._master_checked >= LAG:
            if (master := ask_sentinels(pool)) and master != (connection.host, connection.port):
                raise exceptions.ConnectionError("its master was replaced")
            self._master_checked = time.monotonic()
        return False

    def _keep_up(self, connection: Any) -> bool:
        """Whether enough replicas are connected, and recent enough to be worth waiting for."""
        if (goal := self._goal) is None:
            return True
        master, offsets = _progress(connection)
        if not master.stream:
            return master.time - goal.time > _BLIND_PAUSE
        needed = goal.offset if goal.stream == master.stream else 0  # An old master's offset means nothing here.
        if sum(offset >= needed for offset in offsets) >= self._count:
            return True
        # The goal moves on from time to time. Otherwise a replica that stays far behind would reach it in the end.
        if master.time - goal.time > LAG:
            self._goal = master if offsets else master._replace(offset=0)
        return False

    def _acknowledgements(self, connection: Any, insist: bool) -> int:
        """Run WAIT, and return how many replicas have the last write on `connection`."""
        connection.send_command("WAIT", self._count, int(LAG * 1000), check_health=False)
        connection.can_read(LAG)  # The connection's own timeout may be shorter than the wait.
        try:
            return int(connection.read_response())
        except exceptions.ResponseError as error:
            if insist or not is_withheld(error):
                raise
            return 0


class Confirmation:
    """One call's wait for replicas, which runs on that call's socket as its `FollowUp`."""

    def __init__(self, replicas: Replicas, accepts_work: bool) -> None:
        self._replicas = replicas
        self._insist = accepts_work and bool(replicas.required)  # Whether the user was promised `?replicas=N`.
        self.fell_short = False  # Whether that promise was broken, on the call's latest try.

    def __call__(self, pool: Any, connection: Any) -> None:
        self.fell_short = not self._replicas.wait(pool, connection, self._insist) and self._insist


def _progress(connection: Any) -> tuple[_Position, list[int]]:
    """Return the master's position, and the offsets of its connected replicas."""
    connection.send_command("INFO", "replication", check_health=False)
    try:
        info = connection.read_response().decode()
    except exceptions.ResponseError as error:
        if not is_withheld(error):
            raise
        info = ""
    fields = dict(re.findall(r"(\w+):(\S*)", info))
    master = _Position(fields.get("master_replid", ""), int(fields.get("master_repl_offset", 0)), time.monotonic())
    return master, [int(offset) for offset in re.findall(r"state=online,offset=(\d+)", info)]
