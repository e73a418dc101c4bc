"""A run's outcomes on disk: `ID.jsonl`, which only grows, and `ID.json`, which says what the run is."""

import fcntl
import os
import shutil
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Self

import msgspec

from paceq.batches.rows import Row
from paceq.errors import InvalidInput, StoreError
from paceq.outcome import CANCELLED, Error
from paceq.store.local.directory import prepare_directory

FORMAT = 1
PAGE_BYTES = 1 << 20

_OPEN = os.O_RDWR | os.O_APPEND | os.O_CREAT
_LINE = b"[%d,%b,%b,%b,%d]\n"
_decode_line = msgspec.json.Decoder(tuple[int, msgspec.Raw, msgspec.Raw, Error | None, int]).decode
_PLACE = struct.Struct("<QI")  # a line's offset and length; zeros where an item has none


class JournalError(StoreError):
    """The journal cannot be read or written."""


class _Format(msgspec.Struct):
    format: int


class State(_Format):
    source: str | None  # what finds the run again: its file's path or its name
    digest: str | None  # of a file's items, or of a pipe's first
    total: int | None = None
    finished: bool = False  # every item had its turn, and the output was written
    trial: bool = False  # it covers only the first items
    queue: str | None = None  # while the store may hold a batch of this run
    began: float | None = None  # when the run started, which orders the runs of one job and input
    code: dict[str, str] | None = None  # the fingerprint of the job's code
    limit: str | None = None  # the name of the run's own limit, if it took that over from an earlier run
    output: str | None = None  # the path of the file that it wrote, unless it is a trial
    falls_back: bool = False  # it has yet to replace the run before it, whose successes `--retry-failed` may take
    spent: bool = False  # it is of no more use to a resume, and its results were written, so it may be tidied away


def read_state(path: Path) -> State:
    data = path.read_bytes()
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
            raise JournalError(f"{path} has journal format {found}, and this paceq reads {FORMAT}; upgrade paceq")
        return msgspec.json.decode(data, type=State)
    except msgspec.DecodeError as error:
        raise JournalError(f"{path} is damaged ({error}); drop it with `paceq delete {path.stem}`") from None


