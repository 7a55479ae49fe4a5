"""Telling a replay from a redelivery.

Both carry a nonce that has been seen before. A redelivery is the same stored message again, so a
nonce belongs to the first stored message that carries it. That message is identified by its queue,
sequence number and enqueue time. On a provider without sequence numbers two copies can have the
same identity, so there a redelivery must also have a higher delivery count.

A topic makes several copies of one ciphertext. Each subscription, and each rule that makes a copy
of its own, therefore tracks the nonce apart from the others.
"""

import hashlib
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from queue_runtime._crypto import envelope
from queue_runtime._crypto.envelope import Header
from queue_runtime._crypto.errors import NonceStoreUnavailable, RefusalReason, VerificationFailed
from queue_runtime._crypto.nonces.store import NonceClaim, NonceStore
from queue_runtime._crypto.verify import Verification
from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.capabilities import Capabilities, Support
from queue_runtime._model.clock import Clock
from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MAX_DELIVERY_COUNT
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.topics import split_subscription_path

_NEVER = 2**63 - 1
_REPLAYED = "another message with the same ciphertext was received before"


def stored_message_id(queue: str, message: ReceivedMessage) -> bytes:
    """Return an id that is the same for every delivery of one stored message."""
    enqueued_ms = round(message.enqueued_at.timestamp() * 1000)
    # `orders` and `orders.fifo` can be one queue.
    identity = f"{queue.removesuffix('.fifo')} {message.sequence_number} {enqueued_ms}"
    return hashlib.blake2b(identity.encode(), digest_size=16).digest()


def _as_tracked(source: Source, message: ReceivedMessage, header: Header) -> Header:
    """The header, with the nonce under which this copy is tracked."""
    subscription = source.queue if split_subscription_path(source.queue) else ""
    if not (subscription or message._route):
        return header
    scope = f"{subscription} {message._route}".encode()
    digest = hashlib.blake2b(header.nonce + scope, digest_size=envelope.NONCE_BYTES)
    return header._replace(nonce=digest.digest())


class ReplayGuard:
    def __init__(
        self, store: NonceStore, ttl: float, capabilities: Capabilities, clock: Clock
    ) -> None:
        self._store = store
        self._ttl = ttl
        self._capabilities = capabilities
        self._clock = clock
        self._healthy = False
        self._to_free: deque[NonceClaim] = deque(maxlen=MAX_BATCH_MESSAGES)

    async def check(self, *, force: bool = False) -> None:
        """Raise if the store is not known to work, before any message is locked."""
        if force or not self._healthy:
            await self._store.check(self._clock.now())
            if claims := list(self._to_free):
                await self._store.forget(claims)
                self._to_free = deque(set(self._to_free) - set(claims), MAX_BATCH_MESSAGES)
            self._healthy = True

    async def refuse_replays(self, source: Source, results: Sequence[Verification]) -> None:
        waiting = [
            (each, _as_tracked(source, each.stored, each.header))
            for each in results
            if each.header and not each.problem
        ]
        # Copies in one batch claim one after another, since the nonce's holder may not be first.
        while waiting:
            firsts = {header.nonce: (result, header) for result, header in reversed(waiting)}
            claims = [self._claim(source, each.stored, header) for each, header in firsts.values()]
            try:
                granted = await self._store.claim(claims, self._clock.now())
            except NonceStoreUnavailable as outage:
                self._healthy = False
                for result, _ in waiting:
                    result.problem = outage
                return
            untried = []
            for result, header in waiting:
                was_tried, is_taken = firsts[header.nonce][0] is result, header.nonce in granted
                if not was_tried and not is_taken:
                    untried.append((result, header))
                elif not (was_tried and is_taken):
                    result.problem = VerificationFailed(_REPLAYED, RefusalReason.REPLAYED)
            waiting = untried

    async def before_settling(
        self, source: Source, messages: Sequence[ReceivedMessage], settlement: Settlement
    ) -> None:
        """Free the nonces of messages whose next delivery could be mistaken for a replay."""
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
                # `ReceiveGuard` releases the messages anyway, and their claims may be stored. A
                # claim that demands a higher delivery count would refuse the next delivery, so
                # `check` frees it once the store is back.
                if settlement.action is Action.RELEASE:
                    self._healthy = False
                    self._to_free += [claim for claim in claims if claim.next_turn > claim.turn]
                raise

    async def after_completing(self, source: Source, messages: Sequence[ReceivedMessage]) -> None:
        """Close the nonces of messages with no sequence number, as a count can be forged."""
        claims = self._claims(source, [m for m in messages if m.sequence_number is None])
        if closed := {
            claim.nonce: claim._replace(turn=_NEVER, next_turn=_NEVER) for claim in claims
        }:
            await self._store.claim(list(closed.values()), self._clock.now())

    async def close(self) -> None:
        await self._store.close()

    def _claims(self, source: Source, messages: Sequence[ReceivedMessage]) -> list[NonceClaim]:
        claims = []
        for message in messages:
            with suppress(VerificationFailed):  # A plaintext message has no nonce.
                header = _as_tracked(source, message, envelope.parse(message.body))
                claims.append(self._claim(source, message, header))
        return claims

    def _claim(self, source: Source, message: ReceivedMessage, header: Header) -> NonceClaim:
        turn = next_turn = max(0, min(message.delivery_count, MAX_DELIVERY_COUNT))
        if message.sequence_number is not None:
            next_turn = 0
        elif source.session is None:
            # Sessions are exempt, as their messages can be redelivered with the same count.
            next_turn += 1
        expires_at = max(self._clock.now(), header.due_at_ms / 1000) + self._ttl
        return NonceClaim(
            header.nonce, stored_message_id(source.queue, message), turn, next_turn, expires_at
        )
