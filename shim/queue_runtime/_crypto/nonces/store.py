"""Where used nonces are remembered. `replays.py` decides what to put there."""

import heapq
import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from queue_runtime._crypto.errors import NonceStoreUnavailable


class NonceClaim(NamedTuple):
    """One delivery's claim to a nonce.

    It is granted if the nonce is free, or if the last granted claim had the same `holder` and a
    `next_turn` no greater than this `turn`. `holder` identifies the stored message, `turn` is its
    delivery count, and `next_turn` is the lowest count that its next delivery may have. The field
    names are also the columns of the SQL store.
    """

    nonce: bytes
    holder: bytes
    turn: int
    next_turn: int
    expires_at: float


class NonceStore(Protocol):
    """Every method raises `NonceStoreUnavailable` when it cannot do its work."""

    async def check(self, now: float) -> None:
        """Raise unless claims can be expected to work."""

    async def claim(self, claims: Sequence[NonceClaim], now: float) -> set[bytes]:
        """Return the nonces granted. No two claims have the same nonce."""

    async def forget(self, claims: Sequence[NonceClaim]) -> None:
        """Free each nonce, unless another claim to it has been granted since."""

    async def close(self) -> None: ...


class MemoryNonceStore:
    """Nonces for one process. When full it raises, since evicting one would allow a replay."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._granted: dict[bytes, NonceClaim] = {}
        self._expiries: list[tuple[float, bytes]] = []
        self._lock = threading.Lock()

    async def check(self, now: float) -> None:
        with self._lock:
            self._make_room(1, now)

    async def claim(self, claims: Sequence[NonceClaim], now: float) -> set[bytes]:
        with self._lock:
            self._expire(now)
            self._make_room(sum(claim.nonce not in self._granted for claim in claims), now)
            return {claim.nonce for claim in claims if self._grant(claim)}

    async def forget(self, claims: Sequence[NonceClaim]) -> None:
        with self._lock:
            for claim in claims:
                last = self._granted.get(claim.nonce)
                if last and (last.holder, last.turn) == (claim.holder, claim.turn):
                    # The entry stays without a holder, so that no nonce is in the heap twice.
                    self._granted[claim.nonce] = last._replace(holder=b"")

    async def close(self) -> None:
        """Nothing is dropped: other clients with the same configuration share this store."""

    def _grant(self, claim: NonceClaim) -> bool:
        last = self._granted.get(claim.nonce)
        if last is None:
            heapq.heappush(self._expiries, (claim.expires_at, claim.nonce))
        elif last.holder and (last.holder != claim.holder or claim.turn < last.next_turn):
            return False
        self._granted[claim.nonce] = claim
        return True

    def _make_room(self, count: int, now: float) -> None:
        self._expire(now)
        if len(self._granted) + count > self._capacity:
            raise NonceStoreUnavailable(
                f"the limit of {self._capacity:,} nonces in memory is reached: wait for some to "
                "expire, raise max_nonces, or give track_nonces a database URL"
            )

    def _expire(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            _, nonce = heapq.heappop(self._expiries)
            expires_at = self._granted[nonce].expires_at
            if expires_at <= now:
                del self._granted[nonce]
            else:
                heapq.heappush(self._expiries, (expires_at, nonce))
