"""Lays out the launches and the workspace that run steps on a GPU, for some rows."""

from collections.abc import Sequence
from ctypes import Structure

from . import structures
from .native import Launch, address
from .packing import CudaWeights
from .plan import Plan, Scheme, Shape, ceil_div, plan_launch, plan_transposed, round_up
from .program import encode
from .steps import (
    SEGMENT_COLUMNS,
    Columns,
    Elementwise,
    Map,
    Product,
    Row,
    RowFunction,
    RowKind,
    Step,
    Transposed,
    last_uses,
    widths,
)
from .structures import KEY_BYTES, MAX_SPLIT_TARGETS, Call, Layer, Lists, Matrix, Select, SplitInput
from .weights import DTYPES
from .workspace import Workspace

FLOAT32 = 0  # as `DataType` numbers it
_SELECT_SEGMENT = 16384  # the fewest scores that are worth a block of their own


class Stage:
    """A step that has a program, with what stays the same from call to call."""

    def __init__(self, step: Product | Map, width: int) -> None:
        self.epilogue, self._width = step.epilogue, width
        self._weights = weights_of(step) if isinstance(step, Product) else None
        self._bias = step.bias if isinstance(step, Product) else None
        self._layers: dict[Scheme, Layer] = {}

    def layer(self, scheme: Scheme = Scheme.SPLIT) -> Layer:
        if scheme not in self._layers:
            layer = self._weights.describe(scheme) if self._weights else Layer(out_features=self._width)
            layer.bias, layer.vectors = address(self._bias), address(self.epilogue.vectors)
            layer.instructions = len(self.epilogue.program)
            layer.program[: layer.instructions] = encode(self.epilogue.program)
            self._layers[scheme] = layer
        return self._layers[scheme]


def weights_of(step: Product | Transposed) -> CudaWeights:
    assert isinstance(step.weights, CudaWeights)
    return step.weights


class Route:
    """What every call through some steps needs to know of them."""

    def __init__(self, steps: Sequence[Step], in_features: int) -> None:
        self.steps, self.widths = steps, widths(steps, in_features)
        self.stages = {
            index: Stage(step, self.widths[index + 1])
            for index, step in enumerate(steps)
            if isinstance(step, Product | Map)
        }
        self.last_read: dict[int, list[int]] = {}
        for value, index in enumerate(last_uses(steps)):
            if 0 < value < len(steps) and not isinstance(steps[value - 1], Columns):
                self.last_read.setdefault(index, []).append(value)
        #: For each product, those from it on that may share its split pass.
        self.siblings: dict[int, list[int]] = {}
        waiting: dict[tuple[int, int], list[int]] = {}
        for index, step in reversed(list(enumerate(steps))):
            if isinstance(step, Product):
                most = MAX_SPLIT_TARGETS if self.widths[step.source] <= SEGMENT_COLUMNS else 1
                key = (step.source, id(step.norm))
                self.siblings[index] = waiting[key] = [index, *waiting.get(key, ())][:most]


