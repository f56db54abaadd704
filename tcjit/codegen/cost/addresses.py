"""Where the threads of one warp point, and how many passes through memory that takes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tcjit.codegen.device import WARP
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Const, Expr, Load, Op, Sum, Var
from tcjit.codegen.ir.footprint import SECTOR_BYTES
from tcjit.lang.dtypes import Array
from tcjit.support.graph import fold
from tcjit.support.memo import remembered

LINE_BYTES, _BANKS = 128, 32

Lanes = int | tuple[int, ...]  # one value for all the threads, or each one's own


def evaluate(index: Expr, known: Mapping[Expr | Buffer, Lanes]) -> Lanes:
    """`known` has variables, and what some registers hold. Any other variable has its least value."""
    return _evaluate(index, tuple(map(known.get, _unknowns(index))))


@remembered
def _unknowns(index: Expr) -> Sequence[Expr | Buffer]:
    nodes = al.nodes_of(index)
    return [node.buffer if isinstance(node, Load) else node for node in nodes if isinstance(node, Var | Load)]


@remembered
def _evaluate(index: Expr, values: tuple[Lanes | None, ...]) -> Lanes:
    known = {each: value for each, value in zip(_unknowns(index), values, strict=True) if value is not None}

    def visit(node: Expr, operands: list[Array]) -> Array:
        if isinstance(node, Sum):
            return np.asarray(sum(map(np.multiply, operands, node.factors)) + node.constant)
        if isinstance(node, Op) and node.name in _INDEX_OPERATIONS and not node.dtype.is_float:
            return np.asarray(_INDEX_OPERATIONS[node.name](*operands))
        if isinstance(node, Load):  # index data: far apart wherever the threads read different elements
            return np.asarray(known.get(node.buffer, operands[0] * 37 % 509))
        if isinstance(node, Op) and (node.dtype.is_float or node.name == "select"):
            return np.asarray(sum(operands[node.name == "select" :]))
        is_small = isinstance(node, Const | Var) and abs(node.lo) < 2**62
        return np.asarray(known.get(node, node.lo if is_small else 0))

    with np.errstate(all="ignore"):
        found: int | list[int] = fold(index, visit).tolist()
    return tuple(found) if isinstance(found, list) else found


@remembered
def wavefronts(offsets: Lanes, itemsize: int, lanes: int) -> int:
    """Of shared memory. A wide access is aligned, so its first word stands for all."""
    words = ({start // 4 for start in each} for each in _phases(offsets, itemsize, lanes))
    return sum(max(Counter(word % _BANKS for word in each).values()) for each in words)


@remembered
def sectors_and_lines(offsets: Lanes, itemsize: int, lanes: int) -> tuple[int, int]:
    """Of global memory."""
    phases = _phases(offsets, itemsize, lanes)
    sectors = len({start // SECTOR_BYTES for each in phases for start in each})
    return sectors, sum(len({start // LINE_BYTES for start in each}) for each in phases)


@remembered
def partial_sectors(offsets: Lanes, itemsize: int, lanes: int) -> int:
    """Those that a store fills only in part."""
    starts = {start for each in _phases(offsets, itemsize, lanes) for start in each}
    counts = Counter(start // SECTOR_BYTES for start in starts)
    return sum(count * lanes * itemsize < SECTOR_BYTES for count in counts.values())


def _phases(offsets: Lanes, itemsize: int, lanes: int) -> list[list[int]]:
    """The threads' addresses, in the lots that are served together: 128 bytes, or twice that if neighbours agree."""
    starts = [each * itemsize for each in (offsets if isinstance(offsets, tuple) else [offsets])]
    starts = starts * WARP if len(starts) == 1 else starts
    agree = any(all(starts[at] == starts[at & ~bit] for at in range(len(starts))) for bit in (1, 2))
    threads = LINE_BYTES // (lanes * itemsize) * (2 if agree else 1)
    return [starts[first : first + threads] for first in range(0, len(starts), threads)]


_INDEX_OPERATIONS: dict[str, Callable[..., Array]] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "mul": np.multiply,
    "confine": np.mod,
    "cast": np.asarray,
    "lt": np.less,
    "eq": np.equal,
}
