"""Snippets that connect an application."""

from urllib.parse import urlsplit

from aiohttp import web

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime_broker.frontends.console.page_request import (
    PageRequest,
    page,
)
from queue_runtime_broker.frontends.console.rendering import PREFIX


@page("GET", f"{PREFIX}/connect")
async def connect(request: PageRequest) -> web.Response:
    context = request.context
    address = urlsplit(context.base_url(request.http))
    headers = request.http.headers
    tls = address.scheme == "https" or context.endpoint.tls
    proxied = bool(request.root) or "X-Forwarded-Proto" in headers or "Forwarded" in headers
    queues = {q.name: q for q in await request.engine.list_queues() if request.covers(q.name)}
    name = checked_queue_name(request.query.get("queue", next(iter(queues), "orders")))
    found = queues.get(name)
    return request.render(
        "connect",
        scheme="https" if tls else "http",
        authority=address.netloc,
        guessed=proxied and context.public_url is None,
        target=name,
        exists=found is not None,
        sessions=found is not None and found.settings.sessions,
    )
