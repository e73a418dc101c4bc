"""This checkout beside other versions of paceq, in turns in one run: `python -m benchmarks.against VERSION...`.

A version is a commit, or the folder of another checkout. Each figure is a median, and its ratio to this checkout's.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import PACEQ, ROOT, daemon, store

PACKAGES = ["jobs", "worker", "cli", "dashboard"]
ROUNDS = int(os.environ.get("ROUNDS", 5))


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def turn():
    """Runs in a process of the version that is measured, beside its worker."""
    import paceq
    from benchmarks.work import echo, limited_echo

    def round_trip():
        time.sleep(0.003)
        return seconds(lambda: paceq.result(echo.send(1)))

    def run_three():
        command = [*PACEQ, "run", "benchmarks/plain.py:echo", "-q", "--restart"]
        subprocess.run(command, input=b"1\n2\n3\n", stdout=subprocess.DEVNULL, check=True)

    list(echo.map(range(2000)))
    figures = {
        "map, items/s": 60_000 / seconds(lambda: list(echo.map(range(60_000)))),
        "submit and collect, items/s": 60_000 / seconds(lambda: list(echo.submit(range(60_000)).values())),
        "map over 10 keys, items/s": 30_000 / seconds(lambda: list(limited_echo.map(range(30_000)))),
        "round trip, ms": 1000 * statistics.median(round_trip() for _ in range(200)),
        "sends/s": 3000 / seconds(lambda: [echo.send_with_options(args=(1,), delay=10**7) for _ in range(3000)]),
        "import, ms": 1000 * seconds(lambda: subprocess.run([sys.executable, "-c", "import paceq"], check=True)),
        "run of 3 items, ms": 1000 * min(seconds(run_three) for _ in range(2)),
    }
    print(json.dumps(figures))


def folder_of(version, scratch):
    if Path(version).is_dir():
        return Path(version).resolve()
    folder = Path(tempfile.mkdtemp(dir=scratch))
    archive = subprocess.check_output(["git", "archive", version, *PACKAGES], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def measure(folder, scratch):
    with store() as server:
        os.environ["PYTHONPATH"] = os.pathsep.join(str(folder / package) for package in PACKAGES)
        os.environ["PACEQ_DIR"] = tempfile.mkdtemp(dir=scratch)
        with daemon(server, "benchmarks.work"):
            command = [sys.executable, "-c", "from benchmarks.against import turn; turn()"]
            return json.loads(subprocess.check_output(command, cwd=ROOT))


def main(versions):
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"here": ROOT} | {version: folder_of(version, scratch) for version in versions}
        rounds = [{name: measure(folder, scratch) for name, folder in folders.items()} for _ in range(ROUNDS)]
    print(f"| | {' | '.join(folders)} |\n{'|---' * (len(folders) + 1)}|")
    for figure in rounds[0]["here"]:
        medians = [statistics.median(each[name][figure] for each in rounds) for name in folders]
        cells = [f"{median:,.{2 if median < 100 else 0}f} ({median / medians[0]:.2f})" for median in medians]
        print(f"| {figure} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
