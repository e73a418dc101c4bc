"""CSV and TSV: picks the delimiter and splits lines into cells.

A file called CSV may be separated by commas, semicolons, tabs or bars. The delimiter is, in this order: the one given,
the one on Excel's `sep=` line, a tab if the format is TSV and tabs divide the header, or else the separator that the
header holds most often. A tie is refused. These trials read copies of the first lines, so a pipe is still read only
once.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from copy import copy
from itertools import chain, islice, tee

from paceq.values.conversions import MAX_BYTES
from paceq_cli.readers.table import MOST_TITLE_ROWS, AmbiguousHeader, InputRow, Layout, find_header, without_blanks
from paceq_cli.readers.text import BOM, BadInput, too_long

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(rf'{BOM}?"?sep=([^"\r\n])"?\r?\n?', re.IGNORECASE)


def delimited_rows(
    lines: Iterator[str], delimiter: str | None, tsv: bool, quotes: bool, layout: Layout
) -> Iterator[InputRow]:
    """Return the rows from `--header-row` on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    start = layout.header_row or 1
    first = next(lines, "")
    if start == 1 and (hint := _EXCEL_HINT.fullmatch(first)):
        first, delimiter = "\n", delimiter or hint[1]
    # The search for the header reads copies, and only the lines that it has read are held in memory.
    lines = tee(islice(chain([first], lines), start - 1, None), 1)[0]

    def header_with(separator: str) -> InputRow | None:
        """The header, if `separator` divides it into several cells."""
        try:
            position, seen = find_header(_split(copy(lines), start, separator, quotes, lenient=True), layout)
        except AmbiguousHeader:
            if tsv and separator not in ("\t", delimiter):
                return None
            raise
        return seen[position] if seen and len(seen[position].cells) > 1 else None

    if delimiter is None and tsv and header_with("\t"):
        delimiter = "\t"
    best, *rivals = [delimiter] if delimiter else _commonest(_separators(copy(lines), start, quotes), layout)
    header = header_with(best)
    if not (header or delimiter):
        # That separator was text in a row further down, so the first row is the header.
        best, *rivals = _commonest(islice(_separators(copy(lines), start, quotes), 1), layout)
        header = header_with(best)
    if header is None:
        best = delimiter or ("\t" if tsv else ",")
    elif tsv and not delimiter:
        raise BadInput(header.number, f"the header holds {best!r} and no tab; pick one of them with --delimiter")
    elif rivals:
        raise BadInput(
            header.number, f"both {best!r} and {rivals[0]!r} could separate the cells; pick one with --delimiter"
        )
    # A header typed as `id, name` shows that the space belongs to the delimiter, and not to the cells.
    spaced = header is not None and layout.header_row != 0 and all(cell.startswith(" ") for cell in header.cells[1:])
    rows = _split(lines, start, best, quotes, spaced=spaced)
    if tsv and best == "\t":
        return (_require_unjoined(row, len(header.cells) if header else 1) for row in rows)
    return rows


def _require_unjoined(row: InputRow, width: int) -> InputRow:
    """Refuse a TSV row that two stray quotes may have made out of several cells or rows.

    Spreadsheets quote TSV cells as in CSV, but many programs write quotes as ordinary text. What such quotes enclose
    by accident holds a tab (if the table has several columns), and either spans lines or leaves its row too short.
    """
    text = "".join(row.cells)
    if ("\t" in text or width == 1) and ("\n" in text or "\r" in text or len(row.cells) < width):
        raise BadInput(
            row.number,
            "a quote that opens here would join several cells or rows into one; use --no-quotes if quotes are "
            "ordinary text, or --input-format csv --delimiter tab if they enclose cells",
        )
    return row


def _commonest(rows: Iterator[Counter[str]], layout: Layout) -> list[str]:
    """The header's commonest separator, or all that tie for that; a comma if there is none.

    A title may hold separators too, so the header is taken to be the first row that shares one with the row under
    it. Those that both rows hold equally often come first. If no row near the top shares one, they all count.
    """
    counts = row = next(rows, Counter())
    for below in islice(rows, MOST_TITLE_ROWS + 1 if layout.header_row is None else 1):
        if shared := row & below:
            alike = [separator for separator in shared if row[separator] == below[separator]]
            counts = Counter({separator: row[separator] for separator in alike or shared})
            break
        counts, row = counts | row, below
        if not (below or layout.look_ahead):
            break
    return [separator for separator in _DELIMITERS if counts[separator] == max(counts.values(), default=1)] or [","]


def _separators(lines: Iterator[str], start: int, quotes: bool) -> Iterator[Counter[str]]:
    """For each row, how often each separator stands outside quotes."""
    # No line holds a NUL. With one after each separator, the CSV parser ends a cell at any of them.
    marked = (re.sub(f"[{_DELIMITERS}]", "\\g<0>\0", line) for line in lines)
    for row in _split(marked, start, "\0", quotes, spaced=True, lenient=True):
        yield Counter(cell[-1] for cell in row.cells[:-1])


def _split(
    lines: Iterator[str], start: int, delimiter: str, quotes: bool, *, spaced: bool = False, lenient: bool = False
) -> Iterator[InputRow]:
    """Parse lines into rows, numbered from `start`.

    `spaced` drops spaces after a delimiter. `lenient` tolerates bad quoting, for trying a delimiter that may be wrong.
    """
    number, size = start, 0

    def bounded() -> Iterator[str]:
        # The size is counted per row, since quoted line breaks let one row span any number of short lines.
        nonlocal size
        for line in lines:
            if not size:  # Any row may start with a byte-order mark, since files joined by `cat` bring one each.
                line = line.removeprefix(BOM)
            size += len(line)
            if size > MAX_BYTES:
                raise BadInput(number, f"{too_long(number)}, or close the quote that opens here")
            yield line

    def rows() -> Iterator[tuple[int, list[str]]]:
        nonlocal number, size
        reader = csv.reader(
            bounded(),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            skipinitialspace=spaced,
            strict=not lenient,
        )
        try:
            for cells in reader:
                yield number, cells
                number, size = start + reader.line_num, 0
        except csv.Error as error:
            raise BadInput(
                number,
                f"a quoted cell is not closed properly ({error}); double each quote inside it, "
                "or use --no-quotes if quotes are ordinary text",
            ) from None

    return without_blanks(rows())
