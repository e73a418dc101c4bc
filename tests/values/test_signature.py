from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID

import msgspec
import numpy as np
import numpy.typing as npt
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paceq
from paceq.errors import InvalidInput
from paceq.values.codec import encode, plain
from paceq.values.signature import Signature

if TYPE_CHECKING:
    from sqlite3 import Connection

NAN = float("nan")
UserId = NewType("UserId", int)


@dataclasses.dataclass
class Order:
    code: str
    count: int
    due: date | None = None
    rush: bool = False


@dataclasses.dataclass
class BigOrder(Order):
    pallets: int = 1


@dataclasses.dataclass(frozen=True)
class Tree:
    children: list[Tree]
    seen: date | None = dataclasses.field(init=False, default=None)


@dataclasses.dataclass
class Positive:
    n: int

    def __post_init__(self):
        assert self.n > 0, "not positive"


class Span(NamedTuple):
    start: date
    days: int = 1


class Row(TypedDict):
    n: int
    day: NotRequired[date]


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)
    top_speed: float = pydantic.Field(alias="topSpeed")
    data: bytes = b""
    day: date | None = None


class Struct(msgspec.Struct, rename="camel"):
    file_path: Path
    level: float


class Level(enum.IntEnum):
    LOW = 1


class Corner(enum.Enum):
    ORIGIN = (0, 0)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


def taking(annotation):
    def job(value): ...

    job.__annotations__ = {"value": annotation, "return": annotation}
    return Signature(job)


def restored(signature, value):
    return signature.restore((value,), {})[0][0]


ROUND_TRIPS = [
    (float | None, NAN),
    (list[float], [NAN, float("-inf")]),
    (Order | BigOrder, BigOrder("a", 1, pallets=3)),
    (Order | BigOrder, Order("a", 1)),
    (date | datetime, datetime(2024, 2, 29)),
    (list[int] | list[str], ["1"]),
    (int | str, "5"),
    (str | None, ""),
    (bytes | None, b""),
    (Tree, Tree([Tree([])])),
    (Span, Span(date(2024, 2, 29))),
    (Row, {"n": 1, "day": date(2024, 2, 29), "more": "kept"}),
    (list[Model], [Model(topSpeed=NAN, data=b"abcd", day=date(2024, 2, 29))]),
    (Struct, Struct(Path("a"), NAN)),
    (tuple[Level, Corner, Access], (Level.LOW, Corner.ORIGIN, Access.READ | Access.WRITE)),
    (dict[tuple[int, str], Path], {(1, "a"): Path("b")}),
    (dict[bool | None, int], {True: 1, None: 2}),
    (Literal[1, "1", True], True),
    (Annotated[UserId, "note"], 5),
    (Iterable[date], [date(2024, 2, 29)]),
    (Sequence[str], "text"),
    (np.ndarray, np.array([1.5, NAN])),
    (npt.NDArray[np.float64], np.array([[1.5]])),
    (np.float32, np.float32(NAN)),
    (pd.DataFrame, pd.DataFrame({"a": [1.5, NAN], "b": ["x", "y"]})),
]


@pytest.mark.parametrize(("annotation", "value"), ROUND_TRIPS, ids=range(len(ROUND_TRIPS)))
def test_a_value_comes_back_as_it_was_sent(annotation, value):
    signature = taking(annotation)
    signature.check((value,), {})
    assert repr(signature.restore((plain(value),), {})) == repr(((value,), {}))
    assert repr(signature.restore((), {"value": plain(value)})) == repr(((), {"value": value}))
    assert repr(signature.restore_result(encode(value))) == repr(value)


GENERATED = [float, bytes, time, timedelta, datetime, Decimal, UUID, Order, dict[int, list[date | None]]]


@pytest.mark.parametrize("annotation", GENERATED, ids=str)
@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(data=st.data())
def test_generated_values_round_trip(annotation, data):
    value = data.draw(st.from_type(annotation))
    if isinstance(value, datetime | time):
        value = value.replace(fold=0)
    assert repr(restored(taking(annotation), plain(value))) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (str, "007", "007"),
        (str, "NaN", "NaN"),
        (int, " 007", 7),
        (int, "9007199254740993.0", 9007199254740993),
        (float, ".5", 0.5),
        (bool, "False", False),
        (int | None, "", None),
        (Path | None, "", None),
        (Level, "1", Level.LOW),
        (Decimal, "1.10", Decimal("1.10")),
        (datetime, "2024-02-29 09:30", datetime(2024, 2, 29, 9, 30)),
        (timedelta, "90", timedelta(seconds=90)),
        (set[int], '[1, "1"]', {1}),
        (Order, {"code": "01", "count": "2", "due": "", "rush": "", "other": "x"}, Order("01", 2)),
        (Row, {"n": "2", "day": ""}, {"n": 2}),
        (Span, {"start": "2024-02-29", "days": "2"}, Span(date(2024, 2, 29), 2)),
        (Model, {"topSpeed": "2.5"}, Model(topSpeed=2.5)),
    ],
)
def test_text_from_a_cell_is_read_as_the_annotated_type(annotation, text, expected):
    assert repr(restored(taking(annotation), text)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (int, "five", "expected int, got 'five'"),
        (int, 2.5, "expected int"),
        (int, None, "expected int"),
        (float, "", "expected float"),
        (str, 5, "expected str"),
        (bool, "maybe", "expected bool"),
        (datetime, "2024", "isoformat"),
        (bytes, "not base64!", "base64"),
        (list[str], "abc", "expected list"),
        (tuple[int, int], [1], "expected 2 values"),
        (dict[int, int], {"1": 1, "01": 2}, "keys that differ"),
        (Level | None, 7, r"one of \[1\]"),
        (list[Order], [{"code": "a", "count": "x"}], "at 0: at 'count': expected int"),
        (Order, {"code": "a"}, "Order needs 'count'"),
        (Row, {}, "Row needs 'n'"),
        (Positive, {"n": 0}, "not positive"),
        (Model, {}, "topSpeed"),
    ],
)
def test_a_misfit_is_refused_by_name_but_kept_as_a_result(annotation, value, message):
    signature = taking(annotation)
    for call in (signature.check, signature.restore):
        with pytest.raises(InvalidInput, match=f"(?s)argument 'value' of job: .*{message}"):
            call((value,), {})
    assert repr(signature.restore_result(encode(value))) == repr(plain(value))


