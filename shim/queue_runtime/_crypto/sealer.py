"""Sealing bodies under the current key, and judging the ones that come back."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter

from queue_runtime._crypto import envelope
from queue_runtime._crypto.config import CryptoConfig, PlaintextPolicy
from queue_runtime._crypto.envelope import Binding, Header, Purpose
from queue_runtime._crypto.errors import Reason, VerificationFailed
from queue_runtime._crypto.keys.cache import KeyCache
from queue_runtime._crypto.keys.key_set import Key, KeySet
from queue_runtime._model.clock import Clock
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime.errors import InvalidArgument, QueueError

UNVERIFIED_PROPERTY = "qrt-unverified"

_sendable_fields = attrgetter(*(each.name for each in fields(Message)))
_received_fields = attrgetter(*(each.name for each in fields(ReceivedMessage)))


@dataclass(slots=True, repr=False)
class OpenedMessage(ReceivedMessage):
    """A message as the caller sees it, and as the provider `stored` it.

    Some providers settle by sending a copy, so they must get `stored` back, never the plaintext.
    """

    stored: ReceivedMessage = field(kw_only=True, compare=False)

    @classmethod
    def of(cls, stored: ReceivedMessage, body: bytes) -> "OpenedMessage":
        opened = cls(*_received_fields(stored), stored=stored)
        opened.body = body
        opened.properties = dict(stored.properties)
        return opened


def as_stored(message: ReceivedMessage) -> ReceivedMessage:
    return message.stored if isinstance(message, OpenedMessage) else message


def with_body(message: Message, body: bytes) -> Message:
    """A copy to send. The fields have been checked already, so they are not checked again."""
    copy = Message.__new__(Message)
    for name, value in zip(Message.__slots__, _sendable_fields(message), strict=True):
        setattr(copy, name, value)
    copy.body = body
    return copy


@dataclass(slots=True)
class Verdict:
    """What one stored message turned out to be. Without a `problem`, `body` can be trusted."""

    stored: ReceivedMessage
    body: bytes = field(repr=False)
    header: Header | None = None
    """None for a message that is not sealed."""
    problem: QueueError | None = None
    """A `VerificationFailed` refuses the message; any other error means it cannot be judged yet."""

    def for_caller(self) -> ReceivedMessage:
        if self.header is None and self.problem is None:
            return self.stored
        if not isinstance(self.problem, VerificationFailed):
            return OpenedMessage.of(self.stored, self.body)
        marked = OpenedMessage.of(self.stored, self.stored.body)
        marked.properties[UNVERIFIED_PROPERTY] = self.problem.reason
        return marked


class Sealer:
    def __init__(self, config: CryptoConfig, clock: Clock) -> None:
        self.keys = KeyCache(config.key_provider, config.key_cache_ttl, clock)
        self._config = config
        self._cipher = config.crypto_provider
        self._clock = clock

    async def seal(self, messages: Sequence[Message]) -> list[Message]:
        key, now = await self._sealing_key()
        return [
            with_body(
                message,
                self._seal(
                    key, Purpose.MESSAGE, _binding(message), message.body, now, _due(message, now)
                ),
            )
            for message in messages
        ]

    async def seal_state(self, session_id: str, state: bytes) -> bytes:
        key, now = await self._sealing_key()
        binding = Binding(None, session_id, None)
        return self._seal(key, Purpose.SESSION_STATE, binding, state, now, now)

    async def open_state(self, session_id: str, state: bytes) -> bytes:
        if not envelope.is_sealed(state):
            self._check_plaintext_is_allowed()
            return state
        header = envelope.parse(state)
        keys = await self.keys.recent()
        if header.key_id not in keys:
            keys = await self.keys.latest()
        binding = Binding(None, session_id, None)
        return self._open(keys, header, Purpose.SESSION_STATE, binding, state)

    async def verify(self, messages: Sequence[ReceivedMessage]) -> list[Verdict]:
        """Judge whether each is authentic, whatever its age."""
        verdicts = [self._read_header(message) for message in messages]
        sealed = [(verdict, verdict.header) for verdict in verdicts if verdict.header]
        if not sealed:
            return verdicts
        keys, outage = await self._keys_for({header.key_id for _, header in sealed})
        for verdict, header in sealed:
            if keys is None or (outage and header.key_id not in keys):
                verdict.problem = outage
                continue
            binding = _binding(verdict.stored)
            try:
                verdict.body = self._open(keys, header, Purpose.MESSAGE, binding, verdict.body)
            except VerificationFailed as refusal:
                verdict.problem = refusal.with_traceback(None)
        return verdicts

    def refuse_stale(self, verdicts: Sequence[Verdict]) -> None:
        if self._config.validate_freshness:
            now = self._clock.now()
            for verdict in verdicts:
                if verdict.header and not verdict.problem:
                    verdict.problem = self._staleness(verdict.header, verdict.stored, now)

    def _staleness(
        self, header: Header, message: ReceivedMessage, now: float
    ) -> VerificationFailed | None:
        limit = self._config.max_message_age
        at_enqueue = self._config.freshness == "enqueue"
        age = (message.enqueued_at.timestamp() if at_enqueue else now) - header.due_at_ms / 1000
        ahead = header.sealed_at_ms / 1000 - now
        # Stored times are whole milliseconds, so a fraction of one decides nothing.
        if ahead > limit + 0.001:
            text = f"sealed {ahead:,.0f} s in the future; check the clocks of sender and receiver"
        elif age <= limit + 0.001:
            return None
        elif at_enqueue:
            text = f"{age:,.1f} s old when it was enqueued, and max_message_age is {limit:g} s"
        else:
            text = (
                f"{age:,.1f} s old when it was received, and max_message_age is {limit:g} s; "
                'to let a backlog wait, set freshness="enqueue"'
            )
        return VerificationFailed(text, Reason.STALE)

    async def _sealing_key(self) -> tuple[Key, float]:
        key = (await self.keys.recent()).current
        if key.expired(now := self._clock.now()):
            key = (await self.keys.latest()).current
            if key.expired(now := self._clock.now()):
                raise InvalidArgument(
                    f"the current key, {key.id!r}, expired at {key.expires_at}: "
                    "make a new one current, as `qrt keys rotate` does"
                )
        return key, now

    def _seal(
        self, key: Key, purpose: Purpose, binding: Binding, body: bytes, now: float, due: float
    ) -> bytes:
        nonce = os.urandom(envelope.NONCE_BYTES)
        algorithm = self._cipher.algorithm
        header = Header(algorithm, purpose, int(now * 1000), int(due * 1000), nonce, key.id)
        return envelope.seal(self._cipher, key, header, binding, body)

    def _read_header(self, message: ReceivedMessage) -> Verdict:
        try:
            if envelope.is_sealed(message.body):
                return Verdict(message, message.body, envelope.parse(message.body))
            self._check_plaintext_is_allowed()
        except VerificationFailed as refusal:
            return Verdict(message, message.body, problem=refusal.with_traceback(None))
        return Verdict(message, message.body)

    def _check_plaintext_is_allowed(self) -> None:
        if self._config.plaintext_policy is PlaintextPolicy.REJECT:
            raise VerificationFailed(
                "it is not encrypted, and plaintext_policy is 'reject'", Reason.PLAINTEXT
            )

    async def _keys_for(self, key_ids: set[str]) -> tuple[KeySet | None, QueueError | None]:
        """The best keys to be had, and the error if those may be incomplete."""
        keys = None
        try:
            keys = await self.keys.recent()
            if not all(key_id in keys for key_id in key_ids):
                keys = await self.keys.latest()
        except QueueError as outage:
            return keys, outage
        return keys, None

    def _open(
        self, keys: KeySet, header: Header, purpose: Purpose, binding: Binding, body: bytes
    ) -> bytes:
        if (key := keys.get(header.key_id)) is None:
            raise VerificationFailed(
                f"sealed under key {header.key_id!r}, which the key provider does not have",
                Reason.UNKNOWN_KEY,
            )
        if header.purpose != purpose:
            raise VerificationFailed(f"not sealed as a {purpose.name.lower().replace('_', ' ')}")
        plaintext = envelope.unseal(self._cipher, key, header, binding, body)
        if key.expired(header.sealed_at_ms / 1000):
            raise VerificationFailed(
                f"sealed under key {key.id!r} after it expired, at {key.expires_at}",
                Reason.EXPIRED_KEY,
            )
        return plaintext


def _binding(message: Message) -> Binding:
    return Binding(message.message_id, message.session_id, message.correlation_id)


def _due(message: Message, now: float) -> float:
    if message.scheduled_for is not None:
        return max(now, message.scheduled_for.timestamp())
    return now + (message.delay or 0)
