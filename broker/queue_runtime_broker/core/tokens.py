"""Lock tokens, and the digests that stand for secrets and long names in the log.

A message's token is 16 bytes, the size of a Service Bus lock token: six of its sequence number,
so that it finds its message alone, and ten secret ones.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2s, shake_128

TOKEN_BYTES = 16
_LONGEST_CHAIN = 100


def message_tokens(seed: bytes, sequences: Sequence[int]) -> list[bytes]:
    secrets = shake_128(seed).digest(10 * len(sequences))
    return [n.to_bytes(6) + secrets[10 * i : 10 * i + 10] for i, n in enumerate(sequences)]


def chained_token(sequence: int, previous_lock: int) -> bytes:
    return message_tokens(previous_lock.to_bytes(8), [sequence])[0]


def current_token(token: bytes, lock: int) -> bytes | None:
    """The token of `lock`, if only chained receives have had the message since `token`."""
    for _ in range(_LONGEST_CHAIN):
        token = chained_token(sequence_of(token), lock_digest(token))
        if lock_digest(token) == lock:
            return token
    return None


def session_token(seed: bytes) -> bytes:
    return blake2s(seed).digest()[:TOKEN_BYTES]


def sequence_of(token: bytes) -> int:
    return int.from_bytes(token[:6])


def lock_digest(token: bytes) -> int:
    """Never zero, and within a signed 64-bit integer."""
    return int.from_bytes(blake2s(token).digest()[:8]) >> 1 | 1


@lru_cache(maxsize=1024)
def session_hash(session_id: str) -> bytes:
    return blake2s(session_id.encode(errors="surrogatepass")).digest()[:12]


def name_digest(scope: str, name: str) -> bytes:
    return blake2s(f"{scope}\0{name}".encode(errors="surrogatepass")).digest()[:16]
