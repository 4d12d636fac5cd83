"""Turns a block's graph into few steps.

A value is stored, as a step's output, only when it must be: it is the result, or a layer or a row function
reads it. Until then it is pending, and so is a product. Storing a value runs all the pending work beneath
it as one program, in the epilogue of the pending product there, or in a `Map` if there is none.

A step has one output. So a product takes work into its epilogue only as far as a value through which
all its uses pass. Pending work with no product beneath it is cheap: each step that needs it repeats it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from .block_graph import Fixed, Graph, LayerCall, OpaqueCall, Operation, RowCall, Value
from .compiler import Expression, Node, compile_expression
from .epilogue import MAX_OPERATIONS
from .program import MAX_INSTRUCTIONS, SLOTS, Instruction, Op, Operand, Source, Y
from .steps import MAX_OPERANDS, NORMS, SEGMENT_COLUMNS, Elementwise, Map, Product, Row, RowFunction, Step

_MAX_VECTORS = 256  # an instruction has one byte for the position


class Plan(NamedTuple):
    steps: list[Step]
    vector_bytes: int  # of the tensors that the steps hold beside the layers' own


def plan_block(graph: Graph, device: torch.device) -> Plan:
    return _Planner(graph, device).plan()


class _Draft(NamedTuple):
    """A step before its vectors are on the device."""

    y: Value  # a pending product, or a stored value
    program: list[Instruction]
    operands: list[Value]
    vectors: list[Fixed]  # they follow those of the layer's own epilogue


class _Planner:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._users: defaultdict[Value, set[Value]] = defaultdict(set)
        self._stored = {graph.x: 0}
        self._steps: list[Step] = []
        self._fused_norms: dict[Value, RowFunction] = {}
        self._tables: dict[tuple[object, ...], Tensor] = {}

    def plan(self) -> Plan:
        if self._graph.result is self._graph.x:
            return Plan([Map(0, Elementwise())], 0)
        values = self._pending(self._graph.result)
        for value in values:
            for source in value.inputs:
                self._users[source].add(value)
        for value in values:
            if isinstance(value, RowCall):
                self._add_row_call(value)
                continue
            if isinstance(value, OpaqueCall):
                self._add(value, value.step._replace(source=self._stored[value.inputs[0]]))
                continue
            self._keep_one_product(value)
            users = self._users[value]
            if users and all(isinstance(user, Operation) for user in users):
                self._fit(value)
            else:
                self._store(value)
        return Plan(self._steps, sum(table.nbytes for table in self._tables.values()))

    def _pending(self, top: Value) -> list[Value]:
        """`top` and the values beneath it that are not stored yet, each after its inputs."""
        found, waiting = set(), [top]
        while waiting:
            value = waiting.pop()
            if not (
                value in found
                or value in self._stored
                or value in self._fused_norms
                or isinstance(value, Fixed)
            ):
                found.add(value)
                waiting += value.inputs
        return sorted(found, key=lambda value: value.order)

    def _add_row_call(self, call: RowCall) -> None:
        width = call.width or self._graph.in_features
        weight, bias = (
            None if term is None else self._table([term], width)[0] for term in (call.weight, call.bias)
        )
        function = RowFunction(call.kind, weight, bias, call.eps, call.k)
        users = self._users[call]
        # A layer whose own epilogue reads its input needs that input in memory.
        only_products = all(isinstance(user, LayerCall) and not user.step.epilogue.operands for user in users)
        if call.kind in NORMS and width <= SEGMENT_COLUMNS and users and only_products:
            self._fused_norms[call] = function
        else:
            self._add(call, Row(self._stored[call.inputs[0]], function))

    def _keep_one_product(self, value: Value) -> None:
        """Where products meet, the latest goes on, unless only another has all its uses here."""
        pending = self._pending(value)
        products = [product for product in pending if isinstance(product, LayerCall)]
        products.sort(key=lambda product: self._end(product, pending) is value)
        for product in products[:-1]:
            self._store(self._end(product, pending[:-1]))

    def _end(self, product: Value, pending: list[Value]) -> Value:
        """The last of `pending` through which every use of `product` passes."""
        end, reached, open_uses = product, {product}, len(self._users[product])
        for value in pending:
            if uses := len(reached.intersection(value.inputs)):
                if uses == open_uses:
                    end = value
                reached.add(value)
                open_uses += len(self._users[value]) - uses
        return end

    def _fit(self, value: Value) -> _Draft:
        """Stores inputs of `value`, the largest first, until the rest is within one program's limits."""
        while (draft := self._draft(value)) is None:
            self._store(max(value.inputs, key=lambda source: len(self._pending(source))))
        return draft

    def _store(self, value: Value) -> None:
        pending = self._pending(value)
        for product in pending:
            if isinstance(product, LayerCall) and (end := self._end(product, pending)) is not value:
                self._store(end)
        y, program, operands, vectors = self._fit(value)
        own = None if y in self._stored else _own_epilogue(y).vectors
        table = self._table(vectors, value.width or self._graph.in_features, own) if vectors else own
        epilogue = Elementwise(tuple(program), tuple(self._stored[operand] for operand in operands), table)
        if y in self._stored:
            self._add(value, Map(self._stored[y], epilogue))
            return
        assert isinstance(y, LayerCall)
        (source,) = y.inputs
        if (norm := self._fused_norms.get(source)) is not None:
            (source,) = source.inputs
        self._add(value, Product(self._stored[source], y.step.weights, y.step.bias, epilogue, norm))

    def _add(self, value: Value, step: Step) -> None:
        self._steps.append(step)
        self._stored[value] = len(self._steps)

    def _draft(self, value: Value) -> _Draft | None:
        """None if `value` is too much for one step."""
        pending = self._pending(value)
        operations = [operation for operation in pending if isinstance(operation, Operation)]
        if len(operations) > MAX_OPERATIONS:
            return None
        inputs = dict.fromkeys(source for operation in operations for source in operation.inputs)
        operands = [source for source in inputs if source in self._stored]
        vectors = [source for source in inputs if isinstance(source, Fixed) and source.width != 1]
        y: Value | None = next((product for product in pending if isinstance(product, LayerCall)), None)
        own = Elementwise() if y is None else _own_epilogue(y)
        if y is None:
            y = operands.pop(0)
        elif own.operands:
            operands = list(dict.fromkeys([*y.inputs, *operands]))
        first_vector = 0 if own.vectors is None else len(own.vectors)
        leaves: dict[Value, Expression] = {
            source: Operand(Source.CONSTANT, constant=source.vector.item())
            for source in inputs
            if isinstance(source, Fixed) and source.width == 1
        }
        leaves |= {vector: Operand(Source.VECTOR, row) for row, vector in enumerate(vectors, first_vector)}
        leaves |= {operand: Operand(Source.X, position) for position, operand in enumerate(operands)}
        program = _after(own.program, _compile(operations, leaves | {y: Y}))
        fits = (
            len(operands) <= MAX_OPERANDS
            and first_vector + len(vectors) <= _MAX_VECTORS
            and len(program) <= MAX_INSTRUCTIONS
            and _slots(program) <= SLOTS
        )
        return _Draft(y, program, operands, vectors) if fits else None

    def _table(self, vectors: list[Fixed], width: int, first_rows: Tensor | None = None) -> Tensor:
        key = (width, first_rows, *vectors)
        if key not in self._tables:
            rows = torch.stack([fixed.vector.expand(width) for fixed in vectors]).to(self._device)
            self._tables[key] = rows if first_rows is None else torch.cat([first_rows, rows])
        return self._tables[key]


