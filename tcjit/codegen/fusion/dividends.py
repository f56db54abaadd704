"""Taking a repeated mask off a dividend. A GPU divides 0 on a slow path, even if the quotient is then masked out.

Gradients have these, since each step of the chain rule repeats the guards of the one before.
"""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Op
from tcjit.codegen.translate.definitions import Definition
from tcjit.support.graph import walk


def with_unmasked_dividends(definitions: Sequence[Definition]) -> list[Definition]:
    """Only through products and quotients, so that every addition keeps its operands, and rounds as before."""

    def rule(_: Expr, node: Expr) -> Expr:
        match node:
            case Op(name="select", operands=(test, chosen, other)) if node.dtype.is_float:
                dividends = [x.operands[0] for x in walk([chosen], _factors) if isinstance(x, Op) and x.name == "div"]
                if any(_has_mask(each, test) for each in walk(dividends, _factors)):
                    return al.select(test, _unmasked(chosen, test), other)
        return node

    return [replace(each, value=al.rewrite([each.value], rule)[0]) for each in definitions]


def _factors(node: Expr) -> Sequence[Expr]:
    return node.operands if isinstance(node, Op) and node.name in ("mul", "div", "neg") else ()


def _has_mask(node: Expr, test: Expr) -> bool:
    return isinstance(node, Op) and node.name == "select" and node.operands[0] is test


def _unmasked(value: Expr, test: Expr) -> Expr:
    new: dict[Expr, Expr] = {}
    for node in walk([value], _factors):
        if _factors(node):
            new[node] = al.rebuild(node, [new[each] for each in node.operands])
        else:
            new[node] = node.operands[1] if _has_mask(node, test) else node
    return new[value]
