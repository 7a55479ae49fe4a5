"""The process that holds the port, keeps the workers running, and adds up their figures.

It never accepts a connection. Because it keeps the listening sockets open, a client that connects
while workers are being replaced waits in the kernel's backlog and is not refused.
"""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from queue_runtime.errors import ConnectionFailed, QueueError
from queue_runtime_broker.server import process
from queue_runtime_broker.server.addresses import local_endpoint
from queue_runtime_broker.server.credentials import Credentials
from queue_runtime_broker.server.declarations import declarations_in
from queue_runtime_broker.server.metrics.report import Report, process_figures
from queue_runtime_broker.server.records import remove_server_record, write_server_record
from queue_runtime_broker.server.server import bind_ports, make_data_folder
from queue_runtime_broker.server.settings import ServerSettings
from queue_runtime_broker.server.status import READY_SECONDS, Readiness
from queue_runtime_broker.server.workers import child
from queue_runtime_broker.server.workers.balance import ConnectionCounts
from queue_runtime_broker.server.workers.channel import (
    Channel,
    Failed,
    Forget,
    GetReadiness,
    GetReport,
    Ping,
    Request,
    Started,
    Stopping,
)
from queue_runtime_broker.server.workers.plan import Role, roles_for, without_set_up
from queue_runtime_broker.server.workers.slot import Slot
from queue_runtime_broker.server.workers.worker import Shared, Worker

_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 10
_STEADY_SECONDS = 30
"""A worker that has lived this long is replaced after the first delay again."""
_PING_SECONDS = 1
_PINGS_BEFORE_KILL = 60
_ANSWER_SECONDS = READY_SECONDS + 0.5
_CLOSING_SECONDS = 15
"""What a worker may take after `shutdown_timeout`, for its last snapshots."""

_log = logging.getLogger("queue_runtime.server")


def run(settings: ServerSettings, on_start: child.OnStart, config_file: Path | None) -> None:
    """Serve until SIGTERM or SIGINT. `on_start` runs once, in one worker, when all have started."""
    roles = roles_for(settings)
    process.prepare_log(settings)
    with ExitStack() as stack:
        credentials = Credentials(settings, config_file, use_threads=False)
        sockets = bind_ports(stack, settings, credentials)
        make_data_folder(settings)
        credentials.start_tls()
        shared = Shared(
            sockets,
            local_endpoint(settings, sockets[0].getsockname()[1]),
            credentials,
            list(declarations_in(settings)),
            ConnectionCounts(settings.workers),
        )
        child.import_everything(settings)
        # The collector would write to these objects, and each worker would then copy their pages.
        gc.freeze()
        supervisor = Supervisor(settings, shared, roles)
        asyncio.run(process.until_signalled(supervisor.run(on_start), supervisor.reload))


