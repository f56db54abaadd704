"""A program as pure definitions: every write makes a new tensor, and every index starts at 0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen import algebra as al
from tcjit.codegen.expr import INDEX, Const, Expr, Op, Var
from tcjit.graph import fold, walk
from tcjit.lang import program as lang
from tcjit.lang.binding import Bound, Shape
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer, Start
from tcjit.lang.reference import out_of_range_message


@dataclass(frozen=True)
class Definition:
    """`tensor` at `axes` is `value`, whose type is the tensor's."""

    tensor: str
    axes: tuple[Var, ...]
    value: Expr
    statements: frozenset[int]
    is_result: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    def at(self, subscripts: Sequence[Expr]) -> Expr:
        return al.substitute(self.value, dict(zip(self.axes, subscripts, strict=True)))


def earlier_contents(result: str) -> str:
    """The name of the extra input that holds a copy of what the caller's `out=` had."""
    return f"{result}.0"


def define(bound: Bound, scalars: frozenset[str], continued: frozenset[str]) -> tuple[list[Definition], list[str]]:
    """The definitions in order, and the message for each fault site, counted from 1.

    The last write of a tensor keeps its name, and the earlier ones are `name.1`, `name.2` and so on.
    """
    translator = _Translator(bound, scalars)
    translator.current |= {name: earlier_contents(name) for name in continued}
    for number, statement in enumerate(bound.program.statements):
        translator.translate(number, statement)
    return translator.definitions, translator.faults


class _Translator:
    def __init__(self, bound: Bound, scalars: frozenset[str]) -> None:
        self.bound = bound
        self.scalars = scalars
        self.current = {name: name for name in bound.program.inputs}
        self.writes: dict[str, int] = {}
        self.last_write = {statement.target: statement for statement in bound.program.statements}
        self.definitions: list[Definition] = []
        self.faults: list[str] = []

    def translate(self, number: int, statement: lang.Statement) -> None:
        assert not statement.scatter and not statement.gives_position
        target, ranges = statement.target, self.bound.ranges(statement)
        dtype, box = self.bound.dtype(target), self.bound.box(target)
        covered = tuple(ranges[index] for index in statement.indices)
        axes = {index: al.counter(f"{index}@{number}", len(found)) for index, found in ranges.items()}
        indices = {index: al.add(axis, ranges[index].start) for index, axis in axes.items()}

        value: Expr = al.const(statement.reducer.identity(dtype) if statement.reducer else 0, dtype.computed_as)
        if all(ranges.values()):
            value = _hoist_divisions(self._expression(statement, indices), set(axes.values()))
            if statement.reducer:
                value = _reduce(statement.reducer, [axes[index] for index in statement.reduced], value)
        if statement.reducer and statement.start is not Start.IDENTITY and target in self.current:
            position = [al.sub(indices[index], dim.start) for index, dim in zip(statement.indices, box, strict=True)]
            earlier = al.cast(al.element(self.current[target], dtype, position), value.dtype)
            value = _combine(statement.reducer, earlier, value)

        self.writes[target] = self.writes.get(target, 0) + 1
        is_last = statement is self.last_write[target]
        name = target if is_last else f"{target}.{self.writes[target]}"
        own_axes = tuple(axes[index] for index in statement.indices)
        definition = Definition(name, own_axes, al.cast(value, dtype), frozenset([number]))
        if covered != box:
            definition = self._overlay(definition, self.current[target], covered, box)
        self.definitions.append(replace(definition, is_result=is_last and target in self.bound.program.results))
        self.current[target] = name

    def _overlay(self, part: Definition, under: str, covered: Sequence[range], box: Sequence[range]) -> Definition:
        """The whole tensor after a write that covers only some of it."""
        dtype = part.value.dtype
        axes = tuple(al.counter(f"{axis.name}whole", len(dim)) for axis, dim in zip(part.axes, box, strict=True))
        value: Expr = al.element(under, dtype, axes)
        if all(covered):
            self.definitions.append(replace(part, tensor=f"{part.tensor}.part"))
            offsets = [al.add(axis, dim.start - own.start) for axis, dim, own in zip(axes, box, covered, strict=True)]
            inside, clamped = _confine(offsets, part.shape)
            value = al.select(inside, al.element(f"{part.tensor}.part", dtype, clamped), value)
        return replace(part, axes=axes, value=value)

    def _expression(self, statement: lang.Statement, indices: Mapping[str, Expr]) -> Expr:
        def visit(node: lang.Expr, operands: list[Expr]) -> Expr:
            match node:
                case lang.Literal():
                    return al.const(node.value, node.dtype)
                case lang.SizeValue():
                    return al.const(node.size.evaluate(self.bound.sizes))
                case lang.Index():
                    return indices[node.name]
                case lang.Read():
                    return self._read(statement, node, operands)
                case lang.Apply(op="cast"):
                    return al.cast(operands[0], node.dtype)
            assert isinstance(node, lang.Apply)
            return _apply(node.op, operands)

        return fold(statement.value, visit)

    def _read(self, statement: lang.Statement, read: lang.Read, subscripts: Sequence[Expr]) -> Expr:
        if read.tensor in self.scalars:
            return al.cast(al.variable(read.tensor, scalar_type(read.dtype)), read.dtype)
        box = self.bound.box(read.tensor)
        if all(box):
            positions = [al.op("sub", each, al.const(dim.start)) for each, dim in zip(subscripts, box, strict=True)]
            ok, clamped = _confine(positions, self.bound.shape(read.tensor))
            value: Expr = al.element(self.current[read.tensor], read.dtype, clamped)
        else:
            ok, value = al.FALSE, al.cast(al.const(0), read.dtype)
        if ok is not al.TRUE:
            self.faults.append(out_of_range_message(statement, read))
        return al.checked(value, ok, len(self.faults))


