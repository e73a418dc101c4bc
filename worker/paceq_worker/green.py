"""Keeping gevent and eventlet out of workers.

Their monkey patches turn threads into greenlets, which cannot be interrupted. One busy job would then stop every
timeout, and the lease that keeps the limits.
"""

# mypy: disable-error-code="import-untyped"
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import NoReturn

from dramatiq.threading import is_gevent_active

from paceq.errors import InvalidInput


def refuse_if_patched() -> None:
    """Raise `InvalidInput` if either library has already patched this process."""
    if is_gevent_active():
        raise _refusal("gevent")
    if getattr(sys.modules.get("eventlet.patcher"), "already_patched", None):
        raise _refusal("eventlet")


def forbid_patching() -> None:
    """Make a patch raise before it harms the threads that are running, so that a traceback shows who asked."""
    sys.meta_path.insert(0, _EventletFinder())
    if "gevent" not in sys.modules:  # If gevent is installed, Dramatiq has imported it.
        return
    from gevent import events

    def refuse(event: object) -> None:
        if isinstance(event, events.GeventWillPatchEvent):
            raise _refusal("gevent")

    events.subscribers.append(refuse)


class _EventletFinder:
    """Replaces eventlet's `monkey_patch` as it is imported, since eventlet does not announce a patch as gevent does."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "eventlet.patcher" else None
        if spec and spec.origin:
            spec.loader = _EventletLoader(name, spec.origin)
        return spec


class _EventletLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        def refuse(**_: bool) -> NoReturn:
            raise _refusal("eventlet")

        super().exec_module(module)
        vars(module)["monkey_patch"] = refuse


def _refusal(library: str) -> InvalidInput:
    return InvalidInput(
        f"a worker cannot stop jobs or keep limits under {library}'s monkey patches; patch only in the web server's "
        "entry point, and run jobs with `paceq worker`. For many jobs at once, raise --concurrency or make them async"
    )
