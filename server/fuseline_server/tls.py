"""Reads and checks the server's TLS files."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

from fuseline_server.errors import StartupError
from fuseline_server.settings import Settings


@dataclass(frozen=True)
class Certificates:
    key: bytes = field(repr=False)
    chain: bytes
    client_authorities: bytes | None


def read_certificates(settings: Settings) -> Certificates | None:
    cert, key, authorities = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if cert is None or key is None:
        return None
    pair = (_read(key, "--tls-key"), _read(cert, "--tls-cert"))
    roots = None if authorities is None else _read(authorities, "--tls-client-ca")

    # gRPC reports any fault in these files as a failure to bind the port, so they are tried here first.
    def refuse_password() -> str:
        raise StartupError(f"--tls-key {key} is encrypted; give the key without a passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        cause = "do not belong together" if "MISMATCH" in str(error) else "are not a PEM certificate and key"
        raise StartupError(f"--tls-cert {cert} and --tls-key {key} {cause}") from None
    if authorities is not None:
        try:
            context.load_verify_locations(authorities)
        except ssl.SSLError:
            raise StartupError(f"--tls-client-ca {authorities} holds no PEM certificate") from None
    return Certificates(*pair, roots)


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {flag} {path}: {error.strerror}") from None
