"""A namespace's address, TLS settings and credential."""

import asyncio
import inspect
import ssl
import time
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from azure.core.credentials import AccessToken, AzureNamedKeyCredential
from azure.core.exceptions import ServiceRequestError, ServiceResponseError
from azure.servicebus import TransportType
from azure.servicebus.aio import ServiceBusClient
from azure.servicebus.aio.management import ServiceBusAdministrationClient

from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._providers.servicebus.sdk_internals import plain_tcp
from queue_runtime._support.sdks import install_command
from queue_runtime.errors import (
    ConnectionFailed,
    CredentialsExpired,
    InvalidArgument,
    TransientError,
    Unauthorized,
    Unsupported,
)

_FRESH_TOKEN_SECONDS = 600
_TOKEN_CACHE_SECONDS = 60
"""A token is cached only this long, because it can expire earlier than its credential says."""


class _SignatureCredential:
    """A given shared access signature, which both of the SDK's clients take as a token."""

    def __init__(self, signature: str) -> None:
        expiry = dict(parse_qsl(signature.rpartition(" ")[2])).get("se", "")
        if not (expiry.isascii() and expiry.isdigit() and len(expiry) < 12):
            raise InvalidArgument("the connection string's SharedAccessSignature has no valid 'se'")
        self._token = AccessToken(signature, int(expiry))

    async def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        if self._token.expires_on <= time.time():
            raise Unauthorized("the connection string's SharedAccessSignature has expired")
        return self._token


class _EntraCredential:
    """Caches the tokens of a sync or async token credential, as each connection needs one."""

    def __init__(self, credential: Any) -> None:
        if not callable(getattr(credential, "get_token", None)):
            raise InvalidArgument(
                f"credential must be an Azure token credential, not {type(credential).__name__}"
            )
        self._credential = credential
        self._tokens: dict[tuple[str, ...], AccessToken] = {}
        self._refetch_at = 0.0
        self._fetching = asyncio.Lock()

    async def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        async with self._fetching:
            token = self._tokens.get(scopes)
            is_fresh = token is not None and token.expires_on > time.time() + _FRESH_TOKEN_SECONDS
            if not is_fresh or time.monotonic() > self._refetch_at:
                self._refetch_at = time.monotonic() + _TOKEN_CACHE_SECONDS
                try:
                    self._tokens[scopes] = await self._fetch(scopes)
                except TransientError:
                    if not is_fresh:
                        raise
            return self._tokens[scopes]

    async def _fetch(self, scopes: tuple[str, ...]) -> AccessToken:
        get_token = self._credential.get_token
        try:
            blocks = not inspect.iscoroutinefunction(get_token)
            answer = await asyncio.to_thread(get_token, *scopes) if blocks else get_token(*scopes)
            token: AccessToken = await answer if inspect.isawaitable(answer) else answer
        except (OSError, ServiceRequestError, ServiceResponseError) as error:
            raise ConnectionFailed(f"cannot reach Microsoft Entra: {error}") from error
        except Exception as error:
            # A credential that has worked before may recover, so its failure is transient.
            kind = CredentialsExpired if self._tokens else Unauthorized
            raise kind(f"the credential gave no token: {error}") from error
        return token


class Account:
    """A parsed URL or connection string. With `is_emulator`, AMQP runs without TLS."""

    def __init__(self, url: str, options: ProviderOptions) -> None:
        self.options = options
        self._own_credential: Any = None
        is_url = url.lower().startswith("servicebus://")
        settings = _url_settings(url) if is_url else _connection_string_settings(url)
        self.host, self.port = _address(settings.get("endpoint", ""))
        self.is_emulator = settings.get("usedevelopmentemulator", "").lower() == "true"
        self.only_queue = settings.get("entitypath")
        self.credential = self._credential(settings)

    @property
    def authority(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"

    @cached_property
    def tls(self) -> ssl.SSLContext:
        """All connections share this context, because loading the trusted certificates is slow."""
        options = self.options
        if options.tls is not None:
            return options.tls
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not options.verify_tls:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif options.ca_file:
            context.load_verify_locations(options.ca_file)
        elif not self.is_emulator:
            import certifi

            context.load_default_certs()
            context.load_verify_locations(certifi.where())
        return context

    def client(self, **options: Any) -> ServiceBusClient:
        # With TLS, the SDK takes a port only as a custom endpoint.
        custom = None if self.is_emulator or self.port is None else f"sb://{self.authority}"
        return ServiceBusClient(
            self.authority,
            self.credential,
            retry_total=0,
            ssl_context=self.tls,
            transport_type=TransportType.Amqp,
            custom_endpoint_address=custom,
            **plain_tcp(self.is_emulator),
            **options,
        )

    def admin_client(self, transport: Any) -> ServiceBusAdministrationClient:
        options: dict[str, Any] = {"transport": transport, "retry_total": 0}
        if not isinstance(self.credential, AzureNamedKeyCredential):
            return ServiceBusAdministrationClient(self.authority, self.credential, **options)
        name, key = self.credential.named_key  # This client takes a key only in such a string.
        text = f"Endpoint=sb://{self.authority}/;SharedAccessKeyName={name};SharedAccessKey={key}"
        return ServiceBusAdministrationClient.from_connection_string(text, **options)

    async def close(self) -> None:
        if self._own_credential is not None:
            await self._own_credential.close()

    def _credential(self, settings: dict[str, str]) -> Any:
        name, key = settings.get("sharedaccesskeyname"), settings.get("sharedaccesskey")
        signature = settings.get("sharedaccesssignature")
        if bool(name) != bool(key):
            raise InvalidArgument(
                "a connection string needs both SharedAccessKeyName and SharedAccessKey"
            )
        if sum(map(bool, (key, signature, self.options.credential is not None))) > 1:
            raise InvalidArgument(
                "give only one of SharedAccessKey, SharedAccessSignature and credential="
            )
        if name and key:
            return AzureNamedKeyCredential(name, key)
        if signature:
            return _SignatureCredential(signature)
        if self.options.credential is not None:
            return _EntraCredential(self.options.credential)
        if self.is_emulator:
            raise InvalidArgument(
                "with UseDevelopmentEmulator, give SharedAccessKeyName and SharedAccessKey"
            )
        self._own_credential = _default_credential(settings.get("client_id"))
        return _EntraCredential(self._own_credential)


def _default_credential(client_id: str | None) -> Any:
    try:
        from azure.identity import aio
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"Entra credentials need azure-identity: {install_command('azure')}"
        ) from error
    if client_id:
        return aio.ManagedIdentityCredential(client_id=client_id)
    return aio.DefaultAzureCredential()


# No error below quotes its input, which may hold a key.


def _url_settings(url: str) -> dict[str, str]:
    endpoint, _, query = url.partition("?")
    settings = dict(parse_qsl(query, keep_blank_values=True))
    if settings.keys() - {"client_id"}:
        raise InvalidArgument("a servicebus:// URL has an unknown option; its own is client_id")
    return settings | {"endpoint": endpoint}


def _connection_string_settings(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise InvalidArgument("a connection string is made of Name=value pairs, with ';' between")
    return {name.strip().lower(): value.strip() for name, _, value in pairs}


def _address(endpoint: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(endpoint)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise InvalidArgument("the Service Bus endpoint has a malformed host or port") from None
    if not host or parts.username is not None or parts.path.strip("/") or parts.fragment:
        raise InvalidArgument(
            "a Service Bus endpoint is a host alone, such as "
            "servicebus://NAME.servicebus.windows.net; keys go in a connection string"
        )
    return f"[{host}]" if ":" in host else host, port
