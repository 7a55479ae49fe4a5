"""What the forms call their fields, and refusals reworded to use those labels."""

import re

LABELS = {
    "halt_sessions": "Halt sessions at a dead letter",
    "lock_duration": "Lock duration",
    "max_delivery_count": "Most deliveries",
    "ttl": "Time to live",
    "duplicate_window": "Duplicate window",
    "dead_letter_on_expiry": "Dead-letter expired messages",
    "max_message_bytes": "Largest message",
    "max_messages": "Most messages",
    "max_bytes": "Total size",
    "message_id": "Message id",
    "session_id": "Session id",
    "content_type": "Content type",
    "subject": "Subject",
    "correlation_id": "Correlation id",
    "properties": "Properties",
    "delay": "Delay",
}

# Quoted text is the user's own. A name that is also a plain word counts only at the start.
_NAME = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|^[a-z]+\b|\b[a-z]+(?:_[a-z]+)+\b""")


def reworded(refusal: str) -> tuple[str | None, str]:
    """The first field that the text names, and the text with labels in place of names."""
    named = next((name for name in _NAME.findall(refusal) if name in LABELS), None)
    return named, _NAME.sub(lambda m: f"“{LABELS[m[0]]}”" if m[0] in LABELS else m[0], refusal)
