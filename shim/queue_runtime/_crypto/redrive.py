"""Redrive with encryption. Authentic dead letters are encrypted again, which resets their age.

Each copy is sent before its dead letter is completed. A dead letter that is skipped stays locked
until the run ends, because only that lets every provider deliver the ones behind it.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress

from queue_runtime._crypto.encrypt import Encryptor, with_body
from queue_runtime._crypto.errors import RefusalReason, VerificationFailed
from queue_runtime._crypto.nonces.replays import stored_message_id
from queue_runtime._crypto.reporting import CryptoReporter
from queue_runtime._crypto.verify import Verification, Verifier
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._model.arguments import Action, Relay, Settlement, Source
from queue_runtime._model.capabilities import Support
from queue_runtime._model.clock import Clock
from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MIB
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._model.uptime import uptime_of
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import LockLost, QueueError, Unsupported

MAX_PASSED_MESSAGES = 100_000
MAX_PASSED_BYTES = 256 * MIB

_BATCH_MESSAGES = 500
_BATCH_BYTES = 32 * MIB
_RECEIVE_MESSAGES = 100
_RENEWALS_AT_ONCE = 50
# Service Bus's standard tier takes no larger batch.
_SEND_BYTES = 128 * 1024
_REPEAT_WINDOW = 86400


class EncryptedRedrive:
    def __init__(
        self,
        provider: Provider,
        encryptor: Encryptor,
        verifier: Verifier,
        requests: RequestPool,
        reporter: CryptoReporter,
        clock: Clock,
        queue: str,
        message_ids: Sequence[str] | None,
        sequence_numbers: Sequence[int] | None = None,
    ) -> None:
        self._provider = provider
        self._encryptor = encryptor
        self._verifier = verifier
        self._requests = requests
        self._reporter = reporter
        self._uptime = uptime_of(clock)
        self._source = Source(queue, dead_letters=True)
        self._wanted = None if message_ids is None else set(message_ids)
        self._numbers = None if sequence_numbers is None else set(sequence_numbers)
        self._exact = provider.capabilities["exact_stats"] is Support.NATIVE
        self._held: dict[int, ReceivedMessage] = {}
        self._sent: set[int] = set()
        self._moved = self._lost = 0
        self._half_a_lock = self._renewed_at = 0.0

    async def run(self) -> int:
        queue = self._source.queue
        await self._encryptor.current_key()  # Without a usable key, fail before locking anything.
        self._half_a_lock = (await self._provider.get_queue(queue)).lock_duration / 2
        present = (await self._provider.stats(queue)).dead_lettered
        self._renewed_at = self._uptime()
        try:
            # The count bounds the run, because a consumer may dead-letter the copies again.
            while not self._exact or self._moved < present:
                if not (batch := await self._take(self._uptime() + self._half_a_lock / 4)):
                    break
                await self._move(await self._movable(batch))
                self._check_bounds()
                await self._renew_locks_if_due()
        finally:
            await self._release_held()
        return self._moved

    async def _take(self, deadline: float) -> list[ReceivedMessage]:
        """Lock the next dead letters, and put them in the order in which they were sent."""
        batch: list[ReceivedMessage] = []
        size = 0
        while len(batch) < _BATCH_MESSAGES and size < _BATCH_BYTES:
            # A cloud may return nothing to a receive that does not wait, even with messages ready.
            wait = 0 if self._exact or batch else 1
            with self._requests.borrow() as request:
                got = await self._provider.receive(self._source, _RECEIVE_MESSAGES, wait, request)
            self._held.update((id(message), message) for message in got)
            batch += got
            size += sum(len(message.body) for message in got)
            if not got or self._uptime() > deadline:
                break
        if self._provider.capabilities.supports("sequence_numbers"):
            return sorted(batch, key=lambda message: message.sequence_number or 0)
        return sorted(batch, key=lambda message: message.enqueued_at)

    async def _movable(self, batch: Sequence[ReceivedMessage]) -> list[Verification]:
        movable = []
        for result in await self._verifier.verify(list(filter(self._is_wanted, batch))):
            if result.problem is None:
                movable.append(result)
            elif isinstance(result.problem, VerificationFailed):
                self._reporter.not_redriven(self._source.queue, result.stored, result.problem)
            else:
                raise result.problem
        return movable

    def _is_wanted(self, message: ReceivedMessage) -> bool:
        if _fingerprint(message) in self._sent:
            return False
        if self._numbers is not None and message.sequence_number not in self._numbers:
            return False
        if self._wanted is None:
            # A new nonce would let a replay succeed, so one is moved only if asked for by id.
            return message.dead_letter_reason != RefusalReason.REPLAYED
        return message.message_id in self._wanted

    async def _move(self, results: Sequence[Verification]) -> None:
        results = sorted(results, key=lambda result: result.stored.session_id or "")
        copies = [await self._copy(result) for result in results]
        # A batch that is not atomic could store a session's later message without an earlier one.
        atomic = self._provider.capabilities.supports("atomic_batch")
        start = size = 0
        for end, copy in enumerate(copies, 1):
            size += len(copy.body)
            following = copies[end] if end < len(copies) else None
            if (
                following is None
                or not atomic
                or following.session_id != copy.session_id
                or size + len(following.body) > _SEND_BYTES
            ):
                await self._renew_locks_if_due()
                await self._transfer([v.stored for v in results[start:end]], copies[start:end])
                start, size = end, 0

    async def _copy(self, result: Verification) -> Message:
        copy = with_body(result.stored, result.body)
        copy.delay = copy.scheduled_for = None
        # Plaintext is not encrypted, as that would make an unknown sender's message look authentic.
        return (await self._encryptor.encrypt([copy]))[0] if result.header else copy

    async def _transfer(self, originals: list[ReceivedMessage], copies: list[Message]) -> None:
        relays = [
            Relay(self._relay_id(message), _REPEAT_WINDOW, replaces=message.sequence_number or 0)
            for message in originals
        ]
        with self._requests.borrow() as request:
            await self._provider.send(self._source.queue, copies, request, relays)
        await self._settle(originals, Action.COMPLETE)
        for message in originals:
            self._held.pop(id(message), None)
        self._moved += len(originals)
        if not self._exact:
            self._sent.update(map(_fingerprint, copies))

    def _relay_id(self, message: ReceivedMessage) -> str:
        """Each attempt at a dead letter gets the same id, so a repeated run adds no second copy."""
        digest = hashlib.blake2b(stored_message_id(self._source.queue, message), digest_size=16)
        digest.update(message.body)
        digest.update(message.message_id.encode(errors="surrogatepass"))
        return f"redrive-{digest.hexdigest()}"

    def _check_bounds(self) -> None:
        size = sum(len(message.body) for message in self._held.values())
        # A dead letter whose lock was lost is received again. Counting it keeps the run finite.
        if len(self._held) + self._lost > MAX_PASSED_MESSAGES or size > MAX_PASSED_BYTES:
            raise Unsupported(
                f"redrive moved {self._moved:,} and stopped: it can pass over at most "
                f"{MAX_PASSED_MESSAGES:,} dead letters or {MAX_PASSED_BYTES // MIB} MiB "
                "that stay behind; remove or redrive those first"
            )

    async def _renew_locks_if_due(self) -> None:
        if self._uptime() - self._renewed_at < self._half_a_lock:
            return
        self._renewed_at = self._uptime()
        held = list(self._held.values())
        for start in range(0, len(held), _RENEWALS_AT_ONCE):
            some = held[start : start + _RENEWALS_AT_ONCE]
            renewals = (self._provider.renew(self._source, message) for message in some)
            outcomes = await asyncio.gather(*renewals, return_exceptions=True)
            for message, outcome in zip(some, outcomes, strict=True):
                if isinstance(outcome, LockLost):
                    del self._held[id(message)]
                    self._lost += 1
                elif isinstance(outcome, BaseException):
                    raise outcome

    async def _release_held(self) -> None:
        held = list(self._held.values())
        for start in range(0, len(held), MAX_BATCH_MESSAGES):
            # If this fails the locks expire, which is harmless to a dead letter.
            with suppress(QueueError):
                await self._settle(held[start : start + MAX_BATCH_MESSAGES], Action.RELEASE)

    async def _settle(self, messages: Sequence[ReceivedMessage], action: Action) -> None:
        with self._requests.borrow() as request:
            await self._provider.settle(self._source, messages, Settlement(action), request)


def _fingerprint(message: Message) -> int:
    return hash((message.message_id, message.body))
