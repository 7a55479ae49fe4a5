"""Servers for tests, on ephemeral loopback ports: on a thread, or as a real `qrt serve`."""

import asyncio
import concurrent.futures
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import quote

from queue_runtime_broker.server.config import load_config
from queue_runtime_broker.server.process import new_event_loop
from queue_runtime_broker.server.server import serving

PATIENCE = 90


class _Addressed:
    host = "127.0.0.1"
    port: int
    data_dir: Path

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    @property
    def tls_url(self):
        return f"https://{self.host}:{self.port}"

    @property
    def ca_file(self):
        return str(self.data_dir / "tls" / "certificate.pem")

    def url_for(self, key):
        return f"http://{key.name}:{quote(key.secret, safe='')}@{self.host}:{self.port}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


class ServerThread(_Addressed):
    """A server with its own event loop in this process, so blocking SDKs can call it.

    `config` holds what the TOML file would, and `keys` are `access.Key`s. To restart on the same
    address, pass the first server's `port`.
    """

    def __init__(self, *, clock=None, keys=(), database="memory://", config=None, port=0):
        self.clock = clock
        self._folder = tempfile.TemporaryDirectory(prefix="qrt-test-")
        tree = {"database": database, "port": port, "data_dir": self._folder.name}
        tree["keys"] = {
            key.name: {
                "secret": key.secret,
                "rights": [right.value for right in key.rights],
                "queues": None if key.queues is None else list(key.queues),
            }
            for key in keys
        }
        self.settings = load_config(None, {}, **(tree | (config or {})))
        self.data_dir = self.settings.data_path
        self._thread = threading.Thread(target=self._main, name="qrt-server", daemon=True)
        self._started = concurrent.futures.Future()
        self._ended = concurrent.futures.Future()

    def start(self):
        self._thread.start()
        try:
            self.server = self._started.result(PATIENCE)
        except BaseException:
            self._folder.cleanup()
            raise
        self.context = self.server.context
        self.port = self.context.endpoint.port
        return self

    def run(self, coroutine):
        """Run a coroutine on the server's loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(PATIENCE)

    def stop(self):
        """Shut down as SIGTERM does."""
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self._stop.set)
            self._thread.join(PATIENCE)
            self._ended.result(0)
        self._folder.cleanup()

    def _main(self):
        try:
            with asyncio.Runner(loop_factory=new_event_loop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            (self._ended if self._started.done() else self._started).set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self):
        self.loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        async with serving(self.settings, self.clock) as server:
            self._started.set_result(server)
            await self._stop.wait()


class ServerProcess(_Addressed):
    """`qrt serve`, run in `folder`. `config` is TOML text. It can be started again after it stops,
    and then keeps its port. `launcher` is a command that becomes the server, as `nsenter` does."""

    def __init__(
        self, folder, *, database=None, config=None, env=None, arguments=(), port=0, launcher=()
    ):
        self._launcher = launcher
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = self.folder / "qrt-data"
        self.port = port
        self._arguments = list(arguments)
        if database is not None:
            self._arguments += ["--database", database]
        if config is not None:
            (self.folder / "qrt.toml").write_text(config)
            self._arguments += ["--config", "qrt.toml"]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("QUEUE_RUNTIME_")}
        self.environment = inherited | (env or {})

    def start(self):
        command = [*self._launcher, sys.executable, "-m", "queue_runtime_broker.cli", "serve"]
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self.process = subprocess.Popen(
                [*command, "--port", str(self.port), *self._arguments],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"listening on \S+:(\d+)\n", self.output)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"qrt serve did not start:\n{self.output}")
            time.sleep(0.05)
        self.port = int(found[1])
        return self

    @property
    def output(self):
        """All that it has printed or logged since it was last started."""
        return self._log.read_text()

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
