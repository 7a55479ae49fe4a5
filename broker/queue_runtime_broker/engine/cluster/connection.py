"""One connection between two nodes: who is at the other end, and frames that only they can read.

Each run of a node has an X25519 key. Its public half is in the roster, so whoever can write to the
database decides who is a node, and the database holds no secret.

    caller to owner    MAGIC, the caller's public key, a nonce
    owner to caller    a nonce
    both, repeatedly   a record: its length in 4 bytes, then frames sealed with AES-GCM

Each direction's key derives from the two nodes' keys and both nonces, and records are counted. So a
record cannot be forged, reordered or replayed, and the first that opens proves who sent it.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from queue_runtime._model.limits import MAX_BATCH_BYTES, MIB
from queue_runtime_broker.engine.cluster.operations import VERSION, encode
from queue_runtime_broker.engine.cluster.options import SILENT_TICKS

KEY_BYTES = 32
NONCE_BYTES = 16

_LENGTH_BYTES = 4
_FULL_RECORD_BYTES = MIB
_MAX_RECORD_BYTES = 3 * MAX_BATCH_BYTES
_MAX_FIRST_RECORD_BYTES = 64
"""The first record has no calls, so a stranger cannot make a node buffer more than this."""


class Identity:
    def __init__(self, random: Callable[[int], bytes]) -> None:
        self.random = random
        self._private = X25519PrivateKey.from_private_bytes(random(KEY_BYTES))
        self.public = self._private.public_key().public_bytes_raw()

    def secrets(self, peer: bytes, greetings: bytes) -> tuple[AESGCM, AESGCM, bytes]:
        """The caller's cipher, the owner's, and an id for the connection."""
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(peer))
        derived = HKDF(SHA256(), 80, greetings, VERSION.encode()).derive(shared)
        return AESGCM(derived[:32]), AESGCM(derived[32:64]), derived[64:]


class Connection(asyncio.Protocol):
    """A subclass does the greeting, and then calls `_begin`."""

    _sealer: AESGCM
    _opener: AESGCM

    def __init__(self, decoder: "msgspec.msgpack.Decoder[Any]", greeting_bytes: int) -> None:
        self.id = b""
        """Both ends know it, and no other connection has it."""
        self.authenticated = False
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._decode = decoder.decode
        self._greeting_bytes = greeting_bytes
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._unsent: list[msgspec.Raw] = []
        self._unsent_bytes = 0
        self._records_sent = self._records_opened = 0
        self._silent_ticks = 0
        self._sent_this_tick = False

    # For subclasses

    def _greeted(self, greeting: bytes) -> None:
        raise NotImplementedError

    def _on_frames(self, frames: list[Any]) -> None:
        raise NotImplementedError

    def _on_closed(self, reason: str) -> None:
        raise NotImplementedError

    def _begin(self, sealer: AESGCM, opener: AESGCM, connection_id: bytes) -> None:
        self._sealer, self._opener, self.id = sealer, opener, connection_id

    # Sending

    def send(self, frame: msgspec.Struct) -> None:
        """The frames of one turn of the event loop go in one record."""
        encoded = encode(frame)
        if not self._unsent:
            self._loop.call_soon(self.flush)
        self._unsent.append(msgspec.Raw(encoded))
        self._unsent_bytes += len(encoded)
        if self._unsent_bytes >= _FULL_RECORD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._unsent:
            self._write_record()

    def _write_record(self) -> None:
        frames, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if self.closed or self._transport is None:
            return
        sealed = self._sealer.encrypt(self._records_sent.to_bytes(12), encode(frames), None)
        self._records_sent += 1
        self._sent_this_tick = True
        self._transport.write(len(sealed).to_bytes(_LENGTH_BYTES) + sealed)

    # Receiving

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if self.authenticated:
            self._silent_ticks = 0
        if self._greeting_bytes:
            if len(received) < self._greeting_bytes:
                return
            greeting = bytes(received[: self._greeting_bytes])
            del received[: self._greeting_bytes]
            self._greeting_bytes = 0
            self._greeted(greeting)
        if received and not self.id:
            self.close("it did not wait for the greeting's answer")
        while len(received) >= _LENGTH_BYTES and not self.closed:
            size = int.from_bytes(received[:_LENGTH_BYTES])
            if size > (_MAX_RECORD_BYTES if self.authenticated else _MAX_FIRST_RECORD_BYTES):
                return self.close("it does not speak the protocol of nodes")
            if len(received) < (end := _LENGTH_BYTES + size):
                return
            sealed = received[_LENGTH_BYTES:end]
            del received[:end]
            self._open(sealed)

    def _open(self, sealed: bytearray) -> None:
        try:
            record = self._opener.decrypt(self._records_opened.to_bytes(12), sealed, None)
            frames = self._decode(record)
        except (InvalidTag, msgspec.DecodeError):
            return self.close("what it sent failed authentication")
        self._records_opened += 1
        self.authenticated = True
        self._on_frames(frames)

    # Ending

    def tick(self) -> None:
        """Ticks are counted, not timed, so that a pause of this node is not blamed on the other."""
        self._silent_ticks += 1
        if self._silent_ticks > SILENT_TICKS:
            return self.close("it does not answer")
        if self.authenticated and not self._sent_this_tick:
            self._write_record()
        self._sent_this_tick = False

    def connection_lost(self, error: Exception | None) -> None:
        self.close("the connection was closed")

    def close(self, reason: str) -> None:
        if not self.closed:
            self.closed = True
            if self._transport is not None:
                self._transport.abort()
            self._on_closed(reason)
