"""A whole server: the store, the engine, the front ends and the port, started and stopped."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from queue_runtime._model.clock import Clock, SystemClock
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import PermanentError, QueueExists, QueueNotFound, StorageError
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.engine.names import folded
from queue_runtime_broker.frontends.aws_plugin import declare_sns_topics
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.declarations import CONFIG_ACTOR
from queue_runtime_broker.server.addresses import local_endpoint
from queue_runtime_broker.server.binding import bind
from queue_runtime_broker.server.credentials import Credentials
from queue_runtime_broker.server.declarations import declarations_in
from queue_runtime_broker.server.declared_topics import declare_topics, subscribe_queues
from queue_runtime_broker.server.dispatch import Dispatcher, http_logger
from queue_runtime_broker.server.extension import Extension
from queue_runtime_broker.server.listener import Listener
from queue_runtime_broker.server.metrics.frontend import MetricsFrontend
from queue_runtime_broker.server.plugins import PLUGINS
from queue_runtime_broker.server.settings import ServerSettings
from queue_runtime_broker.server.status import ProcessStatus
from queue_runtime_broker.server.workers.node_port import NodePort
from queue_runtime_broker.server.workers.worker import Worker
from queue_runtime_broker.store.opening import open_store_when_ready

_log = logging.getLogger("queue_runtime.server")


@dataclass(frozen=True, slots=True)
class Server:
    context: Context
    frontends: dict[str, Frontend]
    listener: Listener
    credentials: Credentials


@asynccontextmanager
async def serving(
    settings: ServerSettings,
    clock: Clock | None = None,
    extension: Extension | None = None,
    config_file: Path | None = None,
    worker: Worker | None = None,
    node: NodeOptions | None = None,
) -> AsyncIterator[Server]:
    """Answer on the port inside the block, and shut down cleanly on leaving it.

    `config_file` is where `settings` came from. Its keys and certificate are reloaded.
    A `worker` is one of several processes, and brings the sockets and credentials that they share.
    `node` takes the place of the setting `advertise`.
    """
    extension = extension or Extension()
    async with AsyncExitStack() as stack:
        node_port = None
        if worker is None:
            credentials = Credentials(settings, config_file)
            sockets = bind_ports(stack, settings, credentials)
            make_data_folder(settings)
            credentials.start_tls()
            endpoint = local_endpoint(settings, sockets[0].getsockname()[1])
            declarations = list(declarations_in(settings))
            if node is None and (advertised := settings.advertised(endpoint.port)):
                node = NodeOptions("{}:{}".format(*advertised), tls=settings.tls.require)
        else:
            credentials, sockets = worker.shared.credentials, worker.sockets
            endpoint, declarations = worker.shared.endpoint, list(worker.shared.declarations)
            node_port = NodePort(stack, worker.shared, worker.role)
            node = node_port.options
        engine = await _start_engine(stack, settings, clock, extension, node)
        cluster = engine if isinstance(engine, ClusterEngine) else None
        provider = EmbeddedProvider(engine, actor=CONFIG_ACTOR)
        await _apply_declared_queues(provider, settings.definitions())
        await declare_topics(provider, settings.topics)

        public_url = settings.public_url and settings.public_url.rstrip("/")
        context = Context(engine, credentials.access, clock or SystemClock(), endpoint, public_url)
        context.declarations = declarations
        context.console_prefix = settings.console.path_prefix.rstrip("/")
        listener: Listener
        status = ProcessStatus(engine, credentials, lambda: len(listener.connections))
        metrics = MetricsFrontend(context, worker or status)
        stack.push_async_callback(metrics.close)
        named = await _start_frontends(stack, settings, context)
        await declare_sns_topics(context, settings.sqs, settings.sns)
        await subscribe_queues(provider, settings.topics)
        frontends = [*await extension.frontends(context, settings), metrics, *named.values()]
        http = web.Server(
            Dispatcher(context, settings, frontends, worker or status),
            handler_cancellation=True,
            keepalive_timeout=settings.connections.idle_timeout,
            access_log=None,
            logger=http_logger(),
        )
        listener = Listener(
            sockets,
            settings,
            lambda: credentials.tls,
            lambda: extension.protocol(http()),
            lambda: (amqp := _amqp_protocol(frontends)) and extension.protocol(amqp),
            worker,
            None if cluster is None else cluster.accept,
        )
        if cluster is not None and node_port is not None:
            await node_port.serve(cluster)
        stack.push_async_callback(_shut_down, context, listener, http, frontends)
        if worker is None:
            listener.start()
        if cluster is not None:
            await cluster.join()
        if worker is not None:
            await worker.wait_for_others(status)
            listener.start()
        watching = asyncio.create_task(credentials.watch(lambda: _end_withdrawn(frontends)))
        stack.callback(watching.cancel)
        yield Server(context, named, listener, credentials)


def bind_ports(
    stack: ExitStack | AsyncExitStack, settings: ServerSettings, credentials: Credentials
) -> list[socket.socket]:
    loopback_only = credentials.access.open and not settings.insecure
    return [
        stack.enter_context(listening)
        for port in dict.fromkeys([settings.port, *settings.extra_ports])
        for listening in bind(settings.host, port, loopback_only=loopback_only)
    ]


def make_data_folder(settings: ServerSettings) -> None:
    if settings.database is None:
        try:
            settings.data_path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            text = f"cannot make the data folder {settings.data_path}: {error.strerror}"
            raise StorageError(text) from None


def _end_withdrawn(frontends: Sequence[Frontend]) -> None:
    for frontend in frontends:
        frontend.end_withdrawn()


async def _start_engine(
    stack: AsyncExitStack,
    settings: ServerSettings,
    clock: Clock | None,
    extension: Extension,
    node: NodeOptions | None,
) -> Engine:
    options = EngineOptions(
        history_seconds=settings.history.max_age,
        history_bytes=settings.history.max_bytes,
        body_cache_bytes=settings.cache.max_bytes,
        server=True,
    )
    relaxed = settings.durability == "relaxed"
    store = await open_store_when_ready(settings.database_url, clock, relaxed=relaxed)
    engine = extension.engine(store, options, clock, node)
    stack.push_async_callback(engine.close)
    await engine.start()
    return engine


async def _apply_declared_queues(
    provider: Provider, definitions: Sequence[QueueDefinition]
) -> None:
    """Make each declared queue exist as declared. Other queues are left alone."""
    existing = {queue.name: queue for queue in await provider.list_queues()} if definitions else {}
    # They go in name order, since `orders` can be created before `orders.fifo` but not after it.
    for definition in sorted(definitions, key=lambda definition: folded(definition.name)):
        if existing.get(definition.name) == definition:
            continue
        try:
            try:
                await provider.create_queue(definition)
            except QueueExists as taken:
                try:
                    current = await provider.get_queue(definition.name)
                except QueueNotFound:
                    raise taken from None
                if current.sessions == definition.sessions:
                    # Creating the queue as it is lets the update follow an alias to it.
                    await provider.create_queue(current)
                await provider.update_queue(definition)
                _log.info("Updated queue %s to match the configuration", definition.name)
        except PermanentError as error:
            raise type(error)(f"queues.{definition.name}: {error}") from None


async def _start_frontends(
    stack: AsyncExitStack, settings: ServerSettings, context: Context
) -> dict[str, Frontend]:
    frontends = {}
    for plugin in PLUGINS:
        frontend = frontends[plugin.name] = plugin.create(context, getattr(settings, plugin.name))
        await frontend.start()
        stack.push_async_callback(frontend.close)
    return frontends


def _amqp_protocol(frontends: Sequence[Frontend]) -> asyncio.Protocol | None:
    return next(filter(None, (frontend.amqp_protocol() for frontend in frontends)), None)


async def _shut_down(
    context: Context, listener: Listener, http: web.Server, frontends: Sequence[Frontend]
) -> None:
    context.stopping.set()
    await listener.stop()
    timeout = listener.settings.shutdown_timeout
    endings = [frontend.drain for frontend in frontends]
    if isinstance(context.engine, ClusterEngine):
        endings.insert(0, context.engine.leave)
    try:
        async with asyncio.timeout(timeout):
            await asyncio.gather(*(end() for end in endings))
            context.engine.end_waits()
            http.pre_shutdown()
            await http.shutdown(timeout)
    except TimeoutError:
        _log.warning("Some requests did not end within %g s (shutdown_timeout)", timeout)
    finally:
        await listener.close_connections()
