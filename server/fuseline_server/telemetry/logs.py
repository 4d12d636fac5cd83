"""One line an event, as text or JSON. Whatever is passed as `extra` becomes fields."""

import json
import logging
import re
import sys
import threading
from datetime import UTC, datetime

from fuseline_server.errors import one_line

_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_BARE_VALUE = re.compile(r"[\w./:\[\]+-]+", re.ASCII)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = {key: value for key, value in vars(record).items() if key not in _NOT_FIELDS}
        if record.exc_info:
            fields["error"] = repr(record.exc_info[1])
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message, **fields}, default=str)
        pairs = (f"{key}={_text(str(value))}" for key, value in fields.items())
        return " ".join([time, level.upper(), one_line(message), *pairs])


def _text(value: str) -> str:
    return value if _BARE_VALUE.fullmatch(value) else json.dumps(value)


def configure_logs(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("fuseline_server").setLevel(level.upper())
    logging.captureWarnings(True)
    # Python would print these itself, over many lines.
    threading.excepthook = lambda failure: _log_stray("a thread failed", failure.exc_value)
    sys.unraisablehook = lambda failure: _log_stray("a clean-up failed", failure.exc_value)


def _log_stray(event: str, error: BaseException | None) -> None:
    logging.getLogger(__name__).error(event, exc_info=error)
