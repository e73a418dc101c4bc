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

# These wrap a type without changing which values it has.
_QUALIFIERS = (typing.Annotated, typing.Required, typing.NotRequired, typing.Final)

ANY_CALL = inspect.signature(lambda *args, **kwargs: None)
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Unknown:
    """Stands for an annotation that cannot be evaluated."""


def signature_of(
    fn: Callable[..., Any], otherwise: inspect.Signature = ANY_CALL, *, follow_wrapped: bool = True
) -> inspect.Signature:
    """Return a function's signature, or `otherwise` for a built-in that has none, such as `str`."""
    try:
        return inspect.signature(fn, follow_wrapped=follow_wrapped, **_FOR_FUNCTIONS)
    except (TypeError, ValueError):
        return otherwise


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate the forward references in one annotation, or return `Unknown`."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, namespace, {}, include_extras=True)["it"]
    except Exception:
        return Unknown


@lru_cache(maxsize=1024)
def field_annotations(kind: type) -> dict[str, Any]:
    """Return the evaluated annotations of a class and its bases, by name."""
    return {
        name: resolve(annotation, _globals(base))
        for base in reversed(kind.__mro__)
        for name, annotation in inspect.get_annotations(base, **_FOR_CLASSES).items()
    }


def is_alias(kind: Any) -> bool:
    """Whether a `type` statement made this. `typing_extensions` has a class of its own for them."""
    return type(kind).__name__ == "TypeAliasType"


def alias_target(alias: Any) -> Any:
    """Return the type that an alias stands for, or `Unknown`."""
    try:
        return resolve(alias.__value__, _globals(alias))
    except NameError:
        return Unknown


def unwrapped(annotation: Any) -> Any:
    """Return the type inside any `Annotated`, `Required`, `NotRequired`, `Final` or `NewType`."""
    if get_origin(annotation) in _QUALIFIERS:
        return unwrapped(get_args(annotation)[0])
    if isinstance(annotation, typing.NewType):
        return unwrapped(annotation.__supertype__)
    return annotation


def split(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return an annotation's class and its arguments: `list[int]` gives `list` and `(int,)`."""
    return get_origin(annotation) or annotation, get_args(annotation)


def is_union(kind: Any) -> bool:
    return kind is typing.Union or kind is types.UnionType


def alternatives(annotation: Any) -> list[Any]:
    """Return the types that an annotation allows: the members of a union, with no alias or qualifier around them."""
    if type(annotation) is type:
        return [annotation]
    annotation = unwrapped(annotation)
    kind, args = split(annotation)
    if is_alias(kind):
        return alternatives(alias_target(kind))
    if is_union(kind):
        return [each for arg in args for each in alternatives(arg)]
    return [annotation]


def is_open(annotation: Any) -> bool:
    """Whether an annotation allows any value, and so asks for plain JSON."""
    return any(each is Any or each is object or each is inspect.Parameter.empty for each in alternatives(annotation))


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _globals(owner: Any) -> dict[str, Any]:
    """Return the names that the annotations of a class or alias can use. A local one can also name itself."""
    return {**getattr(sys.modules.get(owner.__module__), "__dict__", {}), owner.__name__: owner}
