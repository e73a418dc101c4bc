"""The stored text of an error is Python's own, though the frames of a repeated failure are formatted only once."""

import traceback
from unittest.mock import Mock

import pytest

from paceq_worker.execution.tracebacks import describe


def caught(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error


def divide(first, second):
    return 1 / first + 1 / second


def look_up(key):
    return {}[key]


def recurse(depth):
    return recurse(depth - 1) if depth else look_up(depth)


def misspell(amount):
    return amuont  # noqa: F821


def annotate(note):
    error = ValueError("two\nlines")
    error.add_note(note)
    raise error


def chain(key):
    try:
        look_up(key)
    except KeyError as error:
        raise ValueError(key) from error


def group(key):
    raise ExceptionGroup("several", [caught(look_up, key)])


@pytest.mark.parametrize(
    "calls",
    [
        [(divide, 0, 1), (divide, 1, 0)],
        [(look_up, "a"), (look_up, "b")],
        [(recurse, 2), (recurse, 10), (recurse, 50)],
        [(misspell, 1)],
        [(annotate, "a"), (annotate, "b")],
        [(chain, "a"), (chain, "b")],
        [(group, "a"), (group, "b")],
        [(eval, "1 +"), (eval, "2 *")],
        [(exec, compile("1 / 0", name, "exec")) for name in ("one.py", "two.py")],
    ],
)
def test_each_failure_has_its_own_true_traceback(calls):
    for error in [caught(*call) for call in calls * 2]:
        assert describe(error).traceback == "".join(traceback.format_exception(error, limit=-30))


def test_the_frames_of_a_repeated_failure_are_formatted_once(monkeypatch):
    monkeypatch.setattr(traceback, "format_tb", formatter := Mock(wraps=traceback.format_tb))
    for key in range(5):
        describe(caught(lambda key: look_up(key), key))
    assert formatter.call_count == 1
