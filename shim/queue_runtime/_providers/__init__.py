"""Providers: what each URL scheme connects to."""
