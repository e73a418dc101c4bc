"""The producing side of a batch: items become entries, and a thread stores them in chunks as they come."""

import hashlib
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypedDict

import msgspec
from dramatiq import Actor, Message

from paceq import values
from paceq.broker import Broker
from paceq.errors import EncodeError, InvalidInput, PaceqError, StoreFull
from paceq.limits.limit import Limit
from paceq.options.declared_limit import Concurrency, check_name
from paceq.options.policy import DAY, Arguments
from paceq.outcome import Error
from paceq.store import PAGE, pack
from paceq.store.connection.patience import ONCE, Patience
from paceq.store.records import ChunkPart, Entry, Header, NewBatch, Result
from paceq.units import parse_count, parse_duration
from paceq.values import notes

_STREAK = 100
CHUNK_BYTES = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # between offers of a chunk to a full store
HEARTBEAT = 3  # collectors give a silent producer up after 15 s


class BatchOptions(TypedDict, total=False):
    concurrency: Concurrency | None  # most items of this batch at once, beside the job's own limits
    rate: str | None
    burst: int | None
    share: str | None  # makes those three a named limit
    params: Mapping[str, Any] | None  # keyword arguments for every call
    max_failures: int | Literal["none"] | None  # by default, the batch stops after 100 failures in a row
    retries: int | None
    timeout: float | str | None
    column: str | None  # the job gets this field of each item


# Its entry, its payload, its limit keys, and its result if it has failed already.
_Item = tuple[bytes, bytes, tuple[str, ...] | None, bytes | None]


def _rejection(error: InvalidInput) -> bytes:
    return pack(Result("failed", 0, Error(type(error).__name__, str(error))))


def _stand_in(item: _Item, error: EncodeError) -> _Item:
    """What is stored for an item that the server will not take: a short description of it, already failed."""
    entry = msgspec.msgpack.decode(item[0], type=Entry)
    entry.payload = values.encode(values.brief(values.decode(entry.payload)))
    return pack(entry), item[1], None, _rejection(error)


def call_of(item: Any, column: str | None, params: dict[str, Any]) -> Arguments:
    """The arguments with which an item's job is called."""
    if column is not None:
        if not isinstance(item, dict) or column not in item:
            raise InvalidInput(f"the item has no column {column!r}")
        item = item[column]
    return (item,), params


def _cell(item: Any, column: str) -> Any:
    """The caller's own object that an item has in this column."""
    if isinstance(item, dict) and column in item:
        return item[column]
    (cell,), _ = call_of(values.plain(item), column, {})
    return cell if isinstance(item, dict) else getattr(item, column, cell)


