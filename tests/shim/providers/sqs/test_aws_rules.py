"""What AWS's documentation says and neither stand-in does by itself. The proxy acts it out."""

import pytest

import queue_runtime as qr
from queue_runtime._providers.sqs import caching
from tests.shim.providers.sqs.conftest import account
from tests.support import sqs_proxy as faults
from tests.support.server import ServerThread

OTHER_ACCOUNT = "111122223333"


async def test_a_warm_client_sends_while_its_tag_refresh_is_throttled(strict, monkeypatch):
    monkeypatch.setattr(caching, "CACHE_SECONDS", 0)
    queue = await strict.queue(max_message_bytes=5)
    strict.proxy.choose = faults.tagging_quota(0)
    strict.proxy.calls.clear()
    for _ in range(3):
        await queue.send("x")
    with pytest.raises(qr.MessageTooLarge):
        await queue.send("the tag still applies")
    assert len(strict.proxy.bodies("ListQueueTags")) == 1
    assert strict.bare(queue).counts()[0] == 3


async def test_a_cold_client_waits_for_a_throttled_tag(strict, monkeypatch):
    monkeypatch.setattr(caching, "_PAUSE_SECONDS", 0.01)
    queue = await strict.queue(ttl=60)
    strict.proxy.spoil("ListQueueTags", *[faults.throttled] * 3)
    client = await strict.connect(retry=qr.RetryPolicy(max_attempts=1))
    assert (await client.get_queue(queue.name)).ttl == 60


async def test_a_listing_keeps_to_the_tagging_quota():
    with ServerThread() as server:
        async with account(server.url) as aws:
            names = sorted(aws.foreign().name for _ in range(40))
            aws.proxy.choose = faults.tagging_quota()
            client = await aws.connect(retry=qr.RetryPolicy(max_attempts=1))
            assert [queue.name for queue in await client.list_queues()] == names
            assert len(aws.proxy.bodies("ListQueueTags")) <= 48


def mode(queue):
    attributes = queue.attributes()
    return attributes["FifoThroughputLimit"], attributes["DeduplicationScope"]


async def test_a_session_queue_has_high_throughput_unless_it_detects_duplicates(strict):
    queue, high = await strict.queue(sessions=True), ("perMessageGroupId", "messageGroup")
    assert mode(strict.bare(queue, ".fifo")) == mode(strict.bare(queue, "-dlq.fifo")) == high
    await strict.client.change_queue(queue.name, duplicate_window=300)
    assert mode(strict.bare(queue, ".fifo")) == ("perQueue", "queue")
    await queue.send_batch([qr.Message("x", message_id="a", session_id=s) for s in "12"])
    assert (await queue.stats()).active == 1
    await strict.client.change_queue(queue.name, duplicate_window=None)
    assert mode(strict.bare(queue, ".fifo")) == high


async def test_someone_elses_fifo_queue_keeps_its_mode(strict):
    theirs = strict.foreign(fifo=True)
    await strict.client.change_queue(theirs.name, ttl=60)
    assert mode(theirs) == ("perQueue", "queue")


async def test_an_added_dead_letter_queue_gets_its_queues_key(strict):
    key = {"KmsMasterKeyId": "alias/orders", "KmsDataKeyReusePeriodSeconds": "600"}
    theirs = strict.foreign(**key)
    await strict.client.change_queue(theirs.name, max_delivery_count=3)
    assert key.items() <= strict.bare(theirs, "-dlq").attributes().items()


async def test_a_missing_right_to_the_key_is_named(strict):
    queue = await strict.queue()
    strict.proxy.spoil("SendMessage", faults.refusal("KMS.AccessDeniedException"))
    with pytest.raises(qr.Unauthorized, match="KMS"):
        await queue.send("x")


async def in_another_account(call):
    """AWS finds such a queue only if told its owner, and never shows its tags."""
    if call.action == "ListQueueTags":
        return await faults.denied(call)
    if (
        call.action == "GetQueueUrl"
        and call.body.pop("QueueOwnerAWSAccountId", "") != OTHER_ACCOUNT
    ):
        return await faults.refusal("QueueDoesNotExist")(call)
    return await call.forward()


async def test_another_accounts_queue_is_reached_by_its_owners_id(strict):
    name = (await strict.queue()).name
    strict.proxy.choose = lambda call: in_another_account
    with pytest.raises(qr.QueueNotFound):
        await (await strict.connect()).queue(name).send("x")
    client = await strict.connect(f"&account={OTHER_ACCOUNT}")
    queue = client.queue(name)
    await queue.send("x")
    await queue.dead_letter((await queue.receive())[0], "Bad")
    assert [dead.text for dead in await queue.dead_letters.receive()] == ["x"]
    for call in (client.list_queues, lambda: client.create_queue(qr.QueueDefinition("new"))):
        with pytest.raises(qr.Unsupported, match=OTHER_ACCOUNT):
            await call()
    with pytest.raises(qr.InvalidArgument, match="12 digits"):
        await strict.connect("&account=shop")
