"""Subscripts as sums of scaled indices and quotients, which can be bounded and inverted symbolically."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tcjit.lang.dtypes import DType
from tcjit.lang.program import Apply, Expr, Index, SizeValue
from tcjit.lang.sizes import SIZE_OPERATIONS, Range, Size
from tcjit.support.forking import cached_property
from tcjit.support.graph import fold

_ZERO, _ONE = Size.of(0), Size.of(1)
_MAX_QUOTIENTS = 100  # macros can double them at every step


@dataclass(frozen=True)
class _Quotient:
    dividend: "Form"
    divisor: Size


_Part = str | _Quotient


@dataclass(frozen=True)
class Form:
    """`offset` plus each part times its coefficient."""

    parts: tuple[tuple[_Part, Size], ...]
    offset: Size

    @staticmethod
    def of(part: _Part) -> "Form":
        return Form(((part, _ONE),), _ZERO)

    @property
    def indices(self) -> set[str]:
        return {index for part, _ in self.parts for index in _indices(part)}

    @cached_property
    def quotients(self) -> int:
        return sum(1 + part.dividend.quotients for part, _ in self.parts if isinstance(part, _Quotient))

    @property
    def size_names(self) -> set[str]:
        names = set(self.offset.names).union(*(coefficient.names for _, coefficient in self.parts))
        quotients = [part for part, _ in self.parts if isinstance(part, _Quotient)]
        return names.union(*(part.divisor.names | part.dividend.size_names for part in quotients))

    def steps(self, index: str) -> Iterator[Size]:
        """All that `index` is multiplied or divided by."""
        for part, coefficient in self.parts:
            if index in _indices(part):
                yield coefficient
                yield from () if isinstance(part, str) else (part.divisor, *part.dividend.steps(index))

    def plus(self, other: "Form") -> "Form":
        parts = dict(self.parts)
        for part, coefficient in other.parts:
            parts[part] = parts.get(part, _ZERO) + coefficient
        return Form(tuple(item for item in parts.items() if item[1] != _ZERO), self.offset + other.offset)

    def times(self, factor: Size) -> "Form":
        parts = tuple((part, coefficient * factor) for part, coefficient in self.parts if factor != _ZERO)
        return Form(parts, self.offset * factor)

    def extremes(self, ranges: Mapping[str, Range]) -> tuple[Size, Size]:
        """The least and the greatest value over the given index ranges."""
        least = greatest = self.offset
        for part, coefficient in self.parts:
            if isinstance(part, str):
                low, high = ranges[part].lo, ranges[part].hi - 1
            else:
                low, high = (end // part.divisor for end in part.dividend.extremes(ranges))
                low, high = _by_sign(part.divisor, (low, high), (high, low))
            low, high = _by_sign(coefficient, (low, high), (high, low))
            least, greatest = least + low * coefficient, greatest + high * coefficient
        return least, greatest

    def solve(self, index: str, least: Size, greatest: Size, ranges: Mapping[str, Range]) -> Range | None:
        """The widest range of `index` that keeps the value within the limits, whatever the other indices are."""
        moving = [item for item in self.parts if index in _indices(item[0])]
        if len(moving) != 1:
            merged = self._as_one_quotient()
            return merged.solve(index, least, greatest, ranges) if merged else None
        part, coefficient = moving[0]
        low, high = Form(tuple(item for item in self.parts if item[0] != part), self.offset).extremes(ranges)
        least, greatest = least - low, greatest - high
        least, greatest = _by_sign(coefficient, (least, greatest), (greatest, least))
        least, greatest = -(-least // coefficient), greatest // coefficient
        if isinstance(part, str):
            return Range(least, greatest + 1)
        first, after = least * part.divisor, (greatest + 1) * part.divisor
        least, greatest = _by_sign(part.divisor, (first, after - 1), (after + 1, first))
        return part.dividend.solve(index, least, greatest, ranges)

    def _as_one_quotient(self) -> "Form | None":
        """Rewrites `i + i / 2` as `(3 * i) / 2`, in which the index appears once."""
        quotients = [(part, factor) for part, factor in self.parts if isinstance(part, _Quotient)]
        if len(quotients) != 1 or quotients[0][1].constant not in (1, -1) or not quotients[0][0].divisor.never_negative:
            return None
        quotient, sign = quotients[0]
        rest = Form(tuple(item for item in self.parts if item[0] != quotient), self.offset)
        dividend = quotient.dividend.plus(rest.times(quotient.divisor * sign))
        return Form.of(_Quotient(dividend, quotient.divisor)).times(sign)


def form_of(expr: Expr) -> Form | None:
    """None if the expression is not monotonic in its indices by construction."""
    form = fold(expr, _visit)
    if form is None or all(len(_directions(form, index)) == 1 for index in form.indices):
        return form
    merged = form._as_one_quotient()
    return merged if merged and all(len(_directions(merged, index)) == 1 for index in merged.indices) else None


def exact_form(expr: Expr, known: dict[Expr, Form | None] | None = None) -> Form | None:
    """It need not be monotonic. There is none for an expression that a narrower type could make wrap."""
    return fold(expr, lambda node, operands: _visit(node, operands) if node.dtype is DType.INT64 else None, known)


def extremes_of(expr: Expr, ranges: Mapping[str, Range]) -> tuple[Size, Size] | None:
    """Bounds that are certain."""
    return form.extremes(ranges) if (form := exact_form(expr)) else None


def direction(form: Form, index: str) -> int | None:
    """1 if the value certainly grows with the index, and -1 if it falls."""
    found = _directions(form, index)
    return next((sign for sign in (1, -1) if found == {sign}), None)


def _directions(form: Form, index: str) -> set[int | Size]:
    """Which ways the parts move as `index` grows: 1, -1, or a size whose sign decides."""
    found: set[int | Size] = set()
    for part, coefficient in form.parts:
        if index in _indices(part):
            scale = coefficient if isinstance(part, str) else coefficient * part.divisor
            for inner in {1} if isinstance(part, str) else _directions(part.dividend, index):
                slope = scale * inner
                found.add(1 if slope.never_negative else -1 if (-slope).never_negative else slope)
    return found


def _visit(node: Expr, operands: list[Form | None]) -> Form | None:
    if isinstance(node, SizeValue):
        return Form((), node.size)
    if isinstance(node, Index):
        return Form.of(node.name)
    forms = [form for form in operands if form is not None]
    if not isinstance(node, Apply) or len(forms) < len(operands):
        return None
    if node.op == "cast":
        return forms[0] if node.dtype in (DType.INT32, DType.INT64) else None
    if not any(form.parts for form in forms):
        operation = _CONSTANT_OPERATIONS.get(node.op)
        return Form((), operation(*(form.offset for form in forms))) if operation else None
    match node.op, forms:
        case "add", [left, right]:
            return left.plus(right)
        case "sub", [left, right]:
            return left.plus(right.times(-_ONE))
        case "neg", [operand]:
            return operand.times(-_ONE)
        case "mul", [operand, Form((), factor)] | [Form((), factor), operand]:
            return operand.times(factor)
        case "div", [operand, Form((), divisor)] if divisor != _ZERO and operand.quotients < _MAX_QUOTIENTS:
            return Form.of(_Quotient(operand, divisor))
    return None


# Conditions on sizes are the sizes 0 and 1.
_CONSTANT_OPERATIONS: dict[str, Callable[..., Size]] = {
    **SIZE_OPERATIONS,
    "lt": lambda a, b: (b - a).is_positive(),
    "le": lambda a, b: (b - a + 1).is_positive(),
    "gt": lambda a, b: (a - b).is_positive(),
    "ge": lambda a, b: (a - b + 1).is_positive(),
    "eq": lambda a, b: _ONE - a.distance(b).is_positive(),
    "ne": lambda a, b: a.distance(b).is_positive(),
    "and": Size.min,
    "or": Size.max,
    "not": lambda a: _ONE - a,
    "select": lambda condition, a, b: b + (a - b) * condition,
}


def _indices(part: _Part) -> set[str]:
    return {part} if isinstance(part, str) else part.dividend.indices


def _by_sign(size: Size, positive: tuple[Size, Size], negative: tuple[Size, Size]) -> tuple[Size, Size]:
    if size.never_negative:
        return positive
    if (-size).never_negative:
        return negative
    flag = size.is_positive()
    return negative[0] + (positive[0] - negative[0]) * flag, negative[1] + (positive[1] - negative[1]) * flag
