"""boto3's blocking clients, as coroutines that raise only our errors.

An action is SQS's unless it names another service, as `sns:publish` does.
"""

import asyncio
import contextlib
import functools
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

import boto3
import botocore.config
import botocore.loaders
import botocore.session
from botocore.exceptions import NoCredentialsError

from queue_runtime._model.clock import Clock
from queue_runtime._model.uptime import ClockWithUptime, is_system
from queue_runtime._protocols.sqs.limits import BATCH_ENTRIES, LONGEST_POLL_SECONDS
from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._providers.service_clock import ServiceClock
from queue_runtime._providers.sqs import failures
from queue_runtime.errors import (
    ConnectionFailed,
    CredentialsExpired,
    InvalidArgument,
    QueueError,
    QueueNotFound,
    Unsupported,
)

CALL_THREADS = 64
POLL_THREADS = 128
_SECONDS_BETWEEN_CLIENTS = 1.0

_AWS_HOST = re.compile(r"\.(amazonaws\.[a-z.]+|api\.aws)$")
# For each service, the parameters that name a call's destination and a batch's entries.
_PARAMETERS = {"sqs": ("QueueUrl", "Entries"), "sns": ("TopicArn", "PublishBatchRequestEntries")}

Reply = dict[str, Any]

# A boto3 session is not safe to share between threads, though its clients are.
_creating_client = threading.Lock()


class Identity(NamedTuple):
    partition: str
    account: str


class Api:
    """Receives have threads of their own, so that long polls never hold up a settlement."""

    def __init__(
        self,
        create_client: Callable[[str, str | None], Any],
        timeout: float,
        clock: Clock | None,
        owner: str | None,
    ) -> None:
        self.owner = owner
        """The account that the URL names as the owner of the queues and topics."""
        self.clock = ServiceClock(clock)
        # A test that injects a plain clock gives the same one to its stand-in for SQS.
        self._learns_time = is_system(clock) or isinstance(clock, ClockWithUptime)
        self._create_client = create_client
        self._clients = {"sqs": create_client("sqs", None)}
        self._adding_client = threading.Lock()
        self._identity: Identity | None = None
        self.region: str = self._clients["sqs"].meta.region_name
        self._replace_after = 0.0
        self._timeout = timeout
        self._calls = ThreadPoolExecutor(CALL_THREADS, "queue-runtime-sqs")
        self._polls = ThreadPoolExecutor(POLL_THREADS, "queue-runtime-sqs-poll")
        self.on_missing: list[Callable[[str], None]] = []
        """Each is told the URL of a queue, or the ARN of a topic, that a call did not find."""

    @classmethod
    async def open(cls, url: str, options: ProviderOptions) -> Self:
        create_client = functools.partial(_create_client, url, options)
        timeout, owner = options.operation_timeout, _parse(url).owner
        return await asyncio.to_thread(cls, create_client, timeout, options.clock, owner)

    async def identity(self) -> Identity:
        """Where the credentials belong. STS tells any caller, whatever its rights."""
        if self._identity is None:
            reply = await self.call("sts:get_caller_identity")
            self._identity = Identity(reply["Arn"].split(":")[1], reply["Account"])
        return self._identity

    async def require_own_account(self, verb: str) -> None:
        """AWS would create or list in the credentials' account, and not in the URL's."""
        if self.owner is not None and self.owner != (await self.identity()).account:
            raise Unsupported(
                f"AWS cannot {verb} of another account: use credentials of account {self.owner}"
            )

    async def pages(self, action: str, key: str, **parameters: Any) -> list[Any]:
        """The items under `key`, from every page."""
        items: list[Any] = []
        while True:
            reply = await self.call(action, **parameters)
            items += reply.get(key, ())
            if not reply.get("NextToken"):
                return items
            parameters["NextToken"] = reply["NextToken"]

    async def call(self, action: str, **parameters: Any) -> Reply:
        destination = parameters.get("QueueUrl") or parameters.get("TopicArn")
        return await self.reply(self.start(action, **parameters), destination)

    def start(self, action: str, **parameters: Any) -> Future[Reply]:
        threads = self._polls if action == "receive_message" else self._calls
        try:
            return threads.submit(self.call_blocking, action, **parameters)
        except RuntimeError as error:
            raise ConnectionFailed(f"{failures.label(action)} could not start: {error}") from error

    async def reply(self, call: Future[Reply], url: str | None, wait: float = 0) -> Reply:
        """This does what `wrap_future` under `asyncio.timeout` would, at less cost per call."""
        loop = asyncio.get_running_loop()
        over = loop.create_future()

        def finish() -> None:
            if not over.done():
                over.set_result(None)

        def tell_loop(_: object) -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(finish)

        call.add_done_callback(tell_loop)
        timer = loop.call_later(wait + self._timeout, finish)
        try:
            await over
        finally:
            timer.cancel()
            call.cancel()
        if call.cancelled() or not call.done():
            raise ConnectionFailed(f"SQS did not answer in {self._timeout:g} seconds")
        try:
            return call.result()
        except QueueNotFound:
            if url is not None:
                for forget in self.on_missing:
                    forget(url)
            raise

    def call_blocking(self, action: str, **parameters: Any) -> Reply:
        asked_at = self.clock.uptime()
        service, _, name = action.rpartition(":")
        client = self._clients.get(service or "sqs") or self._add_client(service)
        try:
            reply: Reply = getattr(client, name)(**parameters)
        except Exception as error:
            failure = failures.of_call(action, error)
            if self._replace_after and isinstance(error, NoCredentialsError):
                # The last replacement came while the file was being written.
                failure = CredentialsExpired(*failure.args)
            if isinstance(failure, CredentialsExpired):
                self._replace_client()
            raise failure from error
        if self._learns_time:
            self.clock.observe(reply["ResponseMetadata"]["HTTPHeaders"].get("date"), asked_at)
        return reply

    def _add_client(self, service: str) -> Any:
        """Whatever stands in for SQS also gets the other services' calls, so none goes to AWS."""
        with self._adding_client:
            clients = self._clients
            if service not in clients:
                endpoint = clients["sqs"].meta.endpoint_url
                is_aws = _AWS_HOST.search(urlsplit(endpoint).hostname or "")
                clients[service] = self._create_client(service, None if is_aws else endpoint)
            return clients[service]

    def _replace_client(self) -> None:
        """boto3 reads a credentials file only for a new session. Running calls keep the old one."""
        if time.monotonic() >= self._replace_after:
            self._replace_after = time.monotonic() + _SECONDS_BETWEEN_CLIENTS
            with contextlib.suppress(QueueError):  # The file may be half written.
                self._clients = {"sqs": self._create_client("sqs", None)}

    async def each(
        self, action: str, url: str, entries: Sequence[dict[str, Any]]
    ) -> list[Reply | QueueError]:
        """Do `action` for up to ten entries in one call; return each one's reply or error."""
        assert 0 < len(entries) <= BATCH_ENTRIES
        destination, listed = _PARAMETERS[action.rpartition(":")[0] or "sqs"]
        try:
            if len(entries) == 1:
                return [await self.call(action, **{destination: url}, **entries[0])]
            numbered = [{"Id": str(index), **entry} for index, entry in enumerate(entries)]
            reply = await self.call(f"{action}_batch", **{destination: url, listed: numbered})
        except QueueError as error:
            return [error] * len(entries)
        outcomes: dict[str, Reply | QueueError] = {e["Id"]: e for e in reply.get("Successful", ())}
        outcomes |= {e["Id"]: failures.of_entry(action, e) for e in reply.get("Failed", ())}
        missing = f"{failures.label(action)}: no outcome in the reply"
        return [outcomes.get(entry["Id"]) or ConnectionFailed(missing) for entry in numbered]

    def close(self) -> None:
        self._calls.shutdown(wait=False)
        self._polls.shutdown(wait=False)
        for client in list(self._clients.values()):
            client.close()


