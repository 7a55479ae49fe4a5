"""`qrt verify` and `qrt db backup` on a read-only mount, which only these commands can see."""

import subprocess
import sys

import pytest

import queue_runtime as qr
from tests.support.cli import qrt
from tests.support.offline import offline

MOUNT = 'mount --bind disk disk && mount -o remount,bind,ro disk && exec "$@"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("read-only")
    (folder / "disk").mkdir()
    url = f"sqlite:///{folder}/disk/queues.db"
    with qr.sync.connect(url) as client:
        client.create_queue(qr.QueueDefinition("orders"))
    qrt("db", "backup", folder / "disk/backup.db", "--url", url)
    qrt("db", "backup", folder / "writable.db", "--url", url)
    return folder


def run(folder, *arguments):
    command = [sys.executable, "-m", "queue_runtime_broker.cli", *arguments]
    command = offline("sh", "-c", MOUNT, "sh", *command)
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("arguments", "file"),
    [(["verify"], "queues.db"), (["verify"], "backup.db"), (["db", "backup", "c.db"], "queues.db")],
)
def test_a_database_on_a_read_only_file_system_says_so_and_what_to_do(folder, arguments, file):
    done = run(folder, *arguments, "--url", f"sqlite:///disk/{file}")
    assert done.returncode == 1
    assert f"error: {folder}/disk/{file} is on a read-only file system" in done.stderr
    assert f"with {file}-wal if there is one" in done.stderr
    assert not list(folder.glob("c.db*"))


def test_a_backup_to_a_read_only_file_system_names_the_file_that_was_asked_for(folder):
    done = run(folder, "db", "backup", "disk/new.db", "--url", "sqlite:///writable.db")
    assert done.returncode == 1
    assert f"cannot write {folder}/disk/new.db: its folder is on a read-only file" in done.stderr
