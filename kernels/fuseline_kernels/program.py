"""The accumulator machine that epilogues compile to. csrc/epilogue.cuh mirrors these numbers."""

import struct
from collections.abc import Iterable
from enum import IntEnum, auto
from typing import NamedTuple

SLOTS = 7  # with the accumulator, eight live values
MAX_INSTRUCTIONS = 320  # an expression's 64 operations take at most five each


class Op(IntEnum):
    """What an instruction does to the accumulator `a`, given its operand `b`."""

    LOAD = 0  # a = b
    STORE = auto()  # slots[slot] = a
    WHERE = auto()  # a = a if slots[slot] != 0 else b
    ADD = auto()
    SUBTRACT = auto()
    SUBTRACT_FROM = auto()  # a = b - a
    MULTIPLY = auto()
    DIVIDE = auto()
    DIVIDE_INTO = auto()  # a = b / a
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    LEAKY_RELU = auto()  # b is the slope
    RELU = auto()
    ABS = auto()
    EXP = auto()
    TANH = auto()
    SIGMOID = auto()
    SILU = auto()
    SOFTPLUS = auto()
    MISH = auto()
    GELU = auto()
    GELU_TANH = auto()
    NUDGE = auto()  # a += b * min(|a|, FLT_MAX) + b * 2^-100; only monotone.py emits it


class Source(IntEnum):
    NONE = 0
    CONSTANT = auto()
    Y = auto()
    X = auto()
    VECTOR = auto()
    SLOT = auto()


class Operand(NamedTuple):
    source: Source = Source.NONE
    position: int = 0  # which vector or slot
    constant: float = 0.0


Y = Operand(Source.Y)


class Instruction(NamedTuple):
    op: Op
    operand: Operand = Operand()
    slot: int = 0


def encode(program: Iterable[Instruction]) -> tuple[int, ...]:
    """Eight bytes an instruction, as the kernels read them. The accumulator starts as `y`."""
    words = (
        struct.pack("<BBBBf", op, operand.source, operand.position, slot, operand.constant)
        for op, operand, slot in program
    )
    return tuple(int.from_bytes(word, "little", signed=True) for word in words)
