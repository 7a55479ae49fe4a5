"""Replay with encryption. Authentic messages are encrypted again, which resets their age.

The broker has no keys, so it only chooses each batch, in a dry run. The client sends the copies.
"""

from dataclasses import dataclass, replace

from queue_runtime._crypto.encrypt import Encryptor, with_body
from queue_runtime._crypto.errors import VerificationFailed
from queue_runtime._crypto.reporting import CryptoReporter
from queue_runtime._crypto.verify import Verification, Verifier
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._model.arguments import Relay
from queue_runtime._model.history import ReplayQuery, ReplayStep
from queue_runtime._model.messages import Message, new_message_id
from queue_runtime._providers.protocol import Provider

# A relay is what gets a copy past duplicate detection. Its own key need not be kept for long,
# because a retried send is known by its request.
_RELAY_WINDOW = 1


@dataclass(frozen=True, slots=True)
class EncryptedReplay:
    provider: Provider
    encryptor: Encryptor
    verifier: Verifier
    requests: RequestPool
    reporter: CryptoReporter

    async def step(self, queue: str, query: ReplayQuery) -> ReplayStep:
        if query.cursor is None:
            return await self.provider.replay(queue, query)
        step = await self.provider.replay(queue, replace(query, dry_run=True))
        if not step.still_encrypted:
            if step.still_encrypted is None and step.messages:
                self.reporter.replayed_by_old_server(queue)
            return step if query.dry_run else await self.provider.replay(queue, query)

        authentic = await self._authentic(queue, [each.sequence_number for each in step.messages])
        if authentic and not query.dry_run:
            copies = [await self._copy(result) for result in authentic]
            relays = [Relay(f"replay-{new_message_id()}", _RELAY_WINDOW) for _ in copies]
            with self.requests.borrow() as request:
                await self.provider.send(query.to or queue, copies, request, relays)
        numbers = {result.stored.sequence_number for result in authentic}
        sent = [each for each in step.messages if each.sequence_number in numbers]
        return replace(step, messages=sent, still_encrypted=0)

    async def _authentic(self, queue: str, numbers: list[int]) -> list[Verification]:
        results = await self.verifier.verify(await self.provider.read_sent(queue, numbers))
        for result in results:
            if isinstance(result.problem, VerificationFailed):
                self.reporter.not_replayed(queue, result.stored, result.problem)
            elif result.problem:
                raise result.problem
        return [result for result in results if result.problem is None]

    async def _copy(self, result: Verification) -> Message:
        copy = with_body(result.stored, result.body)
        # Plaintext stays plaintext, as in a redrive.
        return (await self.encryptor.encrypt([copy]))[0] if result.header else copy
