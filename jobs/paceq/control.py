"""Cancelling, retrying and deleting a single job by its id."""

from paceq.broker import Broker, current_broker
from paceq.inspection.ids import checked_id
from paceq.result_backend import missing
from paceq.store.records import Action


def control_job(action: Action, id: str, broker: Broker | None = None) -> bool:
    """Act on a single job, and return whether that changed it. Raises `NotFound` if there is no such job."""
    engine = (broker or current_broker()).engine
    found, changed = engine.control_jobs(action, [checked_id(id)])
    if not found:
        raise missing(id, engine.namespace)
    return bool(changed)


def cancel(id: str, broker: Broker | None = None) -> bool:
    """Stop a single job: one that waits never starts, and one that runs is interrupted. False if it had ended."""
    return control_job("cancel", id, broker)


def retry(id: str, broker: Broker | None = None) -> bool:
    """Queue a single job that failed or was cancelled again, with all its attempts. False in any other state."""
    return control_job("retry", id, broker)


def delete(id: str, broker: Broker | None = None) -> None:
    """Cancel a single job if it is unfinished, and drop its outcome."""
    control_job("delete", id, broker)
