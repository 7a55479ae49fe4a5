"""A throwaway testing server on loopback, for the pytest plugin and `qrt run`."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from queue_runtime._testing.controls import Controls
from queue_runtime.errors import ConnectionFailed, InvalidArgument

_START_SECONDS = 60


class ScratchServer(Controls):
    """A running broker with the test controls, and what each SDK needs to reach it."""

    def __init__(
        self, port: int, key: list[str] | None, ca_file: str, environment: dict[str, str]
    ) -> None:
        self.port = port
        self.url = environment["QUEUE_RUNTIME_URL"]
        """For `qr.connect`."""
        self.ca_file = ca_file
        """The certificate to trust, as in `connection_verify=server.ca_file`."""
        self.environment = environment
        """The variables that `qrt env` would print."""
        # A broker without access keys accepts any credentials.
        self._key_name, self._secret = key or ("test", "test")
        super().__init__(self.url)

    def __repr__(self) -> str:
        return f"<ScratchServer port={self.port}>"

    @property
    def boto3_options(self) -> dict[str, str]:
        """For `boto3.client("sqs", **server.boto3_options)`."""
        return {
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "region_name": self.environment["AWS_REGION"],
            "aws_access_key_id": self._key_name,
            "aws_secret_access_key": self._secret,
        }

    @property
    def connection_string(self) -> str:
        """For `ServiceBusClient.from_connection_string`."""
        return (
            f"Endpoint=sb://127.0.0.1:{self.port};SharedAccessKeyName={self._key_name};"
            f"SharedAccessKey={self._secret};UseDevelopmentEmulator=true"
        )


@contextmanager
def scratch_server(folder: Path, config: Path | None = None) -> Iterator[ScratchServer]:
    """The server's warnings go to standard error."""
    command = [sys.executable, "-P", "-m", "queue_runtime_broker.testing", str(folder)]
    with subprocess.Popen(
        command if config is None else [*command, str(config)],
        env={k: v for k, v in os.environ.items() if not k.startswith("QUEUE_RUNTIME_")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl-C must not reach the server, because the tests still need it as they clean up.
        start_new_session=True,
    ) as process:
        try:
            yield ScratchServer(**_announcement(process))
        finally:
            process.kill()


def _announcement(process: subprocess.Popen[bytes]) -> dict[str, Any]:
    assert process.stdout is not None
    timer = threading.Timer(_START_SECONDS, process.kill)
    timer.start()
    try:
        line = process.stdout.readline()
    finally:
        timer.cancel()
    if not line:
        raise ConnectionFailed(f"the broker did not start: it ended with status {process.wait()}")
    announcement: dict[str, Any] = json.loads(line)
    if "error" in announcement:
        raise InvalidArgument(f"the broker did not start: {announcement['error']}")
    return announcement
