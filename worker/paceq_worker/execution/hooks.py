"""A broker's middleware as lists of the hooks that have something to do, so that a job pays for no others."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dramatiq import Broker, Middleware
from dramatiq.middleware import (
    AgeLimit,
    Callbacks,
    CurrentMessage,
    MiddlewareError,
    Pipelines,
    Retries,
    ShutdownNotifications,
    TimeLimit,
)
from dramatiq.results import Results

from paceq.context import running
from paceq.results import ResultBackend

log = logging.getLogger("paceq.worker")

Hook = Callable[..., None]

# These find a job by its thread, which for an async job is the whole loop. The watchdog does their work.
_REPLACED = (TimeLimit, ShutdownNotifications)
# These do nothing for a job that succeeds, unless it has the option.
_ONLY_WITH = {AgeLimit: "max_age", Callbacks: "on_success", Pipelines: "pipe_target", Retries: ""}
WAKING_OPTIONS = [option for option in _ONLY_WITH.values() if option]
_SAFE_ON_LOOP = (*_ONLY_WITH, *_REPLACED, CurrentMessage)
_SENTRY = "sentry_sdk.integrations.dramatiq"  # its middleware adds itself, and keeps its state in context variables


def _is_stock(hook: Any, kinds: Iterable[type]) -> bool:
    return any(getattr(hook, "__func__", None) is getattr(kind, getattr(hook, "__name__", ""), False) for kind in kinds)


def _redirect_interrupts(broker: Broker) -> dict[str, Any]:
    """Have the watchdog carry out what subclasses of `TimeLimit` and `ShutdownNotifications` decide.

    Their hooks run, and what they ask of their `manager` becomes an option of the running attempt. Returns the
    options of an attempt for which they ask nothing.
    """

    def ask(**options: Any) -> None:
        attempt: Any = running.get()
        attempt.asked = attempt.asked | options

    unasked: dict[str, Any] = {}
    for each in broker.middleware:
        if isinstance(each, TimeLimit) and type(each) is not TimeLimit:
            vars(each.manager)["add_timeout"] = lambda thread_id, ttl: ask(time_limit=ttl)
            unasked["time_limit"] = math.inf
        if isinstance(each, ShutdownNotifications) and type(each) is not ShutdownNotifications:
            vars(each.manager)["add_notification"] = lambda: ask(notify_shutdown=True)
            unasked["notify_shutdown"] = False
    return unasked


class Hooks:
    """The hooks around one job. `options` are its actor's and its message's."""

    def __init__(self, broker: Broker, options: Mapping[str, Any], ignored: tuple[type, ...] = ()) -> None:
        self._broker, self._ignored = broker, (Middleware, *ignored)
        self.unasked = _redirect_interrupts(broker)
        idle = [kind for kind, option in _ONLY_WITH.items() if not options.get(option)]
        if any(isinstance(each, AgeLimit) and each.max_age for each in broker.middleware):
            idle = [kind for kind in idle if kind is not AgeLimit]

        self.before = [hook for hook in self._named("before_process_message") if not _is_stock(hook, idle)]
        self.after_error = self._named("after_process_message")
        # Whoever has seen the message may have given it an option, such as the next step of a pipeline.
        self.after_success = [hook for hook in self.after_error if self.before or not _is_stock(hook, idle)]
        self.after_last_error = _without(self.after_error, Retries)
        self.after_no_attempt = _without(self.after_last_error, Callbacks)
        self.after_skip = self._named("after_skip_message")
        self.ack = self._named("before_ack") + self._named("after_ack")
        self.nack = self._named("before_nack") + self._named("after_nack")
        self.idle_on_success = not (self.before or self.after_success or self.ack)

    def _named(self, name: str) -> list[Hook]:
        ordered = self._broker.middleware if name.startswith("before") else reversed(self._broker.middleware)
        hooks = [getattr(middleware, name) for middleware in ordered if type(middleware) not in _REPLACED]
        return [hook for hook in hooks if not _is_stock(hook, self._ignored)]

    def unsafe_on_loop(self) -> set[str]:
        """The middleware that might block the loop or keep state by thread. One can declare `loop_safe = True`."""
        hooks = self.before + self.after_error + self.after_skip + self.ack + self.nack
        owners = [getattr(hook, "__self__", hook) for hook in hooks if not _is_stock(hook, _SAFE_ON_LOOP)]
        return {
            type(owner).__name__
            for owner in owners
            if not getattr(owner, "loop_safe", type(owner).__module__ == _SENTRY)
            and not (isinstance(owner, Results) and isinstance(owner.backend, ResultBackend))
        }

    def emit(self, hooks: list[Hook], message: Any, **details: Any) -> None:
        """As in Dramatiq, a hook's error is only logged, unless it asks to skip the job that is about to run."""
        for hook in hooks:
            try:
                hook(self._broker, message, **details)
            except Exception as error:
                if hooks is self.before and isinstance(error, MiddlewareError):
                    raise
                log.critical("Unexpected failure in %r.", hook, exc_info=True)


def _without(hooks: list[Hook], kind: type) -> list[Hook]:
    return [hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), kind)]
