"""`qrt_send`, as a function on PostgreSQL and as a view on SQLite."""

import json
import math
import secrets
from datetime import UTC, datetime, timedelta
from uuid import UUID

import msgspec
import pytest

from queue_runtime._model import limits, properties
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.store.outbox import OutboxRow
from tests.support.outbox import SEND_ERRORS, new_queue, qrt_send
from tests.support.stores import Stream, sql

TYPED = {
    "é": "tëxt",
    "int": -(2**63),
    "float": 1.0,
    "infinite": -math.inf,
    "bool": True,
    "bytes": b"\xff\x00",
    "none": None,
    "uuid": UUID(int=7),
    "time": datetime(2026, 1, 2, 3, 4, 5, 6, tzinfo=UTC),
}
TYPED_JSON = json.dumps(properties.to_json(TYPED))
LENGTHS = {
    **dict.fromkeys(["message_id", "session_id", "correlation_id"], limits.MAX_ID_LENGTH),
    **dict.fromkeys(["content_type", "subject", "reply_to"], limits.MAX_LABEL_LENGTH),
}
SOON = datetime(2026, 1, 2, 3, 4, 5, 678_000, tzinfo=UTC)


@pytest.fixture(params=["sqlite_url", "shared_postgres_url"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def store(url, opened):
    return await opened(url)


async def waiting(queue):
    return [row for row in await queue.store.read_outbox(999, 2**30) if row.queue == queue.name]


async def test_every_field_is_kept(url, store):
    queue = await new_queue(store, sessions=True)
    labels = {name: name[0].ljust(length, "é") for name, length in LENGTHS.items()}
    times = {"ttl": timedelta(seconds=1.5), "scheduled_for": SOON}
    await qrt_send(url, queue.name, b"\0\xff", properties=TYPED_JSON, **labels, **times)
    (row,) = await waiting(queue)
    assert row == OutboxRow(
        row.id,
        queue.name,
        b"\0\xff",
        created_at=pytest.approx(store.now(), abs=60_000),
        properties=row.properties,
        ttl_ms=1500,
        scheduled_for=round(SOON.timestamp() * 1000),
        **labels,
    )
    read = properties.from_json(json.loads(row.properties))
    assert {k: (type(v), v) for k, v in read.items()} == {k: (type(v), v) for k, v in TYPED.items()}


async def test_text_is_sent_as_utf_8_under_an_id_of_its_own(url, store):
    queue = await new_queue(store)
    for body in ("é\\x", ""):
        await qrt_send(url, queue.name, body, delay=timedelta(minutes=1))
    first, second = await waiting(queue)
    assert (first.body, second.body, first.delay_ms) == ("é\\x".encode(), b"", 60_000)
    assert first.message_id != second.message_id


async def test_a_name_reaches_its_fifo_queue(url, store):
    queue = await new_queue(store, ".fifo")
    await qrt_send(url, queue.name.removesuffix(".fifo"))
    assert len(await waiting(queue)) == 1


async def test_size_is_counted_as_the_broker_counts_it(url, store):
    queue = await new_queue(store, max_message_bytes=properties.size_of(TYPED) + 2)
    await qrt_send(url, queue.name, "é", properties=TYPED_JSON)
    with pytest.raises(SEND_ERRORS, match="max_message_bytes"):
        await qrt_send(url, queue.name, "é!", properties=TYPED_JSON)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"sessions": True}, "needs a session_id"), ({"send_enabled": False}, "turned off")],
)
async def test_the_queues_settings_are_checked(url, store, settings, cause):
    queue = await new_queue(store, **settings)
    with pytest.raises(SEND_ERRORS, match=cause):
        await qrt_send(url, queue.name)


async def test_a_mistake_is_named_and_sends_nothing(url, store):
    queue = await new_queue(store)
    bad_values = [[], 2**63, {}, {"type": "date", "value": "x"}, {"type": "bytes", "value": 1234}]
    bad_values += [{"type": kind, "value": "?"} for kind in ("bytes", "uuid", "datetime", "float")]
    bad_values += [{"type": "datetime", "value": "2026-01-02T03:04:05"}]
    for fields, cause in [
        ({"queue": "absent"}, "no queue"),
        ({"queue": queue.name + ".fifo"}, "no queue"),
        ({"queue": None}, "not a queue name"),
        ({"queue": "amqp://me:hunter2@host"}, "not a queue name(?!.*hunter2)"),
        ({"body": None}, "body must be"),
        ({"message_id": ""}, "must not be empty"),
        *(({name: "x" * (most + 1)}, f"{name} has more") for name, most in LENGTHS.items()),
        ({"ttl": timedelta(0)}, "ttl must be"),
        ({"delay": timedelta(seconds=-1)}, "delay must be"),
        ({"delay": timedelta(seconds=limits.MAX_DURATION_SECONDS + 1)}, "delay must be"),
        ({"delay": timedelta(1), "scheduled_for": SOON}, "not both"),
        ({"scheduled_for": SOON.replace(year=2999)}, "100 years"),
        ({"properties": "[]"}, "JSON object"),
        ({"properties": json.dumps(dict.fromkeys(range(limits.MAX_PROPERTIES + 1)))}, "1,000"),
        ({"properties": json.dumps({"x" * (limits.MAX_LABEL_LENGTH + 1): 1})}, "1,024"),
        *(({"properties": json.dumps({"p": bad})}, "must be a string") for bad in bad_values),
    ]:
        with pytest.raises(SEND_ERRORS, match=f"qrt_send: .*{cause}"):
            await qrt_send(url, **{"queue": queue.name} | fields)
    assert await waiting(queue) == []


