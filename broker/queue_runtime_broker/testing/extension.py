"""Joins the test controls to a server."""

import asyncio
import logging

from msgspec.structs import replace

from queue_runtime._model.clock import Clock
from queue_runtime._model.limits import MAX_DURATION_SECONDS
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.server.extension import Extension
from queue_runtime_broker.server.settings import ServerSettings
from queue_runtime_broker.store.protocol import Store
from queue_runtime_broker.testing.connections import TrackedProtocol
from queue_runtime_broker.testing.controls import Controls
from queue_runtime_broker.testing.engine import ControlledEngine
from queue_runtime_broker.testing.frontend import ControlsFrontend

_log = logging.getLogger("queue_runtime.server")


def with_testing_defaults(settings: ServerSettings) -> ServerSettings:
    """Unless a database is named, use memory, so that a reset cannot clear the usual one."""
    if settings.database not in (None, "memory://"):
        return settings
    # Otherwise advancing the clock by some days would prune what `sent` reads.
    history = replace(settings.history, max_age=settings.history.max_age or MAX_DURATION_SECONDS)
    return replace(settings, database="memory://", history=history)


class ControlsExtension(Extension):
    def engine(
        self, store: Store, options: EngineOptions, clock: Clock | None, node: NodeOptions | None
    ) -> Engine:
        if node is not None:
            _log.warning("Ignoring advertise: the test controls work within one process")
        return ControlledEngine(store, options, clock)

    async def frontends(self, context: Context, settings: ServerSettings) -> list[Frontend]:
        assert isinstance(context.engine, ControlledEngine)
        controls = Controls(context.engine, settings.seeds)
        await controls.send_seeds()
        return [ControlsFrontend(context.access, controls)]

    def protocol(self, protocol: asyncio.Protocol) -> asyncio.Protocol:
        return TrackedProtocol(protocol)
