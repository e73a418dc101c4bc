"""Which journal a `paceq run` writes, and what it keeps of an earlier run."""

import hashlib
import os
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from dramatiq import Actor

from paceq import values
from paceq.batches.definition import BatchOptions
from paceq.errors import InvalidInput
from paceq.store.connection.urls import redact
from paceq.units import plural
from paceq_cli.launch import Launch
from paceq_cli.readers import Source
from paceq_worker.runs.code.fingerprint import Fingerprint, changed_part
from paceq_worker.runs.display.terminal import say
from paceq_worker.runs.fallback import Fallback
from paceq_worker.runs.journal import Journal
from paceq_worker.runs.journals import fallbacks_of
from paceq_worker.runs.recovery import check_input
from paceq_worker.runs.setup import Start, open_run

# The flag that says what becomes of the earlier run, or None if none was given.
Mode = Literal["--resume", "--keep-results", "--retry-failed", "--restart"] | None
_FLAGS = ("--resume", "--keep-results", "--retry-failed", "--restart")


class Input(NamedTuple):
    """A run's input: a file that was checked, or a pipe whose first item has come."""

    items: Iterable[Any]  # No more than --first asks for.
    path: str | None  # The file's real path, or None for a pipe.
    digest: str  # Of a file's items, or of a pipe's first.
    total: int | None  # How many `items` there are, or None for a pipe.
    columns: list[str]  # The names of the items' fields. It is empty if they have none.
    is_trial: bool  # Whether --first leaves items out, or may do so.


def open_input(source: Source, first: int | None) -> Input:
    """Check a file to its end, or wait for a pipe's first item, so that the run can be told from other runs."""
    if source.is_file and source.path:
        count, digest, columns = source.check()
        total = min(count, first or count)
        return Input(islice(source, first), os.path.realpath(source.path), digest, total, columns, total < count)
    items = iter(source)
    head = list(islice(items, 1))
    columns = list(head[0]) if head and isinstance(head[0], dict) else []
    digest = hashlib.sha256(values.encode(head)).hexdigest()
    return Input(islice(chain(head, items), first), None, digest, None, columns, first is not None)


@contextmanager
def journal_for(
    actor: Actor[Any, Any], options: BatchOptions, launch: Launch, source: Source, given: Input, mode: Mode
) -> Iterator[Journal]:
    """Give the run's journal, locked, and holding only outcomes that are to be kept."""
    start: Start = "repeat" if mode is None else "restart" if mode == "--restart" else "resume"
    code, remedy = launch.fingerprint(), "use --restart to drop the earlier results"
    with open_run(
        actor, options, start, source=given.path, digest=given.digest, variant=launch.identity, if_input_changed=remedy
    ) as journal:
        if start == "resume":
            _check_resume(journal, code, source, given, mode)
        elif journal.succeeded:
            raise InvalidInput(
                f"an unfinished run of this job on {source.name} holds {journal.succeeded:,} results "
                f"({journal.id}); add --resume to keep them and continue, or --restart to run every item again"
            )
        state = journal.state
        state.began = state.began if start == "resume" else time.time()
        # A trial that continues a whole run leaves it a whole run.
        state.trial = given.is_trial and (state.trial or not journal.extent)
        state.source, state.digest, state.code = given.path, given.digest, code
        yield journal


def _check_resume(journal: Journal, code: Fingerprint, source: Source, given: Input, mode: Mode) -> None:
    """Refuse to go on from outcomes of other items or, unless the user has chosen to, of other code."""
    if not journal.extent:
        return
    if given.path and given.digest != journal.state.digest:
        check_input(journal, source)
    if changed := changed_part(journal.state.code, code):
        news = f"the job's code has changed since {journal.id}, in {changed}"
        if mode == "--resume":
            raise InvalidInput(
                f"{news}; use --keep-results to keep that run's outcomes and continue, "
                "or --restart to run every item again"
            )
        if journal.succeeded:
            say(f"paceq: {news}; keeping {plural(journal.succeeded, 'result')} of the earlier code")


@contextmanager
def items_for(journal: Journal, given: Input, mode: Mode) -> Iterator[Iterable[Any]]:
    """Give the run's items. Under --retry-failed, reading them takes successes over from the runs before this one."""
    with ExitStack() as stack:
        earlier = [stack.enter_context(each) for each in fallbacks_of(journal)] if mode == "--retry-failed" else []
        if mode not in (None, "--restart") and not (journal.extent or earlier):
            say("paceq: there is no run of this job, params and input with results to continue; starting at item 0")
        fallback = Fallback(journal, earlier)
        try:
            yield fallback.fill(given.items) if earlier else given.items
        finally:
            for line in fallback.report():
                say(line)


def command_with(flag: str) -> str:
    """Return the command that was typed, with `flag` in place of its `Mode`, and with no password in its URL."""
    words = [word for word in sys.argv[1:] if word not in _FLAGS]
    for index, word in enumerate(words):
        if word.startswith("--url="):
            words[index] = "--url=" + redact(word.removeprefix("--url="))
        elif index and words[index - 1] == "--url":
            words[index] = redact(word)
    words.insert(words.index("--") if "--" in words else len(words), flag)
    return shlex.join(["paceq", *words])
