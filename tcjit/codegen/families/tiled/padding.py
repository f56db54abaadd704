"""Applying `pad` as an element is loaded, once, rather than at each of its uses."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Confined, Const, Expr, Load, Op, Padded, Space
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.ir.statements import KernelBuilder, Move, Store
from tcjit.lang import numerics
from tcjit.lang.dtypes import Array
from tcjit.support.graph import walk

_EXACT = ("cast", "neg", "mul", "min", "max", "ne")


def with_padded_loads(stage: Stage) -> Stage:
    """Where a choice only supplies a constant for a read that is out of range, the read supplies that itself."""

    def rule(old: Expr, node: Expr) -> Expr:
        if isinstance(old, Load):  # a staged operand evaluates the reads in its subscripts as they stand
            return old
        return (_absorbed(*old.operands) if isinstance(old, Op) and old.name == "select" else None) or node

    return replace(stage, root=stage.root.map(lambda expr: al.rewrite([expr], rule)[0]))


def _absorbed(condition: Expr, chosen: Expr, other: Expr) -> Expr | None:
    loads = [node for node in _outside_loads(chosen) if isinstance(node, Load)]
    if len(loads) != 1 or not isinstance(other, Const) or not (fill := _fill_that_gives(other, chosen, loads[0])):
        return None
    [load], tests = loads, list(_conjuncts(condition))
    parts = {part: al.inside(part.position, part.length) for part in _subscripts(load) if isinstance(part, Confined)}
    marked: dict[Expr, Expr] = {
        part: al.confine(part.position, part.length, fill) for part, test in parts.items() if test in tests
    }
    if not marked:
        return None
    padded: dict[Expr, Expr] = {load: _with_subscripts(load, marked)}
    left_over = al.both(*(test for test in tests if test not in parts.values()))
    return al.select(left_over, al.substitute(chosen, padded), other)


def _outside_loads(value: Expr) -> Iterator[Expr]:
    return walk([value], lambda node: () if isinstance(node, Load) else node.operands)


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    def is_and(node: Expr) -> bool:
        return isinstance(node, Op) and node.name == "and"

    return (node for node in walk([condition], lambda node: node.operands if is_and(node) else ()) if not is_and(node))


def _subscripts(load: Load) -> list[Expr]:
    """The parts of the offset, without any dynamic stride."""
    return [
        part.operands[0] if isinstance(part, Op) and part.name == "mul" else part
        for part in al.terms_of(load.offset)[0]
    ]


def _with_subscripts(load: Load, changed: Mapping[Expr, Expr]) -> Load:
    terms, constant = al.terms_of(load.offset)
    parts = [
        changed.get(part, part) if part is own else al.op("mul", changed.get(own, own), part.operands[1])
        for part, own in zip(terms, _subscripts(load), strict=True)
    ]
    return al.load(load.buffer, al.linear(zip(parts, terms.values(), strict=True), constant))


def _fill_that_gives(wanted: Const, value: Expr, load: Load) -> Expr | None:
    """What the load must give for `value` to be `wanted`, bit for bit. That is `wanted` itself, or there is none."""
    nodes = list(_outside_loads(value))
    if not all(isinstance(node, Const | Load) or (isinstance(node, Op) and node.name in _EXACT) for node in nodes):
        return None
    is_converted = all(node is load or (isinstance(node, Op) and node.name == "cast") for node in nodes)
    if is_converted and wanted is al.const(0, wanted.dtype):  # NumPy knows bfloat16 only from a slow import
        return al.cast(al.const(0, load.dtype.computed_as), load.dtype)
    found, goal = dict[Expr, Array](), np.array(wanted.value).astype(wanted.dtype.numpy)
    for node in nodes:
        if isinstance(node, Op):
            found[node] = numerics.apply(node.name, [found[operand] for operand in node.operands], node.dtype)
        else:
            found[node] = numerics.cast(np.array(node.value) if isinstance(node, Const) else goal, node.dtype)
    if found[value].tobytes() != goal.tobytes():
        return None
    return al.cast(
        al.const(numerics.cast(found[load], load.dtype.computed_as).item(), load.dtype.computed_as), load.dtype
    )


def is_padded(load: Load) -> bool:
    return any(isinstance(part, Padded) for part in _subscripts(load))


def load_piece(builder: KernelBuilder, target: Load, source: Load, lanes: int, is_early: bool = False) -> None:
    """Brings neighbouring elements into registers. They are all inside their tensor, or else all padding."""
    if not (marks := [part for part in _subscripts(source) if isinstance(part, Padded)]):
        builder.emit(Move(target, source, lanes, is_early))
        return
    lane, inside = al.counter("lane@loop", lanes), al.both(*(al.inside(mark.position, mark.length) for mark in marks))
    element = al.load(target.buffer, al.add(target.offset, lane))
    if source.buffer.space is Space.GLOBAL and not builder.simd:
        with builder.loops([lane]):
            builder.emit(Store(element, marks[0].fill))
        unconfined = _with_subscripts(source, {mark: mark.position for mark in marks})
        builder.emit(Move(target, unconfined, lanes, is_early, inside))
    else:
        safe = _with_subscripts(source, {mark: al.confine(mark.position, mark.length) for mark in marks})
        builder.emit(Move(target, safe, lanes))
        with builder.loops([lane]):
            builder.emit(Store(element, al.select(inside, element, marks[0].fill)))
