"""A broker's middleware, sorted into lists of the hooks that have something to do.

Dramatiq calls every hook of every middleware for each message, which costs more than a small job does. Here the lists
are made once per `Plan`. They leave out the hooks that a middleware does not override, and Dramatiq's own hooks where
the job lacks the option that they act on. With the default middleware, no hook is left for a job that succeeds.
"""

import logging
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from dramatiq import Actor, Broker, Middleware
from dramatiq.middleware import (
    AgeLimit,
    Callbacks,
    CurrentMessage,
    MiddlewareError,
    Retries,
    ShutdownNotifications,
    TimeLimit,
)
from dramatiq.results import Results

from paceq.result_backend import ResultBackend
from paceq_worker.dramatiq_compat import IDLE_WITHOUT, divert_shutdown_notice, divert_time_limit, is_stock, only_fails

log = logging.getLogger("paceq.worker")

Hook = Callable[..., None]

# These find a job by its thread, which for an async job is the whole loop. So the watchdog does their work.
_REPLACED = (TimeLimit, ShutdownNotifications)
# A job that has one of these options needs hooks that other jobs skip.
HOOK_OPTIONS = [option for option in IDLE_WITHOUT.values() if option]
_SAFE_ON_LOOP = (*IDLE_WITHOUT, *_REPLACED, CurrentMessage)
# Sentry adds its middleware by itself, so users cannot mark it. It keeps its state in context variables, which is safe.
_SENTRY = "sentry_sdk.integrations.dramatiq"

# The options that subclasses of the replaced middleware have asked for, for the running attempt only.
_asked: ContextVar[dict[str, Any]] = ContextVar("paceq.asked")


def _divert_interrupts(broker: Broker) -> dict[str, Any]:
    """Have the watchdog carry out what subclasses of `TimeLimit` and `ShutdownNotifications` decide.

    Their hooks do run, and what they ask for becomes an option of the running attempt. Returns the options of an
    attempt for which they ask nothing.
    """

    def ask(**options: Any) -> None:
        _asked.set(_asked.get({}) | options)

    unasked: dict[str, Any] = {}
    for each in broker.middleware:
        if isinstance(each, TimeLimit) and type(each) is not TimeLimit:
            divert_time_limit(each, lambda milliseconds: ask(time_limit=milliseconds))
            unasked["time_limit"] = math.inf
        if isinstance(each, ShutdownNotifications) and type(each) is not ShutdownNotifications:
            divert_shutdown_notice(each, lambda: ask(notify_shutdown=True))
            unasked["notify_shutdown"] = False
    return unasked


class Hooks:
    """The hooks around a job that has these `options`, from its actor and its message.

    The stock hooks of the middleware classes in `ignored` are left out.
    """

    def __init__(self, broker: Broker, options: Mapping[str, Any], ignored: tuple[type, ...] = ()) -> None:
        self._broker, self._ignored = broker, (Middleware, *ignored)
        self._unasked = _divert_interrupts(broker)
        idle = [kind for kind, option in IDLE_WITHOUT.items() if not options.get(option)]
        if any(isinstance(each, AgeLimit) and each.max_age for each in broker.middleware):
            idle = [kind for kind in idle if kind is not AgeLimit]

        self.before = [hook for hook in self._named("before_process_message") if not is_stock(hook, idle)]
        # After an error, `Retries` is among the hooks, and decides on a retry.
        self.after_error = self._named("after_process_message")
        # A hook before the job may give its message an option, such as a pipeline's next step. Then none is idle.
        self.after_success = [hook for hook in self.after_error if self.before or not is_stock(hook, idle)]
        # These follow an error that rules a retry out.
        self.after_last_error = _without(self.after_error, Retries)
        # These follow an attempt that does not count, which must not fire a callback either.
        self.after_no_attempt = _without(self.after_last_error, Callbacks)
        self.after_skip = self._named("after_skip_message")
        self.ack = self._named("before_ack") + self._named("after_ack")
        self.nack = self._named("before_nack") + self._named("after_nack")
        # If this is true, a success can take the fast path.
        self.idle_on_success = not (self.before or self.after_success or self.ack)
        # The `Retries` middleware, if no code but Dramatiq's own hears of an error. Otherwise it is None.
        self._stock_retries: Retries | None = None
        if not (self.before or self.nack) and all(is_stock(hook, IDLE_WITHOUT) for hook in self.after_error):
            self._stock_retries = next((each for each in broker.middleware if isinstance(each, Retries)), None)

    def would_only_fail(self, message: Any, actor: Actor[Any, Any], retries: int) -> bool:
        """Whether the hooks after an error would do nothing but fail the message, so that they need not be called.

        `Retries` formats a traceback even when it gives up, which takes half of all the time of a small job that fails.
        """
        return self._stock_retries is not None and only_fails(self._stock_retries, actor, message.options, retries)

    def _named(self, name: str) -> list[Hook]:
        ordered = self._broker.middleware if name.startswith("before") else reversed(self._broker.middleware)
        hooks = [getattr(middleware, name) for middleware in ordered if type(middleware) not in _REPLACED]
        return [hook for hook in hooks if not is_stock(hook, self._ignored)]

    def unsafe_on_loop(self) -> set[str]:
        """Name the middleware that might block the loop or keep state by thread: all that lacks `loop_safe = True`."""
        hooks = self.before + self.after_error + self.after_skip + self.ack + self.nack
        owners = [getattr(hook, "__self__", hook) for hook in hooks if not is_stock(hook, _SAFE_ON_LOOP)]
        return {
            type(owner).__name__
            for owner in owners
            if not getattr(owner, "loop_safe", type(owner).__module__ == _SENTRY)
            and not (isinstance(owner, Results) and isinstance(owner.backend, ResultBackend))
        }

    def emit_before(self, message: Any) -> dict[str, Any]:
        """Call the hooks before the function. Returns the options that they asked for, for this attempt only."""
        if self._unasked:
            _asked.set(self._unasked)
        self.emit(self.before, message)
        return _asked.get() if self._unasked else {}

    def emit(self, hooks: list[Hook], message: Any, **details: Any) -> None:
        """Call these hooks. As in Dramatiq, their errors are only logged, except a request to skip the job."""
        for hook in hooks:
            try:
                hook(self._broker, message, **details)
            except Exception as error:
                if hooks is self.before and isinstance(error, MiddlewareError):
                    raise
                log.critical("Unexpected failure in %r.", hook, exc_info=True)


def _without(hooks: list[Hook], kind: type) -> list[Hook]:
    return [hook for hook in hooks if not isinstance(getattr(hook, "__self__", None), kind)]
