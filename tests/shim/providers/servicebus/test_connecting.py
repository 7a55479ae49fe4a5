"""URLs, credentials, rights, TLS and errors."""

import ast
import asyncio
import inspect
import logging
import pkgutil
import re
import ssl
import subprocess
import sys
import time

import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.servicebus._base_handler import _generate_sas_token
from azure.servicebus._pyamqp.error import (
    AMQPConnectionError,
    AMQPException,
    AMQPLinkError,
    TokenAuthFailure,
)
from azure.servicebus._transport._pyamqp_transport import PyamqpTransport

import queue_runtime as qr
from queue_runtime._providers.servicebus import account, sdk_internals
from queue_runtime._providers.servicebus.failures import translated
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.servicebus import tokens
from tests.contract.rig import in_session, texts
from tests.support.cli import qrt
from tests.support.server import ServerThread
from tests.support.servicebus_frontend import ADMIN, LISTENER, SENDER, connection_string, unique
from tests.support.workers import working


@pytest.fixture(scope="module")
def keyless():
    """It takes any token, so it can stand in for a namespace that takes Entra's."""
    with ServerThread() as server:
        yield server


class Credential:
    def __init__(self, seconds=3600):
        self.asked, self.seconds, self.error = [], seconds, None

    def get_token(self, *scopes):
        self.asked.append(scopes)
        if self.error:
            raise self.error
        return AccessToken("entra-token", int(time.time() + self.seconds))


class AsyncCredential(Credential):
    closed = False

    async def get_token(self, *scopes):
        return super().get_token(*scopes)

    async def close(self):
        self.closed = True


async def round_trip(client):
    name = unique()
    await client.create_queue(qr.QueueDefinition(name))
    queue = client.queue(name)
    await queue.send("x")
    await queue.complete(*await queue.receive(wait=30))
    return queue


@pytest.mark.parametrize("kind", [Credential, AsyncCredential])
async def test_a_callers_credential_is_asked_once_and_left_open(keyless, kind):
    credential = kind()
    url = f"servicebus://localhost:{keyless.port}"
    async with qr.connect(url, credential=credential, tls=keyless.ca_file) as client:
        await round_trip(client)
    [(scope,)] = credential.asked
    assert scope.startswith("https://servicebus.azure.net/")
    assert not getattr(credential, "closed", False)


@pytest.mark.parametrize(
    ("query", "expected"),
    [("", ("default", {})), ("?client_id=abc", ("managed", {"client_id": "abc"}))],
)
async def test_without_a_credential_the_environments_is_used(keyless, monkeypatch, query, expected):
    made, credential = [], AsyncCredential()

    def stand_in(name):
        return lambda **options: made.append((name, options)) or credential

    monkeypatch.setattr("azure.identity.aio.DefaultAzureCredential", stand_in("default"))
    monkeypatch.setattr("azure.identity.aio.ManagedIdentityCredential", stand_in("managed"))
    async with qr.connect(f"servicebus://localhost:{keyless.port}{query}", tls=False) as client:
        await round_trip(client)
    assert (made, credential.closed) == ([expected], True)


async def test_a_token_is_renewed_on_a_held_session(keyless, monkeypatch):
    monkeypatch.setattr(account, "_FRESH_TOKEN_SECONDS", 10_000)
    credential, name = AsyncCredential(), unique()
    url = f"servicebus://localhost:{keyless.port}"
    async with qr.connect(url, credential=credential, tls=False) as client:
        await client.create_queue(qr.QueueDefinition(name, sessions=True))
        async with await client.queue(name).accept_session("s") as session:
            asked, needs_renewal = len(credential.asked), [(False, True)]
            monkeypatch.setattr(
                "azure.servicebus._pyamqp.aio._cbs_async.check_expiration_and_refresh_status",
                lambda *_: needs_renewal.pop() if needs_renewal else (False, False),
            )
            await session.set_state(b"kept")
            assert (await session.get_state(), len(credential.asked)) == (b"kept", asked + 1)


async def test_a_credential_that_fails_is_unauthorized(keyless):
    credential = Credential()
    credential.error = ClientAuthenticationError("no identity here")
    url = f"servicebus://localhost:{keyless.port}"
    async with qr.connect(url, credential=credential, tls=False) as client:
        for call in (client.list_queues, client.queue("q").receive):
            with pytest.raises(qr.Unauthorized, match="no identity here") as caught:
                await call()
            assert caught.value.__cause__ is credential.error


async def test_a_credential_that_stops_giving_tokens_is_an_outage():
    credential = Credential(seconds=-1)
    entra = account._EntraCredential(credential)
    await entra.get_token("scope")
    credential.error = ClientAuthenticationError("sign in again")
    with pytest.raises(qr.TransientError, match="sign in again"):
        await entra.get_token("scope")


