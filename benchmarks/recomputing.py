"""Time gradients that recompute a matrix of pairs, beside the same text when it may store the matrix.

    python recomputing.py

Only the backward kernel is timed. Timing and checking are those of measure.py.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from measure import Row, check, describe, has_failed, measure_sides

import tcjit

SIDES = ("stored", "recomputed")
_LOG_SUM_EXP = """s(n, m) +=! float(x(n, d)) * float(c(m, d))
    top(n) max=! s(n, m)  z(n) +=! exp(s(n, m) - top(n))  y(n) = log(z(n)) + top(n)"""


@dataclass(frozen=True)
class Case:
    body: str
    formula: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    sizes: tuple[int, int, int]
    dtype: torch.dtype = torch.float32


CASES = {
    "nearest_l1": Case(
        "s(n, m) +=! fabs(x(n, d) - c(m, d))  y(n) min=! s(n, m)",
        lambda x, c: (x - c[torch.cdist(x, c, p=1).argmin(1)]).abs().sum(1),
        (16384, 1024, 64),
    ),
    "density": Case(
        "s(n, m) +=! (x(n, d) - c(m, d)) * (x(n, d) - c(m, d))  y(n) +=! exp(-s(n, m))",
        lambda x, c: torch.exp(-torch.cdist(x, c).square()).sum(1),
        (16384, 4096, 32),
    ),
    "log_sum_exp": Case(_LOG_SUM_EXP, lambda x, c: torch.logsumexp(x @ c.T, 1), (16384, 4096, 128)),
    "log_sum_exp_half": Case(_LOG_SUM_EXP, lambda x, c: torch.logsumexp(x @ c.T, 1), (16384, 16384, 512), torch.half),
}


def gradient(side: str, case: Case) -> Callable[..., Any]:
    dtype = "half" if case.dtype is torch.half else "float"
    derived = tcjit.define(f"def f({dtype}(N, D) x, {dtype}(M, D) c) -> y {{ {case.body} }}").grad()
    if side == "stored":  # as a program of its own, the text follows the usual rules
        return partial(tcjit.define(str(derived)), options="default")
    return derived


def measure(case: Case) -> Row:
    torch.manual_seed(0)
    n, m, d = case.sizes
    given = [torch.randn(rows, d, device="cuda").mul(d**-0.25).to(case.dtype) for rows in (n, m)]
    given.append(torch.randn(n, device="cuda"))
    leaves = [each.double().requires_grad_() for each in given[:2]]
    exact = torch.autograd.grad(case.formula(*leaves), leaves, given[2].double())
    verify = partial(check, exact=exact, dtypes=[case.dtype] * 2)
    return measure_sides(SIDES, partial(gradient, case=case), given, verify)


def main() -> None:
    os.environ["TCJIT_CACHE_DIR"] = tempfile.mkdtemp()
    print("| case | pairs, width | stored (us) | recomputed (us) | stored (MiB) | recomputed (MiB) |")
    for name, case in CASES.items():
        if has_failed(row := measure(case)):
            sys.exit(f"{name}: {describe(row)}")
        cells = [*(round(x["us"]) for x in row.values()), *(x["allocated_bytes"] >> 20 for x in row.values())]
        print(f"| `{name}` |", "{} x {}, {} |".format(*case.sizes), *(f"{each} |" for each in cells), flush=True)


if __name__ == "__main__":
    main()
