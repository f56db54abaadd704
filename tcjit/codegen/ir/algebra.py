"""Constructors that simplify expressions and work out their bounds.

Ranking seeds lowers one stage many times, and so builds the same expressions again and again. Most are remembered.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from math import gcd, prod

import numpy as np

from tcjit.codegen.ir import expr
from tcjit.codegen.ir.expr import INDEX, Buffer, Const, Expr, Load, Op, Sum, Var
from tcjit.lang.dtypes import DType
from tcjit.lang.program import BIT_OPERATIONS, COMPARISONS, Reducer
from tcjit.support.graph import walk
from tcjit.support.memo import remembered

ExprLike = Expr | int

_KEPT_BY_FLOAT32 = DType.FLOAT8_E4M3, DType.FLOAT16, DType.BFLOAT16  # a cast back to e5m2 saturates an infinity
_INTEGER_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod")},
    "div": operator.floordiv,
}


def _unknown(dtype: DType) -> tuple[int, int, int]:
    return (0, 0, 0) if dtype.is_float else (*dtype.limits, 1)


@remembered
def _integer(value: int, dtype: DType) -> Const:
    return Const(dtype, (), value, value, abs(value), value)


def const(value: float, dtype: DType = INDEX) -> Const:
    if not dtype.is_float:
        return _integer(int(value), dtype)
    with np.errstate(over="ignore"):
        return Const(dtype, (), 0, 0, 0, float(np.float32(value) if dtype is DType.FLOAT32 else value))


ZERO = const(0)
TRUE: Expr = const(1, DType.BOOL)
FALSE: Expr = const(0, DType.BOOL)


def _expr(value: ExprLike) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def variable(name: str, dtype: DType) -> Var:
    return Var(dtype, (), *_unknown(dtype), name)


@remembered
def counter(name: str, extent: ExprLike) -> Var:
    """A variable that runs from 0 up to `extent`."""
    stop = _expr(extent)
    if stop.lo == stop.hi:
        return Var(INDEX, (), 0, stop.hi - 1, 1, name)
    return expr.DynamicCounter(INDEX, (), 0, stop.hi - 1, 1, name, stop)


@remembered
def length(axis: Var) -> Expr:
    """How many values an axis or a loop counter takes in this launch."""
    return axis.length if isinstance(axis, expr.DynamicCounter) else const(axis.extent)


@remembered
def load(buffer: Buffer, offset: ExprLike) -> Load:
    return Load(buffer.dtype, (_expr(offset),), *_unknown(buffer.dtype), buffer)


def element(tensor: str, dtype: DType, subscripts: Sequence[Expr]) -> expr.Element:
    return expr.Element(dtype, tuple(subscripts), *_unknown(dtype), tensor)


def reduction(reducer: Reducer, axes: Sequence[Var], term: Expr, is_ordered: bool = False) -> Expr:
    return expr.Reduce(term.dtype, (term,), *_unknown(term.dtype), reducer, tuple(axes), is_ordered) if axes else term


def rounded(value: Expr) -> Expr:
    return op("rounded", value)


def unrounded(value: Expr) -> Expr:
    return value.operands[0] if isinstance(value, Op) and value.name == "rounded" else value


def expected(test: Expr, answer: bool) -> Expr:
    """The test itself. A schedule is to suit the case in which it gives that answer."""
    return op("expected", test, TRUE if answer else FALSE)


def fused_product(node: Expr) -> int | None:
    """Which operand of an addition or a subtraction it takes unrounded, as one multiply-add."""
    if not isinstance(node, Op) or not node.dtype.is_float or node.name not in ("add", "sub"):
        return None
    return next((at for at in (1, 0) if isinstance(each := node.operands[at], Op) and each.name == "mul"), None)


def is_power(node: Expr) -> bool:
    """The square of a product or a quotient. Its factors' own squares may be out of range, so they stay together."""
    if not (isinstance(node, Op) and node.name == "mul" and node.dtype.is_float and len(set(node.operands)) == 1):
        return False
    return isinstance(base := node.operands[0], Op) and base.name in ("mul", "div", "neg")


def checked(value: Expr, ok: Expr, site: int) -> Expr:
    return value if ok is TRUE else expr.Checked(value.dtype, (value, ok), *_unknown(value.dtype), site)


def scatter(target: str, reducer: Reducer, operands: Sequence[Expr]) -> expr.Scatter:
    return expr.Scatter(operands[0].dtype, tuple(operands), 0, 0, 0, target, reducer)


