"""Resolving the names in one statement's expressions, and giving them types."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tcjit.errors import Error, TypeMismatch
from tcjit.lang import syntax
from tcjit.lang.builtins import ARITY, CONSTANTS, EXPANSIONS, FLOAT_CLAMP, KEEP_INTEGERS, REDEFINABLE, SPECIAL_FORMS
from tcjit.lang.check import bits, complex_numbers, promotion
from tcjit.lang.check.promotion import Typed
from tcjit.lang.dtypes import BY_NAME, LITERAL_TYPES, DType
from tcjit.lang.parser import parse_short_form
from tcjit.lang.program import COMPARISONS, Apply, Expr, Index, Literal, Loop, Read, SizeValue, Tensor
from tcjit.lang.sizes import Signed, Size
from tcjit.lang.source import Source, Span
from tcjit.support.graph import fold, walk
from tcjit.support.messages import counted, suggest

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod"}
_COMPARISONS = {symbol: name for name, symbol in COMPARISONS.items()}
_LOGIC = {"&&": "and", "||": "or", "!": "not"}
_LARGEST_SIZE_TERMS, _LARGEST_SIZE_BITS = 100, 512


@dataclass
class Scope:
    """The names that last from one statement to the next."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    sizes: set[str] = field(default_factory=set)
    numbers: set[str] = field(default_factory=set)  # inputs that promote as literals do
    targets: set[str] = field(default_factory=set)  # written or promised, perhaps further down
    updated: set[str] = field(default_factory=set)  # inputs that are results too
    assembled: set[str] = field(default_factory=set)  # results that have their declared lengths from the first write
    scalar_sizes: set[str] = field(default_factory=set)  # integer inputs that are taken as sizes
    bounding: set[str] = field(default_factory=set)  # the sizes that some range or box has depended on
    products: dict[str, tuple[DType, str]] = field(default_factory=dict)  # integer ones that tensors hold, with the fix
    loops: tuple[Loop, ...] = ()  # around the statement at hand
    literals: set[str] = field(default_factory=set)  # tensors that were first written with literals alone
    widened: dict[str, DType] = field(default_factory=dict)  # the types that loops have given some of those
    usual_lengths: dict[str, Size] = field(default_factory=dict)  # of some indices, for the help in an error

    def trial(self) -> "Scope":
        """A copy that a statement may be checked against, and leave no trace."""
        return replace(self, tensors=dict(self.tensors), products=dict(self.products), literals=set(self.literals))

    def kind_of(self, name: str) -> str | None:
        return "tensor" if name in self.tensors else "size" if name in self.sizes else None


def read_before_write(name: str, span: Span, scope: Scope, subscripts: Sequence[syntax.Expr] = ()) -> Error:
    fix = first_value_fix(name, subscripts, scope) if scope.loops else "move the statement that writes it up"
    if not scope.loops and any(each.text in ("+", "-") for each in subscripts):
        fix += f"; for a recurrence, write '=' with the read inside pad: 'pad({span.text}, 0)'"
    return span.error(f"undefined variable '{name}': it is read before its first write", fix)


def first_value_fix(name: str, subscripts: Sequence[syntax.Expr], scope: Scope, value: str = "0.0") -> str:
    lengths: dict[str, Size | str] = {}
    for dim, subscript in enumerate(subscripts):
        names = (each.text for each in walk([subscript]) if each.text not in lengths)
        index = next((each for each in names if each in scope.usual_lengths), f"i{dim}")
        lengths[index] = scope.usual_lengths.get(index, "length")
    clauses = ", ".join(f"{index} in 0:{length}" for index, length in lengths.items())
    statement = f"{name}({', '.join(lengths)}) = {value} where {clauses}" if lengths else f"{name} = {value}"
    return f"give it a first value before the loop, such as '{statement}'"


def require_integer(value: Typed, span: Span) -> None:
    if value.type.is_float:
        fix = f"convert it: int32({span.text})"
        raise span.error(f"expected integral type, but this is {value.type}", fix, TypeMismatch)


