"""Reading the standard output and standard error of an `--exec` command."""

import asyncio
import os
import sys
from contextlib import suppress

_CHUNK = 65536
_END_KEPT = 2000  # Bytes of each stream that an error quotes, from the end, where programs say why they gave up.


class Streams:
    """The two pipes of one command. Standard output is collected, and standard error is shown line by line.

    A program that the command leaves in the background holds the pipes too, and would die of SIGPIPE if we closed
    them. So each is read to its end, even after the item is over, and `unclosed` holds this object until then.
    """

    def __init__(self, limit: int, unclosed: set["Streams"]) -> None:
        self.finished = asyncio.Event()
        """Set when both pipes have ended, or when standard output is over the limit."""
        self._loop = asyncio.get_running_loop()
        self._stdout = bytearray()
        self._limit = limit
        self._unclosed = unclosed
        self._is_late = False  # It becomes True once the item's value has been taken.
        self._stderr_end = b""
        self._unshown: dict[int, bytes] = {}  # For each open pipe, the start of a line that has not ended yet.
        unclosed.add(self)

    @property
    def is_over_limit(self) -> bool:
        return len(self._stdout) > self._limit

    def pipe(self, is_stdout: bool) -> int:
        """Open a pipe and return the command's end, which the caller must close."""
        ours, theirs = os.pipe()
        self._unshown[ours] = b""
        self._loop.add_reader(ours, self._read, ours, is_stdout)
        return theirs

    def last_words(self) -> str:
        """The end of standard error, and then the end of standard output."""
        ends = self._stderr_end.strip(), bytes(self._stdout[-_END_KEPT:].strip())
        return b"\n".join(filter(None, ends)).decode(errors="backslashreplace")

    def take_stdout(self) -> bytearray:
        """The standard output so far. Whatever comes later has no value to go into, and is shown."""
        taken, self._stdout, self._is_late = self._stdout, bytearray(), True
        return taken

    def close(self) -> None:
        for pipe in list(self._unshown):
            self._close(pipe)

    def _read(self, pipe: int, is_stdout: bool) -> None:
        chunk = os.read(pipe, _CHUNK)
        if not chunk:
            self._close(pipe)
        elif not is_stdout:
            self._stderr_end = (self._stderr_end + chunk)[-_END_KEPT:]
            self._show_lines(pipe, chunk)
        elif self._is_late:
            self._show_lines(pipe, chunk)
        elif not self.is_over_limit:
            self._stdout += chunk
            if self.is_over_limit:
                self.finished.set()

    def _show_lines(self, pipe: int, chunk: bytes) -> None:
        """Show only whole lines, so that those of commands that run at once are not mixed."""
        lines, newline, rest = (self._unshown[pipe] + chunk).rpartition(b"\n")
        if newline:
            _show(lines)
        if len(rest) > _CHUNK:
            _show(rest)
            rest = b""
        self._unshown[pipe] = rest

    def _close(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        os.close(pipe)
        if rest := self._unshown.pop(pipe):
            _show(rest)
        if not self._unshown:
            self._unclosed.discard(self)
            self.finished.set()


def _show(text: bytes) -> None:
    with suppress(OSError):  # A terminal that went away must not fail the item.
        sys.stderr.write(text.decode(errors="backslashreplace") + "\n")
