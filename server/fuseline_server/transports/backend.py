"""What every transport works with."""

import asyncio
import secrets
from dataclasses import dataclass, field

from fuseline_server.engine.engine import Engine
from fuseline_server.metrics import Metrics
from fuseline_server.settings import Settings
from fuseline_server.transports.access import Access


@dataclass(frozen=True)
class Backend:
    engine: Engine
    metrics: Metrics
    access: Access
    settings: Settings
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the server stops taking calls. A long-lived RPC must then finish what it has, and end."""
    server_id: str = field(default_factory=lambda: secrets.token_hex(8))