class ExpressionChecker:
    def __init__(self, scope: Scope, constants: Container[str] = CONSTANTS) -> None:
        """The names of the `constants` are not taken for indices, unless the left side or a clause makes them so."""
        self.scope, self.constants = scope, constants
        self.macros: dict[str, tuple[Typed, Typed]] = {}  # each as data, and as part of a subscript
        self.indices = {loop.index: loop.span for loop in scope.loops}  # where each first appears
        self.recurring: str | None = None  # a target with no type yet, whose padded reads give their fills
        self.stand_ins: dict[str, Typed] = {}  # what reads of these tensors give instead
        self.reads: list[Read] = []
        self._positional: set[syntax.Expr] = set()  # inside subscripts and bounds
        self._padded: set[syntax.Expr] = set()
        self._types: set[syntax.Expr] = set()  # the first arguments of bitcast
        self._read_of: dict[syntax.Expr, Read] = {}

    def kind_of(self, name: str) -> str | None:
        return "macro" if name in self.macros else "index" if name in self.indices else self.scope.kind_of(name)

    def index(self, name: syntax.Expr) -> Typed:
        syntax.refuse_builtin_name(name)
        self.indices.setdefault(name.text, name.span)
        return Typed(Index(DType.INT64, (), name.text), DType.INT32)

    def check(self, expr: syntax.Expr, is_position: bool = False) -> Typed:
        """A position is a subscript or a bound. There, an input that acts as a size has a size's type too."""
        calls = [node for node in walk([expr]) if isinstance(node, syntax.Call)]
        self._padded = {operand for call in calls if self._form(call) == "pad" for operand in call.operands[:1]}
        self._types = {operand for call in calls if self._form(call) == "bitcast" for operand in call.operands[:1]}
        reads = [call for call in calls if self._kind_called(call) == "tensor" and not self._form(call)]
        self._positional = set(walk([expr] if is_position else [each for read in reads for each in read.operands]))
        for call in filter(self._is_unknown, calls):  # or a whole tensor that it takes would get the blame
            if any(isinstance(x, syntax.Name) and self.kind_of(x.text) == "tensor" for x in call.operands):
                raise self._undefined(call.text, call.span)
        return fold(expr, self._visit)

    def macro(self, expr: syntax.Expr) -> tuple[Typed, Typed]:
        as_data = self.check(expr)
        return as_data, self.check(expr, is_position=True) if self.scope.scalar_sizes else as_data

    def subscript(self, expr: syntax.Expr) -> Expr:
        return _as_subscript(self.check(expr, is_position=True), expr.span)

    def _kind_called(self, call: syntax.Expr) -> str | None:
        return None if isinstance(call, syntax.BuiltIn) else self.kind_of(call.text)

    def _is_unknown(self, call: syntax.Expr) -> bool:
        is_named = any(call.text in names for names in (self.scope.targets, ARITY, BY_NAME))
        return not (is_named or self._kind_called(call) or self._form(call))

    def _form(self, call: syntax.Expr) -> str | None:
        """The special form or expansion that is called. The program's own name wins, unless it takes no subscripts."""
        if call.text not in SPECIAL_FORMS and call.text not in EXPANSIONS:
            return None
        if isinstance(call, syntax.BuiltIn):
            return call.text
        if own := self.scope.tensors.get(call.text):
            return call.text if not own.box and call.operands else None
        return None if call.text in self.scope.targets else call.text

    def _visit(self, node: syntax.Expr, operands: list[Typed]) -> Typed:
        match node:
            case syntax.Name() if node in self._types:
                return promotion.of_size(Size.of(0))
            case syntax.Number():
                return _number(node)
            case syntax.Name():
                return self._name(node)
            case syntax.CastLike():
                return self._cast_like(node, operands)
            case syntax.LengthOf():
                return self._length(node)
            case syntax.Call() if form := self._form(node):
                complex_numbers.require_defined(form, operands, node.span)
                return (self._pad if form == "pad" else _FORMS.get(form, _expanded))(node, operands)
            case syntax.Call() if node.text == self.recurring and node in self._padded:
                return promotion.of_size(Size.of(0))
            case syntax.Call():
                return self._call(node, operands)
        complex_numbers.require_defined(node.text, operands, node.span)
        return _limit_size(_operator(node, operands), node.span)

    def _name(self, node: syntax.Expr) -> Typed:
        match self.kind_of(node.text):
            case "macro":
                return self.macros[node.text][node in self._positional]
            case "tensor":
                return self._read(node, [])
            case "size":
                return promotion.of_size(Size.of(node.text))
            case None if node.text in self.constants:
                return promotion.of_float(CONSTANTS[node.text])
        return self.index(node)

    def _length(self, node: syntax.Expr) -> Typed:
        name, _, dim = node.text.partition(".")
        if name not in self.scope.tensors:
            raise self._undefined(name, node.span)
        box = self.scope.tensors[name].box
        if len(dim) > 9 or int(dim) >= len(box):
            raise node.span.error(f"'{name}' has {counted(len(box), 'dimension')}", "dimensions count from 0")
        return promotion.of_size(box[int(dim)].length)

    def _cast_like(self, node: syntax.Expr, operands: Sequence[Typed]) -> Typed:
        syntax.require_arguments(node, ["value"])
        if (name := node.text.partition(".")[0]) not in self.scope.tensors:
            raise self._undefined(name, node.span)
        return _cast(operands[0], self._name_type(name), node.span)

    def _name_type(self, name: str) -> DType:
        """A Python number has the type that a literal would."""
        dtype, is_number = self.scope.tensors[name].dtype, name in self.scope.numbers
        return LITERAL_TYPES.get(dtype, dtype) if is_number else dtype

    def _call(self, node: syntax.Expr, operands: Sequence[Typed]) -> Typed:
        name, kind = node.text, self._kind_called(node)
        if kind == "tensor":
            return self._read(node, operands)
        if (
            name in self.scope.targets
            and kind is None
            and type(node) is syntax.Call
            and (name in REDEFINABLE or name not in ARITY)
        ):
            raise read_before_write(name, node.span, self.scope, node.operands)
        if name not in ARITY and name not in BY_NAME:
            if kind:
                raise node.span.error(f"the {kind} '{name}' takes no subscripts", f"write '{name}' alone")
            raise self._undefined(name, node.span)
        syntax.require_arguments(node, "abcd"[: ARITY.get(name, 1)])
        if name in BY_NAME:
            return _cast(operands[0], BY_NAME[name], node.span)
        complex_numbers.require_defined(name, operands, node.span)
        if name == "abs" and operands[0].type.is_complex:
            return complex_numbers.part_of(name, operands[0])
        return promotion.arithmetic(name, operands, DType.BOOL if name in KEEP_INTEGERS else DType.FLOAT32)

    def _pad(self, node: syntax.Expr, operands: Sequence[Typed]) -> Typed:
        fix = "write pad(x(i - 1), 0), and apply any arithmetic to that"
        if len(operands) != 2:
            raise node.span.error(f"'pad' takes 2 arguments, but has {len(operands)}", fix)
        if isinstance(node.operands[0], syntax.Call) and node.operands[0].text == self.recurring:
            return operands[1]
        read = self._read_of.get(node.operands[0])
        if read is None or not read.operands:
            raise node.operands[0].span.error("the first argument of 'pad' must be a read with subscripts", fix)
        if operands[1].type.is_complex and not read.dtype.is_complex:
            fix = f"pad each part, or copy '{read.tensor}' to a complex tensor first"
            raise node.span.error("a real read cannot be padded with a complex number", fix, TypeMismatch)
        if read.tensor in self.stand_ins:  # a statement reads its own target only where it writes
            return promotion.cast(operands[0], promotion.common_type(operands))
        return promotion.pad(read, operands)

    def _read(self, node: syntax.Expr, subscripts: Sequence[Typed]) -> Typed:
        tensor = self.scope.tensors[node.text]
        if len(subscripts) != len(tensor.box):
            message = f"'{tensor.name}' has {counted(len(tensor.box), 'dimension')}"
            raise node.span.error(
                f"{message}, but is read with {counted(len(subscripts), 'subscript')}",
                f"give one subscript for each dimension of {tensor}",
            )
        if tensor.name in self.scope.scalar_sizes:
            size = promotion.of_size(Size.of(Signed(tensor.name)))
            is_plain = node in self._positional or tensor.name in self.scope.numbers
            return size if is_plain else promotion.cast(size, tensor.dtype)
        operands = tuple(map(_as_subscript, subscripts, (written.span for written in node.operands)))
        self._read_of[node] = read = Read(tensor.dtype, operands, tensor.name, node.span, node in self._padded)
        self.reads.append(read)
        if tensor.name in self.stand_ins:
            return self.stand_ins[tensor.name]
        if tensor.name in self.scope.numbers:
            return Typed(read, self._name_type(tensor.name), literal=True)
        return Typed(promotion.convert(read, tensor.dtype.computed_as), tensor.dtype)

    def _undefined(self, name: str, span: Span) -> Error:
        fix = suggest(name, [*self.scope.tensors, *ARITY, *EXPANSIONS, *sorted(SPECIAL_FORMS)])
        return span.error(
            f"undefined variable '{name}': it is neither a tensor nor a built-in",
            fix or "add it to the inputs, write it first, or define a function of that name",
        )


