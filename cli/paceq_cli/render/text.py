"""Tables and JSON for a terminal. Users' names, items and errors are escaped, so that they cannot control it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec
from rich.cells import cell_len

from paceq import values
from paceq.logs import hide_passwords, printable

TableRow = tuple[Sequence[object], Sequence[str]]  # A row's cells, and lines of notes to go under it.


def cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def table(heads: str, rows: Sequence[TableRow]) -> Iterator[str]:
    """Yield a table's lines. `heads` are separated by `|`, and one that starts with `>` is aligned to the right."""
    names = heads.split("|")
    texts = [[name.lstrip(">") for name in names], *([cell(value) for value in cells] for cells, _ in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]

    def line(cells: list[str]) -> str:
        padded = (
            " " * (width - cell_len(text)) + text if name.startswith(">") else text + " " * (width - cell_len(text))
            for name, width, text in zip(names, widths, cells, strict=True)
        )
        return "  ".join(padded).rstrip()

    yield click.style(line(texts[0]), bold=True)
    for cells, (_, notes) in zip(texts[1:], rows, strict=True):
        yield line(cells)
        yield from (click.style(f"  {printable(note)}", fg="yellow") for note in notes)


def indented(text: str) -> Iterator[str]:
    return (f"    {printable(line)}" for line in text.rstrip().split("\n"))


def _plain(value: Any) -> Any:
    """Convert structs to dicts and hide passwords. `msgspec.to_builtins` would make an `Error` a bare list."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return {name: values.strict(each) if name == "value" else _plain(each) for name, each in fields.items()}
    if isinstance(value, str):
        return hide_passwords(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value


def as_json(value: Any) -> str:
    """Return one line of JSON. It is all ASCII, so it holds nothing that a terminal would act on."""
    return json.dumps(_plain(value))
