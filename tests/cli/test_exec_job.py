import asyncio
import os
import shlex
import signal
import subprocess
import sys
import time

import msgspec
import pytest

from commands import Shell
from paceq.errors import Fail, InvalidInput
from paceq_cli.builtin_jobs import Spec, spec_from_options
from paceq_cli.builtin_jobs.exec.arguments import arguments
from paceq_cli.builtin_jobs.exec.command import CommandFailed, open_runner

# Writes its own id and its child's, then waits. Both ignore SIGTERM.
FAMILY = """sh -c 'trap "" TERM; sleep 300 & echo $$ $! > "$1.new"; mv "$1.new" "$1"; wait' -- {}"""


def spec(template, **options):
    return msgspec.json.decode(msgspec.json.encode(spec_from_options(command=template, **options)), type=Spec)


def run(template, *items, **options):
    async def main():
        async with open_runner(spec(template, **options)) as call:
            return await asyncio.gather(*map(call, items))

    return asyncio.run(main())


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(pid_file):
    listing = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pid_file.read_text().split())], capture_output=True)
    return sum(not state.startswith(b"Z") for state in listing.stdout.split())


@pytest.mark.parametrize(
    ("template", "item", "expected"),
    [
        ("echo {} {.} {/} {//} {/.}", "a.d/b c.t.gz", ["a.d/b c.t.gz", "a.d/b c.t", "b c.t.gz", "a.d", "b c.t"]),
        ("echo {//} {.}.png", "plain", [".", "plain.png"]),
        ("echo 'a | b'", "", ["a | b", ""]),
        (
            "echo '{print $1}' '{{print}}' x{{2}} {{#}} x{2,3} '${HOME}' '${1}${#}' {{}}",
            5,
            ["{print $1}", "{print}", "x{2}", "{#}", "x{2,3}", "${HOME}", "${1}${#}", "{}", "5"],
        ),
        ("echo --name={name} {n}", {"name": "-x", "n": -1.5}, ["--name=-x", "-1.5"]),
        ("""echo '{"a": {"b": 1}}'""", {"c": [1]}, ['{"a": {"b": 1}}', '{"c":[1]}']),
        ("echo ./{} -- {}", "-rf", ["./-rf", "--", "-rf"]),
    ],
)
def test_templates(template, item, expected):
    assert arguments(spec(template).words, item) == ["echo", *expected]


def test_a_column_with_a_space_needs_no_quotes():
    assert run("printf [%s] {full name}", {"full name": "A B"}, columns=["full name"]) == ["[A B]"]


@pytest.mark.parametrize(
    ("template", "columns", "message"),
    [
        (" ", None, "is empty"),
        ("echo 'a", None, "closing quotation"),
        ("paceq-no-such-command {}", None, "not found"),
        ("cat {} | wc", None, r"no shell, so '\|'"),
        ("cat {}>{.}.out", None, "no shell, so '>'"),
        ("echo $HOME", None, "no shell"),
        ("env A=1 /bin/sh -ec 'echo {}'", None, "run as code"),
        ("awk '{print}'", (), "write {{print}}"),
        ("echo", ["a", "b"], "whole row"),
        ("echo {1}", ["a", "b"], r"has \{1}, .*write \{\{1}} for the text"),
        *((f"echo out{{{name}}}.png", None, "GNU parallel") for name in ("1", "-1", "2/.", "#", "%", "= s/a/b/ =")),
    ],
)
def test_bad_templates_are_refused_up_front(template, columns, message):
    with pytest.raises(InvalidInput, match=message):
        spec(template, columns=columns)


def test_the_advised_way_to_use_a_shell_works(tmp_path):
    with pytest.raises(InvalidInput) as refusal:
        spec("sort {} > {}.out")
    (path := tmp_path / "a b; c").write_text("2\n1\n")
    run(shlex.split(str(refusal.value).split("--exec")[-1])[0], str(path))
    assert (tmp_path / "a b; c.out").read_text() == "1\n2\n"


def test_an_item_is_one_argument_and_outputs_are_not_mixed():
    items = ["a b", "$(echo no); `echo no` | *", "'\"\\", "two\nlines", "{}", "Київ", "", "x" * 100_000]
    assert run("printf [%s]", *items) == [f"[{item}]" for item in items]


@pytest.mark.parametrize(
    ("item", "message"),
    [("-n", "taken for an option"), ("a\0b", "NUL"), ("x" * 3_000_000, "cannot be started")],
    ids=["dash", "nul", "long"],
)
def test_an_item_that_is_no_argument_fails(item, message):
    with pytest.raises(Fail, match=message):
        run("echo", item)


