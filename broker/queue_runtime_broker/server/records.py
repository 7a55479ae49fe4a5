"""The files in the data folder by which `qrt env` finds a running server.

Each server has its own record in `servers/`. `server.json` is a copy of the newest, for readers
that expect one server, such as the image's health check.
"""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec

from queue_runtime_broker.frontends.common.context import Endpoint
from queue_runtime_broker.server.addresses import own_certificate
from queue_runtime_broker.server.settings import ServerSettings

# A server that is killed leaves its record, so the oldest are removed.
_MAX_RECORDS = 32


class ServerRecord(msgspec.Struct, frozen=True):
    """The settings cannot tell this, because command-line options may have overridden them."""

    version: int
    host: str
    port: int
    tls: bool
    own_certificate: bool
    needs_key: bool

    def endpoint(self, settings: ServerSettings) -> Endpoint:
        ca_file = own_certificate(settings) if self.own_certificate else None
        return Endpoint(self.host, self.port, self.tls, None, ca_file)


def write_server_record(settings: ServerSettings, endpoint: Endpoint) -> None:
    generated = endpoint.ca_file is not None
    record = ServerRecord(
        1, endpoint.host, endpoint.port, endpoint.tls, generated, bool(settings.keys)
    )
    with suppress(OSError):
        _write(_own_path(settings, endpoint), record)
        _write(_newest_path(settings), record)
        for path in _paths(settings)[_MAX_RECORDS:]:
            path.unlink()


def remove_server_record(settings: ServerSettings, endpoint: Endpoint) -> None:
    with suppress(OSError):
        _own_path(settings, endpoint).unlink(missing_ok=True)
        others = [
            record
            for record in read_server_records(settings)
            if (record.host, record.port) != (endpoint.host, endpoint.port)
        ]
        if others:
            _write(_newest_path(settings), others[0])
        else:
            _newest_path(settings).unlink()


def read_server_records(settings: ServerSettings) -> list[ServerRecord]:
    """The newest is first. A record does not prove that its server still runs."""
    records = []
    for path in [_newest_path(settings), *_paths(settings)]:
        with suppress(OSError, msgspec.DecodeError):
            records.append(msgspec.json.decode(path.read_bytes(), type=ServerRecord))
    return list(dict.fromkeys(records))


def _write(path: Path, record: ServerRecord) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.getpid()}")
    temporary.write_bytes(msgspec.json.encode(record))
    temporary.replace(path)


def _paths(settings: ServerSettings) -> list[Path]:
    written = {}
    for path in (settings.data_path / "servers").glob("*.json"):
        with suppress(OSError):
            written[path] = path.stat().st_mtime_ns
    return sorted(written, key=written.__getitem__, reverse=True)


def _own_path(settings: ServerSettings, endpoint: Endpoint) -> Path:
    return settings.data_path / "servers" / f"{quote(endpoint.host)}-{endpoint.port}.json"


def _newest_path(settings: ServerSettings) -> Path:
    return settings.data_path / "server.json"
