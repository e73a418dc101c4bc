"""Rows of cells, from CSV or a sheet, as dicts: which row is the header, and what the columns are called."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from paceq_cli.readers.text import BadInput

# A title seldom has more lines, and the more rows are taken for one, the more a wrong guess would drop.
MOST_TITLE_ROWS = 8
# A number, date, URL or e-mail address. A bare year is as likely to name a column.
_DATA = re.compile(r"(?!(?:19|20)\d\d$)(?:[-+]?\d[\d.,:/ T-]*|\w+://\S+|[^\s@]+@[^\s@]+)")
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)


class Record(NamedTuple):
    """A row that is not blank. `number` is the line or sheet row where it starts."""

    number: int
    cells: list[str]
    after_blank: bool = False

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


class AmbiguousHeader(BadInput):
    """Either of two rows could be the header."""


@dataclass(frozen=True)
class Layout:
    """What the user said about a table. `look_ahead` is false for a pipe, where reading on could block."""

    header_row: int | None
    names: list[str] | None
    column: str | None
    look_ahead: bool
    notify: Callable[[str], None]


def without_blanks(rows: Iterator[tuple[int, list[str]]]) -> Iterator[Record]:
    after_blank = False
    for number, cells in rows:
        if "".join(cells).strip():
            yield Record(number, cells, after_blank)
            after_blank = False
        else:
            after_blank = True


def find_header(records: Iterator[Record], layout: Layout) -> tuple[int, list[Record]]:
    """The header's position among the records that were read to find it, and those records."""
    seen = list(islice(records, 2))
    if layout.header_row is not None or len(seen) < 2 or layout.column in seen[0].filled:
        return 0, seen
    for position in range(1, MOST_TITLE_ROWS + 1):
        title, candidate = seen[:position], seen[position]
        width = len(candidate.filled)
        wider = width > max(len(record.filled) for record in title)
        if not (wider or layout.look_ahead or width == 1 < len(candidate.cells)):
            break
        seen.extend(islice(records, 1))
        if len(seen) == position + 1:
            break
        if wider and _is_under_title(title, candidate, seen[-1], layout.column):
            return position, seen
    return 0, seen


def _is_under_title(title: list[Record], candidate: Record, below: Record, column: str | None) -> bool:
    """Whether `candidate`, which is wider than the rows above it, is the header and not a row that is too wide."""
    names = candidate.filled
    if column in names:
        return True
    if len(below.cells) < 2 or any(map(_DATA.fullmatch, names)):
        return False
    remarks = all(record.filled[0].startswith("#") for record in title)
    if remarks or (candidate.after_blank and not below.after_blank):
        return True
    data_below = any(map(_DATA.fullmatch, below.filled))
    first = title[0]
    if first.cells[0].strip() and all(len(record.filled) == 1 for record in title):
        sentence = len(first.cells[0].split()) > 2
        prose = all(cell.startswith(" ") for cell in candidate.cells[1:])
        if not prose and (sentence or data_below):
            return True
    elif not data_below:
        return False  # A header with an unnamed column, such as the index that pandas writes.
    raise AmbiguousHeader(
        first.number,
        f"{first.filled[0][:60]!r} may be a title or the header; use --header-row {candidate.number} if it is a "
        f"title, else --header-row {first.number}, and quote any cell that holds the delimiter",
    )


def table_items(records: Iterator[Record], layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with every named column, and an unnamed one only where it holds something."""
    position, seen = find_header(records, layout)
    if not seen:
        if layout.header_row:
            raise BadInput(layout.header_row, "the input ends before this --header-row")
        return
    header = seen[position]
    if layout.header_row == 0:
        names = layout.names or [_unnamed(index) for index in range(len(header.cells))]
    else:
        names = layout.names or _names_in(header, layout)
        if position:
            layout.notify(f"the header is row {header.number}, under a title; --header-row picks another")
        position += 1
    width, complete = len(names), all(names)
    repeated = header.cells if layout.header_row != 0 and len(header.filled) > 1 else None
    cells: list[str] = []
    for number, cells, _ in chain(seen[position:], records):
        if cells == repeated:
            layout.notify("skipped rows that repeat the header")
        elif complete and len(cells) == width:
            yield number, dict(zip(names, cells, strict=True))
        else:
            if any(names[len(cells) :]):
                layout.notify("some rows have fewer cells than the header; the missing cells are read as empty")
            yield number, _uneven_row(number, cells, names)
    if len(cells) > 1 and _TOTAL.fullmatch(cells[0].strip()):
        layout.notify(f"the last row, {cells[0]!r}, is an item like any other; delete it if it is a sum")


def _names_in(header: Record, layout: Layout) -> list[str]:
    if layout.header_row is None and layout.column not in header.filled and _DATA.fullmatch(header.filled[0]):
        raise BadInput(
            header.number,
            f"{header.filled[0][:60]!r} looks like data, not a column's name; use --header-row 0 if there is no "
            f"header, or --header-row {header.number} if this is it",
        )
    names = [cell.strip() for cell in header.cells]
    # Cells to the right of the last name may be a sign of the wrong header, unless the user chose it.
    while layout.header_row is None and not names[-1]:
        names.pop()
    for name, count in Counter(name or _unnamed(index) for index, name in enumerate(names)).items():
        if count > 1:
            raise BadInput(
                header.number,
                f"{count} columns are named {name!r}; give each its own name with --header-names A,B,C, "
                "or pick another row with --header-row",
            )
    return names


def _uneven_row(number: int, cells: list[str], names: list[str]) -> dict[str, str]:
    if extra := "".join(cells[len(names) :]).strip():
        raise BadInput(
            number,
            f"the row has {len(cells)} cells and the header {len(names)}, which leaves {extra[:60]!r} with no column; "
            "quote a cell that holds the delimiter, name every column with --header-names, "
            "or correct --header-row or --delimiter",
        )
    pairs = enumerate(zip_longest(names, cells[: len(names)], fillvalue=""))
    return {name or _unnamed(index): cell for index, (name, cell) in pairs if name or cell}


def _unnamed(index: int) -> str:
    return f"column_{index + 1}"
