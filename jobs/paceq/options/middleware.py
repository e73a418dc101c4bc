"""The Dramatiq middleware that owns paceq's options."""

from typing import Any

from dramatiq import Actor, Middleware
from dramatiq.middleware import shutdown

from paceq.options.policy import OPTIONS, Policy

# Dramatiq defines this class only if gevent had patched before Dramatiq was imported. Under a later patch, as with
# `gunicorn -k gevent --preload`, making a broker would raise `NameError`. paceq's workers use neither class.
vars(shutdown).setdefault("_GeventShutdownManager", shutdown._CtypesShutdownManager)


class RateLimit(Middleware):
    """Gives actors paceq's options, such as `rate`, `limits` and `unique`. Every `paceq.Broker` installs it.

    >>> @dramatiq.actor(rate="5/s", concurrency=3)
    ... def notify(user_id): ...

    It only declares and checks the options, and limits nothing itself. Limits are worked out when a job is enqueued,
    and enforced when it is claimed. By the time of a hook the job would hold a thread, and Dramatiq ignores a hook's
    errors, so a store that is down would let the job run unlimited.
    """

    def __init__(self) -> None:
        self.policies: dict[str, Policy] = {}  # The checked options of each actor, by its name.

    @property
    def actor_options(self) -> set[str]:
        return OPTIONS

    def adopt(self, actor: Actor[Any, Any]) -> None:
        """Check an actor's options. It is not a hook, so that a bad one raises where the actor is declared."""
        self.policies[actor.actor_name] = Policy(actor, getattr(actor, "signature", None))
