"""Physics and chemistry."""

from functools import partial

import torch
from torch import einsum

from .entry import POSITIVE, UNIT, Entry


def squared_distances(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def gravity(x, mass):
    gap = x[None] - x[:, None]
    return (gap * (mass * (gap.square().sum(2) + 0.01) ** -1.5)[..., None]).sum(1)


def lennard_jones(x):
    s = (0.1 / (squared_distances(x, x) + 0.05)) ** 3
    return (4 * (s * s - s)).triu(1).sum((1, 2))


def gaussian_splats(pixel, centre, conic, colour):
    dx, dy = (pixel[:, None] - centre).unbind(2)
    return (-20 * (conic[:, 0] * dx * dx + conic[:, 1] * dy * dy)).exp() @ colour


def biot_savart(x, wire, current):
    r = x[:, None] - wire
    return (torch.linalg.cross(current[None], r) * (r.square().sum(2, keepdim=True) + 0.01) ** -1.5).sum(1)


def structure_factor(k, x, charge):
    phase = k @ x.T
    return (phase.cos() @ charge).square() + (phase.sin() @ charge).square()


def diffusion(u, k):
    c, kc = u[1:-1, 1:-1], k[1:-1, 1:-1]
    sides = (
        (u[2:, 1:-1], k[2:, 1:-1]),
        (u[:-2, 1:-1], k[:-2, 1:-1]),
        (u[1:-1, 2:], k[1:-1, 2:]),
        (u[1:-1, :-2], k[1:-1, :-2]),
    )
    return c + 0.05 * sum((kc + kn) * (un - c) for un, kn in sides)


def acoustic_wave(u, old, speed, c):
    def at(k, axis):
        return u.roll(-k, axis)[4:-4, 4:-4, 4:-4]

    laplacian = sum(c[k] * (at(k - 4, 0) + at(k - 4, 1) + at(k - 4, 2)) for k in range(9))
    return 2 * u[4:-4, 4:-4, 4:-4] - old + speed * laplacian


def periodic_laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def gray_scott(u, v):
    rate = u * v * v
    return u + 0.16 * periodic_laplacian(u) - rate + 0.035 * (1 - u), v + 0.08 * periodic_laplacian(v) + rate - 0.1 * v


def two_heat_steps(u):
    for _ in range(2):
        faces = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        u = 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * (faces + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2])
    return u


def burgers(u):
    flux = 0.25 * (u[:, 1:] ** 2 + u[:, :-1] ** 2) - 0.5 * torch.maximum(u[:, 1:].abs(), u[:, :-1].abs()) * u.diff()
    return u[:, 1:-1] - 0.1 * flux.diff()


def poisson_residual(u, f):
    r = f[1:-1, 1:-1] - (4 * u[1:-1, 1:-1] - u[2:, 1:-1] - u[:-2, 1:-1] - u[1:-1, 2:] - u[1:-1, :-2])
    return r, r.square().sum()


def lattice_collision(f, velocity, weight):
    density = f.sum(0)
    u = einsum("qyx,qa->ayx", f, velocity) / density
    along = einsum("qa,ayx->qyx", velocity, u)
    return f + 0.6 * (weight[:, None, None] * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * u.square().sum(0)) - f)


def link_product(ar, ai, br, bi):
    times = partial(einsum, "ikn,kjn->ijn")
    return times(ar, br) - times(ai, bi), times(ar, bi) + times(ai, br)


def elastic_stress(f):
    eye = torch.eye(3, dtype=f.dtype, device=f.device)[..., None]
    strain = 0.5 * (einsum("kin,kjn->ijn", f, f) - eye)
    return einsum("ikn,kjn->ijn", f, 1.5 * einsum("iin->n", strain) * eye + 1.6 * strain)


