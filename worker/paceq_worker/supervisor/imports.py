"""Loads paceq quickly in the processes that are its own: the command, and a supervisor's children."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector away from what this block makes, both now and later.

    Modules live as long as the process, so searching them for garbage is wasted work, which Python would do many times
    while they load and again at exit. Without this, a run of 3 items takes 1.25 times as long. The user's code must be
    loaded after the block, so that its objects are still collected and finalized.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
