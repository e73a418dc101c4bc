"""Does around each job what Django does around each request: closes connections that are broken or too old.

Django is optional, so it is imported only inside the hooks.
"""

# mypy: disable-error-code="import-untyped"
import sys
from contextlib import suppress
from typing import Any

from dramatiq import Broker, Middleware

from paceq.context import current


def look_after_django(broker: Broker) -> None:
    """Add `DjangoConnections` to the broker, if this process has set Django up."""
    in_use = "django.conf" in sys.modules and sys.modules["django.conf"].settings.configured
    if in_use and not any(isinstance(each, DjangoConnections) for each in broker.middleware):
        broker.add_middleware(DjangoConnections())


def _close_stale() -> None:
    from django.db import connections

    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:  # Under `inline()`, a job may run inside a test's transaction.
            connection.close_if_unusable_or_obsolete()


class DjangoConnections(Middleware):
    """Middleware that keeps the database and cache connections of a worker's threads usable."""

    loop_safe = True  # For an async job its hooks never block, so they may run on the event loop.

    def after_worker_thread_boot(self, broker: Broker, thread: Any) -> None:
        """Give this thread its own cache handles, which its jobs inherit.

        Django keeps them in a context variable, so otherwise each job would make new ones, and connect again.
        """
        from django.core.cache import caches

        for alias in caches:
            with suppress(Exception):  # A cache that cannot be made raises again in the job that uses it.
                caches[alias] = caches.create_connection(alias)

    def before_process_message(self, broker: Broker, message: Any) -> None:
        if not current().is_async:
            _close_stale()

    def after_process_message(self, broker: Broker, message: Any, *, result: Any = None, exception: Any = None) -> None:
        from asgiref.sync import SyncToAsync
        from django.db import Error

        if not current().is_async:
            _close_stale()
        elif isinstance(exception, Error):
            # Async jobs share one thread's connection, so it is checked only after a database error.
            SyncToAsync.single_thread_executor.submit(_close_stale)

    def before_worker_thread_shutdown(self, broker: Broker, thread: Any) -> None:
        from django.db import connections

        connections.close_all()
