"""The HTTP API's route that lists the nodes."""

from msgspec import Struct

from queue_runtime_broker.engine.cluster import overview
from queue_runtime_broker.frontends.native import shapes
from queue_runtime_broker.frontends.native.routing import HttpCall, route


class Nodes(Struct):
    nodes: list[overview.NodeOverview]


@route("GET", "/v1/nodes", None)
async def list_nodes(call: HttpCall, _: shapes.Nothing) -> Nodes:
    """List the nodes that share the database, with the queues and topics that each owns."""
    return Nodes(await overview.seen_by(call.broker.engine, call.broker.covers))
