"""Erases a message or a session from a queue, and from the queues that have copies.

1. Find it, following copies from queue to queue. Nothing changes until every queue found is known
   to be one that the caller may manage.
2. Log the erasure in each queue, which takes out whatever is still held. A message may have moved
   on since it was found, so repeat both steps until nothing more turns up.
3. Remove the content from the store, and then have the store scrub its files.

Content goes last, and copies before their originals, so a repeat of an erasure that was cut off
finds everything that is left.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from queue_runtime.errors import QueueError, QueueNotFound, Unauthorized
from queue_runtime_broker.core.decisions.erasing import Erase, EraseSession
from queue_runtime_broker.core.decisions.topics import ListSubscriptions
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.history import erasure_search as search
from queue_runtime_broker.history.erasure_search import Search, Selection
from queue_runtime_broker.history.log_reader import Covers, QueueLog

_MAX_PASSES = 8
"""A sender that goes on using the id would otherwise keep the erasure going for ever."""


@dataclass(slots=True)
class _Place:
    """A queue, topic or subscription that is searched."""

    log: QueueLog
    search: Search
    is_source: bool = False
    """It was named, or its messages went to the one that was. Other places only got copies."""
    seen: set[int] = field(default_factory=set)
    candidates: dict[int, str | None] = field(default_factory=dict)
    """Matching numbers that are not chosen yet, each with the queue that forwarded it, if any."""
    chosen: set[int] = field(default_factory=set)
    logged: set[int] = field(default_factory=set)
    renamed: set[int] = field(default_factory=set)
    """Copies that do not match, because a rule or a delivery format changed their ids."""


class Erasure:
    def __init__(
        self, engine: Engine, selection: Selection, actor: str, may_manage: Covers
    ) -> None:
        self._engine = engine
        self._selection = selection
        self._actor = actor
        self._may_manage = may_manage
        self._places: dict[str, _Place] = {}
        self._outbox_rows = 0

    async def run(self, queue: str) -> int:
        """Return how many stored messages were erased, counting each copy."""
        store = self._engine.store
        await store.require_level(Erase.format_level, "erasing")
        await self._reach(queue, is_source=True)
        for earlier in range(_MAX_PASSES):
            await self._find()
            changed = [await self._log(place) for place in self._places.values()]
            # A row may leave the outbox during the first pass, so there is always a second.
            if earlier and not any(changed):
                break
        for place in sorted(self._places.values(), key=lambda each: not each.is_source)[::-1]:
            await store.erase_content(place.log.stream, sorted(place.logged))
        for stream in await store.unerased_streams():
            await store.erase(stream)
        try:
            await store.scrub()
        except QueueError as error:
            error.args = (
                f"the messages are erased, but their bytes may still be in the file: {error}; "
                "erase them again",
            )
            raise
        logged = (number for place in self._places.values() for number in place.logged)
        return self._outbox_rows + sum(number > 0 for number in logged)

    # Finding

    async def _reach(self, name: str | None, *, is_source: bool = False) -> _Place | None:
        """Add a place, and those that its settings send to. None if there is no such queue."""
        if name is None:
            return None
        if (place := self._places.get(name)) is None:
            if await self._engine.find_queue(name) is None:
                return None
            if not self._may_manage(name):
                raise Unauthorized(
                    "erasing reaches the topic and the queues that may have copies, "
                    "and the key lacks the manage right on one of them"
                )
            log = await QueueLog.of(self._engine, name)
            place = self._places[name] = _Place(log, Search(self._selection))
        elif place.is_source or not is_source:
            return place
        place.is_source = is_source
        settings = place.log.queue.settings
        if is_source:
            await self._reach(settings.topic or None, is_source=True)
        await self._reach(settings.forward_to)
        await self._reach(settings.forward_dead_letters_to)
        for subscription in await self._subscriptions(name) if settings.is_topic else ():
            await self._reach(subscription.queue)
            await self._reach(subscription.fallback_queue)
        return place

    async def _subscriptions(self, topic: str) -> list[Subscription]:
        views = await self._engine.queue(topic).run(ListSubscriptions())
        return [view.subscription for view in views]

    async def _find(self) -> None:
        searched: set[str] = set()
        progress = True
        while progress:
            progress = False
            for name, place in list(self._places.items()):
                if name not in searched:
                    searched.add(name)
                    progress = True
                    await self._search(place)
                if ours := self._claim(place):
                    progress = True
                    await self._follow_back(place, ours)
                    await self._follow_on(place, ours.keys())

    async def _search(self, place: _Place) -> None:
        log = await QueueLog.of(self._engine, place.log.queue.name)
        if log.stream != place.log.stream:
            raise QueueNotFound("a queue was deleted during the erasure; erase again")
        place.log = log
        await self._add_candidates(place, await place.search.advance(log))
        # These may have moved between being found and being logged.
        await self._follow_on(place, place.logged)

    async def _add_candidates(self, place: _Place, numbers: Collection[int]) -> None:
        new = await search.not_erased(place.log, set(numbers) - place.seen)
        place.seen.update(numbers)
        place.candidates |= dict.fromkeys(new)
        async for number, content in search.contents(place.log, new):
            place.candidates[number] = content.origin.queue if content.origin else None
            if not self._selection.matches(content):
                place.renamed.add(number)

    def _claim(self, place: _Place) -> dict[int, str | None]:
        """A queue may collect from several others. An equal id from an unrelated one is left."""
        topic = self._places.get(place.log.queue.settings.topic or "")
        takes_all = place.is_source or (topic is not None and topic.is_source)
        ours = {
            number: origin
            for number, origin in place.candidates.items()
            if takes_all or origin is None or origin in self._places
        }
        for number in ours:
            del place.candidates[number]
        place.chosen.update(ours)
        return ours

    async def _follow_back(self, place: _Place, origins: dict[int, str | None]) -> None:
        """The queue or topic that a message came from has it in its history."""
        if not place.is_source:
            return
        for origin in sorted(set(filter(None, origins.values()))):
            await self._reach(origin, is_source=True)
        if place.log.queue.settings.topic or place.log.queue.settings.is_topic:
            return
        ids = set((await place.log.message_ids(place.log.stream, origins)).values())
        for topic in await self._engine.list_entities():
            if topic.settings.is_topic and await self._delivered(topic.name, place, sorted(ids)):
                await self._reach(topic.name, is_source=True)

    async def _delivered(self, topic: str, place: _Place, message_ids: list[str]) -> bool:
        """Whether the topic delivers to this queue, as on SNS, and has had one of the messages."""
        name = place.log.queue.name
        with suppress(QueueNotFound):
            if any(name in (s.queue, s.fallback_queue) for s in await self._subscriptions(topic)):
                log = await QueueLog.of(self._engine, topic)
                for message_id in message_ids:
                    if await search.with_id(log, message_id):
                        return True
        return False

    async def _follow_on(self, place: _Place, numbers: Collection[int]) -> None:
        """The log shows where messages went, even if no setting sends there any longer."""
        departures = await search.departures_of(place.log, numbers)
        for name, commits in departures.copies.items():
            if target := await self._reach(name):
                await self._add_candidates(target, await search.made_by(target.log, commits))
        for name, moved in departures.moved.items():
            if target := await self._reach(name):
                renamed = place.renamed.intersection(moved)
                await self._add_candidates(
                    target, await search.forwarded(place.log, renamed, target.log)
                )

    # Logging

    async def _log(self, place: _Place) -> bool:
        """Whether there was anything new to erase."""
        name, session_id = place.log.queue.name, self._selection.session_id
        queue = self._engine.queue(name, self._actor)
        if rows := await self._engine.store.erase_outbox(name, *self._selection):
            self._outbox_rows += rows
            await queue.run(Erase([], rows))
        new = place.chosen - place.logged
        # The latest go first, so that no message of a session is delivered without an earlier one.
        for batch in search.batches_of(sorted((n for n in new if n > 0), reverse=True)):
            await queue.run(Erase(sorted(batch)))
        if new and session_id is not None and place.log.queue.settings.sessions:
            await queue.run(EraseSession(session_id))
        place.logged |= new
        return bool(rows or new)
