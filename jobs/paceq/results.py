"""Reading outcomes: the Dramatiq result backend, and stored outcomes as users see them."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, TypeVar, overload

from dramatiq import Message, results
from dramatiq.results.backend import DEFAULT_TIMEOUT

from paceq import values
from paceq.context import refuse_to_wait_in_import, running
from paceq.errors import Expired, InvalidInput, JobFailed, NotFound, PaceqError
from paceq.outcome import Outcome
from paceq.store.connection.patience import BRIEF, FOREVER, Patience
from paceq.store.records import Finished, Result
from paceq.store.waits import Wait
from paceq.units import parse_timeout
from paceq.values import messages
from paceq.values.signature import Signature

if TYPE_CHECKING:
    from paceq.broker import Broker

R = TypeVar("R")


def value_of(result: Result, signature: Signature | None) -> Any:
    value = None if result.value is None else values.decode(result.value)
    return signature.restore_result(value) if signature and result.error is None else value


def outcome_of(finished: Finished, signature: Signature | None) -> Outcome:
    """A single job's outcome has neither index nor item."""
    entry, result = finished.entry, finished.result
    index, item = (None, None) if finished.origin else (int(entry.id), values.decode(entry.payload))
    return Outcome(index, item, result.error is None, value_of(result, signature), result.error, result.attempts)


def missing(job_id: str, namespace: str) -> NotFound:
    """The error for a job that the store does not have."""
    if messages.was_issued(job_id, namespace):
        return Expired(f"job {job_id!r} has expired or was deleted, or the store lost it in a restart or failover")
    return NotFound(f"no job has the id {job_id!r}")


class Awaited:
    """The steps of waiting for a single job, for `result` and `aresult`."""

    def __init__(self, id: str | Message[Any], timeout: float | str | None, broker: Broker) -> None:
        self.id = id.message_id if isinstance(id, Message) else id
        if not isinstance(self.id, str):
            raise InvalidInput(f"{values.brief(id)} is not a job's id; pass message.message_id")
        refuse_to_wait_in_import()
        self.broker, self.timeout = broker, parse_timeout(timeout)
        self.patience = FOREVER if self.timeout is None else Patience(time.monotonic() + self.timeout)
        self.seen = False

    def look(self, address: str, patience: Patience = BRIEF) -> Finished | None:
        store = self.broker.store
        finished, pending = store.job_result(self.id, address, patience)
        if not (finished or pending):
            raise missing(self.id, store.namespace)
        self.seen = True
        return finished

    def value(self, finished: Finished | None) -> Any:
        if finished is None:
            raise TimeoutError(f"job {self.id!r} did not finish within {self.timeout} s")
        assert finished.origin
        outcome = outcome_of(finished, self.broker.signature_of(finished.origin.actor))
        if not outcome.ok:
            raise JobFailed(outcome)
        return outcome.value


@overload
def result(id: Message[R], timeout: float | str | None = None, *, broker: Broker | None = None) -> R: ...
@overload
def result(id: str, timeout: float | str | None = None, *, broker: Broker | None = None) -> Any: ...
def result(id: str | Message[Any], timeout: float | str | None = None, *, broker: Broker | None = None) -> Any:
    """Wait for the job with this id, from any process, and return its value.

    Raises `JobFailed` if it failed or was cancelled, `TimeoutError` if it is unfinished after `timeout` seconds, and
    `NotFound` if there is no such job (`Expired`, if there was one).

    >>> point = paceq.result(lookup.send("Kyiv").message_id, timeout=10)
    """
    from paceq.broker import current_broker

    awaited = Awaited(id, timeout, broker or current_broker())

    def look(address: str) -> Finished | None:
        # A store that is down is an error at once, but a wait that has begun outlasts a restart.
        return awaited.look(address, awaited.patience if awaited.seen else BRIEF)

    return awaited.value(Wait(awaited.broker.store, "outcome", awaited.id).block(look, awaited.timeout))


class ResultBackend(results.ResultBackend):
    """Reads results from a `paceq.Broker`'s own store, where they are written in the same step as the ack.

    `paceq.job` and `store_results=True` need no set-up. To store every actor's result, add
    `Results(backend=paceq.ResultBackend(), store_results=True)`.
    """

    def __init__(self, broker: Broker | None = None) -> None:
        super().__init__()
        self._broker = broker

    def store_result(self, message: Any, result: Any, ttl: int) -> None:
        """There is nothing to do: the worker reads the `Results` middleware's settings, and stores the outcome."""
        context = running.get()
        if context is None or context.message_id != message.message_id:
            raise PaceqError("paceq's result backend stores only the result of the job that is running")

    store_exception = store_result  # type: ignore[assignment]

    def get_result(self, message: Any, *, block: bool = False, timeout: int | None = None) -> Any:
        """Without a `timeout` (in milliseconds), wait as long as a `paceq.job` takes, and 10 s for other actors."""
        from paceq.broker import current_broker

        broker = self._broker or current_broker()
        store, job_id = broker.store, message.message_id
        signature = broker.signature_of(message.actor_name)
        ours = signature is not None or messages.was_issued(job_id, store.namespace)
        for middleware in () if ours else broker.middleware:
            if isinstance(middleware, results.Results) and not isinstance(middleware.backend, ResultBackend):
                return middleware.backend.get_result(message, block=block, timeout=timeout)

        if block:
            refuse_to_wait_in_import()
        seconds = (DEFAULT_TIMEOUT if timeout is None else timeout) / 1000
        deadline, unbounded = time.monotonic() + seconds, ours and timeout is None
        patience = FOREVER if unbounded else Patience(deadline)

        def look(address: str | None) -> Result | None:
            finished, pending = store.job_result(job_id, address, patience if block else BRIEF)
            if finished and (finished.result.error or finished.result.value is not None):
                return finished.result
            if finished and block and unbounded:  # it stored no value, and nothing else would end the wait
                raise results.ResultTimeout(message)
            if not (finished or pending):
                if isinstance(error := missing(job_id, store.namespace), Expired):
                    raise error
                # It may be a later step of a pipeline, but that does not earn an endless wait.
                if block and time.monotonic() > deadline:
                    raise results.ResultTimeout(message)
            return None

        result = Wait(store, "outcome", job_id).block(look, None if unbounded else seconds) if block else look(None)
        if result is None:
            raise (results.ResultTimeout if block else results.ResultMissing)(message)
        if result.error:
            raise results.ResultFailure(f"actor raised {result.error}", result.error.type, result.error.message)
        return value_of(result, signature) if ours else messages.unwrap_result(value_of(result, None))
