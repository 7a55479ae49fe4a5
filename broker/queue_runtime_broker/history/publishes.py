"""What history shows of a publish: where the message went, and where a copy came from."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import asdict, replace

from queue_runtime._model.history import HistoryEvent
from queue_runtime._model.routes import Route
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import CopyRoute
from queue_runtime_broker.core.decisions.topics import SubscriptionView
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.persistence.log import SUBSCRIPTIONS_MARK, events_of, mark_of
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.routes import Copies, route_of, routes_of
from queue_runtime_broker.store.protocol import LogRow
from queue_runtime_broker.times import ms_of

MAX_EXPLAINED = 3
"""How many of the latest publishes in a page of a message's history list every subscription."""
MAX_ROUTES = 4_000
MAX_BRIEF_ROUTES = 20

_ROWS_AT_ONCE = 200
_MAX_SOURCES = 10


def copies_by_sequence(event: ev.Published, wanted: Sequence[int]) -> dict[int, Copies]:
    found: dict[int, Copies] = {sequence: [] for sequence in wanted}
    for routed in event.routed:
        route = CopyRoute(routed.subscription, routed.queue, routed.rules, routed.error)
        for place, sequence in enumerate(routed.sequences):
            if sequence in found:
                found[sequence].append((route, routed.copies[place] if routed.copies else None))
    return found


async def describe_publishes(log: QueueLog, events: Sequence[HistoryEvent], explain: bool) -> None:
    """Replace what is stored about topics with what the reader is shown.

    To `explain` a publish is to list the subscriptions that it did not match as well.
    """
    for event in events:
        if event.type == "subscription_set" and not log.covers(event.details["queue"]):
            del event.details["queue"]
    publishes = [event for event in events if event.type == "published"]
    for age, event in enumerate(reversed(publishes)):
        copies: Copies = event.details["copies"]
        if explain and age < MAX_EXPLAINED:
            views = await _subscriptions_at(log, event.details["position"], event.sequence_number)
            routes = routes_of(views, copies, log.covers)[:MAX_ROUTES]
            await _forget_deleted_copies(log, routes, ms_of(event.time))
            total = len(views) + len(copies) - len({route.subscription for route, _ in copies})
        else:
            routes, total = list(_brief(log, copies))[:MAX_BRIEF_ROUTES], len(copies)
        event.details = {"routes": list(map(asdict, routes))}
        if len(routes) < total:
            event.details["routes_not_shown"] = total - len(routes)


def _brief(log: QueueLog, copies: Copies) -> Iterator[Route]:
    """An error is left out, because it may name a queue that the reader may not know of."""
    topic = names.without_topic_prefix(log.queue.name)
    for route, sequence in copies:
        if log.covers(route.queue or f"{topic}/subscriptions/{route.subscription}"):
            yield replace(route_of(route, sequence, {}), error=None)


async def _subscriptions_at(
    log: QueueLog, position: int, sequence: int | None
) -> list[SubscriptionView]:
    """The subscriptions and rules by which the row at `position` routed this message."""
    replica = await log.replica_before(position - 1, ("subscriptions", "rules"))
    async for row in _marked_rows(log, SUBSCRIPTIONS_MARK, replica.head.position, position):
        _apply_changes(replica.state, row, sequence)
    if (await log.store.read_log(log.stream, 0, 1))[0].position > replica.head.position + 1:
        raise log.pruned_during_read()
    state = replica.state
    return [
        SubscriptionView(subscription, state.rules.get(key, ()))
        for key, subscription in sorted(state.subscriptions.values.items())
    ]


def _apply_changes(state: QueueState, row: LogRow, until_published: int | None) -> None:
    for event in events_of(row):
        if isinstance(event, ev.TopicEvent):
            evolve(state, event, row.time)
        elif isinstance(event, ev.Published) and until_published in event.sequences:
            break
    state.commit()


async def _marked_rows(log: QueueLog, mark: int, after: int, last: int) -> AsyncIterator[LogRow]:
    pacer = Pacer()
    while rows := await log.store.read_marked(log.stream, mark, after + 1, _ROWS_AT_ONCE):
        for row in rows:
            if row.position > last:
                return
            yield row
            after = row.position
            await pacer.throttle()


async def _forget_deleted_copies(log: QueueLog, routes: list[Route], time: int) -> None:
    """A later queue of the same name has other messages under these sequence numbers."""
    by_queue: dict[str, list[Route]] = defaultdict(list)
    for route in routes:
        if route.queue is not None:
            by_queue[route.queue].append(route)
    for name, own in by_queue.items():
        queue = await log.engine.find_queue(name)
        if queue is None or queue.created_at - log.engine.log_clock.skew(queue.stream) > time:
            for route in own:
                route.sequence_number = None


async def add_sources(log: QueueLog, events: Sequence[HistoryEvent]) -> None:
    """Say of each send to a subscription's own queue which publish it is a copy of."""
    name = log.queue.settings.topic
    sends = {(e.message_id, e.sequence_number): e for e in events if e.type == "sent"}
    if not (name and sends and log.covers(name)):
        return
    topic = await QueueLog.of(log.engine, name)
    created = log.time_of(log.queue.created_at)
    for message_id in filter(None, {message_id for message_id, _ in sends}):
        sequences = await log.store.find_messages(topic.stream, message_id, _MAX_SOURCES)
        async for row, sequence, (route, copy) in _copies_of(topic, sequences):
            send = sends.get((message_id, copy))
            if send and route.queue == log.queue.name and topic.time_of(row.time) >= created:
                source = {
                    "topic": names.without_topic_prefix(name),
                    "sequence_number": sequence,
                    "rules": list(route.rules),
                }
                send.details.setdefault("source", source)


async def _copies_of(
    topic: QueueLog, sequences: Sequence[int]
) -> AsyncIterator[tuple[LogRow, int, tuple[CopyRoute, int | None]]]:
    patterns = [b"%d" % sequence for sequence in sequences]
    for mark in sorted(set(map(mark_of, sequences))):
        async for row in _marked_rows(topic, mark, topic.base, topic.head):
            if not any(pattern in row.events for pattern in patterns):
                continue
            for event in events_of(row):
                if isinstance(event, ev.Published):
                    for sequence, copies in copies_by_sequence(event, sequences).items():
                        for copy in copies:
                            yield row, sequence, copy
