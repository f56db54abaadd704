"""Deciding that a gradient takes in strips what is too large to store, and too dear to compute again at each use."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.fusion.rounding import before_steps
from tcjit.codegen.ir.expr import Reduce
from tcjit.codegen.loops.statements import Setting
from tcjit.codegen.loops.strips import in_strips
from tcjit.codegen.planner.regions import Region
from tcjit.codegen.translate.definitions import Definition
from tcjit.codegen.translate.sizes import Lengths
from tcjit.lang.program import Program

_SMALL_BYTES = 64 << 20  # of a temporary that is not worth further launches
_STRIPS_IN_THE_DATA = 2  # so many fit in the bytes of the inputs and results


def with_strips(
    lengths: Lengths, definitions: Sequence[Definition], regions: Sequence[Region], data_bytes: int
) -> Program | None:
    """A program to plan in place of the one that gave these definitions and regions."""
    program = lengths.bound.program
    chained = {name for region in regions for x in region.alternatives if not x.is_fallback for name in x.unstored}
    huge = [x.tensor for x in definitions if x.nbytes > max(data_bytes, _SMALL_BYTES) and x.tensor not in chained]
    names = [name for name in huge if name in program.tensors]
    if not names or any(each.loops for each in program.statements):
        return None
    if any(isinstance(each, Reduce) and each.is_ordered for each in before_steps(definitions)):
        return None  # a copy in the loop would not keep the order of such a sum
    setting = Setting(dict(program.tensors), program.results, lengths, data_bytes)
    statements = in_strips(program.statements, names, data_bytes // _STRIPS_IN_THE_DATA, setting)
    return replace(program, tensors=setting.tensors, statements=tuple(statements)) if statements else None
