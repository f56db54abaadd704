"""What the two tensor-core families share: their common knobs, the frame of their seeds, and split-K."""

from collections.abc import Iterator, Mapping, Sequence

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.split_reduction import SplitReduction, part_of
from tcjit.codegen.families.tensor.emit import block_shape as knob
from tcjit.codegen.families.tensor.emit.copies import bulk_view
from tcjit.codegen.families.tensor.match.operands import Operand
from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.ir.stage import Sweep
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.schedule import Knob, Path, Schedule, Setting
from tcjit.errors import ScheduleError
from tcjit.support.forking import cached_property

LONGEST_PART = 1 << 17  # tensor cores round their sums toward zero, which adds up over more terms than this

_SIDES = (16, 32, 48, 64, 96, 128, 192, 256)
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_USUAL: dict[Path, Setting] = {knob.ROWS: 64, knob.COLUMNS: 64, knob.DEPTH: 32, knob.ROW_WARPS: 4, knob.STAGES: 3}
_MAX_PARTIAL_BYTES = 256 << 20


class TensorCoreFamily:
    """Blocks that each take a tile of a `rows` x `columns` matrix. `split` cuts a reduction of so many `terms`."""

    def __init__(self, split: SplitReduction, rows: int, columns: int, terms: int, device: DeviceModel) -> None:
        self.name, self.device = split.name, device
        self._split, self._rows, self._columns, self._terms = split, rows, columns, terms

    @cached_property
    def knobs(self) -> list[Knob]:
        raise NotImplementedError

    def _common_knobs(self, depths: tuple[int, ...], operands: Sequence[Operand], *warps: Knob) -> list[Knob]:
        has_wgmma = knob.has_wgmma(self.device)
        return [
            Knob(knob.ROWS, _sides_for(max(self._rows, 64))),
            Knob(knob.COLUMNS, _sides_for(self._columns)),
            Knob(knob.DEPTH, depths),
            *warps,
            Knob(knob.ROW_WARPS, (1, 2, 4, 8, 12, 16)),
            Knob(knob.STAGES, (2, 3, 4, 5, 6, 8)),
            Knob(knob.PARTS, tuple(count for count in _PARTS if count <= max(self._terms // 128, 1))),
            Knob(knob.BLOCKS_PER_PROCESSOR, (1, 2, 3, 4)),
            Knob(knob.INSTRUCTION, ("wgmma", "mma") if has_wgmma else ("mma",)),
            *([Knob(knob.BULK_COPY, (True, False))] if has_wgmma and any(map(bulk_view, operands)) else []),
        ]

    def _largest(self, path: Path) -> int:
        return next(int(each.choices[-1]) for each in self.knobs if each.path == path)

    def _fitting(self, blocks: Mapping[str, Sequence[tuple[int, ...]]]) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each of the `wgmma` or the `mma` blocks, and then the `small` ones, unless most of its rows are padding."""
        best = "wgmma" if knob.has_wgmma(self.device) and self._rows > 32 else "mma"
        for instruction, kind in ((best, best), ("mma", "small")):
            fitting = (each for each in blocks[kind] if each[0] <= self._largest(knob.ROWS) or each[0] < 2 * self._rows)
            yield from ((instruction, each) for each in fitting)

    def _part_counts(self, tiles: int, resident: int) -> set[int]:
        """One, and as many as fill the device."""
        return {1, min(max(self.device.processors * resident // tiles, 1), self._largest(knob.PARTS))}

    def _completed(self, schedule: Schedule) -> Schedule:
        """Only the family's knobs, and all of them. One that is not set gets a value that suits most others."""
        return Schedule({k.path: schedule.get(k.path, _USUAL.get(k.path, k.choices[0])) for k in self.knobs})

    def _epilogue(self, parts: int) -> Sweep:
        """A sum of very many terms has to be split, whatever memory that takes."""
        if parts == 1:
            return self._split.epilogue
        nbytes = sum(each.buffer.nbytes for each in self._split.stored(part_of(parts)).values())
        if self._terms <= LONGEST_PART and nbytes > _MAX_PARTIAL_BYTES:
            raise ScheduleError(f"its parts take {nbytes} bytes, and the limit is {_MAX_PARTIAL_BYTES}")
        return self._split.first_pass(parts)

    def _second_pass(self, parts: int) -> list[DeviceKernel]:
        return default_kernels(self._split.second_pass(parts), self.device) if parts > 1 else []


def _sides_for(extent: int) -> tuple[int, ...]:
    """The sides of a block, up to the first that covers `extent`."""
    return tuple(side for at, side in enumerate(_SIDES) if at == 0 or _SIDES[at - 1] < extent)
