"""Where a topic would send a message now. Nothing is sent, and nothing is logged."""

from msgspec.structs import replace

from queue_runtime._model.routes import Route
from queue_runtime.errors import MessageTooLarge, Throttled
from queue_runtime_broker.core.commands import CopyRoute, NewMessage
from queue_runtime_broker.core.decisions.topics import ListSubscriptions
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.history.log_reader import Covers
from queue_runtime_broker.history.routes import Copies, routes_of

_ATTEMPTS = 5


async def try_routes(
    engine: Engine, topic: str, message: NewMessage, covers: Covers
) -> list[Route]:
    """`topic` has its prefix. A scheduled message is routed as if it were due."""
    handle = engine.queue(topic)
    if message.size > (largest := (await handle.settings()).largest_message):
        raise MessageTooLarge(
            f"the message has {message.size:,} bytes; the topic's limit is {largest:,}"
        )
    message = replace(message, delay_ms=0, scheduled_for=0)
    for _ in range(_ATTEMPTS):
        views = await handle.run(ListSubscriptions())
        plan = await (await engine.publisher.latest_planner(topic)).plan([message])
        if views == await handle.run(ListSubscriptions()):
            copies: Copies = [
                (await _on_arrival(engine, copy.route, copy.message), None) for copy in plan.copies
            ]
            return routes_of(views, copies, covers)
    raise Throttled("the topic's subscriptions kept changing under the call; try again")


async def _on_arrival(engine: Engine, route: CopyRoute, copy: NewMessage | None) -> CopyRoute:
    """The route, with an error if its queue would dead-letter the copy at once."""
    if copy is None or route.error or (queue := await engine.find_queue(route.queue)) is None:
        return route
    if copy.size > queue.settings.largest_message:
        return route._replace(error="the message is too large for the subscription's queue")
    if queue.settings.sessions and copy.session_id is None:
        return route._replace(error="the subscription has sessions, and the message has no session")
    return route
