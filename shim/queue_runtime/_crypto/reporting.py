"""The log lines and counters of encryption. They never contain a body or a key."""

import logging

from queue_runtime._crypto.config import PlaintextPolicy
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime.errors import QueueError
from queue_runtime.telemetry import metrics

log = logging.getLogger("queue_runtime.crypto")


class CryptoReporter:
    def __init__(self, provider: str, policy: PlaintextPolicy) -> None:
        self._provider = provider
        self._alert = policy is PlaintextPolicy.ALLOW_WITH_ALERT

    def plaintext(self, queue: str, what: str, name: str) -> None:
        if self._alert:
            self._count(queue, "PlaintextAllowed")
        level = logging.ERROR if self._alert else logging.WARNING
        extra = self._context("plaintext_allowed", queue)
        log.log(level, "%s %r in %s is not encrypted", what, name, queue, extra=extra)

    def refused(self, queue: str, message: ReceivedMessage, why: VerificationFailed) -> None:
        self._count(queue, why.reason)
        self._log_for_message(
            message, logging.ERROR, "message_refused", queue, f"is refused: {why}"
        )

    def not_redriven(self, queue: str, message: ReceivedMessage, why: VerificationFailed) -> None:
        text = f"stays in the dead letters: {why}"
        self._log_for_message(message, logging.WARNING, "not_redriven", queue, text)

    def not_replayed(self, queue: str, message: ReceivedMessage, why: VerificationFailed) -> None:
        text = f"is left out of the replay: {why}"
        self._log_for_message(message, logging.WARNING, "not_replayed", queue, text)

    def replayed_by_old_server(self, queue: str) -> None:
        log.warning(
            "this server is too old to let a replay of %s encrypt its messages again; "
            "if receivers dead-letter them as stale or replayed, redrive them by id",
            queue,
            extra=self._context("replayed_unchanged", queue),
        )

    def default_freshness(self, queue: str, max_message_age: float) -> None:
        log.warning(
            "by default, an encrypted message that has waited in %s for over %g s is "
            'dead-lettered as stale. Set freshness="enqueue" to let a backlog wait, or '
            'freshness="receive" to keep this (in the environment, QUEUE_RUNTIME_CRYPTO_FRESHNESS)',
            queue,
            max_message_age,
            extra=self._context("default_freshness", queue),
        )

    def outage(self, queue: str, error: QueueError) -> None:
        self._count(queue, type(error).__name__)

    def failed(self, queue: str, doing: str, error: QueueError) -> None:
        extra = self._context("crypto_step_failed", queue)
        log.warning("could not %s in %s: %s", doing, queue, error, extra=extra)

    def _log_for_message(
        self, message: ReceivedMessage, level: int, event: str, queue: str, text: str
    ) -> None:
        extra = self._context(event, queue) | {"message_id": message.message_id}
        log.log(level, "message %r in %s %s", message.message_id, queue, text, extra=extra)

    def _context(self, event: str, queue: str) -> dict[str, str]:
        return {"event": event, "provider": self._provider, "queue": queue}

    def _count(self, queue: str, what: str) -> None:
        metrics.by_provider[self._provider][queue].errors["unseal", what] += 1