class Feed:
    """Fills one batch: `open`, `extend`, then `seal` or `abandon`. Making one only checks the options.

    A `streamed` batch has one collector, which frees its outcomes; it is deleted `keep` seconds after its producer
    was last heard, so its feed goes on until `stop`. `limit_name` names the batch's own limit, if that is to
    outlast it.
    """

    def __init__(
        self,
        actor: Actor[Any, Any],
        options: BatchOptions,
        *,
        name: str | None = None,
        on_done: Message[Any] | None = None,
        streamed: bool = False,
        keep: float | None = None,
        queue: str | None = None,
        limit_name: str | None = None,
    ) -> None:
        if unknown := options.keys() - BatchOptions.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; a batch takes {', '.join(BatchOptions.__annotations__)}")
        broker = actor.broker
        assert isinstance(broker, Broker)
        policy = broker.policy_of(actor.actor_name)
        assert policy
        self.store, self.policy = broker.store, policy
        self._writer = secrets.token_hex(6)
        self.name = self._writer if name is None else check_name(name, "the batch's name")
        self._named = name is not None and not streamed

        numbers: dict[str, Any] = {key: options.get(key) for key in ("rate", "burst", "concurrency")}
        limited = options.get("share") or any(number is not None for number in numbers.values())
        own = (
            [Limit(options.get("share") or limit_name or f"batch:{self.name}"[:200], **numbers).spec] if limited else []
        )
        self._route = policy.batch_route(queue or actor.queue_name, self.name, own)

        params = dict(options.get("params") or {})
        self._params_notes = policy.signature.check_params(params) if policy.signature else []
        self._check_item = policy.signature.item_check(params) if policy.signature else None
        self._params, self._column = values.plain(params), options.get("column")
        carried: dict[str, Any] = {}  # such as a trace's context
        for middleware in broker.middleware:
            if hook := getattr(middleware, "batch_options", None):
                carried |= hook(self.name, self._route.queue, actor.actor_name)
        stored_params = notes.attach(values.encode(params), self._params_notes)
        header = Header(self.name, stored_params, carried | _message_options(options), own, self._column)
        self._blobs = [pack(pack(header))]  # as bytes, to travel beside entries

        identity = hashlib.sha256(values.sorted_json([actor.actor_name, params, self._column])).hexdigest()[:32]
        keep = keep or policy.keep or 7 * DAY
        batch = NewBatch(self._writer, self.name, identity, self._route.queue, actor.actor_name, actor.priority, keep)
        batch.streamed, batch.run_limit = streamed, limit_name
        if (most := options.get("max_failures")) is None:
            batch.max_streak = _STREAK
        elif most not in ("none", math.inf):
            batch.max_failures = parse_count(most, "max_failures")
        if on_done is not None:
            if not isinstance(on_done, Message):
                raise InvalidInput(f"on_done={on_done!r} must be a message, such as report.message()")
            batch.on_done, entry = broker.prepare(on_done.copy(options=carried | {"batch": self.name}))
            batch.on_done.max_pending = batch.on_done.unique = None  # it must not be refused
            self._blobs.append(entry)
        self._batch = batch

        self.stored = 0
        # A tied feed is filled by its collector's thread. That must not wait for a full store, which waits for it.
        self.tied = False
        self.waits_for_store = False
        self.error: BaseException | None = None
        self._digest = hashlib.sha256()
        self._buffer: deque[_Item] = deque()
        self._buffered_bytes = self._sent_bytes = 0  # each has one writer
        self._news = "alive"
        self._stopped = False
        self._work, self._room, self._told = threading.Event(), threading.Event(), threading.Event()

    def open(self) -> None:
        self._opened = self.store.open_batch(self._batch, self._blobs)
        threading.Thread(target=self._send, name="paceq-feed", daemon=True).start()

    def extend(self, items: Iterable[tuple[int, Any]]) -> None:
        """Queue items, each with its index. One that would change, or cannot be stored or weighed, fails alone.

        A tied feed leaves the rest of `items` unread if the store is full.
        """
        buffer, work, encode, varies, now = self._buffer, self._work, values.encode, self.policy.varies, time.time
        check, column = self._check_item, self._column
        for index, item in items:
            payload, keys, costs, rejection = None, None, (), None
            try:
                payload = encode(item)
                if check and (noted := check(item if column is None else _cell(item, column))):
                    payload = notes.attach(payload, noted)
                if varies:
                    call = call_of(values.decode(payload), column, self._params)
                    keys, costs = self.policy.weigh(call, notes.attached(payload) + self._params_notes)  # type: ignore[assignment]
            except InvalidInput as error:
                payload = payload or encode(values.brief(item))
                rejection = _rejection(error)
            entry = pack((str(index), 0, 0, now(), 0, costs, payload))  # an `Entry`
            buffer.append((entry, payload, keys and tuple(keys), rejection))  # type: ignore[arg-type]
            self._buffered_bytes += len(entry) + 300  # about what Python spends on an item
            if not work.is_set():
                work.set()
            if self._buffered_bytes - self._sent_bytes > 2 * CHUNK_BYTES or self._stopped:
                self._wait_for_room()
                if self.tied and self.waits_for_store:
                    return

    def seal(self) -> None:
        """Return once every item is stored, and the store knows that no more will come."""
        self._tell("sealed")
        self._check()

    def abandon(self) -> None:
        """Store what was queued, and tell collectors that the rest will not come."""
        self._tell("abandoned")

    def stop(self) -> None:
        self._stopped = True
        self._work.set()

    def _tell(self, news: str) -> None:
        self._news = news
        self._work.set()
        self._wait(self._told)

    def _wait(self, event: threading.Event) -> None:
        while not event.wait(_FIRST_PAUSE if self.tied else None) and not self.waits_for_store:
            pass

    def _check(self) -> None:
        if self.error:
            raise self.error

    def _wait_for_room(self) -> None:
        self._room.clear()
        if self._buffered_bytes - self._sent_bytes > CHUNK_BYTES and not self._stopped:
            self._wait(self._room)
        self._check()
        if self._stopped:
            raise PaceqError("the batch was closed")

    def _send(self) -> None:
        try:
            while not self._stopped and (self._batch.streamed or not self._told.is_set()):
                self._work.wait(HEARTBEAT)
                self._work.clear()
                news = self._news  # read first: whatever was queued before it is in the buffer
                self.flush(news)
                if news != "alive":
                    self._told.set()
        except BaseException as error:
            self.error = error
            if not self._batch.streamed:
                with suppress(PaceqError):
                    self.store.report_batch(self._place(), "abandoned", ONCE)
        finally:
            self._stopped = True
            self._room.set()
            self._told.set()
            self.store.inbox.wake(self.name)

    def flush(self, news: str = "alive") -> None:
        """Store what is queued, on the sending side. With nothing queued, this shows that the producer lives."""
        idle = not self._buffer
        while self._buffer and not self._stopped:
            self._send_chunk()
        if self._stopped:
            return
        if news == "sealed" and self.stored < self._opened.total:
            raise self._differs()
        if idle or news != "alive":
            accepts = self.name if news == "sealed" and not self._batch.streamed else None
            self.store.report_batch(self._place(), news, self._patience(), accepts)

    def _send_chunk(self) -> None:
        known = self._opened.total - self.stored  # items that an earlier submit of this name stored
        chunk, size = [], 0
        for _ in range(min(len(self._buffer), PAGE, known if known > 0 else PAGE)):
            chunk.append(item := self._buffer.popleft())
            size += len(item[0]) + 300
            if size > CHUNK_BYTES:
                break
        if known <= 0 and not self._opened.sealed:
            self._store_chunk(chunk)
        else:
            self._digest = self._digest_with(chunk)
            if known <= 0 or (known == len(chunk) and self._digest.hexdigest()[:32] != self._opened.digest):
                raise self._differs()
            self.stored += len(chunk)
        self._sent_bytes += size
        self._room.set()

    def _digest_with(self, chunk: list[_Item]) -> Any:
        digest = self._digest.copy()
        if self._named:
            digest.update(b"".join(values.canonical(payload) + b"\n" for _, payload, _, _ in chunk))
        return digest

    def _store_chunk(self, chunk: list[_Item]) -> None:
        """A chunk that is past the server's cap on a request goes in halves, down to the item that fails alone."""
        digest = self._digest_with(chunk)
        try:
            self._append(chunk, digest.hexdigest()[:32])
        except EncodeError as error:
            if half := len(chunk) // 2:
                self._store_chunk(chunk[:half])
                return self._store_chunk(chunk[half:])
            self._append([_stand_in(chunk[0], error)], digest.hexdigest()[:32])
        self._digest = digest
        self.stored += len(chunk)
        return None

    def _append(self, chunk: list[_Item], digest: str) -> None:
        """A stream waits for a full store, since its collector makes room. Nothing makes room for a submit."""
        lanes: dict[tuple[str, ...] | None, list[bytes]] = {}
        rejected = []
        for entry, _, keys, rejection in chunk:
            if rejection:
                rejected += [entry, rejection]
            else:
                lanes.setdefault(keys, []).append(entry)
        parts = [ChunkPart(len(entries), keys and list(keys)) for keys, entries in lanes.items()]  # type: ignore[arg-type]
        blobs = [entry for entries in lanes.values() for entry in entries] + rejected
        patience, pause = self._patience(), _FIRST_PAUSE
        while True:
            try:
                self.store.append(self._place(), self._route, parts, len(rejected) // 2, digest, blobs, patience)
                break
            except StoreFull:
                if not (self._batch.streamed and patience.lasts()):
                    raise
            self.waits_for_store = True
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self.waits_for_store = False

    def _differs(self) -> InvalidInput:
        return InvalidInput(f"batch {self.name!r} exists with other items; choose another name, or delete it first")

    def _place(self) -> dict[str, Any]:
        return {"id": self._opened.id, "writer": self._writer, "offset": self.stored}

    def _patience(self) -> Patience:
        """A stream waits for a store that went away, as its collector does. A submit has someone waiting for it."""
        deadline = time.monotonic() + (math.inf if self._batch.streamed else 5)
        return Patience(deadline, unless=lambda: self._stopped)


def _message_options(options: BatchOptions) -> dict[str, Any]:
    """The options that Dramatiq's middleware reads from each item's message."""
    given: dict[str, Any] = {}
    if options.get("retries") is not None:
        given["max_retries"] = parse_count(options["retries"], "retries", least=0)
    if options.get("timeout") is not None:
        given["time_limit"] = parse_duration(options["timeout"], "timeout") * 1000
    return given
