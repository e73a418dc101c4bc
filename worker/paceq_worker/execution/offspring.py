"""The programs and calls on other threads that an attempt has started, which must end with it if it is stopped.

Otherwise they would run on while the next job has the slot, and a limit on concurrency would be exceeded.

Python keeps no record of who started a program or a call on a thread. So `track` wraps the standard library's ways to
start one, and the wrappers note it on the attempt that is running in the caller's context. Outside a job, in a `setup`
and on a job's own threads there is no such attempt, and they change nothing.
"""

import asyncio
import ctypes
import functools
import itertools
import os
import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from multiprocessing.process import BaseProcess
from typing import Any

from paceq.context import PROGRAM_MARK, Context, running
from paceq_worker.execution import programs
from paceq_worker.execution.programs import Program

_LOOKUPS = (socket.getaddrinfo, socket.getnameinfo)  # The loop runs these on threads, but they are not a job's work.


class Offspring:
    """The programs of one attempt, and its calls on other threads."""

    def __init__(self) -> None:
        self.is_closed = False  # The attempt was stopped and its function has ended, so no more calls may begin.
        self._programs: list[Program] = []  # Every program that it has started.
        self._doomed: list[Program] = []  # Those from before it was told to stop, until `end_doomed` takes them.
        self._calls: set[object] = set()  # A token for each call that is running on another thread.
        self._ending = threading.Lock()  # It keeps a program from getting a second SIGTERM while it cleans up.

    def new_program(self) -> Program:
        """Note a program. Call this before starting it, since an interrupt may come at any moment afterwards."""
        self._programs.append(program := Program())
        return program

    def call(self, job: Context, function: Callable[..., Any], *args: Any) -> Any:
        """Run one of the job's calls, on a thread of an executor."""
        # This adds its token and then reads `is_closed`, and `end` does the reverse. So one of them sees the other.
        self._calls.add(token := object())
        try:
            if self.is_closed:
                raise CancelledError
            running.set(job)
            return function(*args)
        finally:
            self._calls.remove(token)

    def doom(self) -> None:
        """Mark the programs so far to be ended. Any that the stopped job starts later are its clean-up, and may run."""
        self._doomed = self._programs.copy()

    def end_doomed(self) -> threading.Thread | None:
        """Begin to end the marked programs, once. A function that waits for one sees its interrupt only afterwards."""
        doomed, self._doomed = self._doomed, []
        return _in_background(self._end_programs, doomed) if doomed else None

    def end(self) -> None:
        """End every program of a stopped function, and return when they and its calls have really gone."""
        self.is_closed = True
        while True:
            had_calls = bool(self._calls)  # A call can start more programs, so it takes another round.
            left = self._end_programs(self._programs.copy())
            while any(map(programs.is_alive, left)):
                time.sleep(0.01)
            if not had_calls:
                return
            again = time.monotonic() + programs.GRACE
            while self._calls and time.monotonic() < again:
                time.sleep(0.01)

    async def aend(self) -> None:
        """Do as `end` does, without blocking the event loop."""
        thread = _in_background(self.end)
        while thread.is_alive():
            with suppress(asyncio.CancelledError):  # The cancel that stops the job may arrive only now.
                await asyncio.sleep(0.01)

    def _end_programs(self, chosen: list[Program]) -> list[Any]:
        with self._ending:
            return programs.end(chosen)


def _in_background(function: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="paceq-ending", daemon=True)
    thread.start()
    return thread


def _of(job: Any) -> Offspring:
    """Return the offspring of the running job, which in a worker is a `JobContext`."""
    offspring: Offspring = job.offspring
    return offspring


def _environment() -> dict[bytes, bytes]:
    """Return what a program inherits. Unlike `os.environ`, it has what `os.putenv` and C libraries have set."""
    table: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc(), "environ")
    entries = list(itertools.takewhile(bool, table))  # This is one step, so no other thread changes it meanwhile.
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries) if name}


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _popen(original: Callable[..., None], popen: subprocess.Popen[Any], /, *args: Any, **options: Any) -> None:
    if (job := running.get()) is None:
        return original(popen, *args, **options)
    program = _of(job).new_program()
    if len(args) <= 10:  # With more, `env` is among the positional arguments, and the program goes unmarked.
        given = _environment() if options.get("env") is None else options["env"]
        others = {name: given[name] for name in given if os.fsdecode(name) != PROGRAM_MARK}
        options["env"] = others | {PROGRAM_MARK: program.mark}
    original(popen, *args, **options)
    return program.started_as(popen.pid)


def _system(original: Callable[..., int], /, command: Any) -> int:
    if job := running.get():
        # `os.system` does not tell the shell's process id, so the shell starts itself again with the mark.
        mark = _of(job).new_program().mark
        command = f"{PROGRAM_MARK}={mark} exec /bin/sh -c {shlex.quote(os.fsdecode(command))} sh"
    return original(command)


def _start(original: Callable[..., None], process: BaseProcess, /) -> None:
    # A `ProcessPoolExecutor` starts its processes in whichever job calls first, and losing one breaks it for all jobs.
    is_pooled = getattr(getattr(process, "_target", None), "__name__", None) == "_process_worker"
    original(process)
    if (job := running.get()) and process.pid and not is_pooled:
        _of(job).new_program().started_as(process.pid)


def _run_in_executor(original: Callable[..., Any], loop: Any, /, executor: Any, func: Any, *args: Any) -> Any:
    job, on_thread = running.get(), executor is None or isinstance(executor, ThreadPoolExecutor)
    if job is None or not on_thread or func in _LOOKUPS or (offspring := _of(job)).is_closed:
        return original(loop, executor, func, *args)
    # It runs in a copy of the thread's context, so that the thread keeps nothing for the next job's call.
    return original(loop, executor, lambda: copy_context().run(offspring.call, job, func, *args))


@functools.cache
def track() -> None:
    """Install the wrappers, unless this process has them already."""
    _wrap(subprocess.Popen, "__init__", _popen)  # This covers asyncio's subprocesses and `os.popen` too.
    _wrap(os, "system", _system)
    _wrap(BaseProcess, "start", _start)
    _wrap(asyncio.BaseEventLoop, "run_in_executor", _run_in_executor)  # This covers `asyncio.to_thread` too.


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **options: wrapper(original, *args, **options)))
