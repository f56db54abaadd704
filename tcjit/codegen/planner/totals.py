"""Offering a chain for a reduction over both sides of a product, as in a loss: along each row, and then down them."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.families.tensor.match.contraction import is_asked_for
from tcjit.codegen.families.tensor.match.factors import factors
from tcjit.codegen.families.tensor.match.operands import axes_in, two_sides
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import has_range_check, reductions
from tcjit.codegen.fusion.stages import outermost_reductions, whole_stage
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Reduce, Var
from tcjit.codegen.ir.guards import unguarded
from tcjit.codegen.planner.chains import chain_family
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.products import Offer, is_decisive, is_worthwhile
from tcjit.codegen.translate.definitions import Definition

_WIDE_ROW = 64  # columns, which fill a block's tile


def row_by_row(group: Group, context: Context) -> Offer | None:
    outer, *others = outermost_reductions([each.value for each in group.outputs])
    if others or not (columns := _columns(outer[0], group.axes)):
        return None
    if any(node.is_ordered for node in outer):
        return None
    rest = [axis for axis in outer[0].axes if axis not in columns]
    axes, rows, totals = (*group.axes, *rest), list[Definition](), dict[Expr, Expr]()
    for node in outer:
        term = al.substitute(node.operands[0], dict(zip(node.axes, outer[0].axes, strict=True)))
        value = al.reduction(node.reducer, columns, term)
        rows.append(Definition(f"{group.name}.rows{len(rows) or ''}", axes, value, frozenset(group.statements)))
        totals[node] = al.reduction(
            node.reducer, rest, al.element(rows[-1].tensor, value.dtype, list(map(al.add, axes)))
        )
    context = context.storing(rows)
    if any(map(has_range_check, outer)) or not (family := chain_family(Group(tuple(rows)), context, is_nested=True)):
        return None
    if any(each.is_ordered for node in outer for each in reductions(node)) and not is_asked_for(family.contraction):
        return None  # another kernel's copy of the product has to agree with this one
    ending = Group(tuple(replace(each, value=al.substitute(each.value, totals)) for each in group.outputs))
    last = replace(whole_stage(ending, context.texts, context.layouts), name=f"{group.name}.total")
    chain, device = family.contraction, context.device
    return Offer((family, TiledFamily(last, device)), is_decisive(chain, device), is_worthwhile(chain, device))


def _columns(outer: Reduce, kept: Sequence[Var]) -> list[Var]:
    """Those of its axes that one operand has to itself, if the other has some too. The shorter leaves more rows."""
    if not (inner := reductions(outer.operands[0])):
        return []
    varying = [x for x in factors(unguarded(inner[0].operands[0])[0]) if not axes_in([x]).isdisjoint(inner[0].axes)]
    if not (sides := two_sides(varying, [*kept, *outer.axes])):
        return []
    own = ([axis for axis in outer.axes if axis in axes_in(a) - axes_in(b)] for a, b in (sides, sides[::-1]))
    shorter, longer = sorted(own, key=al.points)
    return shorter and (shorter if al.points(shorter) >= _WIDE_ROW else longer)
