"""The XML of the administration API."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote
from xml.etree.ElementTree import Element, ParseError, SubElement, tostring

import msgspec
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring
from msgspec.structs import asdict

from queue_runtime.errors import InvalidArgument, Unsupported
from queue_runtime_broker.core.commands import Summary
from queue_runtime_broker.core.decisions.topics import SubscriptionView
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.names import without_topic_prefix
from queue_runtime_broker.frontends.servicebus import authorization_rules
from queue_runtime_broker.frontends.servicebus.addresses import azure_path
from queue_runtime_broker.frontends.servicebus.description import (
    Description,
    azure_name,
    describe,
    describe_subscription,
    describe_topic,
    within_azure_ranges,
)

D = TypeVar("D", bound=Description)

ATOM = "http://www.w3.org/2005/Atom"
CONNECT = "http://schemas.microsoft.com/netservices/2010/10/servicebus/connect"
COUNTS = "http://schemas.microsoft.com/netservices/2011/06/servicebus"
INSTANCE = "http://www.w3.org/2001/XMLSchema-instance"
FIRST_API_VERSION = "2017-04"

_FILTER_COUNTS_API_VERSION = "2024-05"
# SDKs send these back as they read them.
_READ_ONLY = frozenset(
    {
        "AccessedAt",
        "CorrelationFilterCount",
        "CountDetails",
        "CreatedAt",
        "EnableSubscriptionPartitioning",
        "EntityAvailabilityStatus",
        "IsAnonymousAccessible",
        "MessageCount",
        "SizeInBytes",
        "SqlFilterCount",
        "SubscriptionCount",
        "SupportOrdering",
        "UpdatedAt",
    }
)
_KEYS = "AuthorizationRules"
_ALWAYS_FALSE = ("FilteringMessagesBeforePublishing", "IsClientAffine")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Site(NamedTuple):
    """What a reply's URLs and fields depend on."""

    base_url: str
    api_version: str

    def url(self, path: str) -> str:
        # The JavaScript SDK takes names such as `$Default` from the URL without decoding them.
        return f"{self.base_url}/{quote(path, safe='/$+')}?api-version={self.api_version}"


def local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def parse_entry(body: bytes, *kinds: str) -> Element:
    """The description inside a request's entry, which must be of one of these kinds."""
    try:
        root: Element = fromstring(body, forbid_dtd=True)
    except DefusedXmlException:
        raise InvalidArgument("XML with a DTD or entities is refused") from None
    except (ParseError, ValueError, LookupError) as error:
        raise InvalidArgument(f"the request body is not well-formed XML: {error}") from None
    content = root.find("{*}content/*")
    if content is None or local_name(content) not in kinds:
        raise InvalidArgument(
            f"the request body is not an Atom entry that holds a {' or a '.join(kinds)}"
        )
    return content


def parse_description(content: Element, into: type[D]) -> D:
    fields = {azure_name(field): field for field in into.__struct_fields__}
    given: dict[str, str] = {}
    for element in content:
        name, text = local_name(element), element.text or ""
        if name in _ALWAYS_FALSE:
            if text.strip().lower() in ("true", "1"):
                raise Unsupported(f"{name} is not implemented")
        elif name in fields:
            if text.strip():
                given[fields[name]] = text if name == "UserMetadata" else text.strip()
        elif name == ("DefaultRuleDescription" if into.kind == "subscription" else _KEYS):
            continue  # These are not settings, so the caller reads them.
        elif name not in _READ_ONLY:
            raise InvalidArgument(
                f"{name[:100]!r} is not a {into.kind} setting that this broker knows"
            )
    try:
        return msgspec.convert(given, into, strict=False)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).partition(" - at `$.")
        raise InvalidArgument(f"{azure_name(field.rstrip('`'))} is not valid: {problem}") from None


def queue_entry(site: Site, name: str, summary: Summary) -> Element:
    following: dict[str, dict[str, Any]] = {
        "EnableBatchedOperations": {
            "SizeInBytes": summary.size,
            "MessageCount": _active(summary) + summary.scheduled + summary.dead_lettered,
            "IsAnonymousAccessible": False,
            "AuthorizationRules": {},
        },
        "UserMetadata": {**_times(summary), "SupportOrdering": True, **_counts(summary)},
        "EnablePartitioning": {"EntityAvailabilityStatus": "Available"},
    }
    return _entity_entry(site, name, name, summary, describe(summary.settings), following)


def topic_entry(
    site: Site, name: str, summary: Summary, views: Sequence[SubscriptionView], size: int
) -> Element:
    counts = {**_counts(summary), "SubscriptionCount": len(views)}
    if site.api_version >= _FILTER_COUNTS_API_VERSION:
        kinds = [rule.is_correlation for view in views for rule in view.rules]
        counts |= {"SqlFilterCount": kinds.count(False), "CorrelationFilterCount": sum(kinds)}
    following: dict[str, dict[str, Any]] = {
        "EnableBatchedOperations": {
            "SizeInBytes": size,
            "FilteringMessagesBeforePublishing": False,
            "IsAnonymousAccessible": False,
            "AuthorizationRules": {},
        },
        "Status": _times(summary),
        "SupportOrdering": counts,
        "EnablePartitioning": {
            "EntityAvailabilityStatus": "Available",
            "EnableSubscriptionPartitioning": False,
        },
    }
    name = without_topic_prefix(name)
    return _entity_entry(site, name, name, summary, describe_topic(summary.settings), following)


