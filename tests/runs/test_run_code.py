"""What counts as a change of a job's code: its file for `paceq run`, and what the function reaches for `paceq.run`."""

import json
import os
import subprocess
import sys
import textwrap
from functools import partial

import pytest

import paceq
from paceq_worker.runs.code import fingerprint, reach, syntax

SCRIPT = '''
import collections, dataclasses, functools, logging, pathlib, re, string, threading, typing

PROMPT = "global"
SETTINGS = {"model": "in a dict", "words": {"one", "two", "in a set"}, "path": pathlib.Path("in a path")}
TABLE = {number: "in a large dict" for number in range(500)}
PATTERN, TEMPLATE = re.compile("in a pattern"), string.Template("in a template")
lock, log = threading.Lock(), logging.getLogger("job")

@dataclasses.dataclass(slots=True)
class Config:
    name: str

class Pair(typing.NamedTuple):
    left: str

CONFIG, PAIR = Config("in an object"), Pair("in a named tuple")

def deepest(text):
    return text + "in a helper" if text in {"x", "y", "z"} else helper(text)

@functools.lru_cache
def helper(text):
    return deepest(text[1:]) if text else "in a cached helper"

def decorate(label):
    def decorator(function):
        def wrapper(item):
            return function(item) + label
        return wrapper
    return decorator

class Base:
    tone = "in a base class"
    def __init__(self, style):
        self.style = style
    def method(self, item):
        return self.other() + self.style
    def other(self):
        return "in another method"

class Client(Base):
    def __call__(self, item):
        return "in a call"

def make(enclosed):
    @decorate("in a decorator")
    def work(item, default="in a default", *, keyword="in a keyword"):
        """A docstring."""
        with lock:
            log.info(f"{item!r:>{len(item)}} in an f-string")
        try:
            first = item * 2
        except ValueError:
            first = None
        return [PROMPT, SETTINGS, TABLE, PATTERN, TEMPLATE, CONFIG, PAIR, enclosed, helper(item), first]
    return work

steps = [make("in a closure"), Base("in a bound object").method, Client("in a callable"), "in a format {}".format]
function = functools.partial(lambda item, bound: [step(item) for step in steps], bound="in a partial")
'''


