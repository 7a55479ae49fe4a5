"""A SQLite database on a small disk of its own."""

import json
import shutil
import time
from urllib.request import urlopen

import pytest

import queue_runtime as qr
from tests.faults.real.disk import SmallDisk
from tests.support.cli import qrt
from tests.support.server import PATIENCE, ServerThread

MIB = 2**20
BODY = bytes(MIB // 2)


@pytest.fixture
def disk():
    with SmallDisk(size=48 * MIB) as disk:
        if not disk.mounted:
            pytest.skip("this user may not mount a tmpfs")
        disk.url = f"sqlite:///{disk.folder}/queues.db"
        yield disk


def fill(client, name="q"):
    """Sends until the broker refuses, and returns how many it took."""
    client.create_queue(qr.QueueDefinition(name))
    for sent in range(200):
        try:
            client.queue(name).send(BODY)
        except qr.QueueFull as error:
            assert "disk" in str(error)
            return sent
    raise AssertionError("no send was refused")


def drain(queue):
    count = 0
    while messages := queue.receive():
        queue.complete(*messages)
        count += 1
    return count


def get(server, path):
    with urlopen(server.url + path) as response:
        return response.read().decode()


def test_sends_are_refused_while_a_reserve_is_left_and_health_says_so(disk):
    with ServerThread(database=disk.url) as server, qr.sync.connect(server.url) as client:
        assert client.health().healthy
        assert fill(client) > 60
        health = client.health()
        assert not health.healthy and "disk" in health.error
        assert json.loads(get(server, "/readyz")) == {"status": "the disk is full"}
        assert "queue_runtime_server_disk_full 1.0" in get(server, "/metrics")
        assert shutil.disk_usage(disk.folder).free > MIB


def test_refused_sends_do_not_stop_the_same_client_from_receiving(disk):
    with qr.sync.connect(disk.url) as client:
        sent, refused_in_a_row = fill(client), 0
        # Early pruning may make room for a send at any moment. The small disk bounds how often.
        while refused_in_a_row < 10:
            try:
                client.queue("q").send(BODY * 2)
                sent, refused_in_a_row = sent + 1, 0
            except qr.QueueFull:
                refused_in_a_row += 1
        assert drain(client.queue("q")) == sent


def test_session_state_is_refused_too_but_can_be_cleared(disk):
    with qr.sync.connect(disk.url) as client:
        client.create_queue(qr.QueueDefinition("s", sessions=True))
        fill(client)
        with client.queue("s").accept_session("a") as session:
            with pytest.raises(qr.QueueFull, match="disk"):
                session.set_state(bytes(1000))
            session.set_state(None)


def test_draining_a_server_makes_room_although_the_history_is_young(disk):
    with ServerThread(database=disk.url) as server, qr.sync.connect(server.url) as client:
        assert fill(client) == drain(client.queue("q"))
        deadline = time.monotonic() + PATIENCE
        while not client.health().healthy:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        client.queue("q").send(BODY)


@pytest.mark.parametrize("command", [("queue", "purge"), ("queue", "delete")])
def test_one_command_frees_a_full_disk_for_as_much_again(disk, command):
    with qr.sync.connect(disk.url) as client:
        sent = fill(client)
    qrt(*command, "q", "--yes", "--url", disk.url)
    with qr.sync.connect(disk.url) as client:
        assert fill(client, "again") >= sent - 4
    qrt("verify", "--url", disk.url)
