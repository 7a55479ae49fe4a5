"""The settings that turn encryption on."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, Literal, Self

from queue_runtime._crypto.cipher import AesGcm, CryptoProvider
from queue_runtime._crypto.keys.key_set import KeyProvider
from queue_runtime._crypto.nonces.store import MemoryNonceStore, NonceStore
from queue_runtime._model import validation
from queue_runtime._model.validation import MILLISECOND, Duration
from queue_runtime._support.database_urls import with_plain_scheme
from queue_runtime._support.environment import own_variables
from queue_runtime.errors import InvalidArgument

KEYS_VARIABLE = "QUEUE_RUNTIME_CRYPTO_KEYS"

_DATABASE_URLS = ("sqlite:///", "postgresql://", "postgres://")
_FLAGS = {"true": True, "yes": True, "on": True, "1": True} | dict.fromkeys(
    ("false", "no", "off", "0"), False
)

DEFAULT_MAX_MESSAGE_AGE = 300


class PlaintextPolicy(StrEnum):
    """What a receiver does with a message that is not encrypted."""

    ALLOW = "allow"
    ALLOW_WITH_ALERT = "allow_with_alert"
    REJECT = "reject"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        # "AllowWithAlert" and "allow-with-alert" name the same policy.
        letters = str(value).lower().replace("-", "").replace("_", "")
        return next((policy for policy in cls if policy.replace("_", "") == letters), None)


class CryptoConfig:
    """How a client encrypts what it sends and checks what it receives.

    `freshness` says when a message's age is taken: as it is received (the default), or as the
    provider accepted it (`"enqueue"`), which lets a backlog wait. `track_nonces` is True to
    remember nonces in this process, or the URL of a database that all consumers share.
    """

    def __init__(
        self,
        key_provider: KeyProvider,
        plaintext_policy: PlaintextPolicy | str = PlaintextPolicy.ALLOW,
        max_message_age: Duration = DEFAULT_MAX_MESSAGE_AGE,
        validate_freshness: bool = True,
        freshness: Literal["receive", "enqueue"] | None = None,
        track_nonces: bool | str = False,
        *,
        nonce_ttl: Duration | None = None,
        max_nonces: int = 1_000_000,
        key_cache_ttl: Duration = 60,
        crypto_provider: CryptoProvider | None = None,
    ) -> None:
        if not isinstance(key_provider, KeyProvider):
            raise InvalidArgument(
                "key_provider must be a key provider, such as InMemoryKeyProvider or "
                f"FileKeyProvider, not {type(key_provider).__name__}"
            )
        if freshness not in (None, "receive", "enqueue"):
            raise InvalidArgument(f"freshness must be 'receive' or 'enqueue', not {freshness!r}")
        self.key_provider = key_provider
        self.plaintext_policy = _checked_policy(plaintext_policy)
        self.max_message_age = validation.seconds("max_message_age", max_message_age, MILLISECOND)
        self.validate_freshness = validation.flag("validate_freshness", validate_freshness)
        self.freshness = freshness or "receive"
        self._owes_freshness_warning = (
            freshness is None
            and self.validate_freshness
            and self.max_message_age == DEFAULT_MAX_MESSAGE_AGE
        )
        self.track_nonces = _checked_tracking(track_nonces)
        self.nonce_ttl = self._checked_nonce_ttl(nonce_ttl)
        self.key_cache_ttl = validation.seconds("key_cache_ttl", key_cache_ttl)
        self.crypto_provider = _checked_cipher(crypto_provider)
        self._nonces = MemoryNonceStore(validation.whole_number("max_nonces", max_nonces, 1, 2**40))

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] | None = None) -> Self | None:
        """The settings in the `QUEUE_RUNTIME_CRYPTO_*` variables; None if there are none."""
        environment = own_variables(environment)
        _refuse_misspellings(environment)
        given = {name: text for name in _PARSERS if (text := environment.get(_variable(name)))}
        # Whoever set any of these expects encryption, and must not silently get none.
        if (location := environment.get(KEYS_VARIABLE)) == "":
            raise InvalidArgument(f"{KEYS_VARIABLE} is empty; unset it to turn encryption off")
        if location is None:
            if given:
                raise InvalidArgument(f"{_variable(min(given))} is set but {KEYS_VARIABLE} is not")
            return None
        from queue_runtime._crypto.keys.locations import key_store_at

        settings = {name: _parsed(name, text) for name, text in given.items()}
        try:
            return cls(key_store_at(location), **settings)
        except InvalidArgument as error:
            raise InvalidArgument(f"encryption settings in the environment: {error}") from None

    def _open_nonce_store(self) -> NonceStore | None:
        if isinstance(self.track_nonces, str):
            from queue_runtime._crypto.nonces.sql import SqlNonceStore

            return SqlNonceStore(self.track_nonces)
        return self._nonces if self.track_nonces else None

    def _checked_nonce_ttl(self, ttl: Duration | None) -> float:
        if ttl is None:
            return max(600, 2 * self.max_message_age)
        seconds = validation.seconds("nonce_ttl", ttl, MILLISECOND)
        if self.validate_freshness and seconds <= self.max_message_age:
            raise InvalidArgument(
                "nonce_ttl must be longer than max_message_age, "
                "or a message could be replayed while it is still fresh"
            )
        return seconds

    def __repr__(self) -> str:
        # Neither a user's key provider nor a database URL is safe to print.
        return (
            f"<CryptoConfig {type(self.key_provider).__name__} "
            f"plaintext_policy={self.plaintext_policy} max_message_age={self.max_message_age} "
            f"validate_freshness={self.validate_freshness} freshness={self.freshness} "
            f"track_nonces={bool(self.track_nonces)}>"
        )


def _checked_policy(policy: PlaintextPolicy | str) -> PlaintextPolicy:
    try:
        return PlaintextPolicy(policy)
    except ValueError:
        raise InvalidArgument(
            f"plaintext_policy must be one of {', '.join(PlaintextPolicy)}, not {policy!r}"
        ) from None


def _checked_tracking(tracking: object) -> bool | str:
    if isinstance(tracking, bool):
        return tracking
    url = with_plain_scheme(tracking) if isinstance(tracking, str) else ""
    if url.startswith(_DATABASE_URLS):
        if url in ("sqlite:///", "sqlite:///:memory:"):
            raise InvalidArgument("track_nonces must name a SQLite file; for memory, pass True")
        return url
    raise InvalidArgument("track_nonces must be true, false, or a sqlite:/// or postgresql:// URL")


def _checked_cipher(cipher: CryptoProvider | None) -> CryptoProvider:
    if cipher is None:
        return AesGcm()
    if not isinstance(cipher, CryptoProvider):
        raise InvalidArgument("crypto_provider must have algorithm, encrypt and decrypt")
    validation.whole_number("crypto_provider.algorithm", cipher.algorithm, 1, 255)
    return cipher


def _flag_or_text(text: str) -> bool | str:
    return _FLAGS.get(text.lower(), text)


_PARSERS: Mapping[str, Callable[[str], object]] = {
    "plaintext_policy": str,
    "max_message_age": float,
    "validate_freshness": _flag_or_text,
    "freshness": str.lower,
    "track_nonces": _flag_or_text,
    "nonce_ttl": float,
    "max_nonces": int,
    "key_cache_ttl": float,
}


def _variable(setting: str) -> str:
    return f"QUEUE_RUNTIME_CRYPTO_{setting.upper()}"


def _refuse_misspellings(environment: Mapping[str, str]) -> None:
    known = [KEYS_VARIABLE, *map(_variable, _PARSERS)]
    for name in environment:
        if name.startswith(_variable("")) and name not in known:
            raise InvalidArgument(f"{name} is not a setting; they are {', '.join(known)}")


def _parsed(setting: str, text: str) -> Any:
    try:
        return _PARSERS[setting](text.strip())
    except ValueError:
        raise InvalidArgument(f"{_variable(setting)} must be a number, not {text!r}") from None
