import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from paceq.errors import StoreError
from paceq.store.connection.urls import connect
from paceq.store.local.keeper import LINGER
from paceq.store.local.server import find_directory, open_local
from servers import server_binary, wait_until


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working directory, with only the server under test on PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "redis-server").symlink_to(server_binary())
    (tmp_path / "project").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PACEQ_DIR", raising=False)
    monkeypatch.chdir(tmp_path / "project")
    return Path.cwd()


def opened(access):
    return closing(open_local(access))


def call(store, *command):
    with connect(store.url) as client:
        return client.execute_command(*command)


def server_id(store):
    return call(store, "INFO")["process_id"]


def kill_server(store):
    os.kill(server_id(store), signal.SIGKILL)
    wait_until(lambda: not answers(store))


def answers(store):
    try:
        return call(store, "PING")
    except Exception:
        return False


@contextmanager
def another_process(access):
    code = f"from paceq.store.local.server import open_local; open_local({access!r}); print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as process:
        assert process.stdout.readline(), process.stderr.read()
        yield process
        process.kill()


def fake_server(project, script):
    program = project.parent / "bin" / "redis-server"
    program.unlink()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)


def test_it_is_created_once_private_and_says_so(project, capfd):
    with opened("create") as store, opened("create"):
        assert store.directory == project / ".paceq"
        assert call(store, "INFO")["tcp_port"] == 0
        assert stat.S_IMODE(store.directory.stat().st_mode) == 0o700
        assert stat.S_IMODE((store.directory / "store" / "socket").stat().st_mode) == 0o600
        assert (store.directory / ".gitignore").read_text() == "*\n"
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert str(store.directory) in err


@pytest.mark.parametrize("access", ["guest", "existing"])
def test_only_some_may_create_it(project, access):
    with pytest.raises(StoreError, match="PACEQ_URL"):
        open_local(access)
    assert not list(project.iterdir())


def test_the_nearest_folder_upward_is_found_without_a_server(project, monkeypatch):
    directory = find_directory(create=True)
    (project / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    assert find_directory(create=False) == find_directory(create=True) == directory
    assert not (directory / "store").exists()


def test_a_guest_needs_a_worker_or_its_own_process():
    with another_process("create"), pytest.raises(StoreError, match="PACEQ_URL"):
        open_local("guest")
    with another_process("serve"), opened("guest") as guest:
        assert answers(guest)
    with opened("existing"), opened("guest") as guest:
        assert answers(guest)
    with pytest.raises(StoreError, match="PACEQ_URL"):
        open_local("guest")


def test_paceq_dir_invites_a_guest_and_hides_no_file_of_the_users_from_git(project, monkeypatch):
    (project / "geo.py").touch()
    monkeypatch.setenv("PACEQ_DIR", ".")
    with opened("guest") as guest:
        assert guest.directory == project
        assert answers(guest)
    assert not (project / ".gitignore").exists()


@pytest.mark.parametrize("name", ["deep" * 50, "a b?#%é"])
def test_any_working_directory_will_do(project, monkeypatch, name):
    (project / name).mkdir()
    monkeypatch.chdir(name)
    with opened("create") as store:
        assert call(store, "CONFIG GET", "dir") == {"dir": str(project / name / ".paceq" / "store")}


def test_starters_at_once_share_one_server():
    with ThreadPoolExecutor(6) as pool:
        stores = list(pool.map(open_local, ["create"] * 6))
    assert len({server_id(store) for store in stores}) == 1
    for store in stores:
        store.close()


def test_a_dead_server_comes_back_with_its_data():
    with opened("create") as store:
        call(store, "SET", "key", "kept")
        kill_server(store)
        store.ensure()
        assert call(store, "GET", "key") == b"kept"


def test_it_outlives_ctrl_c_and_stops_after_its_last_user():
    with another_process("create") as starter, opened("existing") as store, connect(store.url) as client:
        first = server_id(store)
        os.killpg(starter.pid, signal.SIGINT)
        starter.communicate()  # Returns only if the server holds none of the starter's pipes.
        client.set("key", "kept")
        assert client.blpop(["nothing"], LINGER + 0.5) is None
        assert server_id(store) == first
        with another_process("serve") as last:
            store.close()
            last.kill()
    wait_until(lambda: not answers(store))
    with opened("existing") as store:
        assert server_id(store) != first
        assert call(store, "GET", "key") == b"kept"


def test_a_failed_start_shows_the_last_line_of_the_log(project):
    fake_server(project, 'echo "Redis server v=7.0.0"; [ "$1" = --version ] || echo "No space left on device"')
    with pytest.raises(StoreError, match="did not start: No space left on device"):
        open_local("create")


def test_data_is_not_handed_to_a_server_that_cannot_read_it():
    with opened("create") as store:
        record = store.directory / "store" / "written-by"
        assert record.read_text().startswith(("Redis ", "Valkey "))
        record.write_text("Redis 99.0\n")
        kill_server(store)
        with pytest.raises(StoreError, match=r"written by Redis 99\.0"):
            store.ensure()


def test_offline_the_error_says_how_to_install_a_server(project, monkeypatch, capfd):
    fake_server(project, 'echo "Redis server v=6.2.0"')
    (project / "rattler.py").write_text("raise OSError('network is unreachable')")
    monkeypatch.setenv("PYTHONPATH", str(project))
    with pytest.raises(StoreError, match=r"network is unreachable.*apt install redis-server"):
        open_local("create")
    assert "fetching a Valkey server from conda-forge" in capfd.readouterr().err
