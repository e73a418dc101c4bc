"""`paceq submit`, `results`, `cancel`, `retry` and `delete`."""

import pytest

import paceq as library
from commands import Shell, finish
from servers import wait_until


@pytest.fixture
def paceq(broker, spawn, tmp_path):
    return Shell(spawn, tmp_path)


def test_a_batch_from_submit_to_delete(paceq):
    paceq.write("a", "bad", "c")
    for _ in range(2):
        assert paceq("submit", "geo.py:work", "in.txt", "--name", "nightly")[:2] == (0, "nightly\n")
    early = paceq("results", "nightly", "--no-wait")
    assert (early.status, early.out) == (1, "")
    assert "3 not finished" in early.err

    paceq.start("worker", "geo.py:work", "--processes", "1")
    done = paceq("results", "nightly")
    assert (done.status, done.values) == (1, ["A", "Fail", "C"])
    assert "paceq retry nightly" in done.err
    assert [row["index"] for row in paceq("results", "nightly", "--failed").rows] == [1]

    paceq.touch("mended")
    assert "queued 1 item again" in paceq("retry", "nightly").err
    assert paceq("results", "nightly", "--format", "values")[:2] == (0, "A\nBAD\nC\n")
    assert paceq("submit", "geo:work", "--wait", "--first", "1", input="x\ny\n").values == ["X"]
    assert paceq.calls == ["a", "bad", "bad", "c", "x"]

    assert paceq("delete", "nightly").status == 0
    gone = paceq("results", "nightly")
    assert (gone.status, gone.err) == (2, "paceq: batch 'nightly' has expired or was deleted\n")


def test_a_bad_line_in_a_pipe_never_passes_for_a_whole_batch(paceq):
    done = paceq("submit", "geo.py:work", "--input-format", "jsonl", "--name", "half", input='"a"\n{\n')
    assert (done.status, done.out) == (2, "")
    assert "cancelled 1 item" in paceq("cancel", "half").err
    done = paceq("results", "half")
    assert done.status == 1
    assert "stopped after 1 items" in done.err


def test_a_single_job_is_controlled_by_its_id(paceq):
    job_id = library.job(len, actor_name="len").send("a").message_id
    assert "cancelled 1 job" in paceq("cancel", job_id).err
    assert library.status(job_id).state == "cancelled"
    unknown = paceq("retry", "nothing")
    assert unknown.status == 2
    assert "no batch, run or job has the id 'nothing'" in unknown.err


def test_a_run_is_followed_and_cancelled_from_another_terminal(paceq):
    paceq.write("a", "hold", "c")
    running = paceq.start("run", "geo.py:work", "in.txt", "-j", "1")
    wait_until(lambda: "hold" in paceq.calls)
    following = paceq.start("results", paceq.journal.stem)
    assert '"A"' in following.stdout.readline()
    assert paceq("cancel", paceq.journal.stem).status == 0
    done = finish(running)
    assert (done.status, done.values) == (1, ["A", "Cancelled", "Cancelled"])
    assert "2 not finished" in finish(following).err
