"""Complex expressions in terms of real ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tcjit.lang.dtypes import DType
from tcjit.lang.loops import index
from tcjit.lang.program import Apply, Expr, Literal, Pad, Read, cast, reads_in
from tcjit.support.graph import fold

PART = "part.of"  # the index of a complex tensor's last dimension; a name in a program has no dot


@dataclass(frozen=True)
class Pair:
    """`part` is the one of the two that the index PART selects. A real number has no `im`, so inf * 0 cannot arise."""

    re: Expr
    im: Expr | None
    part: Expr

    @staticmethod
    def of(re: Expr, im: Expr | None) -> "Pair":
        return Pair(re, im, at_zero(PART, re, im or number(0, re)))

    @property
    def imag(self) -> Expr:
        return self.im or number(0, self.re)

    @property
    def forms(self) -> tuple[Expr, Expr, Expr]:
        return self.re, self.imag, self.part


def op(name: str, *operands: Expr) -> Expr:
    return Apply(operands[-1].dtype, operands, name)


def test(name: str, *operands: Expr) -> Expr:
    return Apply(DType.BOOL, operands, name)


def number(value: float, like: Expr) -> Expr:
    return Literal(like.dtype, (), float(value))


def at_zero(name: str, first: Expr, second: Expr) -> Expr:
    return op("select", test("eq", index(name), Literal(DType.INT64, (), 0)), first, second)


def _is_zero(value: Expr) -> Expr:
    return test("eq", value, number(0, value))


def _partwise(function: Callable[..., Expr], *pairs: Pair) -> Pair:
    re, im, part = map(function, *(each.forms for each in pairs))
    return Pair(re, im, part) if any(each.im for each in pairs) else Pair.of(re, None)


def as_real(root: Expr) -> Expr:
    """Of a complex expression, the part that PART selects."""
    return found.part if isinstance(found := lowered(root), Pair) else found


def lowered(root: Expr) -> Expr | Pair:
    return fold(root, _visit)


def _visit(node: Expr, operands: list[Expr | Pair]) -> Expr | Pair:
    pairs = [each for each in operands if isinstance(each, Pair)]
    reals = [each for each in operands if not isinstance(each, Pair)]
    if not pairs and not node.dtype.is_complex:
        return node if tuple(reals) == node.operands else _rebuilt(node, reals)
    real = node.dtype.part
    match node:
        case Literal():
            return Pair.of(replace(node, dtype=real), None)
        case Read():
            lasts = Literal(DType.INT64, (), 0), Literal(DType.INT64, (), 1), index(PART)
            re, im, part = (replace(node, dtype=real, operands=(*reals, last)) for last in lasts)
            return Pair(re, im, part)
        case Pad():
            return _partwise(lambda *arms: _rebuilt(replace(node, dtype=real), arms), *pairs)
        case Apply(op="complex"):
            return Pair.of(*reals)
        case Apply(op="cast") if reals:
            return Pair.of(cast(reals[0], real), None)
        case Apply(op="cast"):
            return _partwise(lambda value: cast(value, real), *pairs)
        case Apply(op="select" | "add" | "sub" | "neg"):
            return _partwise(lambda *values: op(node.op, *reals, *values), *pairs)
    assert isinstance(node, Apply)
    return _OPERATIONS[node.op](*pairs)


def _rebuilt(node: Expr, operands: Sequence[Expr]) -> Expr:
    node = replace(node, operands=tuple(operands))
    return replace(node, read=reads_in(operands[:1])[-1]) if isinstance(node, Pad) else node


def product(a: Pair, b: Pair) -> Pair:
    if not b.im:
        return _partwise(lambda value: op("mul", value, b.re), a)
    if not a.im:
        return _partwise(lambda value: op("mul", a.re, value), b)
    re = op("sub", op("mul", a.re, b.re), op("mul", a.im, b.im))
    return Pair.of(re, op("add", op("mul", a.re, b.im), op("mul", a.im, b.re)))


def _quotient(a: Pair, b: Pair) -> Pair:
    """Smith's method, which squares nothing that could overflow."""
    if not b.im:
        return _partwise(lambda value: op("div", value, b.re), a)
    is_flat = test("ge", op("fabs", b.re), op("fabs", b.im))
    large, small = op("select", is_flat, b.re, b.im), op("select", is_flat, b.im, b.re)
    ratio = op("select", _is_zero(large), small, op("div", small, large))
    divisor = op("add", large, op("mul", small, ratio))
    first, second = op("select", is_flat, a.re, a.imag), op("select", is_flat, a.imag, a.re)
    across = op("sub", second, op("mul", first, ratio))
    re, im = op("add", first, op("mul", second, ratio)), op("select", is_flat, across, op("neg", across))
    return Pair.of(op("div", re, divisor), op("div", im, divisor))


def _modulus(z: Pair) -> Expr:
    """At 0, the gradient is 0."""
    return op("select", test("and", _is_zero(z.re), _is_zero(z.imag)), number(0, z.re), op("hypot", z.re, z.imag))


def _exp(z: Pair) -> Pair:
    length = op("exp", z.re)
    if not z.im:
        return Pair.of(length, None)
    is_real_infinity = test("and", _is_zero(z.im), test("eq", length, number(float("inf"), length)))
    im = op("select", is_real_infinity, z.im, op("mul", length, op("sin", z.im)))
    return Pair.of(op("mul", length, op("cos", z.im)), im)


def _sqrt(z: Pair) -> Pair:
    """The larger part comes from a sum with no cancellation, and the other from that. The cut has two sides."""
    half, is_right = number(0.5, z.re), test("ge", z.re, number(0, z.re))
    width = op("select", is_right, z.re, op("neg", z.re))
    large = op("sqrt", op("add", op("mul", half, width), op("mul", half, op("hypot", z.re, z.imag))))
    small = op("select", _is_zero(large), z.imag, op("div", op("mul", half, z.imag), large))
    sign = op("copysign", number(1, z.re), z.imag)
    re, im = op("mul", sign, small), op("mul", sign, large)
    return Pair.of(op("select", is_right, large, re), op("select", is_right, small, im))


def _conj(z: Pair) -> Pair:
    return Pair(z.re, op("neg", z.im), at_zero(PART, z.part, op("neg", z.part))) if z.im else z


_OPERATIONS: dict[str, Callable[..., Expr | Pair]] = {
    "mul": product,
    "div": _quotient,
    "eq": lambda a, b: test("and", test("eq", a.re, b.re), test("eq", a.imag, b.imag)),
    "ne": lambda a, b: test("or", test("ne", a.re, b.re), test("ne", a.imag, b.imag)),
    "real": lambda z: z.re,
    "imag": lambda z: z.imag,
    "conj": _conj,
    "abs": _modulus,
    "exp": _exp,
    "log": lambda z: Pair.of(op("log", op("hypot", z.re, z.imag)), op("atan2", z.imag, z.re)),
    "sqrt": _sqrt,
}
