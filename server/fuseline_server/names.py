"""Callers' names: which may name a model, and how any is shown."""

import re

from fuseline_server.errors import InvalidRequest

MAX_NAME_LENGTH = 200
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


def quote(text: str) -> str:
    """A caller's string, cut short and escaped so that it is safe in a status message or a log line."""
    return ascii(text[:64]) + ("..." if len(text) > 64 else "")


def check_name(name: str) -> None:
    """Admit only names that are safe in a log line and as a metric label, and that cannot climb a path."""
    if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"a layer's name must be 1 to {MAX_NAME_LENGTH} ASCII letters, digits, '_', '.', '-' or '/', "
            f"with a letter, digit or '_' first and after each '/'; got {quote(name)}"
        )
