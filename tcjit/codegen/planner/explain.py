"""Why a program's kernels are as they are."""

from collections.abc import Iterator
from dataclasses import dataclass

from tcjit.codegen.cost.gpu import estimate_us, limit_of
from tcjit.codegen.families.loop.family import LoopFamily
from tcjit.codegen.families.loop.stepwise import StepwiseFamily
from tcjit.codegen.families.prepared import unprepared
from tcjit.codegen.families.scatter import ScatterFamily
from tcjit.codegen.families.tensor.emit.block_shape import has_tensor_cores
from tcjit.codegen.families.tensor.family import TensorCoreFamily
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.fusion.grouping import MAX_PHASES
from tcjit.codegen.ir.expr import Buffer, Op
from tcjit.codegen.ir.stage import Stage, label
from tcjit.codegen.ir.statements import STATUS, DeviceKernel
from tcjit.codegen.planner.plan import Plan
from tcjit.codegen.planner.regions import Region
from tcjit.codegen.schedule import Choice, Family
from tcjit.lang.program import Reducer
from tcjit.support.graph import walk


@dataclass(frozen=True)
class Explanation:
    """Of one kernel. A reason is None where the question does not arise."""

    estimated_us: float
    limited_by: str | None
    not_fused: str | None  # with the kernel before
    no_tensor_cores: str | None
    loops: list[str]  # the indices of those that launch it in each step
    launches: int
    not_one_kernel: str | None  # of those loops


def explain(plan: Plan, choice: Choice) -> Iterator[Explanation]:
    """In launch order."""
    written = {*plan.bound.program.inputs, STATUS.name}
    before: tuple[Region, Family] | None = None
    recent: set[str] = set()  # what the region before wrote
    for region in plan.regions:
        own: set[str] = set()
        for family in region.in_use(choice):
            for kernel in family.lower(choice[family.name]):
                used = {each.name for each in kernel.parameters if isinstance(each, Buffer)}
                yield Explanation(
                    round(estimate_us([kernel], plan.device), 1),
                    limit_of(kernel, plan.device),
                    before and _not_fused(*before, region, family, used & recent),
                    _no_tensor_cores(plan, region, unprepared(family), kernel),
                    [label(each.step.name) for each in kernel.repetitions],
                    kernel.launches,
                    _not_one_kernel(region) if kernel.repetitions else None,
                )
                before, own = (region, family), own | (used - written)
        written, recent = written | own, own


def _not_fused(last_region: Region, last: Family, region: Region, family: Family, reads: set[str]) -> str:
    if last is family:
        return "it is a later pass of the same schedule, as over the parts of a split reduction"
    if any(isinstance(unprepared(each), ScatterFamily) for each in (last, family)):
        return "a scatter waits for all of its target, and its readers for all of the scatter"
    if any(isinstance(each, LoopFamily) for each in (last, family)):
        return "a loop's kernel takes in only the statements that keep to its rows and steps"
    if any(isinstance(each, StepwiseFamily) for each in (last, family)) and last_region is not region:
        return "they are not in the same loop"
    if region.obstacle:
        return "the loop is not one kernel"
    if last_region is not region:
        if len(last_region.alternatives[0].families) >= MAX_PHASES:
            return f"one kernel takes at most {MAX_PHASES} stages"
        if reads:
            return f"it reads more of {', '.join(sorted(reads))} than one block computes and holds"
        return "it does not depend on that kernel, and only single stages run side by side"
    if any(isinstance(unprepared(each), TensorCoreFamily) for each in (last, family)):
        return "a tensor-core kernel holds one product or chain, and its epilogue"
    remedy = "; 'fuse: true' joins them" if any(each.is_fused for each in region.alternatives) else ""
    return f"separate kernels were estimated, tuned or pinned in preference{remedy}"


def _not_one_kernel(region: Region) -> str:
    return region.obstacle or "launches were estimated, tuned or pinned in preference; 'fuse: true' asks for one kernel"


def _no_tensor_cores(plan: Plan, region: Region, family: Family, kernel: DeviceKernel) -> str | None:
    if isinstance(family, TensorCoreFamily) or not plan.device.is_gpu:
        return None
    stages = (each.stage for each in map(unprepared, region.families) if isinstance(each, TiledFamily))
    stage = next((each for each in stages if each.name in kernel.name.split("+") and _sums_products(each)), None)
    if not stage:
        return None
    if not has_tensor_cores(plan.device):
        return "they are used from compute capability 8.0"
    if any(each.uses_tensor_cores for each in region.alternatives):
        return "plain kernels were estimated, tuned or pinned in preference; 'tensor_cores: true' asks for them"
    if any(sweep.is_ordered for sweep in stage.root.nest()):
        return "the sum is computed twice, and both copies have to round alike"
    if not any(each.result.dtype.is_float for sweep in stage.root.nest() for each in sweep.reductions):
        return "they take integers only as a product of two matrices whose values fit 8 bits"
    return "it is not one sum of products of two matrices, or they are too small or too wide"


def _sums_products(stage: Stage) -> bool:
    terms = [each.term for sweep in stage.root.nest() for each in sweep.reductions if each.reducer is Reducer.SUM]
    return bool(AccessPattern(stage).sides) and any(isinstance(x, Op) and x.name == "mul" for x in walk(terms))
