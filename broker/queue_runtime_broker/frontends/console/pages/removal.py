"""Purging, erasing, and deleting a queue, a subscription or a topic. Each asks first."""

from aiohttp import web

from queue_runtime._model import validation
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.decisions.administration import Purge
from queue_runtime_broker.core.decisions.topics import ListSubscriptions
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import (
    QUEUE,
    TOPIC,
    PageRequest,
    page,
    whole_number,
)
from queue_runtime_broker.frontends.console.rendering import PREFIX, queue_url, redirect, url
from queue_runtime_broker.history.erasure import Erasure
from queue_runtime_broker.history.erasure_search import Selection


@page("POST", f"{QUEUE}/purge", Right.MANAGE)
async def purge(request: PageRequest) -> web.Response:
    if not request.is_confirmed():
        summary = await request.handle.run(Describe())
        return request.render("confirm_removal", verb="purge", counts=summary, owned=[])
    # The confirmation does not cover messages that were sent after it was shown.
    below, count = whole_number("below", request.form.get("below", "")), 0
    while removed := await request.handle.run(Purge(below=below)):
        count += removed
    return request.redirect_to(done="purged", count=count)


@page("POST", f"{QUEUE}/delete", Right.MANAGE)
@page("POST", f"{TOPIC}/delete", Right.MANAGE)
async def delete(request: PageRequest) -> web.Response:
    queue, owned = request.queue, []
    if queue.settings.is_topic:
        views = await request.handle.run(ListSubscriptions())
        owned = [view.subscription for view in views if view.subscription.owns_queue]
    if not request.is_confirmed():
        return request.render(
            "confirm_removal",
            verb="delete",
            counts=request.summary,
            owned=owned,
            declared=await request.declarations(),
        )
    if len(owned) > whole_number("owned", request.form.get("owned", "")):
        raise InvalidArgument("the topic has gained a subscription, so nothing was deleted")
    await request.engine.delete_queue(queue.name, request.actor)
    if queue.settings.topic and request.covers(queue.settings.topic):
        return redirect(queue_url(queue.settings.topic, done="removed"))
    return redirect(url(f"{PREFIX}/topics" if queue.settings.is_topic else "/", done="removed"))


@page("POST", f"{QUEUE}/erase", Right.MANAGE)
@page("POST", f"{TOPIC}/erase", Right.MANAGE)
async def erase(request: PageRequest) -> web.Response:
    # An id that was not typed is in the query, because a browser changes a form's line breaks.
    selection = Selection(request.query.get("message_id"), request.query.get("session_id"))
    if "id" in request.form:
        by_session, typed = request.form.get("by") == "session", request.form["id"]
        selection = Selection(None, typed) if by_session else Selection(typed, None)
    validation.one_id(*selection)
    if not request.is_confirmed():
        return request.render("confirm_erase", selection=selection)
    key = request.signed_in_key
    erasure = Erasure(
        request.engine, selection, request.actor, lambda name: key.allows(Right.MANAGE, name)
    )
    return request.redirect_to(done="erased", count=await erasure.run(request.queue.name))
