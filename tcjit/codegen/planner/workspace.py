"""Placing a call's temporaries in one allocation."""

from collections.abc import Sequence
from itertools import groupby

from tcjit.codegen.ir.expr import Buffer
from tcjit.codegen.ir.statements import STATUS, DeviceKernel
from tcjit.codegen.planner.plan import Plan
from tcjit.support.integers import round_up

_ALIGNMENT = 256


def temporaries(plan: Plan, kernel: DeviceKernel) -> list[Buffer]:
    external = {*plan.variant.arrays(plan.bound), STATUS.name}
    return [each for each in kernel.parameters if isinstance(each, Buffer) and each.name not in external]


def workspace(plan: Plan, kernels: Sequence[DeviceKernel]) -> tuple[dict[str, int], int]:
    """The byte offset of each temporary in one allocation, and its size. Dead temporaries are overwritten.

    Those of a loop's kernels all live as long as the loop does.
    """
    loops = groupby(enumerate(kernels), lambda each: each[1].repetitions[:1] or each[0])
    used = [[buffer for _, kernel in run for buffer in temporaries(plan, kernel)] for _, run in loops]
    last_use = {buffer.name: at for at, buffers in enumerate(used) for buffer in buffers}
    extents: dict[str, range] = {}
    for at, buffers in enumerate(used):
        for buffer in (buffer for buffer in buffers if buffer.name not in extents):
            start = 0
            for taken in sorted((r for name, r in extents.items() if last_use[name] >= at), key=lambda r: r.start):
                if start + buffer.nbytes <= taken.start:
                    break
                start = max(start, round_up(taken.stop, _ALIGNMENT))
            extents[buffer.name] = range(start, start + buffer.nbytes)
    return {name: r.start for name, r in extents.items()}, max((r.stop for r in extents.values()), default=0)
