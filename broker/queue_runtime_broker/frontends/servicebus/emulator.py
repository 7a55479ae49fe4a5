"""The `Config.json` of Microsoft's Service Bus emulator, read as a `[servicebus]` table."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.documents import is_remark
from queue_runtime_broker.frontends.servicebus.description import (
    QueueDescription,
    SubscriptionDescription,
    TopicDescription,
    azure_name,
)
from queue_runtime_broker.frontends.servicebus.rules import CORRELATION_FIELDS

_FIELDS = {
    description.kind: {azure_name(name): name for name in description.__struct_fields__}
    for description in (QueueDescription, TopicDescription, SubscriptionDescription)
}
_CORRELATION_KEYS = CORRELATION_FIELDS | {"Subject": "subject", "Properties": "properties"}
# Where the emulator's published schema differs from Azure's defaults.
_DEFAULTS = {
    "default_message_time_to_live": "PT1H",
    "duplicate_detection_history_time_window": "PT20S",
    "max_delivery_count": 3,
}
# The keys of each kind of object, and the JSON type of each.
_KEYS: dict[str, dict[str, type]] = {
    "the top level": {"UserConfig": dict, "Logging": object},
    "UserConfig": {"Namespaces": list, "Logging": object},
    "a namespace": {"Name": object, "Queues": list, "Topics": list},
    "a queue": {"Name": str, "Properties": dict},
    "a topic": {"Name": str, "Properties": dict, "Subscriptions": list},
    "a subscription": {"Name": str, "Properties": dict, "Rules": list},
    "a rule": {"Name": str, "Properties": dict},
    **{f"a {kind}'s Properties": dict.fromkeys(keys, object) for kind, keys in _FIELDS.items()},
    "a rule's Properties": {
        "FilterType": str,
        "SqlFilter": dict,
        "CorrelationFilter": dict,
        "Action": dict,
    },
    "a SqlFilter or an Action": {
        "SqlExpression": str,
        "CompatibilityLevel": object,
        "RequiresPreprocessing": object,
    },
    "a CorrelationFilter": {
        **dict.fromkeys(_CORRELATION_KEYS, str),
        "Properties": dict,
        "RequiresPreprocessing": object,
    },
}
_JSON_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


def from_emulator_config(document: Any) -> dict[str, Any]:
    user_config = _members(document, "the top level", "").get("UserConfig", {})
    namespaces = _members(user_config, "UserConfig", "UserConfig: ").get("Namespaces")
    if not namespaces:
        raise InvalidArgument("an emulator's Config.json needs UserConfig.Namespaces")
    queues: dict[str, Any] = {}
    topics: dict[str, Any] = {}
    for index, entry in enumerate(namespaces):
        place = f"Namespaces[{index}]"
        namespace = _members(entry, "a namespace", f"{place}: ")
        for name, queue in _named(namespace, "queue", f"{place}.", queues):
            queues[name] = _settings(queue, "queue", f"queue {name!r}: ")
        for name, topic in _named(namespace, "topic", f"{place}.", topics):
            topics[name] = _topic(topic, f"topic {name!r}: ")
    return {"servicebus": {"queues": queues, "topics": topics}}


def _named(
    parent: dict[str, Any], kind: str, place: str, earlier: Iterable[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the members of each object in the parent's array of that kind."""
    key, taken = f"{kind.title()}s", {name.lower() for name in earlier}
    for number, given in enumerate(parent.get(key, [])):
        where = f"{place}{key}[{number}]: "
        members = _members(given, f"a {kind}", where)
        name = members.get("Name", "")
        if not name or name.lower() in taken:
            raise InvalidArgument(f"{where}each {kind} needs a Name of its own, not {name!r}")
        taken.add(name.lower())
        yield name, members


def _settings(entity: dict[str, Any], kind: str, place: str) -> dict[str, Any]:
    fields = _FIELDS[kind]
    found = _members(entity.get("Properties", {}), f"a {kind}'s Properties", place)
    given = {fields[key]: value for key, value in found.items() if value != ""}
    defaults = {k: v for k, v in _DEFAULTS.items() if k in fields.values() and k not in given}
    # A default TTL must not start to expire the messages of a queue that is already in use.
    return defaults | given | {"only_when_new": list(defaults)}


def _topic(topic: dict[str, Any], place: str) -> dict[str, Any]:
    subscriptions = {
        name: _subscription(subscription, f"{place}subscription {name!r}: ")
        for name, subscription in _named(topic, "subscription", place)
    }
    return _settings(topic, "topic", place) | {"subscriptions": subscriptions}


def _subscription(subscription: dict[str, Any], place: str) -> dict[str, Any]:
    rules = {
        name: _rule(rule, f"{place}rule {name!r}: ")
        for name, rule in _named(subscription, "rule", place)
    }
    return _settings(subscription, "subscription", place) | {"rules": rules}


def _rule(rule: dict[str, Any], place: str) -> dict[str, Any]:
    found = _members(rule.get("Properties", {}), "a rule's Properties", place)
    sql, action = (
        _members(found.get(key, {}), "a SqlFilter or an Action", place).get("SqlExpression")
        for key in ("SqlFilter", "Action")
    )
    members = _members(found.get("CorrelationFilter", {}), "a CorrelationFilter", place)
    correlation = {field: members[k] for k, field in _CORRELATION_KEYS.items() if members.get(k)}
    filters = {"sql": sql, "correlation": correlation}
    given = [kind for kind, value in filters.items() if value]
    kind = found.get("FilterType", given[0] if len(given) == 1 else "")
    kind = kind.lower().removesuffix("filter")
    if kind not in given:
        raise InvalidArgument(
            f"{place}a rule needs the FilterType Sql and a SqlFilter with a SqlExpression, "
            "or the FilterType Correlation and a CorrelationFilter that is not empty"
        )
    return {f"{kind}_filter": filters[kind]} | ({"action": action} if action else {})


def _members(value: object, kind: str, place: str) -> dict[str, Any]:
    """An object's members that are not null. Like .NET, this ignores the case of keys."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{place}{kind} must be a JSON object")
    members: dict[str, Any] = {}
    for given, member in value.items():
        if is_remark(given) or member is None:
            continue
        if (key := _spelled(given, kind)) is None:
            advice = _advice(given, kind)
            raise InvalidArgument(f"{place}{given[:100]!r} is not a key of {kind}; {advice}")
        if not isinstance(member, _KEYS[kind][key]):
            raise InvalidArgument(f"{place}{key} must be {_JSON_KINDS[_KEYS[kind][key]]}")
        if key in members and members[key] != member:
            raise InvalidArgument(f"{place}{key} is given twice")
        members[key] = member
    return members


def _spelled(given: str, kind: str) -> str | None:
    return next((key for key in _KEYS[kind] if key.lower() == given.lower()), None)


def _advice(given: str, kind: str) -> str:
    if homes := [other for other in _KEYS if _spelled(given, other)]:
        return f"it belongs in {' or '.join(homes)}"
    if near := difflib.get_close_matches(given[:100], _KEYS[kind], n=1, cutoff=0.7):
        return f"did you mean {near[0]!r}?"
    return f"expected one of {', '.join(_KEYS[kind])}"
