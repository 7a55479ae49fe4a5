"""The `Config.json` of Microsoft's Service Bus emulator, read as a `[servicebus]` table."""

import difflib
from typing import Any

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.documents import is_remark
from queue_runtime_broker.frontends.servicebus.description import QueueDescription, azure_name
from queue_runtime_broker.frontends.servicebus.errors import log

_FIELDS = {azure_name(name): name for name in QueueDescription.__struct_fields__}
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
    "a topic": {"Name": str, "Properties": object, "Subscriptions": object},
    "a queue's Properties": dict.fromkeys(_FIELDS, object),
}
_JSON_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


def from_emulator_config(document: Any) -> dict[str, Any]:
    user_config = _members(document, "the top level", "").get("UserConfig", {})
    namespaces = _members(user_config, "UserConfig", "UserConfig: ").get("Namespaces")
    if not namespaces:
        raise InvalidArgument("an emulator's Config.json needs UserConfig.Namespaces")
    queues: dict[str, Any] = {}
    for index, entry in enumerate(namespaces):
        place = f"Namespaces[{index}]"
        namespace = _members(entry, "a namespace", f"{place}: ")
        for number, given in enumerate(namespace.get("Queues", [])):
            queue = _members(given, "a queue", f"{place}.Queues[{number}]: ")
            name = queue.get("Name", "")
            if not name or name.lower() in map(str.lower, queues):
                raise InvalidArgument(f"each queue needs a Name of its own, not {name!r}")
            queues[name] = _declared(name, queue.get("Properties", {}))
        for number, given in enumerate(namespace.get("Topics", [])):
            topic = _members(given, "a topic", f"{place}.Topics[{number}]: ")
            log.warning("topic %r is left out: this broker has queues only", topic.get("Name", ""))
    return {"servicebus": {"queues": queues}}


def _declared(name: str, properties: object) -> dict[str, Any]:
    found = _members(properties, "a queue's Properties", f"queue {name!r}: ")
    given = {_FIELDS[key]: value for key, value in found.items() if value != ""}
    # A default TTL must not start to expire the messages of a queue that is already in use.
    return _DEFAULTS | given | {"only_when_new": [key for key in _DEFAULTS if key not in given]}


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
