"""The replaceable cipher, and the default one."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class CryptoProvider(Protocol):
    """An AEAD cipher with a 32-byte key and a 12-byte nonce, safe to call from any thread."""

    @property
    def algorithm(self) -> int:
        """The cipher's id in the header. 1 is AES-256-GCM, and 128 to 255 are for your own."""

    def encrypt(self, key: memoryview, nonce: bytes, plaintext: bytes, associated: bytes) -> bytes:
        """The ciphertext followed by a 16-byte tag."""

    def decrypt(
        self, key: memoryview, nonce: bytes, ciphertext: bytes, associated: bytes
    ) -> bytes | None:
        """The plaintext, or None if the tag does not match."""


class AesGcm:
    """AES-256-GCM from `cryptography`. No cipher object is cached, as it would copy the key."""

    algorithm = 1

    def __init__(self) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cipher = AESGCM
        self._invalid_tag = InvalidTag

    def encrypt(self, key: memoryview, nonce: bytes, plaintext: bytes, associated: bytes) -> bytes:
        return self._cipher(key).encrypt(nonce, plaintext, associated)

    def decrypt(
        self, key: memoryview, nonce: bytes, ciphertext: bytes, associated: bytes
    ) -> bytes | None:
        try:
            return self._cipher(key).decrypt(nonce, ciphertext, associated)
        except self._invalid_tag:
            return None
