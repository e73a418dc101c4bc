"""One attempt at one job: the message that middleware sees, and the `paceq.current()` that the job sees."""

from __future__ import annotations

import asyncio
import contextvars
import uuid
from collections.abc import Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from dramatiq import Message, MessageProxy
from dramatiq.common import q_name

from paceq import values
from paceq.batches.feed import call_of
from paceq.context import Context
from paceq.errors import InvalidInput
from paceq.store.lease import Claim
from paceq.store.records import Entry, LimitSpec, Report, Send
from paceq.units import is_amount
from paceq.values import messages, notes
from paceq_worker.execution import meaning
from paceq_worker.execution.offspring import Offspring
from paceq_worker.execution.plan import Plan


class Attempt(MessageProxy, Context):
    """Most fields stay at these defaults, or are worked out on demand: a no-op job costs a few microseconds."""

    __hash__ = object.__hash__  # attempts are told apart as keys, though `==` compares their messages

    failed = False
    _exception = None
    resource = None
    args: tuple[Any, ...] = ()  # these two stay empty if the payload cannot be read
    kwargs: dict[str, Any] = MappingProxyType({})  # type: ignore[assignment]

    noted: Sequence[notes.Note] = ()  # what the JSON of its arguments does not say

    variables: contextvars.Context | None = None  # the context that it and its hooks run in, until it ends
    announced = False  # the hooks before its function have been called
    asked: dict[str, Any] = MappingProxyType({})  # type: ignore[assignment]  # options from hooks, for this attempt only
    misrouted = False  # its producer did not know its limits
    setup_since = 0.0  # monotonic, while it enters or waits for its `setup`
    started = 0.0  # monotonic; 0 until its function is entered
    ended = 0.0
    inside: int | asyncio.Task[None] | None = None  # the thread or task, while the function or its setup runs
    stopping: type[BaseException] | None = None  # why it was told to stop
    stopping_since = 0.0
    offspring: Offspring | None = None  # the programs and the calls on threads that it has started, if any
    progress: tuple[float, float | None] | None = None

    outbox: list[tuple[Send, bytes]] | None = None
    after_function = False
    broken: Exception | None = None  # a hook could not send something
    retry: tuple[bytes, float | None] | None = None  # its payload and delay

    # What the next exchange commits. A plain success has no report of its own, only its result in `blobs`.
    ending: Report | None = None
    blobs: list[bytes]
    error_type: str | None = None
    overloaded = False
    abandoned = False  # it was given up on, but still runs and keeps its slot

    def __init__(self, claim: Claim, place: int, entry: Entry, plan: Plan) -> None:
        self.claim, self.place, self.entry, self.plan = claim, place, entry, plan

    def decode(self) -> None:
        """Read the payload into `args` and `kwargs`, as plain JSON."""
        plan, header = self.plan, self.plan.header
        if plan.fault:
            raise InvalidInput(plan.fault)
        if header:
            item = values.decode(self.entry.payload)
            # Each call gets params of its own, as it may change them.
            params = values.decode(header.params) if plan.has_params else {}
            self.args, self.kwargs = (
                ((item,), params) if header.column is None else call_of(item, header.column, params)
            )
            if plan.has_params or self.entry.payload[-1:].isspace():
                self.noted = notes.attached(self.entry.payload) + notes.attached(header.params)
            return
        fields = messages.decode(self.entry.payload, plan.signature is not None)
        self.args, self.kwargs = tuple(fields["args"]), fields["kwargs"]
        self.message_timestamp = fields["message_timestamp"]
        if options := fields["options"]:
            options.pop("retries", None)
            self.noted = options.get(notes.OPTION, ())
            self.options = options | self._retries()
            self.plan = plan.with_options(options)

    @property
    def runs(self) -> bool:
        """Whether its function has yet to end. A task ends with its loop, which Dramatiq's `AsyncIO` closes."""
        inside = self.inside
        return isinstance(inside, int) or (inside is not None and not inside.get_loop().is_closed())

    def _retries(self) -> dict[str, int]:
        return {"retries": self.entry.attempts} if self.entry.attempts else {}

    # As a message

    def announce(self) -> None:
        """Call the hooks before the function, once. Those after it rely on them, even if its `setup` failed."""
        if not self.announced:
            self.announced = True
            self.plan.hooks.emit(self.plan.hooks.before, self)

    def __repr__(self) -> str:
        return repr(MessageProxy(self._message))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is the plain message."""
        return Message, tuple(self._message.asdict().values())

    @cached_property
    def message_id(self) -> str:  # type: ignore[override]
        """An item's is made from its batch and index, since middleware may keep it in a column of UUIDs."""
        if not self.plan.header:
            return self.entry.id
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"paceq:{self.claim.grant.batch}:{self.id}"))

    @cached_property
    def options(self) -> dict[str, Any]:  # type: ignore[override]
        return (self.plan.header.options if self.plan.header else {}) | self._retries()

    @cached_property
    def message_timestamp(self) -> int:  # type: ignore[override]
        return int(self.entry.since * 1000)

    @cached_property
    def _message(self) -> Message[Any]:  # type: ignore[override]
        route, call = self.claim.route, (self.args, self.kwargs, self.options)
        return Message(route.queue, route.actor, *call, self.message_id, self.message_timestamp)

    # As the job's context

    @property
    def id(self) -> str:  # type: ignore[override]
        return f"{self.plan.header.name}:{self.entry.id}" if self.plan.header else self.entry.id

    @property
    def batch(self) -> str | None:  # type: ignore[override]
        return self.plan.header.name if self.plan.header else self.options.get("batch")

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(self.entry.id) if self.plan.header else None

    @property
    def attempt(self) -> int:  # type: ignore[override]
        return self.entry.attempts + 1

    @property
    def cancelled(self) -> bool:  # type: ignore[override]
        return self.stopping is not None

    @property
    def limits(self) -> list[LimitSpec]:  # type: ignore[override]
        return self.claim.route.limits

    def report(self, done: float, total: float | None = None) -> None:
        if not is_amount(done) or not (total is None or is_amount(total)):
            raise InvalidInput(f"report({done!r}, {total!r}) takes numbers, 0 or more")
        self.progress = float(done), None if total is None else float(total)

    def will_run_again(self, error: BaseException) -> bool:
        return meaning.will_run_again(error, self.plan, self.entry.attempts, self.stopping, self.options)

    def holds(self, limit: str, key: str | None) -> bool:
        keys = self.claim.grant.keys
        return any(
            spec.name == limit and key == (keys[i] if keys and spec.keyed else None)
            for i, spec in enumerate(self.limits)
        )

    def defer_retry(self, message: Message[Any], delay: float | None) -> bool:
        route = self.claim.route
        own = self.message_id, route.actor, route.queue
        if (message.message_id, message.actor_name, q_name(message.queue_name)) != own:
            return False
        converts = self.plan.signature is not None
        if converts and not self.plan.header and message is self:  # type: ignore[comparison-overlap]
            sent = messages.decode(self.entry.payload, converts)  # the function may have changed its arguments
            message = self._message.copy(args=tuple(sent["args"]), kwargs=sent["kwargs"])
        self.retry = self.entry.payload if self.plan.header else messages.encode(message, converts), delay
        return True

    def defer_send(self, message: Message[Any], send: Send | Exception, entry: bytes) -> bool:
        # A send under this job's own id would be taken for a repeat, until the job has ended.
        if self.ended or not (self.after_function or message.message_id == self.id):
            return False
        if isinstance(send, Exception):
            self.broken = send
        else:
            send.max_pending = None  # there is nobody to refuse
            self.outbox = [*(self.outbox or ()), (send, entry)]
        return True
