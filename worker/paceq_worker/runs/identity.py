"""What makes two runs the same run."""

from typing import Any

from dramatiq import Actor

from paceq.batches.definition import BatchOptions


def identity_of(actor: Actor[Any, Any], options: BatchOptions, *more: Any) -> list[Any]:
    """What, beside its input, makes a run the same run: not its code, limits or output."""
    return [actor.actor_name, dict(options.get("params") or {}), options.get("column"), *more]
