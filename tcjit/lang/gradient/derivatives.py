"""The derivative of each operation, and the chain rule within one expression."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from tcjit.lang.check.function import InputType, check
from tcjit.lang.dtypes import DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.forward import as_term
from tcjit.lang.gradient.steps import StepList
from tcjit.lang.gradient.terms import Term
from tcjit.lang.parser import parse_short_form
from tcjit.lang.source import Source
from tcjit.support.graph import walk

_PI, _LN2, _LN10 = math.pi, math.log(2), math.log(10)
_ERF = 2 / math.sqrt(math.pi)  # its slope at 0
_NORMAL = 1 / math.sqrt(2 * math.pi)

# No built-in gives the digamma function. This reflects x, steps up by 8, and sums the asymptotic series there.
_DIGAMMA = (
    "(log(u) - 0.5 / u - v * (1.0 / 12 - v * (1.0 / 120 - v * (1.0 / 252 - v * (1.0 / 240 - v * (1.0 / 132"
    " - v * (691.0 / 32760 - v / 12))))))"
    + "".join(f" - 1 / (t + {step})" for step in range(8))
    + f" - (x < 0.5 ? {_PI} * cospi(x) / sinpi(x) : 0)) where t = x < 0.5 ? 1 - x : x, u = t + 8, v = 1 / (u * u)"
)


def _extreme(wins: str, passes_nan: bool) -> tuple[str, ...]:
    """The gradient goes to the operand that is returned, and a tie shares it."""
    rule = "{0} {wins} {1}" + (" || {1} != {1}" if passes_nan else "") + " ? g : x == y ? 0.5 * g : 0"
    return rule.format("x", "y", wins=wins), rule.format("y", "x", wins=wins)


# What each of the operands x, y, z and w gets, if the result is r and has the gradient g. "" stands for nothing.
_RULES: dict[str, tuple[str, ...]] = {
    "add": ("g", "g"),
    "sub": ("g", "-g"),
    "neg": ("-g",),
    "mul": ("g * y", "g * x"),
    "fma": ("g * y", "g * x", "g"),
    **dict.fromkeys(["div", "fdivide"], ("g / y", "-g * (x / y) / y")),
    **dict.fromkeys(["mod", "fmod", "remainder"], ("g", "-g * round((x - r) / y)")),
    **dict.fromkeys(["abs", "fabs"], ("x > 0 ? g : x < 0 ? -g : 0",)),
    **dict.fromkeys(["bitcast", "ceil", "floor", "logb", "rint", "round", "trunc"], ("",)),
    "max": _extreme(">", passes_nan=False),
    "min": _extreme("<", passes_nan=False),
    "fmax": _extreme(">", passes_nan=True),
    "fmin": _extreme("<", passes_nan=True),
    "relu": ("x > 0 ? g : 0",),
    "fdim": ("x > y ? g : 0", "x > y ? -g : 0"),
    "copysign": ("x == 0 ? 0 : r == x ? g : -g", ""),
    "nextafter": ("g", ""),
    "pow": ("y == 0 ? 0 : g * y * pow(x, y - 1)", "x == 0 && y >= 0 ? 0 : g * r * log(x)"),
    "sqrt": ("0.5 * g / r",),
    "rsqrt": ("-0.5 * g * r / x",),
    "cbrt": ("g / (3 * r * r)",),
    "rcbrt": ("-g * r / (3 * x)",),
    **{
        name: tuple(f"r == 0 ? 0 : g * ({operand} / r)" for operand in "xyzw"[:count])
        for count, name in enumerate(["hypot", "norm3d", "norm4d"], start=2)
    },
    **{
        name: tuple(f"-g * ({operand} * r) * r * r" for operand in "xyzw"[:count])
        for count, name in enumerate(["rhypot", "rnorm3d", "rnorm4d"], start=2)
    },
    "exp": ("g * r",),
    "exp2": (f"{_LN2} * g * r",),
    "exp10": (f"{_LN10} * g * r",),
    "expm1": ("g * exp(x)",),
    "log": ("g / x",),
    "log2": (f"g / ({_LN2} * x)",),
    "log10": (f"g / ({_LN10} * x)",),
    "log1p": ("g / (1 + x)",),
    "sigmoid": ("g * r * (1 - r)",),
    "sin": ("g * cos(x)",),
    "cos": ("-g * sin(x)",),
    "tan": ("g * (1 + r * r)",),
    "sinpi": (f"{_PI} * g * cospi(x)",),
    "cospi": (f"-{_PI} * g * sinpi(x)",),
    "asin": ("g * rsqrt((1 - x) * (1 + x))",),
    "acos": ("-g * rsqrt((1 - x) * (1 + x))",),
    "atan": ("g / (1 + x * x)",),
    "atan2": ("g * (y / hypot(x, y)) / hypot(x, y)", "-g * (x / hypot(x, y)) / hypot(x, y)"),
    "sinh": ("g * cosh(x)",),
    "cosh": ("g * sinh(x)",),
    "tanh": ("g * (1 - r * r)",),
    "asinh": ("g * rhypot(x, 1)",),
    "acosh": ("g * rsqrt(x - 1) * rsqrt(x + 1)",),
    "atanh": ("g / ((1 - x) * (1 + x))",),
    "erf": (f"{_ERF} * g * exp(-x * x)",),
    "erfc": (f"-{_ERF} * g * exp(-x * x)",),
    "erfcx": (f"g * (2 * x * r - {_ERF})",),
    "erfinv": (f"{1 / _ERF} * g * exp(r * r)",),
    "erfcinv": (f"-{1 / _ERF} * g * exp(r * r)",),
    "normcdf": (f"{_NORMAL} * g * exp(-0.5 * x * x)",),
    "normcdfinv": (f"{1 / _NORMAL} * g * exp(0.5 * r * r)",),
    "lgamma": (f"g * {_DIGAMMA}",),
    "tgamma": (f"g * r * {_DIGAMMA}",),
    "j0": ("-g * j1(x)",),
    "j1": ("g * (j0(x) - (x == 0 ? 0.5 : r / x))",),
    "y0": ("-g * y1(x)",),
    "y1": ("g * (y0(x) - r / x)",),
    "cyl_bessel_i0": ("g * cyl_bessel_i1(x)",),
    "cyl_bessel_i1": ("g * (cyl_bessel_i0(x) - (x == 0 ? 0.5 : r / x))",),
}


@cache
def _template(text: str, dtype: DType) -> Term:
    function = parse_short_form(Source(f"slope = {text}", "<derivative>"), "derivative", list("grxyzw"), None)
    return as_term(check(function, [InputType(dtype, 0)] * 6).statements[0].value)


def _rule(node: Term, position: int) -> str:
    """Constants allow simpler rules."""
    other = node.operands[position - 1]
    if node.op == "pow" and position == 0 and other.op == "number":
        return {0: "", 1: "g", 2: "2 * g * x"}.get(other.label, f"g * y * pow(x, {other.label - 1})")
    if node.op in ("fmax", "fmin") and other.op == "number" and not math.isnan(other.label):
        return _RULES[node.op[1:]][position]
    return _RULES[node.op][position]


@dataclass(frozen=True)
class Flow:
    """A gradient that is `value` where `guard` holds. Elsewhere it is exactly 0, and `value` is not evaluated."""

    value: Term
    guard: Term | None = None

    @property
    def term(self) -> Term:
        return terms.masked(self.guard, self.value)

    def where(self, condition: Term | None) -> "Flow":
        return Flow(self.value, terms.both(self.guard, condition))


def joined(flows: Sequence[Flow]) -> Flow:
    if len({flow.guard for flow in flows}) == 1:
        return Flow(reduce(_plus, (flow.value for flow in flows)), flows[0].guard)
    return Flow(reduce(_plus, (flow.term for flow in flows)), terms.either(*(flow.guard for flow in flows)))


def _plus(a: Term, b: Term) -> Term:
    return terms.apply("mul", terms.number(2, a.dtype), a) if a is b else terms.apply("add", a, b)


def in_range(access: Term, builder: StepList) -> Term | None:
    dims = zip(access.subscripts, builder.axes_of(access.label).values(), strict=True)
    return terms.both(*(terms.within(subscript, valid) for subscript, valid in dims))


def varying(roots: Sequence[Term], active: Container[str]) -> set[Term]:
    """The nodes that have a derivative with respect to the `active` tensors."""
    found: set[Term] = set()
    for node in walk(roots):
        if node.dtype.is_float and ((node.is_access and node.label in active) or not found.isdisjoint(node.operands)):
            found.add(node)
    return found


def pull_back(
    root: Term, flow: Flow, active: Container[str], builder: StepList, stored: Term | None = None
) -> Iterator[tuple[Term, Flow]]:
    """Each access to an active tensor in `root`, with its gradient. `stored` is a read that has the root's value."""
    live = varying([root], active)
    flows = {root: [flow]} if root in live else {}
    for node in reversed(list(walk([root]))):
        if node not in flows:
            continue
        own = joined(flows[node])
        if node.is_access and node.label in active:
            yield node, own
        for position, operand in enumerate(node.operands):
            result = stored if stored and node is root else node
            if operand in live and (passed := _passed_to(node, position, own, result, builder)):
                flows.setdefault(operand, []).append(passed)


def _passed_to(node: Term, position: int, flow: Flow, result: Term, builder: StepList) -> Flow | None:
    if node.op == "cast":  # gradients keep at least 32 bits until they are stored
        return Flow(terms.cast(flow.value, node.operands[0].dtype.computed_as), flow.guard)
    if node.op == "select":
        return flow.where(node.operands[0] if position == 1 else terms.apply("not", node.operands[0]))
    if node.op == "pad":
        inside = in_range(node, builder)
        return flow.where(terms.apply("not", inside)) if inside else None
    if not (text := _rule(node, position)):
        return None
    values = dict(zip("grxyzw", [flow.value, result, *node.operands], strict=False))
    value = terms.rewrite(_template(text, node.dtype), lambda part: values[part.label] if part.is_access else None)
    return Flow(value, flow.guard)
