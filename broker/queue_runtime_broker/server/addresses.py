"""Where clients find a server, as the banner and `qrt env` tell them."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.common.context import Endpoint
from queue_runtime_broker.server.plugins import PLUGINS
from queue_runtime_broker.server.settings import Settings, address_of


class Running(msgspec.Struct):
    """What a server notes in its data folder, since options may have overridden the settings."""

    version: int
    host: str
    port: int
    tls: bool
    own_certificate: bool
    needs_key: bool

    def endpoint(self, settings: Settings) -> Endpoint:
        ca_file = own_certificate(settings) if self.own_certificate else None
        return Endpoint(self.host, self.port, self.tls, None, ca_file)


def own_certificate(settings: Settings) -> Path:
    return settings.data_path / "tls" / "certificate.pem"


def local_endpoint(settings: Settings, port: int) -> Endpoint:
    """The server as seen from its own machine."""
    address = address_of(settings.host)
    host = "127.0.0.1" if address is not None and address.is_unspecified else settings.host
    ca_file = own_certificate(settings)
    generated = settings.tls.cert_file is None and ca_file.exists()
    return Endpoint(host, port, settings.tls.require, None, ca_file if generated else None)


def endpoint_at(url: str, key: Key | None, ca_file: Path | None) -> Endpoint:
    parts = urlsplit(url)
    tls = parts.scheme == "https"
    return Endpoint(parts.hostname or "", parts.port or (443 if tls else 80), tls, key, ca_file)


def client_variables(settings: Settings, endpoint: Endpoint) -> dict[str, str]:
    """What points each protocol's SDKs at `endpoint`."""
    variables: dict[str, str] = {}
    for plugin in PLUGINS:
        if plugin.environment is not None:
            variables |= plugin.environment(endpoint, getattr(settings, plugin.name))
    return variables


def note_running(settings: Settings, endpoint: Endpoint) -> None:
    generated = endpoint.ca_file is not None
    running = Running(1, endpoint.host, endpoint.port, endpoint.tls, generated, bool(settings.keys))
    with suppress(OSError):
        settings.data_path.mkdir(parents=True, exist_ok=True)
        _note(settings).write_bytes(msgspec.json.encode(running))


def forget_running(settings: Settings, endpoint: Endpoint) -> None:
    """Leave the note alone if a later server with the same data folder has replaced it."""
    if (running := find_running(settings)) and running.port == endpoint.port:
        with suppress(OSError):
            _note(settings).unlink()


def find_running(settings: Settings) -> Running | None:
    try:
        return msgspec.json.decode(_note(settings).read_bytes(), type=Running)
    except (OSError, msgspec.DecodeError):
        return None


def _note(settings: Settings) -> Path:
    return settings.data_path / "server.json"
