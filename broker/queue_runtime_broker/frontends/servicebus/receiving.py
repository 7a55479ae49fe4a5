"""A receiver's link: deliveries as its credit allows, its outcomes, and its session."""

import asyncio
import math
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from queue_runtime._model import limits
from queue_runtime._model.arguments import Action
from queue_runtime._protocols.amqp.composite import typed
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.types import Described, Symbol
from queue_runtime.errors import (
    DataDamaged,
    InvalidArgument,
    LockLost,
    QueueError,
    SessionLockLost,
    TransientError,
)
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.guards import check_attaching_receiver
from queue_runtime_broker.engine.commit.admission import closed
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.link import Disposed, OutgoingLink
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.servicebus import messages, settlement
from queue_runtime_broker.frontends.servicebus.entities import check_not_forwarded
from queue_runtime_broker.frontends.servicebus.errors import TIMEOUT, amqp_error
from queue_runtime_broker.frontends.servicebus.link_handler import LinkHandler
from queue_runtime_broker.frontends.servicebus.pacing import Pacing
from queue_runtime_broker.frontends.servicebus.transactions import Transaction

_SESSION_FILTER = Symbol("com.microsoft:session-filter")
_LOCKED_UNTIL = Symbol("com.microsoft:locked-until-utc")
_TICKS_AT_UNIX_EPOCH = 621_355_968_000_000_000
_TICKS_PER_MS = 10_000

_SESSION_WAIT_SECONDS = 60
_POLL_SECONDS = 60
_RETRY_SECONDS = 0.5
_BYTES_PER_RECEIVE = limits.MIB


