"""A provider wrapper that encrypts what is sent, and verifies and decrypts what is received."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from datetime import datetime

from msgspec.structs import replace

from queue_runtime._crypto import envelope
from queue_runtime._crypto.config import CryptoConfig
from queue_runtime._crypto.encrypt import Encryptor
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._crypto.keys.cache import KeyCache
from queue_runtime._crypto.nonces.replays import ReplayGuard
from queue_runtime._crypto.receiving import ReceiveGuard
from queue_runtime._crypto.redrive import EncryptedRedrive
from queue_runtime._crypto.replay import EncryptedReplay
from queue_runtime._crypto.reporting import CryptoReporter
from queue_runtime._crypto.verify import Verifier, as_stored
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._middleware.wrapper import ProviderWrapper
from queue_runtime._model.arguments import Action, Relay, Request, SessionLock, Settlement, Source
from queue_runtime._model.clock import Clock, SystemClock
from queue_runtime._model.history import ReplayQuery, ReplayStep
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.routes import Route
from queue_runtime._model.steps import SendStep, SettleStep, StateStep, Step
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import InvalidArgument, QueueError

OVERTIME_SECONDS = 5
"""How long past its `wait` a receive goes on looking while it finds only refused messages."""


class EncryptingProvider(ProviderWrapper):
    """This must wrap the retrying provider, because one call here may make several on `inner`."""

    def __init__(self, inner: Provider, config: CryptoConfig, clock: Clock | None = None) -> None:
        super().__init__(inner)
        self._clock = clock = clock or SystemClock()
        self._config = config
        nonces = config._open_nonce_store()
        self._requests = RequestPool()
        self._keys = KeyCache(config.key_provider, config.key_cache_ttl, clock)
        self._encryptor = Encryptor(self._keys, config.crypto_provider, clock)
        self._verifier = Verifier(self._keys, config, clock)
        self._reporter = CryptoReporter(inner.capabilities.provider, config.plaintext_policy)
        self._replays = (
            ReplayGuard(nonces, config.nonce_ttl, inner.capabilities, clock) if nonces else None
        )
        self._receive_guard = ReceiveGuard(
            inner, self._verifier, self._replays, self._requests, self._reporter
        )

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        return await self.inner.send(
            queue, await self._encryptor.encrypt(messages), request, relays
        )

    async def try_routes(self, topic: str, message: Message) -> list[Route]:
        (encrypted,) = await self._encryptor.encrypt([message])
        return await self.inner.try_routes(topic, encrypted)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        now = asyncio.get_running_loop().time
        deadline = now() + wait
        if self._config._owes_freshness_warning and not source.dead_letters:
            self._config._owes_freshness_warning = False
            self._reporter.default_freshness(source.queue, self._config.max_message_age)
        await self._receive_guard.check(source)
        stored = await self.inner.receive(source, max_messages, wait, request)
        while stored:
            admitted = await self._receive_guard.admit(source, stored)
            if admitted or now() > deadline + OVERTIME_SECONDS:
                return admitted
            # All were refused. Receive again, because an empty result would mean an empty queue.
            with self._requests.borrow() as again:
                left = max(0, deadline - now())
                stored = await self.inner.receive(source, max_messages, left, again)
        return []

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        await self._receive_guard.check(source)
        stored = await self.inner.receive_deferred(source, sequence_numbers, request)
        return await self._receive_guard.admit(source, stored)

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        return await self._shown(await self.inner.peek(source, max_messages, from_sequence_number))

    async def read_sent(self, queue: str, sequence_numbers: Sequence[int]) -> list[ReceivedMessage]:
        return await self._shown(await self.inner.read_sent(queue, sequence_numbers))

    async def _shown(self, stored: Sequence[ReceivedMessage]) -> list[ReceivedMessage]:
        results = await self._verifier.verify(stored)
        for result in results:
            if result.problem and not isinstance(result.problem, VerificationFailed):
                raise result.problem
        return [result.for_caller() for result in results]

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        settlement = _without_failure_text(settlement)
        stored = await self._before_settling(source, messages, settlement)
        await self.inner.settle(source, stored, settlement, request)
        await self._after_settling(source, stored, settlement)

    async def _before_settling(
        self, source: Source, messages: Sequence[ReceivedMessage], settlement: Settlement
    ) -> list[ReceivedMessage]:
        """Returns the messages as the provider stores them."""
        stored = [as_stored(message) for message in messages]
        if self._replays and not source.dead_letters:
            await self._replays.before_settling(source, stored, settlement)
        return stored

    async def _after_settling(
        self, source: Source, stored: Sequence[ReceivedMessage], settlement: Settlement
    ) -> None:
        if self._replays and not source.dead_letters and settlement.action is Action.COMPLETE:
            try:
                await self._replays.after_completing(source, stored)
            except QueueError as error:
                self._reporter.failed(source.queue, "record completed nonces", error)

    async def transact(self, steps: Sequence[Step], request: Request) -> list[SendResult]:
        stored = [await self._stored_step(step) for step in steps]
        results = await self.inner.transact(stored, request)
        for step in stored:
            if isinstance(step, SettleStep):
                await self._after_settling(step.source, step.messages, step.settlement)
        return results

    async def _stored_step(self, step: Step) -> Step:
        if isinstance(step, SendStep):
            return SendStep(step.queue, await self._encryptor.encrypt(step.messages))
        if isinstance(step, SettleStep):
            stored = await self._before_settling(step.source, step.messages, step.settlement)
            return SettleStep(
                step.source, step.receipts, _without_failure_text(step.settlement), stored
            )
        if isinstance(step, StateStep) and step.state is not None:
            state = await self._encryptor.encrypt_state(_session_id(step.source), step.state)
            return StateStep(step.source, state)
        return step

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        stored = as_stored(message)
        stored.locked_until = until = await self.inner.renew(source, stored)
        return until

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        # On SQS, to accept a session is to receive from it.
        await self._receive_guard.check(Source(queue))
        return await self.inner.accept_session(queue, session_id, wait, request)

    async def get_session_state(self, source: Source) -> bytes | None:
        if (state := await self.inner.get_session_state(source)) is None:
            return None
        session_id = _session_id(source)
        try:
            decrypted = await self._verifier.decrypt_state(session_id, state)
        except VerificationFailed as refusal:
            text = f"the state of session {session_id!r} is refused: {refusal}"
            raise VerificationFailed(text, refusal.reason) from None
        if not envelope.is_encrypted(state):
            self._reporter.plaintext(source.queue, "the state of session", session_id)
        return decrypted

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None:
        if state is not None:
            state = await self._encryptor.encrypt_state(_session_id(source), state)
        await self.inner.set_session_state(source, state, request)

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        parts = self.inner, self._encryptor, self._verifier, self._requests, self._reporter
        return await EncryptedRedrive(*parts, self._clock, queue, message_ids).run()

    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        parts = self.inner, self._encryptor, self._verifier, self._requests, self._reporter
        return await EncryptedReplay(*parts).step(queue, query)

    async def redrive_selected(self, queue: str, sequence_numbers: Sequence[int]) -> int:
        self.capabilities.require("selection")
        parts = self.inner, self._encryptor, self._verifier, self._requests, self._reporter
        return await EncryptedRedrive(*parts, self._clock, queue, None, sequence_numbers).run()

    async def check_stores(self) -> None:
        """Raise unless this client could encrypt and verify a message now."""
        await self._encryptor.current_key()
        if self._replays:
            await self._replays.check(force=True)

    async def close(self) -> None:
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self._keys.close)
            if self._replays:
                closing.push_async_callback(self._replays.close)
            await self.inner.close()

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        await self.inner.close_session(source, failed, request)
        self._receive_guard.forget(source)


def _without_failure_text(settlement: Settlement) -> Settlement:
    """An exception's text may quote the decrypted body, so only its type is stored."""
    is_abandon = settlement.action is Action.ABANDON
    return replace(settlement, description=None) if is_abandon else settlement


def _session_id(source: Source) -> str:
    if source.session is None:
        raise InvalidArgument("only a held session has state")
    return source.session.session_id
