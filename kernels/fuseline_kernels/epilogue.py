"""The epilogue language: a whitelist over Python's expression syntax. Nothing is ever evaluated."""

import ast
import copy
import difflib
import keyword
import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from .compiler import Expression, Node, compile_expression
from .program import SLOTS, Op, Operand, Source

MAX_CHARACTERS = 1024
MAX_OPERATIONS = 64

_OPERATORS: dict[type[ast.AST], Op] = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUBTRACT,
    ast.Mult: Op.MULTIPLY,
    ast.Div: Op.DIVIDE,
    ast.Lt: Op.LESS,
    ast.LtE: Op.LESS_EQUAL,
    ast.Gt: Op.GREATER,
    ast.GtE: Op.GREATER_EQUAL,
}
_UNARY = ("relu", "gelu", "gelu_tanh", "silu", "mish", "sigmoid", "tanh", "softplus", "exp", "abs")
# Parameters are named as in torch, and those with "?" may be left out.
_SIGNATURES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_UNARY, ("input",)),
    "leaky_relu": ("input", "negative_slope?"),
    "clamp": ("input", "min?", "max?"),
    "minimum": ("input", "other"),
    "maximum": ("input", "other"),
    "where": ("condition", "input", "other"),
}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class EpilogueError(ValueError):
    """An epilogue is not in the language, or is over one of its limits."""


class Epilogue:
    """A checked expression over `y`, `x` and a layer's named vectors, and the program that computes it."""

    def __init__(self, text: str, vector_names: Iterable[str] = ()) -> None:
        tree = _parse(text)
        reader = _Reader(list(vector_names))
        self.program = compile_expression(reader.read(tree))
        if any(instruction.slot >= SLOTS for instruction in self.program):
            raise EpilogueError(f"the epilogue needs more than {SLOTS + 1} live values")
        self.text = text
        self.canonical = ast.unparse(tree)
        self.uses_input = reader.uses_input
        #: The vectors that the expression reads, in the order that the program numbers them.
        self.vector_names = tuple(reader.used_vectors)

    def with_constants(self, constants: Mapping[str, float]) -> "Epilogue":
        """A copy in which these vectors are numbers in the program, and so take no memory."""
        folded = copy.copy(self)
        folded.vector_names = tuple(name for name in self.vector_names if name not in constants)

        def replaced(operand: Operand) -> Operand:
            if operand.source != Source.VECTOR:
                return operand
            if (name := self.vector_names[operand.position]) in constants:
                return Operand(Source.CONSTANT, constant=constants[name])
            return Operand(Source.VECTOR, folded.vector_names.index(name))

        folded.program = tuple(step._replace(operand=replaced(step.operand)) for step in self.program)
        return folded

    def __repr__(self) -> str:
        return f"Epilogue({self.text!r})"


