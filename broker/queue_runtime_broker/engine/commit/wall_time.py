"""Callers speak the wall clock's time and the core its stream's. `skew` is the second minus the
first. Zero stands for "none" in both, and stays zero."""

from typing import Any, TypeVar

from msgspec.structs import replace

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.state.records import Entry

C = TypeVar("C", bound=cmd.Command[Any])

_TIMES: dict[type, tuple[str, ...]] = {
    cmd.NewMessage: ("scheduled_for", "enqueued_at"),
    cmd.MessageRef: ("locked_until",),
    Entry: ("enqueued_at", "due", "first_received_at"),
    cmd.HeldSession: ("locked_until",),
    cmd.SessionInfo: ("locked_until", "state_set_at"),
    cmd.Summary: ("oldest_enqueued_at", "created_at", "updated_at", "active_at", "time"),
}


def command_in_log_time(command: C, skew: int) -> C:
    if not (skew and isinstance(command, cmd.Send)):
        return command
    return replace(
        command, new_messages=[_shifted(new_message, skew) for new_message in command.new_messages]
    )


def reply_in_wall_time(command: cmd.Command[Any], reply: Any, skew: int) -> Any:
    # The entries of a `Front` come back in a `Take`, which compares them with the state's.
    if not (skew and reply) or isinstance(command, cmd.PeekNext):
        return reply
    if isinstance(command, (cmd.Renew, cmd.RenewSession)):
        return reply - skew
    if isinstance(reply, list):
        return [_shifted(item, -skew) for item in reply]
    return _shifted(reply, -skew)


def summary_in_wall_time(summary: cmd.Summary, skew: int) -> cmd.Summary:
    shifted: cmd.Summary = _shifted(summary, -skew) if skew else summary
    return shifted


def _shifted(value: Any, by: int) -> Any:
    names = _TIMES.get(type(value), ())
    changes = {name: max(1, time + by) for name in names if (time := getattr(value, name))}
    if isinstance(value, cmd.MessageRef):
        changes["entry"] = _shifted(value.entry, by)
    return replace(value, **changes) if changes else value