async def test_a_fresh_token_still_serves_when_asking_again_fails(monkeypatch):
    monkeypatch.setattr(account, "_TOKEN_CACHE_SECONDS", -1)
    credential = Credential()
    entra = account._EntraCredential(credential)
    token = await entra.get_token("scope")
    credential.error = ClientAuthenticationError("sign in again")
    assert (await entra.get_token("scope"), len(credential.asked)) == (token, 2)


async def test_a_worker_waits_out_an_expired_token(bus, monkeypatch):
    queue = await bus.queue()
    await queue.send("x")
    verify, refusals = tokens.verify, [qr.Unauthorized("ExpiredToken: The token is expired")] * 4

    def expired_at_first(*arguments):
        if refusals:
            raise refusals.pop()
        return verify(*arguments)

    monkeypatch.setattr(tokens, "verify", expired_at_first)
    seen = []
    async with working(await bus.seen_by(queue, retry=False), seen.append):
        await bus.until(lambda: seen)
    assert not refusals


async def test_tls_is_verified_on_both_protocols(bus):
    url = connection_string(bus.server).removesuffix(";UseDevelopmentEmulator=true")
    trusting = ssl.create_default_context(cafile=bus.server.ca_file)
    queue = await round_trip(await bus.connect(url=url, tls=trusting))
    doubting = await bus.seen_by(queue, url=url, retry=False)
    for call in (doubting.stats, doubting.receive):
        with pytest.raises(qr.ConnectionFailed, match=r"(?i)certificate"):
            await call()


async def test_a_signature_serves_in_place_of_a_key(bus):
    address = f"sb://localhost:{bus.server.port}"
    signature = _generate_sas_token(address, ADMIN.name, ADMIN.secret).token
    signature = signature.decode() if isinstance(signature, bytes) else signature
    url = f"Endpoint={address}/;SharedAccessSignature={signature};UseDevelopmentEmulator=true;"
    await round_trip(await bus.connect(url=url))


async def test_a_connection_string_for_one_queue_reaches_no_other(bus):
    queue = await bus.queue("a")
    client = await bus.connect(url=f"{connection_string(bus.server)};EntityPath={queue.name}")
    assert [found.name for found in await client.list_queues()] == [queue.name]
    assert (await bus.one(client.queue(queue.name))).text == "a"
    with pytest.raises(qr.Unauthorized, match="alone"):
        await client.queue("other").send("x")


async def test_a_wrong_key_is_unauthorized_and_not_shown(bus):
    queue = await bus.queue()
    client = await bus.connect(Key("admin", "wrong-secret"))
    ping = (await bus.provider(client)).ping
    for call in (client.list_queues, client.queue(queue.name).receive, ping):
        with pytest.raises(qr.Unauthorized) as caught:
            await call()
        assert "wrong-secret" not in f"{caught.value} {caught.value.__cause__}"


@pytest.mark.parametrize("sessions", [False, True])
async def test_one_right_each_is_enough_for_a_producer_and_a_worker(bus, sessions):
    queue = await bus.queue(sessions=sessions)
    sender, listener = await bus.seen_by(queue, SENDER), await bus.seen_by(queue, LISTENER)
    await sender.send_batch(in_session("s", "a", "b"))
    await sender.cancel_scheduled(await sender.send(qr.Message("c", session_id="s", delay=60)))
    await (await bus.provider(qr.Client(sender._connection))).ping()
    for refused in (sender.peek, sender.stats, lambda: listener.send(*in_session("s", "x"))):
        with pytest.raises(qr.Unauthorized):
            await refused()
    handled = []

    async def handle(message):
        handled.append(message)
        if len(handled) == 2:
            worker.stop()

    worker = qr.Worker(listener, handle, concurrency=1)
    await asyncio.wait_for(worker.run(), 60)
    assert texts(handled) == ["a", "b"]
    assert await listener.peek() == []


@pytest.mark.parametrize(
    "url",
    [
        "servicebus://",
        "servicebus://name:SECRET@localhost",
        "servicebus://localhost/queue",
        "servicebus://localhost:port",
        "servicebus://localhost?key=SECRET",
        "Endpoint=sb://localhost;SharedAccessKey=SECRET",
        "Endpoint=sb://localhost;SharedAccessKeyName=n;SECRET",
        "Endpoint=sb://localhost;SharedAccessSignature=SECRET",
        "Endpoint=sb://localhost;SharedAccessKeyName=n;SharedAccessKey=SECRET",
    ],
)
async def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(qr.InvalidArgument) as caught:
        await qr.connect(url, credential=Credential())
    assert "SECRET" not in str(caught.value)