def scalar_type(dtype: DType) -> DType:
    """How a scalar input is passed to a kernel."""
    return DType.UINT8 if dtype is DType.BOOL else dtype.computed_as


def _confine(positions: Sequence[Expr], shape: Shape) -> tuple[Expr, list[Expr]]:
    """Whether the positions are in range, and positions that are in any case."""
    inside, safe = [], []
    for position, length in zip(positions, shape, strict=True):
        if position.lo < 0 or position.hi >= length:
            # As an unsigned number, a negative position is too large as well, so one test covers both ends.
            unsigned = DType.UINT32 if position.lo >= -(2**31) and position.hi < 2**32 else DType.UINT64
            wrapped, last = al.cast(position, unsigned), al.const(length - 1, unsigned)
            inside.append(al.compare("le", wrapped, last))
            position = al.cast(al.minimum(wrapped, last), INDEX)
        safe.append(position)
    return al.both(*inside), safe


def _hoist_divisions(value: Expr, axes: set[Var]) -> Expr:
    """Multiplies by the reciprocal of a divisor that stays the same along some axis.

    A quotient that is rounded or compared keeps its division, because there the last bit shows.
    """

    def is_smooth(node: Expr) -> bool:
        return isinstance(node, Op) and node.dtype.is_float and node.name in ("add", "sub", "mul", "div", "neg", "cast")

    smooth = set(filter(is_smooth, walk([value], lambda node: node.operands if is_smooth(node) else ())))

    def rule(old: Expr, node: Expr) -> Expr:
        if old not in smooth or not isinstance(node, Op) or node.name != "div":
            return node
        dividend, divisor = node.operands
        if isinstance(divisor, Const) or not (al.variables([dividend]) - al.variables([divisor])) & axes:
            return node
        # The reciprocal of a very small or very large number is out of range, so those are scaled first.
        size, one, far = al.op("fabs", divisor), al.const(1, node.dtype), 2.0**60
        large, small = al.const(far, node.dtype), al.const(1 / far, node.dtype)
        scale = al.select(al.op("lt", size, small), large, al.select(al.op("gt", size, large), small, one))
        return al.op("mul", al.op("mul", dividend, al.op("div", one, al.op("mul", divisor, scale))), scale)

    return al.rewrite([value], rule)[0]


def _apply(name: str, operands: Sequence[Expr]) -> Expr:
    """Expands the built-ins that neither target's library has."""
    x, last = operands[0], operands[-1]
    if name == "relu":
        return al.op("max", x, al.const(0, x.dtype))
    if name == "sigmoid":
        one = al.const(1, x.dtype)
        return al.op("div", one, al.op("add", one, al.op("exp", al.op("neg", x))))
    if name == "abs" and not x.dtype.is_float:
        return x if x.dtype.is_unsigned else al.op("max", x, al.op("neg", x))
    if name == "mod" and x.dtype.is_float:
        zero, left = al.const(0, x.dtype), al.op("fmod", x, last)
        opposite = al.op(
            "or", *(al.both(al.op("lt", a, zero), al.op("gt", b, zero)) for a, b in [(left, last), (last, left)])
        )
        return al.op("copysign", al.select(opposite, al.op("add", left, last), left), last)
    if name == "pow" and isinstance(last, Const) and last.value == 2:
        return al.op("mul", x, x)
    return al.op({"abs": "fabs", "fdivide": "div"}.get(name, name), *operands)


def _reduce(reducer: Reducer, axes: Sequence[Var], term: Expr) -> Expr:
    axes = [axis for axis in axes if axis.extent > 1]
    if term.dtype is DType.BOOL:
        reducer = Reducer.MAX if reducer in (Reducer.SUM, Reducer.MAX) else Reducer.MIN
        return al.cast(al.reduction(reducer, axes, al.cast(term, DType.INT32)), DType.BOOL)
    match term:
        # A division for every term of a mean would cost more than loading it.
        case Op(name="div", operands=(dividend, Const(value=divisor))) if term.dtype.is_float and axes:
            if reducer is Reducer.SUM and 2**-100 < abs(divisor) < 2**100:
                term = al.op("mul", dividend, al.const(1 / divisor, term.dtype))
    return al.reduction(reducer, axes, term)


def _combine(reducer: Reducer, earlier: Expr, value: Expr) -> Expr:
    if value.dtype is DType.BOOL:
        wide = al.op(reducer.value, al.cast(earlier, DType.INT32), al.cast(value, DType.INT32))
        return al.cast(wide, DType.BOOL)
    return al.op(reducer.value, earlier, value)
