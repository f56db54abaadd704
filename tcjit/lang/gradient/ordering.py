"""An order of steps that fuses well, since the compiler joins only neighbours."""

from collections import Counter
from collections.abc import Sequence

from tcjit.lang.gradient.steps import Step, StepList
from tcjit.support.graph import walk


class _Vertex:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.operands: list[_Vertex] = []


def in_order(builder: StepList, results: Sequence[str]) -> list[Step]:
    """First the results that carry on along the rows that most steps share, then those that sum over the rows."""
    nodes = {step.name: _Vertex(step) for step in builder.needed_for(results)}
    for node in nodes.values():
        sources = set(node.step.sources)
        node.operands = [other for name, other in nodes.items() if name in sources]
    rows = Counter(_box(node.step)[:1] for name, node in nodes.items() if name not in results)
    roots = sorted((nodes[name] for name in results), key=lambda node: -rows[_box(node.step)[:1]])
    waiting = list(walk(roots))
    done: dict[_Vertex, None] = {}
    for node in waiting:
        done[node] = None
        if node.step.reducer and not node.step.start:  # reductions over the same points can share a sweep
            alike = [other for other in waiting if _sweep(other.step) == _sweep(node.step) and other not in done]
            ready = done.keys() - {node}
            done.update(dict.fromkeys(other for other in alike if ready.issuperset(other.operands)))
    return [node.step for node in done]


def _box(step: Step) -> tuple[object, ...]:
    return tuple(step.axes.values())


def _sweep(step: Step) -> tuple[object, ...]:
    return _box(step), tuple(step.reduced.values()), bool(step.start)
