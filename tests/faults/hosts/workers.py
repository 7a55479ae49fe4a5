"""Workers with the client's default settings. Each is started once, and must carry on by itself."""

import threading

import queue_runtime as qr
from tests.faults.history import COMPLETE, Call
from tests.faults.real.clients import Native, native_url

WORKER_QUEUES = {"jobs": {}, "accounts": {"sessions": True}}


class Worker(Native):
    """As a receiver it runs a `qr.Worker`, whose receives and completions cannot be observed."""

    queues = sources = ("jobs",)
    with_sessions = ("accounts",)

    def connect(self, door):
        self.client = qr.sync.connect(native_url(door))
        self._started = self.history.now()
        self._worker = None

    def consume(self, queue):
        if self._worker is None:
            self._worker = qr.sync.Worker(self.client.queue(queue), self._handle, concurrency=2)
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def _run(self):
        try:
            self._worker.run()
        except Exception as error:
            self.history.surprises.append(f"a worker stopped with {error!r}")

    def _handle(self, message):
        (queue,) = self.sources
        call = self.history.finish(Call(self._started))
        delivery = self._delivery(call, queue, message, call)
        delivery.endings.append((COMPLETE, self.history.begin()))
        # The worker drops a delivery whose lock ran out before a handler was free.
        self.history.unheard[queue] += [Call(self._started)] * (message.delivery_count - 1)
        self.note([delivery])

    def close(self):
        if self._worker is not None:
            self._worker.stop()
            self._thread.join()
        super().close()


class SessionWorker(Worker):
    queues = sources = ("accounts",)
