"""Making and taking apart the statements that these rewrites work on."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, fields, replace
from math import prod

import numpy as np

from tcjit.codegen.translate.sizes import Lengths
from tcjit.lang import numerics
from tcjit.lang.affine import form_of
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.loops import index, sliced_dims
from tcjit.lang.program import (
    COMPARISONS,
    Apply,
    Expr,
    Literal,
    Loop,
    Read,
    SizeValue,
    Start,
    Statement,
    Tensor,
    substituted,
)
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import fold, walk


@dataclass(frozen=True)
class Setting:
    """What a rewrite needs beside the statements. It adds the tensors that it makes."""

    tensors: MutableMapping[str, Tensor]
    results: Sequence[str]
    lengths: Lengths
    data_bytes: int

    def same(self, first: Range, second: Range) -> bool:
        return self.lengths.equal(first.lo, second.lo) and self.lengths.equal(first.hi, second.hi)

    def points(self, ranges: Sequence[Range]) -> int:
        return prod(self.lengths.length(each).hi for each in ranges)

    def nbytes(self, name: str) -> int:
        return self.points(self.tensors[name].box) * self.tensors[name].dtype.itemsize


def size(value: Size | int) -> Expr:
    return SizeValue(DType.INT64, (), Size.of(value))


def zero(dtype: DType) -> Expr:
    return Literal(dtype.computed_as, (), 0)


def apply(op: str, *operands: Expr) -> Expr:
    return Apply(DType.BOOL if op in COMPARISONS else operands[-1].dtype, operands, op)


def assignment(
    like: Statement, target: Tensor, indices: Sequence[str], value: Expr, loops: tuple[Loop, ...]
) -> Statement:
    """A write of the whole target, which is shown and blamed as `like` is."""
    ranges = {loop.index: loop.hull for loop in loops} | dict(zip(indices, target.box, strict=True))
    return Statement(like.span, target.name, tuple(indices), (), ranges, None, Start.IDENTITY, value, loops=loops)


def mapped(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    """With each of its expressions changed, but for the name of what it writes."""
    element = statement.scatter and replace(statement.scatter, operands=tuple(map(change, statement.scatter.operands)))
    bounds = {name: (change(lo), change(hi)) for name, (lo, hi) in statement.bounds.items()}
    return replace(statement, value=change(statement.value), scatter=element, bounds=bounds)


def with_indices_swapped(statement: Statement, first: str, second: str) -> Statement:
    """Of one that has no ragged ranges."""
    names = {first: second, second: first}
    return replace(
        mapped(statement, lambda root: substituted(root, {old: index(new) for old, new in names.items()})),
        indices=tuple(names.get(each, each) for each in statement.indices),
        reduced=tuple(names.get(each, each) for each in statement.reduced),
        ranges={names.get(each, each): found for each, found in statement.ranges.items()},
    )


def needed(statements: Sequence[Statement], results: Sequence[str]) -> list[Statement]:
    """Those that write a tensor on which some result depends."""
    sources: dict[str, list[str]] = {}
    for statement in statements:
        sources.setdefault(statement.target, []).extend(read.tensor for read in statement.reads)
    used = set(walk(results, lambda name: sources.get(name, ())))
    return [each for each in statements if each.target in used]


def distance(first: Expr, second: Expr) -> int | None:
    """`first - second`, if that is a constant."""
    form = form_of(apply("sub", first, second))
    return form.offset.constant if form and not form.parts else None


def constant(root: Expr) -> float | None:
    """Its value, if it is a literal, however that is converted or negated."""

    def visit(node: Expr, operands: list[Array | None]) -> Array | None:
        if isinstance(node, Apply) and node.op in ("cast", "neg") and operands[0] is not None:
            return numerics.apply(node.op, [operands[0]], node.dtype)
        value = node.value if isinstance(node, Literal) else node.size.constant if isinstance(node, SizeValue) else None
        return None if value is None else numerics.cast(np.array(value), node.dtype)

    with np.errstate(all="ignore"):
        return None if (found := fold(root, visit)) is None else found.item()


def structure(root: Expr) -> Hashable:
    """Equal for expressions that are written alike."""

    def visit(node: Expr, operands: list[Hashable]) -> Hashable:
        own = (repr(getattr(node, each.name)) for each in fields(node) if each.name not in ("operands", "span", "read"))
        return (*own, *operands)

    return fold(root, visit)


def stacks(statements: Sequence[Statement], loop: Loop) -> Mapping[str, tuple[Statement, int]]:
    """The tensors that gain one new slice in each step, with its write and the dimension that the loop moves along."""
    found = {}
    for statement in (each for each in statements if each.loops[-1:] == (loop,) and sliced_dims(each)):
        assert isinstance(statement.scatter, Read)
        forms = {dim: form_of(statement.scatter.operands[dim]) for dim in sliced_dims(statement)}
        moving = [(dim, form.parts) for dim, form in forms.items() if form and loop.index in form.indices]
        is_only = sum(each.target == statement.target for each in statements) == 1
        if is_only and all(forms.values()) and [parts for _, parts in moving] == [((loop.index, Size.of(1)),)]:
            found[statement.target] = statement, moving[0][0]
    return found
