"""Gets facts about many queues from their owners, so that a node need not load the others'."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

from msgspec import msgpack

from queue_runtime.errors import QueueError
from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.turns import in_turns

V = TypeVar("V")

_HOP_SECONDS = 1


class AtOwners(Generic[V]):
    """Every node makes one with the same `subject`, and then answers the others.

    `here` takes stream ids by queue name, and how long it may wait for queues to be read. `encode`
    and `decode` carry its result between nodes.
    """

    def __init__(
        self,
        engine: Engine,
        subject: str,
        here: Callable[[Mapping[str, int], float], Awaitable[dict[str, V]]],
        encode: Callable[[dict[str, V]], bytes],
        decode: Callable[[bytes], dict[str, V]],
    ) -> None:
        self._cluster = engine if isinstance(engine, ClusterEngine) else None
        self._subject = subject
        self._here = here
        self._encode = encode
        self._decode = decode
        if self._cluster is not None:
            self._cluster.answer(subject, self._answer)

    async def ask(self, streams: Mapping[str, int], wait_seconds: float) -> dict[str, V]:
        """The result is in the order of `streams`."""
        if (cluster := self._cluster) is None:
            return await self._here(streams, wait_seconds)
        shares: dict[str, dict[str, int]] = defaultdict(dict)
        async for name in in_turns(list(streams)):
            shares[cluster.owner(name)][name] = streams[name]
        asked = (self._ask(cluster, node, share, wait_seconds) for node, share in shares.items())
        found = {name: v for part in await asyncio.gather(*asked) for name, v in part.items()}
        return {name: found[name] for name in streams if name in found}

    async def _ask(
        self, cluster: ClusterEngine, node: str, streams: dict[str, int], wait_seconds: float
    ) -> dict[str, V]:
        if node != cluster.node.name:
            # As with a call, this node does the work itself if the owner cannot.
            with suppress(QueueError, TimeoutError):
                async with asyncio.timeout(wait_seconds + _HOP_SECONDS):
                    question = msgpack.encode((streams, wait_seconds))
                    return self._decode(await cluster.ask(node, self._subject, question))
        return await self._here(streams, wait_seconds)

    async def _answer(self, question: bytes) -> bytes:
        streams, wait_seconds = msgpack.decode(question, type=tuple[dict[str, int], float])
        return self._encode(await self._here(streams, wait_seconds))
