"""The parts of `queue_runtime.outbox`."""
