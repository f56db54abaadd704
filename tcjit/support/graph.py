"""Walking expression graphs without recursion, visiting a shared node once."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Protocol, Self, TypeVar


class Node(Protocol):
    @property
    def operands(self) -> Sequence[Self]: ...


N = TypeVar("N", bound=Node)
T = TypeVar("T")


def walk(roots: Iterable[N], follow: Callable[[N], Sequence[N]] | None = None, known: Container[N] = ()) -> Iterator[N]:
    """Every node under `roots`, operands before their users. `follow` narrows the operands, and `known` are skipped."""
    seen: set[N] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            if operands := follow(node) if follow else node.operands:
                stack.append((node, True))
                stack += [(operand, False) for operand in reversed(operands)]
            else:
                yield node


def fold(root: N, visit: Callable[[N, list[T]], T]) -> T:
    """The value of `root`, where `visit` gives a node's value from those of its operands."""
    values: dict[N, T] = {}
    for node in walk([root]):
        values[node] = visit(node, [values[operand] for operand in node.operands])
    return values[root]
