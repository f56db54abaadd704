"""Running sums, recurrences and loops.

`python measure.py --suite recurrent --sides eager default tuned`. A twin calls PyTorch's own operator for the job where
there is one. The others loop in Python, which torch.compile would unroll.
"""

from dataclasses import dataclass

import torch
from workloads import Input, Workload, f32

GROUP = "recurrent"
CUMSUM = "def cumsum(float(B,T) X) -> (C) { C(b,t) +=! X(b,k) where k in 0:t+1 }"


@dataclass(frozen=True)
class Triangles(Input):
    """Well conditioned, with values above the diagonal that nothing may use."""

    def make(self, device: str) -> torch.Tensor:
        return super().make(device) + 2 * torch.eye(self.shape[-1], device=device)


def between(low, high, *shape):
    return Input(shape, between=(low, high))


def linear(a, x):
    """Along dimension 1, by doubling."""
    a, h, reach = a.clone(), x.clone(), 1
    while reach < h.shape[1]:
        h[:, reach:] += a[:, reach:] * h[:, :-reach]
        a[:, reach:] *= a[:, :-reach].clone()
        reach *= 2
    return h


def selective_scan(x, dt, a, into, out):
    h, ys = x.new_zeros(len(x), *a.shape), []
    for t in range(x.shape[1]):
        h = (dt[:, t, :, None] * a).exp() * h + (dt[:, t] * x[:, t])[..., None] * into[:, t, None]
        ys.append((h * out[:, t, None]).sum(-1))
    return torch.stack(ys, 1)


def lstm(x, wx, wh, bias):
    zeros = x.new_zeros(1, x.shape[1], wh.shape[1])
    return torch.lstm(x, (zeros, zeros), (wx, wh, bias, torch.zeros_like(bias)), True, 1, 0.0, False, False, False)[0]


def viterbi(scores, moves):
    v = torch.zeros_like(scores[:, 0])
    for t in range(scores.shape[1]):
        v = (v[..., None] + moves).amax(1) + scores[:, t]
    return v


def biquad(x):
    ys = [x.new_zeros(len(x))] * 2
    for t in range(x.shape[1]):
        ys.append(torch.add(x[:, t], ys[-1], alpha=1.25).sub_(ys[-2], alpha=0.5))
    return torch.stack(ys[2:], 1)


WORKLOADS = [
    Workload("running_sum", GROUP, CUMSUM, (f32(4096, 8192),), lambda x: x.cumsum(1)),
    Workload("running_sum_one_row", GROUP, CUMSUM, (f32(1, 1 << 27),), lambda x: x.cumsum(1)),
    Workload(
        "linear_time_in_middle",
        GROUP,
        "def linear(float(B,T,D) A, float(B,T,D) X) -> (H) { H(b,t,d) = A(b,t,d) * pad(H(b,t-1,d), 0) + X(b,t,d) }",
        (between(0, 1, 64, 8192, 512), f32(64, 8192, 512)),
        linear,
    ),
    Workload(
        "linear_time_last",
        GROUP,
        "def linear(float(B,T) A, float(B,T) X) -> (H) { H(b,t) = A(b,t) * pad(H(b,t-1), 0) + X(b,t) }",
        (between(0, 1, 256, 131072), f32(256, 131072)),
        linear,
    ),
    Workload(
        "selective_scan",
        GROUP,
        """def selective_scan(float(B,T,D) X, float(B,T,D) Dt, float(D,N) A, float(B,T,N) In, float(B,T,N) Out) -> (Y) {
            H(b,d,n) = 0.0 where b in 0:B, d in 0:D, n in 0:N
            for t in 0:T {
                H(b,d,n) = exp(Dt(b,t,d) * A(d,n)) * H(b,d,n) + Dt(b,t,d) * In(b,t,n) * X(b,t,d)
                Y(b,t,d) +=! H(b,d,n) * Out(b,t,n)
            }
        }""",
        (f32(8, 2048, 2048), between(0, 0.2, 8, 2048, 2048), between(-2, 0, 2048, 16), *[f32(8, 2048, 16)] * 2),
        selective_scan,
    ),
    Workload(
        "triangular_systems",
        GROUP,
        """def solve(float(B,N,N) L, float(B,N) R) -> (X) {
            X(b,i) = R(b,i)
            for t in 0:N {
                S(b) +=! L(b,t,k) * X(b,k) where k in 0:t
                X(b,t) = (R(b,t) - S(b)) / L(b,t,t)
            }
        }""",
        (Triangles((100_000, 16, 16), scale=0.2), f32(100_000, 16)),
        lambda matrix, right: torch.linalg.solve_triangular(matrix, right[..., None], upper=False)[..., 0],
    ),
    Workload(
        "lstm",
        GROUP,
        """def lstm(float(T,B,I) X, float(4*W,I) Wx, float(4*W,W) Wh, float(4*W) Bias) -> (Y) {
            H(b,j) = 0.0 where b in 0:B, j in 0:W
            C(b,j) = 0.0 where b in 0:B, j in 0:W
            for t in 0:T {
                Z(b,g) +=! X(t,b,i) * Wx(g,i)
                Z(b,g) += H(b,k) * Wh(g,k)
                Z(b,g) += Bias(g)
                C(b,j) = sigmoid(Z(b,W+j)) * C(b,j) + sigmoid(Z(b,j)) * tanh(Z(b,2*W+j))
                H(b,j) = sigmoid(Z(b,3*W+j)) * tanh(C(b,j))
                Y(t,b,j) = H(b,j)
            }
        }""",
        (f32(512, 256, 128), *[f32(512, 128, scale=0.05)] * 2, f32(512, scale=0.1)),
        lstm,
    ),
    Workload(
        "viterbi",
        GROUP,
        """def viterbi(float(B,T,S) E, float(S,S) A) -> (V) {
            V(b,s) = 0.0 where b in 0:B, s in 0:S
            for t in 0:T {
                Best(b,j) max=! V(b,i) + A(i,j)
                V(b,j) = Best(b,j) + E(b,t,j)
            }
        }""",
        (f32(512, 512, 64), f32(64, 64)),
        viterbi,
    ),
    Workload(
        "second_order_filter",
        GROUP,
        "def biquad(float(B,T) X) -> (Y) { Y(b,t) = X(b,t) + 1.25 * pad(Y(b,t-1), 0) - 0.5 * pad(Y(b,t-2), 0) }",
        (f32(512, 4096),),
        biquad,
    ),
]
