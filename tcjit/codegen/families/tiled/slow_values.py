"""Computing a sine, a power or the like once, for all the points, results and steps of a thread that share it.

The compiler merges the copies of other values in an unrolled loop, but often not those with a slow path.
"""

from collections import Counter
from collections.abc import Sequence
from typing import TypeGuard

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Op, Var
from tcjit.codegen.ir.instruction_count import slow_path_of
from tcjit.codegen.ir.statements import KernelBuilder, Store

_MOST_VALUES = 32  # of one expression, in registers
_ONE_IN_PTX = ("div", "sqrt")  # only the assembler gives these their branch


def may_stay_unmerged(node: Expr, is_masked: bool = False) -> TypeGuard[Op]:
    """With `is_masked`, each copy of it is under a branch of its own."""
    return isinstance(node, Op) and bool(slow_path_of(node)) and (is_masked or node.name not in _ONE_IN_PTX)


def held(builder: KernelBuilder, name: str, value: Expr, counters: Sequence[Var]) -> Expr:
    """Computes it at each point of `counters` and gives the read of those registers, unless they are too many."""
    if al.points(counters) > _MOST_VALUES:
        return value
    registers = builder.registers(f"{name}_values", value.dtype, al.points(counters), may_spill=True)
    place = al.load(registers, al.point_number(counters[::-1]))
    with builder.loops(counters):
        builder.emit(Store(place, value))
    return place


def with_slow_values_named(
    builder: KernelBuilder, values: Sequence[Expr], moving: Sequence[Var], is_masked: bool = False
) -> list[Expr]:
    """`values` read only registers, and are about to be computed at each point of `moving`."""
    if builder.simd or not any(may_stay_unmerged(node, is_masked) for node in al.nodes_of(*values)):
        return list(values)
    users = Counter(node for value in values for node in al.nodes_of(value))

    def named(old: Expr, node: Expr) -> Expr:
        if not may_stay_unmerged(old, is_masked):
            return node
        used = al.variables([old])
        own = [each for each in moving if each in used]
        # Holding a quotient for every point costs more than computing it for each result.
        results = 1 if old.name in _ONE_IN_PTX else users[old]
        return held(builder, old.name, node, own) if results * al.points(moving) > al.points(own) else node

    return al.rewrite(values, named)
