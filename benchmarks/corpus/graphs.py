"""Graphs, meshes and tables."""

import torch

from .entry import POSITIVE, UNIT, Entry, positions


def rows(table, ids):
    return table.index_select(0, ids.flatten()).unflatten(0, ids.shape)


def summed(like, ids, terms):
    return torch.zeros_like(like).index_add(0, ids, terms)


def edge_softmax(score, target, own):
    top = own.scatter_reduce(0, target[:, None].expand_as(score), score, "amax")
    weight = (score - top[target]).exp()
    return weight / (own - top).exp().index_add(0, target, weight)[target]


def centroids(x, label, old):
    count = summed(old[:, :1], label, torch.ones_like(x[:, :1]))
    return torch.where(count > 0, summed(old, label, x) / count, old)


def spring_forces(x, a, b, rest):
    gap = x[b] - x[a]
    force = gap * (1 - rest / (gap.square().sum(1) + 0.01).sqrt())[:, None]
    return summed(x, a, force).index_add(0, b, -force)


def deposit(x, charge):
    cell, part, grid = (x * 256).long(), (x * 256).frac(), x.new_zeros(257 * 257)
    for i in (0, 1):
        for j in (0, 1):
            share = (part[:, 0] if i else 1 - part[:, 0]) * (part[:, 1] if j else 1 - part[:, 1])
            grid = grid.index_add(0, (cell[:, 0] + i) * 257 + cell[:, 1] + j, charge * share)
    return grid.view(257, 257)


def counts(ids, bins):
    return ids.new_zeros(len(ids), bins, dtype=torch.int32).scatter_add(
        1, ids.long(), torch.ones_like(ids, dtype=torch.int32)
    )


def face_areas(x, face):
    a, b, c = x[face].unbind(1)
    return torch.linalg.cross(b - a, c - a).norm(dim=1) / 2


