"""Decrypts received messages and session state, and checks their authenticity and age."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter

from queue_runtime._crypto import envelope
from queue_runtime._crypto.config import CryptoConfig, PlaintextPolicy
from queue_runtime._crypto.envelope import BoundIds, Header, Purpose
from queue_runtime._crypto.errors import RefusalReason, VerificationFailed
from queue_runtime._crypto.keys.cache import KeyCache
from queue_runtime._crypto.keys.key_set import KeySet
from queue_runtime._model.clock import Clock
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime.errors import QueueError

UNVERIFIED_PROPERTY = "qrt-unverified"

_received_fields = attrgetter(*(each.name for each in fields(ReceivedMessage)))


@dataclass(slots=True, repr=False)
class DecryptedMessage(ReceivedMessage):
    """A message as the caller sees it, which also holds the message as the provider `stored` it.

    Some providers settle by sending a copy, so they must get `stored` back, never the plaintext.
    """

    stored: ReceivedMessage = field(kw_only=True, compare=False)

    @classmethod
    def of(cls, stored: ReceivedMessage, body: bytes) -> "DecryptedMessage":
        decrypted = cls(*_received_fields(stored), stored=stored)
        decrypted.body = body
        decrypted.properties = dict(stored.properties)
        return decrypted


def as_stored(message: ReceivedMessage) -> ReceivedMessage:
    return message.stored if isinstance(message, DecryptedMessage) else message


@dataclass(slots=True)
class Verification:
    """The result of verifying one message. `body` can be trusted if there is no `problem`."""

    stored: ReceivedMessage
    body: bytes = field(repr=False)
    header: Header | None = None
    """This is None if the message is not encrypted, or its header cannot be read."""
    problem: QueueError | None = None
    """`VerificationFailed` refuses the message. Any other error is an outage of a store."""

    def for_caller(self) -> ReceivedMessage:
        if self.header is None and self.problem is None:
            return self.stored
        if not isinstance(self.problem, VerificationFailed):
            return DecryptedMessage.of(self.stored, self.body)
        marked = DecryptedMessage.of(self.stored, self.stored.body)
        marked.properties[UNVERIFIED_PROPERTY] = self.problem.reason
        return marked


class Verifier:
    def __init__(self, keys: KeyCache, config: CryptoConfig, clock: Clock) -> None:
        self.keys = keys
        self._config = config
        self._cipher = config.crypto_provider
        self._clock = clock

    async def decrypt_state(self, session_id: str, state: bytes) -> bytes:
        if not envelope.is_encrypted(state):
            self._check_plaintext_is_allowed()
            return state
        header = envelope.parse(state)
        keys = await self.keys.cached()
        if header.key_id not in keys:
            keys = await self.keys.reload()
        ids = BoundIds(None, session_id, None)
        return self._decrypt(keys, header, Purpose.SESSION_STATE, ids, state)

    async def verify(self, messages: Sequence[ReceivedMessage]) -> list[Verification]:
        """Decrypt each message and check that it is authentic. `refuse_stale` checks its age."""
        results = [self._read_header(message) for message in messages]
        encrypted = [(result, result.header) for result in results if result.header]
        if not encrypted:
            return results
        keys, outage = await self._keys_for({header.key_id for _, header in encrypted})
        for result, header in encrypted:
            if keys is None or (outage and header.key_id not in keys):
                result.problem = outage
                continue
            ids = BoundIds.of(result.stored)
            try:
                result.body = self._decrypt(keys, header, Purpose.MESSAGE, ids, result.body)
            except VerificationFailed as refusal:
                result.problem = refusal.with_traceback(None)
        return results

    def refuse_stale(self, results: Sequence[Verification]) -> None:
        if self._config.validate_freshness:
            now = self._clock.now()
            for result in results:
                if result.header and not result.problem:
                    result.problem = self._staleness(result.header, result.stored, now)

    def _staleness(
        self, header: Header, message: ReceivedMessage, now: float
    ) -> VerificationFailed | None:
        limit = self._config.max_message_age
        at_enqueue = self._config.freshness == "enqueue"
        age = (message.enqueued_at.timestamp() if at_enqueue else now) - header.due_at_ms / 1000
        ahead = header.encrypted_at_ms / 1000 - now
        # Stored times are whole milliseconds, so one millisecond is allowed for rounding.
        if ahead > limit + 0.001:
            text = f"sealed {ahead:,.0f} s in the future; check the clocks of sender and receiver"
        elif age <= limit + 0.001:
            return None
        elif at_enqueue:
            text = f"{age:,.1f} s old when it was enqueued, and max_message_age is {limit:g} s"
        else:
            text = (
                f"{age:,.1f} s old when it was received, and max_message_age is {limit:g} s; "
                'to let a backlog wait, set freshness="enqueue" on the receivers. '
                "To deliver this message, redrive it with the keys, which encrypts it again"
            )
        return VerificationFailed(text, RefusalReason.STALE)

    def _read_header(self, message: ReceivedMessage) -> Verification:
        try:
            if envelope.is_encrypted(message.body):
                return Verification(message, message.body, envelope.parse(message.body))
            self._check_plaintext_is_allowed()
        except VerificationFailed as refusal:
            return Verification(message, message.body, problem=refusal.with_traceback(None))
        return Verification(message, message.body)

    def _check_plaintext_is_allowed(self) -> None:
        if self._config.plaintext_policy is PlaintextPolicy.REJECT:
            raise VerificationFailed(
                "it is not encrypted, and plaintext_policy is 'reject'", RefusalReason.PLAINTEXT
            )

    async def _keys_for(self, key_ids: set[str]) -> tuple[KeySet | None, QueueError | None]:
        """Return the keys at hand, and the error if the store could not be asked for the others."""
        keys = None
        try:
            keys = await self.keys.cached()
            if not all(key_id in keys for key_id in key_ids):
                keys = await self.keys.reload()
        except QueueError as outage:
            return keys, outage
        return keys, None

    def _decrypt(
        self, keys: KeySet, header: Header, purpose: Purpose, ids: BoundIds, body: bytes
    ) -> bytes:
        if (key := keys.get(header.key_id)) is None:
            raise VerificationFailed(
                f"sealed under key {header.key_id!r}, which the key provider does not have",
                RefusalReason.UNKNOWN_KEY,
            )
        if header.purpose != purpose:
            raise VerificationFailed(f"not sealed as a {purpose.name.lower().replace('_', ' ')}")
        plaintext = envelope.decrypt(self._cipher, key, header, ids, body)
        if key.expired(header.encrypted_at_ms / 1000):
            raise VerificationFailed(
                f"sealed under key {key.id!r} after it expired, at {key.expires_at}",
                RefusalReason.EXPIRED_KEY,
            )
        return plaintext
