"""The operations of the `$management` node of a queue, topic or subscription."""

from collections.abc import Awaitable, Callable
from typing import Any

from queue_runtime._model import limits
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.message import MAX_SECTIONS
from queue_runtime._protocols.amqp.types import Array, Int, Timestamp
from queue_runtime.errors import (
    InvalidArgument,
    LockLost,
    MessageNotFound,
    MessageTooLarge,
    SessionLockLost,
    Unsupported,
)
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.administration import Purge
from queue_runtime_broker.core.decisions.sending import FindByKeys
from queue_runtime_broker.core.state.records import READY
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.admission import closed
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.servicebus import messages, rule_amqp, settlement
from queue_runtime_broker.frontends.servicebus.addresses import Address
from queue_runtime_broker.frontends.servicebus.arguments import Arguments
from queue_runtime_broker.frontends.servicebus.entities import check_not_forwarded
from queue_runtime_broker.frontends.servicebus.errors import ARGUMENT_ERROR, amqp_error
from queue_runtime_broker.frontends.servicebus.peer import Peer
from queue_runtime_broker.frontends.servicebus.rules import Rules
from queue_runtime_broker.frontends.servicebus.transactions import (
    FIRST_TICKET,
    Transaction,
    ticket_key,
)

MAX_PEEK = 250
MAX_BATCH_DELETE = 500

_PEEK_BYTES = 4 * limits.MIB
_PAGE = limits.MAX_BATCH_MESSAGES
# .NET's largest time, less a day: SDKs round it differently, and some apply a time zone.
_ANY_TIME = 253_402_214_400_000

Result = dict[str, Any] | None
"""None is answered with 204 No Content."""


NOT_TRANSACTIONAL = frozenset(
    {"renew-lock", "peek-message", "receive-by-sequence-number", "renew-session-lock"}
    | {"get-session-state", "get-message-sessions", "enumerate-rules"}
)
"""These are answered as if they named no transaction, which .NET does on every request in one."""


def operation_name(given: Any) -> str:
    return given.removeprefix("com.microsoft:") if isinstance(given, str) else ""


