"""Rules in the XML of the administration API."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.filters.rules import (
    CorrelationFilter,
    FalseFilter,
    Filter,
    PolicyFilter,
    Rule,
    SqlAction,
    SqlFilter,
    Value,
    ValueType,
)
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from queue_runtime_broker.frontends.servicebus import atom
from queue_runtime_broker.frontends.servicebus.rules import (
    COMPATIBILITY_LEVEL,
    CORRELATION_FIELDS,
    checked_rule_name,
)

_SCHEMA = "http://www.w3.org/2001/XMLSchema"
_SERIALIZATION = "http://schemas.microsoft.com/2003/10/Serialization/"
_SQL_FIELDS = ("SqlExpression", "Parameters", "CompatibilityLevel", "RequiresPreprocessing")
_VALUE_TYPES: dict[str, ValueType] = {
    "string": "string",
    "int": "int",
    "long": "long",
    "boolean": "boolean",
    "double": "double",
    "dateTime": "dateTime",
    "duration": "duration",
    "guid": "guid",
    "base64Binary": "binary",
}


def parse_default_rule(subscription: Element) -> Rule:
    """The first rule of a subscription that is being created."""
    given = subscription.find("{*}DefaultRuleDescription")
    if given is None or not len(given):
        return DEFAULT_RULE
    return parse_rule(given, checked_rule_name(given.findtext("{*}Name") or DEFAULT_RULE.name))


def parse_rule(description: Element, name: str) -> Rule:
    parts = _children(description, "Filter", "Action", "Name", "CreatedAt")
    return Rule(
        name,
        filter=_parse_filter(parts["Filter"]) if "Filter" in parts else None,
        action=_parse_action(parts["Action"]) if "Action" in parts else None,
    )


def _parse_filter(element: Element) -> Filter | None:
    match kind := _type_of(element):
        case "TrueFilter":
            return None
        case "FalseFilter":
            return FalseFilter()
        case "SqlFilter":
            return SqlFilter(*_parse_sql(element))
        case "CorrelationFilter":
            parts = _children(element, *CORRELATION_FIELDS, "Properties")
            texts: dict[str, Any] = {
                field: parts[name].text
                for name, field in CORRELATION_FIELDS.items()
                if name in parts
            }
            return CorrelationFilter(**texts, properties=_parse_values(parts.get("Properties")))
    raise InvalidArgument(
        f"a Filter's type is SqlFilter, CorrelationFilter, TrueFilter or FalseFilter, "
        f"not {kind[:100]!r}"
    )


def _parse_action(element: Element) -> SqlAction | None:
    kind = _type_of(element)
    if kind == "SqlRuleAction":
        return SqlAction(*_parse_sql(element))
    if kind == "EmptyRuleAction" or not (kind or len(element)):
        return None
    raise InvalidArgument(
        f"an Action's type is SqlRuleAction or EmptyRuleAction, not {kind[:100]!r}"
    )


def _parse_sql(element: Element) -> tuple[str, tuple[Value, ...]]:
    parameters = _children(element, *_SQL_FIELDS).get("Parameters")
    return element.findtext("{*}SqlExpression", ""), _parse_values(parameters)


def _parse_values(pairs: Element | None) -> tuple[Value, ...]:
    return () if pairs is None else tuple(map(_parse_value, pairs))


def _parse_value(pair: Element) -> Value:
    name, value = pair.findtext("{*}Key"), pair.find("{*}Value")
    if not name or value is None:
        raise InvalidArgument("each parameter or property needs a Key and a Value")
    if value.get(f"{{{atom.INSTANCE}}}nil") == "true":
        return Value.of(name, None)
    if (kind := _VALUE_TYPES.get(_type_of(value) or "string")) is None:
        raise InvalidArgument(f"the type of {name[:100]!r} is none of {', '.join(_VALUE_TYPES)}")
    text = value.text or ""
    return Value(name, kind, text if kind == "string" else text.strip())


def _type_of(element: Element) -> str:
    return element.get(f"{{{atom.INSTANCE}}}type", "").rpartition(":")[2]


def _children(parent: Element, *known: str) -> dict[str, Element]:
    """An unknown child is refused, since leaving it out could make a filter match too much."""
    children = {atom.local_name(child): child for child in parent}
    for name in children.keys() - known:
        raise InvalidArgument(f"{name[:100]!r} is not a part of {atom.local_name(parent)}")
    return children


def rule_entry(site: atom.Site, rules_path: str, rule: Rule) -> Element:
    url, created_at = site.url(f"{rules_path}/{rule.name}"), rule.created_at
    root, description = atom.entry(url, rule.name, created_at, created_at, "RuleDescription")
    _add_filter(description, rule.filter)
    if (action := rule.action) is None:
        SubElement(description, "Action", {"i:type": "EmptyRuleAction"})
    else:
        _add_sql(description, "Action", "SqlRuleAction", action.expression, action.parameters)
    atom.add(description, {"CreatedAt": atom.time_text(created_at), "Name": rule.name})
    return root


def _add_filter(parent: Element, given: Filter | None) -> None:
    match given:
        case None:
            _add_sql(parent, "Filter", "TrueFilter", "1=1")
        case FalseFilter():
            _add_sql(parent, "Filter", "FalseFilter", "1=0")
        case SqlFilter():
            _add_sql(parent, "Filter", "SqlFilter", given.expression, given.parameters)
        case PolicyFilter():
            # Azure has no such filter. A policy is never valid SQL, so it cannot be written back.
            _add_sql(parent, "Filter", "SqlFilter", given.policy)
        case CorrelationFilter():
            element = SubElement(parent, "Filter", {"i:type": "CorrelationFilter"})
            texts = {name: getattr(given, field) for name, field in CORRELATION_FIELDS.items()}
            atom.add(element, {name: text for name, text in texts.items() if text is not None})
            _add_values(element, "Properties", given.properties)


def _add_sql(
    parent: Element, tag: str, kind: str, expression: str, parameters: tuple[Value, ...] = ()
) -> None:
    element = SubElement(parent, tag, {"i:type": kind})
    atom.add(element, {"SqlExpression": expression, "CompatibilityLevel": COMPATIBILITY_LEVEL})
    _add_values(element, "Parameters", parameters)


def _add_values(parent: Element, tag: str, values: tuple[Value, ...]) -> None:
    if not values:
        return
    pairs = SubElement(parent, tag)
    for value in values:
        pair = SubElement(pairs, "KeyValueOfstringanyType")
        SubElement(pair, "Key").text = value.name
        SubElement(pair, "Value", _value_attributes(value.type)).text = value.text


def _value_attributes(kind: ValueType) -> dict[str, str]:
    if kind == "null":
        return {"i:nil": "true"}
    # The JavaScript SDK depends on these very prefixes.
    return {
        "i:type": f"d6p1:{'base64Binary' if kind == 'binary' else kind}",
        "xmlns:d6p1": _SERIALIZATION if kind in ("duration", "guid") else _SCHEMA,
    }
