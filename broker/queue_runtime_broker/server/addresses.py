"""Where clients find a server, as the banner and `qrt env` tell them."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.common.context import Endpoint
from queue_runtime_broker.server.plugins import PLUGINS
from queue_runtime_broker.server.settings import ServerSettings, address_of


class ServerRecord(msgspec.Struct):
    """The address of a running server, which it writes to its data folder for `qrt env`.

    The settings cannot tell it, because command-line options may have overridden them.
    """

    version: int
    host: str
    port: int
    tls: bool
    own_certificate: bool
    needs_key: bool

    def endpoint(self, settings: ServerSettings) -> Endpoint:
        ca_file = own_certificate(settings) if self.own_certificate else None
        return Endpoint(self.host, self.port, self.tls, None, ca_file)


def own_certificate(settings: ServerSettings) -> Path:
    return settings.data_path / "tls" / "certificate.pem"


def local_endpoint(settings: ServerSettings, port: int) -> Endpoint:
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


def client_variables(settings: ServerSettings, endpoint: Endpoint) -> dict[str, str]:
    """The environment variables that point each protocol's SDKs at `endpoint`."""
    variables: dict[str, str] = {}
    for plugin in PLUGINS:
        if plugin.environment is not None:
            variables |= plugin.environment(endpoint, getattr(settings, plugin.name))
    return variables


def write_server_record(settings: ServerSettings, endpoint: Endpoint) -> None:
    generated = endpoint.ca_file is not None
    record = ServerRecord(
        1, endpoint.host, endpoint.port, endpoint.tls, generated, bool(settings.keys)
    )
    with suppress(OSError):
        settings.data_path.mkdir(parents=True, exist_ok=True)
        _record_path(settings).write_bytes(msgspec.json.encode(record))


def remove_server_record(settings: ServerSettings, endpoint: Endpoint) -> None:
    """The file stays if a later server with the same data folder has replaced it."""
    if (record := read_server_record(settings)) and record.port == endpoint.port:
        with suppress(OSError):
            _record_path(settings).unlink()


def read_server_record(settings: ServerSettings) -> ServerRecord | None:
    try:
        return msgspec.json.decode(_record_path(settings).read_bytes(), type=ServerRecord)
    except (OSError, msgspec.DecodeError):
        return None


def _record_path(settings: ServerSettings) -> Path:
    return settings.data_path / "server.json"
