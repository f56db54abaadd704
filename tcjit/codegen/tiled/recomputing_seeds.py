"""Starting points for the recomputing family: blocks that cover all the uses of their tile of the temporary."""

from collections.abc import Iterator, Sequence

from tcjit.codegen import algebra as al
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import Var
from tcjit.codegen.integers import next_power_of_two
from tcjit.codegen.stage import Stage
from tcjit.codegen.tiled.draft import Draft
from tcjit.codegen.tiled.structure import Structure

_THREADS = 256
_UNROLLED_TERMS = 8
_MOST_USES = 256  # of one element, in one block


def wide_drafts(stage: Stage, own: Sequence[Var], device: DeviceModel) -> Iterator[Draft]:
    """`own` are the axes of the temporary. The others only use it again."""
    s = Structure(stage)
    rows, columns = ([axis for axis in s.outer if (axis in own) is wanted] for wanted in (True, False))
    for draft in _for_gpu(stage, s, rows, columns) if device.is_gpu else _for_cpu(stage, s, rows, columns, device):
        draft.settings[("unroll",)] = False
        yield draft


def _for_gpu(stage: Stage, s: Structure, rows: list[Var], columns: list[Var]) -> Iterator[Draft]:
    span = min(next_power_of_two(al.points(columns)), _MOST_USES)
    across = 8 if span > 64 else 4
    for down, depth in [(8, 64), (4, 64), (2, 32)]:
        draft, spare = Draft(stage, next(iter(columns + rows), None)), _THREADS
        for side, most_threads, registers in [(columns, max(span // across, 1), across), (rows, _THREADS, down)]:
            registers *= draft.fill("width", side[:1], min(registers, 4))
            threads = min(most_threads, spare)
            spare = spare // threads * draft.fill("threads", side, threads, whole_warps=True)
            draft.fill("repeat", side, max(registers // 4, 1))
        draft.fill("threads", s.reduced, spare, whole_warps=True)
        draft.fill("width", s.reduced[:1], _UNROLLED_TERMS)
        draft.fill("repeat", s.reduced, depth // spare // _UNROLLED_TERMS)
        draft.settings[("resident_blocks",)] = 2 if down * across <= 16 else 0
        for read in s.reads:
            if columns and read.axes & set(s.reduced) and columns[0] in read.axes and read.axes.isdisjoint(rows):
                draft.share(read.load, columns[0])
        yield draft


def _for_cpu(stage: Stage, s: Structure, rows: list[Var], columns: list[Var], device: DeviceModel) -> Iterator[Draft]:
    full = device.vector_bytes // max(s.write.load.dtype.itemsize, 4)
    room = device.vector_registers * 3 // 4
    shapes = [(columns, rows, vectors) for vectors in (4, 8, 16)] + [(rows, columns, 1), (rows, columns, 2)]
    for along, across, vectors in shapes:
        draft = Draft(stage, along[0] if along else None)
        spare = draft.fill("width", along[:1], vectors * full) // full
        draft.fill("width", across, max(room * max(spare, 1) // vectors, 4))
        draft.fill("repeat", s.reduced, 128)
        yield draft
