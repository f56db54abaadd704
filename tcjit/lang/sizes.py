"""Exact integer expressions in a program's sizes."""

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, TypeVar

from tcjit.errors import ProgramError
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk

T = TypeVar("T")

LONGEST = 2**31 - 1

LONGEST_TEXT = 100_000

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class _Opaque:
    """An operation that a polynomial cannot express. Its text identifies it, so comparing never walks its sides."""

    operation: str = field(compare=False, repr=False)
    left: "Size" = field(compare=False, repr=False)
    right: "Size" = field(compare=False, repr=False)
    _text: str = field(init=False)
    names: frozenset[str] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.operation in ("min", "max"):
            text = f"{self.operation}({self.left}, {self.right})"
        else:
            left, right = (f"({side})" if " " in side else side for side in map(str, (self.left, self.right)))
            text = f"({left} {'/' if self.operation == 'div' else '%'} {right})"
        if len(text) > LONGEST_TEXT:  # it can double with every macro or statement
            text = f"<{self.operation} {hashlib.sha256(text.encode()).hexdigest()[:32]}>"
        object.__setattr__(self, "_text", text)
        object.__setattr__(self, "names", self.left.names | self.right.names)

    @property
    def operands(self) -> list["_Opaque"]:
        return self.left._outermost + self.right._outermost

    def __str__(self) -> str:
        return self._text


class Signed(str):
    """The name of an integer input that acts as a size. Unlike a length, it may be negative."""


_Monomial = tuple[str | _Opaque, ...]
Memo = dict[_Opaque, T]  # each size of a long chain contains those before it, so their values are worth keeping


class FixedSizes(dict[str, int]):
    """Values that never change, so `Size.evaluate` keeps what it has worked out from them."""

    @cached_property
    def worked_out(self) -> dict[Any, int]:
        return dict(self)


