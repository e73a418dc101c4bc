"""Keeping gevent and eventlet out of workers.

Their monkey patches turn threads into greenlets, which cannot be interrupted. One busy job would then stop every
timeout, and the lease that keeps the limits.
"""

# mypy: disable-error-code="import-untyped"
import sys

from dramatiq.threading import is_gevent_active

from paceq.errors import InvalidInput


def refuse_if_patched() -> None:
    if is_gevent_active():
        raise _refusal("gevent")
    if getattr(sys.modules.get("eventlet.patcher"), "already_patched", None):
        raise _refusal("eventlet")


def forbid_patching() -> None:
    """Make gevent's patch raise before it harms the threads that are running, so that a traceback shows who asked."""
    if "gevent" not in sys.modules:  # Dramatiq has imported it, if it is installed
        return
    from gevent import events

    def refuse(event: object) -> None:
        if isinstance(event, events.GeventWillPatchEvent):
            raise _refusal("gevent")

    events.subscribers.append(refuse)


def _refusal(library: str) -> InvalidInput:
    return InvalidInput(
        f"a worker cannot stop jobs or keep limits under {library}'s monkey patches; patch only in the web server's "
        "entry point, and run jobs with `paceq worker`. For many jobs at once, raise --concurrency or make them async"
    )