def test_a_failure_carries_the_end_of_standard_error():
    with pytest.raises(CommandFailed, match=r"(?s)^sh exited with status 3: .{,2000}no good$"):
        run("sh -c {}", "seq 100000 >&2; echo no good >&2; exit 3")


def test_input_is_empty_and_only_one_last_newline_is_dropped():
    assert run("sh -c {}", "cat; echo noise >&2; printf 'a\\r\\n\\n'") == ["a\r\n"]


def test_output_that_is_not_text_fails_its_item():
    with pytest.raises(Fail, match=r"not UTF-8 text.*write to a file"):
        run("sh -c {}", "printf 'a\\377'")


def test_a_failure_carries_both_streams():
    with pytest.raises(CommandFailed, match=r"status 1: a warning\nthe findings$"):
        run("sh -c {}", "echo the findings; echo a warning >&2; exit 1")


def test_standard_error_is_shown_in_whole_lines(capsys):
    run("sh -c {}", *(f"printf {name} >&2; sleep 0.05; printf ' warns\\n{name} ends' >&2" for name in "ab"))
    assert sorted(capsys.readouterr().err.splitlines()) == ["a ends", "a warns", "b ends", "b warns"]


def test_an_item_ends_with_its_command_and_what_that_left_running_goes_on(tmp_path, capsys):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    shown = []

    async def main():
        async with open_runner(spec("sh -c {}")) as call:
            assert await asyncio.wait_for(call(f"cat {gate} & echo started"), 20) == "started"
            await asyncio.to_thread(gate.write_text, "late\n")
            await asyncio.to_thread(until, lambda: shown.append(capsys.readouterr().err) or "late\n" in shown)

    asyncio.run(main())


def test_output_that_passes_through_a_filter_is_waited_for():
    assert run("bash -c {}", "exec > >(sort); echo b; echo a") == ["a\nb"]


def test_endless_output_is_stopped():
    with pytest.raises(Fail, match="over 1,024 bytes"):
        run("yes", "y", max_response="1KB")


def test_a_run_shows_warnings_and_passes_on_no_ignored_signal(broker, spawn, tmp_path):
    items = "echo careful >&2; echo fine\nkill -INT $$\nkill -PIPE $$\n"
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        done = Shell(spawn, tmp_path)("run", "--exec", "sh -c {}", input=items)
    finally:
        signal.signal(signal.SIGINT, before)
    assert done.values == ["fine", "CommandFailed", "CommandFailed"]
    assert "careful\n" in done.err


def test_commands_run_where_posix_spawn_cannot_start_a_session(monkeypatch):
    """conda-forge builds Python against a C library that lacks the feature."""

    def spawn_without_setsid(*args, setsid=False, **options):
        if setsid:
            raise NotImplementedError("posix_spawnp: setsid unavailable on this platform")
        return real(*args, **options)

    real = os.posix_spawnp
    monkeypatch.setattr(os, "posix_spawnp", spawn_without_setsid)
    assert run(f"{sys.executable} -Sc {{}}", "import os; print(os.getsid(0) == os.getpid())") == ["True"]


def test_descriptors_are_neither_leaked_nor_passed_on():
    with open(os.devnull) as file:
        os.set_inheritable(file.fileno(), True)
        before = len(os.listdir("/dev/fd"))
        assert run("sh -c {}", f"test -e /dev/fd/{file.fileno()} || echo closed") == ["closed"]
        with pytest.raises(Fail, match="cannot be started"):
            run("{}", "paceq-no-such-command")
        assert len(os.listdir("/dev/fd")) == before


def test_cancelling_ends_the_children_too(tmp_path):
    pids = tmp_path / "pids"

    async def main():
        async with open_runner(spec(FAMILY)) as call:
            task = asyncio.create_task(call(str(pids)))
            await asyncio.to_thread(until, pids.exists)
            assert alive(pids) == 2
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            until(lambda: not alive(pids))

    asyncio.run(main())


WORKER = """
import asyncio, sys
from paceq_cli.builtin_jobs import spec_from_options
from paceq_cli.builtin_jobs.exec.command import open_runner

async def main():
    async with open_runner(spec_from_options(command=sys.argv[1])) as call:
        task = asyncio.create_task(call(sys.argv[2]))
        await asyncio.sleep(0)
        print(flush=True)
        await task

asyncio.run(main())
"""


def test_a_killed_worker_leaves_no_command_behind(tmp_path):
    pids = tmp_path / "pids"
    with subprocess.Popen([sys.executable, "-c", WORKER, FAMILY, pids], stdout=subprocess.PIPE) as worker:
        try:
            worker.stdout.readline()
            until(pids.exists)
            assert alive(pids) == 2
        finally:
            worker.kill()
    until(lambda: not alive(pids))