def subscription_entry(site: Site, subscription: Subscription, summary: Summary) -> Element:
    following: dict[str, dict[str, Any]] = {
        "DeadLetteringOnFilterEvaluationExceptions": {
            "MessageCount": _active(summary) + summary.dead_lettered
        },
        "ForwardTo": {**_times(summary), **_counts(summary)},
        "AutoDeleteOnIdle": {"EntityAvailabilityStatus": "Available", "IsClientAffine": False},
    }
    shown = describe_subscription(summary.settings, subscription.dead_letter_on_rule_error)
    path = azure_path(subscription.queue)
    return _entity_entry(site, path, subscription.name, summary, shown, following)


def _entity_entry(
    site: Site,
    path: str,
    title: str,
    summary: Summary,
    shown: Description,
    following: Mapping[str, Mapping[str, Any]],
) -> Element:
    """`following` has the run-time fields, by the setting that they come after."""
    fields: dict[str, Any] = {}
    for field, value in asdict(within_azure_ranges(shown)).items():
        name = azure_name(field)
        if value and field.startswith("forward"):
            fields[name] = f"{site.base_url}/{without_topic_prefix(value)}"
        elif value != "":
            fields[name] = value
        fields.update(following.get(name, {}))
    if site.api_version <= FIRST_API_VERSION:
        fields.pop("MaxMessageSizeInKilobytes", None)
    root, description = entry(
        site.url(path), title, summary.created_at, summary.updated_at, type(shown).__name__
    )
    add(description, fields)
    if (keys := description.find(_KEYS)) is not None:
        authorization_rules.add_to(keys, authorization_rules.of(summary.settings))
    counts = description.find("CountDetails")
    assert counts is not None
    counts.set("xmlns:d2p1", COUNTS)
    return root


def _active(summary: Summary) -> int:
    return summary.active + summary.locked + summary.deferred


def _times(summary: Summary) -> dict[str, Any]:
    return {
        "CreatedAt": time_text(summary.created_at),
        "UpdatedAt": time_text(summary.updated_at),
        "AccessedAt": time_text(summary.active_at or summary.created_at),
    }


def _counts(summary: Summary) -> dict[str, Any]:
    return {
        "CountDetails": {
            "d2p1:ActiveMessageCount": _active(summary),
            "d2p1:DeadLetterMessageCount": summary.dead_lettered,
            "d2p1:ScheduledMessageCount": summary.scheduled,
            "d2p1:TransferMessageCount": 0,
            "d2p1:TransferDeadLetterMessageCount": 0,
        }
    }


def namespace_entry(base_url: str, name: str, started_at: int) -> Element:
    root, info = entry(f"{base_url}/$namespaceinfo", name, started_at, started_at, "NamespaceInfo")
    fields = {
        "CreatedTime": time_text(started_at),
        "MessagingSKU": "Standard",
        "ModifiedTime": time_text(started_at),
        "Name": name,
        "NamespaceType": "Messaging",
    }
    add(info, fields)
    return root


def feed(
    title: str, url: str, now: int, entries: Iterable[Element], next_url: str | None = None
) -> Element:
    root = Element("feed", xmlns=ATOM)
    SubElement(root, "title", type="text").text = title
    add(root, {"id": url, "updated": time_text(now)})
    SubElement(root, "link", rel="self", href=url)
    if next_url is not None:
        SubElement(root, "link", rel="next", href=next_url)
    root.extend(entries)
    return root


def error(status: int, detail: str) -> Element:
    root = Element("Error")
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in detail)
    add(root, {"Code": status, "Detail": printable})
    return root


def serialize(root: Element) -> bytes:
    """Other protocols can store characters that XML cannot hold, so those are shown escaped."""
    text = _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], tostring(root, encoding="unicode"))
    return text.replace("\r", "&#13;").encode(errors="backslashreplace")


def entry(url: str, title: str, created: int, updated: int, kind: str) -> tuple[Element, Element]:
    root = Element("entry", xmlns=ATOM)
    add(root, {"id": url})
    SubElement(root, "title", type="text").text = title
    times = {"published": time_text(created), "updated": time_text(updated)}
    add(root, {**times, "author": {"name": "queue-runtime"}})
    SubElement(root, "link", rel="self", href=url)
    content = SubElement(root, "content", type="application/xml")
    return root, SubElement(content, kind, {"xmlns": CONNECT, "xmlns:i": INSTANCE})


def add(parent: Element, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        child = SubElement(parent, name)
        if isinstance(value, dict):
            add(child, value)
        else:
            child.text = str(value).lower() if isinstance(value, bool) else str(value)


def time_text(milliseconds: int) -> str:
    moment = datetime.fromtimestamp(milliseconds / 1000, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
