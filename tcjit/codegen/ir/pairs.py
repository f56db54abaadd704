"""Two float32 states in one 64-bit value, so that a reduction of both tiles, shuffles and splits as any other does."""

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer


def pair(first: Expr, second: Expr) -> Expr:
    return al.op("pair", first, second)


def first(both: Expr) -> Expr:
    return al.op("pair_first", both)


def second(both: Expr) -> Expr:
    return al.op("pair_second", both)


def combine(reducer: Reducer, a: Expr, b: Expr) -> Expr:
    """Two partial results as one. Those of SOFTMAX are a maximum, and a sum of exponentials relative to it."""
    if reducer is not Reducer.SOFTMAX:
        return al.op(reducer.value, a, b)
    gap = al.op("neg", al.op("fabs", al.op("sub", first(a), first(b))))
    ratio = al.op("exp", al.select(al.compare("eq", first(a), first(b)), al.const(0, DType.FLOAT32), gap))  # -inf too
    leads = al.compare("gt", first(a), first(b))
    behind, ahead = al.select(leads, second(b), second(a)), al.select(leads, second(a), second(b))
    return pair(al.op("max", first(a), first(b)), al.op("add", ahead, al.op("mul", behind, ratio)))
