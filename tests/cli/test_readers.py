import contextlib
import csv
import datetime
import io
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import click
import pytest
import xlsxwriter
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from paceq.errors import InvalidInput
from paceq.values.codec import MAX_DEPTH
from paceq.values.conversions import MAX_BYTES
from paceq_cli.readers import Source, input_options
from paceq_cli.readers.json_items import array_items

CLEAN = 'id,name\n007,Zoë\n8,"Bob,\nJr"\n'
ROWS = [{"id": "007", "name": "Zoë"}, {"id": "8", "name": "Bob,\nJr"}]


@pytest.fixture
def source(tmp_path):
    def make(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Source(str(path), **options)

    return make


@pytest.fixture
def workbook(tmp_path):
    def make(sheets, corner=(0, 0), hidden=()):
        path = str(tmp_path / "book.XLSX")
        with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for offset, row in enumerate(rows):
                    sheet.write_row(corner[0] + offset, corner[1], row)
                if name in hidden:
                    sheet.hide()
        return path

    return make


@pytest.fixture
def fifo(tmp_path):
    path = str(tmp_path / "pipe")
    os.mkfifo(path)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        'id,name\r\n007,Zoë\r\n8,"Bob,\nJr"\r\n',
        'id,name\r007,Zoë\r8,"Bob,\nJr"\r',
        'sep=;\r\nid;name\r\n007;Zoë\r\n8;"Bob,\nJr"\r\n',
        'id,name\n007,Zoë\n\ufeff"id",name\n8,"Bob,\nJr"\n',
        CLEAN.rstrip(),
        'id;name\n007;Zoë\n8;"Bob,\nJr"\n',
        'id\tname\n007\tZoë\n8\t"Bob,\nJr"\n',
        'sep=;\nid;name\n007;Zoë\n8;"Bob,\nJr"\n',
        'id, name\n007, Zoë\n8, "Bob,\nJr"\n',
        '\n,\nid,name\n\n007,Zoë\n,\n8,"Bob,\nJr"\n\n',
        ',id,name,\n,007,Zoë,\n,8,"Bob,\nJr",\n',
        'id,name\n007,Zoë\nid,name\n8,"Bob,\nJr"\n',
        "Customers\n" + CLEAN,
        "Offices 2026,\n" + CLEAN,
        "Customers\nAs of March\n\n" + CLEAN,
        "# exported\n# by a script\n" + CLEAN,
        'Customers, March\n\nid;name\n007;Zoë\n8;"Bob,\nJr"\n',
    ],
)
def test_a_table_saved_another_way_gives_the_same_items(source, text):
    saved = source("a.CSV", text)
    assert list(saved) == ROWS
    assert saved.check() == (2, source("clean.csv", CLEAN).check().digest, ["id", "name"])


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.text('\r\n\ufeff\u2028\x0c",;| é'), min_size=1, max_size=3), st.sampled_from(",;|\t"))
def test_quoted_cells_arrive_unchanged(tmp_path_factory, cells, delimiter):
    rows = [{"id": str(number), "text": cell} for number, cell in enumerate(cells)]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", "text"], delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(rows)
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(text.getvalue().encode())
    assert list(Source(str(path))) == rows


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.tsv", 'id\ttext\n1\t"open\n2\tplain\n3\t5"\n', {}),
        ("a.tsv", 'text\tid\n"open\t1\nplain\t2\n5"\t3\n', {}),
        ("a.tsv", 'a\tb\tc\n"open\t5"\tx\n1\t2\t3\n4\t5\t6\n', {}),
        ("a.tsv", 'text\n"open\nplain\n5"\n', {}),
        ("a.txt", 'id\ttext\n1\t"open\n2\tplain\n3\t5"\n', {"delimiter": "tab"}),
    ],
)
def test_stray_quotes_in_tsv_do_not_join_cells_or_rows(source, name, text, options):
    with pytest.raises(InvalidInput, match=r"line 2: .*--no-quotes.*--input-format csv --delimiter tab"):
        source(name, text, **options).check()
    assert source(name, text, no_quotes=True, **options).check().count == 3
    assert '"' not in "".join(next(iter(source(name, text, format="csv", delimiter="tab"))).values())


