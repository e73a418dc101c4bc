"""This checkout beside other versions of paceq, in turns in one run: `python -m benchmarks.against VERSION...`.

A version is a commit, or the folder of another checkout. Each figure is a median, and its ratio to this checkout's.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, daemon, store

PACKAGES = ["jobs", "worker", "cli", "dashboard"]
ROUNDS = int(os.environ.get("ROUNDS", 5))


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
            command = [sys.executable, "-m", "benchmarks.turn"]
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
