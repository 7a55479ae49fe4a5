"""`Worker`: runs a handler for each message of a queue."""
