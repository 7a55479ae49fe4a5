"""What stands between a receive and its caller.

Every locked message ends one of three ways: handed over, dead-lettered with a reason, or, if it
cannot be judged yet, given back.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from queue_runtime._crypto.errors import KeyStoreUnavailable, VerificationFailed
from queue_runtime._crypto.nonces.replays import ReplayGuard
from queue_runtime._crypto.reporting import Reporter
from queue_runtime._crypto.sealer import Sealer, Verdict
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._middleware.session_order import MAX_SESSIONS_IN_DOUBT
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import Action, Provider, Settlement, Source
from queue_runtime.errors import PermanentError, QueueError

_RELEASE = Settlement(Action.RELEASE)


class Gate:
    def __init__(
        self,
        provider: Provider,
        sealer: Sealer,
        replays: ReplayGuard | None,
        requests: RequestPool,
        reporter: Reporter,
    ) -> None:
        self._provider = provider
        self._sealer = sealer
        self._replays = replays
        self._requests = requests
        self._reporter = reporter
        self._awaiting_keys: set[str] = set()
        self._unreleased: dict[str, list[Sequence[ReceivedMessage]]] = {}
        """By session token: what may still be locked there, and so must not be overtaken."""

    async def check(self, source: Source) -> None:
        """Raise now, with nothing locked, if messages could not be judged or kept in order."""
        if source.session and source.session.token in self._unreleased:
            await self._release_again(source, source.session.token)
        try:
            if source.queue in self._awaiting_keys:
                await self._sealer.keys.latest()
                self._awaiting_keys.discard(source.queue)
            else:
                await self._sealer.keys.recent()
            if self._replays and not source.dead_letters:
                await self._replays.check()
        except QueueError as error:
            self._reporter.outage(source.queue, error)
            raise

    async def admit(
        self, source: Source, messages: Sequence[ReceivedMessage]
    ) -> list[ReceivedMessage]:
        """The messages that the caller may have. Raises only if an outage leaves none."""
        unsettled = {id(message): message for message in messages}
        try:
            judged, waiting, outage = await self._judge(source, messages)
            if not source.dead_letters:
                await self._dead_letter_refused(source, judged, unsettled)
                judged = [verdict for verdict in judged if verdict.problem is None]
                self._report_plaintext(source, judged)
            if waiting:
                await self._give_back(source, waiting)
                for message in waiting:
                    del unsettled[id(message)]
        except BaseException:
            await asyncio.shield(self._give_back(source, list(unsettled.values())))
            raise
        if outage and not judged:
            raise outage
        return [verdict.for_caller() for verdict in judged]

    def forget(self, source: Source) -> None:
        """The session is closed, which freed whatever was locked in it."""
        if source.session:
            self._unreleased.pop(source.session.token, None)

    async def _judge(
        self, source: Source, messages: Sequence[ReceivedMessage]
    ) -> tuple[list[Verdict], list[ReceivedMessage], QueueError | None]:
        """The verdicts, the messages that must wait for one, and the outage that they wait on."""
        verdicts = await self._sealer.verify(messages)
        if not source.dead_letters:
            self._sealer.refuse_stale(verdicts)
            if self._replays:
                await self._replays.refuse_replays(source, verdicts)
        judged, waiting, outage = [], [], None
        for verdict in verdicts:
            if verdict.problem and not isinstance(verdict.problem, VerificationFailed):
                outage = verdict.problem
                waiting.append(verdict.stored)
            elif outage and source.session:  # Nothing overtakes a waiting message.
                waiting.append(verdict.stored)
            else:
                judged.append(verdict)
        if outage:
            self._reporter.outage(source.queue, outage)
        if isinstance(outage, KeyStoreUnavailable):
            self._awaiting_keys.add(source.queue)
        return judged, waiting, outage

    async def _dead_letter_refused(
        self, source: Source, verdicts: Sequence[Verdict], unsettled: dict[int, ReceivedMessage]
    ) -> None:
        refused = []
        for verdict in verdicts:
            if isinstance(why := verdict.problem, VerificationFailed):
                self._reporter.refused(source.queue, verdict.stored, why)
                settlement = Settlement(Action.DEAD_LETTER, 0, why.reason, str(why))
                refused.append((settlement, verdict.stored))
        for settlement, alike in groupby(refused, key=lambda pair: pair[0]):
            messages = [message for _, message in alike]
            # If this fails their locks expire, and they are refused again.
            await self._try_to_settle(source, messages, settlement)
            for message in messages:
                del unsettled[id(message)]

    def _report_plaintext(self, source: Source, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            if verdict.header is None:
                self._reporter.plaintext(source.queue, "message", verdict.stored.message_id)

    async def _give_back(self, source: Source, messages: Sequence[ReceivedMessage]) -> None:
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
