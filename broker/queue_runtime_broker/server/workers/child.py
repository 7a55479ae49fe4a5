"""A worker's process, from the fork to its exit.

Workers are forked rather than started afresh. So a replacement is ready in a fraction of a second,
runs the code that the others run, and has the keys and certificate last accepted, whatever is on
the disk by then. The supervisor has no threads and never opens the database, which makes that safe.
"""

import asyncio
import ctypes
import importlib
import logging
import multiprocessing
import pkgutil
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from multiprocessing.process import BaseProcess

from queue_runtime.errors import QueueError
from queue_runtime_broker.engine.cluster import peers
from queue_runtime_broker.server.log import mark_log
from queue_runtime_broker.server.process import new_event_loop, until_cancelled
from queue_runtime_broker.server.server import Server, serving
from queue_runtime_broker.server.settings import ServerSettings
from queue_runtime_broker.server.workers.channel import Failed, Stopping
from queue_runtime_broker.server.workers.worker import Worker
from queue_runtime_broker.store.urls import database_kind

OnStart = Callable[[Server], Awaitable[None]]

_PR_SET_PDEATHSIG = 1


def import_everything(settings: ServerSettings) -> None:
    """Import what a server otherwise imports on first use, so that the workers share it."""
    store = "store.sqlite" if database_kind(settings.database_url) == "sqlite" else "store.postgres"
    for name in ("frontends", "server.metrics", store):
        package = importlib.import_module(f"queue_runtime_broker.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def fork(
    worker: Worker,
    settings: ServerSettings,
    on_start: OnStart | None,
    other_channels: Sequence[socket.socket],
) -> tuple[BaseProcess, socket.socket]:
    """Returns the process, and the supervisor's end of its channel."""
    ours, theirs = socket.socketpair()
    unused = [ours, *other_channels, *(set(worker.shared.sockets) - set(worker.sockets))]
    # Until the worker has handlers of its own, a signal sent to it would reach the supervisor's.
    signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}

    async def main() -> int:
        loop = asyncio.get_running_loop()
        await worker.connect(theirs)
        stop = asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGHUP, worker.shared.credentials.reload_soon)
        # A terminal sends this to all the processes, and the supervisor stops them in order.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        work = loop.create_task(_serve(worker, settings, on_start))
        stopping = loop.create_task(stop.wait())
        stopping.add_done_callback(lambda _: work.cancel())
        await asyncio.wait([work])
        return 0 if work.cancelled() else work.result()

    def in_child() -> None:
        _die_with_parent()
        signal.set_wakeup_fd(-1)
        for each in unused:
            each.close()
        worker.shared.credentials.inherited()
        mark_log(f"worker {worker.role.name}" if worker.role.takes_clients else "engine")
        if worker.role.number != 1:
            # Otherwise every worker would announce every node that comes or goes.
            peers.logger.setLevel(max(logging.WARNING, peers.logger.getEffectiveLevel()))
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            status = runner.run(main())
        sys.exit(status)

    process = multiprocessing.get_context("fork").Process(target=in_child, name=str(worker.role))
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        process.start()
    except OSError:
        ours.close()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        theirs.close()
    return process, ours


def _die_with_parent() -> None:
    """A worker exits when its channel closes. On Linux, this also ends one that is stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


async def _serve(worker: Worker, settings: ServerSettings, on_start: OnStart | None) -> int:
    try:
        async with serving(settings, worker=worker) as server:
            await until_cancelled(server, on_start)
            await worker.channel.tell(Stopping())
    except QueueError as error:
        await worker.channel.tell(Failed(str(error)))
        return 1
    return 0
