"""`qrt serve` and `qrt env` as a user runs them."""

import asyncio
import itertools
import shlex
import socket
import subprocess

import pytest

import queue_runtime as qr
from queue_runtime_broker.cli.commands.serve import _shown
from queue_runtime_broker.frontends.common.access import Key
from tests.support.cli import qrt, refusal
from tests.support.native import call, load_of, until
from tests.support.server import ServerProcess, ServerThread
from tests.support.sqs_frontend import eventually


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_sigterm_ends_long_polls_and_answers_every_commit(tmp_path):
    key = Key("root", "it's/s3cret")
    environment = {"QUEUE_RUNTIME_KEY": f"{key.name}:{key.secret}", "QUEUE_RUNTIME_PROT": "1"}
    config = "[queues.busy]\n[queues.quiet]"
    with ServerProcess(tmp_path, config=config, env=environment) as server:
        acknowledged, numbers = set(), itertools.count()

        async def keep_sending(queue):
            with pytest.raises(qr.ConnectionFailed):
                for number in numbers:
                    await queue.send(qr.Message(str(number)))
                    acknowledged.add(number)

        options = {"retry": False, "circuit_breaker": False}
        async with qr.connect(server.url_for(key), **options) as client:
            poll = asyncio.create_task(client.queue("quiet").receive(wait=600))
            senders = asyncio.gather(*(keep_sending(client.queue("busy")) for _ in range(8)))
            await until(lambda: len(acknowledged) > 50)
            assert await asyncio.to_thread(server.stop) == 0
            await senders
            with pytest.raises(qr.ConnectionFailed, match="shutting down"):
                await poll
            assert "did you mean QUEUE_RUNTIME_PORT?" in server.output
            for unwanted in ("s3cret", "Traceback", "shutdown_timeout"):
                assert unwanted not in server.output

            await asyncio.to_thread(server.start)
            assert (await client.queue("busy").stats()).active == len(acknowledged)


async def test_shutdown_answers_an_http_long_poll_and_waits_for_no_idle_connection(caplog):
    with ServerThread(config={"queues": {"q": {}}, "shutdown_timeout": 80}) as server:
        arguments = (server, "POST", "/v1/queues/q/receive?wait=600")
        poll = asyncio.create_task(asyncio.to_thread(call, *arguments))
        with socket.create_connection(("127.0.0.1", server.port)) as idle:
            idle.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
            await until(lambda: load_of(server).long_polls.used == 1)
            await asyncio.to_thread(server.stop)
        assert (await poll).json == {"messages": []}
    assert "shutdown_timeout" not in caplog.text


def test_declared_queues_follow_the_configuration_and_others_stay(tmp_path):
    def started(queues):
        return ServerThread(database=f"sqlite:///{tmp_path}/q.db", config={"queues": queues})

    with started({"a": {"ttl": 5}, "b": {}}) as server:
        call(server, "POST", "/v1/queues/a/send?delay=1h", b"kept")
    with started({"a": {"lock_duration": 9}}) as server:
        a, b = call(server, "GET", "/v1/queues").json["queues"]
        assert (a["lock_duration"], a["ttl"], b["name"]) == (9, None, "b")
        assert call(server, "GET", "/v1/queues/a/stats").json["scheduled"] == 1
    with pytest.raises(qr.PermanentError, match=r"queues\.a: .*session"):
        started({"a": {"sessions": True}}).start()


def test_history_and_cache_settings_reach_the_engine():
    config = {"history": {"max_age": "1h", "max_bytes": "5MB"}, "cache": {"max_bytes": "1KiB"}}
    with ServerThread(config=config) as server:
        options = server.context.engine.options
    assert (options.history_seconds, options.history_bytes) == (3600, 5_000_000)
    assert options.body_cache_bytes == 1024