KINDS = {
    "lookup": [
        Entry(
            """def token_embedding(int64(B,T) Ids, float(V,D) Table, float(T,D) Position) -> (Y) {
                Y(b,t,d) = Table(Ids(b,t), d) * sqrt(float(D)) + Position(t,d)
            }""",
            "B=32 T=512 V=30522 D=768",
            lambda i, t, p: rows(t, i) * t.shape[1] ** 0.5 + p,
            grad=True,
            Ids="V",
        ),
        Entry(
            """def sparse_matvec(float(N,K) Value, int32(N,K) Column, float(N) X) -> (Y) {
                Y(i) +=! Value(i,k) * X(Column(i,k))
            }""",
            "N=700001 K=27",
            lambda v, c, x: (v * x[c]).sum(1),
            Column="N",
        ),
        Entry(
            """def edge_scores(float(N,D) X, int64(E) Source, int64(E) Target) -> (Score) {
                Score(e) +=! X(Source(e), d) * X(Target(e), d)
            }""",
            "N=89250 D=100 E=899756",
            lambda x, s, t: (rows(x, s) * rows(x, t)).sum(1),
            grad=True,
            Source="N",
            Target="N",
        ),
        Entry(
            """def edge_max(float(N,C) X, int64(N,K) Near) -> (Y) { Y(n,c) max=! X(Near(n,k), c) - X(n,c) }""",
            "N=65536 C=64 K=20",
            lambda x, i: (x[i] - x[:, None]).amax(1),
            Near="N",
        ),
        Entry(
            """def sage_layer(float(N,C) X, int64(B,K) Near, float(F,C) W) -> (Y) {
                Mean(b,c) +=! X(Near(b,k), c) / K
                Y(b,f) +=! Mean(b,c) * W(f,c)
                Y(b,f) = relu(Y(b,f))
            }""",
            "N=232965 C=150 B=25600 K=10 F=128",
            lambda x, i, w: (x[i].mean(1) @ w.T).relu(),
            Near="N",
        ),
        Entry(
            """def quantised_distances(float(Q,M,256) Table, uint8(N,M) Code) -> (Dist) {
                Dist(q,n) +=! Table(q, m, Code(n,m))
            }""",
            "Q=24 M=16 N=500000",
            lambda t, c: t[:, positions(c, 1), c.long()].sum(2),
            Table=UNIT,
            Code=256,
        ),
        Entry(
            """def face_areas(float(V,3) X, int32(F,3) Face) -> (Area) {
                A(f,k) = X(Face(f,1), k) - X(Face(f,0), k)
                B(f,k) = X(Face(f,2), k) - X(Face(f,0), k)
                Area(f) = 0.5 * norm3d(A(f,1) * B(f,2) - A(f,2) * B(f,1), A(f,2) * B(f,0) - A(f,0) * B(f,2),
                    A(f,0) * B(f,1) - A(f,1) * B(f,0))
            }""",
            "V=1100000 F=2199996",
            face_areas,
            Face="V",
        ),
    ],
    "scatter": [
        Entry(
            """def message_passing(float(N,D) X, int64(E) Source, int64(E) Target, float(E) Weight) -> (float(N,D) Y) {
                Y(Target(e), d) +=! Weight(e) * X(Source(e), d)
            }""",
            "N=100000 D=47 E=1200007",
            lambda x, s, t, w: summed(x, t, w[:, None] * rows(x, s)),
            grad=True,
            Source="N",
            Target="N",
        ),
        Entry(
            """def edge_softmax(float(E,H) Score, int64(E) Target, float(N,H) Own) -> (P) {
                Top(n,h) = Own(n,h)
                Top(Target(e), h) max= Score(e,h)
                Weight(e,h) = exp(Score(e,h) - Top(Target(e), h))
                Sum(n,h) = exp(Own(n,h) - Top(n,h))
                Sum(Target(e), h) += Weight(e,h)
                P(e,h) = Weight(e,h) / Sum(Target(e), h)
            }""",
            "E=2000000 H=4 N=150001",
            edge_softmax,
            Target="N",
        ),
        Entry(
            """def centroids(float(N,D) X, int64(N) Label, float(K,D) Old) -> (New) {
                Sum(k,d) = 0.0 where k in 0:K, d in 0:D
                Count(k) = 0.0 where k in 0:K
                Sum(Label(n), d) += X(n,d)
                Count(Label(n)) += 1.0
                New(k,d) = Count(k) > 0 ? Sum(k,d) / Count(k) : Old(k,d)
            }""",
            "N=500000 D=39 K=300",
            centroids,
            Label="K",
        ),
        Entry(
            """def histograms(uint8(B,N) Pixel) -> (int32(B,256) Count) { Count(b, Pixel(b,n)) +=! 1 }""",
            "B=12 N=2073600",
            lambda x: counts(x, 256),
            Pixel=256,
        ),
        Entry(
            """def confusion_matrix(int64(N) Actual, int64(N) Guess) -> (int32(19,19) Count) {
                Count(Actual(n), Guess(n)) +=! 1
            }""",
            "N=4194304",
            lambda a, g: counts((a * 19 + g)[None], 361).view(19, 19),
            Actual=19,
            Guess=19,
        ),
        Entry(
            """def page_rank(float(N) Rank, float(N) Degree, int32(E) Source, int32(E) Target) -> (Next) {
                Next(n) = 0.15 / N where n in 0:N
                Next(Target(e)) += 0.85 * Rank(Source(e)) / Degree(Source(e))
            }""",
            "N=875713 E=5105039",
            lambda r, d, s, t: 0.15 / len(r) + summed(r, t, 0.85 * (r / d)[s]),
            Rank=UNIT,
            Degree=(1.0, 9.0),
            Source="N",
            Target="N",
        ),
        Entry(
            """def spring_forces(float(N,3) X, int64(E) A, int64(E) B, float(E) Rest) -> (float(N,3) Force) {
                Gap(e,k) = X(B(e), k) - X(A(e), k)
                Sq(e) +=! Gap(e,k) * Gap(e,k)
                Pull(e,k) = Gap(e,k) * (1 - Rest(e) / sqrt(Sq(e) + 0.01))
                Force(A(e), k) +=! Pull(e,k)
                Force(B(e), k) += -Pull(e,k)
            }""",
            "N=500000 E=2999999",
            spring_forces,
            A="N",
            B="N",
            Rest=POSITIVE,
        ),
        Entry(
            """def deposit(float(N,2) X, float(N) Charge) -> (float(257,257) Grid) {
                Cell(n,k) = int32(X(n,k) * 256)
                Part(n,k) = X(n,k) * 256 - Cell(n,k)
                Grid(Cell(n,0) + i, Cell(n,1) + j) +=! Charge(n) * (i == 1 ? Part(n,0) : 1 - Part(n,0))
                    * (j == 1 ? Part(n,1) : 1 - Part(n,1)) where i in 0:2, j in 0:2
            }""",
            "N=3000000",
            deposit,
            X=UNIT,
        ),
    ],
    "semiring": [
        Entry(
            """def viterbi_step(float(B,S) Score, float(S,S) Move, float(B,S) Emit) -> (Next) {
                Best(b,j) max=! Score(b,i) + Move(i,j)
                Next(b,j) = Best(b,j) + Emit(b,j)
            }""",
            "B=1000 S=425",
            lambda s, m, e: (s[:, :, None] + m).amax(1) + e,
        ),
        Entry(
            """def log_matmul(float(B,N,K) A, float(B,K,M) C) -> (Y) {
                Top(b,i,j) max=! A(b,i,k) + C(b,k,j)
                Sum(b,i,j) +=! exp(A(b,i,k) + C(b,k,j) - Top(b,i,j))
                Y(b,i,j) = log(Sum(b,i,j)) + Top(b,i,j)
            }""",
            "B=200 N=64 K=64 M=64",
            lambda a, c: (a[..., None] + c[:, None]).logsumexp(2),
            grad=True,
        ),
        Entry(
            """def widest_paths(float(N,N) Width) -> (Next) {
                Next(i,j) = Width(i,j)
                Next(i,j) max= min(Width(i,k), Width(k,j))
            }""",
            "N=777",
            lambda w: torch.maximum(w, torch.minimum(w[:, :, None], w).amax(1)),
        ),
        Entry(
            """def weighted_jaccard(float(N,D) A, float(M,D) B) -> (S) {
                Shared(i,j) +=! min(A(i,d), B(j,d))
                Either(i,j) +=! max(A(i,d), B(j,d))
                S(i,j) = Shared(i,j) / Either(i,j)
            }""",
            "N=1000 M=1501 D=166",
            lambda a, b: torch.minimum(a[:, None], b).sum(2) / torch.maximum(a[:, None], b).sum(2),
            A=UNIT,
            B=UNIT,
        ),
        Entry(
            """def hamming(uint8(N,L) A, uint8(M,L) B) -> (Dist) { Dist(i,j) +=! A(i,l) != B(j,l) ? 1 : 0 }""",
            "N=2000 M=1777 L=150",
            lambda a, b: (a[:, None] != b).sum(2, dtype=torch.int32),
            A=4,
            B=4,
        ),
    ],
}
