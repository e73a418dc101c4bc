"""The store's operations: one typed method for each script that changes it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from paceq.context import running
from paceq.errors import StoreError, StoreFull
from paceq.store.connection.connection import ALWAYS_FITS, Connection
from paceq.store.connection.patience import BRIEF, Patience
from paceq.store.inbox import Inbox
from paceq.store.records import (
    Action,
    Cause,
    ChunkPart,
    Entry,
    Exchanged,
    Finished,
    NewBatch,
    Numbers,
    Opened,
    Page,
    Route,
    Send,
)

PAGE = 1000  # the most entries that one call carries; Lua's `unpack` fails at 8,000 values

_decode_finished = msgspec.msgpack.Decoder(Finished).decode
_its_id = attrgetter("id")


class _Reply(msgspec.Struct, array_like=True):
    """Lua packs an empty table as an array."""


class _Facts(msgspec.Struct):
    id: str | None = None
    full: bool = False
    pending: bool = False
    declared: bool = False
    more: bool = False
    found: int = 0
    changed: int = 0
    size: int = 0


class Store(Connection):
    _inbox: Inbox | None = None
    _largest_taken = ALWAYS_FITS

    @property
    def inbox(self) -> Inbox:
        seen = self._inbox
        if seen is None or seen.pid != os.getpid():  # a fork has no threads
            fresh = Inbox(self)
            if self._inbox is seen:  # else another thread made one meanwhile, and may be listening to it
                self._inbox = fresh
        assert self._inbox
        return self._inbox

    def _call_even_if_full(self, name: str, arguments: dict[str, Any], *rest: Any) -> tuple[Any, list[Any]]:
        """`call`, leaving it to the script to say what a full server still takes: see `lua/lib/memory.lua`."""
        try:
            return self.call(name, arguments, *rest)
        except StoreFull:
            pass
        return self.call(f"{name}_when_full", {**arguments, "full": True}, *rest)

    # Single jobs

    def send(self, send: Send, entry: bytes, address: str | None = None) -> str | None:
        """Return the id of the job, or of the one that stands for it; None if its backlog is full."""
        arguments: dict[str, Any] = {"send": send, "address": address}
        try:
            return self.call("send", arguments, _Facts, blobs=[entry], replicate=True, promise=_its_id)[0].id
        except StoreFull:
            if not (job := running.get()):
                raise
        # A job that has started may finish.
        arguments |= {"full": True, "sender": {"id": job.id} if job.index is None else {"batch": job.batch}}
        return self.call("send_when_full", arguments, _Facts, blobs=[entry], replicate=True, promise=_its_id)[0].id

    def check_size(self, size: int) -> None:
        """Raise `EncodeError` if the server is found to take no value of so many bytes."""
        if size > self._largest_taken:
            with suppress(StoreError):  # Then the exchange that carries the value finds out.
                self.call("probe", {}, _Reply, blobs=[bytes(size)])
                self._largest_taken = size

    def job_result(
        self, job_id: str, address: str | None = None, patience: Patience = BRIEF
    ) -> tuple[Finished | None, bool]:
        """Return the job's outcome if it has one, and whether it is still to finish."""
        if address and (enclosed := self.inbox.enclosed.pop(job_id, None)):
            return _decode_finished(enclosed), False
        arguments = {"id": job_id, "address": address, "ticket": address and self.inbox.tickets.get(job_id)}
        facts, found = self.call("job_result", arguments, _Facts, Finished, patience=patience)
        return found[0] if found else None, facts.pending

    def control_jobs(self, action: Action, ids: Sequence[str]) -> tuple[int, int]:
        """Return how many of these jobs exist, and how many the action changed."""
        replies = [self._control_some(action, ids[start : start + 100]) for start in range(0, len(ids), 100)]
        return sum(reply.found for reply in replies), sum(reply.changed for reply in replies)

    def _control_some(self, action: Action, ids: Sequence[str]) -> _Facts:
        promise = (lambda facts: ids[0] if facts.found else None) if action == "retry" else None
        arguments = {"action": action, "ids": ids}
        return self.call("job_control", arguments, _Facts, replicate=action != "delete", promise=promise)[0]

    # Batches

    def open_batch(self, batch: NewBatch, blobs: list[bytes]) -> Opened:
        return self.call("batch_open", {"batch": batch}, Opened, blobs=blobs, replicate=True)[0]

    def append(
        self,
        place: dict[str, Any],
        route: Route,
        parts: list[ChunkPart],
        rejected: int,
        digest: str,
        blobs: list[bytes],
        patience: Patience,
    ) -> None:
        """`place` is the batch's id, its writer and the offset."""
        arguments = {**place, "route": route, "parts": parts, "rejected": rejected, "digest": digest}
        self._call_even_if_full("batch_append", arguments, _Reply, object, blobs, patience, True)

    def report_batch(
        self, place: dict[str, Any], news: str, patience: Patience = BRIEF, accepts: str | None = None
    ) -> None:
        """`accepts` is the batch's name, if this is the call after which `submit` returns."""
        arguments = {**place, "news": news}
        self.call(
            "batch_report", arguments, _Reply, patience=patience, replicate=bool(accepts), promise=lambda _: accepts
        )

    def read_batch(
        self,
        name: str,
        start: int = 0,
        count: int = PAGE,
        address: str | None = None,
        patience: Patience = BRIEF,
        *,
        failed_only: bool = False,
        skip_pending: bool = False,
    ) -> tuple[Page, list[Finished]]:
        arguments = {"name": name, "start": start, "count": count, "address": address}
        arguments |= {"failed_only": failed_only, "skip_pending": skip_pending}
        return self.call("batch_read", arguments, Page, Finished, patience=patience)

    def take_outcomes(
        self,
        name: str,
        free: list[str],
        count: int = PAGE,
        address: str | None = None,
        patience: Patience = BRIEF,
    ) -> tuple[Page, list[Finished]]:
        """Free those of a streamed batch's outcomes that the caller has, and return others, in any order."""
        arguments = {"name": name, "free": free, "count": count, "address": address}
        return self.call("batch_take", arguments, Page, Finished, patience=patience)

    def control_batch(self, action: Action, name: str) -> int:
        """Return how many items the action concerns."""
        arguments = {"action": action, "name": name, "token": os.urandom(8).hex()}
        promise = (lambda _: name) if action == "retry" else None
        changed = self.call("batch_control", arguments, _Facts, replicate=action != "delete", promise=promise)[
            0
        ].changed
        self.upkeep()
        return changed

    # Workers

    def exchange(
        self, arguments: dict[str, Any], blobs: list[bytes], patience: Patience
    ) -> tuple[Exchanged, list[Entry | bytes]]:
        return self._call_even_if_full("exchange", arguments, Exchanged, Entry | bytes, blobs, patience)

    def renew(self, leases: list[str]) -> None:
        self.call("renew", {"leases": leases}, _Reply)

    def release(self, lease: str, cause: Cause) -> None:
        self.call("release", {"lease": lease, "cause": cause}, _Reply)

    # Operators

    def control_limit(
        self,
        name: str,
        key: str | None = None,
        *,
        numbers: Numbers | None = None,
        paused: bool | None = None,
        reset: bool = False,
    ) -> bool:
        """Return whether any running worker or unfinished job declares the limit."""
        arguments = {"name": name, "key": key, "numbers": numbers, "paused": paused, "reset": reset}
        declared = self.call("limit_control", arguments, _Facts, replicate=True)[0].declared
        self.upkeep()
        return declared

    def pause_queue(self, name: str, paused: bool) -> None:
        self.call("queue_control", {"name": name, "paused": paused}, _Reply, replicate=True)

    def queue_size(self, name: str) -> int:
        return self.call("queue_size", {"name": name}, _Facts)[0].size

    def upkeep(self, flush: str | None = None) -> None:
        """Do what is due, in short steps so that others get their turn. `flush` empties that queue first."""
        while self.call("upkeep", {"flush": flush}, _Facts)[0].more:
            flush = None
