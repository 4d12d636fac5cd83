"""The common options, as a client."""

import os
from argparse import Namespace
from pathlib import Path

import grpc

from fuseline import Client
from fuseline.cli.exits import UsageError


def connect(options: Namespace) -> Client:
    return Client(
        options.server,
        timeout=options.timeout or 60,
        token=_token(options),
        tls=credentials(options),
        transport=options.transport,
    )


def credentials(options: Namespace) -> grpc.ChannelCredentials | None:
    if bool(options.tls_cert) != bool(options.tls_key):
        raise UsageError("--tls-cert and --tls-key go together")
    if not (options.tls or options.tls_ca or options.tls_cert):
        return None
    return grpc.ssl_channel_credentials(
        root_certificates=_pem(options.tls_ca, "--tls-ca"),
        private_key=_pem(options.tls_key, "--tls-key"),
        certificate_chain=_pem(options.tls_cert, "--tls-cert"),
    )


def _token(options: Namespace) -> str | None:
    """There is no `--token`: every user of a host can read a command line."""
    if options.token_file is None:
        return os.environ.get("FUSELINE_TOKEN", "").strip() or None
    text = _read(options.token_file, "--token-file").decode("utf-8-sig", "replace")
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            return line
    raise UsageError(f"--token-file {options.token_file} holds no token")


def _pem(path: Path | None, flag: str) -> bytes | None:
    if path is None:
        return None
    if b"-----BEGIN" not in (content := _read(path, flag)):
        raise UsageError(f"{flag} {path} is not a PEM file")
    return content


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be read: {error.strerror}") from error
