"""Rounding an operand to 16 bits where its source is at hand: an activation, in the product before it.

A large product would pack such an operand by a pass of its own. As a definition, it joins the stage that computes or
reads its source, which then may not have to be stored at all.
"""

from collections.abc import Iterator, Sequence

from tcjit.codegen.fusion.factoring import factors_of
from tcjit.codegen.fusion.hoisting import with_parts_stored
from tcjit.codegen.fusion.inlining import elements, has_range_check, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Op, Scatter, Var
from tcjit.codegen.translate.definitions import AFFORDABLE_EXCESS, Definition
from tcjit.lang.program import Reducer

_LEAST_USES = 257  # of each element. With fewer, one block has them all, and both products may make a chain.


def with_stored_activations(definitions: Sequence[Definition], footprint_bytes: int) -> list[Definition]:
    done, names = list[Definition](), dict[Expr, str]()
    for definition in definitions:
        parts = {
            operand: axes
            for operand, source in dict(_rounded_operands(definition)).items()
            if _has_stage(source, axes := tuple(each for each in source.operands if isinstance(each, Var)), definitions)
        }
        done += with_parts_stored(
            definition, parts, "rounded", names, lambda part: part.nbytes <= AFFORDABLE_EXCESS * footprint_bytes
        )
    return done


def _rounded_operands(definition: Definition) -> Iterator[tuple[Expr, Element]]:
    """Each, with a read in it that has one element for each of its own."""
    sums = reductions(definition.value)
    if isinstance(definition.value, Scatter) or len(sums) != 1 or sums[0].reducer is not Reducer.SUM:
        return
    for operand in filter(None, map(_widened, factors_of(sums[0].operands[0]))):
        used = al.variables([operand]) & {*definition.axes, *sums[0].axes}
        uses = al.points(each for each in definition.axes if each not in used)
        if uses >= _LEAST_USES and not has_range_check(operand):
            whole = (x for x in elements(operand) if set(x.operands) == used and len(x.operands) == len(used))
            yield from ((operand, each) for each in whole)


def _widened(factor: Expr) -> Expr | None:
    match factor:
        case Op(name="cast", operands=(Op() as operand,)) if operand.dtype.is_narrow and operand.dtype.bits == 16:
            return operand
    return None


def _has_stage(source: Element, axes: Sequence[Var], definitions: Sequence[Definition]) -> bool:
    """Whether a stage over these axes writes the source, or reads it at each of its own points."""

    def touches(each: Definition) -> bool:
        own = (x for x in elements(each.value) if x.tensor == source.tensor and x.operands == each.axes)
        return each.tensor == source.tensor or any(own)

    shape = tuple(map(al.length, axes))
    plain = (x for x in definitions if x.shape == shape and not isinstance(x.value, Scatter) and not x.ranks)
    return any(map(touches, plain))
