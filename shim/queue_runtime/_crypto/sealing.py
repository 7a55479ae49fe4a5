"""A provider that seals what goes into another, and checks what comes out."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from datetime import datetime

from queue_runtime._crypto import envelope
from queue_runtime._crypto.config import CryptoConfig
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._crypto.nonces.replays import ReplayGuard
from queue_runtime._crypto.redrive import Redrive
from queue_runtime._crypto.reporting import Reporter
from queue_runtime._crypto.sealer import Sealer, as_stored
from queue_runtime._crypto.verify import Gate
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._middleware.wrapper import ProviderWrapper
from queue_runtime._model.clock import Clock, SystemClock
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._providers.protocol import (
    Action,
    Provider,
    Relay,
    Request,
    SessionLock,
    Settlement,
    Source,
)
from queue_runtime.errors import InvalidArgument, QueueError

OVERTIME_SECONDS = 5
"""How long past its `wait` a receive goes on looking while it finds only refused messages."""


class SealingProvider(ProviderWrapper):
    """Retries belong beneath this: one of its calls may make several of `inner`'s."""

    def __init__(self, inner: Provider, config: CryptoConfig, clock: Clock | None = None) -> None:
        super().__init__(inner)
        self._clock = clock = clock or SystemClock()
        nonces = config._open_nonce_store()
        self._requests = RequestPool()
        self._sealer = Sealer(config, clock)
        self._reporter = Reporter(inner.capabilities.provider, config.plaintext_policy)
        self._replays = (
            ReplayGuard(nonces, config.nonce_ttl, inner.capabilities, clock) if nonces else None
        )
        self._gate = Gate(inner, self._sealer, self._replays, self._requests, self._reporter)

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        return await self.inner.send(queue, await self._sealer.seal(messages), request, relays)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        now = asyncio.get_running_loop().time
        deadline = now() + wait
        await self._gate.check(source)
        stored = await self.inner.receive(source, max_messages, wait, request)
        while stored:
            admitted = await self._gate.admit(source, stored)
            if admitted or now() > deadline + OVERTIME_SECONDS:
                return admitted
            # An empty answer would say that there is nothing to receive, which is not yet known.
            with self._requests.borrow() as again:
                left = max(0, deadline - now())
                stored = await self.inner.receive(source, max_messages, left, again)
        return []

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        await self._gate.check(source)
        stored = await self.inner.receive_deferred(source, sequence_numbers, request)
        return await self._gate.admit(source, stored)

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        stored = await self.inner.peek(source, max_messages, from_sequence_number)
        verdicts = await self._sealer.verify(stored)
        for verdict in verdicts:
            if verdict.problem and not isinstance(verdict.problem, VerificationFailed):
                raise verdict.problem
        return [verdict.for_caller() for verdict in verdicts]

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        stored = [as_stored(message) for message in messages]
        replays = None if source.dead_letters else self._replays
        if replays:
            await replays.before_settling(source, stored, settlement)
        await self.inner.settle(source, stored, settlement, request)
        if replays and settlement.action is Action.COMPLETE:
            try:
                await replays.after_completing(source, stored)
            except QueueError as error:
                self._reporter.failed(source.queue, "record completed nonces", error)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        stored = as_stored(message)
        stored.locked_until = until = await self.inner.renew(source, stored)
        return until

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        # On SQS, to accept a session is to receive from it.
        await self._gate.check(Source(queue))
        return await self.inner.accept_session(queue, session_id, wait, request)

    async def get_session_state(self, source: Source) -> bytes | None:
        if (state := await self.inner.get_session_state(source)) is None:
            return None
        session_id = _session_id(source)
        try:
            opened = await self._sealer.open_state(session_id, state)
        except VerificationFailed as refusal:
            text = f"the state of session {session_id!r} is refused: {refusal}"
            raise VerificationFailed(text, refusal.reason) from None
        if not envelope.is_sealed(state):
            self._reporter.plaintext(source.queue, "the state of session", session_id)
        return opened

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None:
        if state is not None:
            state = await self._sealer.seal_state(_session_id(source), state)
        await self.inner.set_session_state(source, state, request)

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        parts = self.inner, self._sealer, self._requests, self._reporter, self._clock
        return await Redrive(*parts, queue, message_ids).run()

    async def check_stores(self) -> None:
        """Raise unless this client could seal a message and judge one now."""
        await self._sealer.seal([])
        if self._replays:
            await self._replays.check(afresh=True)

    async def close(self) -> None:
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self._sealer.keys.close)
            if self._replays:
                closing.push_async_callback(self._replays.close)
            await self.inner.close()

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        await self.inner.close_session(source, failed, request)
        self._gate.forget(source)


def _session_id(source: Source) -> str:
    if source.session is None:
        raise InvalidArgument("only a held session has state")
    return source.session.session_id
