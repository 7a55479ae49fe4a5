"""Detecting replayed messages by their nonces."""
