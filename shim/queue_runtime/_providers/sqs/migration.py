"""SQS as the source or the target of a migration."""

import re
from collections.abc import Iterator

from queue_runtime._model.arguments import Relay, Request
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, relayed_size
from queue_runtime._protocols.sqs import limits
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX, MAX_QUEUE_NAME_LENGTH, fifo_name
from queue_runtime._providers.migration import (
    IGNORE_REPEATS,
    USE_STATE,
    Caveat,
    CloudTraits,
    NoSurvey,
    QueueReader,
)
from queue_runtime._providers.sqs import capabilities, layout, sending
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.catalog import Catalog
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime._providers.sqs.queue_reader import SqsQueueReader


class _SqsTraits(CloudTraits):
    credential_selects_account = True
    # Even with `state`, a peek takes messages out of SQS.
    no_survey = NoSurvey(
        "SQS cannot show a message without receiving it",
        "SQS hides each for up to 15 minutes at a time: use --follow, or --wait 15m",
    )

    def allowed_name(self, name: str, sessions: bool, prefix: str) -> str:
        suffix = FIFO_SUFFIX if sessions else ""
        room = MAX_QUEUE_NAME_LENGTH - len(layout.dead_letter_name(prefix + suffix))
        stem = re.sub(r"[./]", "-", name.removesuffix(suffix))[:room]
        return stem + (suffix if name.endswith(suffix) else "")

    def canonical_name(self, name: str, sessions: bool, exists: bool) -> str:
        return fifo_name(name)


class DirectTraits(_SqsTraits):
    label = capabilities.DIRECT.provider
    keeps_order = False
    longest_delay_seconds = limits.LONGEST_DELAY_SECONDS

    def __init__(self, api: Api, catalog: Catalog, poller: Poller) -> None:
        self._api = api
        self._catalog = catalog
        self._poller = poller

    async def open_reader(self, queue: str) -> QueueReader:
        return await SqsQueueReader.open(self._api, self._catalog, self._poller, queue)

    def check_message(self, message: Message, relay: Relay, definition: QueueDefinition) -> None:
        # Encoding makes a message at most six times larger, so a small one always fits.
        if relayed_size(message) > limits.MESSAGE_BYTES // 8:
            # A delay is no reason to refuse: a migration waits until it can send the message.
            message.scheduled_for = None
            queue = layout.Queue(definition, url="", dead_letter_url="")
            sending.prepare(queue, message, (Request("", 0), 0), relay, now=0)

    def caveats(self, definition: QueueDefinition) -> Iterator[Caveat]:
        if definition.sessions:
            text = "SQS drops a repeat only if an interrupted run is resumed within 5 minutes"
        else:
            text = "a standard SQS queue drops no repeats, so a crash can leave second copies"
        yield Caveat("repeats", text, f"{IGNORE_REPEATS}, or {USE_STATE}")


class BrokerBackedTraits(_SqsTraits):
    label = capabilities.BROKER_BACKED.provider
    why_limit_is_fixed = "with `state`, that would take away the queue's redrive policy"

    def state_queue(self, queue: str) -> str:
        return layout.state_name(queue)
