"""Whether a migration's memory grows with the backlog: `qrt migrate` between two servers."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import queue_runtime as qr
from benchmarks.harness import BODY, Result, main, run_async
from tests.support.moto import CREDENTIALS_FILE, sqs_url
from tests.support.server import ServerProcess

SMALL, LARGE = 10_000, 100_000
SESSIONS = 100

# The kernel's own figure for a child includes the memory of the parent that it was forked from.
_MEASURED = """
import re, sys
from queue_runtime_broker.cli.main import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


async def fill(url: str, name: str, count: int) -> None:
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition(name, sessions=True))
        for start in range(0, count, 1000):
            numbers = range(start, start + 1000)
            batch = [qr.Message(BODY, session_id=f"s{n % SESSIONS}") for n in numbers]
            await client.queue(name).send_batch(batch)


def peak_megabytes(old: ServerProcess, new: ServerProcess, route: str, count: int) -> float:
    name = f"{route}-{count}"
    run_async(fill(old.url, name, count))
    source = {
        "broker": old.url,
        "sqs": sqs_url(old.url),
        "azure": f"Endpoint=sb://localhost:{old.port};SharedAccessKeyName=dev;"
        "SharedAccessKey=dev;UseDevelopmentEmulator=true",
    }[route]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "QUEUE_"))} | {
        "AWS_SHARED_CREDENTIALS_FILE": str(CREDENTIALS_FILE),
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [sys.executable, "-c", _MEASURED, "migrate", "--from", source, "--to", new.url, name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return int(done.stdout.split()[-1]) * 1024 / 1e6


def run(seconds: float) -> list[Result]:
    """The sizes are fixed, so `seconds` is not used."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder, "old")) as old,
        ServerProcess(Path(folder, "new")) as new,
    ):
        return [
            Result(
                f"migrate {LARGE:,} messages, {route} to broker: peak memory",
                peak_megabytes(old, new, route, LARGE),
                peak_megabytes(old, new, route, SMALL),
                f"with {SMALL:,}",
                unit="MB",
                at_most=1.15,
            )
            for route in ("broker", "azure", "sqs")
        ]


if __name__ == "__main__":
    main(run)
