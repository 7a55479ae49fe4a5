"""One node's unreliable connection to the shared memory database."""

import asyncio
import contextvars
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from queue_runtime.errors import ConnectionFailed, OutcomeUnknown, QueueError, Throttled
from queue_runtime_broker.store import verdicts
from queue_runtime_broker.store.memory import MemoryStore
from queue_runtime_broker.store.protocol import Verdict

_IDLE_TRANSACTION_SECONDS = 3


def _in_database(work):
    """Runs on whatever becomes of the node."""
    return asyncio.get_running_loop().create_task(work, context=contextvars.Context())


class FaultyStore:
    def __init__(self, weather, clock, database):
        self.weather = weather
        self.reachable = True
        self.closed = False
        self._inner = MemoryStore(clock, database)
        self._loop = asyncio.get_running_loop()
        self.now = self._inner.now
        self.has_own_clock, self.announces_outbox = False, True
        self.concurrent_appends, self.append_seconds = 2, 0

    @property
    def format_level(self):
        return self._inner.format_level

    async def require_level(self, level, feature):
        if self.format_level < level:
            await self.call(lambda: self._inner.require_level(level, feature))

    def __getattr__(self, name):
        return lambda *arguments, **options: self.call(
            lambda: getattr(self._inner, name)(*arguments, **options)
        )

    def join_nodes(self, is_own):
        self._inner.join_nodes(is_own)

    def watch(self, changed):
        context = contextvars.copy_context()

        def notify(stream):
            if self.reachable and not self.weather.strikes("notification is lost"):
                self._loop.call_later(self.weather.moment(), changed, stream, context=context)

        self._inner.watch(notify)

    async def close(self):
        # The inner store stays open, for commits that are still on their way.
        self.reachable, self.closed = False, True
        database = self._inner.database
        database.watchers = [pair for pair in database.watchers if pair[0] is not self._inner]

    async def call(self, work):
        await self._reach()
        result = await work()
        await self._reach()
        return result

    async def _reach(self):
        await self.weather.travel()
        if self.weather.strikes("store call is slow"):
            await asyncio.sleep(self.weather.delay())
        if not self.reachable or self.weather.strikes("store call fails"):
            raise self.weather.choice((ConnectionFailed, Throttled))("injected")

    async def read_bodies(self, *arguments):
        if self.weather.strikes("reading bodies fails"):
            await self.weather.travel()
            raise ConnectionFailed("injected")
        return await self.call(lambda: self._inner.read_bodies(*arguments))

    async def append(self, appends):
        await self._reach()
        if self.weather.strikes("commit is refused"):
            return await self._refuse_some(appends)
        return await self.commit(lambda: self._inner.append(appends), AsyncExitStack())

    async def _refuse_some(self, appends):
        """A link is refused whole if any of its members is. The other appends go ahead."""
        choices = Verdict.ACCEPTED, Verdict.BUSY, Verdict.CLOCK
        drawn = verdicts.worst_of_links(appends, [self.weather.choice(choices) for _ in appends])
        kept = [a for a, verdict in zip(appends, drawn, strict=True) if verdict is Verdict.ACCEPTED]
        stored = iter(await self.commit(lambda: self._inner.append(kept), AsyncExitStack()))
        return [next(stored) if verdict is Verdict.ACCEPTED else verdict for verdict in drawn]

    async def commit(self, write, locks):
        """A commit that lands late keeps `locks` until then, as a real transaction does."""
        weather = self.weather
        if weather.strikes("commit is lost unreported"):
            raise OutcomeUnknown("injected")
        if weather.strikes("commit lands late"):
            _in_database(_land(weather.delay(), write, locks.pop_all()))
            raise OutcomeUnknown("injected")
        verdict = await write()
        await locks.aclose()
        await weather.travel()
        if not self.reachable or weather.strikes("commit lands unreported"):
            raise OutcomeUnknown("injected")
        return verdict

    @asynccontextmanager
    async def locked(self, streams):
        await self._reach()
        async with AsyncExitStack() as locks:
            inner = await locks.enter_async_context(self._inner.locked(streams))
            transaction = _Transaction(self, inner, locks)
            timeout = self._loop.call_later(
                _IDLE_TRANSACTION_SECONDS, transaction.end, context=contextvars.Context()
            )
            try:
                yield transaction
            finally:
                timeout.cancel()


async def _land(delay, write, locks):
    async with locks:
        await asyncio.sleep(delay)
        with suppress(QueueError):
            await write()


class _Transaction:
    def __init__(self, store, inner, locks):
        self._store = store
        self._inner = inner
        self._locks = locks
        self._ended = False

    def end(self):
        """As PostgreSQL does to a session that holds a lock in silence."""
        self._ended = True
        _in_database(self._locks.pop_all().aclose())

    def _alive(self):
        if self._ended:
            raise ConnectionFailed("the transaction timed out")
        return self._inner

    async def read_log(self, *arguments):
        return await self._store.call(lambda: self._alive().read_log(*arguments))

    async def commit(self, appends, catalog=()):
        store = self._store
        await store.ping()
        inner = self._alive()
        if store.weather.strikes("commit is refused"):
            return Verdict.CLOCK
        return await store.commit(lambda: inner.commit(appends, catalog), self._locks)