def test_what_keeps_the_server_from_starting_is_named_in_one_line(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, and long enough to tell" * 9)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        unreachable = f"postgresql://u:hunter2@127.0.0.1:{port}/db"
        line = refusal("serve", "--port", 0, "--database", unreachable)
        assert str(port) in line and "hunter2" not in line
        held.listen()
        assert f"port {port} on 127.0.0.1 is already in use" in refusal("serve", "--port", port)
    for arguments, saying in [
        (["--host", "0.0.0.0"], "--insecure"),
        (["--database", "sqlite:///notes.txt"], "notes.txt"),
        (["--database", "mysql://x"], "postgresql://"),
        (["--data-dir", "notes.txt"], "cannot make the data folder"),
        (["--config", "missing.toml"], "cannot read missing.toml"),
    ]:
        assert saying in refusal("serve", "--port", 0, *arguments)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:hunter2@db/queues",
        "postgresql://db/queues?password=hunter2",
        "postgresql://db/queues?password=a@hunter2",
    ],
)
def test_the_banner_hides_the_database_password(url):
    assert "hunter2" not in _shown(url)


def test_env_finds_the_running_server_and_a_shell_can_evaluate_it(tmp_path, monkeypatch):
    key = "root:it's$odd"
    environment = {"QUEUE_RUNTIME_KEY": key, "QUEUE_RUNTIME_TLS_REQUIRE": "1"}
    with ServerProcess(tmp_path, database="memory://", env=environment) as server:
        assert "needs a key" in qrt("env").errors
        monkeypatch.setenv("QUEUE_RUNTIME_KEY", key)
        (variables,) = qrt("env", "--json").json
        script = f"eval {shlex.quote(qrt('env').text)}; env -0"
        exported = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
        assert {f"{name}={value}" for name, value in variables.items()} <= set(exported.split("\0"))
        assert variables["QUEUE_RUNTIME_URL"].endswith(f"@127.0.0.1:{server.port}")
        for name in ("QUEUE_RUNTIME_URL", "QUEUE_RUNTIME_CA_FILE"):
            monkeypatch.setenv(name, variables[name])
        qrt("queue", "create", "over-tls")
    assert not (server.data_dir / "server.json").exists()


def test_env_asks_which_key_and_takes_an_address(tmp_path):
    keys = "".join(f'[keys.{name}]\nsecret = "{name}1"\nrights = ["send"]\n' for name in "ab")
    (tmp_path / "qrt.toml").write_text(keys)
    command = ["env", "--config", "qrt.toml", "--url", "https://queues.example"]
    assert "--key: a, b" in refusal(*command)
    assert "no key is called 'c'" in refusal(*command, "--key", "c")
    assert "--url must" in refusal("env", "--url", "queues.example")
    lines = qrt(*command, "--key", "b", "--shell", "dotenv").text.splitlines()
    assert "QUEUE_RUNTIME_URL=https://b:b1@queues.example:443" in lines


def test_a_database_that_turns_read_only_is_a_503_until_it_can_be_written(
    postgres_server, postgres_url
):
    def set_read_only(value):
        name = postgres_url.rpartition("/")[2]
        postgres_server.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = {value}")
        postgres_server.sql(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
            f"WHERE datname = '{name}'"
        )

    with ServerThread(database=postgres_url) as server:
        call(server, "PUT", "/v1/queues/q")
        set_read_only("on")
        native = call(server, "POST", "/v1/queues/q/send", b"x")
        assert (native.status, "read-only" in native.json["message"]) == (503, True)
        sqs = {"X-Amz-Target": "AmazonSQS.SendMessage"}
        message = {"QueueUrl": "q", "MessageBody": "x"}
        assert call(server, "POST", "/", message, headers=sqs).status == 503
        assert call(server, "GET", "/readyz").status == 503
        set_read_only("off")
        eventually(lambda: call(server, "POST", "/v1/queues/q/send", b"x").status == 200)
        assert call(server, "GET", "/v1/queues/q/stats").json["active"] == 1
