"""Fixtures with which the driver calls the Lua of the last release."""

import io
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from paceq.store import scripts

RELEASE = "692fd1e"


@pytest.fixture(scope="session")
def released_lua(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "archive", f"{RELEASE}:jobs/paceq/store/lua"], cwd=Path(__file__).parents[1], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(driver, released_lua):
    """Inside this context, the driver's calls run the Lua of the last release."""

    def forget():
        for cached in vars(scripts).values():
            getattr(cached, "cache_clear", lambda: None)()

    @contextmanager
    def released():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scripts, "_FOLDER", released_lua)
            forget()
            try:
                yield
            finally:
                forget()

    return released
