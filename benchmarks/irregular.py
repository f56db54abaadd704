"""Operators with ragged ranges, updates in place, the best K, bits, 8-bit floats and random numbers.

`python measure.py --suite irregular`. Each is spelled in its natural form, and its twin calls PyTorch's own operator
for the job where there is one. In float64, which those lack, a twin spells the formula out.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import real_ops
import torch
import torch.nn.functional as F
from real_ops import Positive, bf16
from torch.nn.attention import flex_attention as flex
from workloads import Input, Workload, f32, ids

import tcjit

GROUP = "irregular"
OLD = {each.name: each for each in real_ops.WORKLOADS}
MASK = tcjit.define(
    "def mask(int64(1) S, float(N,D) X) -> (M) { M(n,d) = random(S(0), n, d) >= 0.1 where exists X(n,d) }"
)


@dataclass(frozen=True)
class Cuts(Input):
    """Offsets from 0 to `below - 1`. The lengths are exponential, or follow a power law with this `exponent`."""

    exponent: float | None = None

    def make(self, device: str) -> torch.Tensor:
        draws = 1 - torch.rand(self.shape[0] - 1, dtype=torch.float64, device=device)
        ends = (draws ** (-1 / self.exponent) if self.exponent else -draws.log()).cumsum(0)
        return F.pad(ends / ends[-1] * (self.below - 1), (1, 0)).round().to(self.dtype)


@dataclass(frozen=True)
class Starts(Input):
    """For each token, where its sequence starts, if `below` sequences of uneven lengths are packed."""

    def make(self, device: str) -> torch.Tensor:
        cuts = Cuts((self.below + 1,), self.dtype, self.shape[0] + 1).make(device)
        return cuts[:-1].repeat_interleave(cuts.diff())


def is_exact(x):
    return x.dtype == torch.float64


def spmm(pointer, column, value, x):
    return torch.sparse_csr_tensor(pointer, column, value, (len(pointer) - 1, len(x)), check_invariants=False) @ x


def append(cache, slot, new):
    return cache.index_copy_(0, slot, new)


def adamw(p, m, v, g):
    m.lerp_(g, 0.1)
    v.mul_(0.95).addcmul_(g, g, value=0.05)
    return p.mul_(0.9999).addcdiv_(m, v.sqrt().add_(1e-8), value=-1e-3), m, v


def grouped(x, w, start):
    if is_exact(x) or not x.is_cuda:
        return torch.cat([x[lo:hi] @ each.T for each, (lo, hi) in zip(w, pairwise(start.tolist()), strict=True)])
    return torch._grouped_mm(x, w.mT, start[1:])


def grouped_weight_gradient(x, dy, start):
    if is_exact(x) or not x.is_cuda:
        return torch.stack([dy[lo:hi].T @ x[lo:hi] for lo, hi in pairwise(start.tolist())])
    return torch._grouped_mm(dy.T, x, start[1:])


_block_masks = {}


def packed_attention(q, k, v, start):
    """The block mask is made once, as it is for all the layers of a model."""
    if is_exact(q) or not q.is_cuda:
        cuts = [*start.unique().tolist(), len(start)]
        parts = ([x[:, lo:hi] for x in (q, k, v)] for lo, hi in pairwise(cuts))
        return torch.cat([F.scaled_dot_product_attention(*each, is_causal=True) for each in parts], 1)
    if (key := len(start)) not in _block_masks:
        _block_masks[key] = flex.create_block_mask(
            lambda b, h, s, t: (t >= start[s]) & (t <= s), 1, 1, len(start), len(start)
        )
    return _flex(q[None], k[None], v[None], block_mask=_block_masks[key])[0]


_flex = torch.compile(flex.flex_attention)


def fp8_linear(x, w, x_scale, w_scale):
    if is_exact(x) or not x.is_cuda:
        return (real_ops.wide(x.to(x_scale.dtype)) @ w.to(x_scale.dtype).T * x_scale[:, None] * w_scale).to(
            torch.bfloat16
        )
    return torch._scaled_mm(x, w.T, x_scale[:, None], w_scale[None], out_dtype=torch.bfloat16)


def add_norm(x, residual, gain):
    total = real_ops.wide(x) + residual
    return (total * (total.square().mean(1, keepdim=True) + 1e-6).rsqrt() * gain).to(x.dtype), total.to(x.dtype)


def dropout_add_norm(x, residual, gain, seed):
    """PyTorch draws other numbers, so the mask is tcjit's. The time to compare with is that of `add_norm`."""
    kept = MASK(seed, x.new_zeros((), dtype=torch.float32).expand(x.shape))
    return tuple(each.to(x.dtype) for each in add_norm(real_ops.wide(x) * kept / 0.9, residual, gain))


