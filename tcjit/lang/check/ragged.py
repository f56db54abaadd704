"""What the bounds of a ragged index tell range inference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tcjit.lang.affine import Form, direction, form_of
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Apply, Bounds, Expr, Index, Read, SizeValue, Tensor, indices_in, substituted
from tcjit.lang.sizes import LONGEST, Range, Size

_FAR = 2**40  # by which a limit is moved, to see which end of a range it decides
_ONE = SizeValue(DType.INT64, (), Size.of(1))


@dataclass(frozen=True)
class Limit:
    """A subscript at the end of its ragged ranges where it is greatest, or least. Only that side of `valid` counts."""

    form: Form
    valid: Range
    is_upper: bool


def passed_on(subscript: Expr, valid: Range, bounds: Mapping[str, Bounds]) -> Iterator[Limit]:
    for is_upper in (False, True):
        expr, form = subscript, form_of(subscript)
        for index, (lo, hi) in reversed(list(bounds.items())):
            if form and index in form.indices:
                sign = direction(form, index)
                end = Apply(DType.INT64, (hi, _ONE), "sub") if (sign == 1) is is_upper else lo
                expr = substituted(expr, {index: end})
                form = form_of(expr) if sign else None
        if form:
            yield Limit(form, valid, is_upper)


@dataclass
class Sides:
    """Limits on one index. With no lower one it starts at 0, and with no upper one it keeps the ends within reach."""

    lower: list[Size] = field(default_factory=list)
    upper: list[Size] = field(default_factory=list)
    otherwise: list[Size] = field(default_factory=list)

    def applied_to(self, found: Range | None) -> Range:
        lower, upper = ([*self.lower, found.lo], [*self.upper, found.hi]) if found else (self.lower, self.upper)
        return Range(reduce(Size.max, lower or [Size.of(0)]), reduce(Size.min, upper or self.otherwise))


def sides_from(limits: Sequence[Limit], resolved: Mapping[str, Range]) -> dict[str, Sides]:
    found: dict[str, Sides] = {}
    for limit in limits:
        if len(unresolved := limit.form.indices - resolved.keys()) != 1:
            continue
        index, least, greatest = unresolved.pop(), limit.valid.lo, limit.valid.hi - 1
        wider = (least - _FAR, greatest) if limit.is_upper else (least, greatest + _FAR)
        both, loose = (limit.form.solve(index, *ends, resolved) for ends in ((least, greatest), wider))
        if both and loose:
            sides = found.setdefault(index, Sides())
            sides.lower += [both.lo] * (both.lo == loose.lo)
            (sides.upper if both.hi == loose.hi else sides.otherwise).append(both.hi)
    return found


def reach(bounds: Bounds, ranges: Mapping[str, Range]) -> Range | None:
    """All that affine bounds can cover."""
    lo, hi = map(form_of, bounds)
    if not lo or not hi or not lo.indices | hi.indices <= ranges.keys():
        return None
    first = lo.extremes(ranges)[0]
    return Range(first, hi.extremes(ranges)[1].max(first))


def shortened(index: str, bounds: Bounds, reads: Sequence[Read], tensors: Mapping[str, Tensor]) -> Bounds:
    """A read such as `x(start(r) + k)` is at fault within so many points, so a garbage length need not be walked."""
    lo, hi = bounds
    for read in reads:
        for subscript, dim in zip(read.operands, tensors[read.tensor].box, strict=True):
            if _only_shifts(subscript, index):
                most = Apply(DType.INT64, (lo, SizeValue(DType.INT64, (), dim.length + 1)), "add")
                return lo, Apply(DType.INT64, (hi, most), "min")
    return bounds


def _only_shifts(subscript: Expr, index: str) -> bool:
    """Whether it is the index, plus or minus what does not depend on it."""
    while isinstance(subscript, Apply) and subscript.op in ("add", "sub", "cast") and subscript.dtype.bits >= 32:
        moving = [each for each in subscript.operands if index in indices_in([each])]
        if len(moving) != 1 or subscript.dtype.is_float:
            return False
        subscript = moving[0]
    return isinstance(subscript, Index) and subscript.name == index


def widest(bounds: Bounds) -> Range:
    """The hull of an index that no tensor limits."""
    lo, hi = bounds
    first = lo.size if isinstance(lo, SizeValue) else hi.size - LONGEST if isinstance(hi, SizeValue) else -(2**30)
    return Range(Size.of(first), Size.of(first) + LONGEST)
