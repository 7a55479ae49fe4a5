"""The control link, on which a client declares and discharges transactions."""

from typing import Any

from queue_runtime._protocols.amqp.composite import typed
from queue_runtime.errors import InvalidArgument, Unsupported
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.link import Arrived, IncomingLink
from queue_runtime_broker.frontends.servicebus.errors import amqp_error
from queue_runtime_broker.frontends.servicebus.link_handler import LinkHandler
from queue_runtime_broker.frontends.servicebus.requests import request_in, value_of
from queue_runtime_broker.frontends.servicebus.transactions import Transaction

_CREDIT = 1_000
_COMMAND_BYTES = 4 * 1024


class CoordinatorLink(LinkHandler[IncomingLink]):
    """It needs no token, since .NET declares before it puts one. Each step needs its own right."""

    async def serve(self) -> None:
        self.link.accept(credit=_CREDIT, max_message_bytes=_COMMAND_BYTES)
        self.log("attach")

    def on_ended(self) -> None:
        self.peer.transactions.roll_back_all(self.link)

    def on_arrived(self, arrived: Arrived) -> None:
        try:
            self._perform(arrived, typed(value_of(request_in(arrived))))
        except Exception as error:
            self._refuse(arrived, "control", error)

    def _perform(self, arrived: Arrived, command: Any) -> None:
        transactions = self.peer.transactions
        if isinstance(command, p.Declare):
            if command.global_id is not None:
                raise Unsupported("distributed transactions are not implemented")
            self.transport.spawn_request(self._declare(arrived))
        elif not isinstance(command, p.Discharge):
            raise InvalidArgument("a coordinator takes declare and discharge")
        elif transaction := transactions.discharge(command):
            self.transport.spawn_request(self._commit(arrived, transaction))
        else:
            self.link.settle(arrived, p.Accepted())
            self.log("rollback")

    async def _declare(self, arrived: Arrived) -> None:
        """The level is checked here and not on attaching, since some clients attach a control link
        before they receive, whether or not they will use it."""
        try:
            store = self.peer.context.engine.store
            await store.require_level(cmd.Transaction.format_level, "transactions")
            if not self.link.ended:
                self.link.settle(arrived, p.Declared(self.peer.transactions.declare(self.link)))
                self.log("declare")
        except Exception as error:
            self._refuse(arrived, "control", error)

    async def _commit(self, arrived: Arrived, transaction: Transaction) -> None:
        try:
            await transaction.commit(self.redacted)
        except Exception as error:
            self._refuse(arrived, "commit", error)
        else:
            self.link.settle(arrived, p.Accepted())
            self.log("commit")

    def _refuse(self, arrived: Arrived, operation: str, error: Exception) -> None:
        refusal = amqp_error(error)
        self.link.reject(arrived, refusal)
        self.log(operation, refusal)
