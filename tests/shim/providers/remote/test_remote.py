"""What only the network brings: keys, TLS, lost replies, cancellation and reconnecting."""

import asyncio
import contextlib
import random
import socket
import ssl
from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime._client.client import connection_of
from queue_runtime._model.arguments import Relay, Request, Source
from queue_runtime._protocols.native.operation import OPERATIONS
from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._providers.remote import dialing, open_provider
from queue_runtime._providers.remote.window import MAX_BYTES, Window
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.native.socket import ENTRIES_BY_CODE
from tests.support.native import ADMIN, KEYS, LISTENER, SENDER, TEAM, load_of, unique, until
from tests.support.proxy import Proxy
from tests.support.server import ServerThread

# WebSocket masks what a client sends, so no marker could be found in it.
ANY_CALL = b""


@pytest.fixture(scope="module")
def server():
    with ServerThread() as running:
        yield running


@pytest.fixture(scope="module")
def keyed():
    with ServerThread(keys=KEYS) as running:
        yield running


@pytest.fixture
async def proxy(server):
    async with Proxy(server.port) as running:
        yield running


@contextlib.asynccontextmanager
async def queue_at(url, *, sessions=False, **options):
    async with qr.connect(url, **options) as client:
        definition = qr.QueueDefinition(unique(), sessions=sessions, lock_duration=3600)
        await client.create_queue(definition)
        yield client.queue(definition.name)


@pytest.mark.parametrize("key", [None, Key("admin", "wrong-secret"), Key("nobody", ADMIN.secret)])
async def test_a_wrong_key_is_refused_on_connecting(keyed, key):
    with pytest.raises(qr.Unauthorized, match="access key") as caught:
        await qr.connect(keyed.url_for(key) if key else keyed.url)
    assert key is None or key.secret not in str(caught.value)


async def test_rights_are_checked_on_each_call(keyed):
    name = unique()
    async with contextlib.AsyncExitStack() as stack:
        admin, sender, listener, team = [
            await stack.enter_async_context(qr.connect(keyed.url_for(key)))
            for key in (ADMIN, SENDER, LISTENER, TEAM)
        ]
        await admin.create_queue(qr.QueueDefinition(name))
        await sender.queue(name).send(qr.Message("x"))
        for right, refused in [
            ("listen", sender.queue(name).receive),
            ("listen", sender.queue(name).peek),
            ("listen", sender.queue(name).accept_session),
            ("send", lambda: listener.queue(name).send(qr.Message("x"))),
            ("manage", listener.queue(name).purge),
            ("manage", listener.queue(name).dead_letters.redrive),
            ("manage", lambda: listener.delete_queue(name)),
            ("manage", lambda: listener.update_queue(qr.QueueDefinition(name))),
            ("manage", lambda: team.create_queue(qr.QueueDefinition(name))),
            ("no rights", team.queue(name).stats),
        ]:
            with pytest.raises(qr.Unauthorized, match=right):
                await refused()
        assert await team.list_queues() == []
        (message,) = await listener.queue(name).receive()
        await listener.queue(name).complete(message)


async def test_tls_is_verified(server):
    with pytest.raises(qr.ConnectionFailed, match="certificate is not trusted"):
        await open_provider(server.tls_url, ProviderOptions())
    with pytest.raises(qr.InvalidArgument, match="holds no certificate"):
        await open_provider(server.tls_url, ProviderOptions(ca_file=__file__))
    for options in [{"ca_file": server.ca_file}, {"verify_tls": False}]:
        await (await open_provider(server.tls_url, ProviderOptions(**options))).close()
    trusting = ssl.create_default_context(cafile=server.ca_file)
    async with queue_at(f"https://localhost:{server.port}", tls=trusting) as queue:
        await queue.send(qr.Message(body := bytes(range(256)) * 4_000))
        assert (await queue.receive())[0].body == body


@pytest.mark.parametrize(
    "url", ["http://", "http://h:port", "http://a:hun/ter2@h", "http://a:hun#ter2@h", "http://[h"]
)
async def test_a_malformed_url_is_refused_without_showing_it(url):
    with pytest.raises(qr.InvalidArgument, match="has the form") as caught:
        await open_provider(url, ProviderOptions())
    assert "hun" not in str(caught.value)


async def test_a_port_that_refuses_or_never_answers_is_named():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(
            qr.ConnectionFailed, match=f"reach http://{address}: Connection refused"
        ):
            await open_provider(f"http://a:secret@{address}", ProviderOptions())
        held.listen()
        with pytest.raises(qr.ConnectionFailed, match=r"did not answer in 0\.1 s"):
            await open_provider(f"http://{address}", ProviderOptions(connect_timeout=0.1))


async def test_a_web_server_that_is_no_broker_is_named(server):
    with pytest.raises(qr.Unsupported, match="no such path"):
        await open_provider(f"{server.url}/v1/elsewhere", ProviderOptions())