@pytest.fixture(autouse=True)
def here(broker, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def fingerprint_of(source):
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return reach.fingerprint_of(paceq.job(namespace["function"]))


def test_another_lambda_or_partial_argument_is_refused_until_the_caller_chooses():
    def add(number, more):
        return number + more

    for name, (first, other) in {
        "lambda": (lambda number: number + 1, lambda number: number - 1),
        "partial": (partial(add, more=1), partial(add, more=-1)),
    }.items():
        assert paceq.run(first, [10], name=name) == [11]
        with pytest.raises(paceq.InvalidInput, match=r"has changed.*1 result .*keep_results=True.*restart=True"):
            paceq.run(other, [10, 20], name=name)
        assert paceq.run(other, [10, 20], name=name, keep_results=True) == [11, 19]
        assert paceq.run(other, [10, 20], name=name) == [11, 19]
        assert paceq.run(first, [10, 20], name=name, restart=True) == [11, 21]


def test_what_the_job_itself_changes_is_not_its_code():
    calls, settings = [], {"count": 0, "end": "!"}

    def work(text):
        calls.append(text)
        settings["count"] += 1
        return text + settings["end"]

    for _ in range(3):
        assert paceq.run(work, ["a"], name="mine") == ["a!"]
        calls.append("by the caller")
    assert settings["count"] == 1
    settings["end"] = "?"
    with pytest.raises(paceq.InvalidInput, match=r"settings\['end'\] has changed"):
        paceq.run(work, ["a"], name="mine")


def test_every_edit_that_a_function_can_reach_is_seen():
    recorded = fingerprint_of(SCRIPT)
    assert fingerprint.changed_part(recorded, fingerprint_of(SCRIPT)) is None
    places = [piece.partition('"')[0] for piece in SCRIPT.split('"in a')[1:]]
    edits = [(f'in a{place}"', f'IN a{place}"') for place in places]
    edits += [('"global"', '"other"'), ("item * 2", "item + 2"), ("an f-string", "a text"), ("ValueError", "KeyError")]
    assert len(edits) > 20
    for old, new in edits:
        assert fingerprint.changed_part(recorded, fingerprint_of(SCRIPT.replace(old, new))), old


def test_layout_comments_and_docstrings_are_no_change_of_a_function():
    edited = "\n\n" + SCRIPT.replace('"""A docstring."""', "# A remark.").replace("PROMPT, SET", "\nPROMPT,\nSET")
    assert fingerprint.changed_part(fingerprint_of(SCRIPT), fingerprint_of(edited)) is None


def test_a_fingerprint_holds_in_another_process_and_under_another_python(tmp_path, monkeypatch):
    show = "import json, paceq; from paceq_worker.runs.code.reach import fingerprint_of as of\n"
    show += "print(json.dumps(of(paceq.job(function))))"

    def in_a_process(source, seed):
        (tmp_path / "script.py").write_text(source + show)
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return json.loads(subprocess.check_output([sys.executable, "script.py"], env=environment))

    recorded = in_a_process(SCRIPT, "1")
    assert in_a_process(SCRIPT, "2") == recorded
    # Another Python has other bytecode, so only the source can show that the code is the same.
    foreign = {name: f"2.7.0 other {each.split()[2]}" if " " in each else each for name, each in recorded.items()}
    assert fingerprint.changed_part(foreign, recorded) is None
    assert fingerprint.changed_part(foreign, in_a_process(SCRIPT.replace("item * 2", "item + 2"), "1"))


def test_a_files_digest_is_the_same_under_every_python():
    assert syntax.digest_of_module(SCRIPT.encode()) == "02954838210fda838899448a"


@pytest.mark.parametrize(
    ("is_same", "source"),
    [
        (True, '"""About."""\nPROMPT = ("a")  # remark\ndef work(item):\n  "Works."\n  return PROMPT'),
        (True, 'import paceq\nPROMPT = "a"\n@paceq.job\ndef work(item): return PROMPT'),
        (
            True,
            """
            from paceq import Limit, job as task
            calls = Limit("calls", rate="5/s")
            PROMPT = "a"
            @task(limits=[calls], max_retries=9)
            def work(item): return PROMPT
            """,
        ),
        (False, 'PROMPT = "b"\ndef work(item): return PROMPT'),
        (False, 'import paceq\nPROMPT = "a"\n@paceq.job(setup=open)\ndef work(item): return PROMPT'),
        (False, 'PROMPT = "a"\n@job\ndef work(item): return PROMPT'),
        (False, 'PROMPT = "a"\ndef work(item: int): return PROMPT'),
    ],
)
def test_a_files_code_is_its_syntax_less_remarks_and_paceqs_options(is_same, source):
    plain = syntax.digest_of_module(b'PROMPT = "a"\ndef work(item): return PROMPT')
    assert (syntax.digest_of_module(textwrap.dedent(source).encode()) == plain) == is_same


def test_a_field_of_a_pydantic_model_is_code():
    source = "import pydantic\nclass Reply(pydantic.BaseModel):\n    city: str\nfunction = lambda item: Reply(**item)"
    assert fingerprint.changed_part(fingerprint_of(source), fingerprint_of(source)) is None
    assert fingerprint.changed_part(fingerprint_of(source), fingerprint_of(source.replace("city", "town")))


def test_a_docstring_that_is_read_is_code():
    source = 'def function(item):\n    "Be brief."\n    return function.__doc__'
    edited = source.replace("brief", "kind")
    assert syntax.digest_of_module(source.encode()) != syntax.digest_of_module(edited.encode())
    assert fingerprint.changed_part(fingerprint_of(source), fingerprint_of(edited))
