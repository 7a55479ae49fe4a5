"""The outbox's refused rows, for an operator to look at, retry or delete."""

from queue_runtime_broker.store.outbox import Outbox, RefusedRow


class RefusedRows:
    def __init__(self, outbox: Outbox) -> None:
        self.page = outbox.list_refused
        self.retry = outbox.retry_refused
        self.delete = outbox.delete_refused

    async def get(self, row_id: int) -> RefusedRow | None:
        return next((r for r in await self.page(None, row_id - 1, 1) if r.id == row_id), None)