def terms_of(index: Expr) -> tuple[dict[Expr, int], int]:
    """An index expression as factors of its parts, and a constant."""
    if isinstance(index, Sum):
        return dict(zip(index.operands, index.factors, strict=True)), index.constant
    return ({}, index.lo) if index.lo == index.hi else ({index: 1}, 0)


def linear(terms: Iterable[tuple[ExprLike, int]], constant: int = 0) -> Expr:
    """Each index expression times its factor, added up."""
    return _linear(tuple(terms), constant)


@remembered
def _linear(terms: tuple[tuple[ExprLike, int], ...], constant: int) -> Expr:
    factors: dict[Expr, int] = {}
    for term, scale in terms:
        parts, offset = terms_of(term) if isinstance(term, Expr) else ({}, term)
        constant += offset * scale
        for part, factor in parts.items():
            factors[part] = factors.get(part, 0) + factor * scale
    factors = {part: factor for part, factor in factors.items() if factor}
    if not factors:
        return const(constant)
    if constant == 0 and list(factors.values()) == [1]:
        return next(iter(factors))
    lo = constant + sum(factor * (part.lo if factor > 0 else part.hi) for part, factor in factors.items())
    hi = constant + sum(factor * (part.hi if factor > 0 else part.lo) for part, factor in factors.items())
    multiple = gcd(constant, *(factor * part.multiple for part, factor in factors.items()))
    return Sum(INDEX, tuple(factors), lo, hi, multiple, tuple(factors.values()), constant)


@remembered
def add(*operands: ExprLike) -> Expr:
    return linear([(operand, 1) for operand in operands])


@remembered
def sub(left: ExprLike, right: ExprLike) -> Expr:
    return linear([(left, 1), (right, -1)])


@remembered
def scale(operand: ExprLike, factor: int) -> Expr:
    return linear([(operand, factor)])


