import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def project(broker, tmp_path, monkeypatch):
    """Django can be set up only once a process, so the checks run in processes of their own."""
    shutil.copytree(Path(__file__).with_name("django_site"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")


def test_tasks_and_django_dramatiq_in_a_real_project(spawn):
    assert spawn("checks.py").wait(110) == 0


def test_every_accepted_task_runs_as_on_djangos_own_backend(spawn):
    assert spawn("-m", "pytest", "-q", "--tb=short", "cases.py").wait(110) == 0
