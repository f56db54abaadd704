"""Copying awkward operands once into a layout that wide asynchronous copies can read.

That suits rows that are not aligned, computed operands, and convolutions with their channels first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

from tcjit.codegen.families.tensor.emit.swizzle import CHUNK_BYTES
from tcjit.codegen.families.tensor.match.contraction import Contraction
from tcjit.codegen.families.tensor.match.operands import Operand, Side, axes_in, main_load, with_operands
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Sum, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.stage import Stage, Sweep, Temporary, Write, label
from tcjit.support.graph import walk

_MAX_GROWTH = 4  # of a packed operand over the tensors that it reads, padding aside


@dataclass(frozen=True)
class _SlidingAxes:
    """Two axes that an operand only uses in one sum, as a convolution does. `joined` stands for the sum."""

    fine: Var
    coarse: Var
    step: int

    @property
    def position(self) -> Expr:
        return al.linear([(self.coarse, self.step), (self.fine, 1)])

    @property
    def joined(self) -> Var:
        length = al.linear([(al.length(self.coarse), self.step), (al.length(self.fine), 1)], -self.step)
        return al.counter(f"{label(self.coarse.name)}_{self.fine.name}", length)


def packed(name: str, contraction: Contraction) -> tuple[list[Stage], Contraction] | None:
    """The stages that pack, and the contraction of what they write, unless that gains nothing or is too large."""
    chunk = CHUNK_BYTES // contraction.dtype.itemsize
    awkward = [each for each in contraction.operands if each.async_lanes < chunk]
    windows = {each: _windows(each) for each in contraction.operands}
    sliding = {axis for found in windows.values() for each in found for axis in (each.fine, each.coarse)}
    steady = [axis for axis in contraction.depth.axes if axis not in sliding]
    if not awkward or not steady:
        return None
    last = max(reversed(steady), key=lambda axis: axis.extent)
    padded = al.counter(last.name, al.scale(al.ceil_quotient(al.length(last), chunk), chunk))
    depth = Side((*(axis for axis in contraction.depth.axes if axis is not last), padded))
    stages, changed = [], {}
    for number, operand in enumerate(contraction.operands):
        changed[operand] = replace(operand, depth=depth)
        if padded is not last or changed[operand].async_lanes < chunk:
            stage, value = _pack(f"{name}.packed{number}", operand, windows[operand], last, padded)
            read = sum(buffer.size for buffer in {load.buffer for load in operand.loads})
            if al.points(stage.root.axes[:-1]) * last.extent > _MAX_GROWTH * read:
                return None
            stages.append(stage)
            changed[operand] = Operand(value, operand.lines, depth)
    return stages, replace(contraction, products=with_operands(contraction.products, changed))


def _windows(operand: Operand) -> list[_SlidingAxes]:
    """The sum of a window has no gaps, so the packed copy reads only what the program does."""
    nodes = list(walk([operand.value, operand.fault]))
    users = (node for node in nodes if not isinstance(node, Sum))
    forms = [split_offset(each) for node in users for each in node.operands if each.dtype is INDEX]
    found: list[_SlidingAxes] = []
    for line in operand.lines.axes:
        for along in operand.depth.axes:
            pairs = {(form.get(line, 0), form.get(along, 0)) for form in forms} - {(0, 0)}
            ratios = {(a // gcd(a, b), b // gcd(a, b)) for a, b in pairs}
            is_free = all({line, along}.isdisjoint((each.fine, each.coarse)) for each in found)
            if is_free and len(ratios) == 1 and min(ratio := ratios.pop()) == 1:
                window = _SlidingAxes(along, line, ratio[0]) if ratio[1] == 1 else _SlidingAxes(line, along, ratio[1])
                found += [window] if window.step < al.length(window.fine).lo else []
    return found


def _pack(name: str, operand: Operand, windows: Sequence[_SlidingAxes], last: Var, padded: Var) -> tuple[Stage, Expr]:
    inward: dict[Var, Expr] = {last: al.confine(padded, al.length(last))}
    for each in windows:
        inward |= {each.fine: each.joined, each.coarse: al.ZERO}
    value, fault = (al.substitute(each, inward) for each in (operand.value, operand.fault))
    strides = split_offset(al.substitute(access.offset, inward)) if (access := main_load(operand.value)) else {}
    outer = sorted(axes_in([value, fault]) - {padded}, key=lambda axis: (-abs(strides.get(axis, 0)), axis.name))
    copy = Temporary.over(name, operand.dtype, [*outer, padded])
    zero = al.cast(al.const(0, operand.dtype.computed_as), operand.dtype)
    write = Write(copy.element, al.select(al.inside(padded, al.length(last)), value, zero))
    stage = Stage(name, (f"Pack {operand.name} for the tensor cores.",), Sweep(copy.axes, writes=(write,), fault=fault))
    return stage, al.substitute(copy.element, {each.joined: each.position for each in windows})
