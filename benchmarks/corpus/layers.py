"""Layers of neural networks."""

import torch
import torch.nn.functional as F
from torch import einsum

from .entry import POSITIVE, Entry, positions


def adaptive_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def response_norm(x, gain, shift):
    size = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return gain * x * size / (size.mean(3, keepdim=True) + 1e-6) + shift + x


def sinkhorn_step(cost, g):
    f = -0.5 * ((g - cost) / 0.5).logsumexp(1)
    return f, -0.5 * ((f[:, None] - cost) / 0.5).logsumexp(0)


def soft_argmax(heat):
    p = heat.flatten(2).softmax(2).view_as(heat)
    return (p * positions(p, 3)).sum((2, 3)), (p * positions(p, 2)[:, None]).sum((2, 3))


def linear_attention(q, k, v):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    return q @ (k.mT @ v) / (q @ k.sum(1)[..., None])


def alibi_attention(q, k, v, slope):
    gap = positions(k, 1) - positions(q, 1)[:, None]
    scores = (q @ k.mT * 0.125 + slope[:, None, None] * gap).masked_fill(gap > 0, -torch.inf)
    return scores.softmax(2) @ v


def rotary(x, cos, sin):
    a, b = x.chunk(2, 3)
    return x * cos[:, None] + torch.cat((-b, a), 3) * sin[:, None]


