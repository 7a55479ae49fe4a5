"""The HTTP API's route for transactions."""

from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.failures import abandoning
from queue_runtime._model.steps import CancelStep, SendStep, SettleStep, StateStep, Step
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.native import shapes
from queue_runtime_broker.frontends.native.routing import HttpCall, route


class SendTo(shapes.SendBatch):
    queue: str

    def step(self, name: str) -> Step:
        return SendStep(self.queue, self.checked_messages())


class CancelIn(shapes.Arguments):
    queue: str
    sequence_numbers: list[int]

    def step(self, name: str) -> Step:
        return CancelStep(self.queue, self.sequence_numbers)


class SettleIn(shapes.Settle, kw_only=True):
    """Give `receipt` for one message, or `receipts` for several."""

    queue: str

    def settlement(self, action: Action) -> Settlement:
        return Settlement(action)

    def step(self, name: str) -> Step:
        settlement = self.settlement(Action(name))
        return SettleStep(self.source(self.queue), self.all_receipts(), settlement)


class AbandonIn(SettleIn, kw_only=True):
    delay: float = 0
    reason: str | None = None

    def settlement(self, action: Action) -> Settlement:
        return abandoning(self.delay, self.reason)


class DeadLetterIn(SettleIn, kw_only=True):
    reason: str
    description: str | None = None

    def settlement(self, action: Action) -> Settlement:
        return Settlement(action, 0, self.reason, self.description)


class SetStateIn(shapes.SetState, kw_only=True):
    queue: str

    def step(self, name: str) -> Step:
        return StateStep(self.source(self.queue), self.new_state())


class TransactionStep(shapes.Arguments):
    """Give exactly one of these."""

    send: SendTo | None = None
    cancel_scheduled: CancelIn | None = None
    complete: SettleIn | None = None
    abandon: AbandonIn | None = None
    release: SettleIn | None = None
    defer: SettleIn | None = None
    dead_letter: DeadLetterIn | None = None
    set_state: SetStateIn | None = None

    def step(self) -> Step:
        given = [name for name in self.__struct_fields__ if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidArgument(f"give exactly one of {', '.join(self.__struct_fields__)}")
        step: Step = getattr(self, given[0]).step(given[0])
        return step


class Transaction(shapes.Arguments):
    steps: list[TransactionStep]


@route("POST", "/v1/transactions", takes_bodies=True, idempotency_key=True)
async def transact(call: HttpCall, transaction: Transaction) -> shapes.SendResults:
    """Take every step, or none. Each needs the right that it would need by itself."""
    steps = []
    for index, given in enumerate(transaction.steps):
        try:
            steps.append(given.step())
        except InvalidArgument as error:
            raise InvalidArgument(f"steps[{index}]: {error}") from None
    sent = [message for step in steps if isinstance(step, SendStep) for message in step.messages]
    return shapes.SendResults(await call.broker.transact(steps, call.request_to_send(sent)))
