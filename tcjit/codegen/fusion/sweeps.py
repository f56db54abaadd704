"""Giving each long sweep a kernel of its own, since a block's threads are laid out, and split, for only one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen.fusion.inlining import terms
from tcjit.codegen.fusion.stages import outermost_reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Scatter
from tcjit.codegen.translate.definitions import Definition

_LONG_SWEEP = 64  # terms, beside which storing the result costs little


def one_long_sweep_each(definitions: Sequence[Definition]) -> list[Definition]:
    return [part for definition in definitions for part in _parts(definition)]


def _parts(definition: Definition) -> Iterator[Definition]:
    """The reductions of all but its last long sweep, and then the rest of it."""
    sweeps = [] if isinstance(definition.value, Scatter) else outermost_reductions([definition.value])
    long = [nodes for nodes in sweeps if max(map(terms, nodes)) >= _LONG_SWEEP]
    reads: dict[Expr, Expr] = {}
    for number, node in enumerate(node for nodes in long[:-1] for node in nodes):
        name = f"{definition.tensor}.sum{number}"
        reads[node] = al.element(name, node.dtype, [al.add(axis) for axis in definition.axes])
        yield Definition(name, definition.axes, node, definition.statements, is_stored=True)
    yield replace(definition, value=al.substitute(definition.value, reads)) if reads else definition
