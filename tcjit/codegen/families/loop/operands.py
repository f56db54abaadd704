"""Loading a GPU loop's operands ahead of their use: once for the whole loop, or for several steps together."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tcjit.codegen.families.loop.placement import PlacedSweep, PlacedUpdate
from tcjit.codegen.families.tiled.register_tiles import load_fragments
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Space, Var
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.statements import Barrier, KernelBuilder, Store

_MAX_STREAMED = 16  # elements of one operand, for each thread and step


@dataclass(frozen=True)
class Operand:
    """A load from global memory, with the thread's counters that move it."""

    load: Load
    counters: tuple[Var, ...]
    is_unrolled: bool

    @property
    def registers(self) -> int:
        return al.points(self.counters) * max(self.load.dtype.itemsize // 4, 1)


def operands_of(updates: Sequence[PlacedUpdate], changing: Container[Buffer]) -> list[Operand]:
    """Those that wait for no value of the loop, with the operands in subscripts first."""

    def found(values: Sequence[Expr], counters: tuple[Var, ...], unrolled: tuple[Var, ...]) -> Iterator[Operand]:
        for load in (node for node in al.nodes_of(*values) if isinstance(node, Load)):
            nodes = al.nodes_of(load)
            is_early = all(
                x.buffer.space is Space.GLOBAL and x.buffer not in changing for x in nodes if isinstance(x, Load)
            )
            if is_early and results.isdisjoint(nodes):
                own = tuple(each for each in counters if each in nodes)
                yield Operand(load, own, set(own) <= set(unrolled))

    def in_sweep(sweep: PlacedSweep, counters: tuple[Var, ...], unrolled: tuple[Var, ...]) -> Iterator[Operand]:
        results.update(each.result for each in sweep.reductions)
        counters, unrolled = (*counters, *sweep.loops.outer, *sweep.loops.moving), (*unrolled, *sweep.loops.unrolled)
        for inner in sweep.inner:
            yield from in_sweep(inner, counters, unrolled)
        yield from found([*(each.term for each in sweep.reductions), sweep.fault], counters, unrolled)

    operands, results = list[Operand](), set[Expr]()
    for update in updates:
        scope, write = ((*update.loops.outer, *update.loops.moving), update.loops.unrolled), update.write
        operands += [each for sweep in update.sweeps for each in in_sweep(sweep, *scope)]
        operands += found([write.target.offset, write.value, write.condition, update.fault], *scope)
    rolled = {each.load for each in operands if not each.is_unrolled}
    return list({each.load: each for each in operands if each.is_unrolled == (each.load not in rolled)}.values())


def fetch(builder: KernelBuilder, operand: Operand, known: Mapping[Expr, Expr], *steps: Var) -> Expr:
    """Puts it in registers, and gives the read of those. `known` has the values of steps and of other operands."""
    return load_fragments(builder, al.rewrite([operand.load], known.get), [*steps, *operand.counters])[0]


def is_streamable(operand: Operand, step: Var) -> bool:
    return operand.is_unrolled and step in al.nodes_of(operand.load) and al.points(operand.counters) <= _MAX_STREAMED


def _sharers(operand: Operand, member: Expr) -> int:
    """The threads of a row that each read a part of their own."""
    return member.hi + 1 if member in al.nodes_of(operand.load) else 1


def shared_size(operand: Operand, member: Expr) -> int:
    return al.points(operand.counters) * _sharers(operand, member)


def copy_to_shared(builder: KernelBuilder, operand: Operand, member: Expr, thread: Var) -> Expr:
    """Each thread's vectors lie beside those of the next, however the operand itself is laid out."""
    load, (*outer, last) = operand.load, operand.counters
    vector, rest = ([last], outer[::-1]) if last.extent <= 4 else ([], [last, *outer[::-1]])
    order: list[Expr] = [*vector, *[member] * (member in al.nodes_of(load)), *rest]
    copy = builder.shared(f"{label(load.buffer.name)}_shared", load.dtype, shared_size(operand, member))
    element = al.load(copy, al.flatten(order, [each.hi + 1 for each in order]))
    with builder.when(al.compare("lt", thread, _sharers(operand, member))), builder.loops(rest[::-1], unrolled=False):
        [value] = load_fragments(builder, [load], vector)
        with builder.loops(vector):
            builder.emit(Store(element, value))
    builder.emit(Barrier())
    return element
