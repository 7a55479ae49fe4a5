"""When to try a failed call again, and when to stop calling."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from queue_runtime._model import validation
from queue_runtime._model.validation import Duration
from queue_runtime.errors import CircuitOpen, InvalidArgument

log = logging.getLogger("queue_runtime.client")

Backoff = Literal["exponential", "linear"] | Callable[[int], Duration]

_MOST = 1_000_000
_MOST_DOUBLINGS = 60


@dataclass(frozen=True, slots=True, init=False)
class RetryPolicy:
    """How often, and how soon, to repeat a call that found the provider away or overloaded.

    `backoff` is "exponential", "linear", or a function from the number of failures so far to a
    delay. `jitter` is the largest share of a delay that is taken off at random; True is a half.
    """

    max_attempts: int
    backoff: Backoff
    initial_delay: float
    max_delay: float
    jitter: float

    def __init__(
        self,
        *,
        max_attempts: int = 4,
        backoff: Backoff = "exponential",
        initial_delay: Duration = 0.2,
        max_delay: Duration = 30,
        jitter: float = 0.5,
    ) -> None:
        if backoff not in ("exponential", "linear") and not callable(backoff):
            raise InvalidArgument(
                f"backoff must be 'exponential', 'linear' or a function, not {backoff!r}"
            )
        if not isinstance(jitter, int | float) or not 0 <= jitter <= 1:
            raise InvalidArgument(f"jitter must be from 0 to 1, not {jitter!r}")
        keep = object.__setattr__
        keep(self, "max_attempts", validation.whole_number("max_attempts", max_attempts, 1, _MOST))
        keep(self, "backoff", backoff)
        keep(self, "initial_delay", validation.seconds("initial_delay", initial_delay))
        keep(self, "max_delay", validation.seconds("max_delay", max_delay))
        keep(self, "jitter", 0.5 if jitter is True else float(jitter))

    def delay(self, failures: int) -> float:
        """Seconds to wait after that many failures in a row."""
        if callable(self.backoff):
            delay = validation.seconds("the result of backoff", self.backoff(failures))
        elif self.backoff == "linear":
            delay = self.initial_delay * failures
        else:
            delay = self.initial_delay * 2 ** min(failures - 1, _MOST_DOUBLINGS)
        return min(delay, self.max_delay) * (1 - self.jitter * random.random())


@dataclass(frozen=True, slots=True, init=False)
class CircuitBreaker:
    """Refuse calls for `timeout` once `failure_threshold` in a row have used up their retries.

    After that, calls are tried one at a time until `success_threshold` in a row succeed. These
    are settings only: each client keeps its own state, which `client.health()` reports.
    """

    failure_threshold: int
    success_threshold: int
    timeout: float

    def __init__(
        self, *, failure_threshold: int = 5, success_threshold: int = 2, timeout: Duration = 5
    ) -> None:
        for name, count in (
            ("failure_threshold", failure_threshold),
            ("success_threshold", success_threshold),
        ):
            object.__setattr__(self, name, validation.whole_number(name, count, 1, _MOST))
        object.__setattr__(self, "timeout", validation.seconds("timeout", timeout))


class CircuitState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


class Circuit:
    """One client's breaker. With no settings it never opens."""

    def __init__(
        self,
        settings: CircuitBreaker | None,
        provider: str,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.closed = True
        self.failures = 0
        self._settings = settings
        self._provider = provider
        self._now = now
        self._open_until = 0.0
        self._successes = 0
        self._on_trial = False
        self._cause = ""

    @property
    def state(self) -> CircuitState:
        if self.closed:
            return CircuitState.CLOSED
        return CircuitState.OPEN if self._now() < self._open_until else CircuitState.HALF_OPEN

    def record_failure(self, error: Exception) -> None:
        self.failures += 1
        if self.closed and self._settings and self.failures >= self._settings.failure_threshold:
            self._open(error)

    def begin_trial(self) -> None:
        """Admit one call through a breaker that is not closed, or raise `CircuitOpen`."""
        left = self._open_until - self._now()
        if left > 0 or self._on_trial:
            when = f"in {left:.1f} s" if left > 0 else "now"
            raise CircuitOpen(
                f"the circuit breaker is open, and tries {self._provider} again {when}; "
                f"the last failure was: {self._cause}"
            )
        self._on_trial = True

    def trial_succeeded(self) -> None:
        assert self._settings is not None
        self._on_trial = False
        self._successes += 1
        if self._successes >= self._settings.success_threshold:
            self.closed = True
            self.failures = 0
            log.info(
                "the circuit breaker closed",
                extra={"event": "circuit_closed", "provider": self._provider},
            )

    def trial_failed(self, error: Exception) -> None:
        self._on_trial = False
        self.failures += 1
        self._open(error)

    def trial_cancelled(self) -> None:
        self._on_trial = False

    def _open(self, error: Exception) -> None:
        assert self._settings is not None
        self.closed = False
        self._successes = 0
        self._cause = str(error)
        self._open_until = self._now() + self._settings.timeout
        log.warning(
            "the circuit breaker is open for %g s: %s",
            self._settings.timeout,
            error,
            extra={"event": "circuit_opened", "provider": self._provider},
        )
