"""The conditions under which a term counts, and the range checks that they make needless."""

from collections.abc import Iterator, Sequence
from math import gcd

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Checked, Const, Expr, Op

_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_LARGEST = 2**31  # below this, neither a difference nor an unsigned comparison wraps


def is_zero(value: Expr) -> bool:
    """A negative zero does not count."""
    while isinstance(value, Op) and value.name == "cast":
        value = value.operands[0]
    return isinstance(value, Const) and value is al.const(0, value.dtype)


def conjuncts(test: Expr, holds: bool = True) -> list[Expr]:
    """All of these are true exactly where `test` is as `holds` says."""
    found, pending = [], [(test, holds)]
    while pending:
        match pending.pop():
            case Op(name="not", operands=(inner,)), wanted:
                pending.append((inner, not wanted))
            case Op(name=name, operands=operands), wanted if name == ("and" if wanted else "or"):
                pending += [(operand, wanted) for operand in reversed(operands)]
            case Op(name=name, operands=(left, right)), False if name in _OPPOSITES and not left.dtype.is_float:
                found.append(al.compare(_OPPOSITES[name], left, right))
            case other, wanted:
                found.append(other if wanted else al.op("not", other))
    return found


def unguarded(term: Expr, idle: Expr | None = None) -> tuple[Expr, list[Expr]]:
    """A value and tests. The term is that value where they all hold, and else `idle`, which by default is 0."""

    def is_idle(value: Expr) -> bool:
        return value is idle if idle else is_zero(value)

    tests: list[Expr] = []
    while isinstance(term, Op) and term.name == "select" and any(map(is_idle, term.operands[1:])):
        test, chosen, other = term.operands
        tests += conjuncts(test, holds=is_idle(other))
        term = chosen if is_idle(other) else other
    return term, tests


def guarded(tests: Sequence[Expr], term: Expr) -> Expr:
    """`term` where all the tests hold, and else 0. One choice takes the place of those around `term`."""
    term, own = unguarded(term)
    tests = [*(each for test in tests for each in conjuncts(test)), *own]
    return al.select(al.FALSE if al.FALSE in tests else al.both(*dict.fromkeys(tests)), term, al.const(0, term.dtype))


def unchecked(*values: Expr) -> list[Expr]:
    """Without any of their range checks."""
    return al.rewrite(values, lambda _, node: node.operands[0] if isinstance(node, Checked) else node)


def without_proved_checks(value: Expr) -> Expr:
    """A read under `i >= 0 && i < N` needs no check of `i`."""
    if not any(isinstance(node, Checked) for node in al.nodes_of(value)):
        return value

    def under(known: Sequence[Expr], arm: Expr) -> Expr:
        def is_proved(test: Expr) -> bool:
            needed = list(_margins(test))
            return bool(needed) and all(any(al.sub(each, fact).lo >= 0 for fact in known) for each in needed)

        def drop(_: Expr, node: Expr) -> Expr:
            if not isinstance(node, Checked):
                return node
            left = (test for test in conjuncts(node.operands[1]) if not is_proved(test))
            return al.checked(node.operands[0], al.both(*left), node.site)

        return al.rewrite([arm], drop)[0]

    def rule(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Op) or node.name != "select":
            return node
        test, chosen, other = node.operands
        arms = (
            under([al.ZERO, *(margin for each in conjuncts(test, holds) for margin in _margins(each))], arm)
            for arm, holds in ((chosen, True), (other, False))
        )
        return al.select(test, *arms)

    return al.rewrite([value], rule)[0]


def _margins(test: Expr) -> Iterator[Expr]:
    """All of these are at least 0 exactly where a comparison of indices holds. Other tests have none."""
    if not isinstance(test, Op) or test.name not in ("lt", "le", "gt", "ge"):
        return
    smaller, larger = test.operands if test.name in ("lt", "le") else test.operands[::-1]
    is_unsigned = smaller.dtype.is_unsigned and smaller.dtype.bits >= 32  # as `inside` writes it
    if is_unsigned:
        smaller, larger = (_signed(each) for each in (smaller, larger))
    if any(each.dtype is not INDEX or max(-each.lo, each.hi) >= _LARGEST for each in (smaller, larger)):
        return
    if is_unsigned and larger.lo < 0:
        return
    for margin in (al.add(al.sub(larger, smaller), -(test.name in ("lt", "gt"))), *[smaller] * is_unsigned):
        yield al.quotient(margin, gcd(*al.terms_of(margin)[0].values()) or 1)


def _signed(value: Expr) -> Expr:
    if isinstance(value, Const):
        return al.const(value.value)
    return value.operands[0] if isinstance(value, Op) and value.name == "cast" else value
