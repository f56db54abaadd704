"""Signal processing, statistics and finance."""

import torch
import torch.nn.functional as F

from .entry import POSITIVE, UNIT, Entry, positions


def spectrogram(x, window, cos, sin):
    frames = x.unfold(1, len(window), 160) * window
    return ((frames @ cos.T) ** 2 + (frames @ sin.T) ** 2).sqrt()


def skew_and_kurtosis(x):
    z = (x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)
    return (z**3).mean(1), (z**4).mean(1)


def chi_squared(table):
    expected = table.sum(1, keepdim=True) * table.sum(0) / table.sum()
    return ((table - expected) ** 2 / expected).sum()


def weighted_fit(x, y, w):
    w = w / w.sum(1, keepdim=True)
    mx, my = (w * x).sum(1, keepdim=True), (w * y).sum(1, keepdim=True)
    slope = (w * (x - mx) * (y - my)).sum(1) / (w * (x - mx) ** 2).sum(1)
    return slope, my[:, 0] - slope * mx[:, 0]


def black_scholes(spot, strike, time, vol):
    d = ((spot / strike).log() + (0.03 + vol * vol / 2) * time) / (vol * time.sqrt())
    return spot * torch.special.ndtr(d) - strike * (-0.03 * time).exp() * torch.special.ndtr(d - vol * time.sqrt())


def rolling_score(x):
    window = x.unfold(0, 20, 1)
    return (x[19:] - window.mean(2)) / window.std(2)


def bond_risk(flow, time, rate):
    present = flow * (-rate[:, None] * time).exp()
    return present.sum(1), (present * time).sum(1) / present.sum(1)


