"""A call's way from admission to a durable commit. Start at `committer.py`."""
