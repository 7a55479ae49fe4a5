"""What a newcomer does in the first minutes: find the server, mistype a queue, follow advice."""

import json
import logging
import shlex
import socket
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

import queue_runtime as qr
from queue_runtime._support.sdks import install_command
from queue_runtime_broker.cli.commands.serve import print_banner
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.server.records import remove_server_record, write_server_record
from tests.support.amqp import RawClient, Refused, message
from tests.support.cli import qrt, refusal
from tests.support.documents import ROOT
from tests.support.native import call
from tests.support.server import ServerProcess, ServerThread


@pytest.fixture
def unanswered_port(tmp_path, monkeypatch):
    """The configured port is held and refuses connections, so no other server can be found."""
    monkeypatch.chdir(tmp_path)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("QUEUE_RUNTIME_PORT", str(held.getsockname()[1]))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def server():
    with ServerThread(config={"queues": {"orders": {}}}) as server:
        yield server


def found_url():
    return qrt("env", "--json", "--wait", 0).json[0]["AWS_ENDPOINT_URL"]


def test_env_waits_for_a_server_that_is_starting(unanswered_port, tmp_path):
    server = ServerProcess(tmp_path, database="memory://")
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(server.start)
        try:
            (variables,) = qrt("env", "--json", "--wait", 90).json
        finally:
            starting.result().kill()
    assert variables["AWS_ENDPOINT_URL"] == server.url
    assert variables["NODE_EXTRA_CA_CERTS"] == server.ca_file


def test_env_warns_when_no_server_comes(unanswered_port):
    assert f"nothing is listening on http://127.0.0.1:{unanswered_port}" in (
        qrt("env", "--wait", "100ms").errors
    )


@pytest.mark.parametrize("killed", [False, True])
def test_env_finds_the_server_that_is_left_of_two(unanswered_port, tmp_path, killed):
    config = {"data_dir": str(tmp_path / "qrt-data")}
    with ServerThread(config=config) as first:
        write_server_record(first.settings, first.context.endpoint)
        with ServerThread(config=config) as second:
            write_server_record(second.settings, second.context.endpoint)
            assert found_url() == second.url
        if not killed:
            remove_server_record(second.settings, second.context.endpoint)
            assert json.loads((first.data_dir / "server.json").read_text())["port"] == first.port
        assert found_url() == first.url


def test_the_banner_has_a_hint_for_powershell(server, capfd):
    print_banner(server.settings, server.server, {"--data-dir": r"C:\Zoe's data"})
    hint = (
        r"qrt env --shell powershell --data-dir 'C:\Zoe''s data' | Out-String | Invoke-Expression"
    )
    assert hint in capfd.readouterr().out


def test_relaxed_durability_is_in_the_banner_and_survives_a_kill(tmp_path):
    arguments = ["--durability", "relaxed"]
    with ServerProcess(tmp_path, config="[queues.q]", arguments=arguments) as server:
        assert call(server, "POST", "/v1/queues/q/send", b"kept").status == 200
        server.kill()
        assert "relaxed: a power cut" in server.output
    with ServerThread(config={"database": None, "data_dir": str(server.data_dir)}) as again:
        assert call(again, "GET", "/v1/queues/q/stats").json["active"] == 1


@pytest.mark.parametrize(("config", "synchronous"), [({}, 2), ({"durability": "relaxed"}, 1)])
def test_only_relaxed_durability_stops_syncing_each_commit(tmp_path, config, synchronous):
    with ServerThread(database=f"sqlite:///{tmp_path}/q.db", config=config) as server:
        handle = server.context.engine.store._writer.handle
        assert handle.execute("PRAGMA synchronous") == [(synchronous,)]


def test_relaxed_durability_is_refused_on_postgresql(unanswered_port):
    url = f"postgresql://127.0.0.1:{unanswered_port}/queues"
    line = refusal("serve", "--port", 0, "--durability", "relaxed", "--database", url)
    assert "only for SQLite" in line


@pytest.fixture
def requests(caplog):
    caplog.set_level(logging.DEBUG, "queue_runtime.requests")
    return caplog


def test_an_sqs_call_is_logged_with_its_queue_and_without_its_body(server, requests):
    for name in ("orders", "ordres\n"):
        message = {"QueueUrl": f"{server.url}/000000000000/{name}", "MessageBody": "private"}
        call(server, "POST", "/", message, headers={"X-Amz-Target": "AmazonSQS.SendMessage"})
    assert "sqs SendMessage orders: ok" in requests.messages
    assert r"sqs SendMessage ordres\n: AWS.SimpleQueueService.NonExistentQueue" in requests.messages
    assert "private" not in requests.text


def test_an_http_call_is_logged_without_its_query(server, requests):
    call(server, "POST", "/v1/queues/ordres/send?message_id=private", b"x")
    assert "http POST /v1/queues/ordres/send: 404" in requests.text
    assert "private" not in requests.text


def test_amqp_calls_are_logged_without_their_bodies_or_tokens(server, requests):
    with RawClient(server.port) as raw:
        raw.put_token("private")
        for address in ("ordres\n", "orders/$other"):
            with pytest.raises(Refused):
                raw.sender(address)
        raw.send(raw.sender("orders"), message(b"private"))
        for transfer, _ in raw.drain(raw.receiver("orders")):
            raw.settle(transfer, p.Accepted())
        with pytest.raises(Refused):
            raw.manage("orders", "get-session-state", session_id="private")
    assert set(requests.messages) >= {
        "amqp put-token $cbs: ok",
        r"amqp attach ordres\n: amqp:not-found",
        "amqp attach orders/$other: amqp:not-allowed",
        *(f"amqp {operation} orders: ok" for operation in ("attach", "send", "receive", "settle")),
        "amqp get-session-state orders/$management: com.microsoft:session-lock-lost",
    }
    assert "private" not in requests.text


async def test_a_native_call_is_logged_with_its_queue(server, requests):
    async with qr.connect(server.url) as client:
        with pytest.raises(qr.QueueNotFound):
            await client.queue("ordres").stats()
    assert "native stats ordres: QueueNotFound" in requests.messages


@pytest.mark.parametrize("extra", ["aws", "azure"])
def test_the_advised_command_installs_what_the_extra_does(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["optional-dependencies"][extra]
    assert shlex.split(install_command(extra)) == ["pip", "install", *wanted]
