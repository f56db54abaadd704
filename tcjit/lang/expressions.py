"""Resolving the names in one statement's expressions, and giving them types."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tcjit.errors import Error, TypeMismatch
from tcjit.graph import fold
from tcjit.lang import promotion, syntax
from tcjit.lang.builtins import ARITY, KEEP_INTEGERS, REDEFINABLE
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.program import Apply, Index, Read, SizeValue, Tensor
from tcjit.lang.promotion import Typed
from tcjit.lang.sizes import Size
from tcjit.lang.source import Span
from tcjit.messages import counted, suggest

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod"}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_LOGIC = {"&&": "and", "||": "or", "!": "not"}
_LARGEST_SIZE_TERMS, _LARGEST_SIZE_BITS = 100, 512


@dataclass
class Scope:
    """The names that last from one statement to the next."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    sizes: set[str] = field(default_factory=set)
    numbers: set[str] = field(default_factory=set)  # inputs that promote as literals do
    targets: set[str] = field(default_factory=set)  # written or promised, perhaps further down

    def kind_of(self, name: str) -> str | None:
        return "tensor" if name in self.tensors else "size" if name in self.sizes else None


def refuse_builtin_name(name: syntax.Expr) -> None:
    if name.text in ARITY and name.text not in REDEFINABLE:
        raise name.span.error(f"'{name.text}' is a built-in function and cannot be redefined", "choose another name")


def read_before_write(name: str, span: Span) -> Error:
    return span.error(
        f"undefined variable '{name}': it is read before its first write", "move the statement that writes it up"
    )


def require_integer(value: Typed, span: Span) -> None:
    if value.type.is_float:
        fix = f"convert it: int32({span.text})"
        raise span.error(f"expected integral type, but this is {value.type}", fix, TypeMismatch)


class ExpressionChecker:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.macros: dict[str, Typed] = {}
        self.indices: dict[str, Span] = {}  # where each first appears
        self.stand_ins: dict[str, Typed] = {}  # what reads of these tensors give instead
        self.reads: list[Read] = []

    def kind_of(self, name: str) -> str | None:
        return "macro" if name in self.macros else "index" if name in self.indices else self.scope.kind_of(name)

    def index(self, name: syntax.Expr) -> Typed:
        refuse_builtin_name(name)
        self.indices.setdefault(name.text, name.span)
        return Typed(Index(DType.INT64, (), name.text), DType.INT32)

    def check(self, expr: syntax.Expr) -> Typed:
        return fold(expr, self._visit)

    def _visit(self, node: syntax.Expr, operands: list[Typed]) -> Typed:
        match node:
            case syntax.Number():
                return _number(node)
            case syntax.Name():
                return self._name(node)
            case syntax.LengthOf():
                return self._length(node)
            case syntax.Call():
                return self._call(node, operands)
        return _limit_size(_operator(node, operands), node.span)

    def _name(self, node: syntax.Expr) -> Typed:
        match self.kind_of(node.text):
            case "macro":
                return self.macros[node.text]
            case "tensor":
                return self._read(node, [])
            case "size":
                return promotion.of_size(Size.of(node.text))
            case None if node.text == "inf":
                return promotion.of_float(math.inf)
        return self.index(node)

    def _length(self, node: syntax.Expr) -> Typed:
        name, _, dim = node.text.partition(".")
        if name not in self.scope.tensors:
            raise self._undefined(name, node.span)
        box = self.scope.tensors[name].box
        if len(dim) > 9 or int(dim) >= len(box):
            raise node.span.error(f"'{name}' has {counted(len(box), 'dimension')}", "dimensions count from 0")
        return promotion.of_size(box[int(dim)].length)

    def _call(self, node: syntax.Expr, operands: Sequence[Typed]) -> Typed:
        name, kind = node.text, self.kind_of(node.text)
        if kind == "tensor":
            return self._read(node, operands)
        if name in self.scope.targets and kind is None and (name in REDEFINABLE or name not in ARITY):
            raise read_before_write(name, node.span)
        if name not in ARITY and name not in BY_NAME:
            if kind:
                raise node.span.error(f"the {kind} '{name}' takes no subscripts", f"write '{name}' alone")
            raise self._undefined(name, node.span)
        arity = ARITY.get(name, 1)
        if len(operands) != arity:
            message = f"'{name}' takes {counted(arity, 'argument')}, but has {len(operands)}"
            raise node.span.error(message, f"write {name}({', '.join('abcd'[:arity])})")
        if name in BY_NAME:
            return promotion.cast(operands[0], BY_NAME[name])
        return promotion.arithmetic(name, operands, DType.BOOL if name in KEEP_INTEGERS else DType.FLOAT32)

    def _read(self, node: syntax.Expr, subscripts: Sequence[Typed]) -> Typed:
        tensor = self.scope.tensors[node.text]
        if len(subscripts) != len(tensor.box):
            message = f"'{tensor.name}' has {counted(len(tensor.box), 'dimension')}"
            raise node.span.error(
                f"{message}, but is read with {counted(len(subscripts), 'subscript')}",
                f"give one subscript for each dimension of {tensor}",
            )
        for subscript, written in zip(subscripts, node.operands, strict=True):
            require_integer(subscript, written.span)
        operands = tuple(promotion.convert(subscript.expr, DType.INT64) for subscript in subscripts)
        read = Read(tensor.dtype, operands, tensor.name, node.span)
        self.reads.append(read)
        if tensor.name in self.stand_ins:
            return self.stand_ins[tensor.name]
        if tensor.name in self.scope.numbers:
            literal_type = {DType.FLOAT64: DType.FLOAT32, DType.INT64: DType.INT32}.get(tensor.dtype, tensor.dtype)
            return Typed(read, literal_type, literal=True)
        return Typed(promotion.convert(read, tensor.dtype.computed_as), tensor.dtype)

    def _undefined(self, name: str, span: Span) -> Error:
        fix = suggest(name, [*self.scope.tensors, *ARITY])
        return span.error(
            f"undefined variable '{name}': it is neither a tensor nor a built-in",
            fix or "add it to the inputs, or write it first; one function cannot call another",
        )