@pytest.mark.parametrize("above", [[], [["Cy", "", ""]]], ids=["first row", "second row"])
def test_empty_cells_after_the_first_name_do_not_make_it_a_title(source, workbook, above):
    rows = [["name", "", ""], *above, ["Ann", "red", "big"], ["Bob", "blue", "small"]]
    for path in (source("a.csv", "\n".join(map(",".join, rows))).path, workbook({"Data": rows})):
        with pytest.raises(InvalidInput, match=r"1: 'name' may be a title or the header.*else --header-row 1"):
            Source(path).check()
        assert list(Source(path, header_row=1))[-2] == {"name": "Ann", "column_2": "red", "column_3": "big"}


def test_the_digest_follows_the_items_and_their_order(source):
    digests = {source("a.jsonl", text).check().digest for text in ("1\n2\n", "2\n1\n", "12\n", '"1"\n2\n', "")}
    assert len(digests) == 5
    assert source("a.json", "[1, 2]").check().digest in digests


@pytest.mark.parametrize(
    ("name", "content", "options", "items"),
    [
        ("a.txt", "\ufeff007\r\n\r\n a, b \r\n\u2028x", {}, ["007", " a, b ", "\u2028x"]),
        ("a.csv", "a\r\nb\0\0 \0c", {"null": True}, ["a\r\nb", " ", "c"]),
        ("a.ndjson", '\ufeffnull\r\n\n""\n{"a": [1]}', {}, [None, "", {"a": [1]}]),
        ("a.json", '\ufeff [\r\n"]", {"a": "\\"}"} , -1.5,null]\n', {}, ["]", {"a": '"}'}, -1.5, None]),
        ("a.json", "[ ]", {}, []),
        ("a.csv", "a,b\n", {}, []),
        ("a.csv", "a,b\n1\n", {}, [{"a": "1", "b": ""}]),
        ("a.csv", ",name\n0,x\n", {}, [{"column_1": "0", "name": "x"}]),
        ("a.csv", "q\na;b\nc\n", {}, [{"q": "a;b"}, {"q": "c"}]),
        ("a.tsv", "name\nLee,Al\nWu,Bo\n", {}, [{"name": "Lee,Al"}, {"name": "Wu,Bo"}]),
        ("a.csv", "Staff\nlast,first\nWu,Bo\n", {"column": "last"}, [{"last": "Wu", "first": "Bo"}]),
        ("a.csv", "n,t\nx,a;b;c\ny,d;e;5\n", {}, [{"n": "x", "t": "a;b;c"}, {"n": "y", "t": "d;e;5"}]),
        ("a.csv", "a;b,c,d\n1;2,5\n", {}, [{"a": "1", "b,c,d": "2,5"}]),
        ("a.csv", 'a;"b,c,d"\n1;"2,5,6"\n', {}, [{"a": "1", "b,c,d": "2,5,6"}]),
        ("a.tsv", 'a\tb\n"x\r\ny"\t"5"""\n', {}, [{"a": "x\r\ny", "b": '5"'}]),
        ("a.tsv", 'a\tb\n"x\ty"\tz\n', {}, [{"a": "x\ty", "b": "z"}]),
        ("a.txt", "a\rb\r", {}, ["a", "b"]),
        ("a.dat", "a:b\n1:2\n", {"delimiter": ":"}, [{"a": "1", "b": "2"}]),
        *((f"empty.{kind}", "", {}, []) for kind in ("txt", "jsonl", "json", "csv", "tsv")),
    ],
)
def test_items(source, name, content, options, items):
    assert list(source(name, content, **options)) == items


