"""What stands in for the store under `paceq.testing.inline()`."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import current_thread
from typing import TYPE_CHECKING, Any

import msgspec
from dramatiq.asyncio import get_event_loop_thread

from paceq.broker import Broker
from paceq.context import running
from paceq.errors import NotFound, PaceqError, WouldDeadlock
from paceq.inspection.model import BatchStatus, JobProgress, JobStatus
from paceq.store import PAGE, Store
from paceq.store.connection.connection import Connection
from paceq.store.inbox import Inbox
from paceq.store.records import (
    BatchPosition,
    Entry,
    Finished,
    Header,
    NewBatch,
    Opened,
    Origin,
    Page,
    Progress,
    Result,
    Route,
    Send,
)
from paceq.store.views import BatchView, JobView
from paceq_worker.execution.attempt import Ending

if TYPE_CHECKING:
    from paceq_worker.inline import Inline

_decode = msgspec.msgpack.decode


@dataclass
class _Batch:
    new: NewBatch
    blobs: list[bytes]
    outcomes: list[Finished] = field(default_factory=list)
    digest: str = ""
    news: str = "alive"
    taken: int = 0
    created: float = field(default_factory=time.time)

    def page(self, next: int = 0) -> Page:
        total, failed = len(self.outcomes), sum(each.result.error is not None for each in self.outcomes)
        progress = Progress(self.new.actor, total, total - failed, failed, 0, 0, 0, abandoned=self.news == "abandoned")
        progress.sealed = progress.ended = self.news == "sealed"
        return Page(progress, next)


class _NoServer(Connection):
    def persist(self, *_: Any, **__: Any) -> Any:
        raise PaceqError("this needs a real store, and inline() has none; use the fixture paceq_worker")


class _Quiet(Inbox):
    def _receive(self) -> None:
        pass


class Outcomes(Store):
    """Runs what it is given. It has no queues and no limits."""

    def __init__(self, broker: Broker, session: Inline) -> None:
        super().__init__()
        self._broker, self._session = broker, session
        self.connection: _NoServer = _NoServer()
        self._inbox = _Quiet(self.connection)
        self._jobs: dict[str, Finished | None] = {}
        self._sent: dict[str, tuple[Route, Entry]] = {}
        self._unique: dict[str | None, str] = {}
        self.batches: dict[str, _Batch] = {}
        self._later: deque[tuple[Send, bytes]] = deque()

    def open(self, access: Any = None) -> None:
        pass

    def send(self, send: Send, entry: bytes, address: str | None = None) -> str:
        job = _decode(entry, type=Entry)
        if send.unique in self._unique:
            return self._unique[send.unique]
        self._jobs[job.id], self._sent[job.id] = None, (send.route, job)
        sender = running.get()
        if send.delay and sender and sender.message.actor_name == send.route.actor:
            return job.id  # a job that schedules its own next run would never end
        if send.unique:
            self._unique[send.unique] = job.id
        if current_thread() is get_event_loop_thread():
            self._later.append((send, entry))  # an async job sent it, and the loop cannot wait for itself
        else:
            self._run_single(send, job)
        return job.id

    def _run_single(self, send: Send, entry: Entry) -> None:
        route = send.route
        try:
            result, ending = self._session.run(self._broker, route, entry, None)
        finally:
            self._unique.pop(send.unique, None)
        self._jobs[entry.id] = Finished(0, entry, result, Origin(route.queue, route.actor, time.time()))
        self.inbox.wake(entry.id)
        self._follow(result, ending)

    def _run_later(self) -> None:
        while True:
            try:
                send, entry = self._later.popleft()
            except IndexError:
                return
            self._run_single(send, _decode(entry, type=Entry))

    def _follow(self, result: Result, ending: Ending) -> None:
        self._run_later()
        for send, entry in ending.sends:
            self.send(send, entry)
        self._session.check(result, ending)

    def job_result(self, job_id: str, address: str | None = None, *_: Any, **__: Any) -> tuple[Finished | None, bool]:
        if address and job_id in self._jobs and self._jobs[job_id] is None:  # the caller would wait for it
            if current_thread() is get_event_loop_thread():
                raise WouldDeadlock("this wait blocks the event loop; in an async job, await `aresult`")
            self._run_later()
        finished = self._jobs.get(job_id)
        return finished, finished is None and job_id in self._jobs

    def check_size(self, size: int) -> None:
        pass

    def queue_size(self, name: str) -> int:
        return 0

    def upkeep(self, flush: str | None = None) -> None:
        pass

    def control_limit(self, *_: Any, **__: Any) -> bool:
        return True

    def open_batch(self, batch: NewBatch, blobs: list[bytes]) -> Opened:
        found = self.batches.setdefault(batch.name, _Batch(batch, blobs))
        return Opened(batch.name, len(found.outcomes), found.digest, found.news == "sealed")

    def append(
        self, position: BatchPosition, route: Route, parts: Any, rejected: int, digest: str, blobs: Any, _: Any = None
    ) -> None:
        batch, accepted = self.batches[position.id], len(blobs) - 2 * rejected
        header = _decode(_decode(batch.blobs[0]), type=Header)
        pairs = [(blob, None) for blob in blobs[:accepted]] + [
            *zip(blobs[accepted::2], blobs[accepted + 1 :: 2], strict=True)
        ]
        items = [(_decode(blob, type=Entry), rejection) for blob, rejection in pairs]
        batch.digest = digest
        for entry, rejection in sorted(items, key=lambda pair: int(pair[0].id)):
            if rejection:
                batch.outcomes.append(Finished(1, entry, _decode(rejection, type=Result)))
            else:
                result, ending = self._session.run(self._broker, route, entry, header)
                batch.outcomes.append(Finished(1, entry, result))
                self._follow(result, ending)
        self.inbox.wake(batch.new.name)

    def report_batch(self, position: BatchPosition, news: str, *_: Any, **__: Any) -> None:
        batch = self._find(position.id)
        if batch.news != "sealed":
            batch.news = news
            if news == "sealed" and batch.new.on_done:
                self.send(batch.new.on_done, batch.blobs[1])

    def read_batch(self, name: str, start: int = 0, count: int = PAGE, *_: Any, **which: Any) -> Any:
        batch = self._find(name)
        found = batch.outcomes[start : start + count]
        return batch.page(start + len(found)), [
            each for each in found if each.result.error or not which.get("failed_only")
        ]

    def take_outcomes(self, name: str, free: list[str], count: int = PAGE, *_: Any) -> Any:
        batch = self._find(name)
        batch.taken += len(free)
        return self.read_batch(name, batch.taken, count)

    def control_batch(self, action: str, name: str) -> int:
        self._find(name)
        if action == "retry":
            self.connection.persist()
        if action == "delete":
            del self.batches[name]
        return 0

    def control_jobs(self, action: str, ids: Sequence[str]) -> tuple[int, int]:
        known = [id for id in ids if id in self._jobs]
        if action == "retry" or (action == "cancel" and not all(map(self._jobs.get, known))):
            self.connection.persist()
        for id in known if action == "delete" else ():
            del self._jobs[id]
        return len(known), len(known) if action == "delete" else 0

    # For `paceq.status` and `Batch.status`

    def view_job(self, id: str) -> tuple[JobView, list[Finished]]:
        finished, pending = self.job_result(id)
        return JobView(time.time(), group=pending or None), [finished] if finished else []  # type: ignore[arg-type]

    def view_entry(self, id: str) -> Entry:
        return self._sent[id][1]

    def unfinished(self, id: str) -> JobStatus:
        route = self._sent[id][0]
        for attempt in list(self._session.active):
            if attempt.id == id:
                progress = JobProgress(*attempt.progress) if attempt.progress else None
                return JobStatus(id, route.actor, route.queue, "running", attempt.number, progress=progress)
        return JobStatus(id, route.actor, route.queue, "delayed")

    def view_batch(self, name: str, index: int | None = None) -> tuple[BatchView, list[Finished]]:
        batch = self._find(name)
        new, counts = batch.new, batch.page().progress
        tally: dict[str, Any] = dict.fromkeys(("waiting", "delayed", "running", "cancelled"), 0)
        tally |= {"total": counts.total, "succeeded": counts.succeeded, "failed": counts.failed}
        view = BatchView(name, name, new.actor, new.queue, batch.created, **tally)
        return view, [] if index is None else batch.outcomes[index : index + 1]

    def batch_status(self, view: BatchView) -> BatchStatus:
        news = self.batches[view.name].news
        state: Any = {"alive": "running", "abandoned": "incomplete"}.get(news, "failed" if view.failed else "succeeded")
        counts = view.total, view.succeeded, view.failed, 0
        ended = None if news == "alive" else time.time()
        return BatchStatus(
            view.name, view.actor, view.queue, state, *counts, news == "sealed", False, view.created, ended, None, None
        )

    def _find(self, name: str) -> _Batch:
        if name not in self.batches:
            raise NotFound(f"no batch has the id {name!r}")
        return self.batches[name]
