"""The job behind `--exec`: runs one item's command, and returns its output.

Each command leads a process group. If the job is stopped, the group gets SIGTERM and then SIGKILL. If the whole worker
is killed, the program in `guard.py` kills the groups, since it is told of each.

asyncio's subprocesses are not used. They cost a thread each on Python 3.11, and wait for a command's pipes to close.
"""

import asyncio
import contextvars
import errno
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import IO, Any

from paceq.errors import Fail
from paceq_cli.builtin_jobs.exec import guard
from paceq_cli.builtin_jobs.exec.arguments import arguments
from paceq_cli.builtin_jobs.exec.streams import Streams
from paceq_cli.builtin_jobs.specs import CommandSpec

_GRACE = 1.0  # Seconds between SIGTERM and SIGKILL.
_POLL = 0.25  # Seconds between checks of whether a command has exited, while its pipes are open.
_LAST_OUTPUT = 0.5  # Seconds that a filter, such as the `tee` of `exec > >(tee log)`, gets to finish after the command.
# Failures to start a command that a retry would not mend.
_LASTING_ERRORS = (errno.ENOENT, errno.EACCES, errno.ENOEXEC, errno.E2BIG, errno.ENOTDIR, errno.ENAMETOOLONG)


class CommandFailed(Exception):
    """The command ended with a status other than 0."""


class CommandRunner:
    """Runs the command for an item, in a session of its own so that its children can be ended with it."""

    def __init__(self, spec: CommandSpec, guard_input: IO[bytes]) -> None:
        self._spec = spec
        self._guard_input = guard_input
        self._unclosed: set[Streams] = set()

    async def __call__(self, item: Any) -> str:
        argv = arguments(self._spec.words, item)
        streams = Streams(self._spec.max_response, self._unclosed)
        process = _start(argv, streams)
        try:
            self._tell_guard(process.pid)
            await _wait_for_output(process, streams)
            if streams.is_over_limit:
                raise Fail(f"the output is over {self._spec.max_response:,} bytes; raise --max-response")
            status = await _exit_status(process)
        except BaseException:
            await _end(process)
            raise
        finally:
            with suppress(BrokenPipeError, ValueError):  # The guard is gone already.
                self._tell_guard(-process.pid)
        said, output = streams.last_words(), streams.take_stdout()
        if status:
            ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            raise CommandFailed(f"{argv[0]} {ending}: {said}" if said else f"{argv[0]} {ending}")
        try:
            return output.decode().removesuffix("\n")
        except UnicodeDecodeError:
            raise Fail(
                f"{argv[0]} succeeded, but its output is not UTF-8 text; "
                "have it write to a file, or pass its output through iconv or base64"
            ) from None

    def close(self) -> None:
        for streams in list(self._unclosed):
            streams.close()

    def _tell_guard(self, group: int) -> None:
        """Tell the guard that a group has started or, with a negative number, that it is over."""
        self._guard_input.write(b"%d\n" % group)


def _start(argv: list[str], streams: Streams) -> subprocess.Popen[bytes]:
    with ExitStack() as child_ends:
        child_ends.callback(os.close, stdout := streams.pipe(is_stdout=True))
        child_ends.callback(os.close, stderr := streams.pipe(is_stdout=False))
        try:
            # It is started outside the job's context. Otherwise the worker would also end it when the job is stopped,
            # with less grace than `_end` gives.
            return contextvars.Context().run(
                subprocess.Popen, argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno not in _LASTING_ERRORS:
                raise
            raise Fail(f"{argv[0]!r} cannot be started: {error}") from None


async def _wait_for_output(process: subprocess.Popen[bytes], streams: Streams) -> None:
    """Wait until the pipes end, or until shortly after the command exits, since a child may hold them for ever."""
    has_exited = False
    while not (streams.finished.is_set() or has_exited):
        has_exited = process.poll() is not None
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_OUTPUT if has_exited else _POLL):
                await streams.finished.wait()


async def _exit_status(process: subprocess.Popen[bytes]) -> int:
    # A command's pipes close as it exits, so the first or second look nearly always finds it gone.
    delay = 0.0
    while (status := process.poll()) is None:
        await asyncio.sleep(delay)
        delay = min(delay * 2 or 0.001, 0.05)
    return status


async def _end(process: subprocess.Popen[bytes]) -> None:
    """End a command and its children, and return once the command has really stopped."""
    guard.signal_group(process.pid, signal.SIGTERM)
    exited = asyncio.ensure_future(_exit_status(process))
    try:
        await asyncio.wait([exited], timeout=_GRACE)
    finally:
        guard.signal_group(process.pid, signal.SIGKILL)
    await asyncio.shield(exited)


@asynccontextmanager
async def open_runner(spec: CommandSpec) -> AsyncIterator[CommandRunner]:
    """A process's CommandRunner. Commands still running when this ends, or when the process dies, are killed."""
    argv = [sys.executable, "-I", "-S", guard.__file__]
    with subprocess.Popen(argv, bufsize=0, stdin=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdin
        with closing(CommandRunner(spec, process.stdin)) as runner:
            yield runner
