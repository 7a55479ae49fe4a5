"""From an HTTP request to an action and back: protocol, signature, dispatch and errors."""

import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from queue_runtime._protocols.sqs.limits import MESSAGE_BYTES
from queue_runtime.errors import MessageTooLarge, QueueError
from queue_runtime_broker.engine.quota import SMALL_REPLY_BYTES, Quota
from queue_runtime_broker.frontends.aws import json_protocol, query_protocol, signature
from queue_runtime_broker.frontends.aws.errors import AwsError, echo, internal_failure
from queue_runtime_broker.frontends.aws.ids import Ids
from queue_runtime_broker.frontends.aws.shapes import Reply, Shape
from queue_runtime_broker.frontends.common.access import ANYONE, Key
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.http import read_body
from queue_runtime_broker.frontends.common.long_text import write_reply
from queue_runtime_broker.frontends.sqs import (
    errors,
    move_tasks,
    permissions,
    queues,
    receiving,
    sending,
    settling,
    shapes,
    tags,
)
from queue_runtime_broker.frontends.sqs.config import SqsSection
from queue_runtime_broker.frontends.sqs.declared import declare_queues
from queue_runtime_broker.frontends.sqs.move_route import MoveTaskRoute
from queue_runtime_broker.frontends.sqs.query_names import NAMES
from queue_runtime_broker.frontends.sqs.service import Service, SqsRequest

logger = logging.getLogger("queue_runtime.broker")

# Room for a full message in which JSON spends six bytes on every one, as Go's does on "<".
MAX_REQUEST_BYTES = 6 * MESSAGE_BYTES + 256 * 1024
_REQUEST_BYTES = 1024
"""What each request counts against the byte quota, besides its body."""

_Take = Callable[[int], None]
"""Counts bytes against the quota until the request is answered, or raises `Throttled`."""
_Action = tuple[type[Shape], Callable[[SqsRequest, Any], Awaitable[Reply | None]]]

_FORM = "application/x-www-form-urlencoded"
_QUERY_PATH = re.compile(r"/|/([0-9]+|queue)/[^/]+/?")


def _actions() -> dict[str, _Action]:
    return {
        "AddPermission": (shapes.AddPermission, permissions.add_permission),
        "CancelMessageMoveTask": (shapes.CancelMessageMoveTask, move_tasks.cancel),
        "ChangeMessageVisibility": (
            shapes.ChangeMessageVisibility,
            settling.change_message_visibility,
        ),
        "ChangeMessageVisibilityBatch": (
            shapes.ChangeMessageVisibilityBatch,
            settling.change_message_visibility_batch,
        ),
        "CreateQueue": (shapes.CreateQueue, queues.create_queue),
        "DeleteMessage": (shapes.DeleteMessage, settling.delete_message),
        "DeleteMessageBatch": (shapes.DeleteMessageBatch, settling.delete_message_batch),
        "DeleteQueue": (shapes.OnQueue, queues.delete_queue),
        "GetQueueAttributes": (shapes.GetQueueAttributes, queues.get_queue_attributes),
        "GetQueueUrl": (shapes.GetQueueUrl, queues.get_queue_url),
        "ListDeadLetterSourceQueues": (
            shapes.ListDeadLetterSourceQueues,
            queues.list_dead_letter_source_queues,
        ),
        "ListMessageMoveTasks": (shapes.ListMessageMoveTasks, move_tasks.list_tasks),
        "ListQueueTags": (shapes.OnQueue, tags.list_queue_tags),
        "ListQueues": (shapes.ListQueues, queues.list_queues),
        "PurgeQueue": (shapes.OnQueue, queues.purge_queue),
        "ReceiveMessage": (shapes.ReceiveMessage, receiving.receive_message),
        "RemovePermission": (shapes.RemovePermission, permissions.remove_permission),
        "SendMessage": (shapes.SendMessage, sending.send_message),
        "SendMessageBatch": (shapes.SendMessageBatch, sending.send_message_batch),
        "SetQueueAttributes": (shapes.SetQueueAttributes, queues.set_queue_attributes),
        "StartMessageMoveTask": (
            shapes.StartMessageMoveTask,
            move_tasks.start,
        ),
        "TagQueue": (shapes.TagQueue, tags.tag_queue),
        "UntagQueue": (shapes.UntagQueue, tags.untag_queue),
    }