async def test_a_trigger_can_send_on_sqlite(sqlite_url, opened):
    queue = await new_queue(await opened(sqlite_url), sessions=True)
    await sql(sqlite_url, "CREATE TABLE orders (id integer)")
    await sql(
        sqlite_url,
        f"""CREATE TRIGGER announce AFTER INSERT ON orders BEGIN
            INSERT INTO qrt_send (queue, body, session_id)
            VALUES ('{queue.name}', json_object('id', NEW.id), NEW.id);
        END""",
    )
    await sql(sqlite_url, "INSERT INTO orders VALUES (7)")
    assert [(row.body, row.session_id) for row in await waiting(queue)] == [(b'{"id":7}', "7")]


async def test_values_of_the_wrong_type_are_refused_on_sqlite(sqlite_url, opened):
    queue = await new_queue(await opened(sqlite_url))
    for fields in (
        {"ttl": "1 hour"},
        {"scheduled_for": 2_460_000},
        {"scheduled_for": "2026-13-01"},
        {"subject": "a\0b"},
        {"session_id": b"blob"},
        {"properties": "{"},
    ):
        with pytest.raises(SEND_ERRORS, match=r"qrt_send: .* must be"):
            await qrt_send(sqlite_url, queue.name, **fields)


async def test_text_that_is_not_utf_8_does_not_stop_reading_on_sqlite(sqlite_url, opened):
    queue = await new_queue(await opened(sqlite_url))
    values = f"'{queue.name}', '', CAST(x'ff' AS TEXT)"
    await sql(sqlite_url, f"INSERT INTO qrt_send (queue, body, message_id) VALUES ({values})")
    assert [row.message_id for row in await waiting(queue)] == ["\udcff"]


async def new_topic(store, name=None, **settings):
    topic = Stream(store)
    topic.name = f"topic:{name or secrets.token_hex(6)}"
    await topic.change_catalog("create", topic.name, msgspec.json.encode(Settings(**settings)))
    return topic


async def test_a_topic_is_reached_by_its_bare_name_or_its_prefix(url, store):
    topic = await new_topic(store, secrets.token_hex(130))
    await qrt_send(url, topic.name.removeprefix("topic:"), "bare")
    await qrt_send(url, topic.name, "prefixed")
    assert [row.body for row in await waiting(topic)] == [b"bare", b"prefixed"]


@pytest.mark.parametrize("suffix", ["", ".fifo"])
async def test_a_bare_name_prefers_a_queue_to_a_topic(url, store, suffix):
    queue = await new_queue(store, suffix)
    name = queue.name.removesuffix(".fifo")
    topic = await new_topic(store, name)
    await qrt_send(url, name, "bare")
    await qrt_send(url, topic.name, "prefixed")
    assert [row.body for row in await waiting(queue)] == [b"bare"]
    assert [row.body for row in await waiting(topic)] == [b"prefixed"]


async def test_a_send_to_a_topic_is_checked(url, store):
    small = await new_topic(store, max_message_bytes=1024)
    closed = await new_topic(store, send_enabled=False)
    for name, cause in [
        (small.name, "max_message_bytes of the .*topic"),
        (closed.name, "topic.* is turned off"),
        (f"topic:{(await new_queue(store)).name}", "there is no topic"),
        ("topic:", "not a queue name"),
        ("topic:a b", "not a queue name"),
        (f"topic:{small.name}", "not a queue name"),
    ]:
        with pytest.raises(SEND_ERRORS, match=f"qrt_send: .*{cause}"):
            await qrt_send(url, name, "x" * 1025)


async def test_a_subscription_is_refused_in_favour_of_its_topic(url, store):
    subscription = Stream(store)
    subscription.name = f"{secrets.token_hex(130)}/subscriptions/billing"
    await subscription.change_catalog("create", subscription.name, b'{"topic": "events"}')
    with pytest.raises(SEND_ERRORS, match="is a subscription: send to its topic"):
        await qrt_send(url, subscription.name)
    assert await waiting(subscription) == []
