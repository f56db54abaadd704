"""Awkward shapes, to see how the default schedules hold up: python measure.py --suite shapes --sides eager default"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from workloads import WORKLOADS as SUITE
from workloads import Input, Workload, f32, ids

_BY_NAME = {workload.name: workload for workload in SUITE}


def resized(name: str, like: str, *inputs: Input) -> Workload:
    return Workload(name, "shapes", _BY_NAME[like].source, inputs, _BY_NAME[like].torch_fn)


def written(name: str, header: str, body: str, torch_fn: Callable[..., torch.Tensor], *inputs: Input) -> Workload:
    return Workload(name, "shapes", f"def {name}({header}) -> (Y) {{ {body} }}", inputs, torch_fn)


def transpose(name: str, shape: tuple[int, ...], order: tuple[int, ...]) -> Workload:
    indices = "abcdefgh"[: len(shape)]
    body = f"Y({','.join(indices[dim] for dim in order)}) = X({','.join(indices)})"
    return written(
        name, f"float({','.join(indices.upper())}) X", body, lambda x: x.permute(order).contiguous(), f32(*shape)
    )


ROWS = "float(N,D) X"
WORKLOADS = [
    written("sum_of_squares", "float(N) X", "Y +=! X(i) * X(i)", lambda x: x.dot(x), f32(50_000_017)),
    written("short_rows", ROWS, "Y(n) +=! X(n,d)", lambda x: x.sum(1), f32(10_000_019, 5)),
    written("long_rows", ROWS, "Y(n) max=! X(n,d)", lambda x: x.amax(1), f32(3, 16_000_057)),
    resized("few_columns", "column_sum", f32(10_000_019, 5)),
    resized("many_columns", "column_sum", f32(5, 10_000_019)),
    resized("softmax_long", "softmax", f32(8, 4_000_037)),
    resized("softmax_short", "softmax", f32(3_000_017, 10)),
    resized("softmax_vocab", "softmax", f32(512, 50_257)),
    transpose("transpose_prime", (7001, 7013), (1, 0)),
    transpose("transpose_narrow", (16_000_057, 3), (1, 0)),
    transpose("transpose_rank_6", (17, 19, 23, 13, 29, 11), (4, 2, 5, 0, 3, 1)),
    resized("matrix_vector", "sgemm", f32(8191, 8191), f32(8191, 1)),
    resized("skinny_product", "sgemm", f32(8, 8192), f32(8192, 8192)),
    resized("deep_product", "sgemm", f32(32, 500_009), f32(500_009, 32)),
    resized("prime_product", "sgemm", f32(1021, 1031), f32(1031, 1033)),
    resized("tiny_batches", "tbmm", f32(1_000_003, 4, 4), f32(1_000_003, 4, 4)),
    written(
        "strided_conv",
        "float(N,C,H,W) X, float(F,C,P,Q) K",
        "Y(n,f,h,w) +=! X(n,c,2*h+p,2*w+q) * K(f,c,p,q)",
        lambda x, k: F.conv2d(x, k, stride=2),
        f32(32, 64, 57, 57),
        f32(128, 64, 3, 3),
    ),
    written(
        "gather_rows",
        "float(E,D) T, int32(N) I",
        "Y(n,d) = T(I(n),d)",
        lambda table, at: table.index_select(0, at),
        f32(500_009, 97),
        ids(300_007, below=500_009),
    ),
]
