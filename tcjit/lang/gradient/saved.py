"""Forward values that a gradient takes as inputs, and the forward program that gives them."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.lang.loops import declare, index, overwrites, value_of
from tcjit.lang.program import Program, Reducer, Start, Statement


def can_be_saved(program: Program, statement: Statement) -> bool:
    """Whether its target then holds just a sum or an extreme, as an array could."""
    target = program.tensors[statement.target]
    is_plain = not (statement.scatter or statement.gives_position or statement.rank or statement.loops)
    is_whole = overwrites(statement, target) and all(dim.lo.constant == 0 for dim in target.box)
    is_reduction = bool(statement.reduced) and statement.reducer is not Reducer.PRODUCT
    return is_plain and is_whole and is_reduction and target.dtype.is_float and not target.dtype.is_narrow


def with_saved_results(program: Program, saved: Sequence[int]) -> Program:
    """After its own results come the values of these statements. One that is overwritten, or a result, is copied."""
    tensors, statements, results = dict(program.tensors), list[Statement](), list(program.results)
    for at, statement in enumerate(program.statements):
        statements.append(statement)
        name = statement.target
        if at in saved and (name in program.results or sum(each.target == name for each in program.statements) > 1):
            value = value_of(tensors[name], list(map(index, statement.indices)), statement)
            ranges = {each: statement.ranges[each] for each in statement.indices}
            name = declare(tensors, tensors[name], "saved").name
            statements.append(
                Statement(statement.span, name, statement.indices, (), ranges, None, Start.IDENTITY, value)
            )
        results += [name] * (at in saved)
    pairs = program.pairs & {*program.inputs, *program.results}  # what is saved stays in parts
    return replace(program, tensors=tensors, statements=tuple(statements), results=tuple(results), pairs=pairs)
