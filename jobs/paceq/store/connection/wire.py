"""How a script's arguments and its reply are written, as MessagePack.

A script is given one map of named arguments, which it sees as `args`, and then any number of blobs. It returns any
number of attachments, and then its reply. Blobs and attachments are strings that Lua can store and hand back without
decoding them, such as entries and outcomes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import Struct, msgpack

from paceq import errors
from paceq.store.records import Reference

pack = msgpack.Encoder().encode

# The first byte of a map with two keys. Only a reply that begins with it can be a refusal.
REFUSAL_START = b"\x82"


class ScriptArgs(Struct, omit_defaults=True, kw_only=True, gc=False):
    """The arguments that every script takes. Each script has a subclass that adds its own.

    A field at its default is left out, and so is nil in Lua. The connection sets the fields here.
    """

    # The time to use in place of the server's, in seconds since the epoch. It is None except in tests.
    now: float | None = None
    # Whether the caller will wait for replicas. The script then writes something, even if it changes nothing.
    replicate: bool = False
    # The payloads that are stored just before the script, in the same transaction. None means that there are none.
    staged: list[Reference] | None = None


class NoReply(Struct, array_like=True):
    """The reply of a script that has nothing to say. It is an array because Lua packs an empty table as one."""


class _Refusal(Struct):
    """The reply of a script that declines to do what was asked."""

    refused: str | None = None  # The name of the class in errors.py to raise, or None if this is some other reply.
    message: str = ""  # The exception's text.


@cache
def decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgpack.Decoder(kind).decode


def raise_if_refusal(reply: bytes) -> None:
    if (refusal := decoder(_Refusal)(reply)).refused:
        raise getattr(errors, refusal.refused)(refusal.message)
