"""The benchmark suite: each workload as a tcjit program and as a PyTorch user would write it.

Groups: `paper` has the operators and sizes that Tensor Comprehensions benchmarked,
`memory` is bandwidth-bound, `custom` has no vendor kernel, `dense` meets cuBLAS,
and `half` meets cuBLAS and cuDNN on the tensor cores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import tcjit


@dataclass(frozen=True)
class Input:
    """Normal random values, or uniform ones: integers under `below`, or reals in the range `between`."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    below: int | None = None
    scale: float = 1.0
    between: tuple[float, float] | None = None

    def make(self, device: str) -> torch.Tensor:
        if self.below is not None:
            return torch.randint(self.below, self.shape, dtype=self.dtype, device=device)
        if self.between is not None:
            return torch.empty(self.shape, device=device).uniform_(*self.between).to(self.dtype)
        if self.dtype.is_complex:
            return torch.randn(self.shape, dtype=self.dtype, device=device) * self.scale
        return (torch.randn(self.shape, device=device) * self.scale).to(self.dtype)


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    source: str
    inputs: tuple[Input, ...]
    torch_fn: Callable[..., torch.Tensor | tuple[torch.Tensor, ...]]
    gradient: bool = False  # of `source`: the inputs then end with the gradients of its results

    def kernel(self, options: tcjit.Options | str | Path | None = None) -> tcjit.Kernel:
        kernel = tcjit.define(self.source, options=options)
        return kernel.grad() if self.gradient else kernel


def f32(*shape: int, scale: float = 1.0) -> Input:
    return Input(shape, scale=scale)


def f16(*shape: int, scale: float = 1.0) -> Input:
    return Input(shape, torch.float16, scale=scale)


def ids(*shape: int, below: int) -> Input:
    return Input(shape, torch.int32, below)


TMM = "def tmm(float(M,K) A, float(N,K) B) -> (C) { C(m,n) +=! A(m,k) * B(n,k) }"
GCONV = """def gconv(float(N,G,C,H,W) X, float(G,F,C,KH,KW) Wt, float(G,F) Bias) -> (Y) {
    Y(n,g,f,h,w) +=! X(n,g,c,h+p,w+q) * Wt(g,f,c,p,q)
    Y(n,g,f,h,w) = Y(n,g,f,h,w) + Bias(g,f)
}"""


def gconv(x, w, b):
    y = F.conv2d(x.flatten(1, 2), w.flatten(0, 1), b.flatten(), groups=w.shape[0])
    return y.unflatten(1, w.shape[:2])


def mlp3(x, w1, b1, w2, b2, w3, b3):
    return F.linear(F.linear(F.linear(x, w1, b1).relu(), w2, b2).relu(), w3, b3).relu()


def kronecker(w0, w1, w2, x):
    x = torch.einsum("mabc,fc->mabf", x, w2)
    x = torch.einsum("mabf,eb->maef", x, w1)
    return torch.einsum("maef,da->mdef", x, w0).contiguous()


def group_norm(x, gain, shift):
    y = F.group_norm(x.flatten(1, 2), x.shape[1], gain.flatten(), shift.flatten(), 1e-5)
    return y.view(x.shape)


def gated(x, wf, wg, ws):
    z = F.conv1d(x, wf, dilation=4).tanh() * F.conv1d(x, wg, dilation=4).sigmoid()
    return F.conv1d(z, ws[..., None])


def jacobi(u):
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def causal_attention_with_bias(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    later = torch.ones(bias.shape[1:], dtype=torch.bool, device=bias.device).triu(1)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias.masked_fill(later, -torch.inf)[None])