def _split(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest`, such that `value` is `whole * divisor + rest`."""
    parts, constant = terms_of(value)
    whole = linear(((p, f // divisor) for p, f in parts.items() if f % divisor == 0), constant // divisor)
    return whole, linear(((p, f) for p, f in parts.items() if f % divisor), constant % divisor)


def _aligned(value: Expr, divisor: int) -> Expr:
    """The terms that are known to be multiples, such as a tile's origin, unless they are all of it."""
    found = linear((p, f) for p, f in terms_of(value)[0].items() if f * p.multiple % divisor == 0)
    return ZERO if found is value else found


def _without_low_terms(value: Expr, divisor: int) -> Expr:
    """Without such terms as a lane's number, where the others move in steps that those cannot carry over."""
    parts, constant = terms_of(value)
    for step in sorted({gcd(divisor, f * p.multiple) for p, f in parts.items()} - {1, divisor}, reverse=True):
        low = linear(((p, f) for p, f in parts.items() if f * p.multiple % step), constant % step)
        if low.lo >= 0 and 0 < low.hi < step:
            return sub(value, low)
    return value


@remembered
def quotient(value: Expr, divisor: int) -> Expr:
    whole, rest = _split(value, divisor)
    if (coarse := _without_low_terms(rest, divisor)) is not rest:
        return add(whole, quotient(coarse, divisor))
    if (aligned := _aligned(rest, divisor)) is not ZERO:
        return add(whole, quotient(aligned, divisor), quotient(sub(rest, aligned), divisor))
    lo, hi = rest.lo // divisor, rest.hi // divisor
    multiple = 1 if rest.multiple % divisor else rest.multiple // divisor
    return add(whole, lo if lo == hi else Op(INDEX, (rest, const(divisor)), lo, hi, multiple, "div"))


@remembered
def modulo(value: Expr, divisor: int) -> Expr:
    _, rest = _split(value, divisor)
    rest = sub(rest, _aligned(rest, divisor))
    if rest.lo // divisor == rest.hi // divisor:
        return sub(rest, rest.lo // divisor * divisor)
    multiple = gcd(rest.multiple, divisor)
    return Op(INDEX, (rest, const(divisor)), 0, divisor - multiple, multiple, "mod")


def product(factors: Iterable[ExprLike]) -> Expr:
    return _product(*factors)


@remembered
def _product(*factors: ExprLike) -> Expr:
    return reduce(lambda a, b: op("mul", a, b), map(_expr, factors), _expr(1))


@remembered
def ceil_quotient(value: Expr, divisor: int) -> Expr:
    return quotient(add(value, divisor - 1), divisor)


def unflatten(value: Expr, extents: Sequence[ExprLike]) -> list[Expr]:
    """The coordinates of a flat position, where the first extent varies fastest."""
    return list(_unflatten(value, *extents))


@remembered
def _unflatten(value: Expr, *extents: ExprLike) -> Sequence[Expr]:
    stops, coordinates = list(map(_expr, extents)), []
    for dim, stop in enumerate(stops):
        rest = op("div", value, product(stops[:dim]))
        is_slowest = not isinstance(stop, Const) and all(each.hi == 1 for each in stops[dim + 1 :])
        coordinates.append(minimum(rest, stop.hi - 1) if is_slowest else op("mod", rest, stop))
    return coordinates


def flatten(coordinates: Sequence[Expr], extents: Sequence[int]) -> Expr:
    return _flatten(tuple(coordinates), tuple(extents))


def point_number(counters: Sequence[Var]) -> Expr:
    """The place of their current point among all of them. The first varies fastest."""
    return flatten(counters, [each.extent for each in counters])


@remembered
def _flatten(coordinates: tuple[Expr, ...], extents: tuple[int, ...]) -> Expr:
    return linear(reversed([(coordinate, prod(extents[:dim])) for dim, coordinate in enumerate(coordinates)]))


@remembered
def minimum(left: ExprLike, right: ExprLike) -> Expr:
    return op("min", _expr(left), _expr(right))


@remembered
def maximum(left: ExprLike, right: ExprLike) -> Expr:
    return op("max", _expr(left), _expr(right))


def clamp(value: Expr, lo: int, hi: int) -> Expr:
    return minimum(maximum(value, lo), hi)


def inside(position: Expr, stop: ExprLike) -> Expr:
    """As an unsigned number, a negative position is too large as well, so one test covers both ends."""
    if position.lo >= 0 and position.hi < _expr(stop).lo:
        return TRUE
    unsigned = unsigned_type(position)
    return compare("le", cast(position, unsigned), cast(sub(stop, 1), unsigned))


def unsigned_type(position: Expr) -> DType:
    return DType.UINT32 if position.lo >= -(2**31) and position.hi < 2**32 else DType.UINT64


def confine(position: Expr, stop: ExprLike, fill: Expr | None = None) -> Expr:
    """A position that is safe to read at, and is the given one wherever that is `inside`."""
    end = _expr(stop)
    if position.lo >= 0 and position.hi < end.lo:
        return position
    if fill:  # its bounds are a little loose, so that it is never taken for a constant
        return expr.Padded(INDEX, (position, end, fill), 0, end.hi, 1, "confine")
    if end.hi == 1 or position.hi < 0 or position.lo >= end.hi:
        return ZERO
    return expr.Confined(INDEX, (position, end), 0, end.hi - 1, 1, "confine")


@remembered
def compare(name: str, left: ExprLike, right: ExprLike) -> Expr:
    a, b = _expr(left), _expr(right)
    if not a.dtype.is_float:
        gap = sub(a, b) if a.dtype is INDEX else None
        lo, hi = (gap.lo, gap.hi) if gap else (a.lo - b.hi, a.hi - b.lo)
        signs = {sign for sign, possible in ((-1, lo < 0), (0, lo <= 0 <= hi), (1, hi > 0)) if possible}
        holds = {"lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}, "eq": {0}, "ne": {-1, 1}}[name]
        if signs <= holds or not signs & holds:
            return TRUE if signs <= holds else FALSE
    return Op(DType.BOOL, (a, b), 0, 1, 1, name)


def both(*conditions: Expr) -> Expr:
    return reduce(lambda a, b: op("and", a, b), conditions, TRUE)


def within(value: Expr, lo: ExprLike, stop: ExprLike) -> Expr:
    return both(compare("ge", value, lo), compare("lt", value, stop))


@remembered
def select(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    if isinstance(condition, Const):
        return chosen if condition.value else other
    bounds = min(chosen.lo, other.lo), max(chosen.hi, other.hi), gcd(chosen.multiple, other.multiple)
    return Op(chosen.dtype, (condition, chosen, other), *bounds, "select")


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if dtype is DType.BOOL:
        wide = cast(value, value.dtype.computed_as)
        return compare("ne", wide, const(0, wide.dtype))
    if (dtype.is_narrow or value.dtype.is_narrow) and DType.FLOAT32 not in (dtype, value.dtype):
        return cast(cast(value, DType.FLOAT32), dtype)
    if isinstance(value, Const) and not dtype.is_narrow and (dtype.is_float or not value.dtype.is_float):
        return const(value.value if dtype.is_float else dtype.wrap(value.lo), dtype)
    if isinstance(value, Op) and value.name == "cast":
        [original] = value.operands
        if _holds(value.dtype, original) or (original.dtype is dtype and dtype in _KEPT_BY_FLOAT32):
            return cast(original, dtype)
    bounds = (value.lo, value.hi, value.multiple) if _holds(dtype, value) else _unknown(dtype)
    return Op(dtype, (value,), *bounds, "cast")


def bitcast(value: Expr, dtype: DType) -> Expr:
    if not (dtype.is_float or value.dtype.is_float):
        return cast(value, dtype)
    return Op(dtype, (value,), *_unknown(dtype), "bitcast")


def _holds(dtype: DType, value: Expr) -> bool:
    """Whether `value` is an integer that the integer type `dtype` always holds."""
    if dtype.is_float or value.dtype.is_float:
        return False
    return dtype.limits[0] <= value.lo and value.hi <= dtype.limits[1]


@remembered
def op(name: str, *operands: Expr) -> Expr:
    """Any operation but a cast. The operands have one type, which is also the result's, except in a test."""
    if name in COMPARISONS:
        return compare(name, *operands)
    if name == "select":
        return select(*operands)
    if name == "confine":
        return confine(*operands)
    dtype = operands[0].dtype
    if name == "pair":
        return Op(DType.UINT64, operands, *_unknown(DType.UINT64), name)
    if name in ("pair_first", "pair_second"):
        is_known = isinstance(operands[0], Op) and operands[0].name == "pair"
        return operands[0].operands[name == "pair_second"] if is_known else Op(DType.FLOAT32, operands, 0, 0, 0, name)
    if name == "order_key":
        key = DType.UINT32 if dtype is DType.FLOAT32 else DType.UINT64
        return Op(key, operands, *_unknown(key), name)
    if name == "expected":
        return operands[0] if isinstance(operands[0], Const) else Op(dtype, operands, 0, 1, 1, name)
    if dtype is DType.BOOL:
        return _logic(name, operands)
    if name in BIT_OPERATIONS:
        return _bit_op(name, *operands)
    if dtype is INDEX and (simpler := _index_op(name, operands)) and (_holds(INDEX, simpler) or not simpler.operands):
        return simpler
    if name in ("min", "max") and not dtype.is_float:
        return _extreme(name, *operands)
    return Op(dtype, operands, *(_bounds(name, operands) or _unknown(dtype)), name)


def _bounds(name: str, operands: Sequence[Expr]) -> tuple[int, int, int] | None:
    """Of integer arithmetic on data, if it cannot wrap."""
    left, right, dtype = operands[0], operands[-1], operands[0].dtype
    if dtype.is_float or dtype is INDEX or name not in _INTEGER_OPERATIONS or (name in ("div", "mod") and right.lo < 1):
        return None
    ends = [_INTEGER_OPERATIONS[name](a, b) for a in (left.lo, left.hi) for b in (right.lo, right.hi)]
    lo, hi = (0, right.hi - 1) if name == "mod" else (min(ends), max(ends))
    return (lo, hi, 1) if dtype.limits[0] <= lo and hi <= dtype.limits[1] and lo < hi else None


def _logic(name: str, operands: Sequence[Expr]) -> Expr:
    first, last = operands[0], operands[-1]
    if name == "not" and isinstance(first, Const):
        return FALSE if first.value else TRUE
    neutral = TRUE if name == "and" else FALSE
    if name != "not" and isinstance(first, Const):
        return last if first is neutral else first
    if name != "not" and last is neutral:
        return first
    return Op(DType.BOOL, tuple(operands), 0, 1, 1, name)


def _bit_op(name: str, left: Expr, right: Expr) -> Expr:
    """The count of a shift is from 0 and below the width."""
    dtype, lo, hi = left.dtype, *left.dtype.limits
    naturals = [each.hi for each in (left, right) if each.lo >= 0]
    if name.startswith("shift"):
        counts = [min(max(count, 0), dtype.bits - 1) for count in (right.lo, right.hi)]
        ends = [
            end << count if name == "shift_left" else end >> count for end in (left.lo, left.hi) for count in counts
        ]
        lo, hi = (min(ends), max(ends)) if lo <= min(ends) and max(ends) <= hi else (lo, hi)
    elif name == "bit_and" and naturals:
        lo, hi = 0, min(naturals)
    elif len(naturals) == 2:
        lo, hi = 0, (1 << max(naturals).bit_length()) - 1
    return const(lo, dtype) if lo == hi else Op(dtype, (left, right), lo, hi, 1, name)


def _index_op(name: str, operands: Sequence[Expr]) -> Expr | None:
    match name, operands:
        case "add", _:
            return add(*operands)
        case "sub", [left, right]:
            return sub(left, right)
        case "neg", [operand]:
            return scale(operand, -1)
        case "mul", [operand, Const(lo=factor)] | [Const(lo=factor), operand]:
            return scale(operand, factor)
        case "mul", [left, right]:
            ends = [a * b for a in (left.lo, left.hi) for b in (right.lo, right.hi)]
            return Op(INDEX, (left, right), min(ends), max(ends), left.multiple * right.multiple, name)
        case "div", [operand, Const(lo=divisor)] if 0 < divisor <= INDEX.limits[1]:
            return quotient(operand, divisor)
        case "mod", [operand, Const(lo=divisor)] if 0 < divisor <= INDEX.limits[1]:
            return modulo(operand, divisor)
        case "div", [operand, by] if operand.lo >= 0 and by.lo > 0:
            return Op(INDEX, (operand, by), operand.lo // by.hi, operand.hi // by.lo, 1, name)
        case "div", [operand, by]:
            size = max(-operand.lo, operand.hi)
            return Op(INDEX, (operand, by), -size, size, 1, name)
        case "mod", [operand, by]:
            return Op(INDEX, (operand, by), min(by.lo + 1, 0), max(by.hi - 1, 0), 1, name)
    return None


def _extreme(name: str, left: Expr, right: Expr) -> Expr:
    for smaller, larger in ((left, right), (right, left)):
        if smaller.hi <= larger.lo:
            return smaller if name == "min" else larger
    pick = min if name == "min" else max
    bounds = pick(left.lo, right.lo), pick(left.hi, right.hi), gcd(left.multiple, right.multiple)
    return Op(left.dtype, (left, right), *bounds, name)


def rebuild(node: Expr, operands: Sequence[Expr]) -> Expr:
    """The same operation on other operands."""
    match node:
        case Sum():
            return linear(zip(operands, node.factors, strict=True), node.constant)
        case Op(name="cast"):
            return cast(operands[0], node.dtype)
        case Op(name="bitcast"):
            return bitcast(operands[0], node.dtype)
        case Op():
            return op(node.name, *operands)
        case Load():
            return load(node.buffer, operands[0])
        case expr.Element():
            return element(node.tensor, node.dtype, operands)
        case expr.Reduce():
            return reduction(node.reducer, node.axes, operands[0], node.is_ordered)
        case expr.Scatter():
            return scatter(node.target, node.reducer, operands)
        case expr.Checked():
            return checked(operands[0], operands[1], node.site)
    return node


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr, Expr], Expr]) -> list[Expr]:
    """Rebuilds from the leaves up. `rule` gets each node as it was, and with its operands rewritten."""
    done: dict[Expr, Expr] = {}
    for node in nodes_of(*roots):
        operands = node.operands and tuple(map(done.__getitem__, node.operands))
        done[node] = rule(node, node if operands == node.operands else _rebuilt(node, operands))
    return [done[root] for root in roots]


_rebuilt = remembered(rebuild)


def substitute(root: Expr, replacements: Mapping[Var, Expr] | Mapping[Expr, Expr]) -> Expr:
    return _substitute(root, tuple(replacements.items()))


@remembered
def _substitute(root: Expr, replacements: tuple[tuple[Expr, Expr], ...]) -> Expr:
    return rewrite([root], dict(replacements).get)[0]


@remembered
def nodes_of(*roots: Expr) -> Sequence[Expr]:
    """Operands come before their users."""
    return tuple(walk(roots))


def variables(roots: Iterable[Expr]) -> set[Var]:
    return set(_variables(*roots))


@remembered
def _variables(*roots: Expr) -> Sequence[Var]:
    return [node for node in nodes_of(*roots) if isinstance(node, Var)]


def outside_loads(roots: Iterable[Expr]) -> Iterable[Expr]:
    """Every node but those that only go into a load's offset."""
    return walk(roots, lambda node: () if isinstance(node, Load) else node.operands)


def points(axes: Iterable[Var]) -> int:
    return prod(axis.extent for axis in axes)