def write_all(descriptor: int, data: bytes) -> None:
    """Write with no buffer, so that nothing is left to flush into a closed pipe or a full disk at exit."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _line_of(row: Row) -> bytes:
    return _LINE % (row.index, row.item, row.value or b"null", msgspec.json.encode(row.error), row.attempts)


class Journal:
    """`path` is that of the state. Only the holder of `lock` may change the journal."""

    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.stem
        self.state = State(FORMAT, None, None)
        self.succeeded = self.extent = 0  # of what `load` found: its successes, and one past its highest index
        self._lines = path.with_suffix(".jsonl")
        self._places: IO[bytes] | None = None  # on disk, so that memory does not grow with the run
        self._loaded = 0
        self._writing = threading.RLock()  # The input's thread writes too, in `adopt`.
        self.was_deleted = False  # whether its files went while it was open
        with self._explained():
            self._file = os.open(self._lines, _OPEN, 0o600)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._writing:
            self._unload()
            os.close(self._file)

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_in_use(self) -> bool:
        """For those who only read, and must not keep a resume out while they do."""
        is_free = self.try_lock()
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return not is_free

    def lock(self) -> None:
        if not self.try_lock():
            raise InvalidInput(f"{self.id} is running in another process; wait for it, or `paceq cancel {self.id}`")

    def save(self) -> None:
        with self._writing, self._explained():
            if not self.is_on_disk:
                self._put_back()
            os.fsync(self._file)  # for the lines that `adopt` wrote
            partial = self.path.with_suffix(".part")
            with open(partial, "wb") as file:
                file.write(msgspec.json.encode(self.state))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)

    def finish(self, finished: bool) -> None:
        self.state.finished = finished
        self.save()

    @property
    def is_on_disk(self) -> bool:
        """Whether another process would find these outcomes. A deleted file can be read only while it is open."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._file), self._lines.stat())
        return False

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file).st_size == 0

    def clear(self) -> None:
        self._unload()
        os.ftruncate(self._file, 0)

    def remove(self) -> None:
        for suffix in (".json", ".part", ".jsonl"):
            self.path.with_suffix(suffix).unlink(missing_ok=True)

    def append(self, rows: list[Row]) -> None:
        """Return once these are on the disk. An item that was cancelled is left out, and so runs on resume."""
        if data := b"".join(_line_of(row) for row in rows if not (row.error and row.error.type == CANCELLED)):
            with self._writing, self._explained():
                write_all(self._file, data)
                os.fsync(self._file)
            if not self.is_on_disk:
                with suppress(JournalError):  # The open file still serves this run, and the next `save` tries again.
                    self.save()

    def adopt(self, row: Row) -> None:
        """Add an outcome that another journal holds, for `get` to find at once. The next `save` syncs it."""
        with self._writing, self._explained():
            if self._places:  # Otherwise the run has ended, and the journal is closed.
                offset, line = os.fstat(self._file).st_size, _line_of(row)
                write_all(self._file, line)
                self._index(self._places, row.index, offset, len(line))

    def load(self, repair: bool = False) -> None:
        """Index the lines that were added since the last call. `repair` cuts off a torn last one."""
        with self._explained(), open(self._file, "rb", closefd=False) as lines:
            self._places = self._places or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            lines.seek(self._loaded)
            for line in lines:
                if not line.endswith(b"\n"):
                    if repair:
                        os.ftruncate(self._file, self._loaded)
                    break
                try:
                    index, _, _, error, _ = _decode_line(line)
                except msgspec.DecodeError:
                    pass  # a power cut can leave a hole, whose items run again
                else:
                    self._index(self._places, index, self._loaded, len(line))
                    self.succeeded += error is None
                self._loaded += len(line)

    def get(self, index: int) -> Row | None:
        """The item's latest outcome, as of `load`."""
        if self._places is None or index >= self.extent:
            return None
        offset, size = _PLACE.unpack(os.pread(self._places.fileno(), _PLACE.size, index * _PLACE.size))
        if not size:
            return None
        _, item, value, error, attempts = _decode_line(os.pread(self._file, size, offset))
        return Row(index, bytes(item), None if error else bytes(value), error, attempts)

    def pages(self, start: int, stop: int) -> Iterator[list[Row]]:
        """The outcomes that there are between these indexes, in order."""
        page, size = [], 0
        for index in range(start, min(stop, self.extent)):
            if row := self.get(index):
                page.append(row)
                size += row.size
                if size > PAGE_BYTES:
                    yield page
                    page, size = [], 0
        if page:
            yield page

    def _index(self, places: IO[bytes], index: int, offset: int, size: int) -> None:
        os.pwrite(places.fileno(), _PLACE.pack(offset, size), index * _PLACE.size)
        self.extent = max(self.extent, index + 1)

    def _put_back(self) -> None:
        """Copy the open file to its name, which was deleted or moved, and go on with the copy."""
        self.was_deleted = True
        prepare_directory(self.path.parent.parent)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        with (
            open(self._file, "rb", closefd=False) as lines,
            open(os.open(self._lines, _OPEN | os.O_TRUNC, 0o600), "ab") as copy,
        ):
            fcntl.flock(copy, fcntl.LOCK_EX)
            lines.seek(0)
            shutil.copyfileobj(lines, copy)
            copy.flush()
            os.dup2(copy.fileno(), self._file, inheritable=False)

    def _unload(self) -> None:
        if self._places:
            self._places.close()
        self._places = None
        self._loaded = self.succeeded = self.extent = 0

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JournalError(f"cannot use the journal {self._lines}: {error.strerror}") from error
