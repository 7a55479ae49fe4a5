"""The client: queues by name, and their administration."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, Self

from queue_runtime._client.connection import Connection
from queue_runtime._client.health import Health, check
from queue_runtime._client.queue import Queue
from queue_runtime._client.receivers import Receiver, batch_of
from queue_runtime._client.transaction import Transaction
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime.errors import InvalidArgument
from queue_runtime.strategies import SessionStrategy


class Client:
    """What `connect` returns. Safe to share between tasks."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        closed = " closed" if self._connection.closed else ""
        return f"<Client {self._connection.options.scheme}{closed}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def capabilities(self) -> Capabilities:
        """What the provider does natively, emulates or refuses, and its limits."""
        return self._connection.capabilities

    def queue(self, name: str, *, session_strategy: SessionStrategy | None = None) -> Queue:
        """A handle on a queue; nothing is asked of the provider yet.

        `session_strategy` gives a session id to each message sent without one.
        """
        return Queue(self._connection, name, session_strategy)

    def transaction(self) -> Transaction:
        """Use with `async with`: sends and settlements on any queues, all or nothing."""
        return Transaction(self._connection)

    async def create_queue(self, definition: QueueDefinition) -> None:
        """Do nothing if an equal queue exists; raise `QueueExists` if a different one does."""
        await (await self._connection.provider()).create_queue(self._with_prefix(definition))

    async def update_queue(self, definition: QueueDefinition) -> None:
        """Replace the settings of the queue that `definition` names."""
        await (await self._connection.provider()).update_queue(self._with_prefix(definition))

    async def change_queue(self, name: str, /, **settings: Any) -> QueueDefinition:
        """Change the given settings, keep the others, and return the new definition.

        The broker does this atomically. On a cloud, the definition is read and then written.
        """
        full_name = self._connection.full_name(name)
        known = [field.name for field in fields(QueueDefinition) if field.name != "name"]
        if unknown := settings.keys() - known:
            raise InvalidArgument(
                f"{min(unknown)!r} is not a queue setting; the settings are {', '.join(known)}"
            )
        checked = QueueDefinition(full_name, **settings)
        changes = {setting: getattr(checked, setting) for setting in settings}
        provider = await self._connection.provider()
        return self._without_prefix(await provider.change_queue(full_name, changes))

    async def delete_queue(self, name: str) -> None:
        """Delete a queue with its messages, dead letters and sessions."""
        await (await self._connection.provider()).delete_queue(self._connection.full_name(name))

    async def get_queue(self, name: str) -> QueueDefinition:
        provider = await self._connection.provider()
        return self._without_prefix(await provider.get_queue(self._connection.full_name(name)))

    async def list_queues(self) -> list[QueueDefinition]:
        """The queues under this client's prefix, by name."""
        found = []
        for definition in await (await self._connection.provider()).list_queues():
            if definition.name.startswith(self._connection.prefix):
                try:
                    found.append(self._without_prefix(definition))
                except InvalidArgument:
                    continue  # What follows the prefix is no name, so this client cannot reach it.
        return sorted(found, key=lambda definition: definition.name)

    async def health(self, queues: Iterable[str] | None = None) -> Health:
        """Check the provider and the named queues, or the first 100. A fault is not raised."""
        names = None if queues is None else batch_of("queue names", queues)
        for name in names or ():
            self._connection.full_name(name)
        return await check(self._connection, names)

    async def close(self) -> None:
        """Close the connection. Calling this again does nothing."""
        await self._connection.close()

    def _with_prefix(self, definition: QueueDefinition) -> QueueDefinition:
        if not isinstance(definition, QueueDefinition):
            raise InvalidArgument(f"expected a QueueDefinition, not {type(definition).__name__}")
        return replace(definition, name=self._connection.full_name(definition.name))

    def _without_prefix(self, definition: QueueDefinition) -> QueueDefinition:
        return replace(definition, name=definition.name.removeprefix(self._connection.prefix))


def connection_of(client: Client | Receiver) -> Connection:
    """The connection beneath a client or one of its queues, for this project's own code."""
    return client._connection
