"""Reads signatures and annotations, without failing on a name that only a type checker can see."""

import inspect
import sys
import types
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Any, get_args, get_origin

# From Python 3.14, reading an annotation evaluates it. In this format, an undefined name is kept and does not raise.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _FOR_FUNCTIONS, _FOR_CLASSES = {"annotation_format": Format.FORWARDREF}, {"format": Format.FORWARDREF}
else:
    _FOR_FUNCTIONS: dict[str, Any] = {}
    _FOR_CLASSES: dict[str, Any] = {}

QUALIFIERS = (typing.Annotated, typing.Required, typing.NotRequired, typing.Final)


class Unknown:
    """Stands for an annotation that cannot be evaluated."""


def signature_of(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """`inspect.signature`, for every function that a user wrote."""
    return inspect.signature(fn, follow_wrapped=follow_wrapped, **_FOR_FUNCTIONS)


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate the forward references in one annotation, or return `Unknown`."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, namespace, {}, include_extras=True)["it"]
    except Exception:
        return Unknown


@lru_cache(maxsize=1024)
def field_annotations(kind: type) -> dict[str, Any]:
    """The evaluated annotations of a class and its bases, by name."""
    return {
        name: resolve(annotation, _globals(base))
        for base in reversed(kind.__mro__)
        for name, annotation in inspect.get_annotations(base, **_FOR_CLASSES).items()
    }


def is_alias(kind: Any) -> bool:
    """Whether a `type` statement made this. `typing_extensions` has a class of its own for them."""
    return type(kind).__name__ == "TypeAliasType"


def alias_target(alias: Any) -> Any:
    try:
        return resolve(alias.__value__, _globals(alias))
    except NameError:
        return Unknown


def alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation allows: the members of a union, without any alias or qualifier around them."""
    if type(annotation) is type:
        return [annotation]
    kind, args = get_origin(annotation) or annotation, get_args(annotation)
    if kind in QUALIFIERS and args:
        return alternatives(args[0])
    if isinstance(kind, typing.NewType):
        return alternatives(kind.__supertype__)
    if is_alias(kind):
        return alternatives(alias_target(kind))
    if kind is typing.Union or kind is types.UnionType:
        return [each for arg in args for each in alternatives(arg)]
    return [annotation]


def _globals(owner: Any) -> dict[str, Any]:
    return {**getattr(sys.modules.get(owner.__module__), "__dict__", {}), owner.__name__: owner}
