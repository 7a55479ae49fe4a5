"""The server's TLS identity: the configured certificate, or one kept in the data folder."""

import logging
import os
import secrets
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.server.addresses import own_certificate
from queue_runtime_broker.server.settings import ServerSettings, address_of

# Apple's platforms refuse a server certificate that is valid for longer.
_LIFETIME = timedelta(days=820)
_RENEW_WITHIN = timedelta(days=30)
_CLOCK_SKEW = timedelta(minutes=1)
_LOCAL_NAMES = ["localhost", "127.0.0.1", "::1"]

_log = logging.getLogger("queue_runtime.server")


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """Returns None if TLS is optional and no certificate is configured or can be stored."""
    if settings.tls.cert_file is not None:
        return _context(settings.tls.cert_file, settings.tls.key_file)
    try:
        identity = _ensure_own_certificate(
            own_certificate(settings), _LOCAL_NAMES + settings.own_names
        )
    except OSError as error:
        text = f"cannot keep a TLS certificate in {settings.data_path}: {error.strerror}"
        if settings.tls.require:
            raise InvalidArgument(f"{text}; set tls.cert_file or data_dir") from None
        _log.warning("TLS is off: %s", text)
        return None
    return _context(str(identity), None)


def renewed(settings: ServerSettings) -> tuple[ssl.SSLContext, float]:
    """The configured certificate and its expiry, if it is fit to replace one that is in use."""
    assert settings.tls.cert_file is not None
    context = _context(settings.tls.cert_file, settings.tls.key_file)
    found = _first_in(Path(settings.tls.cert_file))
    start, end = found.not_valid_before_utc, found.not_valid_after_utc
    if not start - _CLOCK_SKEW <= datetime.now(UTC) <= end:
        raise InvalidArgument(f"{settings.tls.cert_file} is valid only from {start} to {end}")
    return context, end.timestamp()


def expiry(settings: ServerSettings) -> float | None:
    """In seconds since 1970. None for a certificate that only OpenSSL can read."""
    try:
        file = Path(settings.tls.cert_file or own_certificate(settings))
        return _first_in(file).not_valid_after_utc.timestamp()
    except InvalidArgument as error:
        _log.warning("The certificate's expiry is unknown: %s", error)
        return None


def _first_in(file: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(file.read_bytes())
    except (OSError, ValueError, x509.InvalidVersion) as error:
        raise InvalidArgument(f"cannot read the certificate in {file}: {error}") from None


def _context(cert_file: str, key_file: str | None) -> ssl.SSLContext:
    def refuse_password() -> str:
        raise InvalidArgument(f"the TLS key in {key_file or cert_file} must not be encrypted")

    files = f"{cert_file} and {key_file}" if key_file else cert_file
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(cert_file, key_file, refuse_password)
    except ssl.SSLError:
        raise InvalidArgument(f"{files} must hold a PEM certificate and its own key") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read the TLS files {files}: {error.strerror}") from None
    return context


def _ensure_own_certificate(public: Path, hosts: list[str]) -> Path:
    """Returns the file with the private key and certificate. `public` gets only the latter."""
    names = [_alternative_name(host) for host in dict.fromkeys(hosts)]
    private = public.with_name("private.pem")
    if not private.exists():
        public.parent.mkdir(parents=True, exist_ok=True)
        _write_atomically(private, _generate(names), 0o600, replace=False)
    elif not _is_usable(private.read_bytes(), names):
        _log.warning("Making a new TLS certificate; clients must trust %s again", public)
        _write_atomically(private, _generate(names), 0o600)
    pem = x509.load_pem_x509_certificate(private.read_bytes()).public_bytes(
        serialization.Encoding.PEM
    )
    if not public.exists() or public.read_bytes() != pem:
        _write_atomically(public, pem, 0o644)
    return private


def _alternative_name(host: str) -> x509.GeneralName:
    address = address_of(host)
    return x509.DNSName(host) if address is None else x509.IPAddress(address)


def _is_usable(pem: bytes, names: list[x509.GeneralName]) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        held = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    lasts = certificate.not_valid_after_utc - datetime.now(UTC) > _RENEW_WITHIN
    return lasts and set(names) <= set(held)


def _generate(names: list[x509.GeneralName]) -> bytes:
    """The certificate is self-signed and is not a CA, so it cannot vouch for any other."""
    key = ec.generate_private_key(ec.SECP256R1())
    public_key = key.public_key()
    # Distinct subjects let one bundle hold the certificates of several brokers.
    common_name = f"queue-runtime {secrets.token_hex(4)}"
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(subject, subject, public_key, x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM) + key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _write_atomically(path: Path, data: bytes, mode: int, *, replace: bool = True) -> None:
    """Without `replace`, an existing file stays, so two servers that start at once agree."""
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        if not replace:
            # If the file system has no hard links, the rename below creates the file.
            with suppress(OSError):
                os.link(temporary, path)
        if replace or not path.exists():
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
