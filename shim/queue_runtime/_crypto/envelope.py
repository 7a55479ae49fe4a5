"""The QRE1 format, as docs/encryption.md specifies it. Reading a header needs no key."""

import struct
from enum import IntEnum
from typing import NamedTuple, Self

from queue_runtime._crypto.cipher import CryptoProvider
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._crypto.keys.key_set import KEY_ID, Key
from queue_runtime._model.messages import Message

MARKER = b"QRE1"
# The signature keeps a body whose marker is damaged from being taken for plaintext.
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


class BoundIds(NamedTuple):
    """The unencrypted ids that the tag covers. If one changes, the body fails to decrypt."""

    message_id: str | None
    session_id: str | None
    correlation_id: str | None

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(message.message_id, message.session_id, message.correlation_id)

    def encode(self) -> bytes:
        encoded = b""
        for field in self:
            if field is None:
                encoded += _ABSENT
            else:
                # A forged id may be invalid Unicode. It must fail authentication, not raise here.
                text = field.encode(errors="surrogatepass")
                encoded += _PRESENT.pack(1, len(text)) + text
        return encoded


class Header(NamedTuple):
    algorithm: int
    purpose: int
    encrypted_at_ms: int
    due_at_ms: int
    nonce: bytes
    key_id: str

    @property
    def size(self) -> int:
        return _FIXED.size + len(self.key_id)

    def encode(self) -> bytes:
        return _FIXED.pack(_PREFIX, *self[:-1], len(self.key_id)) + self.key_id.encode()


def is_encrypted(body: bytes) -> bool:
    """Whether `body` claims to be encrypted, in this version of the format or another."""
    return body.startswith(MARKER) or body.startswith(SIGNATURE, len(MARKER))


def parse(body: bytes) -> Header:
    """Read an encrypted body's header, which cannot be trusted until `decrypt` succeeds."""
    if len(body) < _FIXED.size:
        raise VerificationFailed("the sealed body is cut short")
    prefix, algorithm, purpose, encrypted_at, due_at, nonce, id_length = _FIXED.unpack_from(body)
    if prefix != _PREFIX:
        raise VerificationFailed("the QRE1 marker is damaged, or the format is a later one")
    end = _FIXED.size + id_length
    if len(body) < end + TAG_BYTES:
        raise VerificationFailed("the sealed body is cut short")
    key_id = body[_FIXED.size : end].decode("latin-1")
    if not KEY_ID.fullmatch(key_id):
        raise VerificationFailed("the key id is malformed")
    return Header(algorithm, purpose, encrypted_at, due_at, nonce, key_id)


def encrypt(
    cipher: CryptoProvider, key: Key, header: Header, ids: BoundIds, plaintext: bytes
) -> bytes:
    head = header.encode()
    return head + cipher.encrypt(key.material, header.nonce, plaintext, head + ids.encode())


def decrypt(cipher: CryptoProvider, key: Key, header: Header, ids: BoundIds, body: bytes) -> bytes:
    if header.algorithm != cipher.algorithm:
        raise VerificationFailed(
            f"the body names algorithm {header.algorithm}, and this client uses {cipher.algorithm}"
        )
    size = header.size
    associated = body[:size] + ids.encode()
    plaintext = cipher.decrypt(key.material, header.nonce, body[size:], associated)
    if plaintext is None:
        raise VerificationFailed(
            f"authentication failed under key {key.id!r}: the body, message id, session id or "
            "correlation id has changed, or the sender has another key of that id"
        )
    return plaintext
