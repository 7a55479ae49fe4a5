"""The access keys and the TLS certificate, read again when their files change."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from queue_runtime._support.paths import absolute_path
from queue_runtime.errors import InvalidArgument, QueueError
from queue_runtime_broker.server import certificate
from queue_runtime_broker.server.config import load_config
from queue_runtime_broker.server.settings import ServerSettings

T = TypeVar("T")

POLL_SECONDS = 1.0

_log = logging.getLogger("queue_runtime.server")

_Stamps = dict[str, tuple[int, ...] | None]


class Credentials:
    """The two are reloaded apart, so that a fault in one does not hold up the other."""

    def __init__(
        self, settings: ServerSettings, config_file: Path | None, *, use_threads: bool = True
    ) -> None:
        """A process that forks must not `use_threads`. It reads the files on its event loop."""
        self._settings = settings
        self._use_threads = use_threads
        self._log = _log
        # A pipe can be read only once.
        self._config_file = (
            config_file if config_file and absolute_path(config_file).is_file() else None
        )
        self._read_at = self._stamps()
        self._asked = asyncio.Event()
        self._is_generated = settings.tls.cert_file is None
        self.access = settings.access()
        self.tls: ssl.SSLContext | None = None
        self.certificate_expiry: float | None = None
        self.failed = {"keys": False, "certificate": False}
        """Whether the files on disk were refused, so that older values are in use."""

    def inherited(self) -> None:
        """Call this in a forked worker. The supervisor reloads the same files, and logs it."""
        self._asked = asyncio.Event()
        self._use_threads = True
        self._log = logging.getLogger(f"{_log.name}.worker_credentials")
        self._log.disabled = True

    def start_tls(self) -> None:
        self.tls = certificate.tls_context(self._settings)
        if self.tls is not None:
            self.certificate_expiry = certificate.expiry(self._settings)

    def reload_soon(self) -> None:
        self._asked.set()

    async def watch(self, keys_changed: Callable[[], None]) -> None:
        before = self._read_at
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._asked.wait()
            now = await self._read(self._stamps)
            # Files that are still changing may be half written, or half of a pair.
            if self._asked.is_set() or self._read_at != now == before:
                self._asked.clear()
                self._read_at = now
                await self._reload(keys_changed)
            before = now

    async def _read(self, read: Callable[..., T], *arguments: object) -> T:
        return await asyncio.to_thread(read, *arguments) if self._use_threads else read(*arguments)

    def _stamps(self) -> _Stamps:
        settings = self._settings
        files = [self._config_file, settings.tls.cert_file, settings.tls.key_file]
        files += [key.secret_file for key in settings.keys.values()]
        return {str(file): _stamp(file) for file in files if file}

    async def _reload(self, keys_changed: Callable[[], None]) -> None:
        try:
            if self._config_file is not None:
                self._settings = await self._read(load_config, self._config_file)
            await self._reload_keys(keys_changed)
        except Exception as error:
            self._refuse("keys", error)
        try:
            await self._reload_certificate()
        except Exception as error:
            self._refuse("certificate", error)

    def _refuse(self, what: str, error: Exception) -> None:
        self.failed[what] = True
        unexpected = None if isinstance(error, QueueError) else error
        self._log.error("Keeping the old %s: %s", what, error, exc_info=unexpected)

    async def _reload_keys(self, keys_changed: Callable[[], None]) -> None:
        new = await self._read(self._settings.access)
        if new.open and not self.access.open:
            raise InvalidArgument("the configuration has no keys, which would let anyone in")
        if self.access.open and not new.open:
            raise InvalidArgument("this server started without keys; restart it to use them")
        old = self.access.keys
        self.access.replace(new.keys.values())
        keys = self.access.keys
        self.failed["keys"] = False
        changes = {
            "added": keys.keys() - old.keys(),
            "changed": {name for name in keys.keys() & old.keys() if old[name].withdrawn},
            "removed": old.keys() - keys.keys(),
        }
        told = [f"{verb} {', '.join(sorted(names))}" for verb, names in changes.items() if names]
        keys_changed()
        self._log.info("Reloaded the keys: %s", "; ".join(told) or "no change")

    async def _reload_certificate(self) -> None:
        settings = self._settings
        if settings.tls.cert_file is not None:
            self.tls, self.certificate_expiry = await self._read(certificate.renewed, settings)
            self._is_generated = False
            self._log.info("Reloaded the certificate from %s", settings.tls.cert_file)
        elif not self._is_generated:
            raise InvalidArgument("tls.cert_file is no longer set; restart to use a generated one")
        self.failed["certificate"] = False


def _stamp(file: str | Path) -> tuple[int, ...] | None:
    """It follows links, which is how Kubernetes and certbot replace a file."""
    try:
        status = absolute_path(file).stat()
    except (OSError, QueueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