def _own_epilogue(product: Value) -> Elementwise:
    assert isinstance(product, LayerCall)
    return product.step.epilogue


def _compile(operations: list[Operation], leaves: dict[Value, Expression]) -> list[Instruction]:
    """The program for the last operation. One that is read twice runs once, and waits in a slot."""
    expressions, held = dict(leaves), Y
    reads = Counter(source for operation in operations for source in operation.inputs)
    unread = reads.copy()
    slots: dict[Value, int] = {}
    # What each expression reads is counted off only when the expression is emitted, which frees the slots.
    beneath: dict[Value, list[Value]] = {}
    program: list[Instruction] = []
    for operation in operations:
        expression = Node(operation.op, tuple(expressions[source] for source in operation.inputs))
        sources = [leaf for source in operation.inputs for leaf in beneath.get(source, [source])]
        if reads[operation] == 1:
            expressions[operation], beneath[operation] = expression, sources
            continue
        program += compile_expression(expression, max(slots.values(), default=-1) + 1, held)
        if reads[operation]:
            unread.subtract(sources)
            slots = {value: slot for value, slot in slots.items() if unread[value]}
            slots[operation] = slot = next(slot for slot in count() if slot not in slots.values())
            program.append(Instruction(Op.STORE, slot=slot))
            expressions[operation] = held = Operand(Source.SLOT, slot)
    return program


def _after(own: tuple[Instruction, ...], program: list[Instruction]) -> list[Instruction]:
    """A layer's own epilogue, and then `program`, whose `y` is that epilogue's result."""
    if not own or all(instruction.operand != Y for instruction in program):
        return [*own, *program]
    kept = Operand(Source.SLOT, _slots(program))
    rest = [step._replace(operand=kept) if step.operand == Y else step for step in program]
    return [*own, Instruction(Op.STORE, slot=kept.position), *rest]


def _slots(program: Iterable[Instruction]) -> int:
    return max((instruction.slot + 1 for instruction in program if instruction.op == Op.STORE), default=0)
