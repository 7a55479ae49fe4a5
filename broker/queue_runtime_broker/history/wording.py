"""Describes an event in words, for the command line and the console."""

import json
from typing import Any

from queue_runtime._model.history import HistoryEvent
from queue_runtime._model.routes import Route
from queue_runtime_broker.engine import names
from queue_runtime_broker.quantities import format_duration
from queue_runtime_broker.times import precise


def actor(event: HistoryEvent) -> str:
    return ":".join(filter(None, (event.protocol, event.key))) or "broker"


def particulars(event: HistoryEvent) -> str:
    if event.type == "pruned":
        return "earlier events are no longer kept"
    if event.type == "configured":
        return " ".join(f"{name}={json.dumps(value)}" for name, value in event.details.items())
    if event.type == "transaction":
        return _transaction(event.details)
    if event.type == "published":
        return "; ".join(route_lines(event))
    parts = [_detail(event, name) for name in event.details]
    if event.until is not None and event.type == "sent":
        parts.append(f"scheduled for {precise(event.until)}")
    elif event.until is not None:
        length = format_duration(max(0, (event.until - event.time).total_seconds()))
        parts.append(f"{'held back' if event.type == 'abandoned' else 'locked'} for {length}")
    return ", ".join(filter(None, parts))


def route_lines(event: HistoryEvent) -> list[str]:
    """One line for each subscription of a `published` event."""
    routes = [Route(**route) for route in event.details["routes"]]
    lines = [f"{who(route)}: {why(route)}{_where(route)}" for route in routes]
    if hidden := event.details.get("routes_not_shown"):
        lines.append(f"{hidden:,} more not shown")
    return lines or ["no subscription took it"]


def who(route: Route) -> str:
    queue = route.subscribed_queue
    return route.subscription if queue is None else f"{route.subscription} (queue {queue})"


def why(route: Route) -> str:
    rules = ", ".join(
        f"{name} ({route.filters[name]})" if name in route.filters else name
        for name in route.rules or route.filters
    )
    if route.outcome == "no_match":
        return f"no rule matched; tried {rules}" if rules else "it has no rules"
    if route.outcome == "failed":
        return f"failed at {rules}" + (f": {route.error}" if route.error else "")
    return f"matched {rules}"


def _where(route: Route) -> str:
    if route.queue is None:
        return ", copy dropped" if route.outcome == "failed" else ""
    number = "(since deleted)" if route.sequence_number is None else f"#{route.sequence_number}"
    return f", copy in {route.queue} {number}"


def _transaction(details: dict[str, Any]) -> str:
    parts = list(map(_part, details["parts"]))
    if hidden := details.get("parts_not_shown"):
        parts.append(f"{hidden:,} more not shown")
    return f"{details['id']}: {'; '.join(parts)}"


def _part(part: dict[str, Any]) -> str:
    if part["action"] == "set_state":
        return f"set the state of session {part['session_id']} in {part['queue']}"
    ids = [each["message_id"] or f"#{each['sequence_number']}" for each in part["messages"]]
    if more := part["count"] - len(ids):
        ids.append(f"{more:,} more")
    place = part["queue"]
    if names.is_topic(place):
        place = f"topic {names.without_topic_prefix(place)}"
    where = "to" if part["action"] == "send" else "in"
    return f"{part['action'].replace('_', ' ')} {', '.join(ids)} {where} {place}"


def _detail(event: HistoryEvent, name: str) -> str:
    value = event.details[name]
    match name:
        case "size":
            return "cleared" if value is None else f"{value:,} byte{'s' * (value != 1)}"
        case "delivery_count":
            return f"{value} deliveries used" if event.type == "sent" else f"delivery {value}"
        case "dead_letter":
            return "from the dead letters"
        case "halts_session":
            return "halts its session"
        case "outbox_rows":
            return f"{value:,} in the outbox"
        case "ttl":
            return f"ttl {format_duration(value)}"
        case "reason" | "description":
            return str(value)
        case "source":
            rules = ", ".join(value["rules"])
            return f"from topic {value['topic']} #{value['sequence_number']} by rule {rules}"
        case "action" if value is None:
            return ""
        case "to" if names.is_topic(value):
            return f"to topic {names.without_topic_prefix(value)}"
        case "properties":
            return f"set {json.dumps(value, ensure_ascii=False)}"
    return f"{name} {value}"