class ConsumerLink(LinkHandler[OutgoingLink]):
    session: cmd.SessionLock | None = None
    _stop: asyncio.Future[None] | None = None
    _consuming: asyncio.Task[Any] | None = None
    _asked = 0
    _pacing: Pacing | None = None
    """Set only for a session's peek-lock receiver, whose releases could reorder messages."""
    _grants = 0
    _returning = 0
    """Messages of the session that the client has given back, and that await their commit."""
    _overtaken = False
    """The client gave a message back after the current receive began."""

    async def serve(self) -> None:
        await self.find_queue(Right.LISTEN)
        source = self.link.request.source
        assert source is not None
        with_session = _SESSION_FILTER in (source.filter or {})
        settings = await self.queue.settings()
        check_not_forwarded(settings, dead=self.address.dead)
        check_attaching_receiver(settings, dead=self.address.dead, with_session=with_session)
        if self.peer.sdk.merges_outcomes and not self.link.presettled:
            self.link.space_deliveries()
        if with_session:
            await self._serve_session(source)
        else:
            self.link.accept()
            await self._deliver()

    def on_change(self) -> None:
        super().on_change()
        if self._pacing is not None and self._grants != self.link.grants:
            self._grants = self.link.grants
            self._pacing.on_credit()
        if self._stop is not None and not self._stop.done() and not self._should_keep_waiting():
            self._stop.set_result(None)

    def on_ended(self) -> None:
        """Close the session at once, ahead of any request to accept it again."""
        self.peer.request_listeners.discard(self._on_request)
        if self._consuming is not None:
            # Stopping the wait would let it try once more, and consume a message for nobody.
            self._consuming.cancel()
        if (held := self.session) is not None:
            held_as = self.queue.name, held.session_id
            if self.peer.sessions.get(held_as) is held:
                del self.peer.sessions[held_as]
            # A message may have crashed the receiver, so after an abrupt end its delivery counts.
            self.transport.spawn_request(
                self._close_session(cmd.CloseSession(held, self.peer.ended_abruptly))
            )

    def on_disposed(self, disposed: Disposed) -> None:
        if transaction := self.peer.transactions.named_by(disposed.state):
            self._buffer(disposed, transaction)
            return
        if self._pacing is None:
            self.transport.spawn_request(self._settle(disposed))
            return
        released = isinstance(disposed.state, p.Released)
        returned = released or isinstance(disposed.state, p.Modified)
        self._pacing.on_outcome(disposed.tag, self.transport.loop.time(), released=released)
        self._returning += returned
        self._overtaken |= returned
        self.transport.spawn_request(self._settle_in_order(disposed, self._pacing, returned))
        self.on_change()

    def _buffer(self, disposed: Disposed, transaction: Transaction) -> None:
        """The message stays locked, and its delivery unsettled, unless the transaction commits."""
        try:
            given = typed(getattr(disposed.state, "outcome", None))
            command, outcome = settlement.from_outcome(disposed.tag, given)
            transaction.add(self.queue.name, command, self.actor)
        except Exception as error:
            transaction.fail(error)
            outcome = p.Rejected(p.error_of(refusal := amqp_error(error)))
            self.log("settle", refusal)
        else:
            transaction.on_commit.append(partial(self.link.confirm, disposed, outcome))
            self.log("settle")
        self.transport.spawn_request(self._confirm_unsettled(disposed, outcome))
        if self._pacing is not None:
            self._pacing.on_outcome(disposed.tag, self.transport.loop.time(), released=False)
            self.on_change()

    async def _confirm_unsettled(self, disposed: Disposed, outcome: p.Outcome) -> None:
        """As a request it counts against the connection's quota. That is needed because one small
        frame can name every unsettled delivery, and here it can do so again and again."""
        self.link.confirm(disposed, outcome, settled=False)

    def _on_request(self) -> None:
        if self._pacing is not None:
            self._pacing.on_exchange(self.transport.loop.time())
            self.on_change()

    def _should_keep_waiting(self) -> bool:
        link = self.link
        if link.ended or self.peer.stopping:
            return False
        if not link.attached:
            return True
        return self._can_deliver() and not link.draining and link.credit >= self._asked

    def _can_deliver(self) -> bool:
        can_write = self.link.ready and self.transport.writable
        return can_write and not self.peer.stopping and not self._pause()

    def _pause(self) -> float:
        """Seconds for which the session's order forbids a delivery."""
        if self._pacing is None:
            return 0
        if self._returning:
            return math.inf
        if self.link.draining:
            return 0
        return max(0, self._pacing.resumes_at - self.transport.loop.time())

    async def _serve_session(self, source: p.Source) -> None:
        wanted = (source.filter or {})[_SESSION_FILTER]
        held = await self._accept_session(wanted)
        self.session = self.peer.sessions[self.queue.name, held.key.session_id] = held.key
        if self.link.ended:
            self.on_ended()
        elif not self.link.presettled:
            self._pacing = Pacing(self.transport.amqp.limits.pause_seconds)
            self._grants = self.link.grants
            self.peer.request_listeners.add(self._on_request)
        # Go reads only a described value, and .NET only a bare one, so answer as the client asked.
        answer: Any = held.key.session_id
        if isinstance(wanted, Described):
            answer = Described(wanted.descriptor, answer)
        granted = {**(source.filter or {}), _SESSION_FILTER: answer}
        ticks = held.locked_until * _TICKS_PER_MS + _TICKS_AT_UNIX_EPOCH
        self.link.accept(source=replace(source, filter=granted), properties={_LOCKED_UNTIL: ticks})
        try:
            await self._deliver()
        except SessionLockLost:
            await self._delay_session_lost()
            raise

    async def _close_session(self, command: cmd.CloseSession) -> None:
        with suppress(QueueError):  # If this fails, the session's lock expires.
            await self.queue.run(command)

    async def _delay_session_lost(self) -> None:
        """Let a receive-and-delete client finish its wait, since it holds no message locks.

        It learns that the session is lost when it next asks for messages.
        """
        link = self.link
        if link.presettled and not (link.draining or link.ended or self.peer.stopping):
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self.changed()
        link.finish_drain()

    async def _accept_session(self, wanted: Any) -> cmd.HeldSession:
        session_id = wanted.value if isinstance(wanted, Described) else wanted
        if session_id is not None and not isinstance(session_id, str):
            raise InvalidArgument("a session id must be a string")
        wait = self._session_wait() if session_id is None else 0
        command = cmd.AcceptSession(None if session_id is None else str(session_id))
        held = await self.queue.accept_session(command, wait, self._new_stop())
        if held is None and self.peer.stopping:
            raise closed()
        if held is None:
            raise AmqpError(TIMEOUT, f"no session became available within {wait:g} seconds")
        return held

    def _session_wait(self) -> float:
        timeout_ms = (self.link.request.properties or {}).get(TIMEOUT)
        if not isinstance(timeout_ms, int):
            return _SESSION_WAIT_SECONDS
        return max(0, min(timeout_ms / 1000, limits.MAX_WAIT_SECONDS))

    def _new_stop(self) -> asyncio.Future[None]:
        """A future that ends the next wait. Cancelling the wait could lose a consumed message."""
        self._stop = self.transport.loop.create_future()
        if not self._should_keep_waiting():
            self._stop.set_result(None)
        return self._stop

    async def _deliver(self) -> None:
        self.log("attach")
        link = self.link
        while not (link.ended or self.peer.stopping):
            if pause := self._pause():
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(pause, _POLL_SECONDS)):
                        await self.changed()
            elif self._can_deliver() and not self.address.transfer:
                draining = link.draining
                if not await self._deliver_some() and draining and not self._overtaken:
                    link.finish_drain()
            elif link.draining:
                link.finish_drain()
            else:
                await self.changed()

    async def _deliver_some(self) -> bool:
        link = self.link
        most = limits.MAX_BATCH_MESSAGES if self._pacing is None else self._pacing.max_messages
        self._asked, self._overtaken = min(link.room, most), False
        command = cmd.Receive(
            self._asked,
            dead=self.address.dead,
            session=self.session,
            consume=link.presettled,
            max_bytes=_BYTES_PER_RECEIVE,
        )
        try:
            deliveries = await self._receive(command)
        except (TransientError, DataDamaged) as error:
            self.log("receive", amqp_error(error))
            await asyncio.sleep(_RETRY_SECONDS)
            return False
        # Credit may have shrunk meanwhile. Consumed messages must be sent regardless.
        room = len(deliveries) if link.presettled else link.room
        if self._overtaken or self._pause():
            room = 0
        sdk, in_session = self.peer.sdk, self.session is not None
        for delivery in deliveries[:room]:
            encoded = messages.encode_delivery(delivery, sdk, in_session=in_session)
            link.send(delivery.token or os.urandom(16), encoded)
            if self._pacing is not None:
                self._pacing.on_sent(delivery.token, self.transport.loop.time())
        if deliveries[:room]:
            self.log("receive")
        self.transport.flush()
        await self._release_unsent(deliveries[room:])
        return bool(deliveries)

    async def _receive(self, command: cmd.Receive) -> list[Delivery]:
        wait = 0 if self.link.draining else _POLL_SECONDS
        self._consuming = asyncio.current_task() if command.consume else None
        try:
            return await self.queue.receive(command, wait, self._new_stop())
        finally:
            self._consuming = None

    async def _release_unsent(self, unsent: list[Delivery]) -> None:
        if not unsent:
            return
        try:
            await self.queue.run(cmd.Settle([one.token for one in unsent], Action.RELEASE))
        except QueueError:
            # Outside a session their locks run out. In one, only closing it restores the order.
            if self.session is not None:
                raise

    async def _settle_in_order(self, disposed: Disposed, pacing: Pacing, returned: bool) -> None:
        error = await self._settle(disposed)
        if returned and disposed.settled and isinstance(error, TransientError):
            # The client expects no answer, and later messages would overtake the locked one.
            self.link.close(amqp_error(error))
        self._returning -= returned
        pacing.on_answered(self.transport.loop.time())
        self.on_change()

    async def _settle(self, disposed: Disposed) -> Exception | None:
        """Returns the reason if the outcome was refused."""
        try:
            command, outcome = settlement.from_outcome(disposed.tag, disposed.state)
            await self.queue.run(command)
        except Exception as error:
            if self.session is not None and isinstance(error, LockLost):
                error = SessionLockLost(str(error))
            self.link.confirm(disposed, p.Rejected(p.error_of(refusal := amqp_error(error))))
            self.log("settle", refusal)
            return error
        self.link.confirm(disposed, outcome)
        self.log("settle")
        return None
