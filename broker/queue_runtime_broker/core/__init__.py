"""Queue semantics as pure functions: no I/O, clock or randomness.

`decide(state, command, now)` says what happens, as events, and changes nothing. `evolve(state,
event, now)` is the only thing that changes a state, so a replay cannot disagree with a live run.
Before each command the caller applies `expire(state, now)` until nothing is due. If very many
deadlines lapse together it may decide commands in between. To those commands a lock or a schedule
lasts a little longer, and the caller must hold back a reply with a message whose TTL has run out.

Times and durations are integer milliseconds.
"""
