"""Products and running sums that stand inside something else: a ranking, a scatter or a larger sum."""

import torch
import torch.nn.functional as F

from .entry import Entry

KINDS = {
    "composite": [
        Entry(
            """def best_scores(float(N,D) Q, float(M,D) X) -> (Top) {
                S(n,m) +=! Q(n,d) * X(m,d)
                Top(n,r) max=! S(n,m) where r ranks 0:5
            }""",
            "N=4096 M=100003 D=128",
            lambda q, x: (q @ x.T).topk(5).values,
        ),
        Entry(
            """def scattered_linear(float(T,K) X, int64(T) To, float(N,K) W, float(S,N) Old) -> (Y) {
                Y(s,n) = Old(s,n)
                Y(To(t),n) += X(t,k) * W(n,k)
            }""",
            "T=32768 S=8192 K=1024 N=1024",
            lambda x, to, w, old: old.index_add(0, to, x @ w.T),
            To="S",
        ),
        Entry(
            """def summed_area(float(N,H,W) X) -> (Y) { Y(n,h,w) +=! X(n,p,q) where p in 0:h + 1, q in 0:w + 1 }""",
            "N=16 H=1080 W=1920",
            lambda x: x.cumsum(2).cumsum(1),
            grad=True,
        ),
        Entry(
            """def wide_box(float(N,H,W) X) -> (Y) { Y(n,h,w) +=! X(n,h+p,w+q) / 625 where p in 0:25, q in 0:25 }""",
            "N=8 H=1080:27 W=1920:29",
            lambda x: F.avg_pool2d(F.avg_pool2d(x, (1, 25), 1), (25, 1), 1),
        ),
        Entry(
            """def biased_mlp(bfloat16(T,D) X, bfloat16(F,D) Up, bfloat16(F) Bias, bfloat16(D,F) Down) -> (Y) {
                H(t,f) +=! X(t,d) * Up(f,d)
                Y(t,e) +=! bfloat16(gelu(H(t,f) + Bias(f))) * Down(e,f)
            }""",
            "T=16384 D=1024 F=4096",
            lambda x, up, bias, down: F.linear(F.gelu(F.linear(x, up, bias)), down),
            grad=True,
            Up=1 / 32,
            Down=1 / 64,
        ),
        Entry(
            """def rotated_part(half(H,T,D) Q, half(H,T,R) Qr, half(H,T,D) K, half(T,R) Kr, half(H,T,D) V) -> (O) {
                S(h,i,j) +=! Q(h,i,d) * K(h,j,d)
                S(h,i,j) += Qr(h,i,r) * Kr(j,r)
                P = softmax(S)
                O(h,i,d) +=! half(P(h,i,j)) * V(h,j,d)
            }""",
            "H=32 T=2048 D=128 R=64",
            lambda q, qr, k, kr, v: F.scaled_dot_product_attention(
                torch.cat([q, qr], 2)[None], torch.cat([k, kr.expand_as(qr)], 2)[None], v[None], scale=1
            )[0],
            Q=0.1,
            Qr=0.1,
        ),
        Entry(
            """def normalised_first(bfloat16(H,T,D) Q, bfloat16(H,T,D) K, bfloat16(H,T,D) V) -> (O) {
                S(h,i,j) +=! Q(h,i,d) * K(h,j,d)
                Top(h,i) max=! S(h,i,j)
                E(h,i,j) = exp(S(h,i,j) - Top(h,i))
                Sum(h,i) +=! E(h,i,j)
                O(h,i,d) +=! bfloat16(E(h,i,j) / Sum(h,i)) * V(h,j,d)
            }""",
            "H=32 T=2048 D=128",
            lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None], scale=1)[0],
            grad=True,
            Q=0.1,
        ),
    ]
}
