"""The SQS front end on SQLite with fsync, against moto's server, an empty aiohttp handler and the
first release.

Each server runs in a process of its own. Unless a case says otherwise, signatures are checked.
"""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from benchmarks.harness import BODIES, Result, Step, main, next_body, rates, run_async
from benchmarks.versions import environment_of
from tests.support.commits import RELEASE
from tests.support.documents import ROOT
from tests.support.moto import moto_server
from tests.support.server import ServerProcess
from tests.support.sqs_frontend import KEYS, json_request, signed, sqs_client, unique

CONNECTIONS = 32

_KEY = KEYS["admin"]
_CONFIG = f'[keys.{_KEY.name}]\nsecret = "{_KEY.secret}"\nrights = ["manage"]\n'

# The same low-level server and event loop as the broker's.
_BARE_SERVER = """
import asyncio, json, sys
from aiohttp import web
from queue_runtime_broker.server.process import new_event_loop

async def empty(request):
    return web.Response()

async def canned(request):
    await request.read()
    return web.Response(body=replies.get(request.headers["X-Amz-Target"], other))

count = int(sys.argv[1])
messages = [{"MessageId": str(n), "ReceiptHandle": "h", "Body": "x" * 1024} for n in range(count)]
replies = {"AmazonSQS.ReceiveMessage": json.dumps({"Messages": messages}).encode()}
other = json.dumps({"QueueUrl": "q", "Successful": [{"Id": "i"}] * count}).encode()

async def serve():
    factory = web.Server(canned if count else empty, access_log=None)
    server = await asyncio.get_running_loop().create_server(factory, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(input)

new_event_loop().run_until_complete(serve())
"""


@contextlib.contextmanager
def _python_server(*arguments: str) -> Iterator[str]:
    """The URL of a program that prints its port."""
    command, pipe = [sys.executable, *arguments], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def _bare_server(canned_messages: int = 0) -> contextlib.AbstractContextManager[str]:
    """Replies with nothing, or with just enough for boto3 to think it got that many messages."""
    return _python_server("-c", _BARE_SERVER, str(canned_messages))


def _round_trip(endpoint: str, batch: int) -> Step:
    sqs = sqs_client(endpoint)
    url = sqs.create_queue(QueueName=unique())["QueueUrl"]

    async def single() -> int:
        sqs.send_message(QueueUrl=url, MessageBody=next_body())
        [message] = sqs.receive_message(QueueUrl=url)["Messages"]
        sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
        return 1

    async def batched() -> int:
        entries = [{"Id": str(number), "MessageBody": next_body()} for number in range(batch)]
        sqs.send_message_batch(QueueUrl=url, Entries=entries)
        messages = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=batch)["Messages"]
        handles = [{"Id": m["MessageId"], "ReceiptHandle": m["ReceiptHandle"]} for m in messages]
        return len(sqs.delete_message_batch(QueueUrl=url, Entries=handles)["Successful"])

    return single if batch == 1 else batched


class _Connection(asyncio.Protocol):
    """Sends prepared requests, so that the generator costs next to nothing."""

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._received = b""

    def ask(self, request: bytes) -> asyncio.Future[bytes]:
        self._reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, complete, body = self._received.partition(b"\r\n\r\n")
        if complete and len(body) == int(head.partition(b"Content-Length: ")[2].split()[0]):
            self._reply.set_result(self._received)
            self._received = b""

    def connection_lost(self, error: Exception | None) -> None:
        if not self._reply.done():
            self._reply.set_exception(ConnectionError("the server hung up"))


def _send_message(endpoint: str, queue_url: str, body: str) -> bytes:
    fields = {"QueueUrl": queue_url, "MessageBody": body}
    prepared = signed(json_request(endpoint, "SendMessage", fields))
    host = urlsplit(endpoint).netloc
    headers = {"Host": host, "Content-Length": len(prepared.data), **prepared.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST / HTTP/1.1\r\n{head}\r\n".encode() + prepared.data


async def _sending(endpoint: str, queue_url: str, stack: contextlib.ExitStack) -> Step:
    address = urlsplit(endpoint)
    requests = itertools.cycle([_send_message(endpoint, queue_url, body) for body in BODIES])
    loop, idle = asyncio.get_running_loop(), []
    for _ in range(CONNECTIONS):
        transport, connection = await loop.create_connection(_Connection, "127.0.0.1", address.port)
        stack.callback(transport.close)
        idle.append(connection)

    async def step() -> int:
        connection = idle.pop()
        reply = await connection.ask(next(requests))
        if not reply.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(reply.decode())
        idle.append(connection)
        return 1

    return step


async def _send_rates(brokers: list[str], others: list[str], seconds: float) -> list[float]:
    urls = [sqs_client(url).create_queue(QueueName=unique())["QueueUrl"] for url in brokers]
    with contextlib.ExitStack() as stack:
        targets = [*zip(brokers, urls, strict=True), *((other, urls[0]) for other in others)]
        steps = [await _sending(endpoint, url, stack) for endpoint, url in targets]
        return await rates(steps, CONNECTIONS, seconds, turns=7)


def _under_load(broker: str, folder: str, seconds: float) -> list[Result]:
    with (
        ServerProcess(f"{folder}/open") as keyless,
        environment_of(RELEASE) as environment,
        ServerProcess(f"{folder}/released", config=_CONFIG, env=environment) as released,
        _python_server("-m", "benchmarks.bare_sqs", f"sqlite:///{folder}/bare.db") as bare,
        _bare_server() as empty,
    ):
        ours, unsigned, earlier, ceiling, idle = run_async(
            _send_rates([broker, keyless.url, released.url], [bare, empty], seconds)
        )
    case = f"SQS SendMessage, {CONNECTIONS} connections"
    return [
        Result(f"{case}, no keys", unsigned, idle, "empty aiohttp handler", at_least=0.25),
        Result(f"{case}, signed", ours, idle, "empty aiohttp handler", at_least=0.25),
        Result(f"{case}, signed", ours, earlier, RELEASE, at_least=1.5),
        Result("  aiohttp and the engine alone, the ceiling", ceiling, earlier, RELEASE),
    ]


def _against_moto(broker: str, moto: str, batch: int, seconds: float) -> list[Result]:
    """Also with a server that does no work, which shows how much of the time is boto3's own."""
    with _bare_server(batch) as canned:
        steps = [_round_trip(endpoint, batch) for endpoint in (broker, moto, canned)]
        ours, theirs, ceiling = run_async(rates(steps, 1, seconds))
    return [
        Result(f"SQS, one boto3 client, batches of {batch}", ours, theirs, "moto", at_least=4),
        Result("  the same with canned replies, the ceiling", ceiling, theirs, "moto"),
    ]


def run(seconds: float) -> list[Result]:
    results = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(f"{folder}/keyed", config=_CONFIG) as keyed,
    ):
        with moto_server() as moto:
            for batch in (1, 10):
                results += _against_moto(keyed.url, moto, batch, seconds / 2)
        return results + _under_load(keyed.url, folder, seconds)


if __name__ == "__main__":
    main(run)