@pytest.mark.parametrize(
    ("name", "content", "message", "remedy", "last"),
    [
        ("a.csv", "a,a\n1,2\n", "line 1: 2 columns are named 'a'", {"header_names": "a,b"}, {"a": "1", "b": "2"}),
        ("a.csv", 'a\n"x\ny"\n1,2\n', "line 4: the row has 2", {"header_names": "a,b"}, {"a": "1", "b": "2"}),
        ("a.csv", "Staff\na,b\nx,y\n", "line 1: 'Staff' may be a title", {"header_row": 2}, {"a": "x", "b": "y"}),
        ("a.csv", "G,,H\na,b,c\n1,2,3", "line 1: 'G' may be", {"header_row": 2}, {"a": "1", "b": "2", "c": "3"}),
        ("a.csv", "name\nLee, Al\nWu, Bo\n", "line 1: 'name' may be", {"delimiter": "tab"}, {"name": "Wu, Bo"}),
        ("a.csv", "http://a\n", "line 1: 'http://a' looks like data", {"header_row": 0}, {"column_1": "http://a"}),
        ("a.csv", "a;b,c\n1;2,5\n", "line 1: both ',' and ';'", {"delimiter": ";"}, {"a": "1", "b,c": "2,5"}),
        ("a.tsv", "a,b\n1,2\n", "line 1: the header holds ','", {"delimiter": ","}, {"a": "1", "b": "2"}),
        ("a.tsv", 'a\tb\n1\t"x\n', "line 2: a quoted cell", {"no_quotes": True}, {"a": "1", "b": '"x'}),
        ("a.txt", b"x\n" * 9999 + b"Zo\xeb", "line 10000: the bytes are not utf-8", {"encoding": "cp1252"}, "Zoë"),
        ("a.json", b'[1,\n"\xeb"]', "line 2: the bytes", {"encoding": "cp1252"}, "ë"),
        ("a.csv", CLEAN.encode("utf-16"), "line 1: the bytes", {"encoding": "utf-16"}, ROWS[-1]),
        ("a.json", "[1]\n[2]\n", "line 2: text follows", {"format": "jsonl"}, [2]),
        ("a.jsonl", "[\n1\n]", "line 1: cannot decode", {"format": "json"}, 1),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_what_is_ambiguous_names_its_place_and_an_option_settles_it(source, name, content, message, remedy, last):
    with pytest.raises(InvalidInput, match=re.escape(f"{name}, {message}") + ".* --"):
        source(name, content).check()
    assert list(source(name, content, **remedy))[-1] == last


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "a\0b\0", {}, "line 1: found a NUL byte; use -0"),
        ("a.txt", b"a\0\n\xff\0", {"null": True}, "record 2: the bytes"),
        ("a.txt", b"a", {"encoding": "utf-16"}, "not utf-16"),
        ("a.jsonl", "1\n\n{oops\n", {}, "line 3: cannot decode"),
        ("a.jsonl", "1\n" + "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), {}, "line 2: .*nested"),
        ("a.json", "[1,\n" + "[" * 20_000 + "]" * 20_001, {}, "line 2: .*nested"),
        ("a.json", '[1,\n{"a":', {}, "line 2: .*cut short"),
        ("a.json", "[1,\n]", {}, "line 2: .*extra comma"),
        ("a.jsonl", '{"a": NaN}', {}, "line 1: .*JSON has no NaN or Infinity"),
        ("a.json", "[1,\n-Infinity]", {}, "line 2: .*JSON has no NaN or Infinity"),
        ("a.json", "[1 2]", {}, "line 1: .*expected a comma"),
        ("a.json", '{"rows": []}', {}, "line 1: expected a JSON array"),
        ("a.csv", CLEAN, {"column": "NAME"}, "did you mean 'name'"),
        ("a.csv", CLEAN, {"header_row": 9}, "ends before this --header-row"),
        ("a.jsonl", '{"a": 1}\n{"b": 1}\n', {"column": "a"}, "line 2: --column 'a' is missing"),
        ("a.jsonl", '"a"\n', {"column": "a"}, "line 1: .*to be an object"),
        ("a.xlsx", CLEAN, {}, "not a readable workbook"),
        ("a.txt", "", {"column": "a"}, "--column does not apply"),
        ("a.csv", "", {"sheet": "a"}, "--sheet does not apply"),
        ("a.csv", "", {"encoding": "hex"}, "--encoding 'hex'"),
        ("a.csv", "", {"delimiter": "ab"}, "--delimiter 'ab'"),
        ("a.csv", "", {"header_names": "a,a"}, "--header-names 'a,a'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input(source, name, content, options, message):
    with pytest.raises(InvalidInput, match=message):
        source(name, content, **options).check()


def test_a_missing_file_or_a_folder_is_refused_at_once(tmp_path):
    with pytest.raises(InvalidInput, match="No such file"):
        Source(str(tmp_path / "missing"))
    with pytest.raises(InvalidInput, match="is a folder"):
        Source(str(tmp_path))


def test_doubtful_rows_are_reported_once(source):
    notes = []
    table = source("a.csv", "Sales\n\na,b\n1,2\n3\nTotal,4\n", notify=notes.append)
    assert table.check().count == len(list(table)) == 3
    assert len(notes) == 3
    assert re.search("header is row 3.*fewer cells.*'Total'", " ".join(notes))


@pytest.mark.parametrize(
    ("options", "sent", "first"),
    [
        ({}, b"a\n", "a"),
        ({"null": True}, b"a\0", "a"),
        ({"format": "jsonl"}, b"1\r\n", 1),
        ({"format": "json"}, b'[{"a": 1}', {"a": 1}),
        ({"format": "csv"}, b"a\nx\n", {"a": "x"}),
        ({"format": "csv"}, b"a;b\n1;2\n", {"a": "1", "b": "2"}),
        ({"format": "csv"}, b"Title\n\na,b\n1,2\n", {"a": "1", "b": "2"}),
        ({"format": "tsv"}, b"a\tb\nx\tp, q, r\n", {"a": "x", "b": "p, q, r"}),
        ({"format": "csv"}, b"a,b\nx,p;q;r\n", {"a": "x", "b": "p;q;r"}),
    ],
)
def test_the_first_item_of_a_pipe_waits_for_no_more_input(fifo, options, sent, first):
    piped = Source(fifo, **options)
    assert not piped.is_file
    with ThreadPoolExecutor() as pool:
        item = pool.submit(next, iter(piped))
        with open(fifo, "wb", buffering=0) as pipe:
            pipe.write(sent)
            assert item.result(timeout=20) == first


@pytest.mark.parametrize(
    ("options", "start", "filler", "place"),
    [
        ({}, b"a\n", b"x", "line 2"),
        ({"null": True}, b"a\0", b"x", "record 2"),
        ({"format": "json"}, b'[1,\n{"a": "', b"x", "line 2"),
        ({"format": "csv"}, b'a,b\n1,2\n3,"', b"x" * 999 + b"\n", "line 3"),
    ],
    ids=["lines", "null", "json", "csv"],
)
def test_an_endless_item_is_refused_before_it_ends(fifo, options, start, filler, place):
    def flood():
        with contextlib.suppress(BrokenPipeError), open(fifo, "wb", buffering=0) as pipe:
            pipe.write(start)
            pipe.write(filler * (2 * MAX_BYTES // len(filler)))
            pipe.write(filler)
            return "read to the end"

    with ThreadPoolExecutor() as pool:
        flooding = pool.submit(flood)
        with pytest.raises(InvalidInput, match=f"{place}: an item may hold at most"):
            list(Source(fifo, **options))
        assert flooding.result() is None


def test_standard_input_is_never_a_file(tmp_path):
    (tmp_path / "a").write_text("x\ny\n")
    script = "from paceq_cli.readers import Source as S; print(S('/dev/stdin').is_file, S('-').is_file, *S(None))"
    with open(tmp_path / "a") as stdin:
        assert subprocess.check_output([sys.executable, "-c", script], stdin=stdin) == b"False False x y\n"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('[]{},"\\ é\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"]\\'), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(JSON, max_size=4), st.integers(1, 7), st.sampled_from([None, 1]))
def test_an_array_may_be_cut_into_chunks_anywhere(values, size, indent):
    data = json.dumps(values, indent=indent, ensure_ascii=False).encode()
    chunks = (data[start : start + size] for start in range(0, len(data), size))

    class Trickle:
        def read1(self, _):
            return next(chunks, b"")

    assert [item for _, item in array_items(Trickle(), "utf-8")] == values


def test_a_workbook_gives_text_as_a_csv_would(workbook):
    rows = [["Customers"], [], list("abcde"), ["007", 7, 0.1 + 0.2, True, datetime.date(2024, 2, 29)]]
    path = workbook({"Data": rows, "Empty": [], "Lists": [["x"]]}, corner=(2, 1), hidden=["Lists"])
    expected = [{"a": "007", "b": "7", "c": "0.3", "d": "TRUE", "e": "2024-02-29"}]
    assert list(Source(path)) == list(Source(path, header_row=5)) == expected


def test_a_workbook_keeps_errors_fractions_of_seconds_and_line_breaks(tmp_path):
    path = str(tmp_path / "a.xlsx")
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["error", "lap", "text"])
        sheet.write_formula("A2", "=NA()", value="#N/A")
        sheet.write_number("B2", 83.456 / 86400, book.add_format({"num_format": "[h]:mm:ss.000"}))
        sheet.write_string("C2", " a\r\nb_x000D_ ")
    assert list(Source(path)) == [{"error": "#N/A", "lap": "0:01:23.456", "text": " a\r\nb_x000D_ "}]


def test_a_formula_that_was_never_worked_out_is_not_read_as_empty(tmp_path):
    path = str(tmp_path / "a.xlsx")
    with xlsxwriter.Workbook(path) as book:
        for name, result in (("Saved", 2), ("Unsaved", "")):
            sheet = book.add_worksheet(name)
            sheet.write("A1", "sum")
            sheet.write_formula("A2", "=1+1", value=result)
    assert list(Source(path, sheet="Saved")) == [{"sum": "2"}]
    with pytest.raises(InvalidInput, match="row 2: the formula in A2 has no saved result; open"):
        Source(path, sheet="Unsaved").check()


def test_several_sheets_need_a_choice(workbook):
    path = workbook({"One": [["a"], [1]], "Two": [["b"], [2]], "Three": [["c", "c"]]})
    with pytest.raises(InvalidInput, match="'One', 'Two', 'Three'; pick one with --sheet"):
        Source(path).check()
    with pytest.raises(InvalidInput, match="--sheet 'Four' is not in"):
        Source(path, sheet="Four").check()
    with pytest.raises(InvalidInput, match="row 1: 2 columns"):
        Source(path, sheet="Three").check()
    assert list(Source(path, sheet="Two")) == [{"b": "2"}]


def test_a_stray_cell_in_a_far_corner_is_refused(tmp_path):
    path = str(tmp_path / "a.xlsx")
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "a")
        sheet.write("XFD2000", "stray")
    with pytest.raises(InvalidInput, match="reaches XFD2000"):
        Source(path).check()


def test_the_options_reach_the_source(tmp_path):
    @click.command()
    @click.argument("path")
    @input_options
    @click.option("--other")
    def show(path, open_source, other):
        click.echo(repr((list(open_source(path)), other)))

    (tmp_path / "a").write_bytes(b"title\nx:x\n\xeb:2\n")
    options = "--input-format csv --encoding cp1252 --delimiter : --header-row 2 --header-names a,b --column b"
    result = CliRunner().invoke(show, [str(tmp_path / "a"), *options.split(), "--other", "o"])
    assert result.output == "([{'a': 'ë', 'b': '2'}], 'o')\n"