SPMM = """def spmm(int32(R) Ptr, int32(E) Col, float(E) Val, float(N,F) X) -> (Y) {
    Y(r,f) +=! Val(e) * X(Col(e), f) where e in Ptr(r):Ptr(r+1)
}"""
EDGES = ids(1166243, below=169343), f32(1166243), f32(169343, 128)
ADD_NORM = """def add_norm(bfloat16(N,D) X, bfloat16(N,D) Residual, bfloat16(D) Gain{}) -> (Y, Total) {{
    H(n,d) = {} + Residual(n,d)
    Square(n) +=! H(n,d) * H(n,d)
    Y(n,d) = bfloat16(H(n,d) * rsqrt(Square(n) / D + 1e-6) * Gain(d))
    Total(n,d) = bfloat16(H(n,d))
}}"""
ROWS = bf16(16384, 4096), bf16(16384, 4096), bf16(4096)


def respelled(old: str, name: str, source: str) -> Workload:
    return replace(OLD[old], name=name, group=GROUP, source=source)


WORKLOADS = [
    Workload("spmm", GROUP, SPMM, (Cuts((169344,), torch.int32, 1166244), *EDGES), spmm),
    Workload("spmm_power_law", GROUP, SPMM, (Cuts((169344,), torch.int32, 1166244, exponent=1.1), *EDGES), spmm),
    respelled(
        "paged_decode",
        "paged_decode_ragged",
        """def paged_decode(bfloat16(B,G,R,D) Q, bfloat16(NP,16,G,D) K, bfloat16(NP,16,G,D) V,
                            int32(B,MP) Table, int32(B) Last) -> (O) {
            Sc(b,g,r,t) +=! float(Q(b,g,r,d)) * K(Table(b,t/16), t%16, g, d) * rsqrt(D) where t in 0:Last(b)+1
            Top(b,g,r) max=! Sc(b,g,r,t) where t in 0:Last(b)+1
            P(b,g,r,t) = exp(Sc(b,g,r,t) - Top(b,g,r)) where t in 0:Last(b)+1
            Sum(b,g,r) +=! P(b,g,r,t) where t in 0:Last(b)+1
            Acc(b,g,r,d) +=! P(b,g,r,t) * V(Table(b,t/16), t%16, g, d) where t in 0:Last(b)+1
            O(b,g,r,d) = bfloat16(Acc(b,g,r,d) / Sum(b,g,r))
        }""",
    ),
    Workload(
        "cache_append",
        GROUP,
        "def append(bfloat16(S,D) Cache, int64(B) Slot, bfloat16(B,D) New) -> (Cache) { Cache(Slot(b),d) = New(b,d) }",
        (bf16(65536, 1024), real_ops.Distinct((256,), torch.int64, 65536), bf16(256, 1024)),
        append,
    ),
    Workload(
        "adamw_in_place",
        GROUP,
        """def adamw(float(N) P, float(N) M, float(N) V, float(N) G) -> (P, M, V) {
            M(i) = 0.9 * M(i) + 0.1 * G(i)
            V(i) = 0.95 * V(i) + 0.05 * G(i) * G(i)
            P(i) = 0.9999 * P(i) - 1e-3 * M(i) / (sqrt(V(i)) + 1e-8)
        }""",
        (f32(1 << 25), f32(1 << 25), Positive((1 << 25,)), f32(1 << 25)),
        adamw,
    ),
    Workload(
        "grouped_product",
        GROUP,
        """def grouped(bfloat16(T,K) X, bfloat16(G,N,K) W, int32(B) Start) -> (Y) {
            Y(t,n) +=! X(t,k) * W(g,n,k) where t in Start(g):Start(g+1)
        }""",
        (bf16(32768, 2048), bf16(64, 1536, 2048, scale=0.03), Cuts((65,), torch.int32, 32769)),
        grouped,
    ),
    Workload(
        "grouped_weight_gradient",
        GROUP,
        """def grouped_weight_gradient(bfloat16(T,K) X, bfloat16(T,N) Dy, int32(B) Start) -> (Dw) {
            Dw(g,n,k) +=! Dy(t,n) * X(t,k) where t in Start(g):Start(g+1)
        }""",
        (bf16(32768, 2048), bf16(32768, 1536, scale=0.03), Cuts((65,), torch.int32, 32769)),
        grouped_weight_gradient,
    ),
    Workload(
        "packed_attention",
        GROUP,
        """def packed_attention(bfloat16(H,T,D) Q, bfloat16(H,T,D) K, bfloat16(H,T,D) V, int32(T) Start) -> (O) {
            Dot(h,s,t) +=! float(Q(h,s,d)) * float(K(h,t,d))
            Top(h,s) max=! Dot(h,s,t) where t in Start(s):s+1
            P(h,s,t) = exp((Dot(h,s,t) - Top(h,s)) * rsqrt(D))
            Sum(h,s) +=! P(h,s,t) where t in Start(s):s+1
            Acc(h,s,d) +=! float(bfloat16(P(h,s,t))) * float(V(h,t,d)) where t in Start(s):s+1
            O(h,s,d) = bfloat16(Acc(h,s,d) / Sum(h,s))
        }""",
        (*[bf16(16, 16384, 128)] * 3, Starts((16384,), torch.int32, 12)),
        packed_attention,
    ),
    respelled(
        "knn",
        "knn_ranks",
        """def knn(float(N,3) Q, float(M,3) X) -> (Near) {
            Sq(n,m) +=! (Q(n,d) - X(m,d)) * (Q(n,d) - X(m,d))
            Near(n,r) min=! Sq(n,m) where r ranks 0:8
        }""",
    ),
    respelled(
        "moe_router",
        "moe_router_ranks",
        """def moe_router(float(T,E) X) -> (Share, Expert) {
            Top(t,r) max=! X(t,e) where r ranks 0:8
            Expert(t,r) argmax=! X(t,e) where r ranks 0:8
            Ex(t,r) = exp(Top(t,r) - Top(t,0))
            Sum(t) +=! Ex(t,r)
            Share(t,r) = Ex(t,r) / Sum(t)
        }""",
    ),
    Workload(
        "fp8_linear",
        GROUP,
        """def fp8_linear(float8_e4m3(M,K) X, float8_e4m3(N,K) W, float(M) Sx, float(N) Sw) -> (Y) {
            Acc(m,n) +=! X(m,k) * W(n,k)
            Y(m,n) = bfloat16(Acc(m,n) * Sx(m) * Sw(n))
        }""",
        (*[Input((4096, 4096), torch.float8_e4m3fn)] * 2, f32(4096, scale=0.1), f32(4096, scale=0.1)),
        fp8_linear,
    ),
    respelled(
        "int4_linear",
        "int4_linear_bits",
        """def int4_linear(half(M,K) X, uint8(N,K/2) Wq, half(N,K/128) Scale) -> (Y) {
            Y(m,n) +=! X(m,k) * half((q - 8) * Scale(n,k/128)) where q = Wq(n,k>>1) >> 4*(k&1) & 0xF
        }""",
    ),
    Workload("add_norm", GROUP, ADD_NORM.format("", "float(X(n,d))"), ROWS, add_norm),
    Workload(
        "dropout_add_norm",
        GROUP,
        ADD_NORM.format(", int64(1) Seed", "(random(Seed(0), n, d) >= 0.1 ? float(X(n,d)) * (1 / 0.9) : 0)"),
        (*ROWS, Input((1,), torch.int64, 2**40)),
        dropout_add_norm,
    ),
]
