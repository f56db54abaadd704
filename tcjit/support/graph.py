"""Walking expression graphs without recursion, visiting a shared node once."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar, overload


class Node(Protocol):
    @property
    def operands(self) -> Sequence[Self]: ...


N = TypeVar("N", bound=Node)
T = TypeVar("T")


@overload
def walk(roots: Iterable[N], follow: None = None, known: Container[N] = ()) -> Iterator[N]: ...
@overload
def walk(roots: Iterable[T], follow: Callable[[T], Sequence[T]], known: Container[T] = ()) -> Iterator[T]: ...
def walk(roots: Iterable[Any], follow: Any = None, known: Container[Any] = ()) -> Iterator[Any]:
    """Every node under `roots`, operands before their users. `follow` narrows the operands, and `known` are skipped."""
    seen: set[Any] = set()
    stack, siblings = list[tuple[Any, Iterator[Any]]](), iter(list(roots))
    while True:
        for node in siblings:
            if node not in seen and node not in known:
                seen.add(node)
                if operands := follow(node) if follow else node.operands:
                    stack.append((node, siblings))
                    siblings = iter(operands)
                    break
                yield node
        else:
            if not stack:
                return
            node, siblings = stack.pop()
            yield node


def fold(root: N, visit: Callable[[N, list[T]], T], values: dict[N, T] | None = None) -> T:
    """The value of `root`, where `visit` gives a node's value from those of its operands.

    Folds that share their `values` visit each node once between them.
    """
    values = {} if values is None else values
    for node in walk([root], known=values):
        values[node] = visit(node, [values[operand] for operand in node.operands])
    return values[root]
