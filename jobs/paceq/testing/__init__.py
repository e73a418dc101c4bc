"""For the tests of code that uses paceq. `paceq.testing.plugin` has pytest fixtures for a real store and worker."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

from paceq import lazy
from paceq.broker import Broker
from paceq.errors import InvalidInput
from paceq.store import Store

__all__ = ["inline"]

F = TypeVar("F", bound=Callable[..., Any])


class inline:
    """Run each job at once, in the code that sends it, with no server. It is also a decorator.

    Values are converted, middleware runs and failures are retried, all as in a worker. Nothing waits: not for a
    limit, a delay or a backoff. With `raise_errors`, a job's last exception is raised where the job was sent.

    >>> with paceq.testing.inline():
    ...     assert lookup.send("Kyiv").get_result() == [50.45, 30.52]
    """

    def __init__(self, raise_errors: bool = False) -> None:
        if not isinstance(raise_errors, bool):
            raise InvalidInput("write @paceq.testing.inline(), with the parentheses")
        self._raise_errors = raise_errors

    def __enter__(self) -> None:
        self._block = _inline(self._raise_errors)
        self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    def __call__(self, test: F) -> F:
        # A wrapped class would vanish from the suite, and a coroutine would run after the block had ended.
        if inspect.isclass(test) or inspect.iscoroutinefunction(test):
            raise InvalidInput(
                f"inline() decorates only sync functions; in {test.__name__}, use `with paceq.testing.inline():`, "
                "or self.enterContext(paceq.testing.inline()) in setUp"
            )
        return _inline(self._raise_errors)(test)


@contextmanager
def _inline(raise_errors: bool) -> Iterator[None]:
    with ExitStack() as stack, lazy.load("Inline")(raise_errors) as session:
        stack.enter_context(redirect(session.store_of))
        for target, replacement in session.replacements().items():
            stack.enter_context(mock.patch(target, replacement))
        yield


@contextmanager
def redirect(store_of: Callable[[Broker], Store]) -> Iterator[None]:
    """Point every broker elsewhere. Actors keep their broker and middleware, and none can reach its real store."""

    def remember(broker: Broker, store: Store) -> None:
        vars(broker)["store"] = store

    with mock.patch.object(Broker, "store", property(store_of, remember), create=True):
        yield
