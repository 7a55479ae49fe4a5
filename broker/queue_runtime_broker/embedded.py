"""The shim's `Provider` on an engine in this process."""

from collections.abc import Coroutine, Sequence
from datetime import datetime
from typing import Any, TypeVar

from queue_runtime._model.arguments import Request, Settlement, Source
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime.errors import OutcomeUnknown
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.operations import decoding
from queue_runtime_broker.operations.table import BrokerOperations
from queue_runtime_broker.store.opening import open_store

R = TypeVar("R")


async def open_provider(url: str, options: ProviderOptions) -> "EmbeddedProvider":
    engine = Engine(await open_store(url, options.clock), clock=options.clock)
    await engine.start()
    return _InProcessProvider(engine)


class EmbeddedProvider(BrokerOperations):
    """A provider on an engine that somebody else owns, such as the server's for the console."""

    def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request | None,
    ) -> Coroutine[Any, Any, None]:
        receipts = [message.receipt for message in messages]
        command = decoding.settle_command(receipts, settlement, self.engine.now())
        return self._run_once(source.queue, command, request)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        return await self.renew_receipt(source, message.receipt)

    async def close(self) -> None:
        """Whoever made the engine closes it."""


class _InProcessProvider(EmbeddedProvider):
    """What `connect` opens for a database URL. It owns its engine.

    No reply gets lost within a process, so most requests stay out of the log.

    The engine raises `OutcomeUnknown` only after trying for long to learn a commit's outcome.
    A retry of that request gets the same error, because running it again might do it twice.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._unknown_outcomes: dict[str, tuple[int, str]] = {}
        """The request's number and the error's text, by slot."""

    def _recorded(self, request: Request | None) -> None:
        return None

    async def _run_once(self, queue: str, command: cmd.Command[R], request: Request | None) -> R:
        if request and (unknown := self._unknown_outcomes.get(request.slot)):
            number, text = unknown
            if number == request.number:
                raise OutcomeUnknown(text)
        handle = await self.queue(queue)
        try:
            return await handle.run(command)
        except OutcomeUnknown as error:
            if request:
                self._unknown_outcomes[request.slot] = request.number, str(error)
            raise

    async def close(self) -> None:
        await self.engine.close()
