"""Keys and certificates that change under a running `qrt serve`."""

import asyncio
import os
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.error import HTTPError

import pytest
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus.exceptions import ServiceBusError
from botocore.exceptions import ClientError
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import queue_runtime as qr
from queue_runtime_broker.frontends.common.access import Key
from tests.broker.frontends.console.test_pages import Visitor
from tests.broker.server.test_metrics import scrape
from tests.support.server import ServerProcess
from tests.support.servicebus_frontend import connection_string
from tests.support.sqs_frontend import eventually, refused, sqs_client, unique

ADMIN = Key("admin", "admin-secret")
SCRAPER = Key("scraper", "scraper-secret", ["metrics"])
APP = Key("app", "app-secret", ["send", "listen"])
EXPIRY = ("server_certificate_expiry_timestamp_seconds",)
NO_RETRY = qr.RetryPolicy(max_attempts=1)


def toml(*keys):
    tables = (
        f'[keys.{key.name}]\nsecret = "{key.secret}"\nrights = {sorted(map(str, key.rights))}\n'
        for key in keys
    )
    return '[tls]\ncert_file = "cert.pem"\nkey_file = "key.pem"\n' + "".join(tables)


def write_certificate(folder, days, *, with_key=True):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    end = datetime.now(UTC).replace(microsecond=0) + timedelta(days=days)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(end - timedelta(days=365))
        .not_valid_after(end)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    if with_key:
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        (folder / "key.pem").write_bytes(private)
    return end.timestamp()


def served_expiry(server):
    pem = ssl.get_server_certificate((server.host, server.port))
    return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc.timestamp()


def reload(server, config=None):
    """Returns what the server logged. Its last line is always about the certificate."""
    if config is not None:
        (server.folder / "qrt.toml").write_text(config)
    start = len(server.output)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: " certificate" in server.output[start:])
    return server.output[start:]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reloading")
    write_certificate(folder, 30)
    with ServerProcess(folder, database="memory://", config=toml(ADMIN)) as server:
        yield server


@pytest.fixture
def server(running):
    write_certificate(running.folder, 30)
    reload(running, toml(ADMIN, SCRAPER, APP))
    return running


@pytest.fixture
def jobs(server):
    with qr.sync.connect(server.url_for(ADMIN)) as client:
        client.create_queue(qr.QueueDefinition(name := unique()))
        yield client.queue(name)


def test_a_metrics_key_can_scrape_and_do_nothing_else(server, jobs):
    assert scrape(server, SCRAPER)["queue_up", jobs.name] == 1
    with (
        pytest.raises(qr.Unauthorized, match="only the metrics right"),
        qr.sync.connect(server.url_for(SCRAPER)) as client,
    ):
        client.list_queues()
    with refused("InvalidClientTokenId"):
        sqs_client(server.url, SCRAPER).list_queues()
    form = {"name": SCRAPER.name, "secret": SCRAPER.secret}
    assert Visitor(server).post("/console/sign-in", form).status == 401


def test_a_renewed_certificate_and_secret_file_are_found_without_a_signal(server):
    secret = server.folder / "secret"
    secret.write_text("first")
    reload(server, toml(ADMIN) + '[keys.filed]\nsecret_file = "secret"\nrights = ["metrics"]')
    secret.write_text("second")
    end = write_certificate(server.folder, 90)
    eventually(lambda: served_expiry(server) == end)
    assert scrape(server, Key("filed", "second"))[EXPIRY] == end
    with pytest.raises(HTTPError, match="401"):
        scrape(server, Key("filed", "first"))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder: write_certificate(folder, 90, with_key=False), "and its own key"),
        (lambda folder: write_certificate(folder, -1), "is valid only from"),
        (lambda folder: (folder / "cert.pem").write_text("-----BEGIN"), "a PEM certificate"),
        (lambda folder: os.remove(folder / "key.pem"), "cannot read the TLS files"),
    ],
)
def test_a_bad_certificate_keeps_the_old_one_and_holds_up_no_key(server, spoil, reason):
    before = served_expiry(server)
    spoil(server.folder)
    logged = reload(server, toml(ADMIN, SCRAPER))
    assert "Keeping the old certificate" in logged
    assert reason in logged
    assert "removed app" in logged
    seen = scrape(server, SCRAPER)
    assert served_expiry(server) == seen[EXPIRY] == before
    assert (seen["server_reload_failed", "certificate"], seen["server_reload_failed", "keys"]) == (
        1,
        0,
    )
    write_certificate(server.folder, 60)
    reload(server)
    assert scrape(server, SCRAPER)["server_reload_failed", "certificate"] == 0


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (toml(ADMIN)[:-5], "not valid TOML"),
        (toml(), "would let anyone in"),
        (toml(ADMIN) + '[keys.x]\nsecret_file = "gone"\nrights = ["send"]', "cannot read"),
        (toml(ADMIN) + '[keys.x]\nsecret = "hush hush"\nrights = ["send"]', "without spaces"),
    ],
    ids=["cut short", "no keys", "no secret file", "bad secret"],
)
def test_bad_keys_keep_the_old_ones(server, config, reason):
    logged = reload(server, config)
    assert "Keeping the old keys" in logged
    assert reason in logged
    assert "hush" not in logged
    assert scrape(server, APP)["server_reload_failed", "keys"] == 1
    with pytest.raises(HTTPError, match="401"):
        scrape(server)


