"""One client API for the queue-runtime broker, Azure Service Bus and AWS SQS.

Only the names in `__all__` are public. Each is imported on first use, because the command line
and the pytest plugin import this package whether or not they need it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from queue_runtime import migration as migration
    from queue_runtime import strategies as strategies
    from queue_runtime import sync as sync
    from queue_runtime import telemetry as telemetry
    from queue_runtime._client.client import Client as Client
    from queue_runtime._client.connect import connect as connect
    from queue_runtime._client.health import Health as Health
    from queue_runtime._client.health import QueueHealth as QueueHealth
    from queue_runtime._client.health import Resources as Resources
    from queue_runtime._client.queue import Queue as Queue
    from queue_runtime._client.receivers import DeadLetters as DeadLetters
    from queue_runtime._client.receivers import Receiver as Receiver
    from queue_runtime._client.receivers import Session as Session
    from queue_runtime._crypto.cipher import CryptoProvider as CryptoProvider
    from queue_runtime._crypto.config import CryptoConfig as CryptoConfig
    from queue_runtime._crypto.config import PlaintextPolicy as PlaintextPolicy
    from queue_runtime._crypto.errors import KeyStoreUnavailable as KeyStoreUnavailable
    from queue_runtime._crypto.errors import NonceStoreUnavailable as NonceStoreUnavailable
    from queue_runtime._crypto.errors import VerificationFailed as VerificationFailed
    from queue_runtime._crypto.keys.file import FileKeyProvider as FileKeyProvider
    from queue_runtime._crypto.keys.key_set import InMemoryKeyProvider as InMemoryKeyProvider
    from queue_runtime._crypto.keys.key_set import Key as Key
    from queue_runtime._crypto.keys.key_set import KeyProvider as KeyProvider
    from queue_runtime._crypto.keys.key_set import KeySet as KeySet
    from queue_runtime._crypto.keys.key_vault import KeyVaultKeyProvider as KeyVaultKeyProvider
    from queue_runtime._crypto.keys.secrets_manager import (
        SecretsManagerKeyProvider as SecretsManagerKeyProvider,
    )
    from queue_runtime._middleware.resilience import CircuitBreaker as CircuitBreaker
    from queue_runtime._middleware.resilience import CircuitState as CircuitState
    from queue_runtime._middleware.resilience import RetryPolicy as RetryPolicy
    from queue_runtime._model.capabilities import Capabilities as Capabilities
    from queue_runtime._model.capabilities import Support as Support
    from queue_runtime._model.definitions import QueueDefinition as QueueDefinition
    from queue_runtime._model.definitions import QueueStats as QueueStats
    from queue_runtime._model.history import HistoryEvent as HistoryEvent
    from queue_runtime._model.history import HistoryPage as HistoryPage
    from queue_runtime._model.history import PastQueue as PastQueue
    from queue_runtime._model.history import ReplayStep as ReplayStep
    from queue_runtime._model.messages import Message as Message
    from queue_runtime._model.messages import ReceivedMessage as ReceivedMessage
    from queue_runtime._model.messages import SendResult as SendResult
    from queue_runtime._worker.context import Context as Context
    from queue_runtime._worker.context import Reject as Reject
    from queue_runtime._worker.worker import Worker as Worker
    from queue_runtime.errors import BatchFailed as BatchFailed
    from queue_runtime.errors import CircuitOpen as CircuitOpen
    from queue_runtime.errors import ConnectionFailed as ConnectionFailed
    from queue_runtime.errors import DataDamaged as DataDamaged
    from queue_runtime.errors import InvalidArgument as InvalidArgument
    from queue_runtime.errors import LockLost as LockLost
    from queue_runtime.errors import MessageNotFound as MessageNotFound
    from queue_runtime.errors import MessageTooLarge as MessageTooLarge
    from queue_runtime.errors import OutcomeUnknown as OutcomeUnknown
    from queue_runtime.errors import PermanentError as PermanentError
    from queue_runtime.errors import QueueDisabled as QueueDisabled
    from queue_runtime.errors import QueueError as QueueError
    from queue_runtime.errors import QueueExists as QueueExists
    from queue_runtime.errors import QueueFull as QueueFull
    from queue_runtime.errors import QueueNotFound as QueueNotFound
    from queue_runtime.errors import SessionLocked as SessionLocked
    from queue_runtime.errors import SessionLockLost as SessionLockLost
    from queue_runtime.errors import StorageError as StorageError
    from queue_runtime.errors import Throttled as Throttled
    from queue_runtime.errors import TransientError as TransientError
    from queue_runtime.errors import Unauthorized as Unauthorized
    from queue_runtime.errors import Unsupported as Unsupported

_MODULES = ("migration", "strategies", "sync", "telemetry")
_NAMES = {
    "_model.capabilities": ["Capabilities", "Support"],
    "_client.client": ["Client"],
    "_client.connect": ["connect"],
    "_crypto.cipher": ["CryptoProvider"],
    "_crypto.config": ["CryptoConfig", "PlaintextPolicy"],
    "_crypto.errors": ["KeyStoreUnavailable", "NonceStoreUnavailable", "VerificationFailed"],
    "_crypto.keys.file": ["FileKeyProvider"],
    "_crypto.keys.key_vault": ["KeyVaultKeyProvider"],
    "_crypto.keys.key_set": ["InMemoryKeyProvider", "Key", "KeyProvider", "KeySet"],
    "_crypto.keys.secrets_manager": ["SecretsManagerKeyProvider"],
    "_model.definitions": ["QueueDefinition", "QueueStats"],
    "errors": [
        "BatchFailed",
        "CircuitOpen",
        "ConnectionFailed",
        "DataDamaged",
        "InvalidArgument",
        "LockLost",
        "MessageNotFound",
        "MessageTooLarge",
        "OutcomeUnknown",
        "PermanentError",
        "QueueDisabled",
        "QueueError",
        "QueueExists",
        "QueueFull",
        "QueueNotFound",
        "SessionLocked",
        "SessionLockLost",
        "StorageError",
        "Throttled",
        "TransientError",
        "Unauthorized",
        "Unsupported",
    ],
    "_client.health": ["Health", "QueueHealth", "Resources"],
    "_model.history": ["HistoryEvent", "HistoryPage", "PastQueue", "ReplayStep"],
    "_model.messages": ["Message", "ReceivedMessage", "SendResult"],
    "_client.queue": ["Queue"],
    "_client.receivers": ["DeadLetters", "Receiver", "Session"],
    "_middleware.resilience": ["CircuitBreaker", "CircuitState", "RetryPolicy"],
    "_worker.context": ["Context", "Reject"],
    "_worker.worker": ["Worker"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted([*_HOMES, *_MODULES])


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker that saw this would accept every misspelt name.

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value