def _number(node: syntax.Expr) -> Typed:
    if not node.text.isdigit():
        return promotion.of_float(float(node.text))
    digits = node.text.lstrip("0") or "0"
    if len(digits) > 19 or int(digits) > DType.INT64.limits[1]:
        raise node.span.error("this integer does not fit in 64 bits", "add '.0' to make it a float")
    return promotion.of_size(Size.of(int(digits)), literal=True)


def _operator(node: syntax.Expr, operands: Sequence[Typed]) -> Typed:
    symbol = node.text
    if symbol == "?:":
        _require_bool(operands[0], node.operands[0].span)
        return promotion.choose(operands[0], operands[1:])
    if symbol in _LOGIC:
        for operand, written in zip(operands, node.operands, strict=True):
            _require_bool(operand, written.span)
        applied = Apply(DType.BOOL, tuple(operand.expr for operand in operands), _LOGIC[symbol])
        return Typed(applied, DType.BOOL, all(operand.literal for operand in operands))
    if symbol in _COMPARISONS:
        return promotion.compare(_COMPARISONS[symbol], operands)
    return promotion.arithmetic(_ARITHMETIC[symbol] if len(operands) == 2 else "neg", operands)


def _require_bool(value: Typed, span: Span) -> None:
    if value.type is not DType.BOOL:
        raise span.error(f"a condition must be bool, but this is {value.type}", f"write {span.text} != 0", TypeMismatch)


def _limit_size(value: Typed, span: Span) -> Typed:
    terms = value.expr.size.terms if isinstance(value.expr, SizeValue) else ()
    widest = max((abs(coefficient).bit_length() + len(factors) for factors, coefficient in terms), default=0)
    if len(terms) > _LARGEST_SIZE_TERMS or widest > _LARGEST_SIZE_BITS:
        raise span.error("this expression in the sizes is too large to keep exact", "compute it in double")
    return value
