"""Templates, static files, and the headers that every reply carries."""

import functools
import hashlib
from importlib.metadata import version
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlencode

from aiohttp import web

from queue_runtime_broker.engine import names
from queue_runtime_broker.frontends.console import charts, field_labels, formats, monitor
from queue_runtime_broker.frontends.console.as_sent import sns_subscription
from queue_runtime_broker.frontends.console.dead_letter_groups import Group
from queue_runtime_broker.history import rule_text, wording

if TYPE_CHECKING:
    from jinja2 import Environment

PREFIX = "/console"

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    # Under "no-referrer", browsers would hide the origin of the console's own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_ASSET_TYPES = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}


class Asset(NamedTuple):
    content: bytes
    content_type: str
    address: str


def url(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


def queue_url(queue: str, page: str = "", **query: object) -> str:
    """The address of a queue's page, or of a topic's if the name has that prefix."""
    section = "topics" if names.is_topic(queue) else "queues"
    name = quote(names.without_topic_prefix(queue), safe="")
    return url(f"{PREFIX}/{section}/{name}/{page}".rstrip("/"), **query)


def redirect(location: str) -> web.Response:
    """The front end adds any path prefix."""
    return web.Response(status=303, headers={**HEADERS, "Location": location})


def attachment(name: str, content: bytes) -> web.Response:
    """Bytes that a browser saves and never interprets."""
    headers = HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(body=content, content_type="application/octet-stream", headers=headers)


@functools.cache
def assets() -> dict[str, Asset]:
    found = {}
    for name, content_type in _ASSET_TYPES.items():
        content = (files(__package__) / "static" / name).read_bytes()
        address = url(f"{PREFIX}/static/{name}", v=hashlib.sha256(content).hexdigest()[:12])
        found[name] = Asset(content, content_type, address)
    return found


@functools.cache
def templates(root: str) -> "Environment":
    """Every link starts with `root`. Compiling takes a while, so first call this on a thread."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("count", "counted", "compact", "size", "age", "moment", "preview", "body"):
        environment.filters[name] = getattr(formats, name)
    environment.filters |= {
        "abridged": formats.abridged,
        "actor": wording.actor,
        "particulars": wording.particulars,
        "why": wording.why,
        "filter_text": rule_text.filter_text,
        "action_text": rule_text.action_text,
        "as_topic": names.with_topic_prefix,
        "plain": names.without_topic_prefix,
        "subscription_name": names.subscription_name,
        "sns": sns_subscription,
        "sparkline": charts.sparkline,
        "age_at": monitor.age_of,
    }
    environment.globals |= {
        "url": lambda path, /, **query: root + url(path, **query),
        "queue_url": lambda *place, **query: root + queue_url(*place, **query),
        "Group": Group,
        "labels": field_labels.LABELS,
        "assets": assets(),
        "version": version("queue-runtime"),
    }
    for name in environment.list_templates():
        environment.get_template(name)
    return environment


def html(root: str, template: str, values: dict[str, Any], status: int = 200) -> web.Response:
    text = templates(root).get_template(f"{template}.html").render(values)
    body = text.encode(errors="backslashreplace")
    return web.Response(
        body=body, status=status, content_type="text/html", charset="utf-8", headers=HEADERS
    )
