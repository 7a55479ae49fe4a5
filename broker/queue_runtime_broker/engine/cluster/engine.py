"""The engine of a node that shares its database's queues with other nodes."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from queue_runtime._model.clock import Clock
from queue_runtime.errors import QueueNotFound
from queue_runtime_broker.core.commands import Describe, Superseded, Transaction
from queue_runtime_broker.core.decisions.transactions import check_limits
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.catalog import Change, QueueInfo
from queue_runtime_broker.engine.cluster import operations
from queue_runtime_broker.engine.cluster.dialing import Dial, dial_tcp
from queue_runtime_broker.engine.cluster.handle import ClusterHandle
from queue_runtime_broker.engine.cluster.local import Local
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.cluster.peers import Handler
from queue_runtime_broker.engine.cluster.roster import Node
from queue_runtime_broker.engine.cluster.router import Router
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.commit.stream import COMMITTING, Stream
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.options import EngineOptions
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.store.protocol import Store

_UPDATE_ATTEMPTS = 5
_MAX_KEPT_HANDLES = 10_000


class ClusterEngine(Engine):
    """Start it, serve `accept` at its address, and then `join`. Until then it owns nothing."""

    def __init__(
        self,
        store: Store,
        options: EngineOptions | None = None,
        clock: Clock | None = None,
        random: Callable[[int], bytes] = os.urandom,
        *,
        node: NodeOptions,
        dial: Dial = dial_tcp,
    ) -> None:
        super().__init__(store, options, clock, random)
        runtime = self._runtime
        local = Local(runtime, self._admission, self)
        self._node_options = node
        self._handles_here: dict[tuple[str, str], QueueHandle] = {}
        self._router = Router(runtime, local, node, dial, self._owners_changed)
        self._peers = self._router.peers
        runtime.share = self._router.owns
        runtime.on_unloaded = self._peers.changed
        store.join_nodes(self._is_own_stream)

    # Membership

    def accept(self) -> asyncio.Protocol:
        """Serves one connection from another node."""
        return self._peers.accept()

    async def join(self) -> None:
        """Returns once every listed node has been tried."""
        await self._peers.join()

    async def leave(self) -> None:
        """Hand this node's queues to the others. Its own callers' calls are still passed on."""
        await self._peers.leave()

    @property
    def node(self) -> Node:
        return self._peers.roster.node

    def nodes(self) -> list[Node]:
        """The roster as last read."""
        return self._peers.roster.nodes

    def reaches(self, name: str, key: bytes | None = None) -> bool:
        """`key` tells apart two nodes that have been given one name."""
        reached = [self.node, *(connection.node for connection in self._peers.reachable())]
        return any(node.name == name and key in (None, node.key) for node in reached)

    def owner(self, queue: str) -> str:
        """The name of the node to which this one passes the queue's calls, or its own."""
        owner = self._router.owner(queue)
        return (self.node if owner is None else owner.node).name

    def answer(self, subject: str, handler: Handler) -> None:
        self._peers.handlers[subject] = handler

    async def ask(self, node: str, subject: str, payload: bytes = b"") -> bytes:
        """Run that node's handler for the subject. Raises `ConnectionFailed` if it is lost."""
        return await self._peers.ask(node, subject, payload)

    def _owners_changed(self) -> None:
        if self._peers.joined and not self._runtime.closing:
            self.forwarder.owners_changed()
            self._outbox.owners_changed()

    def _is_own_stream(self, stream_id: int) -> bool:
        # Any commit but a group commit changes settings, or takes turns with another writer.
        if (stream := self._runtime.loaded(stream_id)) is None or stream.phase is not COMMITTING:
            return False
        # A node that is out of reach may believe that it owns any queue.
        return self._peers.reaches_all and self._router.owns(stream.name)

    def _on_committed(self, stream: Stream) -> None:
        super()._on_committed(stream)
        self._peers.changed(stream.name)
        self._router.have_owner_load(stream.name)

    # Calls, wherever they run

    def queue(self, name: str, actor: str = "", reply_quota: Quota | None = None) -> QueueHandle:
        return ClusterHandle(self._router, super().queue(name, actor, reply_quota))

    def is_loaded(self, name: str) -> bool:
        """Here, or at its owner."""
        return self._router.settings(name) is not None

    async def transact(self, transaction: Transaction, actor: str = "") -> list[Any]:
        """The owner of the first step's queue runs all of it, since that queue logs the outcome."""
        check_limits(transaction)
        queue = transaction.steps[0].queue
        if (proxy := self._router.proxy(queue)) is None:
            return await self.transact_here(transaction, actor)
        command = operations.Transact.of(transaction)
        call = self._router.submit(proxy, operations.TRANSACT, queue, actor, command)
        replies: list[Any] = await call.future
        return replies

    async def update_queue(self, name: str, change: Change, actor: str = "") -> QueueInfo:
        router, handle = self._router, self.queue(name, actor)
        for _ in range(_UPDATE_ATTEMPTS):
            if router.proxy(name) is None:
                break
            seen = (await handle.run(Describe())).settings
            update = operations.Update(seen, change(seen))
            if proxy := router.proxy(name):
                call = router.submit(proxy, operations.UPDATE, name, actor, update)
                with suppress(Superseded):
                    info: QueueInfo = await call.future
                    return info
        # Under the queue's lock, the change cannot lose another race.
        return await super().update_queue(name, change, actor)

    async def delete_queue(self, name: str, actor: str = "") -> None:
        info = await self.find_queue(name)
        if info is None or (proxy := self._router.proxy(name)) is None:
            return await super().delete_queue(name, actor)
        command = operations.Delete(info.stream)
        call = self._router.submit(proxy, operations.DELETE, name, actor, command)
        try:
            await call.future
        except QueueNotFound:
            if not call.in_doubt:
                raise

    # Calls that run here

    def queue_here(self, name: str, actor: str) -> QueueHandle:
        if (handle := self._handles_here.get((name, actor))) is None:
            if len(self._handles_here) >= _MAX_KEPT_HANDLES:
                self._handles_here.clear()
            handle = self._handles_here[name, actor] = super().queue(name, actor)
            # The caller's node removes consumed messages once it has them, so that a lost reply
            # loses none.
            handle.removes_consumed = False
        return handle

    async def transact_here(self, transaction: Transaction, actor: str) -> list[Any]:
        return await super().transact(transaction, actor)

    async def update_here(self, name: str, update: operations.Update, actor: str) -> QueueInfo:
        def change(settings: Settings) -> Settings:
            if settings != update.seen:
                raise Superseded(f"the settings of {name!r} changed during the call")
            return update.wanted

        return await self._catalog.update(name, change, actor, update.request)

    async def delete_here(self, name: str, stream: int, actor: str) -> None:
        # A call that comes late must not delete a newer queue of that name.
        if (info := await self.find_queue(name)) is None or info.stream != stream:
            raise no_such_queue(name)
        await super().delete_queue(name, actor)

    # Stopping

    def end_waits(self) -> None:
        self._router.end_waits()
        super().end_waits()

    async def close(self) -> None:
        if self._runtime.closing:
            return
        try:
            await self.leave()
            self.end_waits()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._node_options.silence_seconds):
                    while not self._router.is_idle():
                        await asyncio.sleep(0.002)
            await self._peers.remove_from_roster()
        finally:
            self._router.close()
            await super().close()
