"""Where a window keeps the outcomes that wait behind a slow item, once it has too many to hold in memory."""

import os
import struct
import tempfile
from contextlib import ExitStack
from pathlib import Path

import msgspec

from paceq.batches.rows import Row

_SPAN = struct.Struct("<QI")  # A row's offset and length in bytes. Both are 0 if the index has no row.
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Row).decode


class Overflow:
    """Rows by index, in two temporary files that have no name: one of rows, and one of a `_SPAN` for each index.

    The files exist only while they hold a row. `folder` is where they go, by default the system's temporary folder.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.count = 0  # How many rows it holds.
        self.size = 0  # The bytes of the file of rows, including those of rows that were taken out.
        self._folder, self._files = folder, ExitStack()

    def put(self, row: Row) -> bool:
        """Keep a row. Returns False if that cannot be done, as on a disk that is full or read-only."""
        data = _encode(row)
        try:
            if not self.count:
                self.close()
                self._rows, self._spans = self._open(), self._open()
            if os.pwrite(self._rows, data, self.size) < len(data):
                return False
            if os.pwrite(self._spans, _SPAN.pack(self.size, len(data)), row.index * _SPAN.size) < _SPAN.size:
                return False
        except OSError:
            return False
        self.count, self.size = self.count + 1, self.size + len(data)
        return True

    def pop(self, index: int) -> Row | None:
        """Take out the row of this index, if there is one. Each index may be asked for only once."""
        span = os.pread(self._spans, _SPAN.size, index * _SPAN.size) if self.count else b""
        offset, size = _SPAN.unpack(span) if len(span) == _SPAN.size else (0, 0)
        if not size:
            return None
        row = _decode(os.pread(self._rows, size, offset))
        self.count -= 1
        if not self.count:
            self.close()
        return row

    def close(self) -> None:
        self._files.close()
        self.count = self.size = 0

    __del__ = close

    def _open(self) -> int:
        return self._files.enter_context(tempfile.TemporaryFile(buffering=0, dir=self._folder)).fileno()
