"""End-to-end encryption of message bodies and session state."""
