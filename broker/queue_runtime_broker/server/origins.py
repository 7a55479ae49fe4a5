"""Refuses requests that another site's web page made a browser send.

A server without keys trusts whoever can reach it, which includes any page open in a browser on
the same machine. Such a request has a foreign `Origin`, or, after DNS rebinding, a foreign `Host`.
Programs may use any host name, so only requests with a browser's headers are checked.
"""

from urllib.parse import urlsplit

from aiohttp import web

from queue_runtime_broker.server.settings import ServerSettings, address_of

# Nobody can register a name under these, or one without a dot, in the public DNS.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


class OriginGuard:
    def __init__(self, settings: ServerSettings, *, open_access: bool) -> None:
        self._own_names = frozenset(settings.own_names)
        self._public_authority = urlsplit(settings.public_url or "").netloc.lower()
        self._open = open_access

    def refusal_reason(self, request: web.BaseRequest) -> str | None:
        headers = request.headers
        origin = headers.get("Origin")
        # Browsers state the origin of everything but a plain GET or HEAD.
        if origin is None and (
            request.method not in ("GET", "HEAD") or not _is_from_browser(request)
        ):
            return None
        host = headers.get("Host", "").lower()
        if origin is not None and not self._is_own_origin(origin.lower(), host):
            return "requests from other sites' pages are refused"
        if not self._open:
            return None
        if not request.secure and not self._is_own_host(_name_of(host)):
            return (
                "a broker without keys answers browsers only under its own names: "
                "add this one to host_names"
            )
        if origin is None and "Action" in request.query:
            # An image or a link on any page could otherwise run an SQS action.
            return "a broker without keys takes no SQS action from a browser's GET"
        return None

    def _is_own_origin(self, origin: str, host: str) -> bool:
        # Behind a reverse proxy that rewrites Host, our pages have the public address.
        authority = origin.partition("://")[2]
        return bool(authority) and authority in (host, self._public_authority)

    def _is_own_host(self, name: str) -> bool:
        return (
            name in self._own_names
            or address_of(name) is not None
            or "." not in name
            or name.endswith(_PRIVATE_SUFFIXES)
        )


def _is_from_browser(request: web.BaseRequest) -> bool:
    headers = request.headers
    return (
        headers.get("User-Agent", "").startswith("Mozilla/")
        or "Accept-Language" in headers
        or "Referer" in headers
        or "Sec-Fetch-Site" in headers
    )


def _name_of(authority: str) -> str:
    if authority.startswith("["):
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0]