class Management:
    def __init__(self, peer: Peer, address: Address, queue: QueueHandle) -> None:
        self._peer = peer
        self._address = address
        self._queue = queue
        self._listed_up_to: tuple[tuple[int, int], str] | None = None

    async def perform(self, name: str, body: Any, transaction: Transaction | None) -> Result:
        if name in _TRANSACTIONAL:
            right, change = _TRANSACTIONAL[name]
            self._actor(right)
            return await change(self, Arguments(body), transaction)
        if name not in _OPERATIONS:
            raise Unsupported(f"the operation {name[:100]!r} is not implemented")
        right, perform = _OPERATIONS[name]
        self._actor(right)
        if transaction and name not in NOT_TRANSACTIONAL:
            raise InvalidArgument(f"{name} cannot be part of a transaction")
        return await perform(self, Arguments(body))

    def _actor(self, right: Right) -> str:
        """Raises unless the connection holds a token with the right."""
        claim = self._peer.claims.require(right, self._address.path, self._queue.name)
        return f"servicebus:{claim.key.name}"

    async def _run(
        self, command: cmd.Command[None], right: Right, transaction: Transaction | None
    ) -> None:
        if transaction:
            transaction.add(self._queue.name, command, self._actor(right))
        else:
            await self._queue.run(command)

    def _held(self, session_id: str) -> cmd.SessionLock:
        held = self._peer.sessions.get((self._queue.name, session_id))
        if held is None:
            raise SessionLockLost(f"this connection does not hold session {session_id!r}")
        return held

    def _refuse_on_dead_letters(self) -> None:
        if self._address.dead:
            raise InvalidArgument("this cannot be done on a dead-letter queue")

    async def renew_lock(self, given: Arguments) -> Result:
        tokens = given.lock_tokens()
        until = await self._queue.run(cmd.Renew(tokens))
        return {"expirations": Array(Timestamp, [until] * len(tokens))}

    async def update_disposition(self, given: Arguments, transaction: Transaction | None) -> Result:
        command = settlement.from_status(
            given.lock_tokens(),
            given.required("disposition-status", str),
            given.optional("properties-to-modify", dict) or {},
            given.optional("deadletter-reason", str),
            given.optional("deadletter-description", str),
        )
        try:
            await self._run(command, Right.LISTEN, transaction)
        except LockLost as error:
            if given.optional("session-id", str) is None:
                raise
            raise SessionLockLost(str(error)) from None
        return {}

    async def peek(self, given: Arguments) -> Result:
        if (settings := await self._queue.settings()).topic:
            check_not_forwarded(settings, dead=self._address.dead)
        command = cmd.Peek(
            min(given.required("message-count", int), MAX_PEEK),
            given.required("from-sequence-number", int),
            self._address.dead,
            given.optional("session-id", str),
            max_bytes=_PEEK_BYTES,
        )
        found = [] if self._address.transfer else await self._queue.peek(command)
        shown = [
            {"message": messages.encode_delivery(one, self._peer.sdk, peeked=True)} for one in found
        ]
        return {"messages": shown} if shown else None

    async def receive_deferred(self, given: Arguments) -> Result:
        if self._address.transfer:
            raise MessageNotFound("the transfer dead-letter queue is empty")
        session_id = given.optional("session-id", str)
        command = cmd.Receive(
            dead=self._address.dead,
            session=None if session_id is None else self._held(session_id),
            consume=given.required("receiver-settle-mode", int) == 0,
            deferred=given.several("sequence-numbers", int),
        )
        peek = cmd.Peek(_PAGE, dead=command.dead, sequences=command.deferred, max_bytes=2**62)
        size = sum(ref.entry.size for ref in await self._queue.run(peek))
        if size > limits.MAX_BATCH_BYTES:
            raise MessageTooLarge(
                f"those messages take {size:,} bytes; ask for at most {limits.MAX_BATCH_BYTES:,}"
            )
        if command.consume and self._peer.stopping:
            raise closed()  # The connection may close before the reply is sent.
        received = []
        for delivery in await self._queue.receive(command):
            encoded = messages.encode_delivery(
                delivery, self._peer.sdk, in_session=session_id is not None
            )
            entry: dict[str, Any] = {"message": encoded}
            if delivery.token:
                entry["lock-token"] = messages.lock_token(delivery.token)
            received.append(entry)
        return {"messages": received}

    async def schedule(self, given: Arguments, transaction: Transaction | None) -> Result:
        self._refuse_on_dead_letters()
        now = self._peer.context.engine.now()
        encoded = [
            Arguments(one).required("message", bytes) for one in given.several("messages", dict)
        ]
        if len(encoded) > 1 and sum(map(len, encoded)) > 2 * limits.MIB:
            raise MessageTooLarge(f"one request may schedule {2 * limits.MIB:,} bytes of messages")
        new_messages = [messages.new_message_from(one, now) for one in encoded[: MAX_SECTIONS + 1]]
        if transaction:
            actor = self._actor(Right.SEND)
            numbers = [transaction.schedule(self._queue.name, one, actor) for one in new_messages]
        else:
            accepted = await self._queue.run(cmd.Send(new_messages, MAX_SECTIONS))
            numbers = [one.sequence for one in accepted]
        return {"sequence-numbers": Array(int, numbers)}

    async def cancel_scheduled(self, given: Arguments, transaction: Transaction | None) -> Result:
        self._refuse_on_dead_letters()
        numbers = given.several("sequence-numbers", int)
        if transaction:
            numbers = [n for n in numbers if not transaction.unschedule(self._queue.name, n)]
            if not numbers:
                return {}
        if tickets := [number for number in numbers if number >= FIRST_TICKET]:
            found = await self._queue.run(FindByKeys([ticket_key(one) for one in tickets]))
            sequences = dict(zip(tickets, found, strict=True))
            numbers = [sequences.get(number) or number for number in numbers]
        await self._run(cmd.CancelScheduled(numbers), Right.SEND, transaction)
        return {}

    async def renew_session(self, given: Arguments) -> Result:
        held = self._held(given.required("session-id", str))
        return {"expiration": Timestamp(await self._queue.run(cmd.RenewSession(held)))}

    async def get_session_state(self, given: Arguments) -> Result:
        held = self._held(given.required("session-id", str))
        return {"session-state": await self._queue.session_state(held)}

    async def set_session_state(self, given: Arguments, transaction: Transaction | None) -> Result:
        held = self._held(given.required("session-id", str))
        state = given.optional("session-state", bytes)
        if not state and self._peer.sdk.clears_state_with_empty:
            state = None
        await self._run(cmd.SetSessionState(held, state), Right.LISTEN, transaction)
        return {}

    async def list_sessions(self, given: Arguments) -> Result:
        self._refuse_on_dead_letters()
        since = given.required("last-updated-time", int)
        skip, top = given.required("skip", int), min(given.required("top", int), _PAGE)
        if skip < 0 or top < 1:
            raise AmqpError(ARGUMENT_ERROR, "skip must be at least 0, and top at least 1")
        after, to_skip = None, skip
        # Clients page by offset; going on from the last page keeps a whole listing linear.
        if self._listed_up_to is not None and self._listed_up_to[0] == (since, skip):
            after, to_skip = self._listed_up_to[1], 0
        found: list[str] = []
        while len(found) < top and (page := await self._queue.run(cmd.ListSessions(_PAGE, after))):
            matching = [session.session_id for session in page if _is_listed(session, since)]
            found += matching[to_skip:]
            after, to_skip = page[-1].session_id, max(0, to_skip - len(matching))
        if not (found := found[:top]):
            return None
        self._listed_up_to = (since, skip + len(found)), found[-1]
        return {"sessions-ids": Array(str, found), "skip": Int(skip + len(found))}

    async def delete_batch(self, given: Arguments) -> Result:
        count = given.required("message-count", int)
        before = given.optional("enqueued-time-utc", int)
        before = _ANY_TIME if before is None else before
        session_id, dead = given.optional("session-id", str), self._address.dead
        if not 1 <= count <= MAX_BATCH_DELETE:
            raise AmqpError(ARGUMENT_ERROR, f"message-count must be from 1 to {MAX_BATCH_DELETE}")
        if session_id is not None:
            self._held(session_id)
        to_delete: list[int] = []
        start = 0
        while len(to_delete) < count and not self._address.transfer:
            peek = cmd.Peek(_PAGE, start, dead, session_id, max_bytes=2**62)
            if not (entries := [ref.entry for ref in await self._queue.run(peek)]):
                break
            to_delete += [
                e.sequence for e in entries if e.status == READY and e.enqueued_at < before
            ]
            start = entries[-1].sequence + 1
        removed = (
            await self._queue.run(Purge(dead, sequences=to_delete[:count])) if to_delete else 0
        )
        return {"message-count": Int(removed)}

    async def _rules(self) -> Rules:
        topic = (await self._queue.settings()).topic
        if not topic or self._address.dead:
            raise InvalidArgument("only a subscription has rules")
        handle = self._peer.context.engine.queue(topic, self._actor(Right.LISTEN))
        return Rules(handle, names.subscription_name(self._queue.name))

    async def add_rule(self, given: Arguments) -> Result:
        rules = await self._rules()
        try:
            await rules.add(rule_amqp.parse_rule(given))
        except InvalidArgument as error:
            raise AmqpError(ARGUMENT_ERROR, amqp_error(error).description) from None
        return {}

    async def remove_rule(self, given: Arguments) -> Result:
        await (await self._rules()).remove(given.required("rule-name", str))
        return {}

    async def list_rules(self, given: Arguments) -> Result:
        rules = await self._rules()
        skip, top = given.required("skip", int), given.required("top", int)
        if skip < 0 or top < 1:
            raise AmqpError(ARGUMENT_ERROR, "skip must be at least 0, and top at least 1")
        page = (await rules.all())[skip : skip + top]
        return {"rules": [{"rule-description": rule_amqp.described(rule)} for rule in page]}


