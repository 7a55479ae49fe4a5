"""The supervisor's record of one worker, across the processes that take its place in turn."""

import asyncio
import signal
import socket
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import TypeVar

from queue_runtime.errors import ConnectionFailed
from queue_runtime_broker.server.metrics.report import CPU_SECONDS, Report, WorkerFigures
from queue_runtime_broker.server.workers.channel import Channel, Request
from queue_runtime_broker.server.workers.plan import Role

R = TypeVar("R")

_PINGS_BEFORE_SILENT = 2


@dataclass(eq=False, slots=True)
class Slot:
    role: Role
    process: BaseProcess | None = None
    end: socket.socket | None = None
    channel: Channel | None = None
    started: bool = False
    """Whether the process has started, and has not begun to stop."""
    failure: str | None = None
    """Why the process said that it could not start."""
    missed_pings: int = 0
    restarts: int = 0
    latest: Report = field(default_factory=Report)
    earlier: Report = field(default_factory=Report)
    """The counters of its earlier processes, as they last reported them."""

    @property
    def is_serving(self) -> bool:
        return self.started and self.missed_pings < _PINGS_BEFORE_SILENT

    async def ask(self, request: Request, reply_type: type[R], seconds: float) -> R | None:
        """None if the process does not answer in time."""
        try:
            async with asyncio.timeout(seconds):
                return await self.channel.call(request, reply_type) if self.channel else None
        except (ConnectionFailed, TimeoutError):
            return None

    def report(self) -> Report:
        total = self.earlier + self.latest
        cpu = total.process.get(CPU_SECONDS, 0)
        figures = WorkerFigures(self.is_serving, self.restarts, total.connections, cpu)
        total.workers[self.role.name] = figures
        return total

    async def wait_for_exit(self) -> str:
        """Returns how the process ended, as the end of a sentence."""
        assert self.process is not None
        loop, exited = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.process.sentinel, exited.set)
        try:
            await exited.wait()
        finally:
            loop.remove_reader(self.process.sentinel)
        self.process.join()
        status = self.process.exitcode or 0
        self.process.close()
        self.process, self.channel, self.started, self.missed_pings = None, None, False, 0
        self.earlier, self.latest = self.earlier + self.latest.counters(), Report()
        if self.failure is not None:
            return f"cannot start: {self.failure}"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"
