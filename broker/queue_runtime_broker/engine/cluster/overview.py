"""The nodes of a database and what each owns, as `qrt nodes` and the console show them."""

from collections.abc import Callable
from datetime import datetime
from typing import Literal

from msgspec import Struct

from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.engine.cluster.ownership import owner_of
from queue_runtime_broker.engine.cluster.roster import MISSED_HEARTBEATS, Node, read_nodes
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.turns import in_turns
from queue_runtime_broker.store.protocol import Store
from queue_runtime_broker.times import time_of

State = Literal["up", "unreachable", "silent"]


class NodeOverview(Struct):
    name: str
    address: str
    state: State
    """`unreachable` from the node that was asked, or `silent` if its heartbeats have stopped."""
    owns_queues: bool
    """False for a worker on SQLite, which passes every call to the engine process."""
    started_at: datetime
    last_heartbeat_at: datetime
    queues: list[str]
    topics: list[str]
    """A topic's subscriptions go with it."""


async def seen_by(engine: Engine, covers: Callable[[str], bool]) -> list[NodeOverview]:
    """A node that this one cannot reach owns nothing in its view."""
    if not isinstance(engine, ClusterEngine):
        return await stored_in(engine.store, covers)
    return await _overview(engine.store, covers, lambda node: engine.reaches(node.name, node.key))


async def stored_in(store: Store, covers: Callable[[str], bool]) -> list[NodeOverview]:
    return await _overview(store, covers, lambda node: True)


async def _overview(
    store: Store, covers: Callable[[str], bool], reaches: Callable[[Node], bool]
) -> list[NodeOverview]:
    def state_of(node: Node) -> State:
        if store.now() - node.seen_at > MISSED_HEARTBEATS * node.heartbeat_ms:
            return "silent"
        return "up" if reaches(node) else "unreachable"

    nodes = [
        NodeOverview(
            node.name,
            node.address,
            state_of(node),
            node.owns,
            time_of(node.started_at),
            time_of(node.seen_at),
            queues=[],
            topics=[],
        )
        for node in await read_nodes(store)
    ]
    owners = {node.name: node for node in nodes if node.owns_queues and node.state == "up"}
    async for row in in_turns(await store.list_queues() if owners else []):
        is_own_entity = not names.is_subscription_path(row.name)
        if is_own_entity and covers(row.name) and (owner := owner_of(row.name, owners)):
            owned = owners[owner].topics if names.is_topic(row.name) else owners[owner].queues
            owned.append(names.without_topic_prefix(row.name))
    return nodes
