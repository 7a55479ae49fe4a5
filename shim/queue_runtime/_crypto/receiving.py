"""Decides what happens to each message that a receive has locked.

A message that passes verification goes to the caller, and one that fails is dead-lettered with the
reason. If an outage of the key or nonce store prevents verification, the message is released.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from queue_runtime._crypto.errors import KeyStoreUnavailable, VerificationFailed
from queue_runtime._crypto.nonces.replays import ReplayGuard
from queue_runtime._crypto.reporting import CryptoReporter
from queue_runtime._crypto.verify import Verification, Verifier
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._middleware.session_order import MAX_SESSIONS_IN_DOUBT
from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import PermanentError, QueueError

_RELEASE = Settlement(Action.RELEASE)


class ReceiveGuard:
    def __init__(
        self,
        provider: Provider,
        verifier: Verifier,
        replays: ReplayGuard | None,
        requests: RequestPool,
        reporter: CryptoReporter,
    ) -> None:
        self._provider = provider
        self._verifier = verifier
        self._replays = replays
        self._requests = requests
        self._reporter = reporter
        self._awaiting_keys: set[str] = set()
        self._unreleased: dict[str, list[Sequence[ReceivedMessage]]] = {}
        """Messages whose release failed, by session token. Later ones must not overtake them."""

    async def check(self, source: Source) -> None:
        """Raise before a receive locks messages that could not be verified or kept in order."""
        if source.session and source.session.token in self._unreleased:
            await self._release_again(source, source.session.token)
        try:
            if source.queue in self._awaiting_keys:
                await self._verifier.keys.reload()
                self._awaiting_keys.discard(source.queue)
            else:
                await self._verifier.keys.cached()
            if self._replays and not source.dead_letters:
                await self._replays.check()
        except QueueError as error:
            self._reporter.outage(source.queue, error)
            raise

    async def admit(
        self, source: Source, messages: Sequence[ReceivedMessage]
    ) -> list[ReceivedMessage]:
        """Return the messages for the caller. An outage is raised only if there are none."""
        unsettled = {id(message): message for message in messages}
        try:
            verified, waiting, outage = await self._verify(source, messages)
            if behind := await self._behind_a_halt(source, verified):
                verified = verified[: -len(behind)]
                # They are released first, as the dead letter would end their locks.
                await self._release(source, behind + waiting)
                for message in behind + waiting:
                    del unsettled[id(message)]
                waiting = []
            if not source.dead_letters:
                await self._dead_letter_refused(source, verified, unsettled)
                verified = [result for result in verified if result.problem is None]
                self._report_plaintext(source, verified)
            if waiting:
                await self._release(source, waiting)
                for message in waiting:
                    del unsettled[id(message)]
        except BaseException:
            await asyncio.shield(self._release(source, list(unsettled.values())))
            raise
        if outage and not verified:
            raise outage
        return [result.for_caller() for result in verified]

    def forget(self, source: Source) -> None:
        """Forget a closed session's failed releases, since closing it unlocked its messages."""
        if source.session:
            self._unreleased.pop(source.session.token, None)

    async def _verify(
        self, source: Source, messages: Sequence[ReceivedMessage]
    ) -> tuple[list[Verification], list[ReceivedMessage], QueueError | None]:
        """Return the results, the messages that an outage left unverified, and that outage."""
        results = await self._verifier.verify(messages)
        if not source.dead_letters:
            self._verifier.refuse_stale(results)
            if self._replays:
                await self._replays.refuse_replays(source, results)
        verified, waiting, outage = [], [], None
        for result in results:
            if result.problem and not isinstance(result.problem, VerificationFailed):
                outage = result.problem
                waiting.append(result.stored)
            elif outage and source.session:  # This keeps the session in order.
                waiting.append(result.stored)
            else:
                verified.append(result)
        if outage:
            self._reporter.outage(source.queue, outage)
        if isinstance(outage, KeyStoreUnavailable):
            self._awaiting_keys.add(source.queue)
        return verified, waiting, outage

    async def _behind_a_halt(
        self, source: Source, results: Sequence[Verification]
    ) -> list[ReceivedMessage]:
        """The messages that follow a refused one, if its dead letter will halt their session."""
        if source.session and self._provider.capabilities.supports("halt_sessions"):
            first = next((n for n, result in enumerate(results) if result.problem), len(results))
            behind = [result.stored for result in results[first + 1 :]]
            if behind and (await self._provider.get_queue(source.queue)).halt_sessions:
                return behind
        return []

    async def _dead_letter_refused(
        self, source: Source, results: Sequence[Verification], unsettled: dict[int, ReceivedMessage]
    ) -> None:
        refused = []
        for result in results:
            if isinstance(why := result.problem, VerificationFailed):
                self._reporter.refused(source.queue, result.stored, why)
                settlement = Settlement(Action.DEAD_LETTER, 0, why.reason, str(why))
                refused.append((settlement, result.stored))
        for settlement, same_settlement in groupby(refused, key=lambda pair: pair[0]):
            messages = [message for _, message in same_settlement]
            # If this fails their locks expire, and they are refused again.
            await self._try_to_settle(source, messages, settlement)
            for message in messages:
                del unsettled[id(message)]

    def _report_plaintext(self, source: Source, results: Sequence[Verification]) -> None:
        for result in results:
            if result.header is None:
                self._reporter.plaintext(source.queue, "message", result.stored.message_id)

    async def _release(self, source: Source, messages: Sequence[ReceivedMessage]) -> None:
        if not messages:
            return
        if self._replays and not source.dead_letters:
            try:
                await self._replays.before_settling(source, messages, _RELEASE)
            except QueueError as error:
                self._reporter.failed(source.queue, "free nonces", error)
        if not await self._try_to_settle(source, messages, _RELEASE) and source.session:
            self._unreleased.setdefault(source.session.token, []).append(messages)
            if len(self._unreleased) > MAX_SESSIONS_IN_DOUBT:
                del self._unreleased[next(iter(self._unreleased))]

    async def _release_again(self, source: Source, token: str) -> None:
        for messages in tuple(self._unreleased[token]):
            # The locks are gone if the first release worked after all, or the session was lost.
            with suppress(PermanentError), self._requests.borrow() as request:
                await self._provider.settle(source, messages, _RELEASE, request)
        self.forget(source)

    async def _try_to_settle(
        self, source: Source, messages: Sequence[ReceivedMessage], settlement: Settlement
    ) -> bool:
        try:
            with self._requests.borrow() as request:
                await self._provider.settle(source, messages, settlement, request)
        except QueueError as error:
            self._reporter.failed(source.queue, f"{settlement.action} messages", error)
            return False
        return True
