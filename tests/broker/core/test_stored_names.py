"""Names that are in stored data. Renaming the code behind one must not change it."""

from typing import get_args

import msgspec

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.decisions.idempotency import slot_of
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.tokens import name_digest

EVENT_FIELDS = {
    "configured": "settings by",
    "deleted": "by",
    "touched": "by",
    "runs_enabled": "by",
    "sent": "first messages by",
    "keys_reset": "by",
    "suppressed": "sequences by",
    "locked": "sequences locks until counts by",
    "renewed": "sequences until by",
    "completed": "sequences by",
    "abandoned": "sequences until by",
    "lock_expired": "sequences by",
    "released": "sequences by",
    "deferred": "sequences by",
    "activated": "sequences by",
    "reprieved": "sequences ttl by",
    "amended": "sequences by",
    "dead_lettered": "sequences reason explained halts by",
    "redriven": "sequences by",
    "removed": "sequences cause to by",
    "erased": "sequences outbox_rows by",
    "session_erased": "session by",
    "session_accepted": "session lock until by",
    "session_renewed": "session until by",
    "session_closed": "session by",
    "session_expired": "session by",
    "session_state_set": "session number size by",
    "answered": "slot number values salt session repeated by",
    "transaction_committed": "sequences id parts by",
    "published": "sequences routed by",
    "subscription_set": "subscription by",
    "subscription_removed": "name by",
    "rule_set": "subscription rule by",
    "rule_removed": "subscription name by",
}
SENT_MESSAGE_FIELDS = [
    "size",
    "session",
    "ttl",
    "due",
    "keys",
    "enqueued_at",
    "deliveries",
    "inherits_ttl",
    "tenant",
    "rank",
]
SETTINGS = [
    "sessions",
    "lock_ms",
    "max_delivery_count",
    "ttl_ms",
    "dead_letter_on_expiry",
    "duplicate_window_ms",
    "max_message_bytes",
    "max_messages",
    "max_bytes",
    "dead_letter_on_receive",
    "forward_to",
    "forward_dead_letters_to",
    "auto_delete_ms",
    "send_enabled",
    "receive_enabled",
    "protocol_data",
    "is_topic",
    "topic",
    "halt_sessions",
]
SNAPSHOT_PARTS = [
    "messages",
    "dead",
    "lines",
    "timers",
    "session_keys",
    "members",
    "turns",
    "keys",
    "key_expiry",
    "answer_expiry",
    "tenant_ranks",
    "tenants_by_rank",
    "tenants_scheduled",
    "halting_dead_letters",
    "halted_sessions",
    "sessions",
    "answers",
    "reasons",
    "subscriptions",
    "rules",
    "tenant_marks",
    "followers",
]


def stored_fields(struct):
    return [field.encode_name for field in msgspec.structs.fields(struct)]


def test_events_keep_their_tags_and_fields():
    found = {
        event.__struct_config__.tag: " ".join(stored_fields(event))
        for event in get_args(ev.AnyEvent)
    }
    assert found == EVENT_FIELDS
    assert stored_fields(ev.SentMessage) == SENT_MESSAGE_FIELDS


def test_settings_keep_their_fields():
    assert stored_fields(Settings) == SETTINGS


def test_snapshots_keep_their_parts():
    state = QueueState()
    assert [*state.tables(), *state.maps()] == SNAPSHOT_PARTS


def test_request_slots_keep_their_digests():
    for name, command in {
        "Send": cmd.Send,
        "CancelScheduled": cmd.CancelScheduled,
        "Receive": cmd.Receive,
        "Settle": cmd.Settle,
        "AcceptSession": cmd.AcceptSession,
        "SetSessionState": cmd.SetSessionState,
        "Transaction": cmd.Transaction,
    }.items():
        assert slot_of(command, "native:dev", "s") == name_digest(f"{name} native:dev", "s")