def _is_listed(session: cmd.SessionInfo, since: int) -> bool:
    if since >= _ANY_TIME:
        return bool(session.messages) or session.state_size is not None
    return session.state_set_at > max(0, since)


_Change = Callable[[Management, Arguments, Transaction | None], Awaitable[Result]]

_TRANSACTIONAL: dict[str, tuple[Right, _Change]] = {
    "update-disposition": (Right.LISTEN, Management.update_disposition),
    "schedule-message": (Right.SEND, Management.schedule),
    "cancel-scheduled-message": (Right.SEND, Management.cancel_scheduled),
    "set-session-state": (Right.LISTEN, Management.set_session_state),
}
_OPERATIONS: dict[str, tuple[Right, Callable[[Management, Arguments], Awaitable[Result]]]] = {
    "renew-lock": (Right.LISTEN, Management.renew_lock),
    "peek-message": (Right.LISTEN, Management.peek),
    "receive-by-sequence-number": (Right.LISTEN, Management.receive_deferred),
    "renew-session-lock": (Right.LISTEN, Management.renew_session),
    "get-session-state": (Right.LISTEN, Management.get_session_state),
    "get-message-sessions": (Right.LISTEN, Management.list_sessions),
    "batch-delete-messages": (Right.LISTEN, Management.delete_batch),
    "add-rule": (Right.LISTEN, Management.add_rule),
    "remove-rule": (Right.LISTEN, Management.remove_rule),
    "enumerate-rules": (Right.LISTEN, Management.list_rules),
}