KINDS = {
    "filter": [
        Entry(
            """def long_fir(float(N) X, float(K) Taps) -> (Y) { Y(i) +=! Taps(k) * X(i + K - 1 - k) }""",
            "N=4800000:40 K=255",
            lambda x, t: F.conv1d(x[None], t.flip(0)[None, None])[0],
            grad=True,
        ),
        Entry(
            """def decimate(float(C,N) X, float(K) Taps) -> (Y) { Y(c,i) +=! X(c, 6*i + k) * Taps(k) }""",
            "C=64 N=288000:40 K=49",
            lambda x, t: F.conv1d(x[:, None], t[None, None], stride=6)[:, 0],
        ),
        Entry(
            """def autocorrelation(float(B,N) X) -> (R) {
                Sum(b,l) +=! X(b,t) * X(b,t+l) where l in 0:33
                R(b,l) = Sum(b,l) / Sum(b,0)
            }""",
            "B=256 N=16000:50",
            lambda x: (s := (x.unfold(1, 33, 1) * x[:, :-32, None]).sum(1)) / s[:, :1],
        ),
        Entry(
            """def spectrogram(float(B,N) X, float(K) Window, float(F,K) Cos, float(F,K) Sin) -> (Magnitude) {
                Frame(b,t,k) = X(b, 160*t + k) * Window(k)
                Re(b,t,f) +=! Frame(b,t,k) * Cos(f,k)
                Im(b,t,f) +=! Frame(b,t,k) * Sin(f,k)
                Magnitude(b,t,f) = sqrt(Re(b,t,f) * Re(b,t,f) + Im(b,t,f) * Im(b,t,f))
            }""",
            "B=8 N=480000:500 K=400 F=201",
            spectrogram,
        ),
        Entry(
            """def haar_step(float(B,N) X) -> (Low, High) {
                Low(b,i) = (X(b,2*i) + X(b,2*i+1)) / sqrt(2.0)
                High(b,i) = (X(b,2*i) - X(b,2*i+1)) / sqrt(2.0)
            }""",
            "B=37 N=524288:12",
            lambda x: ((x[:, ::2] + x[:, 1::2]) / 2**0.5, (x[:, ::2] - x[:, 1::2]) / 2**0.5),
        ),
        Entry(
            """def dilated_causal_conv(float(B,C,T) X, float(F,C,3) K, float(F) Bias) -> (Y) {
                Z(b,f,t) +=! K(f,c,k) * (t >= 8*(2-k) ? X(b, c, t - 8*(2-k)) : 0.0) where t in 0:T, k in 0:3
                Y(b,f,t) = tanh(Bias(f) + Z(b,f,t))
            }""",
            "B=8 C=64 T=16001:20 F=64",
            lambda x, k, b: F.conv1d(F.pad(x, (16, 0)), k, b, dilation=8).tanh(),
            grad=True,
            K=0.07,
        ),
        Entry(
            """def circular_convolution(float(B,N) X, float(B,N) Y) -> (Z) {
                Z(b,i) +=! X(b,j) * Y(b, (i - j) % N) where i in 0:N
            }""",
            "B=2000 N=300",
            lambda x, y: (y[:, (positions(x, 1)[:, None] - positions(x, 1)) % x.shape[1]] @ x[..., None])[..., 0],
        ),
    ],
    "statistics": [
        Entry(
            """def covariance(float(N,D) X) -> (Cov) {
                Mean(d) +=! X(n,d) / N
                Cov(i,j) +=! (X(n,i) - Mean(i)) * (X(n,j) - Mean(j)) / (N - 1)
            }""",
            "N=200003 D=70",
            lambda x: (c := x - x.mean(0)).T @ c / (len(x) - 1),
            grad=True,
        ),
        Entry(
            """def skew_and_kurtosis(float(B,N) X) -> (Skew, Kurtosis) {
                Mean(b) +=! X(b,n) / N
                Dev(b,n) = X(b,n) - Mean(b)
                M2(b) +=! pow(Dev(b,n), 2) / N
                M3(b) +=! pow(Dev(b,n), 3) / N
                M4(b) +=! pow(Dev(b,n), 4) / N
                Skew(b) = M3(b) / pow(M2(b), 1.5)
                Kurtosis(b) = M4(b) / (M2(b) * M2(b))
            }""",
            "B=9000 N=2520",
            skew_and_kurtosis,
        ),
        Entry(
            """def chi_squared(float(R,C) Table) -> (Chi) {
                Rows(r) +=! Table(r,c)
                Columns(c) +=! Table(r,c)
                Total +=! Rows(r)
                Chi +=! (Table(r,c) - e) * (Table(r,c) - e) / e where e = Rows(r) * Columns(c) / Total
            }""",
            "R=12000 C=2701",
            chi_squared,
            Table=POSITIVE,
        ),
        Entry(
            """def weighted_fit(float(B,N) X, float(B,N) Y, float(B,N) W) -> (Slope, Intercept) {
                Total(b) +=! W(b,n)
                Mx(b) +=! W(b,n) * X(b,n) / Total(b)
                My(b) +=! W(b,n) * Y(b,n) / Total(b)
                Sxy(b) +=! W(b,n) * (X(b,n) - Mx(b)) * (Y(b,n) - My(b))
                Sxx(b) +=! W(b,n) * (X(b,n) - Mx(b)) * (X(b,n) - Mx(b))
                Slope(b) = Sxy(b) / Sxx(b)
                Intercept(b) = My(b) - Slope(b) * Mx(b)
            }""",
            "B=300000 N=37",
            weighted_fit,
            W=POSITIVE,
        ),
        Entry(
            """def column_range(float(N,D) X) -> (Low, High, Peak) {
                Low(d) min=! X(n,d)
                High(d) max=! X(n,d)
                Peak(d) argmax=! X(n,d)
            }""",
            "N=2000000 D=11",
            lambda x: (x.amin(0), x.amax(0), x.argmax(0)),
        ),
        Entry(
            """def ranks(float(B,N) X) -> (Rank) { Rank(b,i) +=! X(b,j) < X(b,i) ? 1 : 0 }""",
            "B=500 N=1000",
            lambda x: (x[:, None] < x[:, :, None]).sum(2, dtype=torch.int32),
        ),
        Entry(
            """def bootstrap_means(float(N) X, int32(B,N) Pick) -> (Mean) { Mean(b) +=! X(Pick(b,n)) / N }""",
            "B=999 N=20000",
            lambda x, i: x[i].mean(1),
            X=POSITIVE,
            Pick="N",
        ),
    ],
    "finance": [
        Entry(
            """def black_scholes(float(N) Spot, float(N) Strike, float(N) Time, float(N) Vol) -> (Call) {
                D1(i) = (log(Spot(i) / Strike(i)) + (0.03 + Vol(i) * Vol(i) / 2) * Time(i)) / (Vol(i) * sqrt(Time(i)))
                D2(i) = D1(i) - Vol(i) * sqrt(Time(i))
                Call(i) = Spot(i) * normcdf(D1(i)) - Strike(i) * exp(-0.03 * Time(i)) * normcdf(D2(i))
            }""",
            "N=10000000",
            black_scholes,
            grad=True,
            Spot=POSITIVE,
            Strike=POSITIVE,
            Time=POSITIVE,
            Vol=(0.1, 0.5),
        ),
        Entry(
            """def monte_carlo_calls(float(P,T) Noise, float(K) Strike) -> (Price) {
                Walk(p) +=! 0.02 * Noise(p,t) - 0.0002
                Price(k) +=! max(exp(Walk(p)) - Strike(k), 0) / P
            }""",
            "P=500000 T=52 K=41",
            lambda z, k: ((0.02 * z - 0.0002).sum(1, keepdim=True).exp() - k).relu().mean(0),
            Strike=(0.7, 1.1),
        ),
        Entry(
            """def rolling_score(float(T,A) X) -> (Z) {
                Mean(t,a) +=! X(t+k,a) / 20 where k in 0:20
                Var(t,a) +=! pow(X(t+k,a) - Mean(t,a), 2) / 19 where k in 0:20
                Z(t,a) = (X(t+19,a) - Mean(t,a)) / sqrt(Var(t,a))
            }""",
            "T=2517:25 A=3000",
            rolling_score,
        ),
        Entry(
            """def drawdown(float(A,T) Price) -> (Worst) {
                Peak(a,t) max=! s <= t ? Price(a,s) : -inf where t in 0:T
                Worst(a) max=! 1 - Price(a,t) / Peak(a,t)
            }""",
            "A=8000 T=252",
            lambda p: (1 - p / p.cummax(1).values).amax(1),
            Price=POSITIVE,
        ),
        Entry(
            """def bond_risk(float(B,T) Flow, float(T) Time, float(B) Rate) -> (Price, Duration) {
                Present(b,t) = Flow(b,t) * exp(-Rate(b) * Time(t))
                Price(b) +=! Present(b,t)
                Duration(b) +=! Time(t) * Present(b,t) / Price(b)
            }""",
            "B=400000 T=60",
            bond_risk,
            Flow=UNIT,
            Time=(0.0, 30.0),
            Rate=(0.0, 0.08),
        ),
        Entry(
            """def compound_return(float(T,A) Return) -> (Growth) { Growth(a) *=! 1 + Return(t,a) }""",
            "T=250 A=100003",
            lambda r: (1 + r).prod(0),
            Return=0.01,
        ),
    ],
}
