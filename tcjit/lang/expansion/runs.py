"""`...`, which stands for a run of zero or more dimensions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcjit.errors import TypeMismatch
from tcjit.lang import syntax
from tcjit.lang.expansion.names import mapped, names_in, unused
from tcjit.support.graph import fold, walk
from tcjit.support.messages import counted


def has_run(subscripts: Sequence[syntax.Expr] | None) -> bool:
    runs = [each for each in subscripts or () if isinstance(each, syntax.Run)]
    for second in runs[1:]:
        raise second.span.error("'...' can stand only once among subscripts or lengths", "name the other dimensions")
    return bool(runs)


def spliced(subscripts: Sequence[syntax.Expr], names: Sequence[str]) -> tuple[syntax.Expr, ...]:
    runs = (
        [syntax.Name(each.span, name) for name in names] if isinstance(each, syntax.Run) else [each]
        for each in subscripts
    )
    return tuple(each for run in runs for each in run)


def signature_without_runs(function: syntax.Function, ranks: Sequence[int]) -> tuple[syntax.Function, int | None]:
    """Also gives the run's length. The first input that has one decides it, and a call then checks the others."""
    lengths = (rank - len(x.dims or ()) + 1 for x, rank in zip(function.inputs, ranks, strict=True) if has_run(x.dims))
    if (length := next(lengths, None)) is None:
        for result in (each for each in function.results if has_run(each.dims)):
            raise result.name.span.error("no input tells how many dimensions '...' has", "give an input '...' too")
        return function, None
    taken = names_in(function.expressions)
    sizes = [unused(f"N{at}", taken) for at in range(length)]

    def parameters(listed: Sequence[syntax.Parameter]) -> tuple[syntax.Parameter, ...]:
        return tuple(replace(x, dims=spliced(x.dims or (), sizes)) if has_run(x.dims) else x for x in listed)

    return replace(function, inputs=parameters(function.inputs), results=parameters(function.results)), len(sizes)


def statement_without_runs(
    statement: syntax.Statement, ranks: Mapping[str, int], otherwise: int | None, taken: set[str]
) -> syntax.Statement:
    """A tensor whose rank is known decides the run's length, and if there is none, the signature does."""
    nodes = list(walk(statement.expressions))
    if not (runs := [node for node in nodes if isinstance(node, syntax.Run)]):
        return statement
    target = syntax.Call(statement.target.span, statement.target.text, statement.subscripts)
    users = [node for node in (*nodes, target) if isinstance(node, syntax.Call) and has_run(node.operands)]
    for run in (each for each in runs if not any(each in user.operands for user in users)):
        raise run.span.error("'...' can stand only for whole subscripts", "write, for instance, x(..., d)")
    lengths = {user: ranks[user.text] - len(user.operands) + 1 for user in users if user.text in ranks}
    first, length = next(iter(lengths.items()), (target, otherwise))
    for user, own in lengths.items():
        if own < 0:
            message = f"'{user.text}' has {counted(ranks[user.text], 'dimension')}, too few for these subscripts"
            raise user.span.error(message, "pass a tensor of a higher rank", TypeMismatch)
        if own != length:
            message = f"'...' is {counted(own, 'dimension')} of '{user.text}', but {length} of '{first.text}'"
            raise user.span.error(message, "it is the same throughout a statement: name the others", TypeMismatch)
    if length is None:
        raise runs[0].span.error("no tensor here tells how many dimensions '...' has", "add 'where exists x(...)'")
    indices = [unused(f"i{at}", taken | names_in(statement.expressions)) for at in range(length)]

    def visit(node: syntax.Expr, operands: list[syntax.Expr]) -> syntax.Expr:
        return replace(node, operands=spliced(operands, indices)) if operands else node

    return mapped(replace(statement, subscripts=spliced(statement.subscripts, indices)), lambda x: fold(x, visit))
