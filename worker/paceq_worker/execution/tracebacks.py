"""Turns an exception into the `Error` that is stored.

Formatting a traceback takes far longer than a small job, because Python parses each line again to underline it. But the
failures of a batch mostly come by the same few paths through the code. So the text of each path is remembered, and only
what belongs to the exception itself is formatted every time. The result is the same as Python's own.
"""

import traceback
from pathlib import Path
from types import TracebackType

from paceq import values
from paceq.outcome import CANCELLED, Error

_WORKER_SOURCE = str(Path(__file__).parents[1])  # Frames in this folder are cut from the top of a job's traceback.
_LONGEST_TEXT = 10_000  # The characters that are kept of an error's message, and of its traceback.
_FRAMES = 30  # How many of the innermost frames are shown.
_MOST_PATHS = 200

_paths: dict[tuple[object, ...], str] = {}  # The text of a traceback's frames, by the instruction that each was at.


def describe(error: BaseException) -> Error:
    """Return an exception in the form that is stored. It copes with one whose own methods raise."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_WORKER_SOURCE):
        trace = trace.tb_next
    try:
        message, text = str(error), _format(error, trace)
    except BaseException:
        message, text = "(its message cannot be shown)", ""
    name = type(error).__name__
    if name == CANCELLED:  # The bare name is kept for jobs that paceq cancelled.
        name = f"{type(error).__module__}.{name}"
    return Error(*map(values.encodable, (name, message[:_LONGEST_TEXT], text[-_LONGEST_TEXT:])))


def _format(error: BaseException, trace: TracebackType | None) -> str:
    has_others = error.__cause__ is not None or error.__context__ is not None or isinstance(error, BaseExceptionGroup)
    if has_others or trace is None:
        return "".join(traceback.format_exception(type(error), error, trace, limit=-_FRAMES))
    # With no frames this gives only the closing lines. It still needs `trace`, to suggest a name for a `NameError`.
    closing = traceback.TracebackException(type(error), error, trace, limit=0).format_exception_only()
    return "".join(["Traceback (most recent call last):\n", _format_frames(trace), *closing])


def _format_frames(trace: TracebackType) -> str:
    steps = []
    step: TracebackType | None = trace
    while step:
        # Code objects from different files can be equal, so the file's name is needed as well.
        code = step.tb_frame.f_code
        steps.append((code, code.co_filename, step.tb_lasti, step.tb_lineno))
        step = step.tb_next
    path = tuple(steps[-_FRAMES:])
    if (text := _paths.get(path)) is None:
        if len(_paths) >= _MOST_PATHS:
            _paths.clear()
        text = _paths[path] = "".join(traceback.format_tb(trace, limit=-_FRAMES))
    return text
