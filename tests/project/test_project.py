"""The project as a whole: what it loads, its public names, and what it installs as."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import yaml

import paceq
from servers import Server, free_port, wait_until

ROOT = Path(__file__).parents[2]


def test_a_producer_loads_nothing_that_it_does_not_use():
    code = "import sys, paceq; paceq.job(print); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "paceq.broker" in loaded
    assert not loaded & {"paceq_worker", "paceq_cli", "click", "rich", "aiohttp", "cronsim", "rattler"}


def test_every_public_name_is_explained_and_in_the_reference():
    reference = (ROOT / "docs/python.md").read_text()
    for name in paceq.__all__:
        assert getattr(paceq, name).__doc__, name
        # The name must open a piece of code, since words such as "job" and "Error" are all over the page.
        assert re.search(rf"`(with |raise |@)?(paceq\.)?{name}[`(]", reference), name


def test_the_wheel_runs_a_batch_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    for name in ("geo.py", "addresses.csv"):
        shutil.copy(ROOT / "examples" / name, tmp_path)

    # The unpacked wheel comes before the checkout, which this environment also has.
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "import paceq; print(paceq.__file__)"]
    assert str(tmp_path) in subprocess.check_output(where, env=environment, text=True)
    command = "-m paceq_cli run geo.py:lookup addresses.csv --column address -j 20 --rate 50/s --first 5 -o out.jsonl"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, env=environment, check=True)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(line["index"], line["ok"]) for line in lines] == [(n, True) for n in range(5)]
    assert (tmp_path / "site/paceq/py.typed").exists()
    assert list((tmp_path / "site/paceq_dashboard").rglob("*.html"))


def test_the_commands_of_compose_work_natively(tmp_path, spawn):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    ports = {"8080": str(free_port()), "8765": str(free_port()), "0.0.0.0": "127.0.0.1"}

    def local(words):
        """The same words, on loopback and on ports that are free here."""
        text = json.dumps(words)
        for theirs, ours in ports.items():
            text = text.replace(theirs, ours)
        return json.loads(text)

    with Server(tmp_path, *services["redis"]["command"][1:]) as server:
        environment = os.environ | {"PACEQ_URL": server.url, "PACEQ_DASHBOARD_PASSWORD": "a long password"}
        script = Path(sysconfig.get_path("scripts"), "paceq")
        for name in ("worker", "dashboard"):
            spawn(script, *local(services[name]["command"])[1:], cwd=ROOT, env=environment)
        for name in ("worker", "dashboard"):
            check = [sys.executable, *local(services[name]["healthcheck"]["test"])[2:]]
            wait_until(lambda check=check: subprocess.run(check, capture_output=True).returncode == 0)
        submit = [script, "submit", "examples/geo.py:lookup", "--wait", "--format", "values"]
        assert subprocess.check_output(submit, input=b"Kyiv", cwd=ROOT, env=environment) == b"[50.45,30.52]\n"
