"""What each route of the HTTP API does."""

from importlib.metadata import version

from queue_runtime._model.definitions import QueueDefinition, QueueStats
from queue_runtime._model.messages import Message, SendResult
from queue_runtime._providers.protocol import Action, Settlement, Source
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.common.documents import QueueSettings
from queue_runtime_broker.frontends.native import shapes
from queue_runtime_broker.frontends.native.caller import Interrupted
from queue_runtime_broker.frontends.native.routing import QUEUE_PATH, Call, route

VERSION = version("queue-runtime")
OPENAPI_PATH = "/v1/openapi.json"

# curl says this of any body that it was told nothing about.
_UNSTATED_TYPE = "application/x-www-form-urlencoded"


@route("GET", "/v1")
async def about(call: Call, _: shapes.Nothing) -> shapes.About:
    """Show the server's version and limits."""
    limits = call.caller.provider.capabilities.limits
    return shapes.About("queue-runtime", VERSION, OPENAPI_PATH, limits)


@route("GET", "/v1/queues")
async def list_queues(call: Call, _: shapes.Nothing) -> shapes.Queues:
    """List the queues that the key has rights on."""
    return shapes.Queues(await call.caller.list_queues())


@route("PUT", QUEUE_PATH, Right.MANAGE)
async def create_queue(call: Call, settings: QueueSettings) -> QueueDefinition:
    """Create a queue. It is no error if an equal one exists."""
    definition = settings.applied_to(QueueDefinition(call.queue))
    await call.caller.create_queue(definition)
    return definition


@route("GET", QUEUE_PATH)
async def get_queue(call: Call, _: shapes.Nothing) -> QueueDefinition:
    """Show a queue's settings."""
    return await call.caller.get_queue(call.queue)


@route("PATCH", QUEUE_PATH, Right.MANAGE)
async def update_queue(call: Call, settings: QueueSettings) -> QueueDefinition:
    """Change the given settings and keep the others."""
    return await call.caller.change_queue(call.queue, settings.applied_to)


@route("DELETE", QUEUE_PATH, Right.MANAGE)
async def delete_queue(call: Call, _: shapes.Nothing) -> None:
    """Delete a queue with its messages."""
    await call.caller.delete_queue(call.queue)


@route("GET", f"{QUEUE_PATH}/stats")
async def stats(call: Call, _: shapes.Nothing) -> QueueStats:
    """Count a queue's messages in each state."""
    return await call.caller.stats(call.queue)


@route("POST", f"{QUEUE_PATH}/send", Right.SEND, raw_body=True, idempotency_key=True)
async def send(call: Call, fields: shapes.MessageFields) -> SendResult:
    """Send the request's body as one message."""
    stated = call.http.headers.get("Content-Type")
    if fields.content_type is None and stated != _UNSTATED_TYPE:
        fields.content_type = stated
    return (await _send(call, [fields.with_body(call.body)]))[0]


@route("POST", f"{QUEUE_PATH}/send-batch", Right.SEND, takes_bodies=True, idempotency_key=True)
async def send_batch(call: Call, batch: shapes.SendBatch) -> shapes.SendResults:
    """Send all of the messages, or none."""
    messages = []
    for index, given in enumerate(batch.messages):
        try:
            messages.append(given.message())
        except InvalidArgument as error:
            raise InvalidArgument(f"messages[{index}]: {error}") from None
    return shapes.SendResults(await _send(call, messages))


async def _send(call: Call, messages: list[Message]) -> list[SendResult]:
    request = call.request()
    if request is not None:
        # A repeat has to report the ids that the first attempt stored.
        for index, message in enumerate(messages):
            message.message_id = message.message_id or f"{request.slot[:28]}{index:04x}"
    return await call.caller.send(call.queue, messages, request)


@route("POST", f"{QUEUE_PATH}/cancel-scheduled", Right.SEND, idempotency_key=True)
async def cancel_scheduled(call: Call, chosen: shapes.CancelScheduled) -> None:
    """Remove scheduled messages before they are due."""
    await call.caller.cancel_scheduled(call.queue, chosen.sequence_numbers, call.request())


@route("POST", f"{QUEUE_PATH}/receive", Right.LISTEN, idempotency_key=True)
async def receive(call: Call, wanted: shapes.Receive) -> shapes.Deliveries:
    """Lock and return messages, waiting up to `wait` seconds for the first."""
    source = wanted.source(call.queue)
    try:
        found = await call.caller.receive(source, wanted.max_messages, wanted.wait, call.request())
    except Interrupted:
        found = []
    return await shapes.Deliveries.of(found)


@route("POST", f"{QUEUE_PATH}/receive-deferred", Right.LISTEN, idempotency_key=True)
async def receive_deferred(call: Call, wanted: shapes.ReceiveDeferred) -> shapes.Deliveries:
    """Lock and return deferred messages."""
    source = wanted.source(call.queue)
    found = await call.caller.receive_deferred(source, wanted.sequence_numbers, call.request())
    return await shapes.Deliveries.of(found)


