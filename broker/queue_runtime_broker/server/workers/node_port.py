"""Where other nodes reach one worker. The server's port will not do, since all workers share it."""

import asyncio
import secrets
import socket
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.engine.cluster.dialing import unix_path
from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.server.binding import bind
from queue_runtime_broker.server.listener import Listener
from queue_runtime_broker.server.workers.plan import Role
from queue_runtime_broker.server.workers.worker import Shared
from queue_runtime_broker.store.urls import database_kind

# Each heartbeat is a commit, for which SQLite's one writer must pause.
_SQLITE_HEARTBEAT_SECONDS = 5


class NodePort:
    """With `advertise`, worker N listens on the Nth port after the server's. Otherwise only this
    machine can reach it, on a Unix socket.

    The worker opens it, and not the supervisor, so that a dead worker refuses connections at once.
    """

    def __init__(self, stack: AsyncExitStack, shared: Shared, role: Role) -> None:
        self._stack = stack
        self._shared = shared
        self._settings = settings = role.settings
        advertised = settings.advertised(shared.endpoint.port)
        host, port = advertised or (socket.gethostname(), shared.endpoint.port)
        if advertised is None:
            address = self._bind_locally()
        else:
            bound = self._bind_port(role)
            address = f"{host}:{port + role.number if settings.port else bound}"
        on_sqlite = database_kind(settings.database_url) == "sqlite"
        self.options = NodeOptions(
            address,
            # A replacement has the same name, and so takes over the same queues.
            name=f"{host}:{port}/{role.name}",
            tls=advertised is not None and settings.tls.require,
            owns=role.owns_queues,
            heartbeat_seconds=_SQLITE_HEARTBEAT_SECONDS if on_sqlite else 1,
        )

    def _bind_locally(self) -> str:
        name = f"qrt-{secrets.token_hex(6)}"
        # A name in Linux's abstract namespace needs no writable folder, and leaves nothing behind.
        address = f"unix:@{name}"
        if sys.platform != "linux":
            file = Path(tempfile.gettempdir(), name)
            self._stack.callback(file.unlink, missing_ok=True)
            address = f"unix:{file}"
        self._sockets = [self._stack.enter_context(socket.socket(socket.AF_UNIX))]
        self._sockets[0].bind(unix_path(address))
        return address

    def _bind_port(self, role: Role) -> int:
        port = self._settings.port and self._settings.port + role.number
        try:
            sockets = bind(self._settings.host, port, loopback_only=False)
        except InvalidArgument as error:
            text = f"with advertise, {role} needs a port of its own for other nodes, but {error}"
            raise InvalidArgument(text) from None
        self._sockets = [self._stack.enter_context(each) for each in sockets]
        bound: int = sockets[0].getsockname()[1]
        return bound

    async def serve(self, engine: ClusterEngine) -> None:
        if self._settings.advertise is None:
            loop = asyncio.get_running_loop()
            server = await loop.create_unix_server(engine.accept, sock=self._sockets[0])
            self._stack.callback(server.close)
            return
        credentials = self._shared.credentials
        listener = Listener(
            self._sockets,
            self._settings,
            lambda: credentials.tls,
            http=lambda: None,
            amqp=lambda: None,
            node=engine.accept,
        )
        self._stack.push_async_callback(listener.stop)
        listener.start()