class Pass:
    """The launches for one run of rows. Memory that a launch has finished with serves later ones."""

    def __init__(self, route: Route, x: Matrix, rows: int, few_rows: bool, processors: int) -> None:
        self.route, self.rows, self.few_rows, self.processors = route, rows, few_rows, processors
        self.launches: list[Launch] = []
        self.workspace = Workspace()
        self.values = {0: x}
        self._inputs: dict[int, tuple[Shape, Plan, SplitInput]] = {}

    def add(self, launcher: str, arguments: Structure, layer: Layer | None = None) -> None:
        self.launches.append(Launch(launcher, arguments, layer))

    def run(self, count: int, output: Matrix | None = None) -> None:
        """The first `count` steps. The last of them writes to `output`, if there is one."""
        for index, step in enumerate(self.route.steps[:count]):
            if isinstance(step, Columns):
                x = self.values[step.source]
                first = x.data + step.start * DTYPES[x.dtype].itemsize
                self.values[index + 1] = Matrix(first, x.row_stride, x.dtype)
                continue
            width = self.route.widths[index + 1]
            target = output if output is not None and index == count - 1 else self.matrix(width)
            match step:
                case Product():
                    self._product(index, step, target)
                case Transposed():
                    self._transposed(step, target)
                case Map():
                    call = Call(output=target, operands=self.operands(step.epilogue), rows=self.rows)
                    self.add(
                        "map_elements",
                        structures.Map(self.values[step.source], call),
                        self.route.stages[index].layer(),
                    )
                case Row():
                    self._row(step, width, target)
            self.values[index + 1] = target
            for value in self.route.last_read.get(index, ()):
                self.workspace.give(self.values.pop(value).data)

    def matrix(self, width: int) -> Matrix:
        stride = round_up(width, 8)  # aligned rows are read and written faster
        return Matrix(self.workspace.take(4 * self.rows * stride), stride, FLOAT32)

    def lists(self, length: int) -> Lists:
        return Lists(self.workspace.take(KEY_BYTES * self.rows * length), length)

    def operands(self, epilogue: Elementwise) -> tuple[Matrix, ...]:
        return tuple(self.values[value] for value in epilogue.operands)

    def plan(self, step: Product) -> tuple[Shape, Plan]:
        weights = weights_of(step)
        shape = weights.layout
        if (
            shape.scheme == Scheme.HALF_WEIGHTS
            and self.values[step.source].dtype != FLOAT32
            and not step.norm
        ):
            shape = shape._replace(scheme=Scheme.HALVES)
        return shape, plan_launch(shape, self.rows, self.few_rows, weights.hopper, self.processors)

    def split_input(self, step: Product, shape: Shape, plan: Plan) -> SplitInput:
        """Room for it. Its `planes` is the address to give back."""
        size, scales = shape.input_row_bytes * plan.padded_rows, 4 * plan.padded_rows
        planes = self.workspace.take(size + 2 * scales)
        norms = planes + size + scales if shape.scheme == Scheme.SCREEN else None
        column_scales = weights_of(step).column_scales.data_ptr()
        return SplitInput(column_scales, planes, planes + size, norms, plan.padded_rows, shape.scheme.paired)

    def split(self, step: Product, targets: Sequence[SplitInput]) -> None:
        columns = self.route.widths[step.source]
        with self.workspace.borrow(4 * self.rows * ceil_div(columns, SEGMENT_COLUMNS)) as exponents:
            source, norm = self.values[step.source], _row_function(step.norm)
            self.add(
                "split_input",
                structures.Split(source, norm, exponents, self.rows, columns, len(targets), (*targets,)),
            )

    def prepared(self, index: int) -> tuple[Shape, Plan, SplitInput]:
        """A product's input, split now unless a sibling's pass has done it."""
        if index not in self._inputs:
            siblings = self.route.siblings[index]
            for sibling in siblings:
                step = self.route.steps[sibling]
                assert isinstance(step, Product)
                shape, plan = self.plan(step)
                self._inputs[sibling] = shape, plan, self.split_input(step, shape, plan)
            assert isinstance(step, Product)
            self.split(step, [self._inputs[sibling][2] for sibling in siblings])
        return self._inputs.pop(index)

    def call(
        self, shape: Shape, plan: Plan, split: SplitInput, output: Matrix, operands: tuple[Matrix, ...] = ()
    ) -> Call:
        tiling = plan.tile_rows, plan.span_steps, plan.wgmma, 0, shape.tiles
        return Call(split, output, operands, None, None, structures.Masks(), self.rows, *tiling)

    def segments(self, columns: int) -> int:
        return max(1, min(columns // _SELECT_SEGMENT, 2 * self.processors // self.rows))

    def select(self, scores: Matrix, columns: int, answer: Select, log_softmax: int | None = None) -> None:
        """Ranks written scores. `answer` says k, and where the best go."""
        segments, k = self.segments(columns), answer.k
        if segments == 1:
            answer.scores, answer.log_softmax, answer.count = scores, log_softmax, columns
        else:
            answer.source, answer.count = self.lists(segments * k), segments * k
            sizes = {"rows": self.rows, "count": columns, "k": k, "segments": segments}
            self.add("select_top", Select(scores, log_softmax, winners=answer.source, **sizes))
            self.workspace.give(answer.source.keys)
        self.add("select_top", answer)

    def _product(self, index: int, step: Product, output: Matrix) -> None:
        shape, plan, split = self.prepared(index)
        call = self.call(shape, plan, split, output, self.operands(step.epilogue))
        with self.workspace.borrow(plan.partial_bytes) as call.partials:
            self.add("linear", call, self.route.stages[index].layer(shape.scheme))
        self.workspace.give(split.planes)

    def _transposed(self, step: Transposed, output: Matrix) -> None:
        weights = weights_of(step)
        shape = weights.layout
        plan = plan_transposed(shape, self.rows, self.few_rows)
        sizes = (
            4 * plan.padded_rows * shape.padded_out,
            8 * self.rows,
            4 * self.rows * ceil_div(shape.out_features, SEGMENT_COLUMNS),
            plan.partial_bytes,
        )
        scratch = [self.workspace.take(size) for size in sizes]
        tiling = self.rows, plan.padded_rows, plan.tile_rows, plan.span_steps
        arguments = structures.Transposed(self.values[step.source], output, *scratch, *tiling)
        self.add("transposed", arguments, weights.describe(shape.scheme))
        for part in scratch:
            self.workspace.give(part)

    def _row(self, step: Row, width: int, output: Matrix) -> None:
        source, function = self.values[step.source], step.function
        kept = self.lists(function.k)
        if function.kind == RowKind.KEEP_TOP_K:
            scores = source
            if (
                source.dtype != FLOAT32
            ):  # the selection reads float32 alone, and `output` may be of 16 bits too
                scores = self.matrix(width)
                self.add(
                    "map_elements",
                    structures.Map(source, Call(output=scores, rows=self.rows)),
                    Layer(out_features=width),
                )
            self.select(scores, width, Select(winners=kept, rows=self.rows, k=function.k, segments=1))
            if scores is not source:
                self.workspace.give(scores.data)
        arguments = source, output, _row_function(function), None, kept.keys, self.rows, width, function.k
        self.add("pass_rows", structures.RowPass(*arguments))
        self.workspace.give(kept.keys)


def _row_function(function: RowFunction | None) -> structures.RowFunction:
    if function is None:
        return structures.RowFunction()
    return structures.RowFunction(
        address(function.weight), address(function.bias), function.eps, function.kind
    )
