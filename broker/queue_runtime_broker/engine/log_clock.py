"""The time by which commands are decided, which does not step when the wall clock does.

Log time is the wall clock (`store.now()`) plus a skew. The skew is zero until the wall clock and
the machine's uptime part, and then takes up the difference.

A stream can still be found ahead of log time, if nothing saw the clock go back. That stream alone
is given a lead and runs on from its last row, since moving log time would cut short the locks and
TTLs of every other queue. The skew and the leads are stored, so that all processes agree.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from queue_runtime._model.clock import Clock
from queue_runtime._model.uptime import boot_id_of, is_system, uptime_of
from queue_runtime.errors import QueueError
from queue_runtime_broker.engine.persistence.shared_records import SharedRecord
from queue_runtime_broker.store.protocol import Store

logger = logging.getLogger("queue_runtime.broker")

TOLERANCE_MS = 2_000
"""Log time follows the wall clock through a smaller difference than this."""

_MAX_LEADS = 1_000
_LOOK_SECONDS = 1
_CONFIRMED_AFTER_MS = 60_000
_REPORTED_MS = 24 * 3_600_000


class Step(Struct, frozen=True):
    size: int
    """Negative if the clock went back."""
    noticed_at: int
    """In log time."""

    def __str__(self) -> str:
        way = "forward" if self.size > 0 else "back"
        return f"the clock stepped {way} by {round(abs(self.size) / 1000):,} s"


class ClockRecord(Struct, frozen=True, tag="clock", omit_defaults=True):
    skew: int = 0
    boot_id: str | None = None
    anchor: int = 0
    """Log time minus the uptime of that boot. With it, a new process can see a step too."""
    leads: dict[int, int] = {}
    step: Step | None = None


RECORD = SharedRecord(2, ClockRecord)


class LogClock:
    """Times are milliseconds. Stream 0 stands for any stream without a lead."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        random: Callable[[int], bytes],
        is_loaded: Callable[[int], object],
    ) -> None:
        self._store = store
        self._random = random
        self._is_loaded = is_loaded
        self._uptime = uptime_of(clock)
        self._boot_id = None if is_system(clock) and store.has_own_clock else boot_id_of(clock)
        # Plain injected clocks may differ between processes, so one's skew says nothing of another.
        self._follows_others = is_system(clock) or self._boot_id is not None
        self._skew = 0
        self.advanced = 0
        """How far the test controls have moved every stream's time on. It is not stored."""
        self._anchor = self._wall_minus_uptime()
        self._leads: dict[int, int] = {}
        self._step: Step | None = None
        self._unconfirmed = 0
        """A step forward that may have been a pause of this machine, which uptime missed."""
        self._record: ClockRecord | None = None
        self._unsaved = False
        self._saving = asyncio.Lock()
        self._wake = asyncio.Event()

    def now(self, stream: int = 0) -> int:
        return self.wall_time() + self.skew(stream)

    def wall_time(self) -> int:
        """Read the wall clock, and bring `skew` up to date with any step that it has made."""
        wall = self._store.now()
        anchor = wall + self._skew - round(self._uptime() * 1000)
        if abs(anchor - self._anchor) > TOLERANCE_MS:
            self._absorb_step()
            wall = self._store.now()
        else:
            self._anchor = anchor
        return wall

    def lead(self, stream: int) -> int:
        return self._leads.get(stream, 0)

    def skew(self, stream: int = 0) -> int:
        """The stream's time minus the wall clock's, as of the last reading."""
        return self._skew + self.advanced + self._leads.get(stream, 0)

    def warning(self) -> str | None:
        """Describes the latest step, for a day after some process noticed it."""
        now, step = self.now(), self._step
        if step is None or (age := max(0, now - step.noticed_at)) >= _REPORTED_MS:
            return None
        return f"{step}, noticed {age // 60_000:,} min ago; locks and delays keep their lengths"

    def _wall_minus_uptime(self) -> int:
        """Read again if the process was stopped between the readings."""
        while True:
            before, wall, after = self._uptime(), self._store.now(), self._uptime()
            if after - before < 0.1:
                return wall - round(after * 1000)

    def _absorb_step(self) -> None:
        size = self._wall_minus_uptime() + self._skew - self._anchor
        if abs(size) > TOLERANCE_MS:
            self._set_skew(self._skew - size)
            self._unconfirmed = max(0, size) if self._boot_id is None else 0
            self._note_step(size)
            logger.warning("%s; locks, delays and TTLs keep their lengths", self._step)

    def _set_skew(self, skew: int) -> None:
        self._skew = skew if abs(skew) > TOLERANCE_MS else 0
        self._anchor = self._wall_minus_uptime() + self._skew

    def _note_step(self, size: int) -> None:
        self._step = Step(size, self._store.now() + self._skew)
        self._save_soon()

    # Streams

    def is_ahead(self, stream: int, last_row_time: int) -> bool:
        return last_row_time > self.now(stream) + TOLERANCE_MS

    async def admit(self, name: str, stream: int, last_row_time: int) -> None:
        """Make the stream's time run on from its last row. Call it before deciding anything."""
        await self.refresh()
        self._adopt_lead(stream)
        if self.is_ahead(stream, last_row_time):
            # This process's idea of the database's clock may be out of date.
            await self._store.ping()
        ahead = last_row_time - self.now(stream)
        if ahead <= TOLERANCE_MS:
            return
        fresh = self._step and self.now() - self._step.noticed_at < _CONFIRMED_AFTER_MS
        if fresh and ahead <= self._unconfirmed + TOLERANCE_MS:
            logger.warning("another process counted the clock's step as elapsed time; so does this")
            self._set_skew(self._skew + self._unconfirmed)
            self._unconfirmed, self._step = 0, None
            self._save_soon()
            return
        self._leads[stream] = self._leads.pop(stream, 0) + ahead
        self._note_step(-ahead)
        logger.warning(
            "queue %r is %d s ahead of the clock, which must have been set back; "
            "its time runs on from its last commit",
            name,
            round(ahead / 1000),
        )

    def _adopt_lead(self, stream: int) -> None:
        if self._record and (lead := self._record.leads.get(stream, 0)) > self.lead(stream):
            self._leads[stream] = lead

    # Agreeing with other processes

    async def refresh(self) -> None:
        """Take in what other processes have stored. It writes nothing, so it may run in a lock."""
        if self._record is not None and not self._follows_others:
            return
        known = self._record
        record = await RECORD.read(self._store) or ClockRecord()
        if known is not None and record.skew != known.skew:
            await self._store.ping()
        # A reading that finished meanwhile may be the later one.
        if self._record is known:
            self._take_in(record)

    def _take_in(self, record: ClockRecord) -> None:
        known, self._record = self._record, record
        if record == known:
            return
        self.now()
        same_boot = self._boot_id is not None and record.boot_id == self._boot_id
        if record.step and (not self._step or record.step.noticed_at > self._step.noticed_at):
            self._step = record.step
        if known is None and same_boot:
            self._skew, self._anchor = record.skew, record.anchor
            self._absorb_step()
            self._set_skew(self._skew)
        elif known is None:
            self._set_skew(self._skew + record.skew)
        elif same_boot:
            if abs(record.anchor - self._anchor) > TOLERANCE_MS:
                self._set_skew(record.anchor - self._wall_minus_uptime())
        elif self._follows_others and record.skew != known.skew:
            # Where processes differ, the later time is right: the other missed some, in a pause.
            if record.skew > self._skew + TOLERANCE_MS:
                self._set_skew(record.skew)
                self._unconfirmed, self._step = 0, record.step
            elif record.skew < self._skew - TOLERANCE_MS:
                self._step = None
                self._save_soon()
        for stream in record.leads:
            if not self._is_loaded(stream):
                self._adopt_lead(stream)
        if known is None and self._boot_id is not None and not same_boot:
            self._save_soon()

    def _save_soon(self) -> None:
        self._unsaved = True
        self._wake.set()

    async def save(self) -> None:
        """Returns once all that is known is stored, so a closing process can rely on it."""
        async with self._saving:
            self.now()
            if not self._unsaved:
                return
            await self.refresh()
            self._unsaved = False
            try:
                self._record = await RECORD.update(self._store, self._merged_into, self._random)
            except BaseException:
                self._unsaved = True
                raise

    def _merged_into(self, record: ClockRecord | None) -> ClockRecord:
        record = record or ClockRecord()
        self._take_in(record)
        self.now()
        leads = dict(record.leads)
        for stream, lead in self._leads.items():
            if lead > leads.get(stream, 0):
                leads.pop(stream, None)
                leads[stream] = lead
        leads = dict(list(leads.items())[-_MAX_LEADS:])
        anchor = 0 if self._boot_id is None else self._anchor
        same_time = max(abs(record.skew - self._skew), abs(record.anchor - anchor)) <= TOLERANCE_MS
        if same_time and (record.boot_id, record.leads) == (self._boot_id, leads):
            return record
        return ClockRecord(self._skew, self._boot_id, anchor, leads, self._step)

    async def keep_watch(self) -> None:
        """Notice a step even while idle, and store it before a new process needs it."""
        stale = True

        def changed(stream: int | None) -> None:
            nonlocal stale
            if stream == RECORD.stream:
                stale = True
                self._wake.set()

        self._store.watch(changed)
        while True:
            self._wake.clear()
            try:
                if stale:
                    stale = False
                    await self.refresh()
                await self.save()
            except QueueError as error:
                logger.debug("the clock's record is put off: %s", error)
                stale = True
                await asyncio.sleep(_LOOK_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._wake.wait()
