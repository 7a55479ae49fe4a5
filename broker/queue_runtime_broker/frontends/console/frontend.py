"""The console's front end: signing in, refusing cross-site requests, and routing to pages."""

import asyncio
import hashlib
import logging
import re
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from multidict import MultiDict

from queue_runtime._model.limits import MIB
from queue_runtime.errors import InvalidArgument, QueueError, QueueNotFound, Unauthorized
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.frontends.common.access import Forbidden, Right
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.http import read_body
from queue_runtime_broker.frontends.common.statuses import status_of
from queue_runtime_broker.frontends.console import pages, rendering  # noqa: F401 (adds the pages)
from queue_runtime_broker.frontends.console.monitor import Monitor
from queue_runtime_broker.frontends.console.page_request import PAGES, QUEUE, TOPIC, PageRequest
from queue_runtime_broker.frontends.console.rendering import PREFIX, redirect
from queue_runtime_broker.frontends.console.session_cookie import LIFETIME_SECONDS, SessionCookies

MAX_CONCURRENT_PAGES = 32
MAX_FORM_BYTES = 4 * MIB

_SIGN_IN = f"{PREFIX}/sign-in"
_SIGN_OUT = f"{PREFIX}/sign-out"
_SIGN_IN_BYTES = 16 * 1024
_MAX_FIELDS = 1_000
_OWN_ADDRESS = re.compile(r"/(console/[!-~]*|\?[!-~]*)?")
_COUNTS_TIMEOUT_SECONDS = 5

_log = logging.getLogger("queue_runtime.server")


class ConsoleFrontend(Frontend):
    def __init__(self, context: Context) -> None:
        self.monitor = Monitor(context.engine)
        self._context = context
        self._cookies = SessionCookies(context.access)
        self._compiling: asyncio.Task[object] | None = None
        self._pages = Quota(MAX_CONCURRENT_PAGES, "the console is serving too many pages at once")

    async def start(self) -> None:
        self.monitor.start()

    async def close(self) -> None:
        await self.monitor.close()

    def claims(self, request: web.BaseRequest) -> bool:
        path = request.rel_url.raw_path
        if path == "/":
            return request.method in ("GET", "HEAD")
        return path == PREFIX or path.startswith(f"{PREFIX}/")

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._compiling = self._compiling or asyncio.create_task(
            asyncio.to_thread(rendering.templates)
        )
        await asyncio.shield(self._compiling)
        if asset := rendering.assets().get(request.path.removeprefix(f"{PREFIX}/static/")):
            headers = rendering.HEADERS | {"Cache-Control": "max-age=86400"}
            return web.Response(
                body=asset.content, content_type=asset.content_type, headers=headers
            )
        page = PageRequest(self._context, self.monitor, request)
        try:
            return await self._authenticate_and_show(page)
        except ConnectionError:
            raise
        except QueueError as error:
            return _error_page(page, status_of(error), str(error))
        except Exception:
            _log.exception("A console page failed unexpectedly")
            return _error_page(page, 500, "the broker failed unexpectedly; its log has more")

    async def _authenticate_and_show(self, page: PageRequest) -> web.Response:
        request = page.http
        path, posting = request.rel_url.raw_path, request.method == "POST"
        cookie = request.cookies.get(self._cookie_name(request), "")
        page.key = self._cookies.key_of(cookie)
        if posting:
            _refuse_other_sites(request)
        page.query = _fields(request.rel_url.raw_query_string)
        if posting and path == _SIGN_IN:
            return await self._sign_in(page)
        if page.key is None:
            return page.render(
                "sign_in", 401, name="", next=request.raw_path if not posting else "/"
            )
        if posting and path == _SIGN_OUT:
            if not self._context.access.open:
                self._cookies.revoke(cookie)
            response = redirect("/")
            response.del_cookie(self._cookie_name(request))
            return response
        if path.rstrip("/") in (PREFIX, _SIGN_IN):
            return redirect("/")
        self._pages.take()
        try:
            return await self._show(page, path)
        finally:
            self._pages.give()

    def _cookie_name(self, request: web.BaseRequest) -> str:
        # Browsers share cookies among a host's ports, each of which may be another broker.
        address = self._context.base_url(request).encode(errors="backslashreplace")
        return f"qrt_{hashlib.sha256(address).hexdigest()[:8]}"

    async def _sign_in(self, page: PageRequest) -> web.Response:
        request = page.http
        form = _fields(await read_body(request, _SIGN_IN_BYTES))
        name, wanted = form.get("name", "").strip(), form.get("next", "/")
        wanted = wanted if _OWN_ADDRESS.fullmatch(wanted) else "/"
        try:
            key = self._context.access.authenticate(name, form.get("secret", "").strip())
        except Unauthorized as error:
            page.key = None
            return page.render("sign_in", 401, name=name, next=wanted, error=str(error))
        response = redirect(wanted)
        response.set_cookie(
            self._cookie_name(request),
            self._cookies.issue(key),
            max_age=LIFETIME_SECONDS,
            httponly=True,
            samesite="Lax",
            # Origin has the browser's scheme even behind a proxy that terminates TLS.
            secure=request.headers["Origin"].startswith("https:"),
        )
        return response

    async def _show(self, page: PageRequest, raw_path: str) -> web.Response:
        request = page.http
        path, name = _split(raw_path)
        methods = PAGES.get(path, {})
        found = methods.get("GET" if request.method == "HEAD" else request.method)
        if found is None and methods:
            response = _error_page(page, 405, f"this address takes only {' and '.join(methods)}")
            response.headers["Allow"] = ", ".join(methods)
            return response
        if found is None:
            return _error_page(page, 404, "the console has no such page")
        show, right = found
        if name is not None:
            await self._open_queue(page, name, right)
        if request.method == "POST":
            page.form = _fields(await read_body(request, MAX_FORM_BYTES))
        return await show(page)

    async def _open_queue(self, page: PageRequest, name: str, right: Right | None) -> None:
        page.signed_in_key.require(right, name)
        if (queue := await page.engine.find_queue(name)) is None:
            raise no_such_queue(name[:300])
        tracks = await self.monitor.look({name: queue.stream}, _COUNTS_TIMEOUT_SECONDS)
        page.found, page.track = queue, tracks[name]


def _refuse_other_sites(request: web.BaseRequest) -> None:
    # The server has already turned away any Origin but its own, and browsers always send one here.
    headers = request.headers
    if "Origin" not in headers or headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise Forbidden("only the console's own pages can submit this; programs use /v1/")


def _split(raw_path: str) -> tuple[str, str | None]:
    parts = raw_path.rstrip("/").split("/")
    if len(parts) < 4 or parts[2] not in ("queues", "topics"):
        return "/".join(parts) or "/", None
    name = unquote(parts[3])
    if parts[2] == "topics":
        return "/".join([TOPIC, *parts[4:]]), names.with_topic_prefix(name)
    if names.is_topic(name):
        raise QueueNotFound(f"there is no queue named {name[:300]!r}")
    return "/".join([QUEUE, *parts[4:]]), name


def _fields(encoded: str | bytes) -> MultiDict[str]:
    try:
        text = encoded.decode() if isinstance(encoded, bytes) else encoded
        text.encode()
        return MultiDict(
            parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
        )
    except ValueError:
        raise InvalidArgument("the request is not UTF-8, or has too many fields") from None


def _error_page(page: PageRequest, status: int, text: str) -> web.Response:
    return page.render("error", status, heading=HTTPStatus(status).phrase, text=text)
