import asyncio
import ssl
import subprocess
import sys
import traceback

import pytest

import queue_runtime as qr
from queue_runtime._client import connection
from queue_runtime._client.options import resolve
from tests.support.moto import sqs_url

AZURE = "Endpoint=sb://ns.example/;SharedAccessKeyName=n;SharedAccessKey=hunter2?timeout=3"


async def test_connect_can_be_awaited_entered_or_run_as_a_task():
    for client in (
        await qr.connect("memory://"),
        await asyncio.create_task(qr.connect("memory://")),
    ):
        assert await client.list_queues() == []
        await client.close()
        await client.close()
    async with qr.connect("memory://") as client:
        queue = client.queue("jobs")
    with pytest.raises(qr.InvalidArgument, match="closed"):
        await queue.send("late")


async def test_a_client_refuses_another_event_loop(queue_client):
    with pytest.raises(qr.InvalidArgument, match="another event loop"):
        await asyncio.to_thread(asyncio.run, queue_client.list_queues())


def test_arguments_beat_the_url_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("QUEUE_RUNTIME_URL", "http://h?prefix=url-&timeout=7")
    monkeypatch.setenv("QUEUE_RUNTIME_PREFIX", "env-")
    monkeypatch.setenv("QUEUE_RUNTIME_TIMEOUT", "9")
    monkeypatch.setenv("QUEUE_RUNTIME_RETRY_MAX_ATTEMPTS", "2")
    options = resolve(None, timeout=3)
    assert (options.url, options.prefix, options.retry.max_attempts) == ("http://h", "url-", 2)
    assert (options.provider.operation_timeout, options.provider.connect_timeout) == (3, 3)


def test_the_provider_sees_only_its_own_parameters_spelled_as_they_were():
    options = resolve(
        "sqs://r?circuit_timeout=2&endpoint=http%3A//h:1&state=sqlite:///a%20b.db&verify_tls=no"
    )
    assert options.url == "sqs://r?endpoint=http%3A//h:1"
    assert options.state == "sqlite:///a b.db"
    assert options.circuit_breaker.timeout == 2
    assert options.provider.verify_tls is False


def test_postgresql_gets_the_connect_timeout_in_libpqs_spelling():
    assert resolve("postgresql://h/d", connect_timeout=2.5).url.endswith("d?connect_timeout=3")
    assert resolve("postgresql://h/d?connect_timeout=0").url == "postgresql://h/d"


def test_a_connection_string_goes_to_service_bus_untouched():
    options = resolve(AZURE)
    assert (options.scheme, options.url) == ("servicebus", AZURE)
    assert "hunter2" not in repr(options)


def test_retries_and_the_breaker_can_be_turned_off():
    assert resolve("memory://", retry=False).retry.max_attempts == 1
    assert resolve("memory://", circuit_breaker=False).circuit_breaker is None
    assert resolve("memory://?circuit_breaker=off").circuit_breaker is None


def test_tls_takes_a_context_or_a_flag():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    assert resolve("https://h", tls=context).provider.tls is context
    assert resolve("https://h", tls=False).provider.verify_tls is False
    assert resolve("https://h?verify_tls=no", tls=True).provider.verify_tls is True


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        (None, {}, "QUEUE_RUNTIME_URL is not set"),
        (7, {}, "must be a string"),
        ("user:hunter2@localhost", {}, "no scheme"),
        ("redis://user:hunter2@localhost", {}, "no provider handles redis://.*sqlite"),
        ("memory://?timeout=hunter2", {}, "timeout in the URL must be a number"),
        ("memory://?timeout=nan", {}, "timeout must be from"),
        ("memory://?verify_tls=hunter2", {}, "true or false"),
        ("memory://?retry_backoff=cubic", {}, "'exponential', 'linear'"),
        ("memory://", {"prefix": "a b"}, "prefix"),
        ("postgresql://u:hunter2@127.0.0.1:1/d", {"tls": True}, "sslmode"),
        ("memory://", {"retry": 3}, "RetryPolicy"),
        ("memory://", {"crypto": "hunter2"}, "CryptoConfig"),
        ("memory://", {"tls": "absent.pem"}, "absent.pem.*No such file"),
        ("memory://", {"tls": __file__}, "no PEM certificate"),
        (sqs_url("http://127.0.0.1:1"), {"state": AZURE}, "URL of a broker"),
    ],
)
async def test_a_bad_option_is_named_and_no_secret_is(url, options, cause):
    with pytest.raises(qr.InvalidArgument, match=cause) as raised:
        await qr.connect(url, **options)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_opening_is_retried_and_a_state_broker_is_not_leaked(monkeypatch):
    real, states = connection._opener, []

    async def unreachable(url, options):
        states.append(options.state)
        await options.state.ping()
        raise qr.ConnectionFailed("away")

    monkeypatch.setattr(connection, "_opener", lambda s: unreachable if s == "cloud" else real(s))
    retry = qr.RetryPolicy(max_attempts=3, initial_delay=0)
    with pytest.raises(qr.ConnectionFailed):
        await qr.connect("cloud://", state="memory://", retry=retry)
    assert len(states) == 3
    for state in states:
        with pytest.raises(qr.QueueError):
            await state.create_queue(qr.QueueDefinition("late"))


def test_every_export_exists():
    assert all(getattr(qr, name) for name in qr.__all__)
    with pytest.raises(AttributeError):
        _ = qr.Conect


def test_the_pytest_plugin_imports_none_of_the_client():
    program = "import sys, queue_runtime._testing.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {name for name in loaded if name.startswith("queue_runtime")}
    assert ours == {
        "queue_runtime",
        "queue_runtime._testing",
        "queue_runtime._testing.pytest_plugin",
    }
