"""The knobs that both tensor-core families have, and the limits on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.schedule import Knob, Path, Schedule, Setting
from tcjit.codegen.tensor.copies import bulk_view
from tcjit.codegen.tensor.operands import Operand
from tcjit.errors import ScheduleError

ROWS, COLUMNS, DEPTH = ("block", "rows"), ("block", "columns"), ("block", "depth")
ROW_WARPS, COLUMN_WARPS = ("warps", "rows"), ("warps", "columns")
STAGES, PARTS, INSTRUCTION, BULK_COPY = ("stages",), ("parts",), ("instruction",), ("bulk_copy",)
BLOCKS_PER_PROCESSOR = ("blocks_per_processor",)

LONGEST_SIDE = 256  # of a bulk copy's box, and of a `wgmma`
SIDES = (16, 32, 48, 64, 96, 128, 192, 256)
GROUP = 4  # the warps that make one `wgmma`
STEP_BYTES = 32  # the depth of one matrix instruction
LONGEST_PART = 1 << 17  # tensor cores round their sums toward zero, which adds up over more terms than this


def has_tensor_cores(device: DeviceModel) -> bool:
    return device.is_gpu and device.compute_capability >= (8, 0)


def has_wgmma(device: DeviceModel) -> bool:
    return device.compute_capability == (9, 0)


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    depth: int
    row_warps: int
    column_warps: int
    stages: int
    parts: int
    uses_wgmma: bool
    bulk_copy: bool
    blocks_per_processor: int

    @staticmethod
    def of(schedule: Schedule) -> "Shape":
        numbers = (schedule.number(*path) for path in (ROWS, COLUMNS, DEPTH, ROW_WARPS, COLUMN_WARPS, STAGES, PARTS))
        rows, columns, depth, row_warps, column_warps, stages, parts = numbers
        return Shape(
            *(rows, columns, depth, row_warps, column_warps, stages, parts),
            uses_wgmma=schedule[INSTRUCTION] == "wgmma",
            bulk_copy=bool(schedule.get(BULK_COPY)),
            blocks_per_processor=schedule.number(*BLOCKS_PER_PROCESSOR),
        )

    @property
    def threads(self) -> int:
        return self.row_warps * self.column_warps * WARP

    def check(self, itemsize: int, lag: int) -> None:
        rules = [
            (self.threads <= 1024, f"it has {self.threads} threads in a block, and the limit is 1024"),
            (max(self.rows, self.columns, self.depth) <= LONGEST_SIDE, f"no side of a block may pass {LONGEST_SIDE}"),
            (self.rows % (16 * self.row_warps) == 0, "block.rows must be a multiple of 16 times warps.rows"),
            (self.columns % (16 * self.column_warps) == 0, "block.columns must be a multiple of 16 for each warp"),
            (self.depth * itemsize % STEP_BYTES == 0, f"block.depth must be a multiple of {STEP_BYTES // itemsize}"),
            (not self.uses_wgmma or self.row_warps % GROUP == 0, f"wgmma needs a multiple of {GROUP} in warps.rows"),
            (self.stages >= lag + 2, f"it needs at least {lag + 2} stages"),
        ]
        if broken := next((message for holds, message in rules if not holds), None):
            raise ScheduleError(broken)


def sides_for(extent: int, least: int = 64) -> tuple[int, ...]:
    """The sides of a block, up to the first that covers `extent` and `least`."""
    return tuple(side for at, side in enumerate(SIDES) if at == 0 or SIDES[at - 1] < max(extent, least))


def common_knobs(device: DeviceModel, operands: Sequence[Operand], longest_steps: int) -> list[Knob]:
    parts = tuple(count for count in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256) if count <= max(longest_steps, 1))
    instructions: tuple[Setting, ...] = ("wgmma", "mma") if has_wgmma(device) else ("mma",)
    can_copy_in_bulk = has_wgmma(device) and any(map(bulk_view, operands))
    return [
        Knob(ROW_WARPS, (1, 2, 4, 8, 12, 16)),
        Knob(STAGES, (2, 3, 4, 5, 6, 8)),
        Knob(PARTS, parts),
        Knob(BLOCKS_PER_PROCESSOR, (1, 2, 3, 4)),
        Knob(INSTRUCTION, instructions),
        *[Knob(BULK_COPY, (True, False))] * can_copy_in_bulk,
    ]


def completed(schedule: Schedule, knobs: Sequence[Knob]) -> Schedule:
    """Only these knobs, and all of them. One that is not set gets a value that suits most others."""
    usual: dict[Path, Setting] = {ROWS: 64, COLUMNS: 64, DEPTH: 32, ROW_WARPS: GROUP, STAGES: 3}
    return Schedule({each.path: schedule.get(each.path, usual.get(each.path, each.choices[0])) for each in knobs})