def _cast(value: Typed, dtype: DType, span: Span) -> Typed:
    if not dtype.is_complex:
        complex_numbers.require_defined(dtype.keyword, [value], span)
    return promotion.cast(value, dtype)


def _complex(call: syntax.Expr, operands: Sequence[Typed]) -> Typed:
    syntax.require_arguments(call, ("re", "im"))
    return complex_numbers.from_parts(operands)


def _part(call: syntax.Expr, operands: Sequence[Typed]) -> Typed:
    syntax.require_arguments(call, "z")
    return complex_numbers.part_of(call.text, operands[0])


def _expanded(call: syntax.Expr, operands: Sequence[Typed]) -> Typed:
    parameters, text = EXPANSIONS[call.text]
    syntax.require_arguments(call, parameters.split())
    inner = ExpressionChecker(Scope())
    inner.macros = {name: (each, each) for name, each in zip(parameters.split(), operands, strict=True)}
    return inner.check(_parsed(FLOAT_CLAMP if call.text == "clamp" and operands[0].type.is_float else text))


@cache
def _parsed(text: str) -> syntax.Expr:
    return parse_short_form(Source(f"y = {text}", "<built-in>"), "built_in", (), None).statements[0].value


def _bitcast(call: syntax.Expr, operands: Sequence[Typed]) -> Typed:
    syntax.require_arguments(call, ("int32", "x"))
    written = call.operands[0]
    if not isinstance(written, syntax.Name) or written.text not in BY_NAME:
        fix = suggest(written.text, BY_NAME) or "write bitcast(int32, x)"
        raise written.span.error("the first argument of 'bitcast' must be a type", fix)
    if BY_NAME[written.text].is_complex:
        raise written.span.error("'bitcast' gives only real numbers", "write complex(re, im)")
    return bits.bitcast(operands[1], BY_NAME[written.text], call.span)