def _parse(text: str) -> ast.expr:
    if not isinstance(text, str):
        raise EpilogueError(f"an epilogue is a string such as 'relu(y)', got {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise EpilogueError(f"the epilogue has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    # Joining the lines lets a YAML block scalar hold a long expression. A comment ends with its own line.
    joined = " ".join(re.sub(r"#[^\r\n]*", "", text).split())
    if not joined:
        raise EpilogueError("the epilogue is empty; 'y' leaves the result as it is")
    try:
        return ast.parse(joined, mode="eval").body
    except SyntaxError as error:
        raise EpilogueError(f"the epilogue {text!r} is not an expression: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise EpilogueError(f"the epilogue {text!r} is not an expression: {error}") from None


def _constant(value: float) -> Operand:
    if abs(value) > _FLOAT32_MAX and abs(value) != math.inf:
        raise EpilogueError("a number in the epilogue is too large for float32")
    return Operand(Source.CONSTANT, constant=float(np.float32(value)))


def _unknown(kind: str, name: str, known: list[str]) -> EpilogueError:
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"expected one of {', '.join(known)}"
    return EpilogueError(f"unknown {kind} {name!r} in the epilogue; {hint}")


class _Reader:
    """Turns a syntax tree into an expression, refusing all that the language does not have."""

    def __init__(self, vector_names: list[str]) -> None:
        for name in vector_names:
            if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
                raise EpilogueError(f"the vector name {name!r} is not an identifier")
            if name in ("x", "y") or name in _SIGNATURES:
                raise EpilogueError(f"the vector name {name!r} is taken by the epilogue language")
        self._vector_names = vector_names
        self._operations = 0
        self.used_vectors: list[str] = []
        self.uses_input = False

    def read(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                return _constant(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as value)):
                return _constant(-value)
            case ast.Name(name):
                return self._name(name)
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise EpilogueError(f"the epilogue has more than {MAX_OPERATIONS} operations")
        match node:
            case ast.UnaryOp(ast.USub(), operand):
                return Node(Op.MULTIPLY, (self.read(operand), _constant(-1)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return Node(_OPERATORS[type(op)], (self.read(left), self.read(right)))
            case ast.Call(ast.Name(name)):
                return self._call(name, node)
        raise EpilogueError(
            f"the epilogue has an unsupported {_describe(node)} at column {node.col_offset + 1}; it may hold "
            f"numbers, names, + - * /, one of < <= > >= at a time, and {', '.join(_SIGNATURES)}"
        )

    def _name(self, name: str) -> Operand:
        if name == "y":
            return Operand(Source.Y)
        if name == "x":
            self.uses_input = True
            return Operand(Source.X)
        if name in _SIGNATURES:
            raise EpilogueError(f"{name!r} in the epilogue is a function; call it, as in {name}(y)")
        if name not in self._vector_names:
            raise _unknown("name", name, ["y", "x", *self._vector_names])
        if name not in self.used_vectors:
            self.used_vectors.append(name)
        return Operand(Source.VECTOR, self.used_vectors.index(name))

    def _call(self, name: str, call: ast.Call) -> Expression:
        if name not in _SIGNATURES:
            raise _unknown("function", name, list(_SIGNATURES))
        arguments = {key: self.read(value) for key, value in _bind(name, call).items()}
        if name == "clamp":
            if len(arguments) == 1:
                raise EpilogueError("clamp in the epilogue needs min, max or both")
            clamped = arguments["input"]
            for bound, op in (("min", Op.MAXIMUM), ("max", Op.MINIMUM)):
                if bound in arguments:
                    clamped = Node(op, (clamped, arguments[bound]))
            return clamped
        if name == "leaky_relu":
            arguments.setdefault("negative_slope", _constant(0.01))
        return Node(Op[name.upper()], tuple(arguments.values()))


def _bind(name: str, call: ast.Call) -> dict[str, ast.expr]:
    """A call's arguments by parameter, in the signature's order. `None` counts as left out."""
    signature = _SIGNATURES[name]
    parameters = [parameter.rstrip("?") for parameter in signature]
    given: dict[str | None, ast.expr] = dict(zip(parameters, call.args, strict=False))
    given.update((named.arg, named.value) for named in call.keywords)
    bound = {
        parameter: value
        for parameter in parameters
        if (value := given.get(parameter)) and not (isinstance(value, ast.Constant) and value.value is None)
    }
    missing = any(parameter not in bound for parameter in signature if not parameter.endswith("?"))
    if missing or len(given.keys() & parameters) != len(call.args) + len(call.keywords):
        usage = ", ".join(f"[{p[:-1]}]" if p.endswith("?") else p for p in signature)
        raise EpilogueError(f"wrong arguments to {name} in the epilogue; expected {name}({usage})")
    return bound


def _describe(node: ast.expr) -> str:
    match node:
        case ast.BinOp(op=op) | ast.UnaryOp(op=op) | ast.BoolOp(op=op) | ast.Compare(ops=[op]):
            return f"operator ({type(op).__name__})"
        case ast.Compare():
            return "chain of comparisons"
        case ast.Constant(value):
            return f"value ({value!r})"
        case ast.Call(ast.Attribute(attr=name)):
            return f"dotted call (write {name}(...) alone)"
    return f"construct ({type(node).__name__})"
