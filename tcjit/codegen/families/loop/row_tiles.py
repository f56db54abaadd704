"""Cutting a dimension in two where a loop sums over tiles of it, so that the tiles can be its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen.families.loop.nest import Item, Update, mapped, updates_in
from tcjit.codegen.families.loop.rows import Surroundings
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Const, Element, Expr, Var
from tcjit.codegen.ir.stage import TensorLayout, label

_Dim = tuple[str, int]


def with_row_tiles(items: tuple[Item, ...], around: Surroundings) -> tuple[tuple[Item, ...], Surroundings]:
    updates = list(updates_in(items))
    if not (found := next(_summed_in_tiles(updates, around), None)):
        return items, around
    first, tile = found
    dims, axes = _linked(first, updates, around)
    cut = dict(dims)
    if len(cut) < len(dims) or len(dict(axes)) < len(axes):
        return items, around

    def element(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Element) or node.tensor not in cut:
            return node
        place, at = list(node.operands), cut[node.tensor]
        place[at : at + 1] = al.quotient(place[at], tile), al.modulo(place[at], tile)
        return al.element(node.tensor, node.dtype, place)

    def changed(update: Update) -> Update:
        if axis := dict(axes).get(update):
            outer = al.counter(f"{label(axis.name)}_tile@{axis.name}", axis.extent // tile)
            inner = al.counter(f"{axis.name}inside", tile)
            update = update.map(lambda x: al.substitute(x, {axis: al.linear([(outer, tile), (inner, 1)])}))
            update = replace(update, axes=(*(outer if each is axis else each for each in update.axes), inner))
        [target] = al.rewrite([update.target], element)
        assert isinstance(target, Element)
        return replace(update.map(lambda x: al.rewrite([x], element)[0]), target=target)

    shapes = {
        name: (*shape[:at], al.const(shape[at].hi // tile), al.const(tile), *shape[at + 1 :])
        for name, at in cut.items()
        for shape in [around.shapes[name]]
    }
    layouts = {name: _cut(around.layouts[name], at, tile) for name, at in cut.items() if name in around.layouts}
    return mapped(items, changed), replace(
        around, shapes={**around.shapes, **shapes}, layouts={**around.layouts, **layouts}
    )


def _accesses(update: Update, around: Surroundings) -> Iterator[tuple[_Dim, Expr]]:
    for access in (each for each in (update.target, *update.reads) if each.tensor in around.shapes):
        yield from (((access.tensor, dim), at) for dim, at in enumerate(access.operands))


def _summed_in_tiles(updates: Sequence[Update], around: Surroundings) -> Iterator[tuple[_Dim, int]]:
    """Those read at `tile * own + term`, where the two indices cover them."""
    for update in updates:
        for term in (sweep.axes[-1] for sweep in update.sweeps):
            for (name, dim), at in _accesses(update, around):
                own, length = al.quotient(at, term.extent), around.shapes[name][dim]
                is_tiled = isinstance(own, Var) and own in update.axes and al.modulo(at, term.extent) is term
                if is_tiled and isinstance(length, Const) and length.hi == (own.hi + 1) * term.extent:
                    yield (name, dim), term.extent


def _linked(first: _Dim, updates: Sequence[Update], around: Surroundings) -> tuple[set[_Dim], set[tuple[Update, Var]]]:
    """The dimensions and axes that run together with one."""
    length, dims, axes = around.shapes[first[0]][first[1]], {first}, set[tuple[Update, Var]]()
    links = [
        (dim, (update, at))
        for update in updates
        for dim, at in _accesses(update, around)
        if isinstance(at, Var) and at in update.axes and al.length(at) is around.shapes[dim[0]][dim[1]] is length
    ]
    while new := [(dim, axis) for dim, axis in links if (dim in dims) != (axis in axes)]:
        dims, axes = dims | {dim for dim, _ in new}, axes | {axis for _, axis in new}
    return dims, axes


def _cut(layout: TensorLayout, at: int, tile: int) -> TensorLayout:
    strides = (*layout.strides[:at], layout.strides[at] * tile, *layout.strides[at:])
    scales = [(dim + (dim > at), by) for dim, by in layout.scales] + [
        (at + 1, by) for dim, by in layout.scales if dim == at
    ]
    return replace(layout, strides=strides, scales=tuple(scales))