def _random(call: syntax.Expr, operands: Sequence[Typed]) -> Typed:
    if not operands:
        raise call.span.error("'random' needs a seed", "write random(seed, i), and add the input 'int64 seed'")
    for operand, written in zip(operands, call.operands, strict=True):
        require_integer(operand, written.span)
    return bits.random(operands)


def _as_subscript(value: Typed, span: Span) -> Expr:
    require_integer(value, span)
    return promotion.convert(value.expr, DType.INT64)


def _number(node: syntax.Expr) -> Typed:
    if node.text[:2].lower() == "0x":
        return _hexadecimal(node)
    if not node.text.isdigit():
        return promotion.of_float(float(node.text))
    digits = node.text.lstrip("0") or "0"
    if len(digits) > 19 or int(digits) > DType.INT64.limits[1]:
        raise node.span.error("this integer does not fit in 64 bits", "add '.0' to make it a float")
    return promotion.of_size(Size.of(int(digits)), literal=True)


def _hexadecimal(node: syntax.Expr) -> Typed:
    if (value := int(node.text, 16)) > DType.UINT64.limits[1]:
        raise node.span.error("this integer does not fit in 64 bits", "write at most 16 digits")
    if value > DType.INT64.limits[1]:
        return Typed(Literal(DType.UINT64, (), value), DType.UINT64)
    return promotion.of_size(Size.of(value), literal=True)


_FORMS = {"bitcast": _bitcast, "random": _random, "complex": _complex, "real": _part, "imag": _part, "conj": _part}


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
    if symbol in bits.SYMBOLS:
        return bits.bit_operation(symbol, operands, node.span)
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
