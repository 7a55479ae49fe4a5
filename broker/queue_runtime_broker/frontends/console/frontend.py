"""The console's front end: signing in, refusing cross-site requests, and routing to pages."""

import asyncio
import base64
import hashlib
import logging
import re
from http import HTTPStatus
from urllib.parse import parse_qsl

from aiohttp import web
from multidict import MultiDict

from queue_runtime._model.limits import MIB
from queue_runtime.errors import InvalidArgument, QueueError, Unauthorized
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.frontends.common.access import Forbidden, Key, Right
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.http import read_body
from queue_runtime_broker.frontends.common.statuses import status_of
from queue_runtime_broker.frontends.console import pages, rendering  # noqa: F401 (adds the pages)
from queue_runtime_broker.frontends.console.monitor import Monitor
from queue_runtime_broker.frontends.console.page_request import (
    PAGES,
    PageRequest,
    split_path,
)
from queue_runtime_broker.frontends.console.rendering import PREFIX, redirect, url
from queue_runtime_broker.frontends.console.session_cookie import (
    LIFETIME_SECONDS,
    SessionCookies,
    is_signed_out,
    sign_out,
)

MAX_CONCURRENT_PAGES = 32
MAX_FORM_BYTES = 4 * MIB

_SIGN_IN = f"{PREFIX}/sign-in"
_SIGN_OUT = f"{PREFIX}/sign-out"
_SIGN_IN_BYTES = 16 * 1024
_RESUME = "resume"
"""In a page's query, this marks a sign-in that carries the form which was refused without one."""
_MAX_FORMS_WITHOUT_KEY = 4
_MAX_FIELDS = 1_000
_OWN_ADDRESS = re.compile(r"/(console/[!-~]*|\?[!-~]*)?")
_COUNTS_TIMEOUT_SECONDS = 5

_log = logging.getLogger("queue_runtime.server")