@route("GET", f"{QUEUE_PATH}/peek", Right.LISTEN)
async def peek(call: Call, wanted: shapes.Peek) -> shapes.Deliveries:
    """Return messages in any state without locking them."""
    source = Source(call.queue, wanted.dead_letters)
    found = await call.caller.peek(source, wanted.max_messages, wanted.from_sequence_number)
    return await shapes.Deliveries.of(found)


@route("POST", f"{QUEUE_PATH}/complete", Right.LISTEN, idempotency_key=True)
async def complete(call: Call, held: shapes.Settle) -> None:
    """Remove messages that have been dealt with."""
    await _settle(call, held, Settlement(Action.COMPLETE))


@route("POST", f"{QUEUE_PATH}/abandon", Right.LISTEN, idempotency_key=True)
async def abandon(call: Call, held: shapes.Abandon) -> None:
    """Give messages back as failed, to be delivered again after `delay` seconds."""
    await _settle(call, held, Settlement(Action.ABANDON, held.delay))


@route("POST", f"{QUEUE_PATH}/release", Right.LISTEN, idempotency_key=True)
async def release(call: Call, held: shapes.Settle) -> None:
    """Give messages back without using up a delivery."""
    await _settle(call, held, Settlement(Action.RELEASE))


@route("POST", f"{QUEUE_PATH}/defer", Right.LISTEN, idempotency_key=True)
async def defer(call: Call, held: shapes.Settle) -> None:
    """Set messages aside until they are asked for by sequence number."""
    await _settle(call, held, Settlement(Action.DEFER))


@route("POST", f"{QUEUE_PATH}/dead-letter", Right.LISTEN, idempotency_key=True)
async def dead_letter(call: Call, held: shapes.DeadLetter) -> None:
    """Move messages to the dead letters."""
    await _settle(call, held, Settlement(Action.DEAD_LETTER, 0, held.reason, held.description))


async def _settle(call: Call, held: shapes.Settle, settlement: Settlement) -> None:
    source = held.source(call.queue)
    await call.caller.settle(source, held.all_receipts(), settlement, call.request())


@route("POST", f"{QUEUE_PATH}/renew", Right.LISTEN)
async def renew(call: Call, held: shapes.Renew) -> shapes.Renewed:
    """Extend a message's lock."""
    return shapes.Renewed(await call.caller.renew(held.source(call.queue), held.receipt))


@route("POST", f"{QUEUE_PATH}/purge", Right.MANAGE)
async def purge(call: Call, side: shapes.Side) -> shapes.Count:
    """Remove a queue's messages, or its dead letters."""
    return shapes.Count(await call.caller.purge(Source(call.queue, side.dead_letters)))


@route("POST", f"{QUEUE_PATH}/redrive", Right.MANAGE)
async def redrive(call: Call, chosen: shapes.Redrive) -> shapes.Count:
    """Move dead letters back to the queue."""
    return shapes.Count(await call.caller.redrive(call.queue, chosen.message_ids))


@route("GET", f"{QUEUE_PATH}/sessions", Right.LISTEN)
async def list_sessions(call: Call, page: shapes.ListSessions) -> shapes.SessionIds:
    """List the sessions that have messages or state."""
    return shapes.SessionIds(await call.caller.list_sessions(call.queue, page.after, page.limit))


@route("POST", f"{QUEUE_PATH}/sessions/accept", Right.LISTEN, idempotency_key=True)
async def accept_session(call: Call, wanted: shapes.AcceptSession) -> shapes.AcceptedSession:
    """Lock a session, waiting up to `wait` seconds for one."""
    request = call.request()
    try:
        lock = await call.caller.accept_session(call.queue, wanted.session_id, wanted.wait, request)
    except Interrupted:
        lock = None
    if lock is None:
        return shapes.AcceptedSession(None)
    return shapes.AcceptedSession(
        shapes.HeldSession(lock.session_id, lock.token, lock.locked_until)
    )


@route("POST", f"{QUEUE_PATH}/sessions/renew", Right.LISTEN)
async def renew_session(call: Call, session: shapes.InSession) -> shapes.Renewed:
    """Extend a session's lock."""
    return shapes.Renewed(await call.caller.renew_session(session.source(call.queue)))


@route("POST", f"{QUEUE_PATH}/sessions/close", Right.LISTEN, idempotency_key=True)
async def close_session(call: Call, session: shapes.CloseSession) -> None:
    """Free a session, giving back its unsettled messages."""
    await call.caller.close_session(session.source(call.queue), session.failed, call.request())


@route("POST", f"{QUEUE_PATH}/sessions/get-state", Right.LISTEN)
async def get_session_state(call: Call, session: shapes.InSession) -> shapes.State:
    """Return a session's state."""
    state = await call.caller.get_session_state(session.source(call.queue))
    return await shapes.State.of(state)


@route(
    "POST",
    f"{QUEUE_PATH}/sessions/set-state",
    Right.LISTEN,
    takes_bodies=True,
    idempotency_key=True,
)
async def set_session_state(call: Call, session: shapes.SetState) -> None:
    """Replace a session's state."""
    source = session.source(call.queue)
    await call.caller.set_session_state(source, session.new_state(), call.request())
