"""The examples, and a pre-forking server, over real HTTP."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import paceq
from servers import HOST, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def serve(spawn):
    """Starts a server on a socket that listens already, so requests wait for it. `{}` stands for its descriptor."""
    with socket.create_server((HOST, 0)) as listener:
        address = f"http://{HOST}:{listener.getsockname()[1]}"
        with httpx.Client(base_url=address, timeout=90, trust_env=False) as client:

            def serve(command, **options):
                spawn("-m", *command.format(listener.fileno()).split(), pass_fds=[listener.fileno()], **options)
                return client

            yield serve


@pytest.mark.parametrize("command", ["uvicorn --fd {} fastapi_app:app", "gunicorn --bind fd://{} flask_app:app"])
def test_an_example_enqueues_reports_progress_and_returns_the_result(broker, serve, monkeypatch, command):
    monkeypatch.syspath_prepend(EXAMPLES)
    from reports import build_report

    broker.declare_actor(build_report)
    client = serve(command, cwd=EXAMPLES)
    short, long = (client.post("/reports", params={"pages": pages}).json()["id"] for pages in (2, 1000))
    assert client.post("/reports?pages=2").json()["id"] == short
    assert client.post("/reports?pages=many").status_code == 422
    assert client.get(f"/reports/{short}").json()["state"] == "waiting"
    assert client.get("/reports/nonsense").status_code == client.get("/reports/nonsense/result").status_code == 404

    with paceq.Worker():
        assert client.get(f"/reports/{short}/result").json() == {"pages": 2}
        progress = wait_until(lambda: client.get(f"/reports/{long}").json()["progress"])
        assert 0 < progress["done"] < progress["total"] == 1000
        paceq.cancel(long)
        assert client.get(f"/reports/{long}/result").json() == {"error": "JobFailed"}


PREFORKED = """
import os, paceq

echo = paceq.job(lambda text: text, actor_name="echo")
assert paceq.result(echo.send("before the fork")) == "before the fork"

def app(request, respond):
    text = request["QUERY_STRING"]
    answers = paceq.result(echo.send(text), timeout=60), *echo.map([text])
    respond("200 OK", [("Connection", "close")])
    return [" ".join(answers).encode()]
"""


def test_a_server_that_forks_after_a_send_mixes_no_replies(broker, serve, tmp_path):
    (tmp_path / "preforked.py").write_text(PREFORKED)
    paceq.job(lambda text: text, actor_name="echo")
    with paceq.Worker(), ThreadPoolExecutor(6) as pool:
        client = serve("gunicorn --preload --workers 3 --bind fd://{} preforked:app")
        replies = list(pool.map(lambda number: client.get(f"/?{number}").text, range(60)))
    assert replies == [f"{number} {number}" for number in range(60)]
