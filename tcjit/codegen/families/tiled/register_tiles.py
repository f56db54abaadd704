"""Moving a thread's elements between memory and registers, as widely as alignment allows."""

from collections.abc import Container, Sequence
from math import gcd

from tcjit.codegen.families.tiled.padding import is_padded, load_piece
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tcjit.codegen.ir.footprint import Footprint, footprint, packed_footprint
from tcjit.codegen.ir.instruction_count import slow_path_of
from tcjit.codegen.ir.stage import Write, label
from tcjit.codegen.ir.statements import Atomic, KernelBuilder, Move, Store
from tcjit.support.integers import ceil_div

_MOST_EARLY_WORDS = 48


def load_fragments(
    builder: KernelBuilder, values: Sequence[Expr], moving: Sequence[Var], updated: Container[Buffer] = ()
) -> list[Expr]:
    """Loads all that `values` read while `moving` run, and returns them as reads of those registers."""

    def to_registers(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer.space is Space.REGISTERS:
            return node
        # A CPU's cache is as quick as a copy, and its compiler merges loads.
        if builder.simd and not is_padded(node) and node.buffer not in updated:
            return node
        box = footprint(node, moving, join_rows=True) if builder.simd else packed_footprint(node, moving)
        return _load_box(builder, box.widened)

    return al.rewrite(values, to_registers)


def should_load_first(values: Sequence[Expr], moving: Sequence[Var]) -> bool:
    """Whether branches would make the loads of several runs wait for each other, and a few registers avoid that."""
    nodes = al.nodes_of(*values)
    if not any(map(slow_path_of, nodes)):
        return False
    loads = [each for each in nodes if isinstance(each, Load) and each.buffer.space is not Space.REGISTERS]
    words = sum(footprint(each, moving, join_rows=True).size * ceil_div(each.dtype.itemsize, 4) for each in loads)
    return any(each.buffer.space is Space.GLOBAL for each in loads) and words <= _MOST_EARLY_WORDS


def _load_box(builder: KernelBuilder, box: Footprint) -> Load:
    fragment = builder.registers(f"{label(box.buffer.name)}_regs", box.buffer.dtype, box.size)
    rows = [al.counter(f"i{at}@loop", size) for at, size in enumerate(box.sizes[box.run > 1 :], start=1)]
    with builder.loops(reversed(rows)):
        done, lanes = 0, 1 if builder.simd else box.aligned_lanes
        while done < box.run:
            if pieces := (box.run - done) // lanes:
                piece = al.counter("i0@loop", pieces)
                coordinates = [al.linear([(piece, lanes)], done)] * (box.run > 1) + [al.add(row) for row in rows]
                target = al.load(fragment, al.flatten(coordinates, box.sizes))
                with builder.loops([piece]):
                    load_piece(builder, target, box.at(coordinates, lanes), lanes)
            done, lanes = done + pieces * lanes, lanes // 2
    return al.load(fragment, al.flatten([dim.coordinate for dim in box.dims], box.sizes))


def store(builder: KernelBuilder, write: Write, moving: Sequence[Var], may_widen: bool = True) -> None:
    """Computes and stores a value that reads only registers, at each point of `moving`."""
    box = footprint(write.target, moving, join_rows=False)
    lanes = gcd(box.aligned_lanes, box.run) if may_widen and not builder.simd else 1
    along = box.dims[0].coordinate if lanes > 1 else None
    if not isinstance(along, Var) or not _uniform_in(write.condition, along, lanes):
        with builder.loops(moving), builder.when(write.condition):
            builder.emit(
                Atomic(write.target, write.value, write.reducer) if write.reducer else Store(write.target, write.value)
            )
        return
    piece, lane = al.counter("i0@loop", along.extent // lanes), al.counter("lane@loop", lanes)
    first = {along: al.scale(piece, lanes)}
    others = [var for var in moving if var is not along]
    with builder.loops([*others, piece]), builder.when(al.substitute(write.condition, first)):
        packed = builder.registers(f"{label(box.buffer.name)}_regs", box.buffer.dtype, lanes)
        with builder.loops([lane]):
            builder.emit(Store(al.load(packed, lane), al.substitute(write.value, {along: al.add(first[along], lane)})))
        target, source = al.load(box.buffer, al.substitute(write.target.offset, first)), al.load(packed, 0)
        builder.emit(Atomic(target, source, write.reducer, lanes) if write.reducer else Move(target, source, lanes))


def _uniform_in(condition: Expr, along: Var, lanes: int) -> bool:
    """Whether a condition is sure to have one answer throughout each aligned run of `lanes` values."""
    if along not in al.variables([condition]):
        return True
    if not isinstance(condition, Op) or condition.name not in ("and", "ge"):
        return False
    if condition.name == "and":
        return all(_uniform_in(part, along, lanes) for part in condition.operands)
    return al.sub(al.sub(*condition.operands), along).multiple % lanes == 0
