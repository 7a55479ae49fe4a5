"""A queue, as front ends use it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from queue_runtime._model import limits, validation
from queue_runtime._model.arguments import Action
from queue_runtime.errors import DataDamaged, LockLost, SessionLocked, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import Command, MessageRef
from queue_runtime_broker.core.decisions.administration import Purge, PurgeByStatus, Redrive
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.commit.admission import Admission
from queue_runtime_broker.engine.commit.call import Call
from queue_runtime_broker.engine.content import Content, Delivery, delivery_of, encode_amendment
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.engine.persistence.replica import Replica
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.engine.runtime import Runtime

logger = logging.getLogger("queue_runtime.broker")

R = TypeVar("R")

DAMAGED_REASON = "BodyDamaged"


def session_locked(session_id: str) -> SessionLocked:
    return SessionLocked(f"session {session_id!r} is held by another receiver")


def _damaged_placeholder(ref: MessageRef) -> Delivery:
    description = f"The body of message {ref.entry.sequence} is damaged or missing."
    content = Content(b"", f"damaged-{ref.entry.sequence}")
    return Delivery(ref.entry, content, b"", 0, None, DAMAGED_REASON, description)


def _ahead_of(damaged: list[MessageRef], deliveries: list[Delivery]) -> list[Delivery]:
    """Leave out what follows a damaged message in its session. Dead-lettering it releases those."""
    stops = {ref.entry.session: ref.entry.rank for ref in reversed(damaged) if not ref.entry.dead}
    return [d for d in deliveries if d.entry.rank <= stops.get(d.entry.session, d.entry.rank)]


class QueueHandle:
    """A queue's name and an actor. It is cheap to make.

    Every call raises `QueueNotFound` if there is no such queue, and returns only once what it did
    is durable.

    Commands take effect in the order in which their calls start to run, and concurrent ones
    share a commit.
    """

    __slots__ = (
        "_actor",
        "_admission",
        "_forwarded",
        "_reply_quota",
        "_runtime",
        "name",
        "removes_consumed",
    )

    def __init__(
        self,
        runtime: Runtime,
        admission: Admission,
        forwarded: Callable[[str], Awaitable[object] | None],
        name: str,
        actor: str,
        reply_quota: Quota | None,
    ) -> None:
        self._runtime = runtime
        self._admission = admission
        self._forwarded = forwarded
        """Gives something to await while the named queue is forwarding messages, or else None."""
        self._actor = actor
        self._reply_quota = reply_quota
        self.name = name
        self.removes_consumed = True
        """Otherwise a receive-and-delete only locks, and its caller runs `Consume`."""

    async def run(self, command: Command[R]) -> R:
        """Run any command whose reply needs no bodies, such as `Send`, `Settle` or `Describe`."""
        if command.format_level > 1:
            await self._runtime.store.require_level(command.format_level, "this call")
        with self._runtime.observer.call(self._actor, self.name, command):
            call = self._admission.submit(self.name, command, self._actor)
            try:
                reply: R = await call.future
            finally:
                self._admission.finish(call)
        return reply

    async def _run_with_replica(self, command: Command[R]) -> tuple[R, Replica]:
        call = self._admission.submit(self.name, command, self._actor)
        try:
            await call.future
        finally:
            self._admission.finish(call)
        assert call.replica is not None
        return call.reply, call.replica

    async def settings(self) -> Settings:
        """This does no I/O while the queue is in memory, so it may lag another process's change."""
        stream = self._runtime.streams.get(self.name)
        if stream is not None and stream.replica is not None:
            return stream.replica.state.settings
        return (await self.run(cmd.Describe())).settings

    async def receive(
        self, command: cmd.Receive, wait: float = 0, stop: asyncio.Future[Any] | None = None
    ) -> list[Delivery]:
        """Wait for a first message, until `wait` seconds pass or `stop` is done.

        If it fails or is cancelled, it releases what it locked.
        """
        observer = self._runtime.observer
        with observer.call(self._actor, self.name, command):
            call = await self._admission.wait_for(
                self.name, command, self._actor, wait, stop, self._release_messages
            )
            try:
                # Messages that this receive dead-lettered should have arrived when it returns.
                if forwarding := self._forwarded(self.name):
                    await forwarding
                deliveries = await self._with_bodies(call)
                if command.consume and deliveries and self.removes_consumed:
                    await self._consume(deliveries)
            except DataDamaged:
                raise  # Those messages are being dead-lettered.
            except BaseException:
                call.release_undelivered()
                raise
        observer.delivered(self._actor, self.name, len(deliveries))
        return deliveries

    async def _with_bodies(self, call: Call) -> list[Delivery]:
        assert call.replica is not None
        self._check_reply(sum([ref.entry.size for ref in call.reply]))
        take, replica = self._runtime.bodies.take, call.replica
        deliveries: list[Delivery] = []
        for ref in call.reply:
            if (revisions := take(replica, ref.entry)) is None:
                uncached = call.reply[len(deliveries) :]
                return await self._read_bodies(
                    replica, uncached, deliveries, read_ahead=True, in_order=True
                )
            deliveries.append(delivery_of(ref, revisions))
        return deliveries

    async def _consume(self, deliveries: list[Delivery]) -> None:
        """Remove messages only once their bodies are in hand, so that a failed read loses none."""
        try:
            await self.run(cmd.Consume([delivery.token for delivery in deliveries]))
        except LockLost:
            raise Throttled(f"queue {self.name!r} changed during the call; try again") from None
        for delivery in deliveries:
            delivery.token, delivery.locked_until = b"", 0

    def _check_reply(self, size: int) -> None:
        if self._reply_quota is not None:
            self._reply_quota.check_reply(size)

    def _release_messages(self, call: Call) -> None:
        if tokens := [ref.token for ref in call.reply if ref.token]:
            self._release_undelivered(call, cmd.Settle(tokens, Action.RELEASE))

    def _release_undelivered(self, call: Call, undo: cmd.Settle | cmd.CloseSession) -> None:
        assert isinstance(call.command, (cmd.Receive, cmd.AcceptSession))
        self._admission.submit_detached(
            self.name, cmd.ReleaseUndelivered(call.command, undo), self._actor
        )

    async def peek(self, command: cmd.Peek | cmd.PeekNext) -> list[Delivery]:
        refs, replica = await self._run_with_replica(command)
        self._check_reply(sum([ref.entry.size for ref in refs]))
        if not (isinstance(command, cmd.Peek) and command.dead):
            in_order = isinstance(command, cmd.PeekNext)
            return await self._read_bodies(replica, refs, [], read_ahead=False, in_order=in_order)
        # A damaged dead letter is listed without its content, so that it can be seen and purged.
        try:
            intact = await self._read_bodies(replica, refs, [], read_ahead=False)
        except DataDamaged:
            intact = []
        found = {delivery.entry.sequence: delivery for delivery in intact}
        return [
            found.get(ref.entry.sequence) or _damaged_placeholder(ref)
            for ref in refs
            if ref.entry.sequence in found or replica.state.find(ref.entry.sequence)
        ]

    async def _read_bodies(
        self,
        replica: Replica,
        refs: list[MessageRef],
        deliveries: list[Delivery],
        *,
        read_ahead: bool,
        in_order: bool = False,
    ) -> list[Delivery]:
        entries = [ref.entry for ref in refs]
        if refs:
            self._runtime.bodies.check_room()
        found = await self._runtime.bodies.fetch(replica, entries, read_ahead=read_ahead)
        deliveries += [
            delivery_of(ref, found[ref.entry.sequence])
            for ref in refs
            if ref.entry.sequence in found
        ]
        if len(found) < len(refs):
            missing = [ref for ref in refs if ref.entry.sequence not in found]
            damage = await self._dead_letter_damaged(replica, missing)
            if in_order and replica.state.settings.halt_sessions:
                damaged = [ref for ref in missing if replica.state.find(ref.entry.sequence)]
                deliveries = _ahead_of(damaged, deliveries)
            if damage is not None and not deliveries:
                raise damage
        return deliveries

    async def _dead_letter_damaged(
        self, replica: Replica, missing: list[MessageRef]
    ) -> DataDamaged | None:
        """Dead-letter messages whose bodies are damaged, so that those behind them go on."""
        # Catch up first: a body also goes when another process settles its message and prunes.
        _, latest = await self._run_with_replica(cmd.Describe())
        damaged = [
            ref for ref in missing if latest is replica and latest.state.find(ref.entry.sequence)
        ]
        if not damaged:
            if latest is not replica:
                raise Throttled(f"queue {self.name!r} was reloaded during the call; try again")
            return None
        numbers = ", ".join(str(ref.entry.sequence) for ref in damaged[:10])
        fault = f"the body of message {numbers} in queue {self.name!r} is damaged or missing"
        logger.error("%s", fault)
        if tokens := [ref.token for ref in damaged if ref.token and not ref.entry.dead]:
            refusal = cmd.Settle(tokens, Action.DEAD_LETTER, note=encode_amendment(DAMAGED_REASON))
            self._admission.submit_detached(self.name, refusal, "")
        return DataDamaged(fault)

    async def accept_session(
        self, command: cmd.AcceptSession, wait: float = 0, stop: asyncio.Future[Any] | None = None
    ) -> cmd.HeldSession | None:
        """None if no session came free; `SessionLocked` if the named one did not."""
        with self._runtime.observer.call(self._actor, self.name, command):
            call = await self._admission.wait_for(
                self.name, command, self._actor, wait, stop, self._release_session
            )
            held: cmd.HeldSession | None = call.reply
            if held is None and command.session_id is not None:
                raise session_locked(command.session_id)
        return held

    def _release_session(self, call: Call) -> None:
        self._release_undelivered(call, cmd.CloseSession(call.reply.key))

    async def session_state(self, session: cmd.SessionLock | str) -> bytes | None:
        # The state may be replaced and pruned between the two reads, so a miss is tried again.
        for _ in range(2):
            number, replica = await self._run_with_replica(cmd.FindSessionState(session))
            if not number:
                return None
            if found := await read_payloads(self._runtime.store, replica.stream_id, [number]):
                self._check_reply(len(found[number, 0]))
                return found[number, 0]
        session_id = session if isinstance(session, str) else session.session_id
        raise DataDamaged(
            f"the state of session {session_id!r} in queue {self.name!r} is damaged or missing"
        )

    async def find_messages(self, message_id: str) -> list[int]:
        """Sequence numbers of the latest 1,000 sends with that id, settled ones included."""
        return await self._find(await self.stream_id(), message_id)

    async def _find(self, stream: int, message_id: str) -> list[int]:
        validation.text("message_id", message_id, limits.MAX_ID_LENGTH)
        store = self._runtime.store
        return await store.find_messages(stream, message_id, limits.MAX_BATCH_MESSAGES)

    async def stream_id(self) -> int:
        return (await self._run_with_replica(cmd.Describe()))[1].stream_id

    async def purge(self, *, dead: bool = False) -> int:
        """Remove every message, or every dead letter, that was sent before the call."""
        below, total = (await self.run(cmd.Describe())).next_sequence, 0
        while removed := await self.run(Purge(dead, below)):
            total += removed
        return total

    async def purge_by_status(self, statuses: Sequence[int]) -> int:
        below, total = (await self.run(cmd.Describe())).next_sequence, 0
        start: int | None = 0
        while start is not None:
            removed, start = await self.run(PurgeByStatus(statuses, start, below))
            total += removed
        return total

    async def redrive(self, message_ids: Sequence[str] | None = None) -> int:
        """Put dead letters back, earliest first. Those that a receiver has locked stay."""
        total = start = 0
        if message_ids is None:
            below = (await self.run(cmd.Describe())).next_sequence
            while moved := await self.run(Redrive(start, below)):
                total, start = total + len(moved), moved[-1] + 1
            return total
        stream = await self.stream_id()
        found = sorted({n for id in message_ids for n in await self._find(stream, id)})
        for start in range(0, len(found), limits.MAX_BATCH_MESSAGES):
            chosen = found[start : start + limits.MAX_BATCH_MESSAGES]
            total += len(await self.run(Redrive(sequences=chosen)))
        return total
