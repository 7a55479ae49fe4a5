"""Providers that wrap another provider and add one thing to it."""
