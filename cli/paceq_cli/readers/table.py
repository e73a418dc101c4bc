"""Makes a dict of each row of cells, from CSV or a sheet: finds the header, and names the columns.

The header is normally the first row, but exports often put a title above it. Unless the user chose a row, the first few
are searched for one that fills more cells than all above it, and `_is_under_title` weighs the signs that it is the
header. A wrong guess would silently drop or mislabel items, so a doubtful case is refused, with the option that decides
it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from paceq_cli.readers.text import BadInput

# The most rows that are taken for a title. Few titles have more, and a wrong guess would drop them all.
MOST_TITLE_ROWS = 8
# What looks like data and not like a column's name: a number, date, URL or e-mail address. A bare year is left out,
# since it often names a column.
_DATA = re.compile(r"(?!(?:19|20)\d\d$)(?:[-+]?\d[\d.,:/ T-]*|\w+://\S+|[^\s@]+@[^\s@]+)")
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)  # The first cell of a row of sums.


class InputRow(NamedTuple):
    """A row that is not blank."""

    number: int  # The line, or row of the sheet, where it starts, counted from 1.
    cells: list[str]
    after_blank: bool = False  # Whether a blank row came just before it.

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


class AmbiguousHeader(BadInput):
    """Either of two rows could be the header."""


@dataclass(frozen=True)
class Layout:
    """What is known of a table before it is read."""

    header_row: int | None  # The header's number. 0 means that there is no header, and None that it is to be found.
    names: list[str] | None  # The names from --header-names, or None to use the header's.
    column: str | None  # The name from --column, which also marks the row that holds it as the header.
    look_ahead: bool  # Whether rows may be read before they are needed. In a pipe that could block.
    notify: Callable[[str], None]  # It tells the user of something that was skipped or assumed.


def without_blanks(rows: Iterator[tuple[int, list[str]]]) -> Iterator[InputRow]:
    after_blank = False
    for number, cells in rows:
        if "".join(cells).strip():
            yield InputRow(number, cells, after_blank)
            after_blank = False
        else:
            after_blank = True


def find_header(rows: Iterator[InputRow], layout: Layout) -> tuple[int, list[InputRow]]:
    """Read as few rows as will show the header. Return its index among them, and those rows."""
    seen = list(islice(rows, 2))
    if layout.header_row is not None or len(seen) < 2 or layout.column in seen[0].filled:
        return 0, seen
    for position in range(1, MOST_TITLE_ROWS + 1):
        title, candidate = seen[:position], seen[position]
        width = len(candidate.filled)
        wider = width > max(len(row.filled) for row in title)
        if not (wider or layout.look_ahead or width == 1 < len(candidate.cells)):
            break
        seen.extend(islice(rows, 1))
        if len(seen) == position + 1:
            break
        if wider and _is_under_title(title, candidate, seen[-1], layout.column):
            return position, seen
    return 0, seen


def _is_under_title(title: list[InputRow], candidate: InputRow, below: InputRow, column: str | None) -> bool:
    """Whether `candidate`, which is wider than the rows above it, is the header and not a row that is too wide."""
    names = candidate.filled
    if column in names:
        return True
    if len(below.cells) < 2 or any(map(_DATA.fullmatch, names)):
        return False
    remarks = all(row.filled[0].startswith("#") for row in title)
    if remarks or (candidate.after_blank and not below.after_blank):
        return True
    data_below = any(map(_DATA.fullmatch, below.filled))
    first = title[0]
    if first.cells[0].strip() and all(len(row.filled) == 1 for row in title):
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


def table_items(rows: Iterator[InputRow], layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with every named column, and an unnamed one only where it holds something."""
    position, seen = find_header(rows, layout)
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
    for number, cells, _ in chain(seen[position:], rows):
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


def _names_in(header: InputRow, layout: Layout) -> list[str]:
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
