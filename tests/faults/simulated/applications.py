"""A client that also uses transactions, and sends through the outbox."""

import asyncio
import json

from queue_runtime._model.arguments import Action
from queue_runtime._model.steps import SendStep, SettleStep, StateStep
from queue_runtime.errors import Unsupported
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.store.outbox import OUTBOX_LEVEL
from tests.faults import history as seen
from tests.faults.simulated.front_ends import FrontEndClient


class Application(FrontEndClient):
    def __init__(self, name, cluster, history, targets, transacting):
        super().__init__(name, cluster, history)
        self._targets = targets
        self._transacting = transacting

    # Transactions

    async def send_in_transaction(self):
        transaction = seen.Transaction(self._history.begin())
        await self._commit(transaction, self._sends(transaction, self._weather.choice((2, 3))))

    async def _settle(self, source, message, delivery, settlement):
        """As a step of a pipeline does: settle the input, send the output and note the progress."""
        weather, history = self._weather, self._history
        if weather.calm or not self._transacting or weather.random() < 0.5:
            await super()._settle(source, message, delivery, settlement)
            return
        transaction = seen.Transaction(call := history.begin())
        delivery.endings.append((settlement.action.value, call))
        if settlement.action is Action.COMPLETE:
            transaction.completed.append(delivery)
        others = [SettleStep(source, [message.receipt], settlement, [message])]
        if source.session and weather.random() < 0.5:
            value = f"v{len(history.state_writes)}"
            write = seen.StateAccess(call, source.queue, source.session.session_id, value)
            history.state_writes.append(write)
            transaction.state_writes.append(write)
            others.append(StateStep(source, value.encode()))
        steps = self._sends(transaction, 1)
        for step in others:
            steps.insert(weather.randint(0, len(steps)), step)
        await self._commit(transaction, steps)

    def _sends(self, transaction, count):
        steps = []
        for queue in self._weather.choices(list(self._targets), k=count):
            traits = self._targets[queue]
            messages, sends = self._compose(transaction.call, queue, **traits, counts=(1,))
            transaction.sends += sends
            steps.append(SendStep(queue, messages))
        return steps

    async def _commit(self, transaction, steps):
        def work(provider, request):
            return provider.transact(steps, request)

        self._history.transactions.append(transaction)
        too_early = self._cluster.database.format_level < cmd.Transaction.format_level
        results = await self.call(transaction.call, work, expected=Unsupported if too_early else ())
        for send, result in zip(transaction.sends, results, strict=True):
            send.duplicate = result.duplicate

    # The outbox

    async def send_through_outbox(self):
        """One SQL transaction. It stays open for a while, so that others commit later ids first."""
        weather, database = self._weather, self._cluster.database
        if database.format_level < OUTBOX_LEVEL:
            return
        call, queue = self._history.begin(), weather.choice(list(self._targets))
        messages, sends = self._compose(
            call, queue, sessions=self._targets[queue]["sessions"], timed=False
        )
        rows = []
        for message, send in zip(messages, sends, strict=True):
            send.through_outbox = True
            now = round(self._cluster.clocks[0].now() * 1000)
            fields = queue, send.body.encode(), send.message_id, now
            properties = json.dumps(message.properties) if message.properties else None
            rows.append(
                database.outbox.new_row(*fields, session_id=send.session, properties=properties)
            )
            await asyncio.sleep(weather.choice((0, weather.moment(), weather.delay() / 3)))
        if weather.random() < 0.25:
            self._history.finish(call, seen.REFUSED)
            return
        weather.struck["outbox rows committed out of id order"] += any(
            other.through_outbox and other.call.outcome == seen.OK
            for other in self._history.sends[self._history.sends.index(sends[-1]) :]
        )
        database.commit_outbox(rows)
        self._history.finish(call)
