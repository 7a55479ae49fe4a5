"""A throwaway `qrt serve` on loopback, for the pytest plugin."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_START_SECONDS = 60
_STOP_SECONDS = 10
_ADDRESS = re.compile(r"listening on \S+:(\d+)\s")


@dataclass(frozen=True, slots=True)
class ScratchServer:
    """A broker without access keys, so it accepts the placeholder credentials given here."""

    port: int

    @property
    def url(self) -> str:
        """For `qr.connect`."""
        return f"http://127.0.0.1:{self.port}"

    @property
    def boto3_options(self) -> dict[str, str]:
        """For `boto3.client("sqs", **server.boto3_options)`."""
        return {
            "endpoint_url": self.url,
            "region_name": "us-east-1",
            "aws_access_key_id": "test",
            "aws_secret_access_key": "test",
        }

    @property
    def connection_string(self) -> str:
        """For `ServiceBusClient.from_connection_string`."""
        return (
            f"Endpoint=sb://127.0.0.1:{self.port};SharedAccessKeyName=test;SharedAccessKey=test;"
            "UseDevelopmentEmulator=true"
        )


@contextmanager
def scratch_server(folder: Path) -> Iterator[ScratchServer]:
    log = folder / "server.log"
    command = [sys.executable, "-m", "queue_runtime_broker.cli", "serve", "--port", "0"]
    command += ["--database", "memory://", "--data-dir", str(folder)]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("QUEUE_RUNTIME_")}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield ScratchServer(_announced_port(process, log))
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _announced_port(process: subprocess.Popen[bytes], log: Path) -> int:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if found := _ADDRESS.search(log.read_text(errors="replace")):
            return int(found[1])
        time.sleep(0.02)
    raise RuntimeError(f"qrt serve did not start:\n{log.read_text(errors='replace')}")