WORKLOADS = [
    Workload("tmm_small", "paper", TMM, (f32(128, 32), f32(256, 32)), F.linear),
    Workload("tmm_medium", "paper", TMM, (f32(128, 1024), f32(1024, 1024)), F.linear),
    Workload("tmm_large", "paper", TMM, (f32(128, 4096), f32(16384, 4096)), F.linear),
    Workload(
        "tbmm",
        "paper",
        "def tbmm(float(B,N,M) X, float(B,K,M) Y) -> (Z) { Z(b,n,k) +=! X(b,n,m) * Y(b,k,m) }",
        (f32(500, 26, 72), f32(500, 26, 72)),
        lambda x, y: x @ y.mT,
    ),
    Workload("gconv_14", "paper", GCONV, (f32(32, 32, 16, 14, 14), f32(32, 16, 16, 3, 3), f32(32, 16)), gconv),
    Workload("gconv_56", "paper", GCONV, (f32(32, 32, 4, 56, 56), f32(32, 4, 4, 3, 3), f32(32, 4)), gconv),
    Workload(
        "two_lookups",
        "paper",
        """def two_lookups(float(E,D) T1, int32(B,L) I1, float(E,D) T2, int32(B,L) I2) -> (S1, S2) {
            S1(b,d) +=! T1(I1(b,l), d)
            S2(b,d) +=! T2(I2(b,l), d)
        }""",
        (f32(10**6, 64), ids(128, 50, below=10**6)) * 2,
        lambda t1, i1, t2, i2: (F.embedding_bag(i1, t1, mode="sum"), F.embedding_bag(i2, t2, mode="sum")),
    ),
    Workload(
        "mlp1",
        "paper",
        """def mlp1(float(B,M) X, float(N,M) W, float(N) Bias) -> (Y) {
            Y(b,n) +=! X(b,m) * W(n,m)
            Y(b,n) = fmax(Y(b,n) + Bias(n), 0)
        }""",
        (f32(128, 2000), f32(128, 2000), f32(128)),
        lambda x, w, b: F.linear(x, w, b).relu(),
    ),
    Workload(
        "mlp3",
        "paper",
        """def mlp3(float(B,N) X, float(O,N) W1, float(O) B1, float(P,O) W2, float(P) B2,
                    float(Q,P) W3, float(Q) B3) -> (Y) {
            H1(b,o) +=! X(b,n) * W1(o,n)
            H1(b,o) = fmax(H1(b,o) + B1(o), 0)
            H2(b,p) +=! H1(b,o) * W2(p,o)
            H2(b,p) = fmax(H2(b,p) + B2(p), 0)
            Y(b,q) +=! H2(b,p) * W3(q,p)
            Y(b,q) = fmax(Y(b,q) + B3(q), 0)
        }""",
        (f32(128, 128), f32(64, 128), f32(64), f32(32, 64), f32(32), f32(2, 32), f32(2)),
        mlp3,
    ),
    Workload(
        "kronecker",
        "paper",
        """def kronecker(float(D,A) W0, float(E,B) W1, float(F,C) W2, float(M,A,B,C) X) -> (Y) {
            T2(m,a,b,f) +=! X(m,a,b,c) * W2(f,c)
            T1(m,a,e,f) +=! T2(m,a,b,f) * W1(e,b)
            Y(m,d,e,f) +=! T1(m,a,e,f) * W0(d,a)
        }""",
        (f32(32, 16), f32(32, 16), f32(32, 16), f32(256, 16, 16, 16)),
        kronecker,
    ),
    Workload(
        "moments",
        "paper",
        """def moments(float(N,K) X) -> (Var, Mean) {
            Mean(n) +=! X(n,k) / K
            Sq(n) +=! X(n,k) * X(n,k) / K
            Var(n) = Sq(n) - Mean(n) * Mean(n)
        }""",
        (f32(1024, 36864),),
        lambda x: torch.var_mean(x, 1, correction=0),
    ),
    Workload(
        "group_norm",
        "paper",
        """def group_norm(float(N,G,D,H,W) X, float(G,D) Gain, float(G,D) Shift) -> (Y) {
            Mean(n,g) +=! X(n,g,d,h,w) / (D*H*W)
            Var(n,g) +=! (X(n,g,d,h,w) - Mean(n,g)) * (X(n,g,d,h,w) - Mean(n,g)) / (D*H*W)
            Y(n,g,d,h,w) = (X(n,g,d,h,w) - Mean(n,g)) * rsqrt(Var(n,g) + 1e-5) * Gain(g,d) + Shift(g,d)
        }""",
        (f32(32, 32, 16, 48, 48), f32(32, 16), f32(32, 16)),
        group_norm,
    ),
    Workload(
        "gated_conv",
        "paper",
        """def gated_conv(float(B,C,T) X, float(D,C,2) Wf, float(D,C,2) Wg, float(S,D) Ws) -> (Y) {
            Fl(b,d,t) +=! X(b,c,t+4*k) * Wf(d,c,k)
            Ga(b,d,t) +=! X(b,c,t+4*k) * Wg(d,c,k)
            Z(b,d,t) = tanh(Fl(b,d,t)) / (1 + exp(-Ga(b,d,t)))
            Y(b,s,t) +=! Z(b,d,t) * Ws(s,d)
        }""",
        (f32(1, 32, 4000), f32(32, 32, 2, scale=0.1), f32(32, 32, 2, scale=0.1), f32(256, 32)),
        gated,
    ),
    Workload(
        "softmax",
        "memory",
        """def softmax(float(N,D) X) -> (Y) {
            Top(n) max=! X(n,d)
            Ex(n,d) = exp(X(n,d) - Top(n))
            Sum(n) +=! Ex(n,d)
            Y(n,d) = Ex(n,d) / Sum(n)
        }""",
        (f32(8192, 4096),),
        lambda x: x.softmax(1),
    ),
    Workload(
        "rms_norm",
        "memory",
        """def rms_norm(half(N,D) X, half(D) Gain) -> (Y) {
            Sq(n) +=! float(X(n,d)) * float(X(n,d))
            Y(n,d) = half(float(X(n,d)) * rsqrt(Sq(n) / D + 1e-6) * float(Gain(d)))
        }""",
        (f16(16384, 4096), f16(4096)),
        lambda x, g: F.rms_norm(x, g.shape, g, 1e-6),
    ),
    Workload(
        "permute",
        "memory",
        "def permute(float(A,B,C,D) X) -> (Y) { Y(d,a,c,b) = X(a,b,c,d) }",
        (f32(31, 549, 46, 75),),
        lambda x: x.permute(3, 0, 2, 1).contiguous(),
    ),
    Workload(
        "column_sum",
        "memory",
        "def column_sum(float(N,D) X) -> (S) { S(d) +=! X(n,d) }",
        (f32(65536, 1000),),
        lambda x: x.sum(0),
    ),
    Workload(
        "jacobi",
        "memory",
        """def jacobi(float(H,W) U) -> (V) {
            V(i,j) = 0.2 * (U(i+1,j+1) + U(i,j+1) + U(i+2,j+1) + U(i+1,j) + U(i+1,j+2))
        }""",
        (f32(8194, 8194),),
        jacobi,
    ),
    Workload(
        "gather_planes",
        "custom",
        """def gather_planes(float(B,L,W,H) X, float(L) Wt, int32(P,Q) Pick) -> (Y) {
            Y(b,p,w,h) +=! X(b, Pick(p,q), w, h) * Wt(Pick(p,q))
        }""",
        (f32(16, 512, 56, 56), f32(512), ids(128, 9, below=512)),
        lambda x, w, i: (x[:, i] * w[i][:, :, None, None]).sum(2),
    ),
    Workload(
        "min_plus",
        "custom",
        "def min_plus(float(M,K) A, float(K,N) B) -> (C) { C(m,n) min=! A(m,k) + B(k,n) }",
        (f32(1024, 1024), f32(1024, 1024)),
        lambda a, b: (a[:, :, None] + b[None]).amin(1),
    ),
    Workload(
        "nearest_l1",
        "custom",
        """def nearest_l1(float(N,D) X, float(M,D) C) -> (Best) {
            Dist(n,m) +=! fabs(X(n,d) - C(m,d))
            Best(n) min=! Dist(n,m)
        }""",
        (f32(16384, 64), f32(1024, 64)),
        lambda x, c: (x[:, None] - c[None]).abs().sum(2).amin(1),
    ),
    Workload(
        "depthwise",
        "custom",
        """def depthwise(float(N,C,H,W) X, float(C,KH,KW) Wt) -> (Y) {
            Y(n,c,h,w) +=! X(n,c,h+p,w+q) * Wt(c,p,q)
        }""",
        (f32(64, 96, 62, 62), f32(96, 7, 7)),
        lambda x, w: F.conv2d(x, w[:, None], groups=w.shape[0]),
    ),
    Workload(
        "sgemm",
        "dense",
        "def sgemm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }",
        (f32(4096, 4096), f32(4096, 4096)),
        torch.mm,
    ),
    Workload(
        "linear_relu_half",
        "half",
        """def linear_relu_half(half(M,K) X, half(N,K) W, half(N) Bias) -> (Y) {
            Acc(m,n) +=! float(X(m,k)) * float(W(n,k))
            Y(m,n) = half(fmax(Acc(m,n) + float(Bias(n)), 0))
        }""",
        (f16(4096, 4096), f16(4096, 4096, scale=0.02), f16(4096)),
        lambda x, w, b: F.linear(x, w, b).relu(),
    ),
    Workload(
        "conv_half",
        "half",
        """def conv_half(half(N,H,W,C) X, half(F,KH,KW,C) Wt) -> (Y) {
            Y(n,h,w,f) +=! X(n,h+p,w+q,c) * Wt(f,p,q,c)
        }""",
        (f16(64, 30, 30, 128), f16(256, 3, 3, 128, scale=0.03)),
        lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)).permute(0, 2, 3, 1),
    ),
    Workload(
        "attention_half",
        "half",
        """def attention_half(half(B,H,S,D) Q, half(B,H,T,D) K, half(B,H,T,D) V) -> (O) {
            Sc(b,h,s,t) +=! float(Q(b,h,s,d)) * float(K(b,h,t,d))
            Top(b,h,s) max=! Sc(b,h,s,t)
            P(b,h,s,t) = exp((Sc(b,h,s,t) - Top(b,h,s)) * rsqrt(float(D)))
            Sum(b,h,s) +=! P(b,h,s,t)
            Acc(b,h,s,d) +=! float(half(P(b,h,s,t))) * float(V(b,h,t,d))
            O(b,h,s,d) = half(Acc(b,h,s,d) / Sum(b,h,s))
        }""",
        (f16(4, 16, 2048, 64),) * 3,
        F.scaled_dot_product_attention,
    ),
    Workload(
        "gated_half",
        "half",
        """def gated_half(half(M,K) X, half(N,K) Wg, half(N,K) Wu) -> (Y) {
            Gate(m,n) +=! float(X(m,k)) * float(Wg(n,k))
            Up(m,n) +=! float(X(m,k)) * float(Wu(n,k))
            Y(m,n) = half(Gate(m,n) * sigmoid(Gate(m,n)) * Up(m,n))
        }""",
        (f16(4096, 2048), f16(5632, 2048, scale=0.02), f16(5632, 2048, scale=0.02)),
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
    ),
    Workload(
        "causal_bias_half",
        "half",
        """def causal_bias_half(half(B,H,S,D) Q, half(B,H,T,D) K, half(B,H,T,D) V, half(H,S,T) Bias) -> (O) {
            Dot(b,h,s,t) +=! float(Q(b,h,s,d)) * float(K(b,h,t,d))
            Sc(b,h,s,t) = t <= s ? Dot(b,h,s,t) * rsqrt(float(D)) + Bias(h,s,t) : -inf
            Top(b,h,s) max=! Sc(b,h,s,t)
            P(b,h,s,t) = exp(Sc(b,h,s,t) - Top(b,h,s))
            Sum(b,h,s) +=! P(b,h,s,t)
            Acc(b,h,s,d) +=! float(half(P(b,h,s,t))) * float(V(b,h,t,d))
            O(b,h,s,d) = half(Acc(b,h,s,d) / Sum(b,h,s))
        }""",
        (*(f16(4, 16, 2048, 64),) * 3, f16(16, 2048, 2048)),
        causal_attention_with_bias,
    ),
]
