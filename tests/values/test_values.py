import collections
import dataclasses
import enum
import json
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceq.errors import EncodeError, InvalidInput
from paceq.values.codec import MAX_DEPTH, MAX_DIGITS, canonical, decode, encode, sorted_json
from paceq.values.conversions import MAX_BYTES

NAN, INF = float("nan"), float("inf")


@dataclasses.dataclass
class Point:
    x: float
    y: float


class Reading(pydantic.BaseModel):
    day: date
    level: float
    note: list[float | None]


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Renamed(msgspec.Struct, rename="camel"):
    top_speed: float


class Colour(enum.Enum):
    RED = "red"


class Markup(str):
    def __str__(self):
        return "something else"


TABLE = [
    ([None, 0, "", [], False, "a\nb"], [None, 0, "", [], False, "a\nb"]),
    ((NAN, INF, -INF), ["NaN", "Infinity", "-Infinity"]),
    ({"a": 1, "b": NAN}, {"a": 1, "b": "NaN"}),
    (1 - 10**MAX_DIGITS, 1 - 10**MAX_DIGITS),
    (Point(1.5, NAN), {"x": 1.5, "y": "NaN"}),
    (
        Reading(day=date(2024, 2, 29), level=NAN, note=[INF]),
        {"day": "2024-02-29", "level": "NaN", "note": ["Infinity"]},
    ),
    (Renamed(INF), {"topSpeed": "Infinity"}),
    (datetime(2024, 2, 29, 1, 2, 3, tzinfo=UTC), "2024-02-29T01:02:03+00:00"),
    ([time(9, 30), timedelta(days=1, seconds=1.5)], ["09:30:00", "P1DT1.5S"]),
    ([Decimal("1.10"), Fraction(1, 3), Path("a/b")], ["1.10", "1/3", "a/b"]),
    (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    ([b"\xff\x00", bytearray(b"a")], ["/wA=", "YQ=="]),
    ([{"c", "a", "b"}, frozenset({1, "a", None})], [["a", "b", "c"], ["a", 1, None]]),
    ([Colour.RED, Markup("text")], ["red", "text"]),
    ([range(2), collections.deque([1]), {"a": 1}.values(), collections.Counter("aa")], [[0, 1], [1], [1], {"a": 2}]),
    ({2: 0, None: 0, True: 0, (1, "a"): 0, Colour.RED: 0}, {"2": 0, "null": 0, "true": 0, '[1,"a"]': 0, "red": 0}),
    ([np.int64(3), np.float32(0.5), np.longdouble(2), np.bool_(True), np.str_("a")], [3, 0.5, 2.0, True, "a"]),
    ([np.array([[1, NAN]]), np.array(7)], [[[1.0, "NaN"]], 7]),
    (np.array(["2024-02-29", "NaT"], "datetime64[ns]"), ["2024-02-29T00:00:00.000000000", None]),
    (np.array([10**9], "timedelta64[ns]"), ["PT1S"]),
    (np.array([(1, 2.5)], [("a", int), ("b", float)]), [{"a": 1, "b": 2.5}]),
    ([pd.NA, pd.NaT, pd.Timestamp("2024-02-29"), pd.Timedelta("1s")], [None, None, "2024-02-29T00:00:00", "PT1S"]),
    ([pd.Series([1, 2]), pd.Series({"a": 1}), pd.Index([3]), pd.Categorical(["x"])], [[1, 2], {"a": 1}, [3], ["x"]]),
    (pd.DataFrame({"a": [1, 2], "b": [0.5, None]}), [{"a": 1, "b": 0.5}, {"a": 2, "b": "NaN"}]),
    (pd.DataFrame({"id": [7, 7], "n": [1, 2]}).groupby("id").sum(), [{"id": 7, "n": 3}]),
]


@pytest.mark.parametrize(("value", "expected"), TABLE, ids=range(len(TABLE)))
def test_table(value, expected):
    assert repr(json.loads(encode(value), parse_constant=pytest.fail)) == repr(expected)


def test_nan_and_the_word_stay_apart_and_are_shown_alike():
    value = [NAN, "NaN", {"a": INF, "b": "Infinity"}, -INF, "-Infinity", r'"\u004eaN"', 10**30]
    assert repr(decode(encode(value))) == repr(value)
    assert canonical(encode([NAN, INF, -INF])) == b'["NaN","Infinity","-Infinity"]'
    assert encode({NAN: 1, (INF,): 2}) == rb'{"NaN":1,"[\"Infinity\"]":2}'
    assert sorted_json([NAN]) == b'["NaN"]'


def nested(depth, width=1, leaf=0):
    for _ in range(depth):
        leaf = [leaf] * width
    return leaf


def cycle():
    value = {}
    value["self"] = value
    return value


class BadRepr:
    def __repr__(self):
        raise RuntimeError("no repr")


class LongRepr:
    def __repr__(self):
        return "\ud800" * 100_000


class BadMapping(collections.UserDict):
    def keys(self):
        raise OSError("gone \ud800")


REFUSED = {
    "object": (lambda: {"a": [object()]}, "<object object at .* type object has no JSON form"),
    "class": (lambda: Point, "no JSON form"),
    "generator": (lambda: (n for n in range(3)), "generator"),
    "complex": (lambda: np.complex64(1), "complex"),
    "bad repr": (BadRepr, "BadRepr"),
    "long repr": (LongRepr, "LongRepr"),
    "bad mapping": (BadMapping, "gone"),
    "surrogate": (lambda: "\ud800", "surrogate"),
    "surrogate key": (lambda: {"\ud800": 1}, "surrogate"),
    "raw": (lambda: msgspec.Raw(b"{\n"), "no JSON form"),
    "cycle": (cycle, "contains itself"),
    "deep": (lambda: nested(MAX_DEPTH + 1), "nested more than"),
    "very deep": (lambda: nested(50_000), "nested more than"),
    "same keys": (lambda: {1: "a", "1": "b"}, "keys are the same"),
    "same labels": (lambda: pd.Series([1, 2], index=["a", "a"]), "labels repeat"),
    "same columns": (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), "labels repeat"),
    "secret": (lambda: Login(password="hunter2"), "holds a secret"),
    "huge int": (lambda: {"n": -(10**MAX_DIGITS)}, "digits"),
    "huge text": (lambda: "x" * (MAX_BYTES - 1), "16 MiB"),
    "huge once escaped": (lambda: "\n" * (MAX_BYTES // 2), "16 MiB"),
    "huge by sharing": (lambda: nested(40, 2, "x" * 10_000), "16 MiB"),
    "huge range": (lambda: range(10**12), "16 MiB"),
    "huge array": (lambda: np.broadcast_to(0, (10**6, 10**6)), "16 MiB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_is_short_and_can_itself_be_stored(name):
    make, message = REFUSED[name]
    with pytest.raises(EncodeError, match=message) as caught:
        encode(make())
    assert len(encode(str(caught.value))) < 3000
    assert "hunter2" not in str(caught.value)


def test_values_at_the_limits_come_back():
    for value in ("x" * (MAX_BYTES - 2), nested(MAX_DEPTH)):
        assert decode(encode(value)) == value


@pytest.mark.parametrize("data", [b"", b"{", b"NaN", b'"\xff"', b"[" * 100_000], ids=range(5))
def test_what_is_not_json_is_invalid_input(data):
    with pytest.raises(InvalidInput, match="cannot decode"):
        decode(data)


def test_optional_libraries_are_never_imported():
    program = """
import sys, decimal, paceq.values, paceq.values.signature, paceq.options.cron, paceq_worker.calls.refusals
paceq.values.encode({decimal.Decimal(1)})
print(*{"numpy", "pandas", "pydantic", "requests", "httpx", "aiohttp", "openai", "cronsim"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=15,
    )
)
def test_plain_json_is_unchanged_and_one_line(value):
    data = encode(value)
    assert repr(decode(data)) == repr(json.loads(data)) == repr(value)
    assert len(data.splitlines()) == 1
