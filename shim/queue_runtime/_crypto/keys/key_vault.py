"""Keys in one Azure Key Vault secret."""

import os
import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from queue_runtime._crypto.errors import KeyStoreUnavailable
from queue_runtime._crypto.keys.document_store import Change, KeyStore, encode
from queue_runtime._crypto.keys.key_set import KeySet
from queue_runtime._support.sdks import install_command
from queue_runtime.errors import InvalidArgument, QueueError, Unauthorized, Unsupported

if TYPE_CHECKING:
    from azure.keyvault.secrets import KeyVaultSecret, SecretClient

_SECRET_NAME = re.compile(r"[A-Za-z0-9-]{1,127}")
_CLIENT_DEFAULTS = {"connection_timeout": 3, "read_timeout": 10, "retry_total": 1}


class KeyVaultKeyProvider(KeyStore):
    """`credential` is a synchronous token credential, by default `DefaultAzureCredential`.

    `client_options` go to the SDK's `SecretClient`.
    """

    def __init__(
        self, vault_url: str, secret: str, *, credential: Any = None, **client_options: Any
    ) -> None:
        if not isinstance(vault_url, str) or not vault_url.startswith("https://"):
            raise InvalidArgument("vault_url must look like https://NAME.vault.azure.net")
        if not isinstance(secret, str) or not _SECRET_NAME.fullmatch(secret):
            raise InvalidArgument("a Key Vault secret's name is 1 to 127 letters, digits or '-'")
        self._vault_url = vault_url.rstrip("/")
        self._secret = secret
        self._credential = credential
        self._options: dict[str, Any] = _CLIENT_DEFAULTS | client_options
        self._client: SecretClient | None = None
        self._process = os.getpid()  # A forked child must not use its parent's connections.
        self._connecting = threading.Lock()
        self.location = f"{self._vault_url}/secrets/{secret}"

    def _read(self) -> KeySet | None:
        secret = self._call(lambda client: client.get_secret(self._secret))
        return None if secret is None else self._decode(secret.value or "")

    def _update(self, change: Change) -> KeySet:
        keys = change(self._read())
        written = self._call(
            lambda client: client.set_secret(
                self._secret, encode(keys), content_type="application/json"
            )
        )
        if written is None:
            raise InvalidArgument(f"there is no vault at {self._vault_url}")
        return keys

    def _call(
        self, operation: "Callable[[SecretClient], KeyVaultSecret]"
    ) -> "KeyVaultSecret | None":
        client = self._connected()
        from azure.core.exceptions import AzureError, ResourceNotFoundError

        try:
            return operation(client)
        except ResourceNotFoundError:
            return None
        except AzureError as error:
            problem = self._error_for(error)
        raise problem

    def _error_for(self, error: Exception) -> QueueError:
        # The SDK's own text is left out, because it can quote the reply.
        status = getattr(error, "status_code", None)
        text = f"cannot use {self.location}: {type(error).__name__}"
        if status is not None:
            text += f" (HTTP {status})"
        if status == 401 and "expired" in str(error).lower():
            self._client = None  # The old client would keep sending the expired token.
            return KeyStoreUnavailable(f"{text}: the token has expired")
        if status in (401, 403):
            return Unauthorized(text)
        return InvalidArgument(text) if status in (400, 409) else KeyStoreUnavailable(text)

    def _connected(self) -> "SecretClient":
        try:
            from azure.identity import DefaultAzureCredential
            from azure.keyvault.secrets import SecretClient
        except ImportError:
            raise Unsupported(f"Key Vault needs: {install_command('azure')}") from None
        with self._connecting:
            client = self._client
            if client is None or self._process != os.getpid():
                self._process = os.getpid()
                credential = self._credential or DefaultAzureCredential()
                client = self._client = SecretClient(self._vault_url, credential, **self._options)
            return client
