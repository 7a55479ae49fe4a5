"""Where clients find a server, as the banner and `qrt env` tell them."""

from pathlib import Path
from urllib.parse import urlsplit

from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.common.context import Endpoint
from queue_runtime_broker.server.plugins import PLUGINS
from queue_runtime_broker.server.settings import ServerSettings, address_of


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
