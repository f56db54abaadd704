"""Pairs of axes that slide over one another, as a filter's taps and its outputs do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Sum, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.stage import label
from tcjit.support.graph import walk


@dataclass(frozen=True)
class Slide:
    """Two axes that a value only uses as `step * coarse + sign * fine`, as a convolution does."""

    fine: Var
    coarse: Var
    step: int
    sign: int

    def _forwards(self, fine: Expr) -> Expr:
        return fine if self.sign > 0 else al.sub(al.sub(al.length(self.fine), 1), fine)

    @property
    def joined(self) -> Var:
        """An axis that stands for both."""
        length = al.linear([(al.length(self.coarse), self.step), (al.length(self.fine), 1)], -self.step)
        return al.counter(f"{label(self.coarse.name)}_{self.fine.name}", length)

    @property
    def position(self) -> Expr:
        return al.linear([(self.coarse, self.step), (self._forwards(self.fine), 1)])

    @property
    def point(self) -> dict[Var, Expr]:
        return {self.fine: self._forwards(self.joined), self.coarse: al.ZERO}


def slides_in(value: Expr, axes: Sequence[Var], *others: Expr) -> list[Slide]:
    """The sum of the two has no gaps, so the joined axis reads only what the program does."""
    users = (node for node in walk([value, *others]) if not isinstance(node, Sum))
    used = [value, *others, *(each for node in users for each in node.operands)]
    forms = [split_offset(each) for each in used if each.dtype is INDEX]

    def found() -> Iterator[Slide]:
        for fine, coarse in permutations(sorted(axes, key=lambda axis: (axis.extent, axis.name)), 2):
            pairs = {(form.get(coarse, 0), form.get(fine, 0)) for form in forms} - {(0, 0)}
            if all(a and b and a % b == 0 for a, b in pairs) and len(ratios := {a // b for a, b in pairs}) == 1:
                [ratio] = ratios
                if abs(ratio) < al.length(fine).lo:
                    yield Slide(fine, coarse, abs(ratio), ratio // abs(ratio))

    return list(found())
