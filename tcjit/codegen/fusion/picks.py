"""Computing the few elements that are picked from a huge temporary by themselves, so that it need not be stored."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.fusion.inlining import elements, has_range_check, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Scatter
from tcjit.codegen.translate.definitions import Definition

_MAX_SHARE = 1 / 16  # of the temporary's elements


def with_picks(definitions: Sequence[Definition], footprint_bytes: int) -> list[Definition]:
    """A read such as `score(n, label(n))` or `score(i, i)` gets a definition of its own."""
    huge = {
        each.tensor: each
        for each in definitions
        if each.nbytes > footprint_bytes and not (each.is_result or each.is_stored or isinstance(each.value, Scatter))
    }
    pending, done = list(definitions), list[Definition]()
    while pending and huge:
        reader, picks = pending.pop(), dict[Element, Definition]()
        scope = [*reader.axes, *(axis for node in reductions(reader.value) for axis in node.axes)]
        for element in elements(reader.value):
            source, used = huge.get(element.tensor), al.variables([element])
            axes = tuple(axis for axis in dict.fromkeys(scope) if axis in used)
            # A subscript's own range check may stand under a guard, and has to stay there.
            if source and al.points(axes) <= _MAX_SHARE * al.points(source.axes) and not has_range_check(element):
                name, value = f"{source.tensor}.pick{len(done)}_{len(picks)}", source.at(element.operands)
                picks[element] = Definition(name, axes, value, source.statements, is_stored=bool(reductions(value)))
        reads: dict[Expr, Expr] = {old: al.element(new.tensor, old.dtype, new.axes) for old, new in picks.items()}
        done.append(replace(reader, value=al.substitute(reader.value, reads)) if picks else reader)
        pending += picks.values()
    return pending + done[::-1]
