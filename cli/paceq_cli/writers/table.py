"""CSV output.

The header comes first, but any row may bring a new column. So rows are kept in a temporary file as JSON, and the CSV is
written at the end. An item or value that is a dict gets one column per key, and any other gets a single column.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import msgspec

from paceq.batches.rows import Row
from paceq.values.codec import canonical, decode

# The most columns that keys may add. Without a bound, values whose keys are data, such as word counts, would make every
# row as wide as all rows together.
MAX_COLUMNS = 1000
# How a cell starts if a spreadsheet would run it as a formula.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Cells that start so but are safe: a signed number, or a lone dash.
_HARMLESS = re.compile(r" *(?:[+-](?:\d[\d.,]*+|\.\d++)(?:[eE][+-]?\d++)?%?|-) *", re.ASCII)

# A row's cells by key, or one cell that holds all of it.
_Cells = dict[str, str] | str | None


class _Columns:
    """The columns of the items, or those of the values: one per key, and one for whatever is not spread out."""

    def __init__(self) -> None:
        self.keys: dict[str, None] = {}  # The keys so far, as an ordered set.
        self.has_whole = False  # Whether some row needs the column for a whole value.

    def add(self, value: Any) -> _Cells:
        if isinstance(value, dict) and value:
            new = [key for key in value if key not in self.keys]
            if not new or not self.keys or len(self.keys) + len(new) <= MAX_COLUMNS:
                self.keys.update(dict.fromkeys(new))
                return {key: _cell(part) for key, part in value.items()}
        if value is None:
            return None
        self.has_whole = True
        return _cell(value)

    def names(self, whole: str) -> list[str]:
        return [*self.keys, whole] if self._needs_whole() else list(self.keys)

    def cells(self, cells: _Cells) -> list[str]:
        row = [cells.get(key, "") for key in self.keys] if isinstance(cells, dict) else [""] * len(self.keys)
        if self._needs_whole():
            row.append(cells if isinstance(cells, str) else "")
        return row

    def _needs_whole(self) -> bool:
        return self.has_whole or not self.keys


class Table:
    """Collects rows in `spool`, then renders them: the input's columns, the result's, and the error."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._items, self._values = _Columns(), _Columns()
        self._ascii = True

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            item = self._items.add(decode(canonical(row.item)))
            if row.error is None:
                line = msgspec.json.encode((item, self._values.add(decode(canonical(row.value or b"null"))), ""))
            else:
                line = msgspec.json.encode((item, None, _cell(str(row.error).encode(errors="replace").decode())))
            self._ascii &= line.isascii()
            self._spool.write(line + b"\n")

    def render(self, for_excel: bool) -> Iterator[bytes]:
        """The CSV in pieces; nothing at all if there were no rows."""
        if not self._spool.tell():
            return
        header = self._header()
        # Without the mark, Excel reads UTF-8 in the local code page, and takes a leading `ID` for a SYLK file.
        if for_excel and (not self._ascii or header[0].startswith("ID")):
            yield "\ufeff".encode()
        yield _as_csv([header])
        self._spool.seek(0)
        while lines := self._spool.readlines(1 << 16):
            rows = map(msgspec.json.decode, lines)
            yield _as_csv([*self._items.cells(item), *self._values.cells(value), error] for item, value, error in rows)

    def _header(self) -> list[str]:
        """Return the columns' names. One that is already taken gets a prefix that says where it comes from."""
        header: dict[str, None] = {}
        for prefix, names in (
            ("input.", self._items.names("item")),
            ("result.", self._values.names("value")),
            ("job.", ["error"]),
        ):
            for name in names:
                while _cell(name) in header:
                    name = prefix + name
                header[_cell(name)] = None
        return list(header)


def _cell(value: Any) -> str:
    """Return a value's text. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    if isinstance(value, str):
        return "'" + value if _FORMULA.match(value) and not _HARMLESS.fullmatch(value) else value
    return "" if value is None else msgspec.json.encode(value).decode()


def _as_csv(rows: Iterable[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
