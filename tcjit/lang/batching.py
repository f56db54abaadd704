"""A program for a whole batch: one more index, which leads in every tensor that differs from item to item."""

from collections.abc import Collection
from dataclasses import replace

from tcjit.lang.expansion.names import unused
from tcjit.lang.loops import index
from tcjit.lang.program import Expr, Program, Read, Statement, rewritten
from tcjit.lang.sizes import Range, Size


def varying_tensors(program: Program, mapped: Collection[str]) -> frozenset[str]:
    """The `mapped` tensors, and all that are computed from them. That may add inputs that are updated in place."""
    found, known = set(mapped), -1
    flows = [(each.target, {read.tensor for read in each.reads}) for each in program.statements]
    while len(found) > known:  # a later write, or a later step of a loop, can make a tensor vary
        known = len(found)
        found.update(target for target, sources in flows if not sources.isdisjoint(found))
    return frozenset(found)


def batch_names(program: Program) -> tuple[str, str]:
    """Of the new index and of its size. The program has neither."""
    taken = {*program.tensors, *program.size_names, *(name for each in program.statements for name in each.ranges)}
    return unused("item", taken), unused("Batch", taken)


def batched(program: Program, mapped: Collection[str]) -> Program:
    """What does not vary is computed once. `mapped` must have an input, and no integer scalar that acts as a size."""
    varying, (item, size) = varying_tensors(program, mapped), batch_names(program)
    items, subscript = Range(Size.of(0), Size.of(size)), index(item)

    def in_item(node: Expr) -> Expr:
        varies = isinstance(node, Read) and node.tensor in varying
        return replace(node, operands=(subscript, *node.operands)) if varies else node

    def for_each_item(statement: Statement) -> Statement:
        element = statement.scatter and rewritten(statement.scatter, in_item)
        assert element is None or isinstance(element, Read)
        bounds = statement.bounds.items()
        return replace(
            statement,
            indices=(item, *statement.indices),
            ranges={item: items, **statement.ranges},
            value=rewritten(statement.value, in_item),
            scatter=element,
            bounds={name: (rewritten(lo, in_item), rewritten(hi, in_item)) for name, (lo, hi) in bounds},
        )

    tensors = {name: replace(x, box=(items, *x.box)) if name in varying else x for name, x in program.tensors.items()}
    statements = tuple(for_each_item(each) if each.target in varying else each for each in program.statements)
    return replace(program, tensors=tensors, statements=statements)
