"""Telling a replay from a redelivery.

Both bring a nonce that has been seen. A redelivery is the same stored message again, so a nonce
belongs to the first stored message that shows it: its queue, sequence number and enqueue time.
Without sequence numbers two copies can look alike, and the delivery count must also have risen.
"""

import hashlib
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from queue_runtime._crypto import envelope
from queue_runtime._crypto.envelope import Header
from queue_runtime._crypto.errors import NonceStoreUnavailable, Reason, VerificationFailed
from queue_runtime._crypto.nonces.store import Claim, NonceStore
from queue_runtime._crypto.sealer import Verdict
from queue_runtime._model.capabilities import Capabilities, Support
from queue_runtime._model.clock import Clock
from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MAX_DELIVERY_COUNT
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import Action, Settlement, Source

_NEVER = 2**63 - 1
_REPLAYED = "another message with the same ciphertext was received before"


def place_of(queue: str, message: ReceivedMessage) -> bytes:
    """Names a stored message across its deliveries."""
    enqueued_ms = round(message.enqueued_at.timestamp() * 1000)
    # `orders` and `orders.fifo` can be one queue.
    place = f"{queue.removesuffix('.fifo')} {message.sequence_number} {enqueued_ms}"
    return hashlib.blake2b(place.encode(), digest_size=16).digest()


class ReplayGuard:
    def __init__(
        self, store: NonceStore, ttl: float, capabilities: Capabilities, clock: Clock
    ) -> None:
        self._store = store
        self._ttl = ttl
        self._capabilities = capabilities
        self._clock = clock
        self._healthy = False
        self._unfreed: deque[Claim] = deque(maxlen=MAX_BATCH_MESSAGES)

    async def check(self, *, afresh: bool = False) -> None:
        """Raise if the store is not known to work, before any message is locked."""
        if afresh or not self._healthy:
            await self._store.check(self._clock.now())
            if claims := list(self._unfreed):
                await self._store.forget(claims)
                self._unfreed = deque(set(self._unfreed) - set(claims), MAX_BATCH_MESSAGES)
            self._healthy = True

    async def refuse_replays(self, source: Source, verdicts: Sequence[Verdict]) -> None:
        waiting = [(each, each.header) for each in verdicts if each.header and not each.problem]
        # Copies within one batch take turns, since the rightful holder need not be the first.
        while waiting:
            firsts = {header.nonce: (verdict, header) for verdict, header in reversed(waiting)}
            claims = [self._claim(source, each.stored, header) for each, header in firsts.values()]
            try:
                granted = await self._store.claim(claims, self._clock.now())
            except NonceStoreUnavailable as outage:
                self._healthy = False
                for verdict, _ in waiting:
                    verdict.problem = outage
                return
            untried = []
            for verdict, header in waiting:
                was_tried, is_taken = firsts[header.nonce][0] is verdict, header.nonce in granted
                if not was_tried and not is_taken:
                    untried.append((verdict, header))
                elif not (was_tried and is_taken):
                    verdict.problem = VerificationFailed(_REPLAYED, Reason.REPLAYED)
            waiting = untried

    async def before_settling(
        self, source: Source, messages: Sequence[ReceivedMessage], settlement: Settlement
    ) -> None:
        """Free the nonces of messages that may come back looking like copies."""
        if settlement.action is Action.RELEASE:
            feature = "release"
        elif settlement.action is Action.DEFER:
            feature = "defer"
        elif settlement.action is Action.ABANDON and settlement.delay:
            feature = "abandon_delay"
        else:
            return
        emulated = self._capabilities[feature] is Support.EMULATED
        uncounted = feature != "abandon_delay"
        changing = [m for m in messages if emulated or (uncounted and m.sequence_number is None)]
        if claims := self._claims(source, changing):
            try:
                await self._store.forget(claims)
            except NonceStoreUnavailable:
                # The gate releases them all the same, and a claim with no reply may have landed.
                # It bars the next delivery only where that must have a higher count.
                if settlement.action is Action.RELEASE:
                    self._healthy = False
                    self._unfreed += [claim for claim in claims if claim.next_turn > claim.turn]
                raise

    async def after_completing(self, source: Source, messages: Sequence[ReceivedMessage]) -> None:
        """Admit no later delivery where only a count, which a sender can forge, would tell."""
        claims = self._claims(source, [m for m in messages if m.sequence_number is None])
        if closed := {
            claim.nonce: claim._replace(turn=_NEVER, next_turn=_NEVER) for claim in claims
        }:
            await self._store.claim(list(closed.values()), self._clock.now())

    async def close(self) -> None:
        await self._store.close()

    def _claims(self, source: Source, messages: Sequence[ReceivedMessage]) -> list[Claim]:
        claims = []
        for message in messages:
            with suppress(VerificationFailed):  # Without a header it claimed nothing.
                claims.append(self._claim(source, message, envelope.parse(message.body)))
        return claims

    def _claim(self, source: Source, message: ReceivedMessage, header: Header) -> Claim:
        turn = next_turn = max(0, min(message.delivery_count, MAX_DELIVERY_COUNT))
        if message.sequence_number is not None:
            next_turn = 0
        elif source.session is None:
            # Only here must it rise: a session's messages can return without using a delivery.
            next_turn += 1
        expires_at = max(self._clock.now(), header.due_at_ms / 1000) + self._ttl
        return Claim(header.nonce, place_of(source.queue, message), turn, next_turn, expires_at)
