"""Turning a sum that is scattered at affine subscripts into a gather, in which each element finds its own terms.

`y(2 * i + k) += x(i) * w(k)` becomes `y(j) += (j - k) % 2 == 0 && 0 <= i < N ? x(i) * w(k) : 0` with `i = (j - k) / 2`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import elements, expand, has_range_check, reductions
from tcjit.codegen.fusion.strides import divided
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Confined, Expr, Op, Reduce, Scatter, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset
from tcjit.codegen.ir.guards import guarded, is_zero, without_proved_checks
from tcjit.codegen.ir.stage import label
from tcjit.codegen.translate.definitions import Definition, is_widened
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.graph import walk


@dataclass(frozen=True)
class _Update:
    """At each point of `axes` where `test` holds, `term` is added at `subscripts`, which are then in range."""

    axes: tuple[Var, ...]
    term: Expr
    subscripts: Sequence[Expr]
    test: Expr = al.TRUE


def as_gather(fill: Definition, scatter: Definition) -> Definition | None:
    """What the target holds after both. None unless each subscript is affine in axes that no other one has."""
    if reductions(fill.value) or has_range_check(fill.value) or not (update := _in_range(scatter)):
        return None
    update = _without_quotients(update)
    forms = [split_offset(each) for each in update.subscripts]
    used = [axis for form in forms for axis in form]
    if len(set(used)) < len(used) or not set(used) <= set(update.axes):
        return None
    if any(map(irregular_variables, update.subscripts)):
        return None
    axes, tests, solutions = list(fill.axes), list[Expr](), dict[Var, Expr]()
    for dim, (subscript, form) in enumerate(zip(update.subscripts, forms, strict=True)):
        if not form:
            tests.append(al.compare("eq", al.add(axes[dim]), subscript))
            continue
        axis = max(form, key=lambda each: each.extent * abs(form[each]))  # it leaves the fewest terms in a phase
        axes[dim] = al.counter(f"{label(axis.name)}@{scatter.tensor}{dim}", al.length(axes[dim]))
        test, solutions[axis] = _solve(subscript, axis, axes[dim])
        tests.append(test)
    term, summed = update.term, [axis for axis in update.axes if axis not in solutions and axis.extent > 1]
    if is_widened(fill.tensor) and term.dtype is DType.FLOAT64 and isinstance(term, Op) and term.name == "cast":
        [narrow] = term.operands
        term = narrow if narrow.dtype is DType.FLOAT32 else term  # unlike atomics, a gather sums in blocks
    if isinstance(term, Reduce) and term.reducer is Reducer.SUM and not term.is_ordered:
        summed, term = [*summed, *term.axes], term.operands[0]
    safe = {axis: at if _is_within(at, axis) else al.confine(at, al.length(axis)) for axis, at in solutions.items()}
    term = guarded([*tests, al.substitute(update.test, solutions)], al.substitute(term, safe))
    total, start = al.cast(_sum_over(summed, term), fill.value.dtype), fill.at(list(map(al.add, axes)))
    value = total if is_zero(start) and summed else al.op("add", start, total)  # a lone term may be a negative zero
    return replace(fill, axes=tuple(axes), value=value, statements=fill.statements | scatter.statements)


def _in_range(scatter: Definition) -> _Update | None:
    """None unless it is a sum that cannot be at fault. Under a guard, a gradient adds 0 to the first element."""
    assert isinstance(scatter.value, Scatter)
    term, _, *subscripts = scatter.value.operands
    choices = [node for node in walk(subscripts) if isinstance(node, Op) and node.name == "select"]
    test = choices[0].operands[0] if choices else al.TRUE
    if scatter.value.reducer is not Reducer.SUM or elements(test):
        return None
    if choices:
        elsewhere = al.substitute(term, {test: al.FALSE})
        is_sum = isinstance(elsewhere, Reduce) and elsewhere.reducer is Reducer.SUM
        if not is_zero(elsewhere.operands[0] if is_sum else elsewhere):
            return None
        term, *subscripts = (al.substitute(each, {test: al.TRUE}) for each in (term, *subscripts))
        term = al.substitute(without_proved_checks(al.select(test, term, al.const(0, term.dtype))), {test: al.TRUE})
    if has_range_check(term):  # the check of the subscripts is among them
        return None
    return _Update(scatter.axes, term, [at.position if isinstance(at, Confined) else at for at in subscripts], test)


def _without_quotients(update: _Update) -> _Update:
    """`i / 4` and `i % 4` are each an axis, once `i` is cut in two."""
    splits = {each.axis: each for node in walk(update.subscripts) if (each := divided(node, update.axes))}
    even = {
        axis: each for axis, each in splits.items() if not each.start and al.length(axis).multiple % each.stride == 0
    }
    moves = {axis: each.position for axis, each in even.items()}
    axes = (part for axis in update.axes for part in ((even[axis].whole, even[axis].phase) if axis in even else [axis]))
    term, test, *subscripts = (al.substitute(each, moves) for each in (update.term, update.test, *update.subscripts))
    return _Update(tuple(axes), term, subscripts, test)


def _solve(subscript: Expr, axis: Var, position: Var) -> tuple[Expr, Expr]:
    """Whether some value of `axis` makes `subscript` equal `position`, and that value."""
    stride = split_offset(subscript)[axis]
    distance = al.scale(al.sub(position, al.substitute(subscript, {axis: al.ZERO})), 1 if stride > 0 else -1)
    solution, divides = al.quotient(distance, abs(stride)), al.compare("eq", al.modulo(distance, abs(stride)), 0)
    return al.both(divides, al.TRUE if _is_within(solution, axis) else al.inside(solution, al.length(axis))), solution


def _sum_over(axes: Sequence[Var], term: Expr) -> Expr:
    """The axes may be of several statements, and a sweep tells them apart by their labels alone."""
    renamed: dict[Var, Var] = {}
    for axis in axes:
        name = label(axis.name)
        while any(label(each.name) == name for each in renamed.values()):
            name += "_"
        renamed[axis] = al.counter(f"{name}@{axis.name.partition('@')[2]}", al.length(axis))
    return al.reduction(Reducer.SUM, list(renamed.values()), al.substitute(term, renamed))


def _is_within(value: Expr, axis: Var) -> bool:
    """Bounds cannot show this of a dynamic length."""
    return isinstance(value, Var) and al.length(value) is al.length(axis)


def as_epilogue(reader: Group, gather: Definition) -> Group | None:
    """`reader` with the gather inside it, if it reduces nothing and takes each element once at most."""
    reads = {each for each in reader.reads if each.tensor == gather.tensor}
    values = [each.value for each in reader.outputs]
    if reader.scatter or len(reads) != 1 or any(reductions(each) or has_range_check(each) for each in values):
        return None
    [read] = reads
    steps = [step for subscript in read.operands for step in al.terms_of(subscript)[0].items()]
    if any(len(al.terms_of(subscript)[0]) > 1 for subscript in read.operands):
        return None
    if len(steps) != len(set(steps)) or set(steps) != {(axis, 1) for axis in reader.axes if axis.extent > 1}:
        return None
    names = {axis: own.name for own, at in zip(gather.axes, read.operands, strict=True) for axis in split_offset(at)}
    axes = tuple(al.counter(names.get(axis, axis.name), al.length(axis)) for axis in reader.axes)
    outputs = (replace(each, axes=axes, value=each.at(axes)) for each in reader.outputs)
    return Group(tuple(expand(each, {gather.tensor: gather}) for each in outputs))