class SqsFrontend(Frontend):
    def __init__(self, context: Context, section: SqsSection) -> None:
        self._access = context.access
        self.bytes = Quota.for_setting("sqs.max_pending_bytes", section.max_pending_bytes)
        self._service = Service(context, section, self.bytes)
        self._actions = _actions()
        self._request_ids = Ids()

    async def start(self) -> None:
        await declare_queues(self._service)
        self._service.context.engine.forwarder.add_route(MoveTaskRoute(self._service))

    async def drain(self) -> None:
        self._service.context.engine.end_waits()

    def claims(self, request: web.BaseRequest) -> bool:
        if "X-Amz-Target" in request.headers:
            return request.method == "POST"
        if request.method not in ("GET", "POST"):
            return False
        if request.headers.get("Authorization", "").startswith("AWS4-"):
            return True
        is_query = "Action" in request.query or _has_form(request)
        return is_query and _QUERY_PATH.fullmatch(request.rel_url.raw_path) is not None

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id, target = self._request_ids.next(), request.headers.get("X-Amz-Target")
        protocol = query_protocol if target is None else json_protocol
        headers = {"Content-Type": protocol.CONTENT_TYPE, "x-amzn-RequestId": request_id}
        try:
            with self.bytes.lease() as take:
                if target is None:
                    pieces = await self._answer_query(request, request_id, take)
                else:
                    pieces = await self._answer_json(request, target, take)
            return await self._reply(request, pieces, headers)
        except AwsError as error:
            failure = error
        except QueueError as error:
            failure = errors.translated(error)
        except ConnectionError:
            raise
        except Exception:
            logger.exception("SQS request %s failed", request_id)
            failure = internal_failure()

        if target is None:
            body = query_protocol.encode_error(NAMES, failure, request_id)
        else:
            body = json_protocol.encode_error(failure, "com.amazonaws.sqs")
            headers["x-amzn-query-error"] = f"{failure.code};{failure.fault}"
        return web.Response(status=failure.status, body=body, headers=headers)

    async def _reply(
        self, request: web.BaseRequest, pieces: list[bytes], headers: dict[str, str]
    ) -> web.StreamResponse:
        if (size := sum(map(len, pieces))) <= SMALL_REPLY_BYTES:
            return web.Response(body=b"".join(pieces), headers=headers)
        # Until the client has read it, a reply counts against the server's memory.
        with self.bytes.overdraft(size):
            return await write_reply(request, pieces, headers)

    async def _answer_json(self, request: web.BaseRequest, target: str, take: _Take) -> list[bytes]:
        name = target.removeprefix("AmazonSQS.")
        sqs_request, body = await self._authenticate(request, name, take)
        shape, action = self._action(name)
        return await json_protocol.encode(
            await action(sqs_request, json_protocol.decode(body, shape))
        )

    async def _answer_query(
        self, request: web.BaseRequest, request_id: str, take: _Take
    ) -> list[bytes]:
        sqs_request, body = await self._authenticate(request, "", take)
        posted = body.decode(errors="surrogateescape") if request.method == "POST" else ""
        form = query_protocol.parse_form(request.rel_url.raw_query_string, posted)
        name = form.get("Action", "")
        shape, action = self._action(name)
        reply = await action(sqs_request, query_protocol.decode(NAMES, form, shape))
        return await query_protocol.encode(NAMES, name, reply, request_id)

    def _action(self, name: str) -> _Action:
        if action := self._actions.get(name):
            return action
        if not name:
            raise AwsError("MissingAction", "The request must name an SQS action.")
        message = f"The action {echo(name)} is not valid for this endpoint, which serves SQS."
        raise AwsError("InvalidAction", message)

    async def _authenticate(
        self, request: web.BaseRequest, action: str, take: _Take
    ) -> tuple[SqsRequest, bytes]:
        """Authenticate the request and read its body. An unknown key is refused first."""
        claim, key = (None, ANYONE) if self._access.open else self._claimed_key(request)
        try:
            take(_REQUEST_BYTES)
            body = await read_body(request, MAX_REQUEST_BYTES, take)
        except MessageTooLarge:
            if action == "SendMessageBatch":
                raise sending.batch_too_long(f"over {MAX_REQUEST_BYTES}", 413) from None
            raise errors.message_too_long(MESSAGE_BYTES, 413) from None
        if claim is not None:
            signature.verify(claim, request, body, key.secret)
        return SqsRequest(self._service, key, request), body

    def _claimed_key(self, request: web.BaseRequest) -> tuple[signature.Signature, Key]:
        claim = signature.read(request)
        max_skew = self._service.section.max_clock_skew
        signature.check_claims(claim, request, "sqs", time.time(), max_skew)
        key = self._access.find(claim.signer.key_name)
        if key is None:
            raise signature.unknown_key()
        return claim, key


def _has_form(request: web.BaseRequest) -> bool:
    return request.method == "POST" and request.content_type == _FORM
