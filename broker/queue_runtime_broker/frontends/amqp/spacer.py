"""A link of our own whose empty messages keep other deliveries' ids from being consecutive.

When the JavaScript library rhea settles two consecutive deliveries in one tick, it writes a single
disposition with the first one's outcome, so an abandoned message can be completed. It never joins
ids that have a gap between them, but it also refuses an id that was skipped. So each gap is filled
with a settled message on this link, which rhea accepts, gives credit to and ignores.
"""

from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.link import LinkOwner, OutgoingLink

NAME = "queue-runtime-spacer"
_EMPTY_MESSAGE = b"\x00\x53\x77\x40"


class Spacer(OutgoingLink):
    def __init__(self, session: LinkOwner, handle: int) -> None:
        """Attach as if the peer had asked for the link. Its own attach then completes the pair."""
        request = p.Attach(NAME, handle, p.RECEIVER, p.SEND_SETTLED, 0, p.Source(), p.Target())
        super().__init__(session, request)
        self.accept()

    def fill_gap(self) -> None:
        self.send(b"", _EMPTY_MESSAGE)
