"""Checking `for` loops, and turning a recurrence in one line into loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tcjit.lang import syntax
from tcjit.lang.affine import form_of
from tcjit.lang.check.clauses import Clauses
from tcjit.lang.check.expressions import ExpressionChecker, Scope, first_value_fix
from tcjit.lang.check.statements import StatementChecker
from tcjit.lang.dtypes import DType
from tcjit.lang.loops import on_slice
from tcjit.lang.program import Apply, Expr, Index, Loop, Read, SizeValue, Statement, indices_in, reads_in
from tcjit.lang.sizes import SIZE_OPERATIONS, Range, Size
from tcjit.support.graph import walk

_Shifts = dict[Read, dict[str, int]]  # of each read of the target, along each index on the left


def check_loop(written: syntax.Loop, scope: Scope) -> Loop:
    name, checker = written.index, ExpressionChecker(scope)
    syntax.refuse_builtin_name(name)
    if kind := checker.kind_of(name.text) or ("tensor" if name.text in scope.targets else None):
        kind = "loop's index" if kind == "index" else kind
        raise name.span.error(f"'{name.text}' is already defined, as a {kind}", "give the loop an index of its own")
    hulls, bounds, ends = {each.index: each.hull for each in scope.loops}, [], []
    for end in (written.lo, written.hi):
        bounds.append(bound := Clauses(checker).bound(end))
        fix = "write sizes, integer scalars and outer loops' indices, with + - * /, min and max"
        if reads_in([bound]):
            fix = f"loop to a size, and guard each update: 'h = {name.text} < {end.span.text} ? ... : h'"
            raise end.span.error("a loop's bound cannot depend on data", fix)
        for index in (each for each in indices_in([bound]) if each not in hulls):
            raise checker.indices[index].error(f"undefined variable '{index}' in a loop's bound", fix)
        if not (found := _extremes(bound, hulls)):
            raise end.span.error("cannot tell how far this bound reaches", fix)
        ends.append(found)
    hull = Range(ends[0][0], ends[1][1].max(ends[0][0]))
    return Loop(name.span, name.text, (bounds[0], bounds[1]), hull, written.is_reversed)


def _extremes(bound: Expr, hulls: Mapping[str, Range]) -> tuple[Size, Size] | None:
    if form := form_of(bound):
        return form.extremes(hulls)
    found = [_extremes(each, hulls) for each in bound.operands]
    if not isinstance(bound, Apply) or len(found) != 2 or not (found[0] and found[1]):
        return None
    combine, first, second = SIZE_OPERATIONS.get(bound.op), found[0], found[1][:: -1 if bound.op == "sub" else 1]
    is_monotonic = combine and bound.op in ("min", "max", "add", "sub")
    return (combine(first[0], second[0]), combine(first[1], second[1])) if combine and is_monotonic else None


def check_in_loops(
    checker_for: Callable[[Scope], StatementChecker], scope: Scope
) -> tuple[StatementChecker, list[Statement]]:
    """The statements that a written one stands for, and the checker that has its diagnostics."""
    first = checker = checker_for(scope)
    if checker.written.assignment.text != "=" or not _pads_own_target(checker.written, scope):
        return checker, _with_loops(checker.check(), (), checker)
    if is_new := not checker.earlier:  # the other terms give it a type and lengths
        first.expressions.recurring = first.name
        first.check()
        checker = checker_for(scope)
    checker.is_recurrence = True
    statement = checker.check()
    return first, _with_loops(statement, _order(statement, checker, is_new), checker)


def _with_loops(statement: Statement, loops: tuple[Loop, ...], checker: StatementChecker) -> list[Statement]:
    """With further loops over some of its left-hand indices."""
    own = [loop.index for loop in loops]
    sliced = [*checker.sliced, *(dim for dim, each in checker.bare.items() if indices_in([each])[0] in own)]
    indices = tuple(index for index in statement.indices if index not in own)
    statement = replace(statement, indices=indices, loops=(*statement.loops, *loops))
    return on_slice(statement, checker.left, sliced, checker.scope.tensors) if sliced else [statement]


def _pads_own_target(written: syntax.Statement, scope: Scope) -> bool:
    is_hidden = "pad" in scope.targets or (scope.kind_of("pad") == "tensor" and scope.tensors["pad"].box)
    kind = syntax.BuiltIn if is_hidden else syntax.Call
    calls = (node for node in walk(written.expressions) if isinstance(node, kind) and node.text == "pad")
    padded = (each for call in calls for each in call.operands[:1])
    return any(isinstance(each, syntax.Call) and each.text == written.target.text for each in padded)


def _order(statement: Statement, checker: StatementChecker, is_new: bool) -> tuple[Loop, ...]:
    """Loops in which each element comes after those that it reads."""
    reads = [each for each in statement.reads if each.tensor == statement.target and each.is_padded]
    if checker.sliced and not is_new:  # another slice holds what it holds
        reads = [each for each in reads if all(_shift(each, dim, checker.left) == 0 for dim in checker.sliced)]
    if statement.scatter:
        for read in reads:
            message = f"a scatter cannot read its target '{statement.target}'"
            raise read.span.error(message, "give a recurrence a bare index in each dimension")
    waiting = {read: _shifts_of(read, checker.left) for read in reads}
    for read in (each for each, shifts in waiting.items() if is_new and not any(shifts.values())):
        raise read.span.error(f"'{read.span.text}' is the element that is being defined", "shift it, as in 't - 1'")
    waiting, loops = {read: shifts for read, shifts in waiting.items() if any(shifts.values())}, []
    for loop in statement.loops:
        for read in (each for each, by in waiting.items() if by.get(loop.index, 0) * (-1) ** loop.is_reversed > 0):
            message = f"'{read.span.text}' is read before the step that writes it"
            fix = first_value_fix(read.tensor, checker.written.subscripts, checker.scope)
            raise read.span.error(message, f"run the loop over '{loop.index}' the other way, or {fix}")
        waiting = {read: shifts for read, shifts in waiting.items() if not shifts.get(loop.index)}
    while waiting:
        index, is_reversed = _next_index(waiting, statement.indices)
        if index in statement.bounds:
            message = f"a recurrence cannot run along '{index}', whose range depends on indices or data"
            fix = "give it a fixed range, and guard the value with ?:"
            raise checker.expressions.indices[index].error(message, fix)
        hull = statement.ranges[index]
        bounds = SizeValue(DType.INT64, (), hull.lo), SizeValue(DType.INT64, (), hull.hi)
        loops.append(Loop(checker.expressions.indices[index], index, bounds, hull, is_reversed))
        waiting = {read: shifts for read, shifts in waiting.items() if not shifts[index]}
    return tuple(loops)


def _shift(read: Read, dim: int, left: Sequence[Expr]) -> int | None:
    form = form_of(Apply(DType.INT64, (read.operands[dim], left[dim]), "sub"))
    return form.offset.constant if form and not form.parts else None


def _shifts_of(read: Read, left: Sequence[Expr]) -> dict[str, int]:
    shifts: dict[str, int] = {}
    for dim, own in enumerate(left):
        if (shift := _shift(read, dim, left)) is None or (shift and not isinstance(own, Index)):
            message = f"in one line, '{read.tensor}' may read itself only at its own subscripts, shifted by literals"
            raise read.span.error(message, f"write all of '{read.tensor}' first, and then update it in a 'for' loop")
        shifts |= {own.name: shift} if isinstance(own, Index) else {}
    return shifts


def _next_index(waiting: _Shifts, indices: Sequence[str]) -> tuple[str, bool]:
    """The one along which most of the reads are shifted, and all of them one way; and whether that is forwards."""
    shifts = {index: [each[index] for each in waiting.values() if each[index]] for index in indices}
    one_way = [index for index, found in shifts.items() if len({each > 0 for each in found}) == 1]
    if not one_way:
        index = next(index for index, found in shifts.items() if found)
        before, after = (pick(waiting, key=lambda read: waiting[read][index]) for pick in (min, max))
        raise after.span.error(
            f"this recurrence has no order: '{before.span.text}' needs '{index}' to rise, and this needs it to fall",
            f"shift '{index}' one way only, or write the new values to another tensor, and repeat that in a 'for' loop",
        )
    index = max(one_way, key=lambda index: len(shifts[index]))
    return index, shifts[index][0] > 0
