"""Losses and optimiser steps."""

import torch.nn.functional as F

from .entry import POSITIVE, UNIT, Entry, positions, wide


def focal_loss(x, y):
    p = x.sigmoid()
    return ((1 - p * y - (1 - p) * (1 - y)) ** 2 * F.binary_cross_entropy_with_logits(x, y, reduction="none")).mean()


def dice_loss(x, mask):
    p = x.sigmoid()
    return 1 - (2 * (p * mask).sum((0, 2)) + 1) / (p.sum((0, 2)) + mask.sum((0, 2)) + 1)


def clip_loss(a, b):
    logits, label = a @ b.T / 0.07, positions(a, 0)
    return (F.cross_entropy(logits, label) + F.cross_entropy(logits.T, label)) / 2


def adam(p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 0.01 * (m / 0.65) / ((v / 0.01).sqrt() + 1e-8), m, v


def lamb(p, m, v):
    update = m / (v.sqrt() + 1e-6) + 0.01 * p
    return p - 0.01 * p.square().sum().sqrt() / update.square().sum().sqrt() * update


def adafactor(p, g, row, column):
    row, column = 0.9 * row + 0.1 * g.square().mean(1), 0.9 * column + 0.1 * g.square().mean(0)
    return p - 0.01 * g * (row[:, None] * column / row.mean()).rsqrt(), row, column


def newton_schulz(x):
    a = x @ x.T
    return 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x


def unitwise_clip(p, g):
    return g * (0.5 * p.norm(dim=1, keepdim=True) / g.norm(dim=1, keepdim=True)).clamp(max=1)


KINDS = {
    "loss": [
        Entry(
            """def smoothed_cross_entropy(float(N,V) X, int64(N) Label) -> (Loss) {
                Top(n) max=! X(n,v)
                Sum(n) +=! exp(X(n,v) - Top(n))
                LogP(n,v) = X(n,v) - Top(n) - log(Sum(n))
                Mean(n) +=! LogP(n,v) / V
                Loss +=! -(0.9 * LogP(n, Label(n)) + 0.1 * Mean(n)) / N
            }""",
            "N=2048 V=21843",
            lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
            grad=True,
            Label="V",
        ),
        Entry(
            """def pixel_cross_entropy(float(N,C,H,W) X, int64(N,H,W) Label) -> (Loss) {
                Top(n,h,w) max=! X(n,c,h,w)
                Sum(n,h,w) +=! exp(X(n,c,h,w) - Top(n,h,w))
                Loss(n,h,w) = log(Sum(n,h,w)) + Top(n,h,w) - X(n, Label(n,h,w), h, w)
            }""",
            "N=4 C=19 H=385 W=769",
            lambda x, y: F.cross_entropy(x, y, reduction="none"),
            grad=True,
            Label="C",
        ),
        Entry(
            """def distillation(bfloat16(N,V) Student, bfloat16(N,V) Teacher) -> (Loss) {
                S(n,v) = float(Student(n,v)) / 2
                T(n,v) = float(Teacher(n,v)) / 2
                TopS(n) max=! S(n,v)
                TopT(n) max=! T(n,v)
                SumS(n) +=! exp(S(n,v) - TopS(n))
                SumT(n) +=! exp(T(n,v) - TopT(n))
                Loss(n) +=! exp(t) * (t - s)
                    where s = S(n,v) - TopS(n) - log(SumS(n)), t = T(n,v) - TopT(n) - log(SumT(n))
            }""",
            "N=1000 V=32000",
            lambda s, t: F.kl_div((wide(s) / 2).log_softmax(1), (wide(t) / 2).softmax(1), reduction="none").sum(1),
        ),
        Entry(
            """def focal_loss(float(N,C) X, float(N,C) Y) -> (Loss) {
                P(n,c) = sigmoid(X(n,c))
                Pt(n,c) = P(n,c) * Y(n,c) + (1 - P(n,c)) * (1 - Y(n,c))
                Bce(n,c) = max(X(n,c), 0) - X(n,c) * Y(n,c) + log1p(exp(-abs(X(n,c))))
                Total +=! (1 - Pt(n,c)) * (1 - Pt(n,c)) * Bce(n,c)
                Loss = Total / (N*C)
            }""",
            "N=201600 C=80",
            focal_loss,
            Y=UNIT,
        ),
        Entry(
            """def dice_loss(float(N,C,V) X, float(N,C,V) Mask) -> (Loss) {
                Both(c) +=! sigmoid(X(n,c,v)) * Mask(n,c,v)
                Predicted(c) +=! sigmoid(X(n,c,v))
                Actual(c) +=! Mask(n,c,v)
                Loss(c) = 1 - (2 * Both(c) + 1) / (Predicted(c) + Actual(c) + 1)
            }""",
            "N=2 C=3 V=2097152",
            dice_loss,
            grad=True,
            Mask=UNIT,
        ),
        Entry(
            """def clip_loss(float(N,D) Image, float(N,D) Text) -> (Loss) {
                Logit(i,j) +=! Image(i,d) * Text(j,d) / 0.07
                Rows(i) +=! exp(Logit(i,j))
                Columns(j) +=! exp(Logit(i,j))
                Loss +=! (log(Rows(i)) + log(Columns(i)) - 2 * Logit(i,i)) / (2*N)
            }""",
            "N=4096 D=256",
            clip_loss,
            grad=True,
            Image=0.06,
            Text=0.06,
        ),
        Entry(
            """def info_nce(float(N,D) Query, float(M,D) Key, int64(N) Match) -> (Loss) {
                Score(n,m) +=! Query(n,d) * Key(m,d)
                Top(n) max=! Score(n,m)
                Sum(n) +=! exp(Score(n,m) - Top(n))
                Loss(n) = Top(n) + log(Sum(n)) - Score(n, Match(n))
            }""",
            "N=12000 M=15001 D=64",
            lambda q, k, y: F.cross_entropy(q @ k.T, y, reduction="none"),
            Query=0.3,
            Match="M",
        ),
        Entry(
            """def triplet_loss(float(N,D) Anchor, float(N,D) Near, float(N,D) Far) -> (Loss) {
                Dn(n) +=! pow(Anchor(n,d) - Near(n,d), 2)
                Df(n) +=! pow(Anchor(n,d) - Far(n,d), 2)
                Loss(n) = max(sqrt(Dn(n)) - sqrt(Df(n)) + 1, 0)
            }""",
            "N=60000 D=200",
            lambda a, p, n: F.triplet_margin_loss(a, p, n, eps=0, reduction="none"),
        ),
        Entry(
            """def total_variation(float(N,C,H,W) X) -> (Loss) {
                Down(n) +=! abs(X(n,c,h+1,w) - X(n,c,h,w))
                Across(n) +=! abs(X(n,c,h,w+1) - X(n,c,h,w))
                Loss(n) = (Down(n) + Across(n)) / (C*H*W)
            }""",
            "N=10 C=3 H=600 W=800",
            lambda x: (x.diff(dim=2).abs().sum((1, 2, 3)) + x.diff(dim=3).abs().sum((1, 2, 3))) / x[0].numel(),
            grad=True,
        ),
    ],
    "optimiser": [
        Entry(
            """def adam(float(N) P, float(N) G, float(N) M, float(N) V) -> (NewP, NewM, NewV) {
                NewM(i) = 0.9 * M(i) + 0.1 * G(i)
                NewV(i) = 0.999 * V(i) + 0.001 * G(i) * G(i)
                MHat(i) = NewM(i) / 0.65
                VHat(i) = NewV(i) / 0.01
                NewP(i) = P(i) - 0.01 * MHat(i) / (sqrt(VHat(i)) + 1e-8)
            }""",
            "N=11689513",
            adam,
            V=POSITIVE,
        ),
        Entry(
            """def lamb(float(R,C) P, float(R,C) M, float(R,C) V) -> (NewP) {
                Weight +=! P(r,c) * P(r,c)
                Update(r,c) = M(r,c) / (sqrt(V(r,c)) + 1e-6) + 0.01 * P(r,c)
                Step +=! Update(r,c) * Update(r,c)
                NewP(r,c) = P(r,c) - 0.01 * sqrt(Weight) / sqrt(Step) * Update(r,c)
            }""",
            "R=30522 C=768",
            lamb,
            V=POSITIVE,
        ),
        Entry(
            """def adafactor(float(R,C) P, float(R,C) G, float(R) Row, float(C) Col) -> (NewP, NewRow, NewCol) {
                NewRow(r) = 0.9 * Row(r)
                NewRow(r) += 0.1 * G(r,c) * G(r,c) / C
                NewCol(c) = 0.9 * Col(c)
                NewCol(c) += 0.1 * G(r,c) * G(r,c) / R
                Mean +=! NewRow(r) / R
                NewP(r,c) = P(r,c) - 0.01 * G(r,c) * rsqrt(NewRow(r) * NewCol(c) / Mean)
            }""",
            "R=2816 C=10240",
            adafactor,
            Row=POSITIVE,
            Col=POSITIVE,
        ),
        Entry(
            """def newton_schulz(float(R,C) X) -> (Y) {
                A(i,j) +=! X(i,c) * X(j,c)
                AA(i,j) +=! A(i,k) * A(k,j)
                B(i,j) = -4.775 * A(i,j) + 2.0315 * AA(i,j)
                BX(i,c) +=! B(i,j) * X(j,c)
                Y(i,c) = 3.4445 * X(i,c) + BX(i,c)
            }""",
            "R=768 C=3072",
            newton_schulz,
            X=0.01,
        ),
        Entry(
            """def unitwise_clip(float(R,C) P, float(R,C) G) -> (Clipped) {
                Pn(r) +=! P(r,c) * P(r,c)
                Gn(r) +=! G(r,c) * G(r,c)
                Clipped(r,c) = G(r,c) * min(0.5 * sqrt(Pn(r)) / sqrt(Gn(r)), 1)
            }""",
            "R=1536 C=6913",
            unitwise_clip,
        ),
        Entry(
            """def private_mean(float(B,N) G, float(N) Noise) -> (Mean) {
                Sq(b) +=! G(b,i) * G(b,i)
                Sum(i) +=! G(b,i) / max(sqrt(Sq(b)), 1)
                Mean(i) = (Sum(i) + 0.01 * Noise(i)) / B
            }""",
            "B=50 N=620362",
            lambda g, z: ((g / g.square().sum(1, keepdim=True).sqrt().clamp(min=1)).sum(0) + 0.01 * z) / len(g),
        ),
    ],
}
