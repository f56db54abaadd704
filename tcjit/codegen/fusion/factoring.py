"""Taking factors out of a sum of products, so that its innermost loop is one multiply-add over two operands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import permutations

from tcjit.codegen.fusion.inlining import elements, has_range_check, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Op, Reduce, Scatter, Var
from tcjit.codegen.ir.guards import guarded, unguarded
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.program import Reducer

LEAST_WORK = 1 << 22  # terms, below which another launch costs more than it saves
_LEAST_SAVING = 4
_LEAST_NARROW_SAVING = 16  # since a partial sum has 32 bits, which the tensor cores take in several pieces
LEAST_DEPTH = 32  # of an inner matrix product that saves no terms, but reuses its operands
_MAX_FACTORS = 12


@dataclass(frozen=True)
class _Step:
    """Sums the `inner` factors over `summed`, which the `outer` ones do not use, at each point of `kept`."""

    inner: Sequence[Expr]
    outer: Sequence[Expr]
    summed: tuple[Var, ...]
    kept: tuple[Var, ...]

    @property
    def terms(self) -> int:
        return al.points([*self.summed, *self.kept])


def factored(definitions: Sequence[Definition], footprint_bytes: int) -> list[Definition]:
    return [part for each in definitions for part in _parts(each, each.tensor, footprint_bytes, 0)]


def _parts(definition: Definition, name: str, footprint_bytes: int, depth: int) -> Iterator[Definition]:
    nodes = [] if isinstance(definition.value, Scatter) else reductions(definition.value)
    sums = [node for node in nodes if is_large_sum(node, definition)]
    for node in sums:
        term, tests = unguarded(node.operands[0])
        if not al.variables(tests).isdisjoint(node.axes):  # only a test of the whole sum can wait for it
            term, tests = node.operands[0], []
        if step := _best_step(node, term, definition.axes, footprint_bytes):
            value = al.reduction(Reducer.SUM, step.summed, product_of(step.inner))
            inner = Definition(f"{name}.factor{depth}", step.kept, value, definition.statements)
            read = al.element(inner.tensor, value.dtype, [al.add(axis) for axis in step.kept])
            rest = [axis for axis in node.axes if axis not in step.summed]
            whole = dict[Expr, Expr](
                {node: guarded(tests, al.reduction(Reducer.SUM, rest, product_of([read, *step.outer])))}
            )
            outer = replace(definition, value=al.substitute(definition.value, whole))
            yield from _parts(inner, inner.tensor, footprint_bytes, 0)
            yield from _parts(outer, name, footprint_bytes, depth + 1)
            return
    scaled: dict[Expr, Expr] = {node: _scaled_last(node) for node in sums if not _is_narrow(node)}
    yield replace(definition, value=al.substitute(definition.value, scaled)) if scaled else definition


def is_large_sum(node: Reduce, within: Definition) -> bool:
    is_large = al.points([*within.axes, *node.axes]) >= LEAST_WORK
    return node.reducer is Reducer.SUM and is_large and not has_range_check(node)


def _is_narrow(node: Reduce) -> bool:
    return any(each.dtype.is_narrow for each in elements(node))


def _best_step(node: Reduce, term: Expr, axes: Sequence[Var], footprint_bytes: int) -> _Step | None:
    factors, scope = factors_of(term), (*axes, *node.axes)
    work, found = al.points(scope), list[tuple[int, _Step]]()
    is_narrow = _is_narrow(node)
    least_saving = _LEAST_NARROW_SAVING if is_narrow else _LEAST_SAVING
    for axis in node.axes:
        inner = [each for each in factors if axis in al.variables([each])]
        outer = [each for each in factors if each not in inner]
        used, left = al.variables(inner), al.variables(outer)
        summed = tuple(each for each in node.axes if each in used - left)
        step = _Step(inner, outer, summed, tuple(each for each in scope if each in used and each not in summed))
        if not inner or left.isdisjoint(node.axes) or al.points(step.kept) * node.dtype.itemsize > footprint_bytes:
            continue
        terms = step.terms + work // al.points(summed)
        reuses = al.points(summed) >= LEAST_DEPTH and _is_matrix_product(inner, summed)
        if terms * least_saving <= work or (reuses and not is_narrow):
            found.append((terms, step))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _scaled_last(node: Reduce) -> Expr:
    """A matrix product, with the factors that follow it in each term applied once to the sum."""
    term, scales = node.operands[0], list[Expr]()
    while _is_product(term):
        scale, rest = sorted(term.operands, key=lambda each: not al.variables([each]).isdisjoint(node.axes))
        if not al.variables([scale]).isdisjoint(node.axes):
            break
        term, scales = rest, [scale, *scales]
    if not scales or not _is_matrix_product(factors_of(term), node.axes):
        return node
    return product_of([al.reduction(Reducer.SUM, node.axes, term), *scales])


def _is_matrix_product(factors: Sequence[Expr], summed: Sequence[Var]) -> bool:
    """Whether two factors vary along the sum, and each has an axis that the other lacks."""
    used = [own for each in factors if not (own := al.variables([each])).isdisjoint(summed)]
    return any(a - b - {*summed} and b - a - {*summed} for a, b in permutations(used, 2))


def _is_product(node: Expr) -> bool:
    return isinstance(node, Op) and node.name == "mul" and node.dtype is not INDEX and not al.is_power(node)


def factors_of(term: Expr) -> list[Expr]:
    found, pending = list[Expr](), [term]
    while pending:
        if _is_product(factor := pending.pop()) and len(found) + len(pending) < _MAX_FACTORS:
            pending += reversed(factor.operands)
        else:
            found.append(factor)
    return found


def product_of(factors: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: al.op("mul", a, b), factors)
