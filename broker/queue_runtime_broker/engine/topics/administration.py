"""Creating and deleting topics and subscriptions.

A topic is a stream named `topic:NAME`, and every `topic` argument here is that whole name. Use a
`QueueHandle` on it to publish, to cancel or peek at scheduled messages, and to run the commands of
`core/decisions/topics.py`. Change a topic's settings, or those of a subscription's own queue, with
`Engine.update_queue`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from queue_runtime.errors import QueueNotFound, Throttled
from queue_runtime_broker.core.commands import Actor
from queue_runtime_broker.core.decisions.topics import (
    ListSubscriptions,
    Subscribe,
    Unsubscribe,
    find_subscription,
)
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.catalog import (
    Catalog,
    QueueInfo,
    checked_settings,
    creation_of,
    deletion_of,
)
from queue_runtime_broker.engine.commit.admission import Admission
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.protocol import CatalogChange

DEFAULT_RULE = Rule("$Default")

_DELETE_ATTEMPTS = 10


class Topics:
    def __init__(
        self,
        runtime: Runtime,
        admission: Admission,
        catalog: Catalog,
        erase: Callable[[int], None],
    ) -> None:
        self._runtime = runtime
        self._admission = admission
        self._catalog = catalog
        self._erase = erase

    async def create(
        self, topic: str, settings: Settings, actor: str = "", *, share_name: bool = False
    ) -> QueueInfo:
        """Only AWS lets a topic `share_name` with a queue. Raises `QueueExists` if it is taken."""
        await self._runtime.store.require_level(2, "topics")
        settings = replace(settings, is_topic=True, dead_letter_on_expiry=False)
        return await self._catalog.create(topic, settings, actor, share_name=share_name)

    async def subscribe(
        self,
        topic: str,
        name: str,
        settings: Settings,
        rules: Sequence[Rule] = (DEFAULT_RULE,),
        actor: str = "",
        *,
        dead_letter_on_rule_error: bool = True,
    ) -> Subscription:
        """Create a subscription, its rules and its own queue with these settings, in one commit."""
        queue = names.subscription_queue(topic, name)
        settings = checked_settings(queue, replace(settings, topic=topic))
        subscription = Subscription(name, queue, True, "", dead_letter_on_rule_error)

        def create(rounds: list[Round]) -> tuple[Subscription, list[CatalogChange]]:
            made = rounds[0].execute(Subscribe(subscription, rules), Actor(actor))
            return made, [creation_of(rounds[1], settings, actor, share_name=True)]

        return await self._catalog.commit([topic], create, new=queue)

    async def subscribe_queue(
        self, topic: str, subscription: Subscription, rules: Sequence[Rule], actor: str = ""
    ) -> Subscription:
        """Subscribe a queue that the subscription does not own. It need not exist."""
        assert not subscription.owns_queue
        return await self._admission.run(topic, Subscribe(subscription, rules), actor)

    async def unsubscribe(
        self,
        topic: str,
        name: str,
        actor: str = "",
        only_if: Callable[[QueueState], bool] | None = None,
    ) -> bool:
        """Delete a subscription, and its own queue if `only_if` holds for that, in one commit."""
        (view,) = await self._admission.run(topic, ListSubscriptions(name), actor)
        seen = view.subscription

        def delete(rounds: list[Round]) -> tuple[list[int] | None, list[CatalogChange]]:
            topic_round, *owned = rounds
            if find_subscription(topic_round.state, name).queue != seen.queue:
                raise Throttled(f"subscription {name!r} was replaced during the call; try again")
            if only_if and not all(only_if(round.state) for round in owned):
                return None, []
            topic_round.execute(Unsubscribe(name), Actor(actor))
            changes = [deletion_of(round, actor) for round in owned]
            return [change.row.stream for change in changes], changes

        streams = [topic, seen.queue] if seen.owns_queue else [topic]
        deleted = await self._catalog.commit(
            streams, delete, deleting=None if only_if else seen.queue
        )
        for stream_id in deleted or ():
            self._erase(stream_id)
        return deleted is not None

    async def delete(self, topic: str, actor: str = "") -> None:
        """Delete the subscriptions one at a time, and then the topic."""
        for _ in range(_DELETE_ATTEMPTS):
            for view in await self._admission.run(topic, ListSubscriptions(), actor):
                with suppress(QueueNotFound):
                    await self.unsubscribe(topic, view.subscription.name, actor)
            if stream_id := await self._catalog.delete(topic, actor, has_no_subscriptions):
                return self._erase(stream_id)
        raise Throttled("subscriptions kept being added while the topic was deleted; try again")

    async def delete_entity(
        self,
        info: QueueInfo,
        actor: str,
        only_if: Callable[[QueueState], bool] | None = None,
    ) -> bool:
        """Delete a queue, a topic or a subscription's queue, whichever this is.

        With `only_if`, a topic is kept for as long as it has subscriptions.
        """
        if info.settings.topic:
            name = names.subscription_name(info.name)
            return await self.unsubscribe(info.settings.topic, name, actor, only_if)
        if info.settings.is_topic and only_if is None:
            await self.delete(info.name, actor)
            return True
        stream_id = await self._catalog.delete(
            info.name,
            actor,
            only_if and (lambda state: has_no_subscriptions(state) and only_if(state)),
        )
        if stream_id:
            self._erase(stream_id)
        return bool(stream_id)


def has_no_subscriptions(state: QueueState) -> bool:
    return not state.subscriptions.values
