"""`qrt nodes`: the nodes that share a database, and what each owns."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from queue_runtime._client.options import resolve
from queue_runtime.errors import Unsupported
from queue_runtime_broker.cli.commands.database import names_database, require_set_up
from queue_runtime_broker.cli.support import options, output
from queue_runtime_broker.cli.support.connection import controls_at, resolve_url

if TYPE_CHECKING:
    from queue_runtime_broker.engine.cluster.overview import NodeOverview


def nodes(
    queues: Annotated[
        bool, typer.Option("--queues", help="List each queue and topic with its owner.")
    ] = False,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Show the nodes that share the database. The URL is any server's, or the database's."""
    address = resolve_url(url)
    if address.startswith(("http://", "https://")):
        found = _from_server(address)
    elif names_database(address):
        found = asyncio.run(_from_database(resolve(address).url))
    else:
        raise Unsupported("only the broker has nodes: give a server's URL, or its database's")
    if as_json:
        for node in found:
            output.json_line(msgspec.structs.asdict(node))
    elif not found:
        output.line("No nodes are listed. Without --workers or --advertise, a server runs alone.")
    elif queues:
        rows = [(name, "queue", node.name) for node in found for name in node.queues]
        rows += [(name, "topic", node.name) for node in found for name in node.topics]
        output.table(["name", "kind", "owner"], sorted(rows))
    else:
        output.table(["node", "state", "queues", "topics", "started", "address"], map(_row, found))


def _row(node: NodeOverview) -> list[object]:
    owned = (len(node.queues), len(node.topics)) if node.owns_queues else (None, None)
    return [node.name, node.state, *owned, node.started_at, node.address]


def _from_server(url: str) -> list[NodeOverview]:
    from queue_runtime_broker.engine.cluster.overview import NodeOverview

    return msgspec.convert(controls_at(url).nodes(), list[NodeOverview])


async def _from_database(database: str) -> list[NodeOverview]:
    from queue_runtime_broker.engine.cluster.overview import stored_in
    from queue_runtime_broker.store.opening import open_store
    from queue_runtime_broker.store.urls import database_kind

    if database_kind(database) == "memory":
        return []
    await require_set_up(database)
    store = await open_store(database, writing=False)
    try:
        return await stored_in(store, lambda queue: True)
    finally:
        await store.close()
