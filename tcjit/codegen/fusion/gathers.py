"""Turning a sum that is scattered at affine subscripts into a gather, in which each element finds its own terms.

`y(2 * i + k) += x(i) * w(k)` becomes `y(j) += (j - k) % 2 == 0 && 0 <= i < N ? x(i) * w(k) : 0` with `i = (j - k) / 2`.
"""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import expand, has_range_check, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Reduce, Scatter, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset
from tcjit.codegen.ir.guards import guarded
from tcjit.codegen.ir.stage import label
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.program import Reducer


def as_gather(fill: Definition, scatter: Definition) -> Definition | None:
    """What the target holds after both. None unless each subscript is affine in axes that no other one has."""
    assert isinstance(scatter.value, Scatter)
    term, ok, *subscripts = scatter.value.operands
    if scatter.value.reducer is not Reducer.SUM or ok is not al.TRUE or reductions(fill.value):
        return None
    forms = [split_offset(each) for each in subscripts]
    used = [axis for form in forms for axis in form]
    if len(set(used)) < len(used) or not set(used) <= set(scatter.axes) or any(map(irregular_variables, subscripts)):
        return None
    axes, tests, moved = list(fill.axes), list[Expr](), dict[Var, Expr]()
    for dim, (subscript, form) in enumerate(zip(subscripts, forms, strict=True)):
        if not form:
            tests.append(al.compare("eq", al.add(axes[dim]), subscript))
            continue
        axis = max(form, key=lambda each: (each.extent, abs(form[each])))
        axes[dim] = al.counter(f"{label(axis.name)}@{scatter.tensor}{dim}", al.length(axes[dim]))
        test, moved[axis] = _solve(subscript, axis, axes[dim])
        tests.append(test)
    summed = [axis for axis in scatter.axes if axis not in moved and axis.extent > 1]
    if isinstance(term, Reduce) and term.reducer is Reducer.SUM and not term.is_ordered:
        summed, term = [*summed, *term.axes], term.operands[0]
    total = al.reduction(Reducer.SUM, summed, guarded(tests, al.substitute(term, moved)))
    start = fill.at([al.add(axis) for axis in axes])
    value = total if start is al.const(0, start.dtype) and summed else al.op("add", start, total)
    return replace(fill, axes=tuple(axes), value=value, statements=fill.statements | scatter.statements)


def _solve(subscript: Expr, axis: Var, position: Var) -> tuple[Expr, Expr]:
    """Whether some value of `axis` makes `subscript` equal `position`, and a value in range that is then the one."""
    stride, length = split_offset(subscript)[axis], al.length(axis)
    if subscript is axis and length is al.length(position):
        return al.TRUE, position
    distance = al.scale(al.sub(position, al.substitute(subscript, {axis: al.ZERO})), 1 if stride > 0 else -1)
    solution, divides = al.quotient(distance, abs(stride)), al.compare("eq", al.modulo(distance, abs(stride)), 0)
    return al.both(divides, al.inside(solution, length)), al.confine(solution, length)


def as_epilogue(reader: Group, gather: Definition) -> Group | None:
    """`reader` with the gather inside it, if it reduces nothing and takes each element once at most."""
    reads = {each for each in reader.reads if each.tensor == gather.tensor}
    values: Sequence[Expr] = [each.value for each in reader.outputs]
    if reader.scatter or len(reads) != 1 or any(reductions(each) or has_range_check(each) for each in values):
        return None
    [read] = reads
    steps = [step for subscript in read.operands for step in al.terms_of(subscript)[0].items()]
    if len(steps) != len(set(steps)) or set(steps) != {(axis, 1) for axis in reader.axes if axis.extent > 1}:
        return None
    return Group(tuple(expand(each, {gather.tensor: gather}) for each in reader.outputs))
