"""Running a script together with the plain commands that store its large payloads (see payloads.py).

The commands and the script go between MULTI and EXEC, in one round trip. So no crash can leave the bytes stored
without the script having run, and a server that is full, or is moving the namespace, refuses them all.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hiredis
from redis import Redis, exceptions

from paceq.store.connection.urls import is_withheld
from paceq.store.records import Reference

log = logging.getLogger("paceq.store")

Command = Sequence[bytes | memoryview]

_MULTI, _EXEC = hiredis.pack_command(("MULTI",)), hiredis.pack_command(("EXEC",))
# The errors of a script that was never entered. Redis finds them only after it has run the commands before it.
_NEVER_RAN = "Function not found|No matching script|maxmemory"


@dataclass(slots=True)
class Transaction:
    """One call, in the form in which its large payloads go beside the script."""

    blobs: list[bytes]  # The script's blobs, with references in the place of those payloads.
    references: list[Reference]  # Those references.
    writes: list[Command]  # The commands that store the payloads.
    undo: list[Command]  # The commands that delete them again.

    def pack(self, script: tuple[Any, ...]) -> bytes:
        """Return the whole request. It is joined here, since hiredis would copy each payload twice."""
        pieces: list[bytes | memoryview] = [_MULTI]
        for command in self.writes:
            pieces.append(b"*%d\r\n" % len(command))
            for word in command:
                pieces += (b"$%d\r\n" % len(word), word, b"\r\n")
        return b"".join([*pieces, hiredis.pack_command(script), _EXEC])

    def read(self, socket: Any) -> Any:
        """Read all the replies to `pack`. Return the script's, or raise the first error."""
        errors = []
        for _ in range(len(self.writes) + 3):
            try:
                replies = socket.read_response()
            except exceptions.ResponseError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        if isinstance(reply := replies[-1], exceptions.RedisError):
            for command in self.undo if re.search(_NEVER_RAN, str(reply)) else ():
                socket.send_command(*command, check_health=False)
                socket.read_response()
            raise reply
        return reply


def is_permitted(client: Redis) -> bool:
    """Whether this server lets this user make a transaction. If it did not, each command would run by itself."""
    try:
        pipeline = client.pipeline(transaction=True)
        pipeline.ping()
        pipeline.execute()
    except exceptions.ResponseError as error:
        if not is_withheld(error):
            raise
        log.info("the store takes no transactions (%s); large payloads go through Lua, which is slower", error)
        return False
    return True
