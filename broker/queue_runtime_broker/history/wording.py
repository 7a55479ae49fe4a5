"""Describes an event in words, for the command line and the console."""

import json
from typing import Any

from queue_runtime._model.history import HistoryEvent
from queue_runtime_broker.history.times import precise
from queue_runtime_broker.quantities import format_duration


def actor(event: HistoryEvent) -> str:
    return ":".join(filter(None, (event.protocol, event.key))) or "broker"


def particulars(event: HistoryEvent) -> str:
    if event.type == "pruned":
        return "earlier events are no longer kept"
    if event.type == "configured":
        return " ".join(f"{name}={json.dumps(value)}" for name, value in event.details.items())
    if event.type == "transaction":
        return _transaction(event.details)
    parts = [_detail(event, name) for name in event.details]
    if event.until is not None and event.type == "sent":
        parts.append(f"scheduled for {precise(event.until)}")
    elif event.until is not None:
        length = format_duration(max(0, (event.until - event.time).total_seconds()))
        parts.append(f"{'held back' if event.type == 'abandoned' else 'locked'} for {length}")
    return ", ".join(filter(None, parts))


def _transaction(details: dict[str, Any]) -> str:
    parts = list(map(_part, details["parts"]))
    if hidden := details.get("parts_not_shown"):
        parts.append(f"{hidden:,} more not shown")
    return f"{details['id']}: {'; '.join(parts)}"


def _part(part: dict[str, Any]) -> str:
    if part["action"] == "set_state":
        return f"set the state of session {part['session_id']} in {part['queue']}"
    names = [each["message_id"] or f"#{each['sequence_number']}" for each in part["messages"]]
    if more := part["count"] - len(names):
        names.append(f"{more:,} more")
    where = "to" if part["action"] == "send" else "in"
    return f"{part['action'].replace('_', ' ')} {', '.join(names)} {where} {part['queue']}"


def _detail(event: HistoryEvent, name: str) -> str:
    value = event.details[name]
    match name:
        case "size":
            return "cleared" if value is None else f"{value:,} byte{'s' * (value != 1)}"
        case "delivery_count":
            return f"{value} deliveries used" if event.type == "sent" else f"delivery {value}"
        case "dead_letter":
            return "from the dead letters"
        case "ttl":
            return f"ttl {format_duration(value)}"
        case "reason" | "description":
            return str(value)
        case "properties":
            return f"set {json.dumps(value, ensure_ascii=False)}"
    return f"{name} {value}"
