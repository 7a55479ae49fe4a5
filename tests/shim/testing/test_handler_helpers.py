import pytest

import queue_runtime as qr


def test_a_message_has_the_given_fields_and_an_id():
    message = qr.testing.message("x", session_id="s", properties={"n": 1}, delivery_count=3)
    assert (message.text, message.session_id, message.properties) == ("x", "s", {"n": 1})
    assert message.delivery_count == 3
    assert message.message_id != qr.testing.message("x").message_id


async def test_an_async_handler_awaits_the_state_and_the_lock():
    context = qr.testing.FakeContext(session_id="s", state="1", lock_lost=True)
    await context.set_state(await context.get_state() + b"2")
    assert context.state == b"12"
    assert await context.lock_lost.wait()


def test_a_send_is_recorded_as_it_was_at_the_call():
    context, message = qr.testing.FakeContext(), qr.Message("x", properties={"n": 1})
    context.send("out", message)
    message.properties["n"] = 2
    assert [sent.properties for sent in context.sent("out")] == [{"n": 1}]
    assert context.sent("other") == []


def test_what_the_context_was_not_given_is_named():
    with pytest.raises(qr.InvalidArgument, match="session_id="):
        qr.testing.FakeContext().get_state()
    with pytest.raises(qr.InvalidArgument, match="client="):
        qr.testing.FakeContext().client.queue("jobs")


def test_the_fake_replaces_every_member_of_the_real_context():
    members = {name for name in vars(qr.Context) if not name.startswith("_")}
    assert members - set(vars(qr.testing.FakeContext)) == set()
