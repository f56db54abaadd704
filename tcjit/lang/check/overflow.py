"""Finding integer products that wrap on their way into a wider sum, and spelling the cure."""

import math
from collections.abc import Mapping, Sequence

from tcjit.lang import syntax
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.program import Apply, Expr, Read, reads_in
from tcjit.lang.source import Source, Span
from tcjit.support.graph import fold, walk

# Past any other operation, such as % or a comparison, the wrapping may be meant.
_PASSING = frozenset("add sub mul div neg cast select abs fabs relu min max fmin fmax".split())


def exceeds(value: DType, target: DType) -> bool:
    """Whether an unsigned value may be too large for a signed target of its width."""
    return value.is_unsigned and value.bits == target.bits and not (target.is_unsigned or target.is_float)


def is_lost_in(product: DType, total: DType) -> bool:
    return product.bits < 32 if total.is_float else product.bits < total.bits


def narrowest_product(
    value: Expr, written: syntax.Statement, reads: Sequence[Read], held: Mapping[str, tuple[DType, str]]
) -> tuple[DType, str] | None:
    """Its type, and the right-hand side that would not wrap. `held` has the same for earlier tensors."""

    def follow(node: Expr) -> Sequence[Expr]:
        return node.operands[node.op == "select" :] if isinstance(node, Apply) and node.op in _PASSING else ()

    found = []
    for node in walk([value], follow):
        if isinstance(node, Read) and node.tensor in held:
            found.append(held[node.tensor])
        elif _may_wrap(node):
            wider = DType.INT32 if node.dtype.bits < 32 else DType.INT64
            found.append((node.dtype, with_wide_reads(written, reads, wider)))
    return min(found, key=lambda each: each[0].bits, default=None)


def _may_wrap(node: Expr) -> bool:
    """Whether it multiplies data, in a type that is too narrow for all that the factors could hold."""
    if getattr(node, "op", "") != "mul" or node.dtype.is_float or node.dtype.bits == 64:
        return False
    return all(reads_in([each]) for each in node.operands) and fold(node, _largest) > node.dtype.limits[1]


def _largest(node: Expr, operands: list[float]) -> float:
    own, op = math.inf if node.dtype.is_float else node.dtype.limits[1], getattr(node, "op", "")
    if op in ("mul", "add", "sub"):
        return math.prod(operands) if op == "mul" else sum(operands)
    if op in ("min", "max", "abs", "neg"):
        return max(operands)
    return min(own, operands[0]) if op == "cast" else own


def with_wide_reads(written: syntax.Statement, reads: Sequence[Read], dtype: DType) -> str:
    """The right-hand side, with each narrower integer converted before any arithmetic."""
    span, positional = written.value.span, reads_in(each for read in reads for each in read.operands)
    narrow = [read for read in reads if not read.dtype.is_float and 1 < read.dtype.bits < dtype.bits]
    nodes = list(walk(written.expressions))
    casts = [node.span for node in nodes if isinstance(node, syntax.Call) and _is_narrow_type(node.text, dtype)]
    plain = [read.span for read in narrow if not read.is_padded and read not in positional]
    spans = sorted({*casts, *plain}, key=lambda each: each.start)
    text, done = "", span.start
    for each in spans:
        if each.start >= done:
            text, done = f"{text}{span.source.text[done : each.start]}{dtype}({each.text})", each.end
    if not text:
        return f"{dtype}({span.text})"
    text += span.source.text[done : span.end if done <= span.end else written.span.end]
    return Span(Source(text), 0, len(text)).text


def _is_narrow_type(name: str, than: DType) -> bool:
    return name in BY_NAME and not BY_NAME[name].is_float and 1 < BY_NAME[name].bits < than.bits
