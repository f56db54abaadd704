"""Offering to store a product that a reduction would otherwise compute inside itself."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import has_range_check, reductions
from tcjit.codegen.fusion.stages import outermost_reductions, whole_stage
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.planner.context import Context
from tcjit.codegen.schedule import Family
from tcjit.codegen.translate.definitions import Definition

_LEAST_DEPTH = 32  # with fewer terms, an element is quicker to compute than to store


class StoredProductFamily(TiledFamily):
    """It keeps the stage as it was given, for other families to match."""

    def __init__(self, stage: Stage, device: DeviceModel) -> None:
        super().__init__(stage, device)
        self.whole = stage


def storing_its_product(group: Group, most_bytes: int, context: Context) -> Sequence[Family]:
    """Kernels for the inner product and for the rest. None unless the group has one sweep, around one product."""
    outer = [node for nodes in outermost_reductions([each.value for each in group.outputs]) for node in nodes]
    inner = {node for each in outer for node in reductions(each.operands[0])}
    if len(inner) != 1 or len({node.axes for node in outer}) != 1:
        return ()
    [product] = inner
    used = al.variables([product])
    axes = tuple(axis for axis in (*group.axes, *outer[0].axes) if axis in used)
    stored = Definition(f"{group.name}.product", axes, product, frozenset(group.statements))
    if stored.nbytes > most_bytes or al.points(product.axes) < _LEAST_DEPTH or has_range_check(product):
        return ()
    layouts = context.storing([stored]).layouts
    first = whole_stage(Group((stored,)), context.texts, layouts)
    if not AccessPattern(first).sides:
        return ()
    read = dict[Expr, Expr]({product: al.element(stored.tensor, product.dtype, axes)})
    rest = Group(tuple(replace(each, value=al.substitute(each.value, read)) for each in group.outputs))
    second = replace(whole_stage(rest, context.texts, layouts), name=f"{group.name}.stored")
    return StoredProductFamily(first, context.device), TiledFamily(second, context.device)
