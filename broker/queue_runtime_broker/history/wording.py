"""Describes an event in words, for the command line and the console."""

import json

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
    parts = [_detail(event, name) for name in event.details]
    if event.until is not None and event.type == "sent":
        parts.append(f"scheduled for {precise(event.until)}")
    elif event.until is not None:
        length = format_duration(max(0, (event.until - event.time).total_seconds()))
        parts.append(f"{'held back' if event.type == 'abandoned' else 'locked'} for {length}")
    return ", ".join(filter(None, parts))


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
