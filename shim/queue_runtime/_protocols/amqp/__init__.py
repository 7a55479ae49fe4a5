"""AMQP 1.0's type system and messages, which the broker and a migration both read and write."""
