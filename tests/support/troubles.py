"""Jobs that misbehave on request, for real worker processes. Each start is noted in the file `starts`."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import paceq

_kept = []


def note(name, pid=None):
    with open("starts", "a") as file:
        file.write(f"{name} {pid or os.getpid()} {time.time()}\n")


def act(item):
    """An item is `"ACTION"` or `"ACTION:NAME"`. The value is the process's id."""
    note(item)
    action, _, name = item.partition(":")
    match action:
        case "hold":  # until the file NAME exists
            while not Path(name).exists():
                time.sleep(0.05)
        case "sleep":
            time.sleep(3600)
        case "listen":
            ours, _theirs = socket.socketpair()
            ours.recv(1)
        case "program":
            program = subprocess.Popen(["sleep", "3600"])
            note("its-program", program.pid)
            os.waitpid(program.pid, 0)
        case "gil":  # as a runaway regex does, but at no cost in CPU
            ctypes.PyDLL(None).sleep(int(name))
        case "acquire":  # "acquire:ITEM" does ITEM inside a limit of one
            with paceq.Limit("one-at-a-time", concurrency=1).acquire():
                act(name)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "_exit":
            os._exit(0)
        case "exit":
            sys.exit(3)
        case "interrupt":
            raise KeyboardInterrupt
        case "recurse":
            return (lambda f: f(f))(lambda f: f(f))
        case "huge":
            return "x" * 20_000_000
        case "object":
            return object()
        case "grow":
            _kept.append(b"x" * 150_000_000)
        case "print":
            print("printed by a job")
    return os.getpid()


async def act_async(item):
    if item.startswith("await"):
        note(item)
        await asyncio.sleep(3600)
    return act(item)
