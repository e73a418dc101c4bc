"""The examples, run as their own instructions say."""

import csv
import json
import subprocess
from pathlib import Path

import pytest
import requests
from examples.service import llm_api

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def python(spawn):
    def python(*arguments):
        process = spawn(*arguments, stdout=subprocess.PIPE)
        output = process.stdout.read()
        assert process.wait() == 0
        return output

    return python


def test_geo(broker, python, tmp_path):
    options = ["--column", "address", "-j", "20", "--rate", "50/s", "-o", "located.csv"]
    python("-m", "paceq_cli", "run", f"{EXAMPLES}/geo.py:lookup", EXAMPLES / "addresses.csv", *options)
    rows = list(csv.DictReader((tmp_path / "located.csv").read_text("utf-8-sig").splitlines()))
    assert [row["id"] for row in rows] == [str(number) for number in range(1, 61)]
    assert rows[0]["address"].endswith("Kyiv") and json.loads(rows[0]["value"]) == [50.45, 30.52]


def test_ten_at_a_time(broker, python):
    assert json.loads(python(EXAMPLES / "ten_at_a_time.py")) == [number**2 for number in range(25)]


def test_summarize_stays_inside_the_budgets(broker, python, tmp_path, monkeypatch):
    documents = [json.loads(line) for line in (EXAMPLES / "documents.jsonl").read_text().splitlines()]
    # Twice a second's tokens, which the service would refuse if they came unpaced.
    documents = [{**doc, "text": doc["text"] * 20} for doc in documents] * 4
    (tmp_path / "documents.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in documents))
    with llm_api() as service:
        monkeypatch.setenv("LLM_URL", service.url)
        job = f"{EXAMPLES}/summarize.py:summarize"
        lines = python("-m", "paceq_cli", "run", job, "documents.jsonl").splitlines()
        assert [json.loads(line)["value"] for line in lines] == [doc["text"].partition(". ")[0] for doc in documents]
        assert sum(call.refused for call in service.calls) <= 2  # a stalled machine can bunch calls on their way

        monkeypatch.setenv("no_proxy", "*")
        assert requests.post(f"{service.url}/summarize", json={"text": "word" * 10_001}).status_code == 429


def test_demo(python):
    assert "in input order   150 of 150" in python(EXAMPLES / "demo.py")