async def test_calls_whose_replies_are_lost_act_once(proxy):
    async with queue_at(proxy.url) as queue:
        proxy.drop_reply(ANY_CALL)
        sent = await queue.send(qr.Message("once"))
        assert (sent.duplicate, (await queue.stats()).active) == (False, 1)
        proxy.drop_reply(ANY_CALL)
        (message,) = await queue.receive(max_messages=5)
        assert message.delivery_count == 1
        proxy.drop_reply(ANY_CALL)
        await queue.complete(message)
        assert proxy.connections == 4
        assert await queue.peek() == []
        with pytest.raises(qr.LockLost):
            await queue.complete(message)


async def test_a_retry_acts_once_on_another_server_of_the_same_database(tmp_path):
    database = f"sqlite:///{tmp_path}/queues.db"
    with ServerThread(database=database) as first, ServerThread(database=database) as second:
        async with Proxy(first.port) as proxy, queue_at(proxy.url) as queue:
            proxy.target_port = second.port
            proxy.drop_reply(ANY_CALL)
            await queue.send(qr.Message("once"))
            assert (proxy.connections, (await queue.stats()).active) == (2, 1)


async def test_without_retries_a_lost_send_has_an_unknown_outcome(proxy):
    async with queue_at(proxy.url, retry=False) as queue:
        proxy.drop_reply(ANY_CALL)
        with pytest.raises(qr.errors.OutcomeUnknown):
            await queue.send(qr.Message("x"))
        await asyncio.gather(*(queue.stats() for _ in range(20)))
        assert proxy.connections == 2


async def test_a_cancelled_long_poll_ends_on_the_server(server):
    async with queue_at(server.url) as queue:
        poll = asyncio.create_task(queue.receive(wait=600))
        await until(lambda: load_of(server).long_polls.used == 1)
        poll.cancel()
        await until(lambda: load_of(server).long_polls.used == 0)


@pytest.mark.parametrize("sessions", [False, True])
@pytest.mark.parametrize("closing", [False, True])
async def test_a_reply_that_crosses_a_cancel_is_given_back(server, proxy, sessions, closing):
    async with queue_at(server.url, sessions=sessions) as queue, qr.connect(proxy.url) as other:
        await queue.send(qr.Message("x", session_id="s" if sessions else None))
        distant = other.queue(queue.name)
        proxy.hold_replies()
        taking = asyncio.create_task(distant.accept_session() if sessions else distant.receive())
        await proxy.reply_held.wait()
        taking.cancel()
        await asyncio.wait([taking])
        proxy.pass_replies()
        if closing:
            await other.close()
        wait = 0 if closing else 60
        receiver = await queue.accept_session(wait=wait) if sessions else queue
        (message,) = await receiver.receive(wait=wait)
        assert message.delivery_count == 1


@pytest.mark.parametrize("mishap", ["cancelled", "cut"])
async def test_an_unanswered_receive_is_not_overtaken_in_its_session(proxy, mishap):
    async with queue_at(proxy.url, sessions=True, retry=False) as queue:
        await queue.send_batch([qr.Message(str(number), session_id="s") for number in range(4)])
        session = await queue.accept_session()
        proxy.hold_replies()
        first = asyncio.create_task(session.receive(max_messages=3))
        await proxy.reply_held.wait()
        if mishap == "cancelled":
            first.cancel()
        else:
            await proxy.cut()
        await asyncio.gather(first, return_exceptions=True)
        proxy.pass_replies()
        batches = [await session.receive(max_messages=2) for _ in range(3)]
        seen = [[(m.text, m.delivery_count) for m in batch] for batch in batches]
        assert seen == [[("0", 1), ("1", 1)], [("2", 1), ("3", 1)], []]
        await session.complete_batch([message for batch in batches for message in batch])


async def unheard_receive(proxy, session, max_messages):
    proxy.hold_replies()
    receive = asyncio.create_task(session.receive(max_messages))
    await proxy.reply_held.wait()
    receive.cancel()
    await asyncio.wait([receive])
    proxy.pass_replies()


@pytest.mark.parametrize("held", ["before", "after"])
async def test_an_unanswered_receive_does_not_overtake_an_abandoned_message(proxy, held):
    async with queue_at(proxy.url, sessions=True) as queue:
        await queue.send_batch([qr.Message(str(number), session_id="s") for number in range(4)])
        session = await queue.accept_session()
        first = await session.receive() if held == "before" else None
        await unheard_receive(proxy, session, 3)
        await session.abandon((first or await session.receive())[0])
        seen = [(m.text, m.delivery_count) for m in await session.receive(10)]
        assert seen == [("0", 2), ("1", 1), ("2", 1), ("3", 1)]


async def test_a_session_goes_on_when_what_an_unanswered_receive_locked_is_purged(proxy):
    async with queue_at(proxy.url, sessions=True) as queue:
        await queue.send(qr.Message("purged", session_id="s"))
        session = await queue.accept_session()
        await unheard_receive(proxy, session, 1)
        await queue.purge()
        await queue.send(qr.Message("next", session_id="s"))
        assert [message.text for message in await session.receive()] == ["next"]


