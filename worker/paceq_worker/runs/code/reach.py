"""The fingerprint of a live function: its code, and the values and helpers that it is bound to or reads from globals.

Each value is a part with a digest and perhaps members, which are parts in turn. The user's own functions, classes,
objects and modules are followed. A library's count by name, since their insides vary from one process to the next.
"""

import argparse
import datetime
import decimal
import dis
import enum
import fractions
import functools
import inspect
import json
import operator
import re
import string
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import msgspec
from dramatiq import Actor

from paceq_worker.runs.code.fingerprint import Fingerprint, digest_of_code
from paceq_worker.runs.code.syntax import digest

Members = dict[str, Any]  # Each key is what the member adds to its holder's name, such as ".model" or "[0]".

# The types whose `ascii` says all that there is to say of a value.
_PLAIN = (
    *(type(None), int, float, complex, str, bytes, bytearray, range, enum.Enum, PurePath, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
_COLLECTIONS = (dict, MappingProxyType, list, tuple, deque, set, frozenset)
_RECORDS = (SimpleNamespace, argparse.Namespace, string.Template)  # These hold only what the user put in them.
_MOST_MEMBERS = 100  # A larger collection is a single part, which keeps the journal's state small.
_DEEPEST = 50  # How many levels of such a collection count.


def fingerprint_of(actor: Actor[Any, Any]) -> Fingerprint:
    walk, parts = _Walk(actor.fn), Fingerprint()
    waiting = deque[tuple[str, Any]]([("the function", actor.fn), ("setup", actor.options.get("setup"))])
    names: dict[int, tuple[str, Any]] = {}  # It holds each value too, so that no other can take its id.
    while waiting:
        name, value = waiting.popleft()
        if id(value) in names:
            parts[name] = digest(names[id(value)][0])
            continue
        if _is(value, *_COLLECTIONS) and len(value) > _MOST_MEMBERS:
            parts[name] = digest(walk.summarize(value))
            continue
        parts[name], members = walk.describe(value)
        if members and not _is(value, tuple):  # Whether equal tuples are one object is up to the compiler.
            names[id(value)] = name, value
        waiting += [((name + key).removeprefix("the function."), member) for key, member in members.items()]
    return parts


class _Walk:
    """Describes the values that `function` reaches."""

    def __init__(self, function: Any) -> None:
        while _is(function, functools.partial):
            function = function.func
        self._receiver = getattr(function, "__self__", function)
        # An application may be installed like a library, so the function's own package never counts as one.
        self._package = str(getattr(inspect.unwrap(function), "__module__", "")).partition(".")[0]

    def describe(self, value: Any) -> tuple[str, Members]:
        """A digest of the value itself, and its members in an order that every process agrees on."""
        if _is(value, FunctionType) and self._is_users(value.__globals__):
            return digest_of_code(value.__code__), _bound_to(value) | self._globals_of(value)
        text, members = self._parts_of(value)
        return digest(text + ascii(list(members))), members

    def summarize(self, collection: Any) -> str:
        """`flatten` for a large collection, which is far quicker where it is all JSON."""
        with suppress(TypeError, ValueError, RecursionError):
            return msgspec.json.encode(collection, order="deterministic").decode()
        return self.flatten(collection, {})

    def flatten(self, value: Any, seen: dict[int, Any], depth: int = 0) -> str:
        """One text for a value and all that it holds."""
        if type(value) in (str, int, float):
            return ascii(value)
        if id(value) in seen or depth > _DEEPEST:
            return "..."
        text, members = self.describe(value)
        if members and not _is(value, tuple):
            seen[id(value)] = value
        return f"{text}({','.join(self.flatten(member, seen, depth + 1) for member in members.values())})"

    def _parts_of(self, value: Any) -> tuple[str, Members]:
        kind = type(value)
        if _is(value, *_PLAIN):
            return ascii(value), {}
        if _is(value, re.Pattern):
            return ascii((value.pattern, value.flags)), {}
        if _is(value, set, frozenset):
            return ascii(sorted(self.flatten(each, {}) for each in list(value))), {}
        if _is(value, dict, MappingProxyType):
            members = {f"[{self.flatten(key, {})}]": member for key, member in list(value.items())}
            return "dict", dict(sorted(members.items()))
        if _is(value, list, tuple, deque):
            return "list", {f"[{index}]": member for index, member in enumerate(list(value))}
        if _is(value, Actor):
            return "job", {".fn": value.fn}
        if _is(value, functools.partial, functools.partialmethod):
            return "partial", {".func": value.func, ".args": value.args, ".keywords": value.keywords}
        if _is(value, MethodType):
            return "method", {".__func__": value.__func__, ".self": value.__self__}
        if _is(value, BuiltinMethodType):
            return value.__qualname__, {} if _is(value.__self__, ModuleType) else {".self": value.__self__}
        if _is(value, property):
            return "property", {".fget": value.fget}
        if _is(value, staticmethod, classmethod):
            return "method", {".__func__": value.__func__}
        if _is(value, functools.cached_property):
            return "property", {".func": value.func}
        if _is(value, FunctionType):  # A library's decorator keeps the user's function in its closure.
            return value.__qualname__, {key: each for key, each in _bound_to(value).items() if callable(each)}
        if _is(value, ModuleType):
            return value.__name__, {}
        if _is(value, type):
            return value.__qualname__, self._class_members(value)
        return kind.__qualname__, self._object_members(value)

    def _object_members(self, value: Any) -> Members:
        kind, attributes = type(value), _attributes(value)
        if self._is_users_class(kind):
            return {".__class__": kind} | attributes
        if _is(value, *_RECORDS):
            return attributes
        if value is self._receiver:  # Such as a client whose method is the job: its settings tell it from another.
            return {key: each for key, each in attributes.items() if key[1] != "_" or key == ".__wrapped__"}
        return {key: each for key, each in attributes.items() if key == ".__wrapped__"}

    def _class_members(self, kind: type) -> Members:
        members = {}
        if self._is_users_class(kind) and hasattr(kind, "model_json_schema"):  # A model's schema is often a prompt.
            with suppress(Exception):  # Not every model has one.
                members[".schema"] = json.dumps(kind.model_json_schema(), sort_keys=True)
        for base in filter(self._is_users_class, kind.__mro__):
            for name, member in sorted(vars(base).items()):
                # Python and its libraries add special names of their own, which differ between versions.
                written_here = (
                    _is(member, FunctionType) and member.__code__.co_qualname == f"{base.__qualname__}.{name}"
                )
                if written_here or not (name.endswith("_") or _is(member, MemberDescriptorType, GetSetDescriptorType)):
                    members[f".{name}" if base is kind else f".{base.__name__}.{name}"] = member
        return members

    def _globals_of(self, function: FunctionType) -> Members:
        steps = list(_instructions(function.__code__))
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        found = {f".{name}": function.__globals__[name] for name in names & function.__globals__.keys()}
        if "__doc__" in attributes:  # A docstring that the function reads may be a prompt.
            found |= {f"{key}.__doc__": each.__doc__ for key, each in found.items() if _is(each, FunctionType, type)}
        for key, module in list(found.items()):
            if _is(module, ModuleType) and self._is_users(vars(module)):
                found |= {f"{key}.{name}": vars(module)[name] for name in attributes & vars(module).keys()}
        return dict(sorted(found.items()))

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return self._is_users(vars(module) if module else {})

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        """Whether the module with these globals is the user's own."""
        package = str(namespace.get("__name__")).partition(".")[0]
        if package in sys.stdlib_module_names or package in ("paceq", "paceq_worker"):
            return False
        return package == self._package or not re.search(r"/(site|dist)-packages/", str(namespace.get("__file__")))


def _is(value: Any, *kinds: type) -> bool:
    """Unlike `isinstance`, this does not wake a lazy proxy, such as Flask's `request`."""
    return issubclass(type(value), kinds)


def _bound_to(function: FunctionType) -> Members:
    """A function's defaults and the variables of its closure."""
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    bound = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    bound |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            bound[name] = cell.cell_contents
    return {f".{name}": bound[name] for name in sorted(bound)}


def _attributes(value: Any) -> Members:
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            if _is(slot, MemberDescriptorType) and not name.startswith("__"):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return {f".{name}": found[name] for name in sorted(found, key=str)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
