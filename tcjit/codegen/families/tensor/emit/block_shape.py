"""The knobs that both tensor-core families have, and the limits on them."""

from dataclasses import dataclass

from tcjit.codegen.cost.limits import REGISTER_FILE
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.match.formats import instruction_depth
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr
from tcjit.codegen.schedule import Schedule
from tcjit.errors import ScheduleError
from tcjit.lang.dtypes import DType

ROWS, COLUMNS, DEPTH = ("block", "rows"), ("block", "columns"), ("block", "depth")
ROW_WARPS, COLUMN_WARPS = ("warps", "rows"), ("warps", "columns")
STAGES, PARTS, INSTRUCTION, BULK_COPY = ("stages",), ("parts",), ("instruction",), ("bulk_copy",)
BLOCKS_PER_PROCESSOR, PERSISTENT = ("blocks_per_processor",), ("persistent",)
SPECIALISE, PING_PONG, OVERLAP = ("specialise",), ("ping_pong",), ("overlap",)

LONGEST_SIDE = 256  # of a bulk copy's box, and of a `wgmma`
GROUP = 4  # the warps that make one `wgmma`
GROUP_THREADS = GROUP * WARP
_MOST_REGISTERS = 240  # that `setmaxnreg` is asked for


def has_tensor_cores(device: DeviceModel) -> bool:
    return device.is_gpu and device.compute_capability >= (8, 0)


def has_wgmma(device: DeviceModel) -> bool:
    return device.compute_capability == (9, 0)


@dataclass(frozen=True)
class BlockShape:
    """A schedule's common knobs: a block's tile, its warps, its pipeline stages and its split-K parts."""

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
    is_specialised: bool  # a further warp group makes the copies
    ping_pong: bool
    overlaps: bool

    @staticmethod
    def of(schedule: Schedule) -> "BlockShape":
        numbers = (schedule.number(*path) for path in (ROWS, COLUMNS, DEPTH, ROW_WARPS, COLUMN_WARPS, STAGES, PARTS))
        rows, columns, depth, row_warps, column_warps, stages, parts = numbers
        return BlockShape(
            *(rows, columns, depth, row_warps, column_warps, stages, parts),
            uses_wgmma=schedule[INSTRUCTION] == "wgmma",
            bulk_copy=bool(schedule.get(BULK_COPY)),
            blocks_per_processor=schedule.number(*BLOCKS_PER_PROCESSOR),
            is_specialised=bool(schedule.get(SPECIALISE)),
            ping_pong=bool(schedule.get(PING_PONG)),
            overlaps=bool(schedule.get(OVERLAP)),
        )

    @property
    def threads(self) -> int:
        """Those that multiply."""
        return self.row_warps * self.column_warps * WARP

    @property
    def all_threads(self) -> int:
        return self.threads + GROUP_THREADS * self.is_specialised

    @property
    def groups(self) -> int:
        return self.threads // GROUP_THREADS

    def registers_by_role(self, threads_copy: bool) -> tuple[int, int]:
        """For a thread of the producer, and of a consumer. The first passes on what it can spare."""
        even = REGISTER_FILE // (self.all_threads * self.blocks_per_processor) // 8 * 8
        fewer = 56 if threads_copy else 24
        if not fewer < even < _MOST_REGISTERS:
            return even, even
        more = min((even + (even - fewer) // self.groups) // 8 * 8, _MOST_REGISTERS)
        return even - (more - even) * self.groups, more

    def check(self, dtype: DType, lag: int) -> None:
        deep = instruction_depth(dtype)
        rules = [
            (self.all_threads <= 1024, f"it has {self.all_threads} threads in a block, and the limit is 1024"),
            (max(self.rows, self.columns) <= LONGEST_SIDE, f"no side of a block may pass {LONGEST_SIDE}"),
            (self.rows % (16 * self.row_warps) == 0, "block.rows must be a multiple of 16 times warps.rows"),
            (self.columns % (16 * self.column_warps) == 0, "block.columns must be a multiple of 16 for each warp"),
            (self.depth % deep == 0, f"block.depth must be a multiple of {deep}"),
            (not self.uses_wgmma or self.row_warps % GROUP == 0, f"wgmma needs a multiple of {GROUP} in warps.rows"),
            (
                not self.is_specialised or self.threads % GROUP_THREADS == 0,
                f"specialise needs warps in lots of {GROUP}",
            ),
            (self.stages >= lag + 2, f"it needs at least {lag + 2} stages"),
        ]
        if broken := next((message for holds, message in rules if not holds), None):
            raise ScheduleError(broken)


def banded(number: Expr, down: Expr, across: Expr, band: int) -> tuple[Expr, Expr]:
    """The row and column of a tile. Tiles go down a band of rows before they go across; the last may be narrower."""
    band = min(band, down.hi)
    within, which = al.unflatten(number, (al.scale(across, band), al.ceil_quotient(down, band)))
    first = al.scale(which, band)
    height = al.const(band) if down.multiple % band == 0 else al.clamp(al.sub(down, first), 1, band)
    row, column = al.op("mod", within, height), al.op("div", within, height)
    return al.minimum(al.add(first, row), down.hi - 1), al.minimum(column, across.hi - 1)
