"""Turns each part of a decoded value into what its annotation asks for, before the value is restored.

A part becomes an array or `bytes` at once where the annotation leaves no doubt, and `restore.py` then lets it pass.
Anywhere else it becomes plain JSON, and is restored as if it had been stored that way. So the two ways to store a value
differ only in speed, in size, and in that a result keeps its dtype.
"""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any

from paceq.values.annotations import alternatives, field_annotations, is_named_tuple, split
from paceq.values.parts import Part, ShownList, ShownText, part_behind
from paceq.values.restore import COLLECTIONS, is_ndarray
from paceq.values.scalars import SCALARS

_PLAIN = [Any]


def unpack(value: Any, annotation: Any) -> Any:
    """Return a copy of `value` that has no parts left in it."""
    return _unpack(value, alternatives(annotation))


def _unpack(value: Any, allowed: list[Any]) -> Any:
    """`allowed` has every type that the value may be restored to, as there are several under a union."""
    kind = type(value)
    if part := part_behind(value):
        return _read(part, allowed)
    if kind is dict:
        return {key: _member(member, allowed, key) for key, member in value.items()}
    if kind is list or kind is ShownList:
        return [_member(member, allowed, index) for index, member in enumerate(value)]
    return str(value) if kind is ShownText else value


def _member(member: Any, allowed: list[Any], step: int | str) -> Any:
    if type(member) in SCALARS:
        return member
    return _unpack(member, [each for outer in allowed for each in _inside(outer, step)])


def _read(part: Part, allowed: list[Any]) -> Any:
    kinds = [split(each)[0] for each in allowed if each is not types.NoneType]
    if part.dtype:
        rivals = [kind for kind in kinds if kind not in SCALARS]  # A scalar cannot be read from a list.
        if rivals and all(map(is_ndarray, rivals)):
            return part.array()
    elif kinds and kinds[0] in (bytes, bytearray) and kinds.count(kinds[0]) == len(kinds):
        return kinds[0](part.data)
    return part.plain()


def _inside(annotation: Any, step: int | str) -> list[Any]:
    """Return the types that an annotation allows at an index of a list, or at a key of a dict.

    There are none if it cannot be read from such a collection. What another library restores gets plain JSON.
    """
    kind, args = split(annotation)
    if kind in SCALARS:
        return []
    if not isinstance(kind, type):
        return _PLAIN
    if is_named_tuple(kind):
        names = dict(enumerate(kind._fields))  # type: ignore[attr-defined]
        return alternatives(field_annotations(kind).get(names.get(step, step), Any))  # type: ignore[arg-type]
    if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind):
        if not isinstance(step, str):
            return []
        fields = field_annotations(kind)
        # A dataclass ignores a key that it does not know, while a TypedDict keeps it.
        return alternatives(fields.get(step, Any)) if step in fields or typing.is_typeddict(kind) else []
    if kind not in COLLECTIONS:
        return _PLAIN
    if issubclass(kind, Mapping):
        members = args[1:] if isinstance(step, str) else None
    elif isinstance(step, str):
        members = () if issubclass(dict, kind) else None  # A dict is an Iterable too, and then stays as it is.
    else:
        members = args[step:] if kind is tuple and Ellipsis not in args else args
    return [] if members is None else alternatives(members[0]) if members else _PLAIN
