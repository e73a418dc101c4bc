"""Notes carry what an argument's JSON does not say, so that the argument can arrive as it was sent.

A note is `[path, name, *details]`. The path leads from the call to one value: first the argument's position or keyword,
and then indexes, keys and attribute names. The name picks a function from `_MENDS`, which puts that value right. For
example, `[[0], "bytes"]` says that the first argument, annotated `str | bytes`, was bytes and not their Base64 text.

`compare.py` writes notes in the sender, and the worker applies them. They travel beside the JSON and
never in it, so output files, journals and workers that know nothing of notes all see the same JSON.
"""

import collections
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from paceq.values import arrays
from paceq.values.codec import decode, encode, plain
from paceq.values.restore import restorer

Note = list[Any]

OPTION = "paceq.notes"  # The option of a message that holds the notes on its arguments.

# A note can name one of these classes, to have a value turned into it. A subclass stands before its base.
COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.OrderedDict, collections.Counter)
SIMPLE_TYPES = (str, float, bytes, bytearray, datetime, date, time, timedelta, Decimal, Fraction, UUID, Path, PurePath)

_SPACES = " \t\r\n"
_HEX_TO_SPACES = str.maketrans({f"{digit:x}": _SPACES[digit // 4] + _SPACES[digit % 4] for digit in range(16)})
_SPACES_TO_DIGITS = bytes.maketrans(_SPACES.encode(), b"0123")


def attach(data: bytes, notes: Sequence[Note]) -> bytes:
    """Append notes to the JSON of an item, or of a batch's params.

    An item is stored as JSON with no envelope, and the only thing that JSON readers allow after it is white space.
    So the notes are written in base 4, with JSON's four white space characters for digits.
    """
    return data + encode(notes).hex().translate(_HEX_TO_SPACES).encode() if notes else data


def attached(data: bytes) -> list[Note]:
    """Return the notes that `attach` appended."""
    digits = data[len(data.rstrip()) :].translate(_SPACES_TO_DIGITS)
    return decode(int(digits, 4).to_bytes(len(digits) // 4)) if digits else []


def apply(value: Any, path: Sequence[Any], name: str, *details: Any) -> Any:
    """Return `value` with one note applied to it. It may be changed in place."""
    if not path:
        return _MENDS[name](value, *details)
    step, *rest = path
    if isinstance(value, tuple):
        members = [*value[:step], apply(value[step], rest, name, *details), *value[step + 1 :]]
        return getattr(value, "_make", tuple)(members)
    if isinstance(value, dict):
        # A key that is not text has no JSON form of its own, so the path gives its position.
        key = step if isinstance(step, str) else list(value)[step]
        value[key] = apply(value[key], rest, name, *details)
    elif isinstance(step, int):
        value[step] = apply(value[step], rest, name, *details)
    else:
        object.__setattr__(value, step, apply(getattr(value, step), rest, name, *details))  # It may be frozen.
    return value


def _read_as(kind: type) -> Callable[[Any], Any]:
    restore = restorer(kind)
    assert restore
    return lambda value: restore(plain(value))


def _with_fields_set(model: Any, names: list[str]) -> Any:
    model.model_fields_set.clear()
    model.model_fields_set.update(names)
    return model


def _in_zone(moment: Any, key: str, fold: int) -> Any:
    from zoneinfo import ZoneInfo  # It is loaded on first use, to keep start-up quick.

    return moment.replace(tzinfo=ZoneInfo(key), fold=fold)


# Each takes a value and a note's details, and returns the mended value. The names are stored, so they must not change.
_MENDS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in COLLECTIONS},
    **{kind.__name__: _read_as(kind) for kind in SIMPLE_TYPES},
    "fields_set": _with_fields_set,
    "zone": _in_zone,
    **arrays.MENDS,
}
