"""What middleware works with: the message of a running job, and the outbox that holds what is sent as it ends."""

import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dramatiq import Message

from paceq.store.lease import Claim
from paceq.store.records import Entry, Send
from paceq_worker.dramatiq_compat import LazyMessageProxy


class JobMessage(LazyMessageProxy):
    """A job in the form that Dramatiq's hooks expect. They may change it, and keep attributes of their own on it.

    `sent` has the fields of a single job's message. An item was never a message, so its fields are made up here.
    """

    def __init__(
        self, claim: Claim, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any], sent: dict[str, Any] | None
    ) -> None:
        self.__claim, self.__entry = claim, entry
        self.args, self.kwargs = args, kwargs
        options = claim.header.options if claim.header else sent["options"] if sent else {}
        self.options = options | ({"retries": entry.attempts} if entry.attempts else {})
        self.message_timestamp = sent["message_timestamp"] if sent else int(entry.since * 1000)

    @cached_property
    def message_id(self) -> str:  # type: ignore[override]
        """An item's id is a UUID made from its batch and index, since middleware may keep it in a column of UUIDs."""
        claim, id = self.__claim, self.__entry.id
        if not claim.header:
            return id
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"paceq:{claim.grant.batch}:{claim.header.name}:{id}"))

    def _build(self) -> Message[Any]:
        route, call = self.__claim.route, (self.args, self.kwargs, self.options)
        return Message(route.queue, route.actor, *call, self.message_id, self.message_timestamp)


@dataclass(slots=True)
class Outbox:
    """What was enqueued as an attempt ended, such as its retry, the next step of a pipeline or a callback.

    It is committed in one step with the ending. So a crash can neither lose a follow-up nor leave one behind for an
    outcome that was never stored.
    """

    sends: list[tuple[Send, bytes]] = field(default_factory=list)  # Other jobs, each with its packed entry.
    retry_payload: bytes | None = None  # The job's own message, if it was enqueued again.
    retry_delay: float | None = None  # Seconds until that retry. None means at once.
    error: Exception | None = None  # Why a hook could not send something. It turns a success into a failure.