class ConsoleFrontend(Frontend):
    def __init__(self, context: Context) -> None:
        self.monitor = Monitor(context.engine)
        self._context = context
        self._root = context.console_prefix
        self._cookies = SessionCookies(context.access)
        self._compiling: asyncio.Task[object] | None = None
        self._pages = Quota(MAX_CONCURRENT_PAGES, "the console is serving too many pages at once")
        self._forms = Quota(_MAX_FORMS_WITHOUT_KEY, "too many are signing in at once; reload")

    async def start(self) -> None:
        self.monitor.start()

    async def close(self) -> None:
        await self.monitor.close()

    def claims(self, request: web.BaseRequest) -> bool:
        path = self._path(request)
        if path == "/":
            return request.method in ("GET", "HEAD")
        return path == PREFIX or path.startswith(f"{PREFIX}/")

    def _path(self, request: web.BaseRequest) -> str:
        """The path without the prefix, which a proxy may or may not have removed."""
        path = request.rel_url.raw_path
        rest = path.removeprefix(self._root)
        return (rest or "/") if rest in ("", "/") or f"{rest}/".startswith(f"{PREFIX}/") else path

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._compiling = self._compiling or asyncio.create_task(
            asyncio.to_thread(rendering.templates, self._root)
        )
        await asyncio.shield(self._compiling)
        path = self._path(request)
        if asset := rendering.assets().get(path.removeprefix(f"{PREFIX}/static/")):
            headers = rendering.HEADERS | {"Cache-Control": "max-age=86400"}
            return web.Response(
                body=asset.content, content_type=asset.content_type, headers=headers
            )
        page = PageRequest(self._context, self.monitor, request, self._root, path)
        try:
            response = await self._authenticate_and_show(page)
        except ConnectionError:
            raise
        except QueueError as error:
            return _error_page(page, status_of(error), page.text_of(error))
        except Exception:
            _log.exception("A console page failed unexpectedly")
            return _error_page(page, 500, "the broker failed unexpectedly; its log has more")
        if "Location" in response.headers:
            response.headers["Location"] = self._root + response.headers["Location"]
        return response

    async def _authenticate_and_show(self, page: PageRequest) -> web.Response:
        request = page.http
        path, posting = page.path, request.method == "POST"
        cookie = request.cookies.get(self._cookie_name(request), "")
        page.key = await self._key_of(cookie)
        if posting:
            _refuse_other_sites(request)
        page.query = _fields(request.rel_url.raw_query_string)
        if posting and path == _SIGN_IN:
            return await self._sign_in(page)
        if posting and _RESUME in page.query:
            return await self._sign_in_and_resume(page)
        if page.key is None:
            return await self._ask_to_sign_in(page)
        if posting and path == _SIGN_OUT:
            if not self._context.access.open:
                await sign_out(self._context.engine, cookie)
            response = redirect("/")
            response.del_cookie(self._cookie_name(request), path=self._root or "/")
            return response
        if path.rstrip("/") in (PREFIX, _SIGN_IN):
            return redirect("/")
        return await self._show(page, "GET" if request.method == "HEAD" else request.method)

    async def _key_of(self, cookie: str) -> Key | None:
        key = self._cookies.key_of(cookie)
        if key is None or self._context.access.open:
            return key
        return None if await is_signed_out(self._context.engine, cookie) else key

    def _cookie_name(self, request: web.BaseRequest) -> str:
        # Browsers share cookies among a host's ports, each of which may be another broker.
        address = (self._context.base_url(request) + self._root).encode(errors="backslashreplace")
        return f"qrt_{hashlib.sha256(address).hexdigest()[:8]}"

    async def _ask_to_sign_in(self, page: PageRequest) -> web.Response:
        """A form that was submitted is carried in the sign-in page, so that it is not lost."""
        request = page.http
        if request.method != "POST":
            return page.render("sign_in", 401, name="", next=page.address)
        if (shown_at := page.form_path) is None:
            return page.render("sign_in", 401, name="", next="/")
        with self._forms.lease() as take:
            take(1)
            kept = base64.urlsafe_b64encode(await read_body(request, MAX_FORM_BYTES)).decode()
        query = {} if "group" in page.query else dict(page.query)
        resume = url(shown_at, **query, **{_RESUME: 1})
        return page.render("sign_in", 401, name="", resume=resume, kept=kept)

    async def _sign_in(self, page: PageRequest) -> web.Response:
        form = _fields(await read_body(page.http, _SIGN_IN_BYTES))
        wanted = form.get("next", "/")
        wanted = wanted if _OWN_ADDRESS.fullmatch(wanted) else "/"
        refusal = self._authenticate(page, form, next=wanted)
        return self._with_cookie(page, redirect(wanted)) if refusal is None else refusal

    async def _sign_in_and_resume(self, page: PageRequest) -> web.Response:
        """Show the form again as it was filled in. Whoever signed in decides whether it is sent."""
        with self._forms.lease() as take:
            take(1)
            form = _fields(await read_body(page.http, 2 * MAX_FORM_BYTES))
        kept = form.get("kept", "")
        if (refusal := self._authenticate(page, form, resume=page.address, kept=kept)) is not None:
            return refusal
        try:
            page.form = _fields(base64.urlsafe_b64decode(kept))
        except ValueError:
            raise InvalidArgument("the form that the sign-in carried is damaged") from None
        page.resumed = True
        return self._with_cookie(page, await self._show(page, "GET"))

    def _authenticate(
        self, page: PageRequest, form: MultiDict[str], **carried: str
    ) -> web.Response | None:
        """Set the page's key, or return the sign-in page with the reason."""
        name = form.get("name", "").strip()
        try:
            page.key = self._context.access.authenticate(name, form.get("secret", "").strip())
        except Unauthorized as error:
            page.key = None
            return page.render("sign_in", 401, name=name, error=str(error), **carried)
        return None

    def _with_cookie(self, page: PageRequest, response: web.Response) -> web.Response:
        response.set_cookie(
            self._cookie_name(page.http),
            self._cookies.issue(page.signed_in_key),
            max_age=LIFETIME_SECONDS,
            path=self._root or "/",
            httponly=True,
            samesite="Lax",
            # Origin has the browser's scheme even behind a proxy that terminates TLS.
            secure=page.http.headers["Origin"].startswith("https:"),
        )
        return response

    async def _show(self, page: PageRequest, method: str) -> web.Response:
        path, name = split_path(page.path)
        methods = PAGES.get(path, {})
        found = methods.get(method)
        if found is None and methods:
            response = _error_page(page, 405, f"this address takes only {' and '.join(methods)}")
            response.headers["Allow"] = ", ".join(methods)
            return response
        if found is None:
            return _error_page(page, 404, "the console has no such page")
        show, right = found
        with self._pages.lease() as take:
            take(1)
            if name is not None:
                await self._open_queue(page, name, right)
            if method == "POST":
                page.form = _fields(await read_body(page.http, MAX_FORM_BYTES))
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
