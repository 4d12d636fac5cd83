"""A batch's way through the device. Each slot has a stream and memory of its own, so batches overlap."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from fuseline_server.engine.device import BEGUN, COMPUTED, ENDED, UPLOADED, Device, Stream
from fuseline_server.engine.scheduler import Piece
from fuseline_server.memo import Memo
from fuseline_server.models.chain import bind_chain
from fuseline_server.models.model import Model
from fuseline_server.models.plan import Capacity, Plan
from fuseline_server.models.table import TableModel
from fuseline_server.telemetry.series import LayerHistograms

# By `Plan.quick`: one batch going up, one computing, one coming down and one to cover the host's delays;
# and two for quick batches, which never wait for those.
_SLOTS = {False: 4, True: 2}
_SMALLEST_BYTES, _WORKSPACE_BYTES = 1 << 20, 16 << 20
_KEPT_LAUNCHES = 1024


@dataclass
class _Memory:
    source: torch.Tensor
    target: torch.Tensor
    workspace: torch.Tensor
    launches: dict[tuple[object, ...], Callable[..., object]] = field(default_factory=dict)
    """By plan, rows and any addresses in place. Binding one costs more than a small batch does."""

    def __post_init__(self) -> None:
        self.source_at, self.target_at = self.source.data_ptr(), self.target.data_ptr()
        self.source_bytes, self.target_bytes = len(self.source), len(self.target)


class Slot:
    def __init__(self, slots: "Slots", stream: Stream) -> None:
        self.stream, self._slots = stream, slots
        self.memory: _Memory | None = None

    def load(self, pieces: list[Piece]) -> None:
        self.pieces, self.plan = pieces, pieces[0][0].plan
        self.rows = sum([count for _, _, count in pieces])
        self.scratch_bytes = self.rows * self.plan.scratch_row_bytes
        self._in_place = pieces[0][0].on_gpu if len(pieces) == 1 else None
        self._copied = [] if self._in_place else pieces

    def compute(self) -> None:
        """Queue the upload and the kernels. The pieces lie one after another, or a lone one in place."""
        plan, rows, stream = self.plan, self.rows, self.stream
        if self._slots.entered is not stream:
            stream.enter()
            self._slots.entered = stream
        # These are held to the batch's end, since another thread may drop them from their owners.
        self.models = [self._slots.models[number] for number in plan.ids]
        copied = 0 if self._in_place else rows
        memory = self.used = self._memory_for(copied * plan.input_row_bytes, copied * plan.output_row_bytes)
        run, first, _ = self.pieces[0]
        key = (plan.key, rows, run.source, run.target, first) if self._in_place else (plan.key, rows)
        launch = memory.launches.get(key) or self._bind(memory, key)
        stream.mark(BEGUN)
        address, size = memory.source_at, plan.input_row_bytes
        for run, first, count in self._copied:
            stream.copy(address, run.source + first * size, count * size)
            address += count * size
        stream.mark(UPLOADED)
        if plan.schema and any(run.filters for run, _, _ in self.pieces):
            filters: list[bytes] = []
            for run, first, count in self.pieces:
                filters += run.filters[first : first + count] or [b""] * count
            launch(filters)
        else:
            launch()
        stream.mark(COMPUTED)

    def download(self) -> None:
        address, before = self.used.target_at, 0
        for size in self.plan.output_row_sizes:
            for run, first, count in self._copied:
                if not run.outcome:
                    self.stream.copy(run.target + before * run.rows + first * size, address, count * size)
                address += count * size
            before += size
        self.stream.mark(ENDED)

    def record(self, seconds: float) -> None:
        histograms = self._slots.histograms(self.plan.name)
        histograms.compute.observe(seconds)
        histograms.transfer.observe(self.stream.seconds(BEGUN, ENDED) - seconds)
        histograms.batch_rows.observe(self.rows)

    def _memory_for(self, *sizes: int) -> _Memory:
        memory = self.memory
        had = (memory.source_bytes, memory.target_bytes) if memory else (_SMALLEST_BYTES, _SMALLEST_BYTES)
        if memory is None or sizes[0] > had[0] or sizes[1] > had[1]:
            memory = self.memory = None
            sizes = (
                *(1 << (max(pair) - 1).bit_length() for pair in zip(sizes, had, strict=True)),
                _WORKSPACE_BYTES,
            )
            place = self._slots.device.torch_device
            source, target, workspace = (torch.empty(size, dtype=torch.uint8, device=place) for size in sizes)
            memory = self.memory = _Memory(source, target, workspace)
        return memory

    def _bind(self, memory: _Memory, key: tuple[object, ...]) -> Callable[..., object]:
        plan, rows, source, target = self.plan, self.rows, memory.source, memory.target
        if self._in_place:
            (source, target), first = self._in_place, self.pieces[0][1]
            source, target = source[first * plan.input_row_bytes :], target[first * plan.output_row_bytes :]
        x = source[: rows * plan.input_row_bytes].view(getattr(torch, plan.input_dtype.name))
        parts = target[: rows * plan.output_row_bytes].split([rows * n for n in plan.output_row_sizes])
        outputs = [
            part.view(getattr(torch, dtype.name)).view(rows, -1)
            for part, dtype in zip(parts, plan.output_dtypes, strict=True)
        ]
        if len(memory.launches) >= _KEPT_LAUNCHES:
            memory.launches.clear()
        launch = bind_chain(
            self.models, plan.operation, x.view(rows, -1), outputs, memory.workspace, plan.few
        )
        return memory.launches.setdefault(key, launch)


class Slots:
    def __init__(
        self,
        device: Device,
        capacity: Capacity,
        models: Mapping[int, Model],
        histograms: Callable[[str], LayerHistograms],
    ) -> None:
        self.device, self.capacity, self.models, self.histograms = device, capacity, models, histograms
        self.plans: Memo[bytes, Plan] = Memo(
            lambda key: Plan.from_key(capacity, key, lambda number: models[number].info)
        )
        self._free = {
            quick: [Slot(self, device.new_stream(1 + quick)) for _ in range(n)] for quick, n in _SLOTS.items()
        }
        self._all = [slot for slots in self._free.values() for slot in slots]
        self.room = set(_SLOTS)
        self.busy: list[Slot] = []
        self.entered: Stream | None = None

    def fit(self, plan: Plan) -> None:
        if isinstance(model := self.models.get(plan.ids[0]), TableModel):
            model.fit(plan, self.capacity, self.device.torch_device.type == "cuda")

    def take(self, pieces: list[Piece]) -> Slot:
        quick = pieces[0][0].plan.quick
        slot = self._free[quick].pop()
        if not self._free[quick]:
            self.room.remove(quick)
        self.busy.append(slot)
        slot.load(pieces)
        return slot

    def give(self, slot: Slot) -> None:
        self.busy.remove(slot)
        self._free[slot.plan.quick].append(slot)
        self.room.add(slot.plan.quick)
        for name in ("models", "used", "pieces", "_copied", "_in_place"):
            vars(slot).pop(name, None)

    def trim(self) -> None:
        """On any thread: give back the memory of idle slots, and of the models that their launches hold."""
        for slot in self._all:
            slot.memory = None
        self.device.trim()
