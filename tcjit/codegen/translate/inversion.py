"""Finding the one point of a statement that writes a given element, so that the write needs no scatter."""

from collections.abc import Sequence
from dataclasses import dataclass

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Var
from tcjit.codegen.ir.footprint import split_offset


@dataclass(frozen=True)
class Inverse:
    exists: Expr
    point: Sequence[Expr]  # within the axes, even where none exists


def inverted(place: Sequence[Expr], axes: Sequence[Var], element: Sequence[Var]) -> Inverse | None:
    """None unless each subscript has the axes as the digits of a number, as `2 * i + 1` and `i * 8 + j` do."""
    solved: dict[Var, Expr] = {}
    tests = []
    for subscript, wanted in zip(place, element, strict=True):
        subscript = al.substitute(subscript, solved)
        strides = {axis: stride for axis, stride in split_offset(subscript).items() if axis in axes}
        digits = {
            axis: axis if stride > 0 else al.sub(al.sub(al.length(axis), 1), axis) for axis, stride in strides.items()
        }
        first = al.linear([(subscript, 1), *((digits[axis], -abs(stride)) for axis, stride in strides.items())])
        if any(node in axes or isinstance(node, Element) for node in al.nodes_of(first)):
            return None
        rest, reach = al.sub(wanted, first), sum(abs(stride) * axis.hi for axis, stride in strides.items())
        for axis in sorted(strides, key=lambda axis: -abs(strides[axis])):
            step, length = abs(strides[axis]), al.length(axis)
            if (reach := reach - step * axis.hi) >= step:
                return None
            digit, rest = al.quotient(rest, step), al.modulo(rest, step)
            tests.append(al.inside(digit, length))
            solved[axis] = al.substitute(digits[axis], {axis: al.confine(digit, length)})
        tests.append(al.compare("eq", rest, 0))
    if any(axis.extent > 1 and axis not in solved for axis in axes):
        return None
    return Inverse(al.both(*tests), [solved.get(axis, al.ZERO) for axis in axes])
