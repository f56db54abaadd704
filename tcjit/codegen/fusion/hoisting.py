"""Storing a costly operand of a reduction, such as the `sin(a(n,h))` of a product, that many results use again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tcjit.codegen.fusion.inlining import elements, has_range_check, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Const, Element, Expr, Op, Reduce, Scatter, Var
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.translate.definitions import Definition
from tcjit.support.graph import walk

_USES_IN_A_THREAD = 8  # that share one evaluation, in a register tile
_STORING = 160  # instructions that take as long as storing an element and loading it, with room to spare
_LAUNCHING = 10**8  # and as long as a launch


def with_hoisted_operands(
    definitions: Sequence[Definition], footprint_bytes: int, largest_stored: int | None
) -> list[Definition]:
    """It never stores more than the program's data, or than a temporary that the operand is computed from."""
    sizes, done = {each.tensor: each.nbytes for each in definitions}, list[Definition]()
    fits = partial(_fits, sizes=sizes, footprint_bytes=footprint_bytes, largest_stored=largest_stored)
    for definition in definitions:
        is_narrow = any(each.dtype.is_narrow for each in elements(definition.value))  # tensor cores pack theirs
        is_left = is_narrow or isinstance(definition.value, Scatter)
        parts = {} if is_left else dict(_costly(definition.value, definition.axes))
        done += with_parts_stored(definition, parts, "operand", {}, fits)
    return done


def with_parts_stored(
    definition: Definition,
    parts: Mapping[Expr, tuple[Var, ...]],
    suffix: str,
    names: dict[Expr, str],
    fits: Callable[[Definition], bool],
) -> list[Definition]:
    """A definition for each part that `fits` and is not among the `names` yet, and then the one that reads them."""
    new, reads = list[Definition](), dict[Expr, Expr]()
    for value, axes in parts.items():
        # Sibling sums have axes of their own. With a copy each, they could no longer share their terms.
        like = {axis: al.counter(f"axis{at}@operand", al.length(axis)) for at, axis in enumerate(axes)}
        name = names.get(key := al.substitute(value, like), f"{definition.tensor}.{suffix}{len(new)}")
        if fits(part := Definition(name, axes, value, definition.statements, is_stored=True)):
            new += [] if key in names else [part]
            names[key], reads[value] = name, al.element(name, value.dtype, axes)
    return [*new, replace(definition, value=al.substitute(definition.value, reads)) if reads else definition]


def _fits(operand: Definition, sizes: Mapping[str, int], footprint_bytes: int, largest_stored: int | None) -> bool:
    if largest_stored is not None and al.points(operand.axes) > largest_stored:
        return False
    return operand.nbytes <= max([footprint_bytes, *(sizes.get(each.tensor, 0) for each in elements(operand.value))])


def _costly(value: Expr, scope: Sequence[Var]) -> Iterator[tuple[Expr, tuple[Var, ...]]]:
    """The largest parts of terms that are worth storing, each with its axes."""
    for node in walk([value], lambda node: () if isinstance(node, Reduce) else node.operands):
        if not isinstance(node, Reduce):
            continue
        term, inside = node.operands[0], (*scope, *node.axes)
        yield from _costly(term, inside)
        varying = {each: {each} if each in inside else set[Expr]() for each in walk([term])}
        for each in varying:
            varying[each] = varying[each].union(*(varying[operand] for operand in each.operands))
        whole = {each for each, used in varying.items() if al.points(a for a in inside if a not in used) == 1}
        for part in walk([term], partial(_operands_of_whole, whole)):
            axes = [axis for axis in inside if axis in varying[part]]
            if part in whole or not part.dtype.is_float or varying[part].isdisjoint(node.axes) or not _is_free(part):
                continue
            if _only_pads(part):  # a tile's copy does that for nothing
                continue
            saved = instruction_count([part]) * al.points(inside) // _USES_IN_A_THREAD
            if saved > _STORING * al.points(axes) + _LAUNCHING:
                yield part, _in_memory_order(axes, part)


def _operands_of_whole(whole: set[Expr], node: Expr) -> Sequence[Expr]:
    """Only a value that varies along every axis is taken apart."""
    return node.operands if node in whole and node.dtype is not INDEX and not isinstance(node, Reduce | Element) else ()


def _only_pads(part: Expr) -> bool:
    return isinstance(part, Element) or (
        isinstance(part, Op)
        and part.name == "select"
        and all(isinstance(x, Const) or _only_pads(x) for x in part.operands[1:])
    )


def _is_free(part: Expr) -> bool:
    """Whether it can be computed anywhere."""
    return not reductions(part) and not has_range_check(part)


def _in_memory_order(axes: Sequence[Var], part: Expr) -> tuple[Var, ...]:
    widest = max(elements(part), key=lambda each: al.points(al.variables([each])), default=None)
    places = {axis: at for at, each in enumerate(widest.operands if widest else ()) for axis in al.variables([each])}
    return tuple(sorted(axes, key=lambda axis: places.get(axis, -1)))
