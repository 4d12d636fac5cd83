"""The layers being served, by name. Used on the event loop only."""

import time
from dataclasses import dataclass

from fuseline_kernels import FusedLinear
from fuseline_server.errors import CallAborted, LayerNotFound, VersionMismatch
from fuseline_server.layers import Origin, quote

# A replaced layer stays while chunks keep asking for it, so that a long call need not start again.
LINGER_SECONDS = 2.0
_MAX_LINGERING = 4


@dataclass(eq=False)
class ResidentLayer:
    """A prepared layer. Accepted calls hold it, so its memory goes when the last of them has finished."""

    name: str
    version: str
    origin: Origin
    module: FusedLinear
    last_chunk_time: float = -LINGER_SECONDS


class Registry:
    def __init__(self) -> None:
        self._layers: dict[str, ResidentLayer] = {}
        self._lingering: dict[tuple[str, str], ResidentLayer] = {}

    def __len__(self) -> int:
        return len(self._layers)

    def get(self, name: str) -> ResidentLayer | None:
        return self._layers.get(name)

    def layers(self) -> list[ResidentLayer]:
        return [self._layers[name] for name in sorted(self._layers)]

    def find(self, name: str, version: str = "", continues: bool = False) -> ResidentLayer:
        layer = self._layers.get(name)
        if layer is not None and version in ("", layer.version):
            return layer
        if continues and version:
            if (name, version) in self._lingering:
                return self._lingering[name, version]
            raise CallAborted(f"layer {quote(name)} changed during the call; start the call again")
        if layer is None:
            raise LayerNotFound(f"no layer is named {quote(name)}")
        raise VersionMismatch(f"layer '{name}' is at version {layer.version}, not {quote(version)}")

    def put(self, layer: ResidentLayer) -> None:
        old = self._layers.get(layer.name)
        self._layers[layer.name] = layer
        if old is not None and old.version != layer.version:
            self._lingering[old.name, old.version] = old
            self.expire()
            if len(self._lingering) > _MAX_LINGERING:
                del self._lingering[min(self._lingering, key=lambda k: self._lingering[k].last_chunk_time)]

    def remove(self, name: str) -> None:
        del self._layers[name]
        self._lingering = {key: layer for key, layer in self._lingering.items() if layer.name != name}

    def expire(self) -> bool:
        """Forget the replaced layers that no chunk has asked for lately. Says whether there were any."""
        cutoff = time.monotonic() - LINGER_SECONDS
        before = len(self._lingering)
        self._lingering = {k: layer for k, layer in self._lingering.items() if layer.last_chunk_time > cutoff}
        return len(self._lingering) < before
