"""One string that names a key store, for the environment and the command line."""

import re
from urllib.parse import parse_qsl, unquote, urlsplit

from queue_runtime._crypto.keys.document_store import KeyStore
from queue_runtime._crypto.keys.file import FileKeyProvider
from queue_runtime._crypto.keys.key_vault import KeyVaultKeyProvider
from queue_runtime._crypto.keys.secrets_manager import SecretsManagerKeyProvider
from queue_runtime.errors import InvalidArgument

_KEY_MATERIAL = re.compile(r"\s*(\{|[A-Za-z0-9+/_-]{43}=\s*$|[0-9A-Fa-f]{64}\s*$)")
_FORMS = (
    "a key location is a file's path, secretsmanager://REGION/SECRET[?endpoint=URL] "
    "or keyvault://VAULT-HOST/SECRET"
)


def key_store_at(location: str) -> KeyStore:
    # A bad location is never quoted: it may be the keys themselves.
    if not location or _KEY_MATERIAL.match(location):
        raise InvalidArgument(_FORMS)
    if "://" not in location:
        return FileKeyProvider(location)
    try:
        url = urlsplit(location)
    except ValueError:
        raise InvalidArgument(_FORMS) from None
    secret = unquote(url.path.removeprefix("/"))
    options = dict(parse_qsl(url.query, keep_blank_values=True))
    if url.netloc and secret and "@" not in url.netloc:
        if url.scheme == "secretsmanager" and options.keys() <= {"endpoint"}:
            endpoint = options.get("endpoint")
            if endpoint is None or endpoint.startswith(("http://", "https://")):
                return SecretsManagerKeyProvider(secret, region=url.netloc, endpoint=endpoint)
        if url.scheme == "keyvault" and not options:
            return KeyVaultKeyProvider(f"https://{url.netloc}", secret)
    raise InvalidArgument(_FORMS)
