"""Looks names up in the catalog, by the rules in `names`."""

from collections.abc import Callable
from contextlib import suppress

from queue_runtime._model.definitions import checked_destination
from queue_runtime.errors import DataDamaged, InvalidArgument, QueueNotFound
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.catalog import Catalog, QueueInfo, info_of
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.engine.runtime import Runtime

_ALIAS_SECONDS = 1
_MAX_ALIASES = 10_000


class Directory:
    def __init__(
        self, runtime: Runtime, catalog: Catalog, is_loaded: Callable[[str], bool]
    ) -> None:
        self._runtime = runtime
        self._catalog = catalog
        self._is_loaded = is_loaded
        self._aliases: dict[tuple[str, Dialect], tuple[str, float]] = {}

    async def find(self, name: str, dialect: Dialect) -> QueueInfo | None:
        """The queue that `name` reaches now."""
        return next(iter(await self._candidates(name, dialect)), None)

    async def find_destination(self, name: str, dialect: Dialect) -> QueueInfo | None:
        """The queue or topic that a bare name reaches. If there are both, it keeps to the older."""
        found = [await self.find(each, dialect) for each in (name, names.with_topic_prefix(name))]
        return min(filter(None, found), key=lambda info: info.created_at, default=None)

    async def resolve(self, name: str, dialect: Dialect) -> str:
        """The own name of the queue that `name` reaches, for sending, receiving and reading.

        A queue in memory costs no I/O, and an alias is looked up again once a second.
        """
        if self._is_loaded(name):
            return name
        now = self._runtime.loop.time()
        found, until = self._aliases.get((name, dialect), (name, 0))
        if until > now and self._is_loaded(found):
            return found
        if (queue := await self.find(name, dialect)) is None:
            raise no_such_queue(name[:300])
        if len(self._aliases) >= _MAX_ALIASES:
            self._aliases.clear()
        self._aliases[name, dialect] = queue.name, now + _ALIAS_SECONDS
        return queue.name

    async def resolve_to_change(self, name: str, dialect: Dialect) -> str:
        """`resolve` for a destructive call, which follows an alias only if that is surely meant."""
        if not (candidates := await self._candidates(name, dialect)):
            raise no_such_queue(name[:300])
        if not names.is_meant(name, candidates):
            raise names.needs_own_name(name, candidates[0].name)
        return candidates[0].name

    async def adopt(self, name: str, queue: QueueInfo, actor: str) -> None:
        """A caller created `name` and was given `queue`, so it may delete it by that name too."""
        if not names.is_meant(name, [queue]):
            await self._trust(queue.name, name, actor)

    async def protect_namesakes(self, name: str, actor: str) -> None:
        """Call before deleting a queue, so that a repeat spares any that its name then reaches."""
        namesakes = await self._namesakes(name)
        others = [queue for queue in namesakes if queue.name != name]
        if len(others) < len(namesakes):
            for queue in names.reachable(name, others):
                # One that is gone or cannot load is safe from the repeat as it is.
                with suppress(QueueNotFound, DataDamaged):
                    await self._trust(queue.name, None, actor)

    async def _trust(self, queue: str, alias: str | None, actor: str) -> None:
        await self._catalog.update(queue, lambda settings: names.trusting(settings, alias), actor)

    async def _candidates(self, name: str, dialect: Dialect) -> list[QueueInfo]:
        try:
            checked_destination(name)
        except InvalidArgument:
            return []
        store = self._runtime.store
        if row := await store.find_queue(name):
            return [info_of(row)]
        if dialect is Dialect.SERVICE_BUS:
            return names.reached(name, dialect, await self._namesakes(name))
        # Where case counts there is one other spelling, which the catalog's index finds.
        other = names.without_suffix(name) if names.has_suffix(name) else names.with_suffix(name)
        row = await store.find_queue(other)
        return names.reached(name, dialect, [info_of(row)] if row else [])

    async def _namesakes(self, name: str) -> list[QueueInfo]:
        rows = await self._runtime.store.find_queues_in_any_case(names.namesakes_of(name))
        return [info_of(row) for row in rows]
