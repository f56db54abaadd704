"""Range inference for one statement."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tcjit.lang.affine import Form, form_of
from tcjit.lang.check.ragged import passed_on, reach, sides_from, widest
from tcjit.lang.program import Bounds, Expr, Index, Read, Rule, Tensor, indices_in, is_guard, reads_in
from tcjit.lang.sizes import Range, Signed, Size
from tcjit.support.graph import walk


@dataclass(frozen=True)
class _Subscript:
    form: Form
    valid: Range
    read: Read
    guarded: bool
    expr: Expr


@dataclass(frozen=True)
class Given:
    """The ranges that a statement's clauses give, and its left-hand indices."""

    fixed: Mapping[str, Range]
    ragged: Mapping[str, Bounds]
    left: Sequence[str]


@dataclass(frozen=True)
class Inference:
    ranges: dict[str, Range]  # lacks the indices that nothing bounds
    rules: list[Rule]
    sizes: set[str]  # those in the subscripts that gave a bound


def infer_ranges(
    evaluated: Sequence[Expr],
    witnesses: Sequence[Expr],
    target: Read | None,
    given: Given,
    tensors: Mapping[str, Tensor],
    equal_lengths: bool,
) -> Inference:
    """Resolves indices in rounds, from the subscripts of every read, and the bare ones of a `target` with a box."""
    ends = [end for bounds in given.ragged.values() for end in bounds]
    roots, fixed = [*evaluated, *ends, *witnesses], given.fixed
    unguarded = set(walk(roots, lambda node: node.operands[:1] if is_guard(node) else node.operands))
    reads = reads_in(roots) + ([target] if target else [])
    candidates = [
        _Subscript(form, valid, read, read not in unguarded and read is not target, subscript)
        for read in reads
        for subscript, valid in zip(read.operands, tensors[read.tensor].box, strict=True)
        if (isinstance(subscript, Index) or not (read.is_padded or read is target))
        and (form := form_of(subscript)) is not None
    ]
    plain = [each for each in candidates if each.form.indices.isdisjoint(given.ragged)]
    subscripts = [each for each in plain if not each.read.is_padded]
    last_resort = [replace(each, guarded=False) for each in plain if each.read.is_padded]
    ragged = [each for each in candidates if not each.form.indices.isdisjoint(given.ragged)]
    limits = [
        limit for each in ragged if not each.read.is_padded for limit in passed_on(each.expr, each.valid, given.ragged)
    ]
    tested = set(indices_in(node.operands[0] for node in walk(roots) if is_guard(node)))
    ranges, rules, bounding = dict(fixed), list[Rule](), list[_Subscript]()
    while True:
        sides = sides_from(limits, ranges)
        bounds = _round(subscripts, ranges) or ({} if sides else _round(last_resort, ranges))
        if not bounds and not sides:
            break
        for index, found in bounds.items():
            ranges[index] = reduce(Range.intersect, found.values())
            rules += [*_stride_rules(index, found), *_narrowing_rules(index, found, index in tested)]
            bounding += found
        ranges |= {index: each.applied_to(ranges.get(index)) for index, each in sides.items()}
    for index in given.ragged:
        ranges |= _hull(index, given, ragged, target, ranges)
    if equal_lengths:
        counted = [*subscripts, *(each for each in bounding if each.read.is_padded)]
        exempt = {target, *witnesses, *reads_in(ends)}
        written = [each for each in counted if each.read not in exempt]
        rules += _equal_length_rules(written, [index for index in ranges if index not in fixed])
    return Inference(ranges, rules, {name for each in (*bounding, *ragged) for name in each.form.size_names})


def _hull(
    index: str, given: Given, subscripts: Sequence[_Subscript], target: Read | None, ranges: Mapping[str, Range]
) -> dict[str, Range]:
    """On the left, it is the target's extent. Elsewhere it only leaves out points that would be at fault."""
    own = [each for each in subscripts if index in each.form.indices]
    unpadded = [each for each in own if not each.read.is_padded]
    choices = [[each for each in own if each.read is target], unpadded, own]
    if index not in given.left:
        choices = [[each for each in unpadded if not each.guarded and each.form.indices == {index}]]
    if found := next(filter(None, (_round(each, ranges).get(index) for each in choices)), None):
        hull = reduce(Range.intersect, found.values())
        return {index: Range(hull.lo, hull.hi.max(hull.lo))}
    hull_of_bounds = reach(given.ragged[index], ranges) if index in given.left else widest(given.ragged[index])
    return {index: hull_of_bounds} if hull_of_bounds else {}


def _round(subscripts: Sequence[_Subscript], resolved: Mapping[str, Range]) -> dict[str, dict[_Subscript, Range]]:
    bounds: dict[str, dict[_Subscript, Range]] = {}
    for subscript in subscripts:
        unresolved = subscript.form.indices - resolved.keys()
        if len(unresolved) == 1:
            index = unresolved.pop()
            if bound := subscript.form.solve(index, subscript.valid.lo, subscript.valid.hi - 1, resolved):
                bounds.setdefault(index, {})[subscript] = bound
    return bounds


def _stride_rules(index: str, subscripts: Iterable[_Subscript]) -> Iterator[Rule]:
    for subscript in subscripts:
        for step in subscript.form.steps(index):
            if any(isinstance(name, Signed) for name in step.names):
                message = f"{step} is 0, so this read cannot give '{index}' a range"
                fix = f"pass another value, or add 'where {index} in lo:hi'"
                yield Rule(Size.of(1) - step.max(-step), subscript.read.span, message, (), fix)


def _narrowing_rules(index: str, found: Mapping[_Subscript, Range], tested: bool) -> Iterator[Rule]:
    """A guard looks as if it kept a read from shrinking the range, but it does not."""
    unguarded = [bound for subscript, bound in found.items() if not subscript.guarded]
    narrow = reduce(Range.intersect, found.values())
    for subscript, bound in found.items():
        if subscript.guarded and (unguarded or tested):
            wide = reduce(Range.intersect, unguarded) if unguarded else subscript.valid
            if not unguarded and len(found) > 1:  # the guards share the range out, as in a concatenation
                wide = Range(wide.lo, reduce(Size.max, (each.hi for each in found.values())))
            yield Rule(
                (bound.lo - wide.lo).max(wide.hi - bound.hi),
                subscript.read.span,
                f"this read is guarded, but still narrows the range of '{index}' to {{}}:{{}}",
                (narrow.lo, narrow.hi),
                f"to keep every element, add 'where {index} in {wide.lo}:{wide.hi}'",
                is_error=False,
            )


def _equal_length_rules(subscripts: Sequence[_Subscript], indices: Sequence[str]) -> Iterator[Rule]:
    for index in indices:
        bare = [subscript for subscript in subscripts if subscript.form == Form.of(index)]
        for other in bare[1:]:
            first, second = bare[0].valid.length, other.valid.length
            yield Rule(
                first.distance(second),
                other.read.span,
                f"'{index}' runs over {{}} elements of '{bare[0].read.tensor}', but {{}} of '{other.read.tensor}'",
                (first, second),
                f"pass equal lengths, or give the range: 'where {index} in 0:n'",
                equates=True,
            )
