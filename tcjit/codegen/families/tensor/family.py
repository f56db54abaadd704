"""What the two tensor-core families share: their common knobs, the frame of their seeds, and split-K."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.split_reduction import SplitReduction, part_of
from tcjit.codegen.families.tensor.emit import block_shape as knob
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape
from tcjit.codegen.families.tensor.emit.copies import bulk_view
from tcjit.codegen.families.tensor.layout import LaidOut, Layout, laid_out
from tcjit.codegen.families.tensor.match.contraction import Contraction, Kind
from tcjit.codegen.families.tensor.match.formats import FORMATS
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


class TensorCoreFamily(Generic[Kind]):
    """Blocks that each take a tile of the contraction's rows and columns. `split` cuts a sum of so many `terms`."""

    def __init__(
        self, split: SplitReduction, comments: Sequence[str], contraction: Kind, terms: int, device: DeviceModel
    ) -> None:
        self.name, self.comments, self.contraction, self.device = split.name, comments, contraction, device
        self._split, self._terms, self._known = split, terms, dict[Layout, LaidOut[Kind]]()

    @cached_property
    def knobs(self) -> list[Knob]:
        raise NotImplementedError

    def seeds(self) -> Sequence[Schedule]:
        """The smallest come last."""
        return self._seeds

    @cached_property
    def _seeds(self) -> list[Schedule]:
        raise NotImplementedError

    @cached_property
    def _layouts(self) -> list[Layout]:
        raise NotImplementedError

    def _laid_out(self, layout: Layout) -> LaidOut[Kind]:
        if layout not in self._known:
            self._known[layout] = laid_out(self.name, self.contraction, layout)
        return self._known[layout]

    @property
    def _has_wgmma(self) -> bool:
        return knob.has_wgmma(self.device) and FORMATS[self.contraction.dtype].has_wgmma

    def _common_knobs(self, depths: tuple[int, ...], *warps: Knob) -> list[Knob]:
        forms = [self._laid_out(each).contraction for each in self._layouts]
        has_views = any(bulk_view(operand.tiled) for each in forms for operand in each.operands)
        return [
            Knob(knob.ROWS, sides_for(max(64, *(each.rows.extent for each in forms)))),
            Knob(knob.COLUMNS, sides_for(max(each.columns.extent for each in forms))),
            Knob(knob.DEPTH, depths),
            *warps,
            Knob(knob.ROW_WARPS, (1, 2, 4, 8, 12, 16)),
            Knob(knob.STAGES, (2, 3, 4, 5, 6, 8)),
            Knob(knob.PARTS, tuple(count for count in _PARTS if count <= max(self._terms // 128, 1))),
            Knob(knob.BLOCKS_PER_PROCESSOR, (1, 2, 3, 4)),
            Knob(knob.INSTRUCTION, ("wgmma", "mma") if self._has_wgmma else ("mma",)),
            *([Knob(knob.BULK_COPY, (True, False))] if knob.has_wgmma(self.device) and has_views else []),
            *(Knob(path, (False, True)) for path in (knob.SPECIALISE, knob.PING_PONG) if knob.has_wgmma(self.device)),
        ]

    def _largest(self, path: Path) -> int:
        return next(int(each.choices[-1]) for each in self.knobs if each.path == path)

    def _fitting(
        self, blocks: Mapping[str, Sequence[tuple[int, ...]]], own: Contraction
    ) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each of the `wgmma` or the `mma` blocks, and then the `small` ones, unless most of its rows are padding."""
        rows = own.rows.extent
        best, most = (
            "wgmma" if self._has_wgmma and rows > 32 else "mma",
            max(sides_for(max(rows, 64))[-1], 2 * rows - 1),
        )
        yield from ((best, each) for each in blocks[best] if each[0] <= most)
        is_small = rows <= 64 or own.batch.extent * rows * own.columns.extent < self.device.processors * 64 * 64
        yield from (("mma", each) for each in blocks["small"][0 if is_small else -1 :] if each[0] <= most)

    def _part_counts(self, tiles: int, resident: int) -> set[int]:
        """One, and as many as fill the device."""
        return {1, min(max(self.device.processors * resident // tiles, 1), self._largest(knob.PARTS))}

    def _completed(self, schedule: Schedule) -> Schedule:
        """Only the family's knobs, and all of them. One that is not set gets a value that suits most others."""
        whole = Schedule({k.path: schedule.get(k.path, _USUAL.get(k.path, k.choices[0])) for k in self.knobs})
        shape = BlockShape.of(whole)
        whole |= {knob.PING_PONG: shape.ping_pong and shape.is_specialised and shape.uses_wgmma and shape.groups > 1}
        return (whole | self._laid_out(Layout.of(whole)).layout.settings).only(self.knobs)

    def _first_pass(self, parts: int) -> Sweep:
        """A sum of very many terms has to be split, whatever memory that takes, unless they are only its hull."""
        nbytes = sum(each.buffer.nbytes for each in self._split.stored(part_of(parts)).values())
        if (self._terms <= LONGEST_PART or self.contraction.window) and parts > 1 and nbytes > _MAX_PARTIAL_BYTES:
            raise ScheduleError(f"its parts take {nbytes} bytes, and the limit is {_MAX_PARTIAL_BYTES}")
        return self._split.first_pass(parts)

    def _second_pass(self, parts: int) -> list[DeviceKernel]:
        return default_kernels(self._split.second_pass(parts), self.device)


def sides_for(extent: int) -> tuple[int, ...]:
    """The sides of a block, up to the first that covers `extent`."""
    return tuple(side for at, side in enumerate(_SIDES) if at == 0 or _SIDES[at - 1] < extent)
