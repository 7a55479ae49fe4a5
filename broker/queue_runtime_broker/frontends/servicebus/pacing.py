"""When a session's next messages may be sent, so that none overtakes one that is released.

The Python SDK grants credit at the start of each receive call, and leaves the unused part in
place. Between calls it reads its socket only to await a reply or to keep the connection alive, and
it releases every message that it then finds. If message 5 is ahead of a reply on the wire and 6 is
behind it, 5 is released and the next call returns 6. The JavaScript SDK drains its credit instead.

So a client that settles or makes a request is taken to be between calls until it next grants
credit. Meanwhile it is sent nothing while its newest delivery awaits an outcome. A client that
prefetches looks the same, and may want more before it settles, so every pause has an end.
"""

import math

from queue_runtime._model.limits import MAX_BATCH_MESSAGES

# The SDK looks at its socket every 5 to 6 seconds, so a message that is not released within
# this many pauses has reached the application.
_PAUSES_UNTIL_KEPT = 10


class Pacing:
    def __init__(self, pause_seconds: float) -> None:
        self._pause_seconds = pause_seconds
        self._between_calls = False
        self._releasing = False
        self._newest: bytes | None = None
        """The tag of the last delivery, until its outcome or new credit arrives."""
        self._active_at = -math.inf

    @property
    def resumes_at(self) -> float:
        """Nothing may be sent before this time."""
        if self._releasing:
            pauses = 1 if self._newest is None else _PAUSES_UNTIL_KEPT
            return self._active_at + pauses * self._pause_seconds
        if self._between_calls and self._newest is not None:
            return self._active_at + self._pause_seconds
        return -math.inf

    @property
    def max_messages(self) -> int:
        """One while the client is releasing, or a call that began mid-batch would skip some."""
        return 1 if self._releasing else MAX_BATCH_MESSAGES

    def on_credit(self) -> None:
        """A receive call has started, so the client keeps the messages that it reads next."""
        self._between_calls = self._releasing = False
        self._newest = None

    def on_sent(self, tag: bytes, now: float) -> None:
        self._newest, self._active_at = tag, now

    def on_exchange(self, now: float) -> None:
        """The client asked for something other than messages, and will read up to the reply."""
        self._between_calls, self._active_at = True, now

    def on_answered(self, now: float) -> None:
        self._active_at = now

    def on_outcome(self, tag: bytes, now: float, *, released: bool) -> None:
        self.on_exchange(now)
        if tag == self._newest:
            self._newest, self._releasing = None, released
        elif released:
            self._releasing = True
