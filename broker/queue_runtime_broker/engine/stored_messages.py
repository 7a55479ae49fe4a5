"""Look-ups among the messages that a queue still stores, settled ones included."""

from queue_runtime_broker.engine.content import Content, decode_content
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.store.protocol import Store


class StoredMessages:
    """These calls load no queue, so they also work on one whose log is damaged."""

    def __init__(self, store: Store, stream_id: int) -> None:
        self._store = store
        self._stream_id = stream_id

    async def find(self, message_id: str, limit: int) -> list[int]:
        """The sequence numbers of the latest sends with that id."""
        return await self._store.find_messages(self._stream_id, message_id, limit)

    async def message_id(self, sequence: int) -> str | None:
        labels = await self._store.read_labels(self._stream_id, [sequence])
        return labels[0].message_id if labels else None

    async def content(self, sequence: int) -> Content | None:
        """The message as it was sent, or None if it is damaged or has been pruned."""
        payloads = await read_payloads(self._store, self._stream_id, [sequence])
        payload = payloads.get((sequence, 0))
        return None if payload is None else decode_content(payload)
