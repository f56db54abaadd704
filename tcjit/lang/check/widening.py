"""Keeping the temporaries that reduce 16-bit floats in float32, where they neither overflow nor round.

Only their storage changes. What reads them was typed before, so results keep their types.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from tcjit.lang.dtypes import DType
from tcjit.lang.program import Apply, Expr, Pad, Program, Read, Reducer, Statement, indices_in
from tcjit.support.graph import walk

# What leaves a 16-bit value one, so that tensor cores can still take it.
_EXACT = frozenset("cast select neg abs fabs relu min max fmin fmax copysign floor ceil trunc round rint".split())


def with_wide_temporaries(program: Program) -> Program:
    """Also widens what is computed from those, unless the program casts it or a matrix product reads it."""
    halves = {name for name, tensor in program.tensors.items() if tensor.dtype.is_narrow}
    hidden = halves - {*program.inputs, *program.results}
    if not hidden:
        return program
    hidden -= {read.tensor for statement in program.statements for read in _matrix_operands(statement)}
    wide: set[str] = set()
    in_loops = [each for each in program.statements if each.loops]  # their values also come from the step before
    for statement in (each for each in (*program.statements, *in_loops) if each.target in hidden):
        follows = any(read.tensor in wide for read in statement.reads) and not _is_rounded(statement.value)
        if statement.reducer not in (None, Reducer.ANY) or follows:
            wide.add(statement.target)
    if not wide:
        return program
    tensors = {name: replace(t, dtype=DType.FLOAT32) if name in wide else t for name, t in program.tensors.items()}
    return replace(program, tensors=tensors, statements=tuple(_widened(each, wide) for each in program.statements))


def _is_rounded(value: Expr) -> bool:
    return _op(value) == "cast" and _op(value.operands[0]) == "cast" and value.operands[0].dtype.is_narrow


def _op(node: Expr) -> str:
    return node.op if isinstance(node, Apply) else ""


def _leaves(root: Expr, through: frozenset[str] | set[str]) -> list[Expr]:
    """The floats that `root` is made of by these operations. A divisor is left out."""

    def follow(node: Expr) -> Sequence[Expr]:
        is_open = _op(node) in through or (isinstance(node, Pad) and "select" in through)
        return node.operands[: 1 if _op(node) == "div" else None] if is_open and not node.dtype.is_narrow else ()

    nodes = walk([root], lambda node: [each for each in follow(node) if each.dtype.is_float])
    return [node for node in nodes if not follow(node)]


def _matrix_operands(statement: Statement) -> Iterator[Read]:
    """The reads in terms that multiply two 16-bit factors, each with an index on the left that the other lacks."""
    if statement.reducer is not Reducer.SUM:
        return
    for term in _leaves(statement.value, {"add", "sub", "neg"}):
        factors = [
            each for each in _leaves(term, {"mul", "div", "neg"}) if {*statement.reduced} & {*indices_in([each])}
        ]
        sources = {factor: [each for each in _leaves(factor, _EXACT) if each.operands] for factor in factors}
        kept = [set(indices_in([factor])) - set(statement.reduced) for factor in factors if sources[factor]]
        values = [each for found in sources.values() for each in found]
        if len(kept) == 2 and kept[0] - kept[1] and kept[1] - kept[0] and all(each.dtype.is_narrow for each in values):
            yield from (each for each in values if isinstance(each, Read))


def _widened(statement: Statement, wide: set[str]) -> Statement:
    done: dict[Expr, Expr] = {}
    for node in walk([statement.value, *statement.ends, *([statement.scatter] if statement.scatter else [])]):
        new = replace(node, operands=tuple(done[each] for each in node.operands))
        if isinstance(new, Read) and new.tensor in wide:
            new = replace(new, dtype=DType.FLOAT32)
        elif isinstance(new, Pad):
            new = replace(new, read=cast(Read, done[new.read]))
        elif _op(new) == "cast" and new.operands[0].dtype is new.dtype:
            new = new.operands[0]
        done[node] = new
    scatter = statement.scatter and cast(Read, done[statement.scatter])
    bounds = {index: (done[lo], done[hi]) for index, (lo, hi) in statement.bounds.items()}
    return replace(statement, value=done[statement.value], scatter=scatter, bounds=bounds)
