"""What a worker goes on after, and what it does not."""

import pytest

import queue_runtime as qr
from tests.support.client_faults import Faults, eventually
from tests.support.moto import shared_moto, sqs_url
from tests.support.server import ServerThread
from tests.support.sqs_proxy import refusal, sqs_proxy
from tests.support.stores import sql
from tests.support.workers import new_queue, working


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/queues.db"


async def fill(url, sessions):
    async with qr.connect(url) as client:
        queue = await new_queue(client, sessions=sessions)
        for text in "abcdef":
            await queue.send(qr.Message(text, session_id="s" if sessions else None))


@pytest.mark.parametrize("sessions", [False, True])
@pytest.mark.parametrize("served", [False, True])
async def test_damaged_bodies_are_passed_over(database, sessions, served, request):
    await fill(database, sessions)
    await sql(database, "UPDATE qrt_blobs SET data = x'00' WHERE last IN (1, 2, 3, 5)")
    url = database
    if served:
        server = ServerThread(database=database).__enter__()
        request.addfinalizer(lambda: server.__exit__(None, None, None))
        url = server.url
    seen = []
    async with qr.connect(url) as client:
        queue = client.queue("jobs")
        async with working(queue, lambda message: seen.append(message.text)):
            await eventually(lambda: len(seen) == 2)
        assert seen == ["d", "f"]
        assert len(await queue.dead_letters.peek(10)) == 4


async def test_a_queue_whose_log_is_damaged_stops_the_worker(database):
    await fill(database, False)
    await sql(database, "UPDATE qrt_log SET time = time + 1 WHERE position = 3")
    async with qr.connect(database) as client:
        with pytest.raises(qr.DataDamaged, match="is stopped"):
            await qr.Worker(client.queue("jobs"), lambda message: None).run()


@pytest.mark.parametrize(
    ("sessions", "call"), [(False, "receive"), (True, "accept_session"), (True, "receive")]
)
async def test_a_queue_that_is_turned_off_is_waited_for(database, sessions, call):
    await fill(database, sessions)
    seen = []
    async with qr.connect(database) as client:
        Faults(client).fail(call, qr.QueueDisabled("receiving is off"))
        async with working(client.queue("jobs"), lambda message: seen.append(message.text)):
            await eventually(lambda: len(seen) == 6)


async def test_on_sqs_expired_credentials_are_read_again_from_their_file(tmp_path, monkeypatch):
    def sign_in(key):
        text = f"[worker]\naws_access_key_id = {key}\naws_secret_access_key = testing\n"
        # Replaced whole, so that boto3 never finds it empty and looks elsewhere.
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(tmp_path / "credentials")

    sign_in("stale")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    seen, refused = [], []
    async with (
        sqs_proxy(shared_moto()) as proxy,
        qr.connect(sqs_url(proxy.endpoint, profile="worker")) as client,
    ):
        queue = await new_queue(client, "expiring")
        await queue.send("x")
        usual = proxy.choose

        def refuse_stale(call):
            if "Credential=stale/" not in call.request.headers["Authorization"]:
                return usual(call)
            refused.append(call)
            return refusal("ExpiredToken", 403)

        proxy.choose = refuse_stale
        async with working(queue, seen.append):
            await eventually(lambda: len(refused) > 1)
            sign_in("renewed")
            await eventually(lambda: seen)
