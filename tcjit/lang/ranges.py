"""Range inference for one statement."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tcjit.graph import walk
from tcjit.lang.monotonic import Form, form_of
from tcjit.lang.program import Expr, Read, Rule, Tensor, indices_in, is_guard, reads_in, unguarded_reads
from tcjit.lang.sizes import Range, Size


@dataclass(frozen=True)
class _Subscript:
    form: Form
    valid: Range
    read: Read
    guarded: bool


@dataclass(frozen=True)
class Inference:
    ranges: dict[str, Range]  # lacks the indices that nothing bounds
    rules: list[Rule]


def infer_ranges(
    roots: Sequence[Expr], fixed: Mapping[str, Range], tensors: Mapping[str, Tensor], equal_lengths: bool
) -> Inference:
    """Resolves indices in rounds, from the subscripts of every read under `roots`."""
    unguarded = set(unguarded_reads(roots))
    subscripts = [
        _Subscript(form, valid, read, read not in unguarded)
        for read in reads_in(roots)
        for subscript, valid in zip(read.operands, tensors[read.tensor].box, strict=True)
        if (form := form_of(subscript)) is not None
    ]
    tested = set(indices_in(node.operands[0] for node in walk(roots) if is_guard(node)))
    ranges, rules = dict(fixed), list[Rule]()
    while bounds := _round(subscripts, ranges):
        for index, found in bounds.items():
            ranges[index] = reduce(Range.intersect, found.values())
            rules += _narrowing_rules(index, found, index in tested)
    if equal_lengths:
        written = [each for each in subscripts if each.read not in roots[1:]]
        rules += _equal_length_rules(written, [index for index in ranges if index not in fixed])
    return Inference(ranges, rules)


def _round(subscripts: Sequence[_Subscript], resolved: Mapping[str, Range]) -> dict[str, dict[_Subscript, Range]]:
    bounds: dict[str, dict[_Subscript, Range]] = {}
    for subscript in subscripts:
        unresolved = subscript.form.indices - resolved.keys()
        if len(unresolved) == 1:
            index = unresolved.pop()
            if bound := subscript.form.solve(index, subscript.valid.lo, subscript.valid.hi - 1, resolved):
                bounds.setdefault(index, {})[subscript] = bound
    return bounds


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
                (first - second).max(second - first),
                other.read.span,
                f"'{index}' runs over {{}} elements of '{bare[0].read.tensor}', but {{}} of '{other.read.tensor}'",
                (first, second),
                f"pass equal lengths, or give the range: 'where {index} in 0:n'",
            )
