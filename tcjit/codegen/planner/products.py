"""Tensor-core kernels for the products of one stage, and how far they can be trusted to win."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import has_tensor_cores
from tcjit.codegen.families.tensor.emit.demand import advantage
from tcjit.codegen.families.tensor.match.contraction import Contraction, as_contraction, is_asked_for
from tcjit.codegen.families.tensor.matmul import MatmulFamily
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.intervals import has_sparse_window
from tcjit.codegen.ir.stage import Stage, Sweep, Temporary, Write
from tcjit.codegen.planner.context import Context
from tcjit.codegen.schedule import Family
from tcjit.errors import ScheduleError

_LEAST_WORK = 1 << 25  # below which ordinary tiles have finished before a pipeline is full
_LEAST_SPLIT_TERMS = 64  # a shorter float32 sum can lose less than one rounding toward zero does
# From so much work and such sides on, no other family comes close.
_DECISIVE_HALVES, _DECISIVE_OTHERS, _DECISIVE_ADVANTAGE = (1 << 28, 32), (1 << 31, 128), 2


@dataclass(frozen=True)
class Offer:
    """Tensor-core families for a stage. Unless they are worthwhile, only a pin or a stored winner selects them."""

    families: tuple[Family, ...]
    is_decisive: bool
    is_worthwhile: bool


def offer_for(whole: Stage, context: Context) -> Offer | None:
    device = context.device
    if not has_tensor_cores(device):
        return None
    stages = {stage: as_contraction(stage, context.tf32) for stage in _one_contraction_each(whole, context.tf32)}
    if any(has_sparse_window(stage.root) and not (found and found.window) for stage, found in stages.items()):
        return None
    families = tuple(
        MatmulFamily(f"{stage.name}.mma", stage.comments, found, device) if found else TiledFamily(stage, device)
        for stage, found in stages.items()
    )
    products = [each for each in stages.values() if each]
    if not products or not all(can_run(each) for each in families if isinstance(each, MatmulFamily)):
        return None
    largest = max(products, key=lambda each: each.work)
    is_certain = is_decisive(largest, device) and not largest.window
    return Offer(families, is_certain, _is_precise(largest) and is_worthwhile(largest, device))


def _is_precise(contraction: Contraction) -> bool:
    """A window may hold any number of terms, so there only 16-bit results can do with pieces."""
    if contraction.window and contraction.is_split:
        return all(each.target.dtype.is_narrow for each in contraction.epilogue.writes)
    return not contraction.is_split or contraction.depth.extent >= _LEAST_SPLIT_TERMS


def is_worthwhile(contraction: Contraction, device: DeviceModel) -> bool:
    return is_asked_for(contraction) or (contraction.work >= _LEAST_WORK and advantage(contraction, device) > 1)


def is_decisive(contraction: Contraction, device: DeviceModel, is_fused: bool = False) -> bool:
    """A short sum is bound by the writing of its results, unless it `is_fused` with their reduction."""
    work, side = contraction.work, min(contraction.rows.extent, contraction.columns.extent)
    if contraction.dtype.is_narrow and not contraction.is_split:
        return work >= _DECISIVE_HALVES[0] and side >= _DECISIVE_HALVES[1]
    is_large = (
        work >= _DECISIVE_OTHERS[0]
        and min(side, contraction.depth.extent * (4 if is_fused else 1)) >= _DECISIVE_OTHERS[1]
    )
    return is_large and advantage(contraction, device) >= _DECISIVE_ADVANTAGE


def can_run(family: Family) -> bool:
    """Very wide or very many operands leave no room on the device. The smallest seeds come last."""
    for seed in reversed(family.seeds()):
        with suppress(ScheduleError):
            return bool(family.lower(seed))
    return False


def _one_contraction_each(stage: Stage, tf32: bool) -> Iterator[Stage]:
    """If its reductions are not one contraction, all of them but the last product are first stored by themselves."""
    root = stage.root
    singles = [replace(sweep, reductions=(each,)) for sweep in root.inner for each in sweep.reductions]
    fitting = [each for each in singles if as_contraction(replace(stage, root=replace(root, inner=(each,))), tf32)]
    if not fitting or as_contraction(stage, tf32):
        yield stage
        return
    stored = {}
    for number, sweep in enumerate(each for each in singles if each is not fitting[-1]):
        result = sweep.reductions[0].result
        stored[result] = Temporary.over(f"{stage.name}.sum{number}", result.dtype, root.axes).element
        yield Stage(
            stored[result].buffer.name,
            stage.comments,
            Sweep(root.axes, (sweep,), writes=(Write(stored[result], result),)),
        )
    yield replace(stage, root=replace(root, inner=(fitting[-1],)).map(lambda value: al.substitute(value, stored)))
