"""From a group of definitions to a stage: reads become loads, and reductions become sweeps."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Checked, Element, Expr, Op, Reduce, Var
from tcjit.codegen.ir.footprint import split_offset, unconfined
from tcjit.codegen.ir.guards import unchecked, without_proved_checks
from tcjit.codegen.ir.stage import NO_FAULT, Reduction, Stage, Sweep, TensorLayout, Write, label, stored_type
from tcjit.lang.dtypes import DType
from tcjit.support.graph import fold, walk

_LONG_ROW = 256  # points, which fill a block


def whole_stage(group: Group, texts: Sequence[str], layouts: Mapping[str, TensorLayout]) -> Stage:
    stage = unmerged_stage(group, texts, layouts)
    return stage.merged({pair for pair in stage.mergeable if not _slides_over_long_rows(stage.root, pair[0])})


def _slides_over_long_rows(root: Sweep, axis: Var) -> bool:
    """Whether a filter moves along the axis. Merged with its rows, that could have no tile whose points share loads."""
    for sweep in list(root.nest())[1:] if axis in root.axes else ():
        for strides in (split_offset(unconfined(load.offset)) for load in sweep.loads):
            stride = abs(strides.get(axis, 0))
            slides = any(abs(strides.get(tap, 0)) == stride for tap in sweep.axes)
            if slides and stride >= _LONG_ROW and strides.keys() >= set(root.axes):
                return True
    return False


def unmerged_stage(group: Group, texts: Sequence[str], layouts: Mapping[str, TensorLayout]) -> Stage:
    point = [al.add(axis) for axis in group.axes]
    axes = [axis for axis in group.axes if axis.extent > 1]
    return build_stage(group, texts, layouts, axes, point, lambda name, value: [Write(layouts[name].at(point), value)])


def build_stage(
    group: Group,
    texts: Sequence[str],
    layouts: Mapping[str, TensorLayout],
    axes: Sequence[Var],
    point: Sequence[Expr],
    writes: Callable[[str, Expr], list[Write]],
) -> Stage:
    """A sweep over `axes` that computes the group at `point`. `texts` has every statement of the program."""
    own = (output.at(point) for output in group.outputs)
    flat = with_loads(list(map(without_proved_checks, own)), layouts)
    values, inner, fault = separate([al.cast(value, stored_type(value.dtype)) for value in flat], "")
    stores = [
        write for output, value in zip(group.outputs, values, strict=True) for write in writes(output.tensor, value)
    ]
    comments = tuple(texts[number] for number in group.statements)
    return Stage(group.name, comments, Sweep(tuple(axes), inner, (), tuple(stores), fault))


def with_loads(values: Sequence[Expr], layouts: Mapping[str, TensorLayout]) -> list[Expr]:
    def to_load(_: Expr, node: Expr) -> Expr:
        return al.cast(layouts[node.tensor].at(node.operands), node.dtype) if isinstance(node, Element) else node

    return al.rewrite(values, to_load)


def outermost_reductions(values: Sequence[Expr]) -> list[list[Reduce]]:
    """Those with the same extents, which share a sweep, are together."""
    siblings: dict[tuple[Expr, ...], list[Reduce]] = {}
    for node in walk(values, lambda node: () if isinstance(node, Reduce) else node.operands):
        if isinstance(node, Reduce):
            siblings.setdefault(tuple(map(al.length, node.axes)), []).append(node)
    return list(siblings.values())


def separate(
    values: Sequence[Expr], path: str, labels: Mapping[Expr, str] | None = None
) -> tuple[list[Expr], tuple[Sweep, ...], Expr]:
    """Takes the outermost reductions out into sweeps, and the range checks out into one fault expression."""
    results: dict[Expr, Expr] = {}
    sweeps = []
    for number, nodes in enumerate(outermost_reductions(values)):
        here = f"{path}s{number}"
        axes = tuple(al.counter(f"{label(axis.name)}@{here}", al.length(axis)) for axis in nodes[0].axes)
        moved = [al.substitute(node.operands[0], dict(zip(node.axes, axes, strict=True))) for node in nodes]
        terms, inner, fault = separate(moved, here)
        reductions = []
        for node, term in zip(nodes, terms, strict=True):
            name = (labels or {}).get(node) or node.reducer.name.lower()
            results[node] = result = al.variable(f"{name}@{here}r{len(results)}", node.dtype)
            reductions.append(Reduction(result, node.reducer, term, node.is_ordered))
        sweeps.append(Sweep(axes, inner, tuple(reductions), (), fault))
    values = al.rewrite(values, results.get)
    fault = reduce(al.maximum, (fold(value, _fault) for value in values))
    *values, fault = unchecked(*values, fault)
    return values, tuple(sweeps), fault


def _fault(node: Expr, faults: list[Expr]) -> Expr:
    """The number of a bad read that the language would evaluate. Kernels evaluate both arms of a guard."""
    if isinstance(node, Checked):
        faults = [*faults, al.select(node.operands[1], NO_FAULT, al.const(node.site, DType.INT32))]
    elif isinstance(node, Op) and node.name in ("select", "and", "or") and any(each.hi for each in faults[1:]):
        arms = {"select": faults[1:], "and": [faults[1], NO_FAULT], "or": [NO_FAULT, faults[1]]}[node.name]
        faults = [faults[0], al.select(node.operands[0], *arms)]
    return reduce(al.maximum, dict.fromkeys(faults), NO_FAULT)


def parts_of_update(scatter: Expr) -> list[Expr]:
    """Its value, condition and place. A read in the place is at fault only at a point that is written."""
    value, ok, *place = scatter.operands
    site = reduce(al.maximum, (fold(each, _fault) for each in place), NO_FAULT)
    for each in dict.fromkeys(x.site for x in walk(place) if isinstance(x, Checked)):
        is_fine = al.compare("ne", site, al.const(each, DType.INT32))
        value = al.checked(value, al.op("or", al.op("not", ok), is_fine), each)
    return [value, ok, *unchecked(*place)]