async def test_a_removed_key_ends_its_websocket_and_a_changed_one_gets_its_new_rights(server, jobs):
    async with qr.connect(server.url_for(APP)) as client:
        queue = client.queue(jobs.name)
        waiting = asyncio.create_task(queue.receive(wait=60))
        await queue.stats()
        await asyncio.to_thread(reload, server, toml(ADMIN, Key(APP.name, APP.secret, ["send"])))
        with pytest.raises(qr.Unauthorized, match="lacks the listen right"):
            await waiting
        await queue.send("still allowed")
        await asyncio.to_thread(reload, server, toml(ADMIN))
        with pytest.raises(qr.Unauthorized, match="name or secret is wrong"):
            await queue.send("no longer")
    assert [message.text for message in await asyncio.to_thread(jobs.peek)] == ["still allowed"]


async def test_a_key_that_stays_keeps_its_long_poll(server, jobs):
    async with qr.connect(server.url_for(APP), retry=NO_RETRY) as client:
        waiting = asyncio.create_task(client.queue(jobs.name).receive(wait=60))
        await client.queue(jobs.name).stats()
        await asyncio.to_thread(reload, server, toml(ADMIN, APP))
        await asyncio.to_thread(jobs.send, "hello")
        assert [message.text for message in await waiting] == ["hello"]


def test_a_removed_key_ends_its_console_session_and_its_sqs_long_poll(server, jobs):
    visitor, sqs = Visitor(server, APP), sqs_client(server.url, APP)
    assert visitor.request("GET", "/").status == 200
    url = sqs.get_queue_url(QueueName=jobs.name)["QueueUrl"]
    with ThreadPoolExecutor(1) as thread:
        poll = thread.submit(sqs.receive_message, QueueUrl=url, WaitTimeSeconds=20)
        # This series appears when a receive begins.
        eventually(
            lambda: ("server_messages_sent_total", jobs.name, "sqs") in scrape(server, ADMIN)
        )
        reload(server, toml(ADMIN))
        jobs.send("too late")
        with pytest.raises(ClientError, match="changed or removed"):
            poll.result()
    assert visitor.request("GET", "/").status == 401
    assert jobs.stats().active == 1


def test_a_removed_key_ends_its_amqp_links_and_another_keys_links_go_on(server, jobs):
    def connect(key):
        return ServiceBusClient.from_connection_string(
            connection_string(server, key), retry_total=0
        )

    with (
        connect(APP) as removed,
        connect(ADMIN) as kept,
        removed.get_queue_sender(jobs.name) as old_sender,
        kept.get_queue_sender(jobs.name) as sender,
        connect(APP) as listening,
        listening.get_queue_receiver(jobs.name, prefetch_count=10) as receiver,
    ):
        old_sender.send_messages(ServiceBusMessage("before"))
        receiver.complete_message(*receiver.receive_messages(max_wait_time=60))
        reload(server, toml(ADMIN))
        sender.send_messages(ServiceBusMessage("after"))
        with pytest.raises(ServiceBusError):
            old_sender.send_messages(ServiceBusMessage("refused"))
        with pytest.raises(ServiceBusError):
            receiver.receive_messages(max_wait_time=60)
    assert [(message.text, message.delivery_count) for message in jobs.peek()] == [("after", 0)]