KINDS = {
    "pair_sum": [
        Entry(
            """def gravity(float(N,3) X, float(N) Mass) -> (Acc) {
                R2(i,j) +=! (X(j,k) - X(i,k)) * (X(j,k) - X(i,k))
                Acc(i,k) +=! Mass(j) * (X(j,k) - X(i,k)) * pow(R2(i,j) + 0.01, -1.5)
            }""",
            "N=8191",
            gravity,
            Mass=POSITIVE,
        ),
        Entry(
            """def lennard_jones(float(B,N,3) X) -> (Energy) {
                R2(b,i,j) +=! d * d where d = X(b,i,k) - X(b,j,k)
                S6(b,i,j) = pow(0.1 / (R2(b,i,j) + 0.05), 3)
                Energy(b) +=! i < j ? 4 * (S6(b,i,j) * S6(b,i,j) - S6(b,i,j)) : 0.0
            }""",
            "B=600 N=216",
            lennard_jones,
            grad=True,
            X=UNIT,
        ),
        Entry(
            """def probe_potential(float(P,3) Probe, float(N,3) X, float(N) Charge) -> (V) {
                V(p) +=! Charge(n) / sqrt(dx*dx + dy*dy + dz*dz + 0.01)
                    where dx = Probe(p,0) - X(n,0), dy = Probe(p,1) - X(n,1), dz = Probe(p,2) - X(n,2)
            }""",
            "P=19 N=2000003",
            lambda p, x, q: (q * (squared_distances(p, x) + 0.01).rsqrt()).sum(1),
            Charge=POSITIVE,
        ),
        Entry(
            """def kernel_regression(float(N,D) X, float(M,D) Y, float(M,E) Value) -> (Out) {
                D2(i,j) +=! pow(X(i,d) - Y(j,d), 2)
                K(i,j) = exp(-0.5 * D2(i,j))
                Num(i,e) +=! K(i,j) * Value(j,e)
                Den(i) +=! K(i,j)
                Out(i,e) = Num(i,e) / Den(i)
            }""",
            "N=5000 M=3001 D=5 E=2",
            lambda x, y, v: (-0.5 * squared_distances(x, y)).softmax(1) @ v,
            grad=True,
        ),
        Entry(
            """def chamfer(float(B,N,3) X, float(B,M,3) Y) -> (Loss) {
                D2(b,i,j) +=! (X(b,i,k) - Y(b,j,k)) * (X(b,i,k) - Y(b,j,k))
                ToY(b,i) min=! D2(b,i,j)
                ToX(b,j) min=! D2(b,i,j)
                Loss(b) +=! ToY(b,i) / N
                Loss(b) += ToX(b,j) / M
            }""",
            "B=16 N=2048 M=2500",
            lambda x, y: (d := squared_distances(x, y)).amin(2).mean(1) + d.amin(1).mean(1),
        ),
        Entry(
            """def gaussian_splats(float(P,2) Pixel, float(G,2) Centre, float(G,2) Conic, float(G,3) Colour) -> (Y) {
                Alpha(p,g) = exp(-20 * (Conic(g,0) * dx * dx + Conic(g,1) * dy * dy))
                    where dx = Pixel(p,0) - Centre(g,0), dy = Pixel(p,1) - Centre(g,1)
                Y(p,c) +=! Alpha(p,g) * Colour(g,c)
            }""",
            "P=65536 G=500",
            gaussian_splats,
            grad=True,
            Pixel=UNIT,
            Centre=UNIT,
            Conic=POSITIVE,
        ),
        Entry(
            """def biot_savart(float(N,3) X, float(M,3) Wire, float(M,3) Current) -> (Field) {
                R(i,j,k) = X(i,k) - Wire(j,k)
                R2(i,j) +=! R(i,j,k) * R(i,j,k)
                Field(i,k) +=! (Current(j,a) * R(i,j,b) - Current(j,b) * R(i,j,a)) * s * s * s
                    where k in 0:3, a = (k + 1) % 3, b = (k + 2) % 3, s = rsqrt(R2(i,j) + 0.01)
            }""",
            "N=400000 M=96",
            biot_savart,
        ),
        Entry(
            """def structure_factor(float(Q,3) K, float(N,3) X, float(N) Charge) -> (S) {
                Phase(q,n) +=! K(q,a) * X(n,a)
                Re(q) +=! Charge(n) * cos(Phase(q,n))
                Im(q) +=! Charge(n) * sin(Phase(q,n))
                S(q) = Re(q) * Re(q) + Im(q) * Im(q)
            }""",
            "Q=1330 N=50000",
            structure_factor,
        ),
        Entry(
            """def mixture_likelihood(float(N,D) X, float(K,D) Mu, float(K,D) Sd, float(K) LogWeight) -> (L) {
                Z(n,k) +=! -0.5 * pow((X(n,d) - Mu(k,d)) / Sd(k,d), 2) - log(Sd(k,d))
                Top(n) max=! Z(n,k) + LogWeight(k)
                Sum(n) +=! exp(Z(n,k) + LogWeight(k) - Top(n))
                L(n) = Top(n) + log(Sum(n))
            }""",
            "N=100000 K=48 D=13",
            lambda x, m, s, w: ((-0.5 * ((x[:, None] - m) / s) ** 2 - s.log()).sum(2) + w).logsumexp(1),
            grad=True,
            Sd=POSITIVE,
        ),
    ],
    "stencil": [
        Entry(
            """def diffusion(float(H,W) U, float(H,W) K) -> (V) {
                V(i,j) = u + 0.05 * ((k + K(i+2,j+1)) * (U(i+2,j+1) - u) + (k + K(i,j+1)) * (U(i,j+1) - u)
                        + (k + K(i+1,j+2)) * (U(i+1,j+2) - u) + (k + K(i+1,j)) * (U(i+1,j) - u))
                    where u = U(i+1,j+1), k = K(i+1,j+1)
            }""",
            "H=4099 W=4099",
            diffusion,
            grad=True,
            K=POSITIVE,
        ),
        Entry(
            """def acoustic_wave(float(P,Q,R) U, float(D,H,W) Old, float(D,H,W) Speed, float(9) C) -> (New) {
                Lap(z,y,x) +=! C(k) * (U(z+k,y+4,x+4) + U(z+4,y+k,x+4) + U(z+4,y+4,x+k))
                    where z in 0:D, y in 0:H, x in 0:W
                New(z,y,x) = 2 * U(z+4,y+4,x+4) - Old(z,y,x) + Speed(z,y,x) * Lap(z,y,x)
            }""",
            "P=208:11 Q=258:12 R=309:13 D=200:3 H=250:4 W=301:5",
            acoustic_wave,
            Speed=UNIT,
        ),
        Entry(
            """def gray_scott(float(H,W) U, float(H,W) V) -> (NewU, NewV) {
                Lu(i,j) = U((i+1)%H, j) + U((i-1)%H, j) + U(i, (j+1)%W) + U(i, (j-1)%W) - 4 * U(i,j)
                Lv(i,j) = V((i+1)%H, j) + V((i-1)%H, j) + V(i, (j+1)%W) + V(i, (j-1)%W) - 4 * V(i,j)
                Rate(i,j) = U(i,j) * V(i,j) * V(i,j)
                NewU(i,j) = U(i,j) + 0.16 * Lu(i,j) - Rate(i,j) + 0.035 * (1 - U(i,j))
                NewV(i,j) = V(i,j) + 0.08 * Lv(i,j) + Rate(i,j) - 0.1 * V(i,j)
            }""",
            "H=3000 W=3000",
            gray_scott,
            U=UNIT,
            V=UNIT,
        ),
        Entry(
            """def two_heat_steps(float(D,H,W) U) -> (Y) {
                V(i,j,k) = 0.4 * U(i+1,j+1,k+1) + 0.1 * (U(i,j+1,k+1) + U(i+2,j+1,k+1) + U(i+1,j,k+1)
                    + U(i+1,j+2,k+1) + U(i+1,j+1,k) + U(i+1,j+1,k+2))
                Y(i,j,k) = 0.4 * V(i+1,j+1,k+1) + 0.1 * (V(i,j+1,k+1) + V(i+2,j+1,k+1) + V(i+1,j,k+1)
                    + V(i+1,j+2,k+1) + V(i+1,j+1,k) + V(i+1,j+1,k+2))
            }""",
            "D=256 H=256 W=256",
            two_heat_steps,
        ),
        Entry(
            """def stencil_27(double(P,Q,R) U, double(3,3,3,D,H,W) C) -> (V) {
                V(z,y,x) +=! C(a,b,c,z,y,x) * U(z+a,y+b,x+c)
            }""",
            "P=102:5 Q=102:6 R=102:7 D=100:3 H=100:4 W=100:5",
            lambda u, c: (u.unfold(0, 3, 1).unfold(1, 3, 1).unfold(2, 3, 1) * c.permute(3, 4, 5, 0, 1, 2)).sum(
                (3, 4, 5)
            ),
        ),
        Entry(
            """def burgers(float(B,N) U) -> (V) {
                Flux(b,i) = 0.25 * (l*l + r*r) - 0.5 * max(abs(l), abs(r)) * (r - l) where l = U(b,i), r = U(b,i+1)
                V(b,i) = U(b,i+1) - 0.1 * (Flux(b,i+1) - Flux(b,i))
            }""",
            "B=300 N=65538",
            burgers,
        ),
        Entry(
            """def poisson_residual(double(H,W) U, double(H,W) F) -> (R, Norm) {
                R(i,j) = F(i+1,j+1) - (4 * U(i+1,j+1) - U(i,j+1) - U(i+2,j+1) - U(i+1,j) - U(i+1,j+2))
                Norm +=! R(i,j) * R(i,j)
            }""",
            "H=2049 W=4097",
            poisson_residual,
        ),
    ],
    "short_axes": [
        Entry(
            """def spectral_gradient(float(E,P,P,P) U, float(P,P) D) -> (Ur, Us, Ut) {
                Ur(e,i,j,k) +=! D(i,l) * U(e,l,j,k)
                Us(e,i,j,k) +=! D(j,l) * U(e,i,l,k)
                Ut(e,i,j,k) +=! D(k,l) * U(e,i,j,l)
            }""",
            "E=20000 P=7:4",
            lambda u, d: (einsum("il,eljk->eijk", d, u), einsum("jl,eilk->eijk", d, u), u @ d.T),
        ),
        Entry(
            """def element_stiffness(float(E,Q,A,3) Grad, float(E,Q,3,3) Metric) -> (K) {
                K(e,a,b) +=! Grad(e,q,a,i) * Metric(e,q,i,j) * Grad(e,q,b,j)
            }""",
            "E=60000 Q=4 A=10",
            lambda g, m: einsum("eqaj,eqbj->eab", g @ m, g),
        ),
        Entry(
            """def clebsch_gordan(float(N,C,5) X, float(N,7) Y, float(5,7,9) Coupling) -> (Z) {
                Z(n,c,k) +=! Coupling(i,j,k) * X(n,c,i) * Y(n,j)
            }""",
            "N=30011 C=32",
            lambda x, y, c: x @ einsum("ijk,nj->nik", c, y),
            grad=True,
        ),
        Entry(
            """def triples_term(float(V,V,O,O) T, float(V,O,V,V) Integral) -> (R) {
                R(a,b,c,i,j,k) +=! T(a,d,i,j) * Integral(b,k,c,d)
            }""",
            "V=29:4 O=11:3",
            lambda t, v: einsum("adij,bkcd->abcijk", t, v),
        ),
        Entry(
            """def fock_matrix(double(N,N,N,N) Eri, double(N,N) Density) -> (Fock) {
                J(p,q) +=! Eri(p,q,r,s) * Density(r,s)
                K(p,q) +=! Eri(p,r,q,s) * Density(r,s)
                Fock(p,q) = 2 * J(p,q) - K(p,q)
            }""",
            "N=66",
            lambda e, d: 2 * einsum("pqrs,rs->pq", e, d) - einsum("prqs,rs->pq", e, d),
        ),
        Entry(
            """def two_qubit_gate(float(A,2,B,2,C) State, float(2,2,2,2) Gate) -> (Next) {
                Next(a,i,b,j,c) +=! Gate(i,j,k,l) * State(a,k,b,l,c)
            }""",
            "A=512 B=1024 C=8",
            lambda s, g: einsum("ijkl,akblc->aibjc", g, s),
        ),
        Entry(
            """def environment_update(float(D,M,D) Left, float(D,S,D) A, float(M,S,S,M) Op) -> (Next) {
                T1(m,b,s,c) +=! Left(a,m,b) * A(a,s,c)
                T2(b,c,t,n) +=! T1(m,b,s,c) * Op(m,s,t,n)
                Next(c,n,d) +=! T2(b,c,t,n) * A(b,t,d)
            }""",
            "D=500 M=5 S=3",
            lambda e, a, w: einsum("bctn,btd->cnd", einsum("mbsc,mstn->bctn", einsum("amb,asc->mbsc", e, a), w), a),
        ),
        Entry(
            """def covariance_update(float(N,6,6) F, float(N,6,6) P, float(6,6) Noise) -> (Next) {
                FP(n,i,k) +=! F(n,i,j) * P(n,j,k)
                Next(n,i,l) +=! FP(n,i,k) * F(n,l,k)
                Next(n,i,l) += Noise(i,l)
            }""",
            "N=250000",
            lambda f, p, q: f @ p @ f.mT + q,
            grad=True,
        ),
        Entry(
            """def khatri_rao(float(I,J,K) X, float(J,R) B, float(K,R) C) -> (A) {
                A(i,r) +=! X(i,j,k) * B(j,r) * C(k,r)
            }""",
            "I=300 J=280 K=310 R=12",
            lambda x, b, c: (x @ c * b).sum(1),
        ),
    ],
    "batch_innermost": [
        Entry(
            """def link_product(float(3,3,N) Ar, float(3,3,N) Ai, float(3,3,N) Br, float(3,3,N) Bi) -> (Cr, Ci) {
                Cr(i,j,n) +=! Ar(i,k,n) * Br(k,j,n) - Ai(i,k,n) * Bi(k,j,n)
                Ci(i,j,n) +=! Ar(i,k,n) * Bi(k,j,n) + Ai(i,k,n) * Br(k,j,n)
            }""",
            "N=663552",
            link_product,
        ),
        Entry(
            """def lattice_collision(float(9,H,W) F, float(9,2) Velocity, float(9) Weight) -> (Next) {
                Density(y,x) +=! F(q,y,x)
                U(a,y,x) +=! F(q,y,x) * Velocity(q,a) / Density(y,x)
                Along(q,y,x) +=! Velocity(q,a) * U(a,y,x)
                U2(y,x) +=! U(a,y,x) * U(a,y,x)
                Eq(q,y,x) = Weight(q) * Density(y,x) * (1 + 3*e + 4.5*e*e - 1.5 * U2(y,x)) where e = Along(q,y,x)
                Next(q,y,x) = F(q,y,x) + 0.6 * (Eq(q,y,x) - F(q,y,x))
            }""",
            "H=1000 W=2001",
            lattice_collision,
            F=POSITIVE,
            Weight=UNIT,
        ),
        Entry(
            """def elastic_stress(float(3,3,N) F) -> (P) {
                C(i,j,n) +=! F(k,i,n) * F(k,j,n)
                Strain(i,j,n) = 0.5 * (C(i,j,n) - (i == j ? 1 : 0))
                Trace(n) +=! Strain(i,i,n)
                S(i,j,n) = 1.6 * Strain(i,j,n) + (i == j ? 1.5 * Trace(n) : 0.0)
                P(i,j,n) +=! F(i,k,n) * S(k,j,n)
            }""",
            "N=1500007",
            elastic_stress,
            grad=True,
        ),
        Entry(
            """def triangle_update(float(N,N,C) A, float(N,N,C) B, float(N,N,C) Gate) -> (Z) {
                T(i,j,c) +=! A(i,k,c) * B(j,k,c)
                Z(i,j,c) = sigmoid(Gate(i,j,c)) * T(i,j,c)
            }""",
            "N=227 C=128",
            lambda a, b, g: g.sigmoid() * einsum("ikc,jkc->ijc", a, b),
            grad=True,
        ),
        Entry(
            """def beamforming(float(B,M,F) Weight, float(T,M,F) X) -> (Power) {
                Y(b,t,f) +=! Weight(b,m,f) * X(t,m,f)
                Power(b,f) +=! Y(b,t,f) * Y(b,t,f) / T
            }""",
            "B=72 M=16 T=600 F=513",
            lambda w, x: einsum("bmf,tmf->btf", w, x).square().mean(1),
        ),
        Entry(
            """def block_jacobi(double(K,K,N) Inverse, double(K,N) R, double(K,N) X) -> (Next) {
                Next(i,n) = X(i,n)
                Next(i,n) += 0.8 * Inverse(i,j,n) * R(j,n)
            }""",
            "K=5 N=800000",
            lambda a, r, x: x + 0.8 * (a * r).sum(1),
        ),
    ],
}
