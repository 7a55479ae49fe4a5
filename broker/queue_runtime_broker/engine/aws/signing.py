"""The key that signs SNS notifications.

It is made on first use and kept in the database, so that every process signs with the key whose
certificate every server shows. `cryptography` is imported late, as most processes never sign.
"""

from __future__ import annotations

import asyncio
import base64
import hashlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from queue_runtime_broker.engine.persistence.shared_records import SharedRecord
from queue_runtime_broker.store.protocol import Store

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

CERTIFICATE_PATH = "/SimpleNotificationService.pem"

_KEY_BITS = 2048
# RFC 5280 gives this date to a certificate that does not expire.
_NO_EXPIRY = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class _Identity(Struct):
    """Both are in PEM form."""

    type: Literal["SnsSigningKey"]
    certificate: str
    private_key: str


_RECORD = SharedRecord(3, _Identity)


class Signer:
    def __init__(self, store: Store, random: Callable[[int], bytes]) -> None:
        self._store = store
        self._random = random
        self._loading = asyncio.Lock()
        self._loaded: tuple[str, RSAPrivateKey] | None = None
        self._latest = b"", ""
        """A digest and its signature. All the copies of a message have the same."""

    async def certificate(self) -> str:
        return (await self._identity())[0]

    async def sign(self, text: bytes, version: str) -> str:
        """`version` is SNS's `SignatureVersion`: 1 is SHA-1, and 2 is SHA-256."""
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import padding, utils

        _, key = await self._identity()
        algorithm = hashes.SHA256() if version == "2" else hashes.SHA1()
        digest = hashlib.new(algorithm.name, text).digest()
        if digest != self._latest[0]:
            signature = key.sign(digest, padding.PKCS1v15(), utils.Prehashed(algorithm))
            self._latest = digest, base64.b64encode(signature).decode()
        return self._latest[1]

    async def _identity(self) -> tuple[str, RSAPrivateKey]:
        async with self._loading:
            if self._loaded is None:
                stored = await _RECORD.read(self._store) or await self._create()
                self._loaded = stored.certificate, await asyncio.to_thread(_key_of, stored)
            return self._loaded

    async def _create(self) -> _Identity:
        await self._store.require_level(2, "topics")
        new = await asyncio.to_thread(_generate)
        # Another process may have been first, and then its key counts.
        return await _RECORD.update(self._store, lambda old: old or new, self._random) or new


def _key_of(identity: _Identity) -> RSAPrivateKey:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = serialization.load_pem_private_key(identity.private_key.encode(), None)
    assert isinstance(key, rsa.RSAPrivateKey)
    return key


def _generate() -> _Identity:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(65537, _KEY_BITS)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "queue-runtime SNS")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(0, UTC))
        .not_valid_after(_NO_EXPIRY)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return _Identity(
        "SnsSigningKey", certificate.public_bytes(Encoding.PEM).decode(), private.decode()
    )
