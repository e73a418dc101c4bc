"""Turns plain JSON into the type that an annotation names: the table in `paceq.values.codec`, read backwards."""

import collections
import dataclasses
import functools
import json
import sys
import types
import typing
from collections import abc
from collections.abc import Iterable
from typing import Any, get_args, get_origin

import msgspec

from paceq.values.annotations import QUALIFIERS, alias_target, alternatives, field_annotations, is_alias
from paceq.values.codec import brief, is_model, is_struct, reason, strict
from paceq.values.scalars import SCALARS, Restore, choice_restorer, expect, mismatch, scalar_restorer

# A value of any other type was carried whole, by an encoder that the application set, and needs no restoring.
JSON_TYPES = frozenset({*SCALARS, list, dict})

_ARRAYS: dict[Any, Any] = {
    **{kind: kind for kind in (list, tuple, set, frozenset, collections.deque)},
    **dict.fromkeys((abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
}
_OBJECTS: dict[Any, Any] = {
    **{kind: kind for kind in (collections.OrderedDict, collections.Counter)},
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
}


def restorer(annotation: Any) -> Restore | None:
    """Return a function from plain JSON to this type, or None if values are to stay as they are.

    The function raises for a value that does not fit: any exception, since it runs users' constructors.
    """
    kind, args = get_origin(annotation) or annotation, get_args(annotation)
    if kind in QUALIFIERS and args:
        return restorer(args[0])
    if isinstance(kind, typing.NewType):
        return restorer(kind.__supertype__)
    if is_alias(kind):
        return _alias(kind)
    if kind is typing.Union or kind is types.UnionType:
        return _union(args)
    if kind is typing.Literal:
        return choice_restorer(args)
    if not isinstance(kind, type):
        return None
    if kind is tuple and args and args[-1] is not Ellipsis:
        return _fixed_tuple([_or_keep(arg) for arg in args])
    if kind in _ARRAYS:
        return _array(kind, restorer(args[0]) if args else None)
    if kind in _OBJECTS:
        return _object(_OBJECTS[kind], *(*args, Any, Any)[:2])
    return _class_restorer(kind)


@functools.lru_cache(maxsize=1024)
def _class_restorer(kind: Any) -> Restore | None:
    if is_model(kind):
        return functools.partial(_model, kind)
    if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind) or is_named_tuple(kind):
        return _Record(kind)
    if is_struct(kind):
        return lambda value: msgspec.convert(
            expect(value, dict, list), kind, strict=False, str_keys=True, dec_hook=lambda to, it: _or_keep(to)(it)
        )
    library = str(kind.__module__).partition(".")[0]
    if library == "numpy" and kind.__name__ == "ndarray":
        return lambda value: sys.modules["numpy"].array(_with_nan(value))
    if library == "pandas" and kind.__name__ in ("DataFrame", "Series", "Timestamp", "Timedelta"):
        return lambda value: kind(_with_nan(value))
    return scalar_restorer(kind)


def _keep(value: Any) -> Any:
    return value


def _or_keep(annotation: Any) -> Restore:
    return restorer(annotation) or _keep


def _at(place: Any, restore: Restore, value: Any) -> Any:
    try:
        return restore(value) if type(value) in JSON_TYPES else value
    except Exception as error:
        raise ValueError(f"at {brief(place)}: {reason(error)}") from error


@functools.lru_cache(maxsize=1024)
def _alias(alias: Any) -> Restore:
    # Looked into at the first value, since an alias may name itself.
    target = functools.cache(lambda: _or_keep(alias_target(alias)))
    return lambda value: target()(value)


def _union(members: tuple[Any, ...]) -> Restore:
    exact = {member for member in SCALARS if member in members}
    restores = [each for each in map(restorer, members) if each]
    is_open = len(restores) < len(members)
    is_optional = len(members) == 2 and types.NoneType in exact

    def restore(value: Any) -> Any:
        if type(value) in exact:
            return value
        fits, reasons = [], []
        is_blank = value == "" and types.NoneType in exact
        for attempt in restores:
            try:
                fits.append(restored := attempt(value))
                # The member that was sent is the one that gives the same JSON back.
                if (is_optional and not is_open and not is_blank) or strict(restored) == strict(value):
                    return restored
            except Exception as error:
                reasons.append(reason(error))
        if is_open:
            return value
        if not fits:
            raise ValueError("; or ".join(reasons))
        return None if is_blank else fits[0]

    return restore


def _array(kind: Any, member: Restore | None) -> Restore:
    build = _ARRAYS[kind]

    def restore(value: Any) -> Any:
        if type(value) in (str, dict) and kind is not build and isinstance(value, kind):
            return value  # A string is a Sequence too.
        values = expect(value, list)
        return build(values if member is None else [_at(index, member, each) for index, each in enumerate(values)])

    return restore


def _fixed_tuple(members: list[Restore]) -> Restore:
    def restore(value: Any) -> Any:
        values = expect(value, list)
        if len(values) != len(members):
            raise mismatch(f"{len(members)} values", values)
        return tuple(_at(index, members[index], each) for index, each in enumerate(values))

    return restore


def _object(build: Any, key_type: Any, member_type: Any) -> Restore:
    key, member = None if key_type is str else restorer(key_type), restorer(member_type)

    def restore(value: Any) -> Any:
        values = expect(value, dict)
        if key or member:
            count = len(values)
            values = {_at(k, key or _keep, k): _at(k, member or _keep, each) for k, each in values.items()}
            if len(values) != count:
                raise mismatch("keys that differ", value)
        return values if build is dict else build(values)

    return restore


def _model(kind: Any, value: Any) -> Any:
    value = value if kind.__pydantic_root_model__ else expect(value, dict)
    if _renames(kind):
        value = _by_field_names(kind, value)
    # `json` writes NaN as a bare word, which pydantic reads as a float.
    return kind.model_validate_json(json.dumps(value), strict=False, by_name=True)


@functools.lru_cache(maxsize=1024)
def _renames(kind: Any) -> bool:
    """Whether this model, or one inside it, writes its JSON by aliases."""
    return any(model.model_config.get("serialize_by_alias") for model in models_in(kind))


def models_in(annotation: Any) -> list[Any]:
    """The pydantic models that an annotation names, and those that their fields name in turn."""
    models, seen, waiting = [], [], [annotation]
    while waiting:
        for each in alternatives(waiting.pop()):
            if each not in seen:
                seen.append(each)
                waiting += get_args(each)
                if isinstance(each, type) and is_model(each):
                    models.append(each)
                    waiting += [field.annotation for field in each.model_fields.values()]  # type: ignore[attr-defined]
    return models


def _by_field_names(annotation: Any, value: Any) -> Any:
    """Give fields their own names again. pydantic does not read a `serialization_alias`, and would use the default."""
    for each in alternatives(annotation) if type(value) in (list, dict) else ():
        args = [arg for arg in get_args(each) if arg is not Ellipsis]
        if not (isinstance(each, type) and is_model(each)):
            for arg in args:
                if type(value) is list:
                    value = [_by_field_names(arg, member) for member in value]
                else:
                    value = {key: _by_field_names(arg, member) for key, member in value.items()}
            continue
        model: Any = each
        fields = model.model_fields
        if model.__pydantic_root_model__:
            value = _by_field_names(fields["root"].annotation, value)
        elif type(value) is dict:
            by_alias = model.model_config.get("serialize_by_alias")
            keys = {(by_alias and field.serialization_alias) or name: name for name, field in fields.items()}
            value = dict(value)
            found = {name: value.pop(key) for key, name in keys.items() if key in value}
            for key, name in keys.items():
                if name in found:
                    readable = key if key == fields[name].validation_alias else name
                    value[readable] = _by_field_names(fields[name].annotation, found[name])
    return value


def _with_nan(value: Any) -> Any:
    """In JSON from a file, NaN is text. Left so, it would turn a whole column of numbers into text."""
    if type(value) is list:
        return [_with_nan(each) for each in value]
    if type(value) is dict:
        return {key: _with_nan(each) for key, each in value.items()}
    return float(value) if value in ("NaN", "Infinity", "-Infinity") else value


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


class _Record:
    """Restores a dataclass, named tuple or TypedDict. Fields are read at the first value, since they may name it."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.is_dict = typing.is_typeddict(kind)
        self.is_tuple = is_named_tuple(kind)

    @functools.cached_property
    def fields(self) -> list[tuple[str, Restore, bool, bool]]:
        """Each field's name and restorer, whether it is required, and whether the constructor takes it."""
        kind = self.kind
        hints = dict(field_annotations(kind))
        names: Iterable[str]
        late: set[str] = set()
        if self.is_dict:
            names = hints
            optional = {*kind.__optional_keys__, *(n for n in hints if get_origin(hints[n]) is typing.NotRequired)}
        elif self.is_tuple:
            names, optional = kind._fields, set(kind._field_defaults)
        else:
            fields = dataclasses.fields(kind)
            names = [field.name for field in fields]
            late = {field.name for field in fields if not field.init}
            optional = late | {f.name for f in fields if not f.default is f.default_factory is dataclasses.MISSING}
            hints |= {f.name: typing.Optional[hints[f.name]] for f in fields if f.default is None}  # noqa: UP045
        # Tags first: a union then drops a wrong member before descending into it, which is exponential in a tree.
        names = sorted(names, key=lambda name: get_origin(hints.get(name)) is not typing.Literal)
        return [(name, _or_keep(hints.get(name)), name not in optional, name not in late) for name in names]

    def __call__(self, value: Any) -> Any:
        if self.is_tuple and type(value := expect(value, list, dict)) is list:
            if len(value) > len(self.kind._fields):
                raise mismatch(f"{len(self.kind._fields)} values", value)
            value = dict(zip(self.kind._fields, value, strict=False))
        row = expect(value, dict)
        early: dict[str, Any] = {}
        late: dict[str, Any] = {}
        for name, restore, required, is_early in self.fields:
            if name in row:
                try:
                    (early if is_early else late)[name] = _at(name, restore, row[name])
                except ValueError:
                    if required or row[name] != "":  # A blank cell leaves the default.
                        raise
            elif required:
                raise ValueError(f"{self.kind.__name__} needs {name!r}, which is not in {brief(row)}")
        if self.is_dict:
            declared = {field[0] for field in self.fields}
            return {name: early.get(name, each) for name, each in row.items() if name in early or name not in declared}
        record = self.kind(**early)
        for name, each in late.items():
            object.__setattr__(record, name, each)
        return record
