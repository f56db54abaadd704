"""Computing a sine, a power or the like once, for all the points and results of a thread that share it.

The compiler merges the copies of other values in an unrolled loop, but it merges no branches.
"""

from collections import Counter
from collections.abc import Sequence

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Op, Var
from tcjit.codegen.ir.instruction_count import slow_path_of
from tcjit.codegen.ir.statements import KernelBuilder, Store

_MOST_VALUES = 32  # of one expression, in registers
_ONE_IN_PTX = ("div", "sqrt")  # only the assembler gives these their branch


def with_slow_values_named(
    builder: KernelBuilder, values: Sequence[Expr], moving: Sequence[Var], is_masked: bool = False
) -> list[Expr]:
    """`values` read only registers. With `is_masked`, each point of `moving` will be under a branch of its own."""

    def is_repeated(node: Expr) -> bool:
        return isinstance(node, Op) and bool(slow_path_of(node)) and (is_masked or node.name not in _ONE_IN_PTX)

    if builder.simd or not any(map(is_repeated, al.nodes_of(*values))):
        return list(values)
    users = Counter(node for value in values for node in al.nodes_of(value))

    def named(old: Expr, node: Expr) -> Expr:
        if not isinstance(old, Op) or not is_repeated(old):
            return node
        used = al.variables([old])
        own = [each for each in moving if each in used]
        # Holding a quotient for every point costs more than computing it for each result.
        results = 1 if old.name in _ONE_IN_PTX else users[old]
        if (points := al.points(own)) > _MOST_VALUES or results * al.points(moving) == points:
            return node
        registers = builder.registers(f"{old.name}_values", node.dtype, points, may_spill=True)
        place = al.load(registers, al.flatten(own[::-1], [each.extent for each in own[::-1]]))
        with builder.loops(own):
            builder.emit(Store(place, node))
        return place

    return al.rewrite(values, named)
