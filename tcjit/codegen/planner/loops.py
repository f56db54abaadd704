"""The alternatives for a loop: one kernel for all its steps, or launches in each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from tcjit.codegen.families.loop.family import LoopFamily
from tcjit.codegen.families.loop.nest import Item, LoopNest, Steps, Update
from tcjit.codegen.families.loop.row_tiles import with_row_tiles
from tcjit.codegen.families.loop.rows import Surroundings, loop_nest
from tcjit.codegen.families.loop.stepwise import StepwiseFamily
from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import elements, inline, reductions
from tcjit.codegen.fusion.rounding import with_reciprocals, with_repeatable_rounding
from tcjit.codegen.fusion.stages import parts_of_update, separate
from tcjit.codegen.fusion.updates import Translated, with_old_values_saved, with_plain_updates
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Scatter
from tcjit.codegen.ir.summation import LONGEST_PLAIN_SUM
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.regions import Alternative, Region, comparable
from tcjit.codegen.schedule import Family
from tcjit.codegen.translate.definitions import Definition
from tcjit.codegen.translate.statements import Translator
from tcjit.codegen.translate.stretches import Part, Repeated, Stretch
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer, written_name
from tcjit.support.messages import format_bytes

_LITTLE_WORK = 1 << 14  # in one step of one row: a block does that in less time than a launch takes
_MOST_WORK = 1 << 24  # likewise. It counts all the hull of a ragged range, which may have 2^31 points.


def loop_region(
    part: Part,
    regions: Mapping[Stretch, Sequence[Region]],
    stretches: Mapping[Stretch, Translated],
    translator: Translator,
    context: Context,
    earlier: Sequence[Region],
) -> Region:
    """`regions` has those of each stretch by itself."""
    stepwise, target = _stepwise(regions, translator), written_name(part.stretches[-1].statements[-1].target)
    taken = {family.name for region in earlier for family in region.families}
    name = next(each for number in count() if (each := f"{target}.loop{number or ''}") not in taken)
    if isinstance(nest := _as_one_kernel(name, part, stretches, translator, context), str):
        return Region(tuple(stepwise), obstacle=nest)
    is_decisive = nest.work <= _LITTLE_WORK
    fused = Alternative((LoopFamily(nest, context.device),), is_fused=True)
    return Region((fused, *(replace(each, is_fallback=each.is_fallback or is_decisive) for each in stepwise)))


def _as_one_kernel(
    name: str, part: Part, stretches: Mapping[Stretch, Translated], translator: Translator, context: Context
) -> LoopNest | str:
    """The loop, or else what is in the way."""
    ordered = {each: _in_order(stretches[each]) for each in part.stretches}
    definitions = [each for found in ordered.values() for each in found]
    sums = (node for each in definitions for node in reductions(each.value) if node.dtype is DType.FLOAT32)
    if not definitions:
        return "it computes nothing"
    if any(each.ranks for each in definitions):
        return "a step takes the best K"
    if any(al.points(node.axes) > LONGEST_PLAIN_SUM for node in sums):
        return f"a step has a float sum of over {LONGEST_PLAIN_SUM:,} terms"
    homes = {version: home for each in part.stretches for version, home in stretches[each].homes.items()}
    shapes = {each.tensor: each.shape for each in definitions if each.tensor == each.written not in homes}
    shapes |= {homes[x.written]: translator.lengths.shape(homes[x.written]) for x in definitions if x.written in homes}

    def items(own: Sequence[Stretch | Repeated]) -> Iterator[Item]:
        for item in own:
            if isinstance(item, Repeated):
                yield Steps(translator.repetitions[item.loop], tuple(items(item.body)))
            else:
                yield from (_as_update(each, homes, context.texts) for each in ordered[item])

    around = Surroundings(shapes, context.layouts, part.before, part.after)
    nest = loop_nest(name, *with_row_tiles(tuple(items(part.items)), around))
    kept_bytes = sum(each.points * each.dtype.itemsize + 16 for each in nest.written.values() if not each.layout)
    if kept_bytes > (room_bytes := context.device.shared_bytes * 3 // 4):
        return f"one row keeps {format_bytes(kept_bytes)}, and a block has room for {format_bytes(room_bytes)}"
    return nest if nest.work <= _MOST_WORK else f"a step has over {_MOST_WORK:,} terms in one row"


def _in_order(stretch: Translated) -> list[Definition]:
    """Storing costs next to nothing inside a kernel, so only what has one reader and no reduction is inlined."""
    definitions = with_reciprocals(stretch.definitions)
    readers = Counter(name for each in definitions for name in {read.tensor for read in elements(each.value)})
    kept = (replace(x, is_stored=True) if readers[x.tensor] > 1 or reductions(x.value) else x for x in definitions)
    groups = [Group((each,)) for each in with_plain_updates(inline(list(kept), 2**62, None))]
    return [each.outputs[0] for each in with_repeatable_rounding(with_old_values_saved(groups, stretch.shapes))]


def _as_update(definition: Definition, homes: Mapping[str, str], texts: Sequence[str]) -> Update:
    def at_home(_: Expr, node: Expr) -> Expr:
        if isinstance(node, Element) and node.tensor in homes:
            return al.element(homes[node.tensor], node.dtype, node.operands)
        return node

    point = [al.add(axis) for axis in definition.axes]
    [value] = al.rewrite([definition.at(point)], at_home)
    parts = parts_of_update(value) if isinstance(value, Scatter) else [value, al.TRUE, *point]
    (term, condition, *place), sweeps, fault = separate(parts, "")
    reducer = value.reducer if isinstance(value, Scatter) and value.reducer is not Reducer.ANY else None
    target = al.element(homes.get(definition.written, definition.written), value.dtype, place)
    axes = tuple(axis for axis in definition.axes if axis.extent > 1)
    comments = tuple(texts[at] for at in sorted(definition.statements))
    return Update(target, axes, term, condition, reducer, sweeps, fault, comments)


def _stepwise(regions: Mapping[Stretch, Sequence[Region]], translator: Translator) -> list[Alternative]:
    """Every region at its first alternative, at its last, and without and with tensor cores."""
    wrapped: dict[Family, Family] = {}
    ways: list[list[Alternative]] = [[], [], [], []]
    for stretch, own in regions.items():
        repetitions = tuple(translator.repetitions[loop] for loop in stretch.statements[0].loops)
        for region in own:
            wrapped |= {each: StepwiseFamily(each, repetitions) if repetitions else each for each in region.families}
            rivals = comparable(region.alternatives)
            plain = next(each for each in region.alternatives if not each.uses_tensor_cores)
            on_tensor_cores = next((each for each in region.alternatives if each.uses_tensor_cores), rivals[0])
            for way, chosen in zip(ways, (rivals[0], rivals[-1], plain, on_tensor_cores), strict=True):
                way.append(chosen)
    return [
        Alternative(
            tuple(wrapped[family] for each in way for family in each.families),
            uses_tensor_cores=any(each.uses_tensor_cores for each in way),
            is_fallback=any(each.is_fallback for each in way),
            may_overlap=True,
        )
        for way in dict.fromkeys(map(tuple, ways))
    ]
