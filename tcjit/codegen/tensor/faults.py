"""Checking each index where its axes are at hand."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tcjit.codegen import algebra as al
from tcjit.codegen.expr import Expr, Op
from tcjit.codegen.stage import NO_FAULT, Sweep
from tcjit.codegen.tensor.operands import Operand, axes_in


def place_faults(
    faults: Iterable[Expr], epilogue: Sweep, operands: Sequence[Operand]
) -> tuple[Sweep, dict[Operand, Operand], list[Expr]]:
    """The epilogue and the operands with the checks that they can make, and the checks that none of them can."""
    changed, left_over = {each: each for each in operands}, []
    for fault in dict.fromkeys(each for whole in faults for each in _separately(whole)):
        used = axes_in([fault])
        owner = next((each for each in operands if used <= axes_in([each.value])), None)
        if used <= set(epilogue.axes):
            epilogue = replace(epilogue, fault=al.maximum(epilogue.fault, fault))
        elif owner:
            changed[owner] = replace(owner, fault=al.maximum(changed[owner].fault, fault))
        else:
            left_over.append(fault)
    return epilogue, changed, left_over


def _separately(fault: Expr) -> Iterator[Expr]:
    if isinstance(fault, Op) and fault.name == "max":
        for operand in fault.operands:
            yield from _separately(operand)
    elif fault is not NO_FAULT:
        yield fault