def book(day: date, /, seats: int = 1, *guests: UUID, note: str = None, **prices: Decimal): ...  # noqa: RUF013


def test_every_kind_of_parameter_is_restored():
    kwargs = {"note": None, "day": "1.5"}
    assert Signature(book).restore(("2024-02-29", "2", str(UUID(int=1))), kwargs) == (
        (date(2024, 2, 29), 2, UUID(int=1)),
        {"note": None, "day": Decimal("1.5")},
    )
    assert kwargs["day"] == "1.5"


async def scale(n: int, *, factor: float): ...


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {"factor": 1}, "missing .* 'n'"),
        ((1, 2), {}, "too many"),
        ((1,), {"factor": 1, "size": 1}, "unexpected keyword argument 'size'"),
        ((1,), {"n": 1, "factor": 1}, "multiple values"),
    ],
)
def test_a_call_of_the_wrong_shape_is_a_type_error(args, kwargs, message):
    with pytest.raises(TypeError, match=rf"cannot call scale\(n, \*, factor\).*{message}") as caught:
        Signature(scale).check(args, kwargs)
    assert isinstance(caught.value, InvalidInput)


def test_params_are_checked_beside_an_item():
    signature = Signature(scale)
    signature.check_params({"factor": "1.5"})
    for params in ({}, {"factor": "big"}, {"factor": 1, "n": 1}):
        with pytest.raises(InvalidInput):
            signature.check_params(params)


@pytest.mark.parametrize("annotation", [Any, object, "Missing", "not python", 5, [int], Callable[[], int], complex])
def test_an_annotation_that_is_not_understood_leaves_plain_json(annotation):
    signature = taking(annotation)
    assert signature.restore(("5",), {}) == (("5",), {})
    assert signature.restore_result(b'"5"') == "5"


def test_one_unresolvable_annotation_spoils_no_other():
    def job(db: Connection, n: int): ...

    assert Signature(job).restore(("1", "2"), {}) == (("1", 2), {})


def test_a_name_may_be_defined_after_the_job(monkeypatch):
    signature = taking("Later")
    monkeypatch.setitem(globals(), "Later", int)
    assert restored(signature, "5") == 5


def test_partials_methods_instances_and_builtins():
    class Client:
        def __call__(self, day: date): ...

    for fn in (Client(), Client().__call__, functools.partial(book, seats=2), functools.cache(book)):
        assert restored(Signature(fn), "2024-02-29") == date(2024, 2, 29)
    assert restored(Signature(functools.partial(book, date.min)), "2") == 2
    assert Signature(max).restore((1, 2), {}) == ((1, 2), {})
    Signature(max).check((1, 2), {})
    with pytest.raises(InvalidInput):
        Signature(len).check((1, 2), {})


def test_a_decorator_may_supply_arguments():
    def job(db: Connection, n: int, name: str, day: date | None = None): ...

    signature = Signature(functools.wraps(job)(lambda *args, **kwargs: job(None, *args, **kwargs)))
    signature.check((1, "x"), {})
    assert signature.restore((1, "x"), {"day": "2024-02-29"}) == ((1, "x"), {"day": date(2024, 2, 29)})


def test_a_field_outside_the_constructor_is_restored():
    assert restored(taking(Tree), {"children": [], "seen": "2024-02-29"}).seen == date(2024, 2, 29)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is new in Python 3.12")
def test_a_recursive_alias():
    names = {"date": date}
    exec("type Days = date | list[Days]", names)
    assert restored(taking(names["Days"]), [["2024-02-29"]]) == [[date(2024, 2, 29)]]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="before Python 3.14, such an annotation fails at the def")
def test_a_name_for_type_checkers_alone_needs_no_quotes(broker):
    source = """
import dataclasses, paceq

@dataclasses.dataclass
class Row:
    n: int
    db: Connection = None

def tenant_of(row: Row, db: Connection = None):
    return row.n

@paceq.job(unique=True, limits=[paceq.Limit("each", concurrency=1, key=tenant_of)])
def work(row: Row, n: int, db: Connection = None) -> Cursor:
    return row.n + n

@paceq.job(cron="@yearly")
def sweep(db: Connection = None): ...
"""
    names = {"__name__": __name__}
    exec(compile(source, "deferred.py", "exec", dont_inherit=True), names)
    with paceq.Worker(broker):
        assert paceq.result(names["work"].send({"n": "1"}, "2"), timeout=30) == 3
        assert list(names["work"].map([{"n": "2"}], params={"n": "2"})) == [4]
