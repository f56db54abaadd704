"""The expressions that differentiation works on. Equal terms are one object, and every conversion is explicit."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tcjit.lang import numerics
from tcjit.lang.dtypes import DType
from tcjit.lang.program import COMPARISONS
from tcjit.lang.sizes import SIZE_OPERATIONS, Range, Size
from tcjit.support.graph import fold, walk


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is an operation of `Apply`, or else one of these, with its `label`:

    number (a float), size (a Size), index (its name), read (the tensor; the operands are the subscripts),
    and pad (a read with one more operand, which is its value out of range).
    `between` tests that its first operand lies in the ragged range that the other two bound.
    """

    op: str
    dtype: DType
    operands: tuple["Term", ...]
    label: Any
    indices: frozenset[str]
    order: int  # the same in every process and under any index names, so that sorted terms print alike

    @property
    def is_access(self) -> bool:
        return self.op in ("read", "pad")

    @property
    def subscripts(self) -> tuple["Term", ...]:
        return self.operands[:-1] if self.op == "pad" else self.operands

    def equals(self, value: int) -> bool:
        return bool(self.label.constant == value if self.op == "size" else self.op == "number" and self.label == value)


_interned: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()


def make(op: str, dtype: DType, operands: Iterable[Term] = (), label: Any = None) -> Term:
    operands = tuple(operands)
    indices = frozenset([label] if op == "index" else ()).union(*(each.indices for each in operands))
    order = zlib.crc32(f"{op} {'' if op == 'index' else label} {[each.order for each in operands]}".encode())
    # The text tells -0.0 from 0.0, and the label a scalar input from a length of the same name.
    key = op, dtype, operands, str(label), label.never_negative if op == "size" else None
    return _interned.setdefault(key, Term(op, dtype, operands, label, indices, order))


def size(value: Size | int) -> Term:
    return make("size", DType.INT64, label=Size.of(value))


def index(name: str) -> Term:
    return make("index", DType.INT64, label=name)


def number(value: int | float, dtype: DType) -> Term:
    if not dtype.is_float:
        return cast(size(DType.INT64.wrap(int(value))), dtype)
    return make("number", dtype, label=float(numerics.cast(np.array(float(value)), dtype)))


def cast(value: Term, dtype: DType) -> Term:
    if value.dtype is dtype:
        return value
    if dtype.is_float and not dtype.is_narrow:
        if value.op == "number" or (value.op == "size" and value.label.constant is not None):
            return number(value.label if value.op == "number" else value.label.constant, dtype)
        if value.op == "select" and all(arm.op == "number" for arm in value.operands[1:]):
            return select(value.operands[0], *(cast(arm, dtype) for arm in value.operands[1:]))
    if dtype.is_float and value.op == "cast" and value.operands[0].dtype is dtype and value.dtype.bits > dtype.bits:
        return value.operands[0] if value.dtype.is_float else make("cast", dtype, [value])
    return make("cast", dtype, [value])


def uncast(value: Term) -> Term:
    while value.op == "cast":
        value = value.operands[0]
    return value


def apply(op: str, *operands: Term) -> Term:
    """Simplifies only where no value could tell."""
    first, last = operands[0], operands[-1]
    if op in SIZE_OPERATIONS and all(each.op == "size" for each in operands):
        return size(SIZE_OPERATIONS[op](*(each.label for each in operands)))
    if op == "neg" and first.op in ("neg", "number"):
        return first.operands[0] if first.op == "neg" else number(-first.label, first.dtype)
    if (op == "mul" or (op == "div" and last.dtype.is_float)) and last.equals(1):
        return first
    if op == "mul" and first.equals(1):
        return last
    if op in ("add", "sub") and last.op == "size" and last.equals(0):
        return first
    if op == "add" and first.op == "size" and first.equals(0):
        return last
    if op == "add" and last.op == "neg":
        return apply("sub", first, last.operands[0])
    if op in ("add", "sub") and last.op == "size" and (-last.label).never_negative:
        return apply("sub" if op == "add" else "add", first, size(-last.label))
    return make(op, DType.BOOL if op in COMPARISONS else last.dtype, operands)


def same_operation(op: str, dtype: DType, operands: Sequence[Term]) -> Term:
    """An operation whose type is known, on any operands."""
    if op == "cast":
        return cast(operands[0], dtype)
    return apply(op, *operands) if op in COMPARISONS or dtype is operands[-1].dtype else make(op, dtype, operands)


def select(condition: Term | None, chosen: Term, other: Term) -> Term:
    """Here and below, a condition of None always holds."""
    return chosen if condition is None else make("select", chosen.dtype, [condition, chosen, other])


def masked(condition: Term | None, value: Term) -> Term:
    return select(condition, value, number(0, value.dtype))


def both(*conditions: Term | None) -> Term | None:
    """Each is evaluated only where those before it hold."""
    parts = list(dict.fromkeys(part for each in conditions for part in conjuncts(each)))
    return reduce(lambda a, b: apply("and", a, b), parts) if parts else None