def lstm_cell(gates, cell):
    i, f, g, o = gates.unbind(1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


KINDS = {
    "norm": [
        Entry(
            """def layer_norm(float(B,T,D) X, float(D) Gain, float(D) Shift) -> (Y) {
                Mean(b,t) +=! X(b,t,d) / D
                Centred(b,t,d) = X(b,t,d) - Mean(b,t)
                Var(b,t) +=! Centred(b,t,d) * Centred(b,t,d) / D
                Y(b,t,d) = Centred(b,t,d) / sqrt(Var(b,t) + 1e-5) * Gain(d) + Shift(d)
            }""",
            "B=96 T=197 D=768",
            lambda x, g, b: F.layer_norm(x, g.shape, g, b),
            grad=True,
        ),
        Entry(
            """def batch_norm(float(N,C,H,W) X, float(C) Gain, float(C) Shift) -> (Y) {
                Sum(c) +=! X(n,c,h,w)
                Mean(c) = Sum(c) / (N*H*W)
                Sq(c) +=! pow(X(n,c,h,w) - Mean(c), 2)
                Y(n,c,h,w) = Gain(c) * (X(n,c,h,w) - Mean(c)) * rsqrt(Sq(c) / (N*H*W) + 1e-5) + Shift(c)
            }""",
            "N=64 C=96 H=55 W=55",
            lambda x, g, b: F.batch_norm(x, None, None, g, b, True),
            grad=True,
        ),
        Entry(
            """def standardise_columns(float(N,D) X) -> (Z) {
                Mu(d) +=! X(n,d)
                Mu(d) = Mu(d) / N
                Var(d) +=! e * e where e = X(n,d) - Mu(d)
                Sd(d) = sqrt(Var(d) / (N - 1))
                Z(n,d) = (X(n,d) - Mu(d)) / Sd(d)
            }""",
            "N=581012 D=54",
            lambda x: (x - x.mean(0)) / x.std(0),
        ),
        Entry(
            """def instance_norm_nhwc(float(N,H,W,C) X) -> (Y) {
                M1(n,c) +=! X(n,h,w,c) / (H*W)
                M2(n,c) +=! X(n,h,w,c) * X(n,h,w,c) / (H*W)
                Y(n,h,w,c) = relu((X(n,h,w,c) - M1(n,c)) * rsqrt(M2(n,c) - M1(n,c) * M1(n,c) + 1e-5))
            }""",
            "N=6 H=180 W=320 C=48",
            lambda x: F.instance_norm(x.permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1),
        ),
        Entry(
            """def pixel_norm(float(N,C,H,W) X) -> (Y) {
                Power(n,h,w) +=! X(n,c,h,w) * X(n,c,h,w)
                Y(n,c,h,w) = X(n,c,h,w) * rsqrt(Power(n,h,w) / C + 1e-8)
            }""",
            "N=16 C=256 H=64 W=64",
            lambda x: x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt(),
            grad=True,
        ),
        Entry(
            """def adaptive_norm(bfloat16(B,T,D) X, bfloat16(B,D) Scale, bfloat16(B,D) Shift) -> (bfloat16(B,T,D) Y) {
                Mean(b,t) +=! X(b,t,d) / D
                Var(b,t) +=! (X(b,t,d) - Mean(b,t)) * (X(b,t,d) - Mean(b,t)) / D
                Normed(b,t,d) = (X(b,t,d) - Mean(b,t)) * rsqrt(Var(b,t) + 1e-6)
                Y(b,t,d) = Normed(b,t,d) * (1 + Scale(b,d)) + Shift(b,d)
            }""",
            "B=24 T=1024 D=1152",
            adaptive_norm,
            grad=True,
        ),
        Entry(
            """def response_norm(float(N,H,W,C) X, float(C) Gain, float(C) Shift) -> (Y) {
                Sq(n,c) +=! X(n,h,w,c) * X(n,h,w,c)
                Size(n,c) = sqrt(Sq(n,c))
                Mean(n) +=! Size(n,c) / C
                Y(n,h,w,c) = Gain(c) * X(n,h,w,c) * Size(n,c) / (Mean(n) + 1e-6) + Shift(c) + X(n,h,w,c)
            }""",
            "N=40 H=28 W=28 C=640",
            response_norm,
        ),
        Entry(
            """def unit_vectors(float(N,3) V) -> (U) {
                Len(n) +=! V(n,k) * V(n,k)
                U(n,k) = V(n,k) / max(sqrt(Len(n)), 1e-12)
            }""",
            "N=5000011",
            lambda v: F.normalize(v, dim=1),
        ),
        Entry(
            """def head_norm(half(T,H,D) Q, half(D) Gain) -> (Y) {
                Ms(t,h) +=! float(Q(t,h,d)) * Q(t,h,d) / D
                Y(t,h,d) = half(Gain(d) * Q(t,h,d) / sqrt(Ms(t,h) + 1e-6))
            }""",
            "T=9001 H=28 D=80",
            lambda q, g: F.rms_norm(q, g.shape, g, 1e-6),
        ),
    ],
    "softmax": [
        Entry(
            """def log_softmax(float(N,V) X) -> (Y) {
                Top(n) max=! X(n,v)
                Shifted(n,v) = X(n,v) - Top(n)
                Sum(n) +=! exp(Shifted(n,v))
                Y(n,v) = Shifted(n,v) - log(Sum(n))
            }""",
            "N=600 V=50257",
            lambda x: x.log_softmax(1),
            grad=True,
        ),
        Entry(
            """def channel_softmax(float(N,C,H,W) X) -> (P) {
                Top(n,h,w) max=! X(n,c,h,w)
                P(n,c,h,w) = exp(X(n,c,h,w) - Top(n,h,w))
                Sum(n,h,w) +=! P(n,c,h,w)
                P(n,c,h,w) = P(n,c,h,w) / Sum(n,h,w)
            }""",
            "N=4 C=21 H=513 W=513",
            lambda x: x.softmax(1),
            grad=True,
        ),
        Entry(
            """def masked_softmax(half(B,H,S,T) X, int32(B) Last) -> (half(B,H,S,T) P) {
                Z(b,h,s,t) = t <= Last(b) ? 0.125 * X(b,h,s,t) : -inf
                Top(b,h,s) max=! Z(b,h,s,t)
                Sum(b,h,s) +=! exp(Z(b,h,s,t) - Top(b,h,s))
                P(b,h,s,t) = exp(Z(b,h,s,t) - Top(b,h,s)) / Sum(b,h,s)
            }""",
            "B=16 H=12 S=384 T=384",
            lambda x, last: (x / 8).masked_fill(positions(x, 3) > last[:, None, None, None], -torch.inf).softmax(3),
            Last="T",
        ),
        Entry(
            """def sampling_softmax(float(B,V) Logit, float(B) Temperature) -> (P) {
                Top(b) max=! Logit(b,v) / Temperature(b)
                E(b,v) = exp(Logit(b,v) / Temperature(b) - Top(b))
                Sum(b) +=! E(b,v)
                Inverse(b) = 1 / Sum(b)
                P(b,v) = Inverse(b) * E(b,v)
            }""",
            "B=7 V=262144",
            lambda x, t: (x / t[:, None]).softmax(1),
            Temperature=POSITIVE,
        ),
        Entry(
            """def softmax_entropy(float(N,V) X) -> (Entropy) {
                Top(n) max=! X(n,v)
                Sum(n) +=! exp(X(n,v) - Top(n))
                LogP(n,v) = X(n,v) - Top(n) - log(Sum(n))
                Entropy(n) +=! -exp(LogP(n,v)) * LogP(n,v)
            }""",
            "N=333 V=128256",
            lambda x: -(x.softmax(1) * x.log_softmax(1)).sum(1),
        ),
        Entry(
            """def sinkhorn_step(float(N,M) Cost, float(M) G) -> (F, NewG) {
                A(i) max=! (G(j) - Cost(i,j)) / 0.5
                S(i) +=! exp((G(j) - Cost(i,j)) / 0.5 - A(i))
                F(i) = -0.5 * (A(i) + log(S(i)))
                B(j) max=! (F(i) - Cost(i,j)) / 0.5
                T(j) +=! exp((F(i) - Cost(i,j)) / 0.5 - B(j))
                NewG(j) = -0.5 * (B(j) + log(T(j)))
            }""",
            "N=5000 M=6001",
            sinkhorn_step,
        ),
        Entry(
            """def soft_argmax(float(N,J,H,W) Heat) -> (X, Y) {
                Top(n,j) max=! Heat(n,j,h,w)
                E(n,j,h,w) = exp(Heat(n,j,h,w) - Top(n,j))
                Sum(n,j) +=! E(n,j,h,w)
                X(n,j) +=! w * E(n,j,h,w) / Sum(n,j)
                Y(n,j) +=! h * E(n,j,h,w) / Sum(n,j)
            }""",
            "N=128 J=17 H=96 W=72",
            soft_argmax,
            grad=True,
        ),
    ],
    "attention": [
        Entry(
            """def cross_attention(half(B,S,D) Q, half(B,T,D) K, half(B,T,D) V) -> (half(B,S,D) O) {
                Score(b,s,t) +=! Q(b,s,d) * K(b,t,d) / sqrt(float(D))
                Top(b,s) max=! Score(b,s,t)
                E(b,s,t) = exp(Score(b,s,t) - Top(b,s))
                Sum(b,s) +=! E(b,s,t)
                O(b,s,d) +=! E(b,s,t) / Sum(b,s) * V(b,t,d)
            }""",
            "B=64 S=4096 T=77 D=40",
            lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None])[0],
        ),
        Entry(
            """def swin_attention(float(B,H,S,D) Q, float(B,H,S,D) K, float(B,H,S,D) V, float(H,S,S) Bias) -> (O) {
                A(b,h,s,t) +=! Q(b,h,s,d) * K(b,h,t,d)
                A(b,h,s,t) = A(b,h,s,t) * rsqrt(float(D)) + Bias(h,s,t)
                Top(b,h,s) max=! A(b,h,s,t)
                Sum(b,h,s) +=! exp(A(b,h,s,t) - Top(b,h,s))
                P(b,h,s,t) = exp(A(b,h,s,t) - Top(b,h,s)) / Sum(b,h,s)
                O(b,h,s,d) +=! P(b,h,s,t) * V(b,h,t,d)
            }""",
            "B=512 H=6 S=49 D=32",
            lambda q, k, v, b: (q @ k.mT * q.shape[3] ** -0.5 + b).softmax(3) @ v,
            grad=True,
        ),
        Entry(
            """def linear_attention(float(B,T,D) Q, float(B,T,D) K, float(B,T,E) V) -> (O) {
                Fq(b,t,d) = Q(b,t,d) > 0 ? Q(b,t,d) + 1 : exp(Q(b,t,d))
                Fk(b,t,d) = K(b,t,d) > 0 ? K(b,t,d) + 1 : exp(K(b,t,d))
                State(b,d,e) +=! Fk(b,t,d) * V(b,t,e)
                Total(b,d) +=! Fk(b,t,d)
                Num(b,t,e) +=! Fq(b,t,d) * State(b,d,e)
                Den(b,t) +=! Fq(b,t,d) * Total(b,d)
                O(b,t,e) = Num(b,t,e) / Den(b,t)
            }""",
            "B=48 T=4800 D=32 E=32",
            linear_attention,
            grad=True,
        ),
        Entry(
            """def additive_attention(float(B,S,D) Q, float(B,T,D) K, float(D) V) -> (P) {
                Energy(b,s,t) +=! V(d) * tanh(Q(b,s,d) + K(b,t,d))
                Sum(b,s) +=! exp(Energy(b,s,t))
                P(b,s,t) = exp(Energy(b,s,t)) / Sum(b,s)
            }""",
            "B=32 S=90 T=110 D=256",
            lambda q, k, v: ((q[:, :, None] + k[:, None]).tanh() @ v).softmax(2),
            grad=True,
            V=0.1,
        ),
        Entry(
            """def alibi_attention(float(H,S,D) Q, float(H,S,D) K, float(H,S,D) V, float(H) Slope) -> (O) {
                Dot(h,s,t) +=! 0.125 * Q(h,s,d) * K(h,t,d)
                Z(h,s,t) = t > s ? -inf : Dot(h,s,t) + Slope(h) * (t - s)
                Top(h,s) max=! Z(h,s,t)
                O(h,s,d) +=! exp(Z(h,s,t) - Top(h,s)) * V(h,t,d)
                Sum(h,s) +=! exp(Z(h,s,t) - Top(h,s))
                O(h,s,d) = O(h,s,d) / Sum(h,s)
            }""",
            "H=16 S=1500 D=64",
            alibi_attention,
            Slope=(0.0, 0.1),
        ),
    ],
    "epilogue": [
        Entry(
            """def linear_gelu(float(B,T,K) X, float(N,K) W, float(N) Bias) -> (Y) {
                Z(b,t,n) = Bias(n) where b in 0:B, t in 0:T
                Z(b,t,n) += X(b,t,k) * W(n,k)
                Y(b,t,n) = 0.5 * Z(b,t,n) * (1 + erf(Z(b,t,n) / sqrt(2.0)))
            }""",
            "B=20 T=197 K=384 N=1536",
            lambda x, w, b: F.gelu(F.linear(x, w, b)),
            grad=True,
            W=0.05,
        ),
        Entry(
            """def residual_projection(bfloat16(M,K) X, bfloat16(K,N) W, bfloat16(N) Gain, bfloat16(M,N) Skip) -> (Y) {
                P(m,n) +=! X(m,k) * W(k,n)
                Y(m,n) = Skip(m,n) + Gain(n) * P(m,n)
            }""",
            "M=6151 K=2560 N=1280",
            lambda x, w, g, s: s + g * (x @ w),
            grad=True,
            W=0.02,
        ),
        Entry(
            """def lora_linear(half(M,K) X, half(N,K) W, half(R,K) Down, half(N,R) Up) -> (Y) {
                Low(m,r) +=! X(m,k) * Down(r,k)
                Y(m,n) +=! X(m,k) * W(n,k)
                Y(m,n) += 2 * Low(m,r) * Up(n,r)
            }""",
            "M=3000 K=2048 N=2048 R=16",
            lambda x, w, a, b: x @ w.T + 2 * (x @ a.T) @ b.T,
            W=0.02,
            Down=0.02,
            Up=0.1,
        ),
        Entry(
            """def cosine_matrix(float(N,D) A, float(M,D) B) -> (S) {
                Na(i) +=! A(i,d) * A(i,d)
                Dot(i,j) +=! A(i,d) * B(j,d)
                Nb(j) +=! B(j,d) * B(j,d)
                S(i,j) = Dot(i,j) / (sqrt(Na(i)) * sqrt(Nb(j)))
            }""",
            "N=2500 M=4099 D=300",
            lambda a, b: F.normalize(a) @ F.normalize(b).T,
        ),
        Entry(
            """def rnn_cell(float(B,I) X, float(B,H) State, float(H,I) Wx, float(H,H) Wh, float(H) Bias) -> (Next) {
                FromX(b,h) +=! X(b,i) * Wx(h,i)
                FromH(b,h) +=! State(b,g) * Wh(h,g)
                Next(b,h) = tanh(FromX(b,h) + FromH(b,h) + Bias(h))
            }""",
            "B=200 I=650 H=1500",
            lambda x, s, wx, wh, b: (x @ wx.T + s @ wh.T + b).tanh(),
            grad=True,
            Wx=0.03,
            Wh=0.02,
        ),
        Entry(
            """def siren(float(N,3) X, float(H,3) W1, float(H,H) W2, float(H) W3) -> (Y) {
                A(n,h) +=! X(n,k) * W1(h,k)
                B(n,g) +=! sin(A(n,h)) * W2(g,h)
                Y(n) +=! sin(B(n,g)) * W3(g)
            }""",
            "N=500000 H=64",
            lambda x, a, b, c: ((x @ a.T).sin() @ b.T).sin() @ c,
            W2=0.15,
        ),
    ],
    "product_reduction": [
        Entry(
            """def late_interaction(half(Q,S,D) Query, half(P,T,D) Passage) -> (Score) {
                Sim(q,p,s,t) +=! Query(q,s,d) * Passage(p,t,d)
                Best(q,p,s) max=! Sim(q,p,s,t)
                Score(q,p) +=! Best(q,p,s)
            }""",
            "Q=16 S=32 P=1000 T=180 D=128",
            lambda q, p: einsum("qsd,ptd->qpst", q, p).amax(3).sum(2),
        ),
        Entry(
            """def point_net(float(B,N,C) X, float(F,C) W, float(F) Bias) -> (Y) {
                H(b,n,f) +=! X(b,n,c) * W(f,c)
                Y(b,f) max=! relu(H(b,n,f) + Bias(f))
            }""",
            "B=32 N=1024 C=128 F=1024",
            lambda x, w, b: F.linear(x, w, b).relu().amax(1),
        ),
        Entry(
            """def mahalanobis(float(N,D) X, float(D) Mu, float(D,D) Precision) -> (Dist) {
                Dist(n) +=! (X(n,i) - Mu(i)) * Precision(i,j) * (X(n,j) - Mu(j))
            }""",
            "N=100003 D=96",
            lambda x, m, p: ((x - m) @ p * (x - m)).sum(1),
            grad=True,
        ),
        Entry(
            """def linear_then_norm(float(M,K) X, float(N,K) W, float(M,N) Skip) -> (Y) {
                Z(m,n) +=! X(m,k) * W(n,k)
                Z(m,n) = Z(m,n) + Skip(m,n)
                Mean(m) +=! Z(m,n) / N
                Var(m) +=! (Z(m,n) - Mean(m)) * (Z(m,n) - Mean(m)) / N
                Y(m,n) = (Z(m,n) - Mean(m)) * rsqrt(Var(m) + 1e-5)
            }""",
            "M=20000 K=1024 N=256",
            lambda x, w, s: F.layer_norm(x @ w.T + s, s.shape[1:]),
            W=0.03,
        ),
        Entry(
            """def factorisation_error(float(N,M) A, float(N,R) U, float(M,R) V) -> (Error) {
                Fit(i,j) +=! U(i,r) * V(j,r)
                Error +=! (A(i,j) - Fit(i,j)) * (A(i,j) - Fit(i,j))
            }""",
            "N=6040 M=3706 R=50",
            lambda a, u, v: (a - u @ v.T).square().sum(),
            grad=True,
        ),
        Entry(
            """def free_energy(float(B,V) X, float(V,H) W, float(H) Bias) -> (Energy) {
                Act(b,h) +=! X(b,v) * W(v,h)
                Energy(b) +=! -log1p(exp(Act(b,h) + Bias(h)))
            }""",
            "B=10000 V=784 H=500",
            lambda x, w, b: -F.softplus(x @ w + b).sum(1),
            W=0.03,
        ),
    ],
    "matrix_vector": [
        Entry(
            """def decode_head(bfloat16(D) X, bfloat16(D) Gain, bfloat16(V,D) W) -> (bfloat16(V) Logit) {
                Sq +=! X(d) * X(d)
                Normed(d) = X(d) * rsqrt(Sq / D + 1e-6) * Gain(d)
                Logit(v) +=! W(v,d) * Normed(d)
            }""",
            "V=32003 D=4096",
            lambda x, g, w: w @ F.rms_norm(x, g.shape, g, 1e-6),
            W=0.02,
        ),
        Entry(
            """def normal_equations(float(M,N) A, float(N) X) -> (Y) {
                T(i) +=! A(i,j) * X(j)
                Y(j) +=! A(i,j) * T(i)
            }""",
            "M=19000 N=2100",
            lambda a, x: a.T @ (a @ x),
        ),
        Entry(
            """def biconjugate(float(N,M) A, float(M) P, float(N) R) -> (Q, S) {
                Q(i) +=! A(i,j) * P(j)
                S(j) +=! R(i) * A(i,j)
            }""",
            "N=7001 M=6999",
            lambda a, p, r: (a @ p, r @ a),
        ),
        Entry(
            """def logistic_step(float(N,D) X, float(N) Y, float(D) W) -> (NewW) {
                Z(n) +=! X(n,d) * W(d)
                G(d) +=! (sigmoid(Z(n)) - Y(n)) * X(n,d) / N
                NewW(d) = W(d) - 0.1 * G(d)
            }""",
            "N=1000000 D=28",
            lambda x, y, w: w - 0.1 * ((x @ w).sigmoid() - y) @ x / len(x),
            Y=(0.0, 1.0),
            W=0.1,
        ),
        Entry(
            """def delta_rule(float(B,K,V) State, float(B,K) Key, float(B,V) Value, float(B,K) Query) -> (Next, Out) {
                Old(b,v) +=! Key(b,k) * State(b,k,v)
                Next(b,k,v) = State(b,k,v) + 0.5 * Key(b,k) * (Value(b,v) - Old(b,v))
                Out(b,v) +=! Query(b,k) * Next(b,k,v)
            }""",
            "B=1536 K=128 V=128",
            lambda s, k, v, q: (
                n := s + 0.5 * k[..., None] * (v[:, None] - k[:, None] @ s),
                einsum("bk,bkv->bv", q, n),
            ),
            Key=0.1,
        ),
        Entry(
            """def power_iteration(double(N,N) A, double(N) X) -> (Next) {
                Y(i) +=! A(i,j) * X(j)
                Norm +=! Y(i) * Y(i)
                Next(i) = Y(i) / sqrt(Norm)
            }""",
            "N=5003",
            lambda a, x: F.normalize(a @ x, dim=0),
        ),
    ],
    "pointwise": [
        Entry(
            """def rotary(bfloat16(B,T,H,D) X, bfloat16(T,D) Cos, bfloat16(T,D) Sin) -> (Y) {
                Turned(b,t,h,d) = d < D / 2 ? -X(b,t,h,d + D/2) : X(b,t,h,d - D/2) where d in 0:D
                Y(b,t,h,d) = X(b,t,h,d) * Cos(t,d) + Turned(b,t,h,d) * Sin(t,d)
            }""",
            "B=4 T=2047 H=32 D=96:8",
            rotary,
        ),
        Entry(
            """def lstm_cell(float(B,4,H) Gates, float(B,H) Cell) -> (Hidden, NewCell) {
                NewCell(b,h) = sigmoid(Gates(b,1,h)) * Cell(b,h) + sigmoid(Gates(b,0,h)) * tanh(Gates(b,2,h))
                Hidden(b,h) = sigmoid(Gates(b,3,h)) * tanh(NewCell(b,h))
            }""",
            "B=4096 H=1150",
            lstm_cell,
            grad=True,
        ),
        Entry(
            """def snake(float(B,C,T) X, float(C) Alpha) -> (Y) {
                Y(b,c,t) = X(b,c,t) + pow(sin(Alpha(c) * X(b,c,t)), 2) / Alpha(c)
            }""",
            "B=8 C=96 T=22050",
            lambda x, a: x + (a[:, None] * x).sin() ** 2 / a[:, None],
            grad=True,
            Alpha=POSITIVE,
        ),
        Entry(
            """def geglu(half(T,2,D) X) -> (Y) {
                Y(t,d) = X(t,0,d) * 0.5 * g * (1 + tanh(0.7978845608 * (g + 0.044715 * g * g * g))) where g = X(t,1,d)
            }""",
            "T=5000 D=5120",
            lambda x: x[:, 0] * F.gelu(x[:, 1], approximate="tanh"),
        ),
        Entry(
            """def squeeze_excite(float(N,C,H,W) X, float(R,C) Down, float(C,R) Up) -> (Y) {
                Pooled(n,c) +=! X(n,c,h,w) / (H*W)
                Z(n,r) +=! Pooled(n,c) * Down(r,c)
                Gate(n,c) +=! relu(Z(n,r)) * Up(c,r)
                Y(n,c,h,w) = X(n,c,h,w) * sigmoid(Gate(n,c))
            }""",
            "N=64 C=240 H=28 W=28 R=10",
            lambda x, a, b: x * ((x.mean((2, 3)) @ a.T).relu() @ b.T).sigmoid()[..., None, None],
        ),
    ],
}
