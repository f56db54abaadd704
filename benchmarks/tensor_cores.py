"""Some 16-bit workloads again in bfloat16, and other shapes that the tensor cores must serve.

python measure.py --suite tensor_cores
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from workloads import WORKLOADS as SUITE
from workloads import Input, Workload, f16


def in_bfloat16(workload: Workload) -> Workload:
    source = workload.source.replace("_half(", "_bfloat16(").replace("half(", "bfloat16(")
    inputs = tuple(replace(each, dtype=torch.bfloat16) for each in workload.inputs)
    return replace(workload, name=workload.name.replace("_half", "_bfloat16"), source=source, inputs=inputs)


def product(name: str, group: str, rows: int, depth: int, columns: int) -> Workload:
    source = "def product(half(M,K) A, half(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
    return Workload(name, group, source, (f16(rows, depth), f16(depth, columns, scale=0.02)), torch.mm)


def attention(name: str, each: Input, is_causal: bool) -> Workload:
    source = next(workload.source for workload in SUITE if workload.name == "causal_bias_half")
    source = source.replace(", half(H,S,T) Bias", "").replace(" + Bias(h,s,t)", "").replace("causal_bias_half", name)
    source = source if is_causal else source.replace("t <= s ? ", "").replace(" : -inf", "")
    return Workload(name, "shapes", source, (each,) * 3, partial(F.scaled_dot_product_attention, is_causal=is_causal))


WORKLOADS = [
    *(in_bfloat16(each) for each in SUITE if each.name in ("linear_relu_half", "conv_half", "attention_half")),
    product("product_4096", "half", 4096, 4096, 4096),
    product("product_4000", "half", 4000, 4000, 4000),
    product("product_4001", "shapes", 4001, 4001, 4001),
    product("product_1024", "shapes", 1024, 1024, 1024),
    product("product_skinny", "shapes", 16, 4096, 14336),
    Workload(
        "conv_padded_nchw",
        "shapes",
        """def conv_padded_nchw(half(N,C,H,W) X, half(F,C,KH,KW) Wt) -> (Y) {
            Y(n,f,h,w) +=! pad(X(n,c,h+p-1,w+q-1), 0) * Wt(f,c,p,q) where h in 0:H, w in 0:W
        }""",
        (f16(64, 128, 28, 28), f16(256, 128, 3, 3, scale=0.03)),
        lambda x, w: F.conv2d(x, w, padding=1),
    ),
    attention("attention_wide", f16(2, 16, 4096, 128), is_causal=False),
    attention("attention_causal", f16(2, 16, 4096, 128), is_causal=True),
    Workload(
        "log_sum_exp",
        "shapes",
        """def log_sum_exp(half(M,K) X, half(N,K) W) -> (Y) {
            Logit(m,n) +=! float(X(m,k)) * float(W(n,k))
            Top(m) max=! Logit(m,n)
            Sum(m) +=! exp(Logit(m,n) - Top(m))
            Y(m) = half(Top(m) + log(Sum(m)))
        }""",
        (f16(4096, 1024), f16(32000, 1024, scale=0.05)),
        lambda x, w: torch.logsumexp(x @ w.T, dim=1),
    ),
]