class _Url(NamedTuple):
    region: str | None
    endpoint: str | None
    profile: str | None
    owner: str | None


def _create_client(url: str, options: ProviderOptions, service: str, endpoint: str | None) -> Any:
    parts = _parse(url)
    endpoint = parts.endpoint if service == "sqs" else endpoint
    if options.tls is not None:
        raise Unsupported("boto3 cannot use an SSLContext: give the path of a CA file instead")
    config = botocore.config.Config(
        connect_timeout=options.connect_timeout,
        read_timeout=options.operation_timeout + LONGEST_POLL_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=CALL_THREADS + POLL_THREADS,
        tcp_keepalive=True,
        parameter_validation=False,
    )
    verify = options.ca_file if options.verify_tls else False
    try:
        with _creating_client:
            session = _session(options.credential, parts.profile)
            return session.client(
                service, parts.region, endpoint_url=endpoint, config=config, verify=verify
            )
    except QueueError:
        raise
    except Exception as error:
        raise failures.of_call("connect", error) from error


def _parse(url: str) -> _Url:
    try:
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query, keep_blank_values=True))
        endpoint = urlsplit(query.get("endpoint", "https://default"))
        _ = endpoint.port
        has_more = parts.port is not None or parts.path.strip("/") or parts.username is not None
    except ValueError:
        raise InvalidArgument("an SQS URL is sqs://region[?endpoint=URL]") from None
    if has_more:
        raise InvalidArgument(
            "an SQS URL holds only a region, as in sqs://eu-west-1: give a host as ?endpoint=URL, "
            "and credentials by AWS's own variables, ?profile=NAME or credential="
        )
    if unknown := sorted(query.keys() - {"endpoint", "profile", "account"}):
        raise InvalidArgument(f"an SQS URL takes endpoint, profile and account, not {unknown[0]!r}")
    if endpoint.scheme not in ("http", "https") or not endpoint.hostname or endpoint.username:
        raise InvalidArgument("endpoint must be http://host[:port] or https://host[:port]")
    if not re.fullmatch("[0-9]{12}", query.get("account", "0" * 12)):
        raise InvalidArgument("account must be the 12 digits of an AWS account's id")
    return _Url(parts.hostname, query.get("endpoint"), query.get("profile"), query.get("account"))


def _session(credential: object, profile: str | None) -> Any:
    if credential is None:
        core = botocore.session.Session()
        session = boto3.Session(botocore_session=core, profile_name=profile)
        core.register_component("data_loader", _service_models())
        return session
    if not isinstance(credential, boto3.Session):
        raise InvalidArgument(
            f"on SQS, credential must be a boto3.Session, not {type(credential).__name__}"
        )
    if profile is not None:
        raise InvalidArgument("give profile or credential, not both")
    return credential


@functools.cache
def _service_models() -> Any:
    """Shared, because reading them takes most of the time and memory of a new session."""
    return botocore.loaders.create_loader()
