"""Reaching PostgreSQL by URL, for the broker's store and the nonce store alike."""
