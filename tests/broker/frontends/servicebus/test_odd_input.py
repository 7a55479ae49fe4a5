"""Nonsense is refused as the client's fault, and what is admitted can be delivered."""

import contextlib
from uuid import UUID

from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.codec import MAX_DEPTH
from queue_runtime._protocols.amqp.message import AmqpMessage, Properties, encode_message
from tests.support.amqp import Refused, message
from tests.support.servicebus_frontend import new_queue, summary


def nested(depth):
    return [nested(depth - 1)] if depth else None


ODD = [
    *(None, True, 0, 1, -1, 2**63 - 1, t.ULong(2**64 - 1), t.Timestamp(-(2**63)), float("inf")),
    *("", "s", "\0", "x" * 200, t.Symbol("s"), b"", b"\xff", UUID(int=0), t.Char(2**32 - 1)),
    *([], [-1], [t.ULong(2**64 - 1)], [UUID(int=2**128 - 1)], {}, {1: 2}, [{"message": b"\0"}]),
    *(t.Described(None, None), t.Described(t.ULong(0x73), 1), nested(MAX_DEPTH - 1)),
]
REQUESTS = {
    "renew-lock": {"lock_tokens": [UUID(int=1)]},
    "update-disposition": {
        "lock_tokens": [UUID(int=1)],
        "disposition_status": "suspended",
        "properties_to_modify": {},
        "deadletter_reason": "r",
    },
    "peek-message": {"from_sequence_number": 0, "message_count": 1, "session_id": "s"},
    "receive-by-sequence-number": {
        "sequence_numbers": [1],
        "receiver_settle_mode": 1,
        "session_id": "s",
    },
    "schedule-message": {"messages": [{"message": message(group_id="s")}]},
    "cancel-scheduled-message": {"sequence_numbers": [1]},
    "set-session-state": {"session_id": "s", "session_state": b"x"},
    "get-message-sessions": {"last_updated_time": 0, "skip": 0, "top": 1},
    "batch-delete-messages": {"message_count": 1, "enqueued_time_utc": 1, "session_id": "s"},
}


@contextlib.contextmanager
def not_our_fault(what):
    try:
        yield
    except Refused as refusal:
        assert "internal-error" not in str(refusal), what


def test_odd_arguments_never_cause_an_internal_error(server, raw):
    queue = new_queue(server, sessions=True)
    raw.receiver(queue, session="s")
    for operation, arguments in REQUESTS.items():
        for name in arguments:
            for value in ODD:
                with not_our_fault((operation, name, value)):
                    raw.manage(queue, operation, **arguments | {name: value})


def test_whatever_message_is_admitted_can_be_peeked_and_received(server, raw):
    queue = new_queue(server, duplicate_window_ms=1)
    sender, receiver = raw.sender(queue), raw.receiver(queue, delete=True)
    fields = ["message_id", "user_id", "subject", "correlation_id", "content_type", "group_id"]
    keys = ["k", t.Symbol("x-opt-scheduled-enqueue-time"), 1, None]
    for value in ODD:
        for odd in (
            *(AmqpMessage(properties=Properties(**{field: value})) for field in fields),
            *(AmqpMessage(application_properties={key: value}) for key in keys),
            *(AmqpMessage(annotations={key: value}) for key in keys),
        ):
            with not_our_fault(odd):
                raw.send(sender, encode_message(odd))
    waiting = summary(server, queue).active
    assert raw.manage(queue, "peek-message", from_sequence_number=0, message_count=250)
    assert len(raw.drain(receiver, 1_000)) == waiting > 100
