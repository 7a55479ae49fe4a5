"""Encryption keys, and the stores that hold them."""
