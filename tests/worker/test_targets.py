"""JOB and TARGET: what they find, and the names that they give."""

import sys
from pathlib import Path

import dramatiq
import pytest

from paceq import InvalidInput
from paceq_worker.targets import ImportFailed, load_job, load_targets

LOOKUP = "def lookup(item): return __file__"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in an empty working directory. What is imported from there is forgotten afterwards."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = set(sys.modules)

    def write(path, text=LOOKUP):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)

    yield write
    for name in [name for name in sys.modules.keys() - before if str(tmp_path) in repr(sys.modules[name])]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["geo", "a.geo", "queue", "email.send", "my-jobs", "my-dir.geo", "jobs", "worker"])
def test_both_spellings_give_one_name(write, name):
    path = name.replace(".", "/") + ".py"
    write(path)
    by_file, by_module = load_job(f"{path}:lookup"), load_job(f"{name}:lookup")
    assert by_file.actor_name == by_module.actor_name == f"{name}.lookup"
    assert by_file.fn is by_module.fn and Path(by_file(0)).samefile(path)
    assert hasattr(sys.modules["queue"], "SimpleQueue")


@pytest.mark.parametrize(
    ("path", "name"),
    [("src/pkg/geo.py", "pkg.geo"), ("src/pkg/__init__.py", "pkg"), ("../far.py", "far"), ("v1.2.py", "v1.2")],
)
def test_files_elsewhere(write, path, name):
    write("src/pkg/__init__.py", "")
    write("src/pkg/near.py", "")
    write(path, ("from . import near\n" if "pkg" in path else "") + LOOKUP)
    assert load_job(f"{path}:lookup").actor_name == f"{name}.lookup"


def test_names_never_collide(write):
    for path in ("a/geo.py", "b/geo.py", "../c/geo.py", "../d/geo.py"):
        write(path, LOOKUP + "\nfirst = lambda x: 1\nsecond = lambda x: 2")
    _, names = load_targets(["a/geo.py:lookup", "b/geo.py:lookup", "a/geo.py:first", "a/geo.py:second"])
    assert names == {"a.geo.lookup", "b.geo.lookup", "a.geo.first", "a.geo.second"}
    with pytest.raises(InvalidInput, match="would share job names"):
        load_targets(["../c/geo.py:lookup", "../d/geo.py:lookup"])


def test_the_short_name_is_served_unless_it_is_another_files(write):
    write("a/geo.py")
    assert load_targets(["a/geo.py:lookup"])[1] == {"a.geo.lookup", "geo.lookup"}
    write("geo.py")
    assert load_targets(["a/geo.py:lookup"])[1] == {"a.geo.lookup"}


def test_neighbours_actors_and_whole_modules(write):
    write("a/near.py", "import dramatiq\n@dramatiq.actor\ndef imported(): pass")
    write("a/geo.py", "import dramatiq, near\n@dramatiq.actor\ndef plain(item): pass")
    write("b.py", "import paceq\n@paceq.job\ndef one(x): pass\n@paceq.job\ndef two(x): pass")
    broker, names = load_targets(["b:one", "a/geo.py"])
    assert names == {"plain", "imported", "b.one"} and broker is dramatiq.get_broker()
    assert load_job("a.geo:plain") is broker.actors["plain"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("geo.py", "declares no job"),
        ("geo.py:look", "no function 'look'; it has lookup"),
        ("geo.py:__name__", "not a function"),
        ("missing.py:f", "no file missing.py"),
        ("no.such:f", "no module 'no.such'"),
        (".geo:f", "not a module"),
        ("stub.py", "global broker is a StubBroker"),
        ("stub.py:f", "belongs to a StubBroker"),
    ],
)
def test_bad_targets(write, spec, message):
    write("geo.py")
    write(
        "stub.py",
        "import dramatiq, dramatiq.brokers.stub as s\ndramatiq.set_broker(s.StubBroker())\n@dramatiq.actor\ndef f(): 0",
    )
    with pytest.raises(InvalidInput, match=message):
        load_targets([spec])


@pytest.mark.parametrize("text", ["import not_installed", "def (", "raise SystemExit(1)"])
@pytest.mark.parametrize("name", ["broken", "queue"])
def test_an_error_in_the_module_shows_only_its_own_traceback(write, name, text):
    write(f"{name}.py", text)
    for _ in range(2):
        with pytest.raises(ImportFailed) as caught:
            load_job(f"{name}:f")
        assert f'{name}.py", line 1' in str(caught.value) and str(caught.value).count('File "') == 1


@pytest.mark.parametrize("wait", ["list(size.map(['a']))", "size.send('a').get_result(block=True)"])
def test_a_script_that_waits_for_its_jobs_as_it_is_imported_is_told_so(broker, write, wait):
    write("unguarded.py", f"import paceq\nsize = paceq.job(len)\n{wait}")
    with pytest.raises(ImportFailed, match="if __name__"):
        load_targets(["unguarded.py"])


def test_built_in_functions_can_be_jobs(broker):
    assert load_targets(["builtins:repr", "builtins:str.upper"])[1] == {"builtins.repr", "builtins.str.upper"}
