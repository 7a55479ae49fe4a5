"""An HTTP proxy in front of an AWS endpoint, which records calls and spoils the chosen ones."""

import contextlib
import json
import time
from collections import deque
from urllib.parse import parse_qsl, urlencode

import aiohttp
from aiohttp import web

JSON = "application/x-amz-json-1.0"


async def passing(call):
    return await call.forward()


async def reset(call):
    """SQS never sees the call."""
    call.request.transport.abort()
    return web.Response()


async def dropped_reply(call):
    """SQS does the work, and the client never hears."""
    await call.forward()
    return await reset(call)


async def missing_everything(call):
    """What SQS may answer to a short poll, whatever the queue holds."""
    return web.json_response({}, content_type=JSON)


def refusal(code, status=400, text="refused by the proxy"):
    async def refuse(call):
        if call.is_form:
            error = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>"
            return web.Response(text=f"<ErrorResponse>{error}</ErrorResponse>", status=status)
        return web.json_response(
            {"__type": f"com.amazonaws.sqs#{code}", "message": text},
            status=status,
            content_type=JSON,
            headers={"x-amzn-query-error": f"{code};Sender"},
        )

    return refuse


throttled = refusal("RequestThrottled")
denied = refusal("AccessDenied", 403)


def tagging_quota(calls_a_second=30):
    """For `SqsProxy.choose`: AWS's limit on tagging calls, which a whole account shares."""
    recent = deque()

    def choose(call):
        if call.action not in ("ListQueueTags", "TagQueue", "UntagQueue"):
            return passing
        while recent and recent[0] < time.monotonic() - 1:
            recent.popleft()
        if len(recent) >= calls_a_second:
            return throttled
        recent.append(time.monotonic())
        return passing

    return choose


def failing_entries(*indexes, code="InternalError", sender_fault=False):
    """SQS does the rest of a batch."""

    async def fail(call):
        entries = call.body.get("Entries")
        if entries is None:
            return await refusal(code, 400 if sender_fault else 500)(call)
        kept = [entry for index, entry in enumerate(entries) if index not in indexes]
        reply = {"Successful": []}
        if kept:
            reply = json.loads((await call.forward(call.body | {"Entries": kept})).body)
        failed = [
            {"Id": entry["Id"], "Code": code, "SenderFault": sender_fault}
            for entry in entries
            if entry not in kept
        ]
        reply["Failed"] = reply.get("Failed", []) + failed
        return web.json_response(reply, content_type=JSON)

    return fail


class Call:
    """SQS's calls are JSON, and those of SNS and STS are forms."""

    def __init__(self, request, data, http):
        self.request = request
        self.is_form = "X-Amz-Target" not in request.headers
        if self.is_form:
            self.body = dict(parse_qsl(data.decode(), keep_blank_values=True))
            self.action = self.body["Action"]
        else:
            self.body = json.loads(data)
            self.action = request.headers["X-Amz-Target"].partition(".")[2]
        self._http = http

    async def forward(self, body=None):
        kept = ("host", "authorization", "content-type", "x-amz")
        headers = {k: v for k, v in self.request.headers.items() if k.lower().startswith(kept)}
        data = (urlencode if self.is_form else json.dumps)(body or self.body)
        async with self._http.post("/", data=data, headers=headers) as r:
            headers = {k: v for k, v in r.headers.items() if k.lower().startswith(kept)}
            return web.Response(body=await r.read(), status=r.status, headers=headers)


class SqsProxy:
    """`choose(call)` gives the handler for a call that `spoil` has no plan for."""

    def __init__(self):
        self.calls = []
        self.choose = lambda call: passing
        self._planned = {}

    def spoil(self, action, *faults):
        """Handle the next calls of `action` with these."""
        self._planned.setdefault(action, deque()).extend(faults)

    def bodies(self, action):
        return [call.body for call in self.calls if call.action == action]

    async def handle(self, call):
        self.calls.append(call)
        planned = self._planned.get(call.action)
        return await (planned.popleft() if planned else self.choose(call))(call)


@contextlib.asynccontextmanager
async def sqs_proxy(endpoint):
    proxy = SqsProxy()
    async with aiohttp.ClientSession(endpoint, connector=aiohttp.TCPConnector(limit=0)) as http:

        async def handle(request):
            return await proxy.handle(Call(request, await request.content.read(), http))

        server = web.Server(handle, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        proxy.endpoint = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield proxy
        finally:
            await runner.cleanup()
