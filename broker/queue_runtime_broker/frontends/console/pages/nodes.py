"""The nodes that share the database, and what each owns."""

from aiohttp import web

from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.cluster import overview
from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.frontends.console.page_request import PageRequest, page
from queue_runtime_broker.frontends.console.pages.queues import QUEUES_PER_PAGE
from queue_runtime_broker.frontends.console.rendering import PREFIX


@page("GET", f"{PREFIX}/nodes")
async def nodes(request: PageRequest) -> web.Response:
    engine, chosen = request.engine, request.query.get("node")
    search, start = request.query.get("q", "").strip().lower(), request.number("start")
    found = await overview.seen_by(engine, request.covers)
    owned = sorted(
        (name, is_topic, node.name)
        for node in found
        if chosen in (None, node.name)
        for is_topic, group in ((False, node.queues), (True, node.topics))
        for name in group
        if search in name.lower()
    )
    return request.render(
        "nodes",
        nodes=found,
        this_node=engine.node.name if isinstance(engine, ClusterEngine) else None,
        chosen=chosen,
        owned=[
            (names.with_topic_prefix(name) if is_topic else name, is_topic, owner)
            for name, is_topic, owner in owned[start : start + QUEUES_PER_PAGE]
        ],
        total=len(owned),
        start=start,
        step=QUEUES_PER_PAGE,
        search=search,
    )
