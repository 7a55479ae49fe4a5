"""The QRE1 format, as docs/encryption.md specifies it. Reading a header needs no key."""

import struct
from enum import IntEnum
from typing import NamedTuple

from queue_runtime._crypto.cipher import CryptoProvider
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._crypto.keys.key_set import KEY_ID, Key

MARKER = b"QRE1"
# Without a second sign, a body with a damaged marker would pass for plaintext.
SIGNATURE = bytes.fromhex("ff00c5e1a79b3d86")
NONCE_BYTES = 12
TAG_BYTES = 16

_PREFIX = MARKER + SIGNATURE
_FIXED = struct.Struct(f">{len(_PREFIX)}sBBqq{NONCE_BYTES}sB")
_PRESENT = struct.Struct(">BI")
_ABSENT = b"\0"


class Purpose(IntEnum):
    MESSAGE = 0
    SESSION_STATE = 1


class Binding(NamedTuple):
    """The clear fields that a sealed body is tied to."""

    message_id: str | None
    session_id: str | None
    correlation_id: str | None

    def encode(self) -> bytes:
        encoded = b""
        for field in self:
            if field is None:
                encoded += _ABSENT
            else:
                # A forged field may hold anything; it must fail the tag, not the encoder.
                text = field.encode(errors="surrogatepass")
                encoded += _PRESENT.pack(1, len(text)) + text
        return encoded


class Header(NamedTuple):
    algorithm: int
    purpose: int
    sealed_at_ms: int
    due_at_ms: int
    nonce: bytes
    key_id: str

    @property
    def size(self) -> int:
        return _FIXED.size + len(self.key_id)

    def encode(self) -> bytes:
        return _FIXED.pack(_PREFIX, *self[:-1], len(self.key_id)) + self.key_id.encode()


def is_sealed(body: bytes) -> bool:
    """Whether `body` claims to be sealed, in this version of the format or another."""
    return body.startswith(MARKER) or body.startswith(SIGNATURE, len(MARKER))


def parse(body: bytes) -> Header:
    """The header of a sealed body. Nothing in it is authentic until `unseal` has passed."""
    if len(body) < _FIXED.size:
        raise VerificationFailed("the sealed body is cut short")
    prefix, algorithm, purpose, sealed_at, due_at, nonce, id_length = _FIXED.unpack_from(body)
    if prefix != _PREFIX:
        raise VerificationFailed("the QRE1 marker is damaged, or the format is a later one")
    end = _FIXED.size + id_length
    if len(body) < end + TAG_BYTES:
        raise VerificationFailed("the sealed body is cut short")
    key_id = body[_FIXED.size : end].decode("latin-1")
    if not KEY_ID.fullmatch(key_id):
        raise VerificationFailed("the key id is malformed")
    return Header(algorithm, purpose, sealed_at, due_at, nonce, key_id)


def seal(
    cipher: CryptoProvider, key: Key, header: Header, binding: Binding, plaintext: bytes
) -> bytes:
    head = header.encode()
    return head + cipher.encrypt(key.material, header.nonce, plaintext, head + binding.encode())


def unseal(
    cipher: CryptoProvider, key: Key, header: Header, binding: Binding, body: bytes
) -> bytes:
    if header.algorithm != cipher.algorithm:
        raise VerificationFailed(
            f"the body names algorithm {header.algorithm}, and this client uses {cipher.algorithm}"
        )
    size = header.size
    associated = body[:size] + binding.encode()
    plaintext = cipher.decrypt(key.material, header.nonce, body[size:], associated)
    if plaintext is None:
        raise VerificationFailed(
            f"authentication failed under key {key.id!r}: the body, message id, session id or "
            "correlation id has changed, or the sender has another key of that id"
        )
    return plaintext
