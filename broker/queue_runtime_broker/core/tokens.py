"""Lock tokens, and the digests that stand for secrets and long names in the log.

A message's token is 16 bytes, the size of a Service Bus lock token: six of its sequence number,
so that it finds its message alone, and ten secret ones. The state and the log hold only a lock,
from which no token can be made. There are two kinds:

- A message's own lock is the digest of its token, and is odd.
- A shared lock is the digest of one secret for a whole batch, and is even. Each token holds that
  secret under a mask made from the lock and the sequence number. A reader of the log lacks the
  secret, and the holder of one token lacks the lock, so neither can make another token alone.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2s, shake_128
from struct import Struct as Layout

TOKEN_BYTES = 16
_LONGEST_CHAIN = 100
_SECRET_BYTES = 10
_SECRET_BITS = 8 * _SECRET_BYTES
_MASKS_AT_ONCE = 32
_MASKS = Layout(f">{_MASKS_AT_ONCE}Q")
_MASK_SEED = Layout(">QQ")


def message_token(seed: bytes, sequence: int) -> bytes:
    return sequence.to_bytes(6) + shake_128(seed).digest(_SECRET_BYTES)


def message_tokens(seed: bytes, sequences: Sequence[int]) -> list[bytes]:
    """Tokens for messages that each get a lock of their own."""
    secrets = shake_128(seed).digest(10 * len(sequences))
    return [n.to_bytes(6) + secrets[10 * i : 10 * i + 10] for i, n in enumerate(sequences)]


def shared_lock(seed: bytes, sequences: Sequence[int]) -> tuple[int, list[bytes]]:
    """One lock for all these messages, and their tokens."""
    secret = int.from_bytes(shake_128(seed).digest(_SECRET_BYTES))
    lock = _shared_digest(secret)
    return lock, _masked(secret, lock, sequences)


def is_own_lock(lock: int) -> bool:
    return lock & 1 == 1


def tokens_fit(lock: int, tokens: Sequence[bytes], sequences: list[int]) -> bool:
    """Whether these are the tokens of the messages `sequences`, which all have this lock."""
    if lock & 1:
        return len(tokens) == 1 and lock_digest(tokens[0]) == lock
    block, place = divmod(sequences[0], _MASKS_AT_ONCE)
    secret = int.from_bytes(tokens[0][-_SECRET_BYTES:]) ^ _masks(lock, block)[place]
    if _shared_digest(secret) != lock:
        return False
    if len(tokens) == 1:
        return tokens[0][:-_SECRET_BYTES] == sequences[0].to_bytes(TOKEN_BYTES - _SECRET_BYTES)
    return _masked(secret, lock, sequences) == list(tokens)


@lru_cache(maxsize=256)
def _shared_digest(secret: int) -> int:
    return lock_digest(secret.to_bytes(_SECRET_BYTES)) - 1 or 2


@lru_cache(maxsize=256)
def _masks(lock: int, block: int) -> tuple[int, ...]:
    return _MASKS.unpack(shake_128(_MASK_SEED.pack(lock, block)).digest(_MASKS.size))


def _masked(secret: int, lock: int, sequences: Sequence[int]) -> list[bytes]:
    tokens: list[bytes] = []
    masks: tuple[int, ...] = ()
    start = stop = 0
    for n in sequences:
        if not start <= n < stop:
            start = n - n % _MASKS_AT_ONCE
            stop, masks = start + _MASKS_AT_ONCE, _masks(lock, n // _MASKS_AT_ONCE)
        tokens.append((n << _SECRET_BITS | secret ^ masks[n - start]).to_bytes(TOKEN_BYTES))
    return tokens


def chained_token(sequence: int, previous_lock: int) -> bytes:
    return message_token(previous_lock.to_bytes(8), sequence)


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
