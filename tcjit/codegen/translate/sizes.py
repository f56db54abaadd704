"""A program's sizes as expressions of the loop IR, and the other way round."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import reduce

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Const, Expr, Op, Sum, Var
from tcjit.lang import program as lang
from tcjit.lang.affine import extremes_of
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Program
from tcjit.lang.sizes import LONGEST, SIZE_OPERATIONS, Memo, Range, Size
from tcjit.support.graph import fold, walk

Guards = dict[Size, bool]  # whether each size is at least 0


def hold_at(guards: Guards, sizes: Mapping[str, int]) -> bool:
    return all((guard.evaluate(sizes) >= 0) is answer for guard, answer in guards.items())


def size_argument(name: str) -> str:
    """The kernel parameter that holds a dynamic size."""
    return f"{name}@size"


class Lengths:
    """A fixed size is a constant, and a dynamic one is a launch argument that lies within its bucket.

    What the bucket leaves open is decided for the sizes at hand, and noted in `guards`. The code is then right
    for all sizes in the bucket that give the same answers.
    """

    def __init__(self, bound: Bound) -> None:
        self.bound, self.guards = bound, Guards()
        self._values: dict[str, Size | int] = {**bound.fixed_sizes}
        self._values |= {name: size.substitute(bound.fixed_sizes) for name, size in bound.bucket.varying.items()}
        self._substituted: Memo[Size] = {}
        self._translated: Memo[Expr] = {}
        self._exact: set[Expr] = set()
        self._arguments = {
            name: al.cast(Var(DType.UINT32, (), span[0], span[-1], 1, size_argument(name)), INDEX)
            for name, span in bound.bucket.ranges.items()
        }

    def of(self, program: Program) -> "Lengths":
        """For a rewritten program. The guards are shared."""
        other = copy(self)
        other.bound = replace(self.bound, program=program)
        return other

    def value(self, size: Size) -> Expr:
        actual = size.evaluate(self.bound.sizes)
        if not self.bound.bucket.moves(size):
            return al.const(actual)
        if self.is_exact(found := self._translate(size)):
            return found
        self.equal(size, Size.of(actual))
        return al.const(actual)

    def length(self, span: Range) -> Expr:
        """Either the constant 0, or from 1 to the longest that is allowed."""
        if not self.holds(span.length - 1):
            return al.ZERO
        self.holds(Size.of(LONGEST) - span.length)
        return al.clamp(self.value(span.length), 1, LONGEST)

    def shape(self, tensor: str) -> tuple[Expr, ...]:
        return tuple(map(self.length, self.bound.program.tensors[tensor].box))

    def stays_within(self, subscript: lang.Expr, ranges: Mapping[str, Range], valid: Range) -> bool:
        """Whether that is provable for all values of its indices."""
        ends = extremes_of(subscript, ranges)
        return ends is not None and self.holds(ends[0] - valid.lo) and self.holds(valid.hi - 1 - ends[1])

    def holds(self, size: Size) -> bool:
        """Whether it is at least 0."""
        answer = size.evaluate(self.bound.sizes) >= 0
        if self.bound.bucket.moves(size):
            found = self._translate(size)
            if not self.is_exact(found) or found.lo < 0 <= found.hi:
                self.guards[size.substitute(self._values, self._substituted)] = answer
        return answer

    def equal(self, first: Size, second: Size) -> bool:
        return self.holds(first - second) and self.holds(second - first)

    def _translate(self, size: Size) -> Expr:
        return size.substitute(self._values, self._substituted).fold(
            lambda leaf: self._arguments[leaf] if isinstance(leaf, str) else al.const(leaf), al.op, self._translated
        )

    def is_exact(self, index: Expr) -> bool:
        """Whether no step of computing it can overflow."""
        for node in walk([index], known=self._exact):
            if max(-node.lo, node.hi) >= 2**62:
                return False
            self._exact.add(node)
        return True


def as_size(index: Expr) -> Size:
    """An expression in the launch arguments, in a form that the host can evaluate."""

    def visit(node: Expr, operands: list[Size]) -> Size:
        if isinstance(node, Const | Var):
            return Size.of(node.name if isinstance(node, Var) else node.lo)
        if isinstance(node, Sum):
            return reduce(Size.__add__, map(Size.__mul__, operands, node.factors), Size.of(node.constant))
        assert isinstance(node, Op)
        return operands[0] if node.name == "cast" else SIZE_OPERATIONS[node.name](*operands)

    return fold(index, visit)
