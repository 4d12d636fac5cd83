"""Orders an expression's operations for the accumulator machine, using few slots."""

import math
from typing import NamedTuple, TypeAlias

from .program import Instruction, Op, Operand, Source, Y

# The operation that gives the same result when its two arguments change places.
_MIRRORED = {
    Op.ADD: Op.ADD,
    Op.MULTIPLY: Op.MULTIPLY,
    Op.MINIMUM: Op.MINIMUM,
    Op.MAXIMUM: Op.MAXIMUM,
    Op.SUBTRACT: Op.SUBTRACT_FROM,
    Op.DIVIDE: Op.DIVIDE_INTO,
    Op.LESS: Op.GREATER,
    Op.LESS_EQUAL: Op.GREATER_EQUAL,
    Op.GREATER: Op.LESS,
    Op.GREATER_EQUAL: Op.LESS_EQUAL,
}


class Node(NamedTuple):
    op: Op
    arguments: tuple["Expression", ...]


Expression: TypeAlias = Node | Operand


def compile_expression(expression: Expression, free: int = 0, held: Operand = Y) -> tuple[Instruction, ...]:
    """It writes no slot below `free`. The accumulator starts as `held`."""
    program = _emit(expression, free)
    return tuple(program[1:] if program[0] == Instruction(Op.LOAD, held) else program)


def _size(expression: Expression) -> int:
    return 1 + sum(map(_size, expression.arguments)) if isinstance(expression, Node) else 0


def _emit(expression: Expression, free: int) -> list[Instruction]:
    """Instructions that leave `expression` in the accumulator and touch no slot below `free`."""
    if isinstance(expression, Operand):
        return [Instruction(Op.LOAD, expression)]
    op, arguments = expression
    if op == Op.WHERE:
        condition, chosen, other = arguments
        keep = [*_emit(condition, free), Instruction(Op.STORE, slot=free)]
        return keep + _emit_pair(op, chosen, other, free + 1, slot=free)
    if len(arguments) == 1:
        return [*_emit(arguments[0], free), Instruction(op)]
    left, right = arguments
    if op in _MIRRORED and _better_mirrored(left, right):
        return _emit_pair(_MIRRORED[op], right, left, free)
    if op == Op.DIVIDE and isinstance(right, Operand) and _has_exact_reciprocal(right):
        return _emit_pair(Op.MULTIPLY, left, right._replace(constant=1 / right.constant), free)
    return _emit_pair(op, left, right, free)


def _emit_pair(op: Op, left: Expression, right: Expression, free: int, slot: int = 0) -> list[Instruction]:
    if isinstance(right, Operand):
        return [*_emit(left, free), Instruction(op, right, slot)]
    return [
        *_emit(right, free),
        Instruction(Op.STORE, slot=free),
        *_emit(left, free + 1),
        Instruction(op, Operand(Source.SLOT, free), slot),
    ]


def _better_mirrored(left: Expression, right: Expression) -> bool:
    """A leaf on the right needs no slot; of two subtrees, the right one runs while none is held."""
    if isinstance(left, Operand):
        return isinstance(right, Node) or right == Y
    return isinstance(right, Node) and _size(left) > _size(right)


def _has_exact_reciprocal(operand: Operand) -> bool:
    mantissa, exponent = math.frexp(operand.constant)
    return operand.source == Source.CONSTANT and abs(mantissa) == 0.5 and abs(exponent) < 126
