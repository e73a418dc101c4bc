"""Joins a format to a destination, and the command-line options that pick them."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import click

from paceq.batches.rows import Row
from paceq.errors import InvalidInput
from paceq_cli.paths import extension
from paceq_cli.writers.destination import Destination
from paceq_cli.writers.lines import AlignedValues, jsonl_line, value_line
from paceq_cli.writers.table import Table
from paceq_worker.runs.journal import write_all

FORMATS = ("jsonl", "csv", "values")


class Output(NamedTuple):
    """An open output. `write` passes its rows on at once, except in CSV, which is written at the end."""

    write: Callable[[list[Row]], None]
    spare: Callable[[], bool]  # It leaves an existing file as it is, and returns whether there is one.


def open_output(
    path: str | None, format: str | None, input_path: str | None, ordered: bool = True
) -> AbstractContextManager[Output]:
    """Check the output now, and open it when the `with` block starts. None and `-` are the standard streams.

        with open_output("located.csv", None, "addresses.csv") as output:
            output.write(rows)

    A file appears under its name only when the block ends without an exception. Raises `InvalidInput` for a place
    that cannot be written; later failures, such as a closed pipe or a full disk, are `OSError`s. `ordered` says
    that rows will come in input order.
    """
    path = None if path == "-" else path
    if format is None and extension(path) in ("xlsx", "xls", "tsv"):
        raise InvalidInput(f"-o {path}: paceq does not write workbooks or TSV; name a .csv file, which Excel opens")
    format = format or ("csv" if extension(path) == "csv" else "jsonl")
    if format not in FORMATS:
        raise InvalidInput(f"--format {format!r} is not one of {', '.join(FORMATS)}")
    destination = Destination(path, input_path)
    if format == "csv":
        return _table_output(destination)
    return _line_output(destination, jsonl_line if format == "jsonl" else AlignedValues() if ordered else value_line)


@contextmanager
def _line_output(destination: Destination, line: Callable[[Row], bytes]) -> Iterator[Output]:
    with destination.open() as descriptor:
        yield Output(lambda rows: write_all(descriptor, b"".join(map(line, rows))), destination.spare)


@contextmanager
def _table_output(destination: Destination) -> Iterator[Output]:
    # The spool lies beside the output, because the system's temporary folder is often held in memory.
    with destination.open() as descriptor, tempfile.TemporaryFile(dir=destination.folder) as spool:
        table = Table(spool)
        yield Output(table.add, destination.spare)
        for piece in table.render(for_excel=stat.S_ISREG(os.fstat(descriptor).st_mode)):
            write_all(descriptor, piece)


def output_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `-o` and `--format` to a command, which gets them as `output_path` and `output_format`."""
    path = click.option(
        "-o",
        "--output",
        "output_path",
        type=click.Path(readable=False, allow_dash=True),
        metavar="FILE",
        help="Where to write the results.  [default: standard output]",
    )
    format = click.option(
        "--format",
        "output_format",
        type=click.Choice(FORMATS),
        help="How to write the results.  [default: by extension, else jsonl]",
    )
    return path(format(command))
