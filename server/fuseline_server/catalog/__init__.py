"""The layers that a server starts with: weight files, the config and the state folder."""

from fuseline_server.catalog.discovery import discover
from fuseline_server.catalog.report import describe, report
from fuseline_server.catalog.state import StateFolder

__all__ = ["StateFolder", "describe", "discover", "report"]
