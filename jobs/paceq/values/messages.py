"""Dramatiq messages as stored payloads, and the ids of jobs that paceq sends."""

import base64
import os
import time
import zlib
from functools import cache
from typing import Any

import dramatiq
from dramatiq import Message

from paceq import values
from paceq.errors import EncodeError, InvalidInput

_ENCODED = "paceq.encoded"


def is_plain_json() -> bool:
    """Whether the application has left Dramatiq's own encoder in place."""
    return type(dramatiq.get_encoder()) is dramatiq.JSONEncoder


def encode(message: Message[Any], converts: bool) -> bytes:
    """`converts` is for a `paceq.job`. Other actors, and any under a custom encoder, go Dramatiq's way."""
    if converts and is_plain_json():
        # The rest of a message is in its entry and its route.
        fields = {"args": message.args, "kwargs": message.kwargs, "options": message.options}
        try:
            return values.encode(fields | {"message_timestamp": message.message_timestamp})
        except EncodeError as error:
            given = values.brief([*message.args, *message.kwargs.values()])[1:-1]
            raise EncodeError(f"cannot send {message.actor_name}({given}): {values.reason(error.__cause__)}") from error
    try:
        payload = message.encode()
    except RecursionError:
        raise EncodeError(f"the arguments of {message.actor_name} are nested too deeply") from None
    if len(payload) > values.MAX_BYTES:
        raise EncodeError(f"the arguments of {message.actor_name} are larger than {values.MAX_BYTES >> 20} MiB")
    return payload


def decode(payload: bytes, converts: bool) -> dict[str, Any]:
    """Return a message's fields."""
    fields = values.decode(payload) if converts and is_plain_json() else dramatiq.get_encoder().decode(payload)
    match fields:
        case {"args": list() | tuple(), "kwargs": dict(), "options": dict(), "message_timestamp": _}:
            return fields
    raise InvalidInput(f"{values.brief(fields)} is not a Dramatiq message")


def encode_result(value: Any, converts: bool) -> bytes:
    """A stored value is always JSON, so what a custom encoder makes of a plain actor's result is wrapped."""
    if converts or is_plain_json():
        return values.encode(value)
    try:
        encoded = dramatiq.get_encoder().encode(value)
    except Exception as error:
        raise EncodeError(f"{values.brief(value)} cannot be encoded: {values.reason(error)}") from error
    return values.encode({_ENCODED: base64.b64encode(encoded).decode()})


def unwrap_result(value: Any) -> Any:
    """Undo the wrapping of `encode_result`, in a process that has the custom encoder too."""
    if isinstance(value, dict) and value.keys() == {_ENCODED} and not is_plain_json():
        return dramatiq.get_encoder().decode(base64.b64decode(value[_ENCODED]))
    return value


@cache
def _mark(namespace: str) -> str:
    mark = f"{zlib.crc32(namespace.encode()) & 0xFFFFFF:06x}"
    return f"-8{mark[:3]}-8{mark[3:]}-"


def new_id(namespace: str) -> str:
    """Return a UUID (version 8) that sorts by time and shows where it was issued.

    That tells an expired job from an unknown one without keeping anything for it.
    """
    moment = f"{time.time_ns() // 1_000_000:012x}"
    return f"{moment[:8]}-{moment[8:]}{_mark(namespace)}{os.urandom(6).hex()}"


def was_issued(job_id: str, namespace: str) -> bool:
    return len(job_id) == 36 and job_id[13:24] == _mark(namespace)
