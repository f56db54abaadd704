"""The compiler's passes, and their result: the kernels that could compute a program."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.fused.family import FusedFamily
from tcjit.codegen.families.fused.row_view import RowView
from tcjit.codegen.families.ranking.sorting import ranking_family
from tcjit.codegen.families.recompute import RecomputingFamily, cut
from tcjit.codegen.families.scatter import ScatterFamily
from tcjit.codegen.families.tensor.emit.block_shape import has_tensor_cores
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.fusion.activations import with_stored_activations
from tcjit.codegen.fusion.balancing import balanced
from tcjit.codegen.fusion.dividends import with_unmasked_dividends
from tcjit.codegen.fusion.factoring import factored
from tcjit.codegen.fusion.grouping import Group, LaunchGroup, form_groups, form_launch_groups
from tcjit.codegen.fusion.hoisting import with_hoisted_operands
from tcjit.codegen.fusion.inlining import inline
from tcjit.codegen.fusion.nesting import with_nested_products
from tcjit.codegen.fusion.one_pass import in_one_pass
from tcjit.codegen.fusion.phases import Shapes
from tcjit.codegen.fusion.picks import with_picks
from tcjit.codegen.fusion.rounding import with_reciprocals, with_repeatable_rounding
from tcjit.codegen.fusion.scatters import with_joined_scatters
from tcjit.codegen.fusion.separating import separated
from tcjit.codegen.fusion.stages import whole_stage
from tcjit.codegen.fusion.sweeps import one_long_sweep_each
from tcjit.codegen.fusion.updates import Translated, translated, with_old_values_saved, with_plain_updates
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Buffer, Expr, Space, Var
from tcjit.codegen.ir.stage import TensorLayout, contiguous_strides, stored_type
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.loops.normal_form import with_plain_loops
from tcjit.codegen.planner.accumulating import as_one_product
from tcjit.codegen.planner.columns import with_shared_passes
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.grouped import with_grouped_products
from tcjit.codegen.planner.loops import loop_region
from tcjit.codegen.planner.phases import with_phases
from tcjit.codegen.planner.regions import Alternative, Region
from tcjit.codegen.planner.stored import storing_its_product
from tcjit.codegen.planner.strips import with_strips
from tcjit.codegen.planner.tensor_cores import with_tensor_cores
from tcjit.codegen.planner.variant import Layout, Variant, stride_argument
from tcjit.codegen.schedule import Family, Schedule
from tcjit.codegen.translate.sizes import Guards, Lengths
from tcjit.codegen.translate.statements import Translator
from tcjit.codegen.translate.stretches import Repeated, parts_of
from tcjit.lang.binding import Bound, Shape
from tcjit.lang.program import Statement
from tcjit.support.forking import cached_property

_FARTHEST = 2**48  # elements, for a dynamic stride


@dataclass(frozen=True, eq=False)
class Plan:
    """The regions of a program in order, each with its alternatives."""

    bound: Bound
    variant: Variant
    device: DeviceModel
    tf32: bool
    largest_stored: int | None
    faults: Sequence[str]  # the message for each range check, from 1
    guards: Guards
    launch_sizes: Mapping[str, int]
    layouts: Mapping[str, TensorLayout]  # of the call's arrays and the stored temporaries
    regions: Sequence[Region]

    @property
    def key(self) -> tuple[object, ...]:
        """With the program and the device, it decides all the kernels that are on offer."""
        general = self.variant.in_bucket(self.bound)[0]
        return self.bound.key, general.key, tuple(self.guards.items()), self.tf32, self.largest_stored

    @cached_property
    def families(self) -> dict[str, Family]:
        return {family.name: family for region in self.regions for family in region.families}

    def in_use(self, names: Collection[str]) -> list[Family]:
        """The families to launch, in order, where these are the chosen ones."""
        return [family for region in self.regions for family in region.in_use(names)]

    def lower(self, choice: Mapping[str, Schedule]) -> list[DeviceKernel]:
        return [kernel for family in self.in_use(choice) for kernel in family.lower(choice[family.name])]


def make_plan(
    bound: Bound, variant: Variant, device: DeviceModel, tf32: bool = False, largest_stored: int | None = None
) -> Plan:
    """The passes, in order. Choosing schedules, lowering and printing follow, in `Compiler.lower`."""
    lengths = Lengths(bound)
    program, starters = with_plain_loops(lengths, _data_bytes(lengths), device.is_gpu)
    return _plan(bound, lengths.of(program), starters, variant, device, tf32, largest_stored)


def _plan(
    bound: Bound,
    lengths: Lengths,
    starters: Collection[Statement],
    variant: Variant,
    device: DeviceModel,
    tf32: bool,
    largest_stored: int | None,
) -> Plan:
    """The lengths are those of the program with its loops rewritten."""
    data_bytes, parts = _data_bytes(lengths), parts_of(lengths.bound.program, variant.continued, starters)
    translator = Translator(lengths, variant.scalars, copies_halos=not device.is_gpu)
    stretches = {each: translated(each, translator) for part in parts for each in part.stretches}
    groups = {each: _grouped(found, device, data_bytes, largest_stored) for each, found in stretches.items()}
    homes = {version: name for each in stretches.values() for version, name in each.homes.items()}
    every_group = [group for each in groups.values() for group in each]
    shapes, layouts = _lay_out(every_group, lengths, variant, device, homes)
    texts = [each.span.text for each in lengths.bound.program.statements]
    context = Context(device, tf32, layouts, list(homes), texts)
    spare_bytes = data_bytes if largest_stored is None else min(data_bytes, 4 * largest_stored)
    regions: list[Region] = []
    for part in parts:
        own = {
            each: _regions(groups[each], shapes, spare_bytes, replace(context, results=[*sorted(each.kept), *homes]))
            for each in part.stretches
        }
        is_loop = isinstance(part.items[-1], Repeated)
        regions += (
            [loop_region(part, own, stretches, translator, context, regions)] if is_loop else own[part.stretches[0]]
        )
    stored = [each for group in every_group for each in group.outputs]
    if bound.forward and largest_stored is not None and (looped := with_strips(lengths, stored, regions, data_bytes)):
        return _plan(bound, lengths.of(looped), (), variant, device, tf32, largest_stored)
    faults, launch_sizes = translator.faults, variant.in_bucket(bound)[1]
    return Plan(bound, variant, device, tf32, largest_stored, faults, lengths.guards, launch_sizes, layouts, regions)


def _grouped(stretch: Translated, device: DeviceModel, data_bytes: int, largest_stored: int | None) -> list[Group]:
    definitions = with_reciprocals(stretch.definitions)
    definitions = factored(definitions, data_bytes)
    definitions = with_nested_products(definitions)
    definitions = separated(definitions, data_bytes)
    definitions = with_picks(definitions, data_bytes)
    definitions = in_one_pass(definitions, data_bytes) if device.is_gpu else definitions
    definitions = inline(definitions, data_bytes, largest_stored)
    definitions = with_hoisted_operands(definitions, data_bytes, largest_stored)
    definitions = with_stored_activations(definitions, data_bytes) if has_tensor_cores(device) else definitions
    definitions = with_unmasked_dividends(definitions) if device.is_gpu else definitions
    definitions = one_long_sweep_each(definitions) if device.is_gpu else definitions
    definitions = balanced(definitions) if device.is_gpu else definitions
    definitions = with_plain_updates(definitions)
    groups = form_groups(definitions, recomputes=largest_stored is not None)
    groups = with_repeatable_rounding(with_old_values_saved(groups, stretch.shapes))
    return with_joined_scatters(groups, stretch.homes)


def _regions(groups: Sequence[Group], shapes: Shapes, spare_bytes: int, context: Context) -> list[Region]:
    regions, launch_groups = list[Region](), form_launch_groups(groups)
    for is_special, run in groupby(launch_groups, lambda x: bool(x.groups[0].outdates or x.groups[0].outputs[0].ranks)):
        launches = list(run)
        plain = [_plain_region(each, groups, shapes, spare_bytes, context) for each in launches]
        if is_special and regions:
            update = launches[0].groups[0]
            if both := as_one_product(groups[groups.index(update) - 1], update, (regions[-1], plain[0]), context):
                regions[-1], plain = both, plain[1:]
        regions += plain if is_special else _with_offers(plain, launches, groups, shapes, context)
    return regions


def _with_offers(
    plain: Sequence[Region], launches: Sequence[LaunchGroup], groups: Sequence[Group], shapes: Shapes, context: Context
) -> list[Region]:
    """An offer may move a read to another launch, so it sees only those between two updates in place."""
    own = {group for launch in launches for group in launch.groups}
    outside = [read.tensor for group in groups if group not in own for read in group.reads]
    outside += [group.scatter.target for group in groups if group not in own and group.scatter]
    context = replace(context, results=[*context.results, *outside])
    regions = with_tensor_cores(plain, launches, context)
    regions = with_shared_passes(regions, plain, launches, context)
    regions = with_phases(regions, plain, launches, shapes, context)
    return with_grouped_products(regions, plain, launches, context)


def storage_limit(bound: Bound, recompute: bool | None = None) -> int | None:
    """The `largest_stored` of a plan. Unless told, a gradient recomputes what outgrows all that its forward stores."""
    recompute = bool(bound.forward) if recompute is None else recompute
    if not recompute or not bound.forward:
        return 0 if recompute else None
    data_bytes = _data_bytes(lengths := Lengths(bound.forward))
    program, starters = with_plain_loops(lengths, data_bytes, is_gpu=False)
    translator = Translator(lengths.of(program), frozenset(), copies_halos=False)
    parts = parts_of(program, (), starters)
    stretches = (with_reciprocals(translator.to_definitions(each)) for part in parts for each in part.stretches)
    stored = (
        x for each in stretches for x in inline(with_picks(each, data_bytes), data_bytes, storage_limit(bound.forward))
    )
    return max((al.points(each.axes) for each in stored if each.tensor == each.written), default=0)


def _largest(shape: Sequence[Expr]) -> Shape:
    return tuple(length.hi for length in shape)


def _data_bytes(lengths: Lengths) -> int:
    bound = lengths.bound
    names = bound.program.inputs + bound.program.new_results
    return sum(prod(_largest(lengths.shape(name))) * bound.dtype(name).itemsize for name in names)


def _lay_out(
    groups: Sequence[Group], lengths: Lengths, variant: Variant, device: DeviceModel, homes: Mapping[str, str]
) -> tuple[Shapes, dict[str, TensorLayout]]:
    """Every array and stored temporary. Its layout is for the largest sizes of the bucket."""
    bound, layouts = lengths.bound, dict[str, TensorLayout]()
    arrays = {array: (lengths.shape(name), bound.dtype(name)) for array, name in variant.arrays(bound).items()}
    arrays |= {name: (lengths.shape(name), bound.dtype(name)) for name in homes.values()}
    for output in (output for group in groups if not group.scatter for output in group.outputs):
        arrays.setdefault(output.tensor, (output.shape, output.value.dtype))
    shapes, given = {name: _largest(shape) for name, (shape, _) in arrays.items()}, variant.in_bucket(bound)[0].layouts
    for name, (_, dtype) in arrays.items():
        layout = given.get(name) or Layout(contiguous_strides(shapes[name]))
        alignment = layout.alignment_bytes if device.is_gpu else dtype.itemsize
        scales = tuple(
            (at, Var(INDEX, (), -_FARTHEST, _FARTHEST, 1, stride_argument(name, at))) for at in layout.scaled
        )
        buffer = Buffer(name, stored_type(dtype), Space.GLOBAL, prod(shapes[name]), alignment)
        layouts[name] = TensorLayout(buffer, layout.strides, scales=scales)
    for version, name in homes.items():
        arrays[version], layouts[version] = arrays[name], layouts[name]
    return {name: shape for name, (shape, _) in arrays.items()}, layouts


def _plain_region(
    launch: LaunchGroup, groups: Sequence[Group], shapes: Shapes, spare_bytes: int, context: Context
) -> Region:
    """The alternatives without tensor cores: a kernel for each group, one for all, and ones that store more or less."""
    device, texts, layouts = context.device, context.texts, context.layouts
    if scatter := launch.groups[0].scatter:
        family = ScatterFamily(launch.groups[0], texts, layouts, _largest(shapes[scatter.target]), device)
        return Region((Alternative((family,)),))
    if launch.groups[0].outputs[0].ranks:
        return Region((Alternative((ranking_family(launch.groups[0], texts, layouts, device),)),))
    stages = [whole_stage(group, texts, layouts) for group in launch.groups]
    found = [Alternative(tuple(TiledFamily(stage, device) for stage in stages))]
    if len(stages) > 1:
        outside = {read.tensor for group in groups if group not in launch.groups for read in group.reads}
        view = RowView(launch, layouts, frozenset(outside | set(context.results)), texts)
        found.append(Alternative((FusedFamily(view, device),), is_fused=True))
    if any(stored := [storing_its_product(group, spare_bytes, context) for group in launch.groups]):
        families = (each for own, plain in zip(stored, found[0].families, strict=True) for each in own or [plain])
        found.append(Alternative(tuple(families), may_overlap=True))
    if any(cuts := list(map(cut, stages))):
        pairs = zip(cuts, found[0].families, strict=True)
        found.insert(0, Alternative(tuple(RecomputingFamily(each, device) if each else plain for each, plain in pairs)))
    return Region(tuple(replace(each, least_instructions=sum(x.work for x in launch.groups)) for each in found))
