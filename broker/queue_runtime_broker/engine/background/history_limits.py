"""How much history each queue keeps, which the database stores for all its processes."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime._model.limits import MIB
from queue_runtime_broker.engine.persistence.shared_records import SharedRecord
from queue_runtime_broker.engine.runtime import Runtime

_DAY_MS = 86_400_000


class Limits(NamedTuple):
    """A queue keeps its history until either is passed."""

    max_age_ms: int
    max_bytes: int


DEFAULT_LIMITS = Limits(_DAY_MS, 1024 * MIB)
CAUTIOUS_LIMITS = Limits(31 * _DAY_MS, 10 * 1024 * MIB)
"""For a database from a release that stored no limits. Its server may keep far more than a day."""


class _Stored(Struct, frozen=True, tag="history_limits", omit_defaults=True):
    """None stands for the default."""

    max_age_ms: int | None = None
    max_bytes: int | None = None


_RECORD = SharedRecord(1, _Stored)


class HistoryLimits:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        options = runtime.options
        self._own_is_stored = options.history_seconds is None and options.history_bytes is None
        self.latest = CAUTIOUS_LIMITS
        """As last read, which is enough to space snapshots by."""
        self.known = False
        """Whether the database has limits stored."""

    async def read(self) -> Limits:
        """Afresh. The first call stores this process's own, if it has any."""
        runtime, options = self._runtime, self._runtime.options
        if not self._own_is_stored:
            await self.store(options.history_seconds, options.history_bytes)
            self._own_is_stored = True
            return self.latest
        stored = await _RECORD.read(runtime.store)
        if stored is None and (options.server or not await runtime.store.list_queues()):
            return await self.store(None, None)
        return self._note(stored)

    async def store(self, seconds: float | None, max_bytes: int | None) -> Limits:
        """A limit that is None stays as it is."""

        def change(stored: _Stored | None) -> _Stored:
            stored = stored or _Stored()
            if seconds is not None:
                stored = replace(stored, max_age_ms=round(seconds * 1000))
            return stored if max_bytes is None else replace(stored, max_bytes=max_bytes)

        return self._note(await _RECORD.update(self._runtime.store, change, self._runtime.random))

    def _note(self, stored: _Stored | None) -> Limits:
        self.known = stored is not None
        self.latest = CAUTIOUS_LIMITS
        if stored is not None:
            age, size = stored.max_age_ms, stored.max_bytes
            self.latest = Limits(
                DEFAULT_LIMITS.max_age_ms if age is None else age,
                DEFAULT_LIMITS.max_bytes if size is None else size,
            )
        return self.latest