def conjuncts(condition: Term | None) -> list[Term]:
    nodes = walk(filter(None, [condition]), lambda node: node.operands if node.op == "and" else ())
    return [node for node in nodes if node.op != "and"]


def ragged_indices(condition: Term | None) -> frozenset[str]:
    """Those that take part in its ragged ranges."""
    return frozenset[str]().union(*(each.indices for each in conjuncts(condition) if each.op == "between"))


def either(*conditions: Term | None) -> Term | None:
    parts = [each for each in dict.fromkeys(conditions) if each]
    shared = [test for test in conjuncts(conditions[0]) if all(test in conjuncts(each) for each in conditions)]
    if ragged_indices(common := both(*shared)):  # a range has to stay in sight, so that the work can follow it
        return both(common, either(*(both(*(x for x in conjuncts(each) if x not in shared)) for each in parts)))
    if None in conditions or any(each.op == "not" and each.operands[0] in parts for each in parts):
        return None
    return reduce(lambda a, b: apply("or", a, b), parts)


def within(position: Term, valid: Range, known: tuple[Size, Size] | None = None) -> Term | None:
    """`known` has the least and the greatest value that the position can have."""
    return both(
        None if known and (known[0] - valid.lo).never_negative else apply("ge", position, size(valid.lo)),
        None if known and (valid.hi - 1 - known[1]).never_negative else apply("lt", position, size(valid.hi)),
    )


def rewrite(root: Term, rule: Callable[[Term], Term | None]) -> Term:
    """Replaces each node for which `rule` has a term."""

    def visit(node: Term, operands: list[Term]) -> Term:
        if found := rule(node):
            return found
        if tuple(operands) == node.operands:
            return node
        if node.is_access:
            return make(node.op, node.dtype, operands, node.label)
        return same_operation(node.op, node.dtype, operands)

    return fold(root, visit)


def substitute(root: Term, values: Mapping[str, Term]) -> Term:
    return rewrite(root, lambda node: values.get(node.label) if node.op == "index" else None)


def rename(root: Term, names: Mapping[str, str]) -> Term:
    return substitute(root, {old: index(new) for old, new in names.items()})


def accesses(roots: Iterable[Term]) -> list[Term]:
    return [node for node in walk(roots) if node.is_access]


def is_plain(value: Term) -> bool:
    """Whether it takes no arithmetic, beyond its subscripts and conditions."""
    nodes = walk([value], lambda node: () if node.is_access else node.operands[node.op == "select" :])
    return all(node.is_access or node.op in ("number", "size", "cast", "neg", "select") for node in nodes)


@dataclass(frozen=True)
class Factored:
    """A term taken apart at its multiplications, divisions and signs."""

    dtype: DType
    factors: tuple[Term, ...] = ()
    divisors: tuple[Term, ...] = ()
    is_negative: bool = False

    @staticmethod
    def of(value: Term, most: int = 32) -> "Factored":
        """Stops at `most` parts, since repeated squaring would give exponentially many."""
        parts: tuple[list[Term], list[Term]] = [], []
        pending, is_negative = [(value, False)], False
        while pending:
            node, divides = pending.pop()
            if node.op == "neg":
                pending.append((node.operands[0], divides))
                is_negative = not is_negative
            elif node.op in ("mul", "div") and len(pending) + sum(map(len, parts)) < most:
                pending += [(node.operands[1], divides != (node.op == "div")), (node.operands[0], divides)]
            elif not node.equals(1):
                parts[divides].append(node)
        return Factored(value.dtype, tuple(parts[0]), tuple(parts[1]), is_negative)

    def split(self, indices: Iterable[str]) -> tuple["Factored", "Factored"]:
        """The parts that depend on any of the indices, and the others, which keep the sign."""
        names = frozenset(indices)

        def part(depends: bool, is_negative: bool) -> Factored:
            kept = {each for each in self.parts if bool(each.indices & names) is depends}
            factors, divisors = (tuple(filter(kept.__contains__, side)) for side in (self.factors, self.divisors))
            return Factored(self.dtype, factors, divisors, is_negative)

        return part(True, False), part(False, self.is_negative)

    @property
    def parts(self) -> tuple[Term, ...]:
        return self.factors + self.divisors

    def times(self, *factors: Term) -> "Factored":
        return Factored(self.dtype, (*factors, *self.factors), self.divisors, self.is_negative)

    @property
    def term(self) -> Term:
        """The same term for any order of the parts."""
        factors, divisors = (
            sorted(side, key=lambda each: (each.op != "number", -len(each.indices), each.order))
            for side in (self.factors, self.divisors)
        )
        first, *others = factors or [number(1, self.dtype)]
        value = reduce(lambda a, b: apply("mul", a, b), others, apply("neg", first) if self.is_negative else first)
        return reduce(lambda a, b: apply("div", a, b), divisors, value)
