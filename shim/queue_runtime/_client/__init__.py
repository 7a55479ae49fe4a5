"""The objects that a program calls: the client, queues, receivers and sessions."""
