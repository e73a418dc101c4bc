"""One sheet of an Excel workbook, as rows of text.

Calamine does the reading. The sheet's XML is also scanned for two things that Calamine would get wrong: a sheet too
large to hold in memory, and formulas that have no saved result.
"""

import datetime
import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from paceq.errors import InvalidInput
from paceq_cli.readers.table import InputRow, without_blanks
from paceq_cli.readers.text import BadInput

MAX_UNPACKED = 1 << 30  # The most bytes of XML that a workbook may hold.
MAX_CELLS = 30_000_000  # The most cells, empty or not, that a sheet may span.
_FILLED_CELL = re.compile(rb' r="([A-Z]{1,3})(\d{1,10})"[^<>]*+(?<!/)>')
# A cell with a formula and no value. With t="str", the formula's result is the empty text.
_UNSAVED_FORMULA = re.compile(rb'<c r="([A-Z]+)(\d+)"(?![^<>]*t="str")[^<>]*+><f[^<]*+(?:</f>)?(?:<v ?/>|<v></v>)?</c>')


def sheet_rows(stream: io.BufferedReader, name: str | None, header_row: int | None) -> Iterator[InputRow]:
    """The rows from `header_row` on, of the named sheet or else of the only visible one that has data."""
    file: IO[bytes] = stream if stream.seekable() else io.BytesIO(stream.read(MAX_UNPACKED))
    try:
        _refuse_oversized(file)
        file.seek(0)
        sheet = _pick_sheet(CalamineWorkbook.from_filelike(file), name)
        if sheet is not None:
            _refuse_unsaved_formulas(file, sheet.name)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ElementTree.ParseError) as error:
        raise InvalidInput(
            f"not a readable workbook ({error}); save it as .xlsx with no password, or correct --input-format"
        ) from None
    if sheet is None or sheet.start is None:
        return iter(())
    rows: Iterator[tuple[int, Sequence[object]]]
    rows = islice(enumerate(sheet.iter_rows(preserve_errors=True), 1), (header_row or 1) - 1, None)
    return without_blanks((number, [_as_text(cell) for cell in row]) for number, row in rows)


def _refuse_oversized(file: IO[bytes]) -> None:
    """Raise if the workbook would not fit in memory.

    Calamine allocates a sheet's whole rectangle, so one stray cell in a far corner would abort the process.
    """
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED:
            raise InvalidInput(f"the workbook unpacks to more than {MAX_UNPACKED >> 30} GiB; save the sheet as CSV")
        for part in parts:
            if "worksheets/" not in part.filename:
                continue
            columns, last_row, text = {b"A"}, 0, b""
            with archive.open(part) as xml:
                while chunk := xml.read(1 << 20):
                    text = text[-200:] + chunk  # A tag may straddle two chunks.
                    if cells := _FILLED_CELL.findall(text):
                        columns.update(column for column, _ in cells)
                        last_row = max(last_row, int(cells[-1][1]))
            last_column = max(columns, key=_column_number)
            if _column_number(last_column) * last_row > MAX_CELLS:
                raise InvalidInput(
                    f"a sheet reaches {last_column.decode()}{last_row}, which spans more than {MAX_CELLS:,} cells; "
                    "delete any stray cell out there, or save the sheet as CSV"
                )


def _refuse_unsaved_formulas(file: IO[bytes], sheet: str) -> None:
    """Raise if a formula has no saved result.

    Libraries such as openpyxl write formulas without working them out, and Calamine reads those cells as empty.
    """
    with zipfile.ZipFile(file) as archive:
        if (part := _part_of(archive, sheet)) is None:
            return
        with archive.open(part) as xml:
            text = b""
            while chunk := xml.read(1 << 20):
                text = text[-50_000:] + chunk  # A formula of up to 8,192 characters may straddle two chunks.
                if b"<f" in text and (found := _UNSAVED_FORMULA.search(text)):
                    raise BadInput(
                        int(found[2]),
                        f"the formula in {(found[1] + found[2]).decode()} has no saved result; "
                        "open the workbook in a spreadsheet program, and save it",
                    )


def _part_of(archive: zipfile.ZipFile, sheet: str) -> str | None:
    """The name of the sheet's XML in the archive; None for a workbook that is not laid out as .xlsx files are."""
    try:
        book, links = (
            ElementTree.XML(archive.read(f"xl/{name}")) for name in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        entries = {entry.get("name"): entry.attrib for entry in book.iterfind("{*}sheets/*")}
        link = {name.rpartition("}")[2]: value for name, value in entries[sheet].items()}["id"]
        targets = {each.get("Id"): each.attrib["Target"] for each in links}
        return archive.getinfo(posixpath.join("/xl", targets[link]).removeprefix("/")).filename
    except KeyError:
        return None


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _pick_sheet(book: CalamineWorkbook, name: str | None) -> CalamineSheet | None:
    if name is not None:
        if name not in book.sheet_names:
            raise InvalidInput(f"--sheet {name!r} is not in the workbook; it has {_listed(book.sheet_names)}")
        return book.get_sheet_by_name(name, load_merged_cells=False)
    visible = (
        book.get_sheet_by_name(sheet.name, load_merged_cells=False)
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    )
    sheets = [sheet for sheet in visible if sheet.start is not None]
    if len(sheets) > 1:
        raise InvalidInput(f"several sheets have data: {_listed([s.name for s in sheets])}; pick one with --sheet")
    return sheets[0] if sheets else None


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def _as_text(cell: object) -> str:
    """Return a cell as the text that a CSV file would hold, so that both formats give the same items."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, float):
        # Every number is stored as a float. Excel shows 15 digits; the rest is noise from its arithmetic.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e18 else f"{cell:.15g}"
    if isinstance(cell, datetime.timedelta):
        seconds, milliseconds = divmod(round(abs(cell.total_seconds()) * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        fraction = f".{milliseconds:03}" if milliseconds else ""
        return f"{'-' if cell.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}{fraction}"
    return str(cell)
