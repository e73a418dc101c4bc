"""Shell completion of a JOB. It reads the file, and runs none of it."""

import ast
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import BashComplete, CompletionItem


def complete_job(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offer `file.py:function`. Also offer files, since with --http or --exec this argument is the input."""
    path, colon, start = typed.rpartition(":")
    if not colon and not typed.endswith(".py"):
        return [CompletionItem(typed, type="file")]
    path, start = (path, start) if colon else (typed, "")
    with suppress(OSError, SyntaxError, ValueError):
        body = ast.parse(Path(path).read_bytes()).body
        names = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        return [CompletionItem(f"{path}:{name}") for name in names if name.startswith(start) and name[0] != "_"]
    return []


class Bash(BashComplete):
    """Completion that copes with colons.

    Bash hands over `geo.py:lookup` as three words, and replaces only what follows the colon.
    """

    _kept = 0  # How many characters of the word, up to its last colon, Bash leaves as they are.

    def get_completion_args(self) -> tuple[list[str], str]:
        before, typed = super().get_completion_args()
        words: list[str] = []
        for previous, word in zip(["", *before], [*before, typed], strict=True):
            if words and ":" in (previous, word):
                words[-1] += word
            else:
                words.append(word)
        self._kept = 0 if words[-1] == typed else words[-1].rfind(":") + 1
        return words[:-1], words[-1]

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value[self._kept :]}"
