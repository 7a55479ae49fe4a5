"""What a handler leaves to go with its message's completion: sends, and the session's state."""

import hashlib
import json
import threading
from collections import Counter

from queue_runtime import telemetry
from queue_runtime._client.connection import Connection
from queue_runtime._client.settling import COMPLETE
from queue_runtime._client.transaction import append_step, destination_of
from queue_runtime._model.arguments import Source
from queue_runtime._model.capabilities import Support
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._model.steps import SendStep, SettleStep, StateStep, Step
from queue_runtime.errors import InvalidArgument

MAX_SENDS = MAX_BATCH_MESSAGES - 2
"""The completion and the session's state take the rest of a transaction."""


class Outgoing:
    """One run of a handler fills this, from any thread."""

    def __init__(self, connection: Connection, source: Source, message: ReceivedMessage) -> None:
        self.connection = connection
        self.state: StateStep | None = None
        self._source = source
        self._message = message
        # The handler may change its message, as when it sends it on.
        self._identity = (message.message_id, message.session_id, message.body)
        self._sends: list[Step] = []
        self._counts: Counter[str] = Counter()
        self._closed = False
        self._lock = threading.Lock()

    def send(self, destination: object, given: Message | bytes | str) -> None:
        name, handle = destination_of(self.connection, destination)
        with self._lock:
            self._check_open()
            if self._counts.total() >= MAX_SENDS:
                raise InvalidArgument(f"a handler can send at most {MAX_SENDS:,} messages")
            emulated = self.connection.capabilities["worker_send"] is Support.EMULATED
            message = handle._prepared(given, self._repeatable_id(name) if emulated else None)
            if telemetry.tracing_is_on():
                from queue_runtime.telemetry import tracing

                # The handler's span will have ended by the time that the message is sent.
                tracing.add_current_context([message])
            self._counts[name] += 1
            append_step(self._sends, SendStep(name, [message]))

    def set_state(self, state: bytes | None) -> None:
        with self._lock:
            self._check_open()
            self.state = StateStep(self._source, state)

    def close(self) -> list[Step]:
        """Take no more. Returns the steps, led by the completion, or none if it is alone."""
        with self._lock:
            self._closed = True
        steps = self._sends if self.state is None else [*self._sends, self.state]
        if not steps:
            return []
        message = self._message
        return [SettleStep(self._source, [message.receipt], COMPLETE, [message]), *steps]

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidArgument(
                "the handler has ended, so nothing more can go with its message's completion; "
                "use context.client"
            )

    def _repeatable_id(self, destination: str) -> str:
        """Sequence numbers and times play no part, since a cloud may redeliver a copy."""
        message_id, session_id, body = self._identity
        facts = [self._source.queue, message_id, session_id, destination, self._counts[destination]]
        digest = hashlib.sha256(json.dumps(facts).encode())
        # The body tells apart messages that share an id. But an id is not encrypted, so it would
        # let a reader confirm a guess at the plaintext.
        if self.connection.crypto is None:
            digest.update(body)
        return digest.hexdigest()[:32]