async def test_an_unanswered_receive_gives_nothing_once_its_session_is_lost(proxy):
    async with queue_at(proxy.url, sessions=True) as queue:
        await queue.send_batch([qr.Message(str(number), session_id="s") for number in range(3)])
        session = await queue.accept_session()
        await unheard_receive(proxy, session, 3)
        await session.receive()
        behind_its_back = session._connection.retrying.inner
        await behind_its_back.close_session(session._source, False, Request("other", 1))
        with pytest.raises(qr.SessionLockLost):
            await session.receive()


async def test_cancelling_at_any_moment_strands_no_message(server):
    chance, seen = random.Random(3), []

    async def impatient(queue):
        for _ in range(25):
            poll = asyncio.create_task(queue.receive(max_messages=2, wait=600))
            await asyncio.sleep(chance.choice([0, 0, 0.0005, 0.002]))
            poll.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                seen.extend(await poll)

    async with queue_at(server.url) as queue:
        await queue.send_batch([qr.Message(str(number)) for number in range(300)])
        await asyncio.gather(*(impatient(queue) for _ in range(8)))
        while len(seen) < 300:
            seen += (rest := await queue.receive(max_messages=300, wait=60))
            assert rest
    assert sorted((int(m.text), m.delivery_count) for m in seen) == [(n, 1) for n in range(300)]


async def test_a_silent_server_times_each_call_out_after_its_own_wait(proxy):
    provider = await open_provider(proxy.url, ProviderOptions(operation_timeout=0.05))
    proxy.hold_replies()
    patient, brief = (
        asyncio.create_task(provider.receive(Source("q"), 1, wait, Request("s", 0)))
        for wait in (600, 0.2)
    )
    for call in (provider.ping(), brief):
        with pytest.raises(qr.ConnectionFailed, match=r"did not answer in 0\.05 s"):
            await call
    assert patient.cancel()
    proxy.pass_replies()
    await provider.close()


async def test_a_dead_connection_is_noticed_during_a_long_poll(proxy, monkeypatch):
    async with queue_at(proxy.url, retry=False) as queue:
        monkeypatch.setattr(dialing, "HEARTBEAT_SECONDS", 0.5)
        async with qr.connect(proxy.url, retry=False) as watchful:
            proxy.hold_replies()
            with pytest.raises(qr.ConnectionFailed, match="heartbeats"):
                await watchful.queue(queue.name).receive(wait=600)
            proxy.pass_replies()


async def test_closing_ends_long_polls_and_leaves_no_task(server):
    before = asyncio.all_tasks()
    async with queue_at(server.url) as queue:
        poll = asyncio.create_task(queue.receive(wait=600))
        await until(lambda: load_of(server).long_polls.used == 1)
    with pytest.raises(qr.QueueError, match="closed"):
        await poll
    assert asyncio.all_tasks() == before


async def test_relays_are_carried(server):
    async with qr.connect(server.url) as client:
        await client.create_queue(qr.QueueDefinition(name := unique()))
        provider = await connection_of(client).unencrypted()
        then = datetime(2020, 1, 2, tzinfo=UTC)
        relay = Relay("k", 60, enqueued_at=then, deliveries_used=3, dead_letter_reason="Moved")
        results = [
            await provider.send(name, [qr.Message("x", message_id="m")], Request("s", n), [relay])
            for n in range(2)
        ]
        assert [result.duplicate for (result,) in results] == [False, True]
        (dead,) = await client.queue(name).dead_letters.peek()
        assert (dead.enqueued_at, dead.delivery_count, dead.dead_letter_reason) == (
            then,
            3,
            "Moved",
        )


async def test_the_window_is_fair_and_survives_cancelled_waiters():
    window = Window()
    assert window.try_enter(1)
    large, small = (asyncio.create_task(window.enter(size)) for size in (MAX_BYTES, 1))
    await asyncio.sleep(0)
    assert not small.done() and not window.try_enter(1)
    large.cancel()
    await small
    window.leave(1)
    window.leave(1)
    assert window.try_enter(2 * MAX_BYTES)


@pytest.fixture(params=["by the socket", "by HTTP, on an earlier server"])
def either_way_to_change(request, monkeypatch):
    if "earlier" in request.param:
        monkeypatch.delitem(ENTRIES_BY_CODE, OPERATIONS["change_queue"].code)


@pytest.mark.usefixtures("either_way_to_change")
async def test_concurrent_changes_to_a_queue_all_take_effect(keyed):
    name, changes = unique(), {"ttl": 60, "max_messages": 5, "max_delivery_count": None}
    async with qr.connect(keyed.url_for(ADMIN), prefix="team/") as client:
        await client.create_queue(qr.QueueDefinition(name))
        await asyncio.gather(*(client.change_queue(name, **{k: v}) for k, v in changes.items()))
        assert await client.change_queue(name) == qr.QueueDefinition(name, **changes)


@pytest.mark.usefixtures("either_way_to_change")
async def test_a_change_to_a_queue_needs_the_manage_right(keyed):
    async with qr.connect(keyed.url_for(SENDER)) as client:
        with pytest.raises(qr.Unauthorized, match="manage"):
            await client.change_queue(unique(), ttl=60)
