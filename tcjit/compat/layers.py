"""The layer database of v0.1.1, with its arguments, `constants=` fields and results."""

import re

_LAYERS = """
def abs(float(R, C) X) -> (Y) { Y(r, c) = fabs(X(r, c)) }

def add(float(L) X, float(L) Y) -> (Sum) { Sum(l) = X(l) + Y(l) }

def avgpool(float(N, C, H, W) X) -> (Y) {
    Y(n, c, y, x) +=! X(n, c, {sH} * y + p, {sW} * x + q) / ({kH} * {kW}) where p in 0:{kH}, q in 0:{kW}
}

def batch_matmul(float(N, R, K) X, float(N, K, C) Y) -> (Z) { Z(n, r, c) +=! X(n, r, k) * Y(n, k, c) }

def batchnorm(float(N, C, H, W) X, float(C) OldMean, float(C) OldVar)
        -> (Y, NewMean, NewVar, Mean, Gap, Square, Var, Normal) {
    Mean(c) +=! X(n, c, y, x) / (N * H * W)
    Gap(n, c, y, x) = X(n, c, y, x) - Mean(c)
    Square(n, c, y, x) = Gap(n, c, y, x) * Gap(n, c, y, x)
    Var(c) +=! Square(n, c, y, x) / (N * H * W)
    NewMean(c) = OldMean(c) + {momentum} * (Mean(c) - OldMean(c))
    NewVar(c) = OldVar(c) + {momentum} * (Var(c) * (N * H * W) / max(N * H * W - 1, 1) - OldVar(c))
    Normal(n, c, y, x) = Gap(n, c, y, x) * rsqrt(Var(c) + {eps})
    Y(n, c, y, x) = Normal(n, c, y, x)
}

def cast(float(R, C) X) -> (Y) { Y(r, c) = int32(X(r, c) + {constant}) }

def concat(float(R, C) X, float(R, C) Y) -> (Both) { Both(c, side, r) = side < 1 ? X(r, c) : Y(r, c) where side in 0:2 }

def convolution(float(N, C, H, W) X, float(F, C, P, Q) Filter, float(F) Bias) -> (Y) {
    Sum(n, f, y, x) +=! X(n, c, y + p, x + q) * Filter(f, c, p, q)
    Y(n, f, y, x) = Sum(n, f, y, x) + Bias(f)
}

def convolution_strided(float(N, C, H, W) X, float(F, C, P, Q) Filter, float(F) Bias) -> (Y) {
    Sum(n, f, y, x) +=! X(n, c, {sh} * y + p, {sw} * x + q) * Filter(f, c, p, q)
    Y(n, f, y, x) = Sum(n, f, y, x) + Bias(f)
}

def copy(float({dimParams}) Source) -> (Copy) { Copy({dimIndices}) = Source({dimIndices}) }

def copy2D(float(R, C) X) -> (Y) { Y(r, c) = X(r, c) }

def cosine(float(L) X) -> (Y) { Y(l) = cos(X(l)) }

def cosine_similarity(float(R, C) X, float(R, C) Y) -> (Cosine, XX, YY) {
    XX(r) +=! X(r, c) * X(r, c)
    YY(r) +=! Y(r, c) * Y(r, c)
    XY(r) +=! X(r, c) * Y(r, c)
    Cosine(r) = XY(r) / fmax(sqrt(XX(r)) * sqrt(YY(r)), {eps})
}

def fcrelu(float(N, C) X, float(F, C) Weight, float(F) Bias) -> (Y) {
    Sum(n, f) +=! X(n, c) * Weight(f, c)
    Y(n, f) = relu(Sum(n, f) + Bias(f))
}

def fully_connected(float(N, C) X, float(F, C) Weight, float(F) Bias) -> (Y) {
    Sum(n, f) +=! X(n, c) * Weight(f, c)
    Y(n, f) = Sum(n, f) + Bias(f)
}

def group_convolution(float(N, G, C, H, W) X, float(G, F, C, P, Q) Filter, float(G, F) Bias) -> (Y) {
    Sum(n, g, f, y, x) +=! X(n, g, c, y + p, x + q) * Filter(g, f, c, p, q)
    Y(n, g, f, y, x) = Sum(n, g, f, y, x) + Bias(g, f)
}

def group_convolution_strided(float(N, G, C, H, W) X, float(G, F, C, P, Q) Filter, float(G, F) Bias) -> (Y) {
    Sum(n, g, f, y, x) +=! X(n, g, c, {sh} * y + p, {sw} * x + q) * Filter(g, f, c, p, q)
    Y(n, g, f, y, x) = Sum(n, g, f, y, x) + Bias(g, f)
}

def indexing(float(R, C) X, int32(N) Rows) -> (Y) { Y(n, c) = X(Rows(n), c) where n in 0:{L} }

def layernorm(float(T, N, C) X) -> (Y, Mean, Gap, Var) {
    Mean(t, n) +=! X(t, n, c) / C
    Gap(t, n, c) = X(t, n, c) - Mean(t, n)
    Var(t, n) +=! Gap(t, n, c) * Gap(t, n, c) / C
    Y(t, n, c) = Gap(t, n, c) * rsqrt(Var(t, n) + {eps})
}

def lookup_table(float(R, C) Table, int32(N, L) Rows) -> (Y) { Y(n, l) +=! Table(Rows(n, l), c) }

def matmul(float(R, K) X, float(K, C) Y) -> (Z) { Z(r, c) +=! X(r, k) * Y(k, c) }

def maxpool(float(N, C, H, W) X) -> (Y) {
    Y(n, c, y, x) max=! X(n, c, {sH} * y + p, {sW} * x + q) where p in 0:{kH}, q in 0:{kW}
}

def relu(float(R, C) X) -> (Y) { Y(r, c) = relu(X(r, c)) }

def scale(float(R, C) X) -> (Y) { Y(r, c) = {s} * X(r, c) }

def sigmoid(float(N, C, H, W) X) -> (Y) { Y(n, c, y, x) = sigmoid(X(n, c, y, x)) }

def small_mobilenet(float(C, H, W) X, float(C, P, Q) Filter, float(C) Bias, float(F, C) Mix, float(F) MixBias)
        -> (Depthwise, Pointwise) {
    Filtered(c, y, x) +=! X(c, y + p, x + q) * Filter(c, p, q)
    Depthwise(c, y, x) = relu(Filtered(c, y, x) + Bias(c))
    Mixed(f, y, x) +=! Mix(f, c) * Depthwise(c, y, x)
    Pointwise(f, y, x) = relu(Mixed(f, y, x) + MixBias(f))
}

def softmax(float(R, C) X) -> (Y, Sum, Top) {
    Top(r) max=! X(r, c)
    Sum(r) +=! exp(X(r, c) - Top(r))
    Y(r, c) = exp(X(r, c) - Top(r)) / Sum(r)
}

def Tanh(float(L) X) -> (Y) { Y(l) = tanh(X(l)) }

def tensordot(float(N, R, K, H, W) X, float(N, K, C, H, W) Y) -> (Z) {
    Z(n, r, c, y, x) +=! X(n, r, k, y, x) * Y(n, k, c, y, x)
}

def transpose(float(N, C, H, W) X) -> (Y) { Y(c, n, x, y) = X(n, c, y, x) }
"""

_STRIDED_GRADIENT = """
def convolution_strided_grad(float(N, C, H, W) X, float(F, C, P, Q) Filter, float(F) Bias, float(N, F, U, V) dY)
        -> (float(N, C, H, W) dX, dFilter, dBias) {
    dX(n, c, {sh} * y + p, {sw} * x + q) +=! dY(n, f, y, x) * Filter(f, c, p, q)
    dFilter(f, c, p, q) +=! dY(n, f, y, x) * X(n, c, {sh} * y + p, {sw} * x + q) where p in 0:P, q in 0:Q
    dBias(f) +=! dY(n, f, y, x)
}
"""


def _template(text: str) -> str:
    """`constants=` formats the whole text, so a body with fields needs its own braces doubled."""
    has_fields = re.search(r"\{\w+\}", text)
    return (re.sub(r"\{(?=\s)|(?<=\s)\}", r"\g<0>\g<0>", text) if has_fields else text).strip() + "\n"


_TEXTS = {text.split()[1].partition("(")[0]: _template(text) for text in _LAYERS.split("\n\n")}

database = {name: {"name": name, "lang": text} for name, text in _TEXTS.items()}
database["convolution_strided"]["grad"] = _template(_STRIDED_GRADIENT)
