"""Finding the axes of a sum that repeat with a stride, and how to count them in whole strides and phases.

Where a term counts only if `h + d * p` is a multiple of `s`, let `h = s * h' + |d| * phase`. The taps `p` that count
are then `s / gcd(s, d)` apart, and `(h + d * p) / s` is a sum of `h'` and the tap's number, whatever the phase.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd

from tcjit.codegen.fusion.inlining import elements
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Const, Expr, Op, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset
from tcjit.codegen.ir.guards import is_zero
from tcjit.codegen.ir.stage import label
from tcjit.lang.dtypes import DType
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk
from tcjit.support.integers import ceil_div


@dataclass(frozen=True)
class Split:
    """`axis` is `stride * whole + step * phase + start`, at the points that have terms."""

    axis: Var
    stride: int
    step: int
    phases: int
    start: int
    test: Expr = al.TRUE  # in the axes as written: whether a term counts
    tap: Var | None = None
    tap_sign: int = 0
    tap_start: int = 0
    is_backwards: bool = False  # `whole` counts down, where the subscript falls as `axis` grows
    is_summed: bool = False  # then the sum only skips the other points

    @property
    def period(self) -> int:
        """How many phases a kernel of any length could reach, which is also how far apart one phase's taps are."""
        return self.stride // gcd(self.stride, self.step)

    @cached_property
    def whole(self) -> Var:
        count = al.ceil_quotient(al.sub(al.length(self.axis), self.start), self.stride)
        return al.counter(f"{self.axis.name}whole", count)

    @cached_property
    def phase(self) -> Var:
        return al.counter(f"{label(self.axis.name)}_phase@{self.axis.name.partition('@')[2]}phase", self.phases)

    @property
    def position(self) -> Expr:
        whole = al.sub(al.sub(al.length(self.whole), 1), self.whole) if self.is_backwards else self.whole
        return al.linear([(whole, self.stride), (self.phase, self.step)], self.start)

    @property
    def own_tap(self) -> Var:
        assert self.tap
        return al.counter(f"{self.tap.name}own", ceil_div(self.tap.extent, self.period))

    @property
    def tap_position(self) -> Expr:
        return al.linear([(self.own_tap, self.tap_sign * self.period), (self.phase, -self.tap_sign)], self.tap_start)

    def places(self) -> Iterator[tuple[Expr, Expr]]:
        """The points of `axis` that a phase stands for, each with a condition. Only the first has terms."""
        if self.is_summed:
            yield self.position, al.TRUE
            return
        for first in range(0, self.period, self.phases):
            for offset in range(self.stride // self.period):
                position = al.add(self.position, first * self.step + offset)
                is_phase = al.compare("lt", al.add(self.phase, first), self.period)
                yield position, al.both(is_phase, al.within(position, 0, al.length(self.axis)))


def splits_of(terms: Sequence[Expr], axes: Sequence[Var], summed: Sequence[Var]) -> tuple[list[Split], list[Expr]]:
    """The axes to split, and what each of `terms` is wherever the test of some split fails."""
    found: dict[Var, Split] = {}
    skipped: list[Expr] = []
    for remainder, value in _remainder_tests(terms, summed):
        split = _tested(remainder, value, axes, summed)
        if not split or any(each.tap and each.tap in (split.axis, split.tap) for each in found.values()):
            continue
        if split.axis in found or split.tap in found:
            continue
        left = [_where_it_differs(term, remainder, value) for term in terms]
        if left == (skipped or left) and split.axis not in al.variables(left):
            found[split.axis], skipped = split, left
    reads: list[Expr] = [read for term in terms for read in elements(term)]
    for node in walk(reads):
        split = divided(node, axes)
        if split and split.axis not in found and any(_is_shared_by_phases(read, split) for read in reads):
            found[split.axis] = split
    return list(found.values()), skipped


def _remainder_tests(terms: Sequence[Expr], summed: Sequence[Var]) -> Iterator[tuple[Expr, int]]:
    """Each remainder that is compared with a constant, and each value of it that may be the one that counts."""
    for node in walk(terms):
        if isinstance(node, Op) and node.name in ("eq", "ne"):
            for remainder, value in (node.operands, node.operands[::-1]):
                is_remainder = isinstance(remainder, Op) and remainder.name == "mod"
                if isinstance(value, Const) and (
                    is_remainder or remainder in summed
                ):  # `r % 2` is `r` if that is short
                    yield remainder, value.lo
                    if _is_bit(remainder):
                        yield remainder, 1 - value.lo


def _is_bit(value: Expr) -> bool:
    return (value.lo, value.hi) == (0, 1)


def _affine(node: Expr) -> tuple[dict[Var, int], int, int] | None:
    """The factors and the constant of what a quotient or a remainder divides, and the divisor."""
    dividend, divisor = (node, al.const(node.extent)) if isinstance(node, Var) else node.operands
    if not (form := split_offset(dividend)) or irregular_variables(dividend):
        return None
    return (form, al.terms_of(dividend)[1], divisor.lo) if isinstance(divisor, Const) and divisor.lo > 1 else None


def _tested(remainder: Expr, value: int, axes: Sequence[Var], summed: Sequence[Var]) -> Split | None:
    """The split for terms that count only where `remainder` is `value`."""
    if not (parts := _affine(remainder)):
        return None
    form, constant, stride = parts
    own, taps = ([axis for axis in form if axis in among] for among in (axes, summed))
    if len(own) > 1 or len(taps) > 1 or len(form) != len(own) + len(taps):
        return None
    axis, *taps = *own, *taps
    if abs(form[axis]) != 1:
        return None
    sign, test = form[axis], al.compare("eq", remainder, value)
    constant = sign * (constant - value)
    if not own:
        first = -constant % stride
        return Split(axis, stride, 0, 1, first, test, is_summed=True) if first < al.length(axis).lo else None
    if not taps:
        return _started(Split(axis, stride, 0, 1, 0, test), -constant)
    [tap] = taps
    step = sign * form[tap]
    split = Split(axis, stride, abs(step), 0, 0, test, tap, 1 if step > 0 else -1, is_backwards=sign < 0)
    split = replace(split, phases=min(split.period, tap.extent))
    reach, options = split.tap_position, []
    # Where the stride does not divide the kernel, the missing taps may go at either end.
    for tap_start in range(tap.hi - reach.hi, 1 - reach.lo):
        options.append(_started(replace(split, tap_start=tap_start), -constant - step * tap_start))
    return min(options, key=lambda each: (each.whole.extent, -each.start))


def divided(node: Expr, axes: Sequence[Var]) -> Split | None:
    """The split that makes a quotient or a remainder of one axis affine."""
    if not isinstance(node, Op) or node.name not in ("div", "mod") or not (parts := _affine(node)):
        return None
    form, constant, stride = parts
    [(axis, factor), *others] = form.items()
    is_plain = not others and factor == 1 and axis in axes
    return _started(Split(axis, stride, 1, stride, 0), -constant) if is_plain else None


def _started(split: Split, remainder: int) -> Split:
    """With the last start that leaves this remainder, and misses no point."""
    latest = split.stride - split.step * (split.period - 1) - split.stride // split.period
    return replace(split, start=latest - (latest - remainder) % split.stride)


def _is_shared_by_phases(read: Expr, split: Split) -> bool:
    used = al.variables([al.substitute(read, {split.axis: split.position})])
    return split.whole in used and split.phase not in used


def _where_it_differs(term: Expr, remainder: Expr, value: int) -> Expr:
    """`term`, given that `remainder` is not `value`. Zero times a float stays, since it may be NaN."""
    known: dict[Expr, Expr] = {remainder: al.const(1 - value)} if _is_bit(remainder) else {}
    for operands in ((remainder, al.const(value)), (al.const(value), remainder)):
        known |= {al.compare("eq", *operands): al.FALSE, al.compare("ne", *operands): al.TRUE}

    def rule(old: Expr, node: Expr) -> Expr:
        if old in known or not isinstance(node, Op):
            return known.get(old, node)
        if node.dtype is DType.BOOL and {"and": al.FALSE, "or": al.TRUE}.get(node.name) is node.operands[-1]:
            return node.operands[-1]
        arms = node.operands[1:] if node.name == "select" else [node]
        is_absorbed = node.name == "mul" and not node.dtype.is_float and any(map(is_zero, node.operands))
        if is_absorbed or all(map(is_zero, arms)):
            return al.cast(al.const(0, node.dtype.computed_as), node.dtype)
        return node

    return al.rewrite([term], rule)[0]
