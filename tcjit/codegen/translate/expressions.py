"""What a statement evaluates at one point, with every read kept inside its tensor."""

from collections.abc import Mapping, Sequence

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Confined, Const, Element, Expr, Op, Var
from tcjit.codegen.ir.statements import Repetition
from tcjit.codegen.translate.definitions import Definition, scalar_type
from tcjit.codegen.translate.powers import power
from tcjit.codegen.translate.sizes import Lengths
from tcjit.lang import philox
from tcjit.lang import program as lang
from tcjit.lang.dtypes import DType
from tcjit.lang.program import out_of_range_message
from tcjit.lang.sizes import SIZE_OPERATIONS, Range
from tcjit.support.graph import fold, walk

_USES_WORTH_A_HALO = 4


class Terms:
    """`current` names the latest definition of each tensor, and `faults` has a message for each check, from 1."""

    def __init__(self, lengths: Lengths, scalars: frozenset[str], copies_halos: bool) -> None:
        self.lengths, self.program = lengths, lengths.bound.program
        self.scalars, self.copies_halos = scalars, copies_halos
        self.current: dict[str, str] = {}
        self.repetitions: dict[lang.Loop, Repetition] = {}
        self._steps: dict[str, Expr] = {}  # the indices of the loops around the statement at hand
        self.definitions: list[Definition] = []
        self.faults: list[str] = []

    def enter(self, loops: Sequence[lang.Loop]) -> None:
        """Each has a counter, which always rises, and starts at 0 where the loop's hull does."""
        self._steps = {}
        for loop in loops:
            first, last = self.lengths.value(loop.hull.lo), self.lengths.value(loop.hull.hi)
            if loop not in self.repetitions:
                (lo, hi), length = (fold(end, self._evaluated) for end in loop.bounds), self.lengths.length(loop.hull)
                start, stop = (
                    (al.sub(last, hi), al.sub(last, lo)) if loop.is_reversed else (al.sub(lo, first), al.sub(hi, first))
                )
                step = al.counter(f"{loop.index}@loop{len(self.repetitions)}", length.hi)
                limits = (al.maximum(start, 0), al.minimum(stop, length)) if loop.is_dependent else (al.ZERO, length)
                self.repetitions[loop] = Repetition(step, *limits)
            step = self.repetitions[loop].step
            self._steps[loop.index] = al.sub(al.sub(last, 1), step) if loop.is_reversed else al.add(first, step)

    def _evaluated(self, node: lang.Expr, operands: list[Expr]) -> Expr:
        """A node that is the same at every point of a step."""
        match node:
            case lang.Literal():
                return al.const(node.value, node.dtype)
            case lang.SizeValue():
                return self.lengths.value(node.size)
            case lang.Index():
                return self._steps[node.name]
            case lang.Apply(op="cast"):
                return al.cast(operands[0], node.dtype)
            case lang.Apply(op="bitcast"):
                return al.bitcast(operands[0], node.dtype)
        assert isinstance(node, lang.Apply)
        return _apply(node.op, operands)

    def expressions(self, statement: lang.Statement, roots: Sequence[lang.Expr], axes: Mapping[str, Var]) -> list[Expr]:
        located: dict[lang.Read, tuple[Expr, list[Expr]]] = {}

        def visit(node: lang.Expr, operands: list[Expr]) -> Expr:
            match node:
                case lang.Index() if node.name not in self._steps:
                    return al.add(axes[node.name], self.lengths.value(statement.ranges[node.name].lo))
                case lang.Read() if node.tensor in self.scalars:
                    return al.cast(al.variable(node.tensor, scalar_type(node.dtype)), node.dtype)
                case lang.Read():
                    ok, place = located[node] = self.locate(statement, node, operands)
                    value: Expr = al.element(self.current[node.tensor], node.dtype, place)
                    value = al.cast(al.ZERO, node.dtype) if ok is al.FALSE else value
                    return value if node.is_padded else self.checked(statement, node, value, ok)
                case lang.Pad():
                    ok, place = located[node.read]
                    uses = al.points(axes.values())
                    copied = (
                        self.copies_halos
                        and not (statement.bounds or statement.loops)
                        and self._halo(statement, node, ok, place, operands[1], uses)
                    )
                    return copied or al.select(ok, *operands)
            return self._evaluated(node, operands)

        return [fold(root, visit) for root in roots]

    def _halo(
        self, statement: lang.Statement, pad: lang.Pad, ok: Expr, place: Sequence[Expr], fill: Expr, uses: int
    ) -> Expr | None:
        """A read of a copy that has the padding in it, if each element is used often. Only plain loads vectorise."""
        number, tensor = self.program.statements.index(statement), pad.read.tensor
        name, axes, inner, outer = f"{tensor}.halo{len(self.definitions)}", [], [], []
        for dim, (at, length) in enumerate(zip(place, self.lengths.shape(tensor), strict=True)):
            position, first = (at.position, at.position.lo) if isinstance(at, Confined) else (at, 0)
            axes.append(al.counter(f"dim{dim}@{name}", length if at is position else position.hi + 1 - first))
            inner.append(al.add(axes[-1]) if at is position else al.confine(al.add(axes[-1], first), length))
            outer.append(al.sub(position, first))
        is_compact = all(axis.extent <= 4 * at.hi + 8 for axis, at in zip(axes, place, strict=True))
        is_whole = is_compact and ok is _all_inside(place)
        if not isinstance(fill, Const) or not is_whole or uses < _USES_WORTH_A_HALO * al.points(axes):
            return None
        value = al.cast(al.element(self.current[tensor], pad.read.dtype, inner), pad.dtype)
        value = al.select(_all_inside(inner), value, fill)
        self.definitions.append(Definition(name, tuple(axes), value, frozenset([number]), is_stored=True))
        return al.element(name, pad.dtype, outer)

    def locate(
        self, statement: lang.Statement, access: lang.Read, subscripts: Sequence[Expr]
    ) -> tuple[Expr, list[Expr]]:
        """Whether the subscripts are in range, and positions that are in any case."""
        shape, tests, place = self.lengths.shape(access.tensor), [], []
        if al.ZERO in shape:
            return al.FALSE, [al.ZERO] * len(shape)
        dims = zip(access.operands, subscripts, self.program.tensors[access.tensor].box, shape, strict=True)
        for written, subscript, dim, length in dims:
            position = al.op("sub", subscript, self.lengths.value(dim.lo))
            test = al.inside(position, length)
            if test is not al.TRUE and not (self.lengths.is_exact(position) and self._proves(statement, written, dim)):
                tests.append(test)
                position = al.confine(position, length)
            place.append(position)
        return al.both(*tests), place

    def _proves(self, statement: lang.Statement, subscript: lang.Expr, valid: Range) -> bool:
        """A bucket's bounds cannot show that `i + k` stays below a dynamic N, but the symbolic ranges can."""
        return bool(self.lengths.bound.bucket.varying) and self.lengths.stays_within(subscript, statement.ranges, valid)

    def checked(self, statement: lang.Statement, access: lang.Read, value: Expr, ok: Expr) -> Expr:
        if ok is not al.TRUE:
            self.faults.append(out_of_range_message(statement, access))
        return al.checked(value, ok, len(self.faults))


