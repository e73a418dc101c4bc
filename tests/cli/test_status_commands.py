"""status, failed, limit and queue."""

import json
import subprocess

import pytest
from click.testing import CliRunner

import paceq
from paceq_cli.main import main

NASTY = "[red]x\x1b]0;title\x07\x9b2J"


@pytest.fixture
def cli(broker, spawn):
    """In a process of its own if `apart`, since a command closes the broker that a worker here would share."""

    def cli(*words, status=0, apart=False):
        if apart:
            process = spawn("-m", "paceq_cli", *words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            output, code = process.stdout.read(), process.wait()
        else:
            result = CliRunner().invoke(main, words, color=True, catch_exceptions=False)
            output, code = result.output, result.exit_code
        assert code == status, output
        return output

    return cli


def test_status_says_what_waits_and_hides_the_password(cli, server, monkeypatch):
    batch = paceq.job(lambda item: item, actor_name="work", rate="5/s").submit(range(1200), name="rows")
    assert "0/1,200" in (text := cli("status")) and "waiting: no worker is running" in text and "5/s" in text
    assert json.loads(cli("status", "--json"))["batches"][0]["reasons"][0]["kind"] == "no_worker"
    assert json.loads(cli("status", batch.id, "--json"))["total"] == 1200
    assert "no batch or job has the id 'nope'" in cli("status", "nope", status=2)
    # The default user has no password, and so takes any.
    text = cli("status", "--url", server.url.replace("//", "//default:hunter2@"), apart=True)
    assert "default:***@" in text and "hunter2" not in text


def test_failures_stay_text(cli):
    @paceq.job(actor_name="work")
    def work(text):
        raise paceq.Fail(text)

    id, batch = work.send(NASTY).message_id, work.submit([NASTY])
    with paceq.Worker():
        work.broker.join("default")
    for words in (["failed", "list"], ["status", id], ["status", batch.id, "--live"], ["failed", "list", "--json"]):
        text = cli(*words)
        assert "[red]x" in text and not {"\x07", "\x9b"} & set(text) and "\x1b]" not in text
    assert "raise paceq.Fail(text)" in cli("failed", "list", "--actor", "work", "--since", "1h")
    assert json.loads(cli("status", id, "--json"))["error"]["message"] == NASTY
    assert "--since 'soon' is not a time" in cli("failed", "list", "--since", "soon", status=2)
    assert cli("failed", "delete", "--actor", "other") == "Deleted 0 failed jobs.\n"
    assert cli("failed", "retry") == "Queued 1 failed job.\n"
    assert paceq.status(id).state == "waiting"


def test_a_password_in_an_error_is_hidden(cli):
    @paceq.job
    def work(url):
        raise paceq.Fail(url)

    url = "postgres://app:hunter2@db/x"
    id, batch = work.send(url).message_id, work.submit([" " * 170 + url])  # where its row is cut
    with paceq.Worker():
        work.broker.join("default")
    for words in (["failed", "list"], ["failed", "list", "--json"], ["status", id], ["status", batch.id]):
        text = cli(*words)
        assert "app:***" in text and "app:h" not in text


def test_limit_and_queue_commands_act_on_queued_jobs(cli):
    batch = paceq.job(lambda item: item, limits=[paceq.Limit("calls", rate="1/h")]).submit(range(5))
    cli("queue", "pause", "default")
    cli("limit", "pause", "calls")
    assert "the code says 1/h" in cli("limit", "set", "calls", "--rate", "1000/s")
    cli("queue", "resume", "default")
    with paceq.Worker():
        assert "limit 'calls' is paused" in batch.status().waiting_for
        cli("limit", "resume", "calls", apart=True)
        assert list(batch.values()) == [0, 1, 2, 3, 4]
    assert json.loads(cli("limit", "list", "--json"))["bounds"]["rate"] == "1000/s"
    cli("limit", "reset", "calls")
    assert "declares a limit" in cli("limit", "list")


def test_likely_mistakes_are_pointed_out(cli):
    paceq.job(lambda: None, limits=[paceq.Limit("llm-calls", rate="1/h")]).send()
    assert "declares limit 'llm-call'. Did you mean 'llm-calls'?" in cli("limit", "set", "llm-call", "-j", "2")
    assert "has no keys" in cli("limit", "pause", "llm-calls", "--key", "acme", status=2)
    assert "--rate '5 per' is not a rate" in cli("limit", "set", "llm-calls", "--rate", "5 per", status=2)
    assert "nothing to set" in cli("limit", "set", "llm-calls", status=2)
    assert "uses queue 'defualt'. Queues in use: 'default'" in cli("queue", "pause", "defualt")
