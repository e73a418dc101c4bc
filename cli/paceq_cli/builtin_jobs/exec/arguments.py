"""From an `--exec` template to a command's arguments, with no shell in between."""

import os
import re
import shlex
import shutil
from typing import Any

from paceq.errors import Fail, InvalidInput
from paceq_cli.builtin_jobs.templates import MARK, Columns, Field, check, fields, parse, unmark

Words = tuple[tuple[str | Field, ...], ...]

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|<>;&`]+|\$[\w{(]+[})]?")
_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+([eE][-+]?\d+)?")
_SHELL_EXAMPLE = """--exec 'sh -c '\\''sort "$1" > "$1.out"'\\'' -- {}'"""


def parse_command(text: str, columns: Columns) -> Words:
    """Split a template into words by the shell's rules of quoting, and refuse what only a shell could do."""
    template = parse(text, "command", "--exec", columns)
    pending = fields(template)
    marked = "".join(part if isinstance(part, str) else MARK for part in template)
    try:
        words = shlex.split(marked)
    except ValueError as error:
        raise InvalidInput(f"--exec {text!r} cannot be split into words: {str(error).lower()}") from None
    if not words:
        raise InvalidInput("--exec is empty; write a command like 'gzip -k {}'")
    if syntax := _SHELL_SYNTAX.search(_QUOTED.sub(" ", marked)):
        raise InvalidInput(
            f"--exec runs no shell, so {syntax[0]!r} would be passed as text; quote it if you mean that, "
            f"or start a shell and hand it the item as an argument: {_SHELL_EXAMPLE}"
        )
    if _fills_a_script(words):
        raise InvalidInput(
            "--exec has a placeholder inside a shell script, where an item would run as code; "
            f"hand it over as an argument: {_SHELL_EXAMPLE}"
        )
    if MARK not in words[0] and not shutil.which(words[0]):
        raise InvalidInput(f"--exec: the command {words[0]!r} was not found, or is not executable; check it and PATH")
    if not pending:
        check(Field(), "--exec", columns)
        words, pending = [*words, MARK], [Field()]
    return tuple(unmark(word, pending) for word in words)


def _fills_a_script(words: list[str]) -> bool:
    """Whether a placeholder is spliced into the script of `sh -c`. One that is the whole script is meant as code."""
    shell = script_is_next = False
    for word in words:
        if script_is_next and not word.startswith("-"):
            if MARK in word and word != MARK:
                return True
            shell = script_is_next = False
        elif shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            script_is_next = True
        shell = shell or os.path.basename(word) in _SHELLS
    return False


def arguments(words: Words, item: Any) -> list[str]:
    """One argument for each word, whatever the item holds."""
    argv: list[str] = []
    for word in words:
        pieces = [part if isinstance(part, str) else part.text(item) for part in word]
        argument = "".join(pieces)
        if "\0" in argument:
            raise Fail("the item holds a NUL character, which no argument can; for NUL-separated input, add -0")
        if (
            argument.startswith("-")
            and isinstance(word[0], Field)
            and "--" not in argv
            and not _NEGATIVE_NUMBER.fullmatch(argument)
        ):
            raise Fail(
                f"{argument[:100]!r} would be taken for an option; "
                f"put -- before {word[0]} in the command, or write ./{word[0]} for a file"
            )
        argv.append(argument)
    return argv