def _all_inside(place: Sequence[Expr]) -> Expr:
    return al.both(*(al.inside(each.position, each.length) for each in place if isinstance(each, Confined)))


def _apply(name: str, operands: Sequence[Expr]) -> Expr:
    """Expands the built-ins that neither target's library has."""
    x, last = operands[0], operands[-1]
    if name == "random":
        return _random(*operands)
    if name in ("shift_left", "shift_right"):
        return _shift(name, x, last)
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
    if name == "pow":
        return power(x, last)
    if x.dtype is DType.INT32 and name in SIZE_OPERATIONS and all(map(_is_index, operands)):
        exact = al.op(name, *(al.cast(each, DType.INT64) for each in operands))
        if x.dtype.limits[0] <= exact.lo and exact.hi <= x.dtype.limits[1]:  # so it does not wrap
            return al.cast(exact, x.dtype)
    return al.op({"abs": "fabs", "fdivide": "div"}.get(name, name), *operands)


def _is_index(value: Expr) -> bool:
    """A scalar that acts as a size is an int32 outside subscripts, and so makes one of each index beside it."""
    is_narrowed = isinstance(value, Op) and value.name == "cast" and value.operands[0].dtype is DType.INT64
    return isinstance(value, Const) or (is_narrowed and not any(isinstance(each, Element) for each in walk([value])))


def _shift(name: str, value: Expr, count: Expr) -> Expr:
    """A count that is negative, or reaches the width, shifts all out."""
    dtype, fits = value.dtype, al.inside(count, value.dtype.bits)
    shifted = al.op(name, value, al.cast(al.select(fits, count, al.const(dtype.bits - 1)), dtype))
    keeps_sign = name == "shift_right" and not dtype.is_unsigned
    return shifted if keeps_sign else al.select(fits, shifted, al.const(0, dtype))


def _random(*arguments: Expr) -> Expr:
    key, *rest = (al.cast(each, DType.UINT64) for each in arguments)
    *earlier, last = philox.in_pairs(rest, al.const(2**64 - 1, DType.UINT64))
    for pair in earlier:
        key = al.op("philox_key", key, *pair)
    word = al.cast(al.op("philox_word", key, last[0], *_in_fours(last[1])), DType.UINT32)
    fraction = al.op("shift_right", word, al.const(32 - philox.FRACTION_BITS, DType.UINT32))
    return al.op("mul", al.cast(fraction, DType.FLOAT32), al.const(2.0**-philox.FRACTION_BITS, DType.FLOAT32))


def _in_fours(number: Expr) -> tuple[Expr, Expr]:
    """Its quotient and remainder. As index arithmetic, four neighbours are seen to share the first."""
    index = al.cast(number, DType.INT64)
    if index.lo >= 0:
        return al.cast(al.quotient(index, 4), number.dtype), al.cast(al.modulo(index, 4), number.dtype)
    return al.op("shift_right", number, al.const(2, number.dtype)), al.op("bit_and", number, al.const(3, number.dtype))
