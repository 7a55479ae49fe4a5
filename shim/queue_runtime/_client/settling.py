"""Settling for a caller that cannot be handed an error: a worker, a stream, or nobody."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from queue_runtime._client.outages import RECONNECT
from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime.errors import BatchFailed, InvalidArgument, LockLost, QueueError, TransientError

COMPLETE = Settlement(Action.COMPLETE)
RELEASE = Settlement(Action.RELEASE)

LINGER_SECONDS = 0.02
"""How long a completion that nobody awaits may wait for others to share its call and its commit.

A send that arrives during that commit has to wait for it, so this is many commits long."""

Settle = Callable[[Source, Sequence[ReceivedMessage], Settlement], Awaitable[None]]
Unsettled = list[tuple[ReceivedMessage, QueueError]]


async def settle_each(
    settle: Settle,
    source: Source,
    messages: Sequence[ReceivedMessage],
    settlement: Settlement,
    keep_trying: Callable[[], bool] = lambda: False,
) -> Unsettled:
    """Settle as many as possible, and return the others. One lost lock does not fail the rest.

    A transient error is repeated for as long as `keep_trying()` is true.
    """
    failures = 0
    while True:
        try:
            await settle(source, messages, settlement)
            return []
        except QueueError as error:
            # A `BatchFailed` may be transient too, but its settled part must not be repeated.
            if isinstance(error, BatchFailed) and len(messages) > 1:
                outcomes = zip(messages, error.outcomes, strict=False)
                failed = [one for one, outcome in outcomes if isinstance(outcome, QueueError)]
                messages = failed or messages
                break
            if isinstance(error, LockLost | InvalidArgument) and len(messages) > 1:
                break
            if not isinstance(error, TransientError) or not keep_trying():
                return [(message, error) for message in messages]
        failures += 1
        await asyncio.sleep(RECONNECT.delay(failures))
    singly = (settle_each(settle, source, [one], settlement, keep_trying) for one in messages)
    return [one for unsettled in await asyncio.gather(*singly) for one in unsettled]