@dataclass(frozen=True)
class Size:
    """A polynomial in size names, kept in a normal form so that equal sizes compare equal."""

    terms: tuple[tuple[_Monomial, int], ...] = ()

    @staticmethod
    def of(value: "Size | int | str") -> "Size":
        if isinstance(value, Size):
            return value
        return _collect({(value,): 1} if isinstance(value, str) else {(): value})

    @property
    def constant(self) -> int | None:
        if any(monomial for monomial, _ in self.terms):
            return None
        return sum(coefficient for _, coefficient in self.terms)

    @property
    def name(self) -> str | None:
        """If it is just one length, and no integer input."""
        match self.terms:
            case [((str() as name,), 1)] if not isinstance(name, Signed):
                return name
        return None

    @property
    def never_negative(self) -> bool:
        """True only if that is certain, given that no length is negative."""
        if all(c > 0 and all(type(factor) is str for factor in monomial) for monomial, c in self.terms):
            return True
        # a / c - b / c + k, which pooling leaves behind, is not negative if a + k * c - b is not.
        match [(*monomial, coefficient) for monomial, coefficient in self.terms if monomial]:
            case [(_Opaque("div", a, c), 1), (_Opaque("div", b, d), -1)] if c == d and (c.constant or 0) > 0:
                return (a - b + c * dict(self.terms).get((), 0)).never_negative
        return False

    @cached_property
    def _outermost(self) -> list[_Opaque]:
        return [factor for monomial, _ in self.terms for factor in monomial if isinstance(factor, _Opaque)]

    @cached_property
    def _opaques(self) -> list[_Opaque]:
        """Each once, however often it is used, and the innermost first."""
        return list(walk(self._outermost))

    @cached_property
    def names(self) -> frozenset[str]:
        own = frozenset(factor for monomial, _ in self.terms for factor in monomial if isinstance(factor, str))
        return own.union(*(each.names for each in self._outermost))

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        if not self._outermost:
            return self._total(sizes)
        values: dict[Any, int]
        if isinstance(sizes, FixedSizes):
            values, needed = sizes.worked_out, list(walk(self._outermost, known=sizes.worked_out))
        else:  # a dynamic call comes here at each new length, so it takes the cached order
            values, needed = dict(sizes), self._opaques
        for each in needed:
            values[each] = _OPERATIONS[each.operation](each.left._total(values), each.right._total(values))
        return self._total(values)

    def _total(self, values: Mapping[Any, int]) -> int:
        total = 0
        for monomial, term in self.terms:
            for factor in monomial:
                term *= values[factor]
            total += term
        return total

    def fold(self, leaf: Callable[[str | int], T], apply: Callable[[str, T, T], T], memo: Memo[T] | None = None) -> T:
        """The same expression in another algebra, whose operations are add, mul, div, mod, min and max."""
        values: Memo[T] = {} if memo is None else memo

        def value(factor: str | _Opaque) -> T:
            return leaf(factor) if isinstance(factor, str) else values[factor]

        def total(size: Size) -> T:
            products = (reduce(partial(apply, "mul"), map(value, each), leaf(scale)) for each, scale in size.terms)
            return reduce(partial(apply, "add"), products, leaf(0))

        for each in walk(self._outermost, known=values):
            values[each] = apply(each.operation, total(each.left), total(each.right))
        return total(self)

    def substitute(self, values: Mapping[str, "Size | int"], memo: "Memo[Size] | None" = None) -> "Size":
        return self.fold(
            lambda leaf: Size.of(values.get(leaf, leaf) if isinstance(leaf, str) else leaf),
            lambda operation, left, right: SIZE_OPERATIONS[operation](left, right),
            memo,
        )

    def __add__(self, other: "Size | int") -> "Size":
        total = Counter(dict(self.terms))
        total.update(dict(Size.of(other).terms))
        return _collect(total)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size | int") -> "Size":
        return self + -Size.of(other)

    def __mul__(self, other: "Size | int") -> "Size":
        total: Counter[_Monomial] = Counter()
        for left, a in self.terms:
            for right, b in Size.of(other).terms:
                total[tuple(sorted(left + right, key=str))] += a * b
        return _collect(total)

    def __floordiv__(self, other: "Size | int") -> "Size":
        divisor = Size.of(other).constant
        if divisor and all(coefficient % divisor == 0 for monomial, coefficient in self.terms if monomial):
            return _collect({monomial: coefficient // divisor for monomial, coefficient in self.terms})
        return self._opaque("div", Size.of(other))

    def __mod__(self, other: "Size | int") -> "Size":
        return self._opaque("mod", Size.of(other))

    def min(self, other: "Size | int") -> "Size":
        return self._extreme("min", Size.of(other))

    def max(self, other: "Size | int") -> "Size":
        return self._extreme("max", Size.of(other))

    def distance(self, other: "Size") -> "Size":
        return (self - other).max(other - self)

    def is_positive(self) -> "Size":
        """1 where this size is above zero, and 0 elsewhere."""
        return self.max(0).min(1)

    def _extreme(self, operation: str, other: "Size") -> "Size":
        for smaller, larger in ((self, other), (other, self)):
            if (larger - smaller).never_negative:
                return smaller if operation == "min" else larger
        # What both sides share comes out in front, or it would double with every statement of a long chain.
        shared = Size(tuple(t for t in self.terms if t in other.terms and any(isinstance(f, _Opaque) for f in t[0])))
        return shared + (self - shared)._opaque(operation, other - shared)

    def _opaque(self, operation: str, other: "Size") -> "Size":
        if self.constant is not None and other.constant is not None:
            return Size.of(_OPERATIONS[operation](self.constant, other.constant))
        return _collect({(_Opaque(operation, self, other),): 1})

    def as_source(self) -> str:
        """Text that parses back to this size. `str` abbreviates one that is too long."""
        if "<" in (text := str(self)):
            raise ProgramError(f"a size expands to more than {LONGEST_TEXT} characters, too many to write out")
        return text

    def __str__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = monomial if monomial and abs(coefficient) == 1 else (abs(coefficient), *monomial)
            text += (" - " if coefficient < 0 else " + ") + " * ".join(map(str, factors))
        return text[3:] if text.startswith(" +") else "-" + text[3:] if text else "0"


SIZE_OPERATIONS: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
    "min": Size.min,
    "max": Size.max,
    "abs": lambda size: size.max(-size),
}


def _collect(terms: Mapping[_Monomial, int]) -> Size:
    kept = [(monomial, coefficient) for monomial, coefficient in terms.items() if coefficient]
    return Size(tuple(sorted(kept, key=lambda term: (not term[0], term[1] < 0, list(map(str, term[0]))))))


@dataclass(frozen=True)
class Range:
    """The integers from `lo` up to, but not including, `hi`."""

    lo: Size
    hi: Size

    @property
    def length(self) -> Size:
        return self.hi - self.lo

    def intersect(self, other: "Range") -> "Range":
        return Range(self.lo.max(other.lo), self.hi.min(other.hi))

    def evaluate(self, sizes: Mapping[str, int]) -> range:
        return range(self.lo.evaluate(sizes), self.hi.evaluate(sizes))

    def __str__(self) -> str:
        return str(self.hi) if self.lo.constant == 0 else f"{self.lo}:{self.hi}"