class Supervisor:
    def __init__(self, settings: ServerSettings, shared: Shared, roles: Sequence[Role]) -> None:
        self._settings = settings
        self._shared = shared
        self._slots = [Slot(role) for role in roles]
        self._keepers: dict[Slot, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        """Set when a worker has started or a keeper has ended."""
        self._open = asyncio.Event()
        self._stopping = False
        self._gathering = asyncio.Lock()

    async def run(self, on_start: child.OnStart) -> None:
        settings, endpoint = self._settings, self._shared.endpoint
        watching = asyncio.create_task(self._shared.credentials.watch(lambda: None))
        first, *others = self._slots
        try:
            self._start(first, first.role.settings, on_start)
            await self._wait_until_started()
            for slot in others:
                self._start(slot, without_set_up(slot.role.settings), None)
            await self._wait_until_started()
            write_server_record(settings, endpoint)
            self._open.set()
            await asyncio.wait(self._keepers.values(), return_when=asyncio.FIRST_COMPLETED)
            self._check_keepers()
        finally:
            watching.cancel()
            if self._open.is_set():
                _log.info("Shutting down")
                remove_server_record(settings, endpoint)
            await self._stop()

    def reload(self) -> None:
        self._shared.credentials.reload_soon()
        self._signal(self._slots, signal.SIGHUP)

    def _start(self, slot: Slot, settings: ServerSettings, on_start: child.OnStart | None) -> None:
        keeper = self._keepers[slot] = asyncio.create_task(self._keep(slot, settings, on_start))
        keeper.add_done_callback(lambda _: self._changed.set())

    async def _wait_until_started(self) -> None:
        while not all(slot.started for slot in self._keepers):
            await self._changed.wait()
            self._changed.clear()
            self._check_keepers()

    def _check_keepers(self) -> None:
        for keeper in self._keepers.values():
            if keeper.done():
                keeper.result()

    async def _keep(
        self, slot: Slot, settings: ServerSettings, on_start: child.OnStart | None
    ) -> None:
        """Run one process after another in the slot. Raises if one ends before the port opens."""
        now, delay = asyncio.get_running_loop().time, _FIRST_DELAY_SECONDS
        while not self._stopping:
            began = now()
            ending = await self._run_process(slot, settings, on_start)
            if self._stopping:
                return
            if not self._open.is_set():
                raise QueueError(slot.failure or f"{slot.role} {ending} as the server started")
            if now() - began > _STEADY_SECONDS:
                delay = _FIRST_DELAY_SECONDS
            _log.error("%s %s; replacing it in %g s", str(slot.role).capitalize(), ending, delay)
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
            settings, on_start = without_set_up(settings), None
            slot.restarts += 1

    async def _run_process(
        self, slot: Slot, settings: ServerSettings, on_start: child.OnStart | None
    ) -> str:
        slot.failure = None
        ends = [other.end for other in self._slots if other.end is not None]
        try:
            worker = Worker(self._shared, slot.role)
            slot.process, slot.end = child.fork(worker, settings, on_start, ends)
        except OSError as error:
            return f"could not be forked ({error.strerror})"
        slot.channel = await Channel.over(slot.end, partial(self._answer, slot))
        pinging = asyncio.create_task(self._keep_pinging(slot, slot.channel))
        try:
            return await slot.wait_for_exit()
        finally:
            pinging.cancel()
            self._leave_out(slot)

    async def _keep_pinging(self, slot: Slot, channel: Channel) -> None:
        """It counts pings and not seconds, so that a suspended server kills nobody as it wakes."""
        ping: asyncio.Task[None] | None = None
        while slot.missed_pings < _PINGS_BEFORE_KILL:
            if ping is None or ping.done():
                slot.missed_pings, ping = 0, asyncio.create_task(_ping(channel))
            else:
                slot.missed_pings += 1
                self._leave_out(slot)
            await asyncio.sleep(_PING_SECONDS)
        seconds = _PINGS_BEFORE_KILL * _PING_SECONDS
        _log.error("Killing %s, which has not answered for %g s", slot.role, seconds)
        self._signal([slot], signal.SIGKILL)

    def _leave_out(self, slot: Slot) -> None:
        if slot.role.takes_clients:
            self._shared.connections.show(slot.role.number - 1, None)

    async def _answer(self, slot: Slot, request: Request) -> object:
        match request:
            case Started():
                slot.started = True
                self._changed.set()
                await self._open.wait()
            case Failed(reason):
                slot.failure = reason
            case Stopping():
                slot.started = False
            case GetReadiness():
                return await self._readiness()
            case GetReport():
                return await self._report()
            case Forget():
                await self._forget(request)
        return None

    def _serving(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.is_serving]

    async def _readiness(self) -> Readiness:
        """A missing worker leaves the server ready, because the others do its work."""
        slots = self._serving()
        asked = (slot.ask(GetReadiness(), Readiness, _ANSWER_SECONDS) for slot in slots)
        answers = dict(zip(slots, await asyncio.gather(*asked), strict=True))
        # One that began to stop meanwhile may have closed its database already.
        known = {slot: answer for slot, answer in answers.items() if answer and slot.started}
        worst = min(
            known.values(),
            key=lambda answer: (answer.ready, answer.status == "ok"),
            default=Readiness(False, "no worker answers"),
        )
        serving = sum(slot.role.takes_clients for slot in known)
        workers = {"serving": serving, "configured": self._settings.workers}
        return Readiness(worst.ready, worst.status, workers)

    async def _report(self) -> Report:
        """Every sum is of the reports kept here, so no counter falls when a worker is silent."""

        async def renew(slot: Slot) -> None:
            asked = slot.process
            report = await slot.ask(GetReport(), Report, _ANSWER_SECONDS)
            if report is not None and slot.process is asked:
                slot.latest = report

        async with self._gathering:
            await asyncio.gather(*map(renew, self._serving()))
            return sum((slot.report() for slot in self._slots), Report(process=process_figures()))

    async def _forget(self, request: Forget) -> None:
        async with self._gathering:
            for slot in self._slots:
                slot.latest = slot.latest.without(request.queues)
                slot.earlier = slot.earlier.without(request.queues)
            told = (slot.ask(request, type(None), _ANSWER_SECONDS) for slot in self._serving())
            await asyncio.gather(*told)

    async def _stop(self) -> None:
        self._stopping = True
        for listening in self._shared.sockets:
            listening.close()
        # The engine process goes last, because the workers need it for the calls under way.
        for takes_clients in (True, False):
            slots = [slot for slot in self._keepers if slot.role.takes_clients is takes_clients]
            await self._stop_all(slots)

    async def _stop_all(self, slots: Sequence[Slot]) -> None:
        keepers = [self._keepers[slot] for slot in slots]
        for slot in slots:
            if slot.process is None:
                self._keepers[slot].cancel()
        self._signal(slots, signal.SIGTERM)
        seconds = self._settings.shutdown_timeout + _CLOSING_SECONDS
        if keepers and (await asyncio.wait(keepers, timeout=seconds))[1]:
            _log.warning("Killing the workers that did not stop within %g s", seconds)
            self._signal(slots, signal.SIGKILL)
        await asyncio.gather(*keepers, return_exceptions=True)

    def _signal(self, slots: Sequence[Slot], number: int) -> None:
        for slot in slots:
            if slot.process is not None and slot.process.pid is not None:
                with suppress(ProcessLookupError):
                    os.kill(slot.process.pid, number)


async def _ping(channel: Channel) -> None:
    with suppress(ConnectionFailed):
        await channel.tell(Ping())