async def test_state_is_ignored(bus):
    await round_trip(await bus.connect(state="memory://"))


def test_a_missing_extra_names_the_install_command():
    program = """if True:
        import asyncio, sys
        import queue_runtime as qr
        sys.modules["azure"] = None
        asyncio.run(qr.connect("servicebus://localhost", credential=object()))
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Unsupported" in ran.stderr
    assert 'pip install "azure-servicebus' in ran.stderr


def response_error(status, text):
    error = HttpResponseError(text)
    error.status_code = status
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (AMQPLinkError(b"com.microsoft:server-busy"), qr.Throttled),
        (AMQPLinkError(b"com.microsoft:entity-disabled"), qr.QueueDisabled),
        (AMQPLinkError(b"amqp:resource-limit-exceeded"), qr.QueueFull),
        (AMQPLinkError(b"amqp:link:message-size-exceeded"), qr.MessageTooLarge),
        (AMQPLinkError(b"amqp:link:detach-forced"), qr.ConnectionFailed),
        (AMQPLinkError(b"com.microsoft:auth-failed"), qr.Unauthorized),
        (AMQPLinkError(b"com.microsoft:something-new"), qr.ConnectionFailed),
        (AMQPConnectionError(b"amqp:not-found"), qr.ConnectionFailed),
        (TokenAuthFailure(404, b"no such entity"), qr.QueueNotFound),
        (TokenAuthFailure(503, b"busy"), qr.Throttled),
        (response_error(429, "slow down"), qr.Throttled),
        (response_error(409, "SubCode=40901. In progress"), qr.Throttled),
        (response_error(409, "SubCode=40900. Conflict"), qr.QueueExists),
        (response_error(403, "Quota exceeded"), qr.QueueFull),
        (response_error(500, "oops"), qr.ConnectionFailed),
        (IndexError("a short frame"), qr.ConnectionFailed),
    ],
)
def test_an_sdk_error_becomes_ours_with_its_cause(error, kind):
    if isinstance(error, AMQPException):  # As the SDK's public calls raise it.
        error = PyamqpTransport.create_servicebus_exception(logging.getLogger(), error)
    ours = translated(error, "q")
    assert (type(ours), ours.__cause__) == (kind, error)


async def test_the_sdk_repeats_nothing_of_its_own_accord(bus):
    proxy = await bus.proxy()
    proxy.refusing = True
    queue = (await bus.connect(through=proxy, retry=False)).queue("q")
    for call in (queue.receive, queue.peek, queue.accept_session, lambda: queue.send("x")):
        before = proxy.connections
        with pytest.raises(qr.ConnectionFailed):
            await call()
        assert proxy.connections == before + 1
    before = proxy.connections
    with pytest.raises(qr.ConnectionFailed):
        await queue.stats()
    assert proxy.connections - before <= 2  # aiohttp itself repeats a GET that got no answer.


def test_the_command_line_loads_more_than_a_batch_holds(server, tmp_path):
    name, url = unique(), ("--url", connection_string(server))
    (tmp_path / "lines").write_text(("x" * 1000 + "\n") * 600)
    qrt("queue", "create", name, *url)
    qrt("send", name, "--lines", str(tmp_path / "lines"), *url)
    with qr.sync.connect(url[1]) as client:
        assert client.queue(name).stats().active == 600
    assert "emulated" in qrt("capabilities", *url).text


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("_pyamqp.aio._receiver_async", "ReceiverLink"),
        ("aio.ServiceBusReceiver", "_receive_context"),
        ("_pyamqp.aio._cbs_async.CBSAuthenticator", "_on_execute_operation_complete"),
    ],
)
async def test_an_sdk_that_lacks_a_private_name_is_refused_at_once(bus, monkeypatch, place, name):
    owner = pkgutil.resolve_name(f"azure.servicebus.{place}")
    for user, member in list(vars(owner).items()):
        if inspect.isfunction(member) and name in member.__code__.co_names:
            monkeypatch.delattr(owner, user)
    monkeypatch.delattr(owner, name, raising=False)
    with pytest.raises(qr.Unsupported, match=rf"lacks .*{name}.*azure-servicebus==7\.15\.0"):
        await bus.connect()


def test_every_private_name_in_use_is_checked_when_connecting():
    tree = ast.parse(inspect.getsource(sdk_internals))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    ours = {"_adopt", "_arrived", "_refusal", "_replace", "_request_links", "_sdk", "_transport"}
    checked = " ".join(sdk_internals._PRIVATE_NAMES.values()).split()
    assert {name for name in used if re.match("_[a-z]", name)} - ours <= set(checked)
