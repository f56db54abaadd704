"""The bytes and the operations that a program asks for, whatever its kernels do."""

from collections import Counter

from tcjit.lang.binding import Bound
from tcjit.lang.program import Apply, Read, Statement
from tcjit.support.graph import walk


def has_fixed_ranges(bound: Bound) -> bool:
    """If not, the counts below take in the whole hull of a ragged range or a loop, and may be far too high."""
    return not any(each.bounds or any(loop.is_dependent for loop in each.loops) for each in bound.program.statements)


def least_bytes(bound: Bound) -> int:
    """Each result once, and each input once, or as much of it as is read, as in a gather from a large table."""
    program, read_bytes = bound.program, Counter[str]()
    for statement in program.statements:
        for read in statement.reads:
            read_bytes[read.tensor] += bound.points(statement) * read.dtype.itemsize
    inputs = sum(min(bound.nbytes(name), read_bytes[name]) for name in program.inputs)
    return inputs + sum(map(bound.nbytes, program.results))


def float_operations(bound: Bound) -> int:
    """As the program is written. Each operator, built-in and step of a reduction is one, and conversions are none."""

    def at_each_point(statement: Statement) -> int:
        nodes = walk([statement.value], lambda node: () if isinstance(node, Read) else node.operands)
        applied = sum(isinstance(node, Apply) and node.dtype.is_float and node.op != "cast" for node in nodes)
        return applied + (statement.reducer is not None and statement.value.dtype.is_float)

    return sum(at_each_point(statement) * bound.points(statement) for statement in bound.program.statements)
