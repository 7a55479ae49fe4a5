"""The listening side of AMQP 1.0, with no I/O and no knowledge of any broker's dialect.

`performatives` and `frames` are the wire units, and `connection`, `session` and `link` the state
machines. The type system and messages are in the shim's `_protocols/amqp`.
"""
