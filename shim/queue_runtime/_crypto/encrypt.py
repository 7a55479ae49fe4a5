"""Encrypts messages and session state under the current key."""

import os
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter

from queue_runtime._crypto import envelope
from queue_runtime._crypto.cipher import CryptoProvider
from queue_runtime._crypto.envelope import BoundIds, Header, Purpose
from queue_runtime._crypto.keys.cache import KeyCache
from queue_runtime._crypto.keys.key_set import Key
from queue_runtime._model.clock import Clock
from queue_runtime._model.messages import Message, new_message_id
from queue_runtime.errors import InvalidArgument

_sendable_fields = attrgetter(*(each.name for each in fields(Message)))


def encrypt_message(message: Message, key: Key, cipher: CryptoProvider, now: float) -> Message:
    """Return an encrypted copy that can be sent to any queue. This does no I/O.

    The body is bound to the message id, so the copy is given an id if the message has none.
    """
    _refuse_expired(key, now)
    copy = with_body(message, message.body)
    if copy.message_id is None:
        copy.message_id = new_message_id()
    header = _new_header(key, cipher, Purpose.MESSAGE, now, _due_time(message, now))
    copy.body = envelope.encrypt(cipher, key, header, BoundIds.of(copy), message.body)
    return copy


def with_body(message: Message, body: bytes) -> Message:
    """Copy a message with another body. Its fields are not validated a second time."""
    copy = Message.__new__(Message)
    for name, value in zip(Message.__slots__, _sendable_fields(message), strict=True):
        setattr(copy, name, value)
    copy.body = body
    return copy


class Encryptor:
    """Encrypts under whichever key is current in the key store."""

    def __init__(self, keys: KeyCache, cipher: CryptoProvider, clock: Clock) -> None:
        self._keys = keys
        self._cipher = cipher
        self._clock = clock

    async def current_key(self) -> tuple[Key, float]:
        """Return the current key and the time at which it was found valid, or raise."""
        key = (await self._keys.cached()).current
        if key.expired(now := self._clock.now()):
            key = (await self._keys.reload()).current
            _refuse_expired(key, now := self._clock.now())
        return key, now

    async def encrypt(self, messages: Sequence[Message]) -> list[Message]:
        key, now = await self.current_key()
        return [encrypt_message(message, key, self._cipher, now) for message in messages]

    async def encrypt_state(self, session_id: str, state: bytes) -> bytes:
        key, now = await self.current_key()
        header = _new_header(key, self._cipher, Purpose.SESSION_STATE, now, now)
        return envelope.encrypt(self._cipher, key, header, BoundIds(None, session_id, None), state)


def _refuse_expired(key: Key, now: float) -> None:
    if key.expired(now):
        raise InvalidArgument(
            f"the current key, {key.id!r}, expired at {key.expires_at}: "
            "make a new one current, as `qrt keys rotate` does"
        )


def _new_header(
    key: Key, cipher: CryptoProvider, purpose: Purpose, now: float, due: float
) -> Header:
    nonce = os.urandom(envelope.NONCE_BYTES)
    return Header(cipher.algorithm, purpose, int(now * 1000), int(due * 1000), nonce, key.id)


def _due_time(message: Message, now: float) -> float:
    if message.scheduled_for is not None:
        return max(now, message.scheduled_for.timestamp())
    return now + (message.delay or 0)
