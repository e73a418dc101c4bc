"""JSON Lines, and a JSON array taken apart one element at a time.

An array may be larger than memory, or still arriving through a pipe. So `_Scanner` only finds where each element ends,
by counting brackets outside strings. The element is then parsed by `decode`, exactly as a line of JSON Lines is.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

from paceq.errors import InvalidInput
from paceq.values.codec import MAX_DEPTH, decode
from paceq.values.conversions import MAX_BYTES
from paceq_cli.readers.text import BOM, BadInput, line_items, read_chunks, require_decoded, too_long

_SPACE = re.compile(rf"[ \t\r\n{BOM}]*+")
_BARE = re.compile(r"[^\s,\]]*+")  # A number, true, false or null.
_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)  # The inside of a string, up to its closing quote.
# Everything up to the next bracket that is outside a string.
_UP_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|"{_IN_STRING.pattern}")*+', re.DOTALL)
_NOT_A_NUMBER = re.compile(r"(?:^|[:,\[])\s*(?:NaN|-?Infinity)\s*(?:$|[,\]}])")
_TRY_JSONL = "for one value a line, use --input-format jsonl"


def jsonl_items(stream: io.BufferedReader, encoding: str) -> Iterator[tuple[int, Any]]:
    remedy = "; for one array over many lines use --input-format json, and for plain text --input-format lines"
    for number, line in line_items(stream, encoding):
        yield number, _parse(line, number, remedy)


def array_items(stream: io.BufferedReader, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each element of a top-level array, with the line where it starts."""
    scanner = _Scanner(read_chunks(stream, encoding), encoding)
    if not scanner.peek():
        return
    if not scanner.accept("["):
        raise BadInput(
            scanner.line,
            f"expected a JSON array; {_TRY_JSONL}, and for an array inside an object, take it out with jq first",
        )
    more = not scanner.accept("]")
    while more:
        if scanner.peek() in (",", "]"):
            raise BadInput(scanner.line, "not valid JSON: a value is missing; remove the extra comma")
        number = scanner.line
        yield number, _parse(scanner.take_value(), number)
        more = scanner.accept(",")
        if not more and not scanner.accept("]"):
            raise BadInput(scanner.line, "not valid JSON: expected a comma or the array's closing ]")
    if scanner.peek():
        raise BadInput(scanner.line, f"text follows the end of the array; {_TRY_JSONL}")


def _parse(text: str, number: int, remedy: str = "") -> Any:
    try:
        return decode(text.encode())
    except InvalidInput as error:
        if isinstance(error.__cause__, RecursionError):
            raise BadInput(number, f"the item is nested more than {MAX_DEPTH} deep") from None
        if _NOT_A_NUMBER.search(text):
            remedy = "; JSON has no NaN or Infinity, so write null or put it in quotes"
        raise BadInput(number, f"{error}{remedy}") from None


class _Scanner:
    """Finds where each value ends, holding only that value and one chunk. Parsing it is left to `decode`."""

    def __init__(self, chunks: Iterator[str], encoding: str) -> None:
        self.line = 1
        self._chunks = chunks
        self._encoding = encoding
        self._text = ""
        self._position = 0
        self._value = io.StringIO()
        self._value_line = 1

    def peek(self) -> str:
        """The next character after white space; empty at the end of the input."""
        while True:
            self._advance(_SPACE)
            if self._position < len(self._text) or not self._read():
                return self._text[self._position : self._position + 1]

    def accept(self, character: str) -> bool:
        """Consume the next character if it is this one, and return whether it was."""
        found = self.peek() == character
        self._position += found
        return found

    def take_value(self) -> str:
        """Consume the next value, and return its text."""
        first = self.peek()
        self._value, self._value_line = io.StringIO(), self.line
        if first not in ("[", "{", '"'):
            self._keep(_BARE)
            return self._value.getvalue()
        depth = 0
        while True:
            mark = self._keep_one()
            if mark == '"':  # A string that stands alone, or one that the end of a chunk cuts in two.
                self._keep_rest_of_string()
            else:
                depth += 1 if mark in "[{" else -1
            if not depth:
                return self._value.getvalue()
            self._keep(_UP_TO_BRACKET)

    def _keep_rest_of_string(self) -> None:
        self._keep(_IN_STRING)
        while self._keep_one() == "\\":
            self._keep_one()
            self._keep(_IN_STRING)

    def _keep(self, pattern: re.Pattern[str]) -> None:
        """Add what `pattern` matches to the value, over as many chunks as it goes on."""
        self._value.write(self._advance(pattern))
        while self._position == len(self._text):
            self._read_more_of_value()
            self._value.write(self._advance(pattern))

    def _keep_one(self) -> str:
        while self._position == len(self._text):
            self._read_more_of_value()
        character = self._text[self._position]
        self._position += 1
        self._value.write(character)
        return character

    def _advance(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._position)
        assert found  # Every pattern matches the empty string.
        self._position = found.end()
        self.line += found[0].count("\n")
        return found[0]

    def _read_more_of_value(self) -> None:
        if self._value.tell() > MAX_BYTES:
            raise too_long(self._value_line)
        if not self._read():
            raise BadInput(self._value_line, "not valid JSON: the input ends before the array does; is it cut short?")

    def _read(self) -> bool:
        chunk = next(self._chunks, None)
        if chunk is None:
            return False
        require_decoded(chunk, self.line, self._encoding)
        self._text, self._position = chunk, 0
        return True
