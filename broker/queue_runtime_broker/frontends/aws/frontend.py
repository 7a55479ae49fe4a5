"""From an HTTP request to an action and back: service, protocol, signature, dispatch and errors.

Several services share the port, and two may have an action of the same name. So a JSON request is
for the service that its target header names, and a Query request for the one that its `Version`
names. Failing that, the signature's scope decides, and then the first service that has the action.
"""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web

from queue_runtime._protocols.sqs.limits import MESSAGE_BYTES
from queue_runtime.errors import MessageTooLarge, QueueError
from queue_runtime_broker.engine.quota import SMALL_REPLY_BYTES, Quota
from queue_runtime_broker.frontends.aws import json_protocol, query_protocol, signature
from queue_runtime_broker.frontends.aws.api import Action, Api, Perform
from queue_runtime_broker.frontends.aws.errors import AwsError, echo, internal_failure
from queue_runtime_broker.frontends.aws.ids import Ids
from queue_runtime_broker.frontends.common import request_log
from queue_runtime_broker.frontends.common.access import ANYONE, Key, redacted
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.http import read_body
from queue_runtime_broker.frontends.common.long_text import write_reply

logger = logging.getLogger("queue_runtime.broker")

# Room for a full message in which JSON spends six bytes on every one, as Go's does on "<".
MAX_REQUEST_BYTES = 6 * MESSAGE_BYTES + 256 * 1024
_REQUEST_BYTES = 1024
"""What each request counts against the byte quota, besides its body."""

_TARGET_FIELDS = ("queue_url", "queue_name", "topic_arn", "source_arn")
_FORM = "application/x-www-form-urlencoded"
_CONSOLE_PATH = re.compile(r"/console(/|$)")


@dataclass(slots=True)
class _Call:
    """One request, and what is known of it so far."""

    http: web.BaseRequest
    id: str
    api: Api
    """A Query request's service is certain only once its body has been read."""
    action: str = ""
    params: object = None
    key: Key = ANYONE
    claim: signature.Signature | None = None


