"""Encrypting a message with no client, provider or event loop."""

from datetime import UTC, datetime

import pytest

import queue_runtime as qr
from queue_runtime._crypto.cipher import AesGcm
from queue_runtime._crypto.encrypt import encrypt_message
from tests.support.crypto import KEY


@pytest.mark.parametrize("message_id", ["m1", None])
async def test_a_client_decrypts_a_message_that_was_encrypted_without_one(rig, message_id):
    plain, queue = await rig.create(), await rig.encrypted(plaintext_policy="reject")
    message = qr.Message(b"paid", message_id=message_id, correlation_id="c1")
    await plain.send(encrypt_message(message, qr.Key("k1", KEY), AesGcm(), rig.clock.now()))
    assert [received.body for received in await queue.receive()] == [b"paid"]


def test_the_callers_message_is_not_changed():
    message = qr.Message(b"paid")
    encrypt_message(message, qr.Key("k1", KEY), AesGcm(), 0)
    assert (message.body, message.message_id) == (b"paid", None)


def test_an_expired_key_is_refused():
    expiry = datetime(2030, 1, 1, tzinfo=UTC)
    key = qr.Key("k1", KEY, expires_at=expiry)
    with pytest.raises(qr.InvalidArgument, match="expired"):
        encrypt_message(qr.Message(b"paid"), key, AesGcm(), expiry.timestamp())
