"""Reads a queue's log: its events, its state at a past time, and replay of completed messages.

Reads go straight to the store, so they load no queue into the engine and delay no commit.
"""