class AwsFrontend(Frontend):
    def __init__(
        self, context: Context, apis: Sequence[Api], quota: Quota, max_clock_skew: float
    ) -> None:
        self._context = context
        self._apis = apis
        self.bytes = quota
        self._max_clock_skew = max_clock_skew
        self._by_name = {api.name: api for api in apis}
        self._by_version = {api.version: api for api in apis}
        self._by_target = {api.json_names.target_prefix: api for api in apis if api.json_names}
        self._by_action = {action: api for api in reversed(apis) for action in api.actions}
        self._public_files = {path: get for api in apis for path, get in api.public_files.items()}
        self._request_ids = Ids()

    @property
    def service_names(self) -> list[str]:
        return list(self._by_name)

    async def start(self) -> None:
        for api in self._apis:
            await api.start()

    async def drain(self) -> None:
        self._context.engine.end_waits()

    def claims(self, request: web.BaseRequest) -> bool:
        if "X-Amz-Target" in request.headers:
            return request.method == "POST"
        if request.method not in ("GET", "POST"):
            return False
        if request.method == "GET" and request.path in self._public_files:
            return True
        if request.headers.get("Authorization", "").startswith("AWS4-"):
            return True
        # Any path can be a queue's URL, but the console's pages post forms too.
        is_query = "Action" in request.query or _has_form(request)
        path = request.rel_url.raw_path
        unprefixed = path.removeprefix(self._context.console_prefix)
        return is_query and not (_CONSOLE_PATH.match(path) or _CONSOLE_PATH.match(unprefixed))

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        call = _Call(request, self._request_ids.next(), self._apis[0])
        target = request.headers.get("X-Amz-Target")
        protocol = query_protocol if target is None else json_protocol
        headers = {"Content-Type": protocol.CONTENT_TYPE, "x-amzn-RequestId": call.id}
        try:
            if request.method == "GET" and (get := self._public_files.get(request.path)):
                return await get()
            with self.bytes.lease() as take:
                self._choose_api(call, target)
                # An unknown key is refused before the body is read.
                if not self._context.access.open:
                    call.key = self._claimed_key(call)
                take(_REQUEST_BYTES)
                try:
                    body = await read_body(request, MAX_REQUEST_BYTES, take)
                except MessageTooLarge:
                    raise call.api.too_large(call.action, MAX_REQUEST_BYTES) from None
                if call.claim is not None:
                    signature.verify(call.claim, request, body, call.key.secret)
                perform = (
                    self._read_query(call, body) if target is None else self._read_json(call, body)
                )
                reply = await perform(call.api.request(call.key, request, call.action), call.params)
                if target is None:
                    pieces = await query_protocol.encode(
                        call.api.query_names, call.action, reply, call.id
                    )
                else:
                    pieces = await json_protocol.encode(reply)
            _log_call(call)
            if (size := sum(map(len, pieces))) <= SMALL_REPLY_BYTES:
                return web.Response(body=b"".join(pieces), headers=headers)
            # Until the client has read it, a reply counts against the server's memory.
            with self.bytes.overdraft(size):
                return await write_reply(request, pieces, headers)
        except AwsError as error:
            failure = error
        except QueueError as error:
            failure = call.api.translated(redacted(error, call.key.covers))
        except ConnectionError:
            raise
        except Exception:
            logger.exception("%s request %s failed", call.api.name.upper(), call.id)
            failure = internal_failure()
        _log_call(call, failure)
        return _error_response(call, failure, headers)

    def _choose_api(self, call: _Call, target: str | None) -> None:
        """Choose the service as far as the headers tell."""
        if target is None:
            call.api = self._signed_for(call) or call.api
            return
        prefix, dot, action = target.rpartition(".")
        if api := self._by_target.get(prefix + dot):
            call.api, call.action = api, action
        else:
            call.action = target

    def _signed_for(self, call: _Call) -> Api | None:
        return self._by_name.get(signature.service_of(call.http))

    def _read_json(self, call: _Call, body: bytes) -> Perform:
        shape, perform = self._action(call)
        call.params = json_protocol.decode(body, shape)
        return perform

    def _read_query(self, call: _Call, body: bytes) -> Perform:
        request = call.http
        posted = body.decode(errors="surrogateescape") if request.method == "POST" else ""
        form = query_protocol.parse_form(request.rel_url.raw_query_string, posted)
        call.action = form.get("Action", "")
        named = self._by_version.get(form.get("Version", "")) or self._signed_for(call)
        call.api = named or self._by_action.get(call.action, call.api)
        shape, perform = self._action(call)
        call.params = query_protocol.decode(call.api.query_names, form, shape)
        return perform

    def _action(self, call: _Call) -> Action:
        if call.claim is not None:
            signature.check_service(call.claim, call.api.name)
        if action := call.api.actions.get(call.action):
            return action
        if not call.action:
            raise AwsError("MissingAction", "The request must name an action.")
        served = ", ".join(name.upper() for name in self._by_name)
        raise AwsError(
            "InvalidAction",
            f"The action {echo(call.action)} is not valid for this endpoint. It serves {served}.",
        )

    def _claimed_key(self, call: _Call) -> Key:
        call.claim = signature.read(call.http)
        signature.check_claims(call.claim, call.http, time.time(), self._max_clock_skew)
        key = self._context.access.find(call.claim.signer.key_name)
        if key is None:
            raise signature.unknown_key()
        return key


def _error_response(call: _Call, failure: AwsError, headers: dict[str, str]) -> web.Response:
    if "X-Amz-Target" in call.http.headers:
        names = call.api.json_names
        body = json_protocol.encode_error(failure, names.error_namespace if names else "")
        headers["x-amzn-query-error"] = f"{failure.code};{failure.fault}"
    else:
        body = query_protocol.encode_error(call.api.query_names, failure, call.id)
    return web.Response(status=failure.status, body=body, headers=headers)


def _log_call(call: _Call, failure: AwsError | None = None) -> None:
    """Only the error's code is logged, because its message can quote a body or a signature."""
    if request_log.enabled():
        named = (getattr(call.params, field, None) for field in _TARGET_FIELDS)
        target = next(filter(None, named), "").rpartition("/")[2]
        request_log.record(call.api.name, call.action, target, failure.code if failure else "ok")


def _has_form(request: web.BaseRequest) -> bool:
    return request.method == "POST" and request.content_type == _FORM
