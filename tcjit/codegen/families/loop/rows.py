"""Finding the rows of a loop, and what each row can keep to itself."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.families.loop.nest import Item, LoopNest, Update, Written, mapped, updates_in
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Var
from tcjit.codegen.ir.stage import Temporary, TensorLayout, contiguous_strides, label, stored_type

_MAX_PRIVATE_HISTORY = 4096  # elements in a row, of a tensor that is written a slice at a time


@dataclass(frozen=True)
class Surroundings:
    """The tensors that a loop writes, and those whose contents count `before` and `after` it."""

    shapes: Mapping[str, tuple[Expr, ...]]
    layouts: Mapping[str, TensorLayout]
    before: Collection[str]
    after: Collection[str]


@dataclass
class _Class:
    """Dimensions of written tensors, and the axes of updates that stand bare in them."""

    length: Expr
    dims: set[tuple[str, int]]
    axes: set[tuple[Update, Var]]

    @property
    def tensors(self) -> set[str]:
        return {name for name, _ in self.dims}

    @property
    def updates(self) -> set[Update]:
        return {update for update, _ in self.axes}


def loop_nest(name: str, items: tuple[Item, ...], around: Surroundings) -> LoopNest:
    updates = list(updates_in(items))
    largest = max(updates, key=lambda each: each.work)
    classes = [each for each in _independent(updates, around.shapes) if _is_worthwhile(each, updates, around)]
    classes.sort(key=lambda each: largest.axes.index(dict(each.axes)[largest]))
    rows = tuple(al.counter(f"{label(dict(x.axes)[largest].name)}@row{at}", x.length) for at, x in enumerate(classes))

    def on_rows(update: Update) -> Update:
        own = {axis: row for row, each in zip(rows, classes, strict=True) for user, axis in each.axes if user is update}
        moved = update.map(lambda value: al.substitute(value, own))
        return replace(moved, axes=tuple(axis for axis in update.axes if axis not in own))

    written = {}
    for tensor, dtype in {each.target.tensor: each.target.dtype for each in updates}.items():
        shape = around.shapes[tensor]
        local = tuple(dim for dim in range(len(shape)) if not any((tensor, dim) in each.dims for each in classes))
        written[tensor] = Written(dtype, shape, local)
    nest = LoopNest(name, mapped(items, on_rows), rows, written, around.layouts)
    return _with_homes(nest, around)


def _independent(updates: Sequence[Update], shapes: Mapping[str, tuple[Expr, ...]]) -> Iterator[_Class]:
    """Those of one length that have nothing to do with each other are taken as one."""
    classes, crossed = list[_Class](), set[tuple[str, int]]()
    for update in updates:
        for access in (each for each in (update.target, *update.reads) if each.tensor in shapes):
            for dim, (at, length) in enumerate(zip(access.operands, shapes[access.tensor], strict=True)):
                if not (isinstance(at, Var) and at in update.axes and al.length(at) is length):
                    crossed.add((access.tensor, dim))
                    continue
                new = _Class(length, {(access.tensor, dim)}, {(update, at)})
                linked = [each for each in classes if each.dims & new.dims or each.axes & new.axes]
                classes = [*(each for each in classes if each not in linked), _joined([*linked, new])]
    found: list[_Class] = []
    for each in classes:
        is_plain = len(each.tensors) == len(each.dims) and len(each.updates) == len(each.axes)
        is_written_along = all(update.target.tensor in each.tensors for update in each.updates)
        if is_plain and is_written_along and not each.dims & crossed:
            alike = [x for x in found if x.length is each.length and x.tensors.isdisjoint(each.tensors)][:1]
            found = [*(x for x in found if x not in alike), _joined([*alike, each])]
    return iter(found)


def _joined(classes: Sequence[_Class]) -> _Class:
    dims, axes = ({x for each in classes for x in each.dims}, {x for each in classes for x in each.axes})
    return _Class(classes[0].length, dims, axes)


def _is_worthwhile(found: _Class, updates: Sequence[Update], around: Surroundings) -> bool:
    """Every row repeats the updates that lack the axis, so those have to be small, and of no use afterwards."""
    lacking = [each for each in updates if each not in found.updates]
    is_small = sum(each.work for each in lacking) * found.length.hi <= 4 * sum(each.work for each in updates)
    is_largest_in = max(updates, key=lambda each: each.work) in found.updates
    return is_small and is_largest_in and not any(each.target.tensor in around.after for each in lacking)


def _with_homes(nest: LoopNest, around: Surroundings) -> LoopNest:
    """A private tensor is fetched from its home at the start, and put there at the end, if that counts."""
    written, layouts, first, last = dict(nest.written), dict(nest.layouts), list[Update](), list[Update]()
    for name, each in nest.written.items():
        if len(each.shape) - len(each.local) == len(nest.rows) and _stays_in_memory(name, nest):
            written[name] = replace(each, layout=layouts.get(name) or _in_workspace(name, each))
            continue
        own = next(update.target for update in nest.updates if update.target.tensor == name)
        axes = {dim: al.counter(f"dim{dim}@{name}", each.shape[dim]) for dim in each.local}
        place = [al.add(axes[dim]) if dim in axes else at for dim, at in enumerate(own.operands)]
        point = tuple(axis for axis in axes.values() if axis.extent > 1)
        private, old, new = (al.element(f"{name}{mark}", each.dtype, place) for mark in ("", ".before", ".after"))
        if name in around.before:
            first.append(Update(private, point, old))
            layouts[old.tensor] = layouts[name]
        if name in around.after:
            last.append(Update(new, point, private))
            written[new.tensor] = replace(each, layout=layouts[name])
    layouts = {name: each for name, each in layouts.items() if name not in written}
    return replace(nest, items=(*first, *nest.items, *last), written=written, layouts=layouts)


def _stays_in_memory(name: str, nest: LoopNest) -> bool:
    """One that is written in parts does, unless it is small and steps read more of it than a slice."""
    writes = [each for each in nest.updates if each.target.tensor == name]
    if all(set(each.target.operands) <= {al.ZERO, *each.axes, *nest.rows} for each in writes):
        return False
    reads = [read for each in nest.updates for read in each.reads if read.tensor == name]
    return all(_is_slice(each, nest) for each in reads) or nest.written[name].points > _MAX_PRIVATE_HISTORY


def _is_slice(access: Element, nest: LoopNest) -> bool:
    """Whether steps, and no data, choose where it is."""
    nodes = al.nodes_of(*access.operands)
    return not nest.steps.isdisjoint(nodes) and not any(isinstance(each, Element) for each in nodes)


def _in_workspace(name: str, written: Written) -> TensorLayout:
    axes = [al.counter(f"dim{dim}@{name}", length) for dim, length in enumerate(written.shape)]
    buffer = Temporary.over(name, stored_type(written.dtype), axes).buffer
    return TensorLayout(buffer, contiguous_strides([axis.extent for axis in axes]))
