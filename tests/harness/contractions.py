"""Programs for the tensor cores, at awkward sizes, and random schedules for them."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

import tcjit as tc
from tcjit.codegen.schedule import Schedule
from tcjit.lang import numerics
from tcjit.lang.dtypes import BY_NAME
from tests.harness.cases import choose, define_quietly, random_values


@dataclass
class Problem:
    """Its inputs are declared with literal lengths. `half` stands for either 16-bit type."""

    parameters: str
    body: str
    values: dict = field(default_factory=dict)  # for inputs that are not random: a function of a generator and a shape
    results: str = "Y"
    tf32: bool = False
    dynamic: tuple[int, ...] = ()  # lengths that become launch arguments

    def kernel(self, dtype="half"):
        text = f"def f({self.parameters}) -> ({self.results}) {{ {self.body} }}".replace("half(", f"{dtype}(")
        for length in self.dynamic:
            header, body = text.split("->", 1)
            text = re.sub(rf"\b{length}\b", f"L{length}", header) + "->" + re.sub(rf":{length}\b", f":L{length}", body)
        dynamic = [f"L{length}" for length in self.dynamic]
        return define_quietly(text, options={"precision": {"tf32": self.tf32}}, dynamic=dynamic)

    def with_dynamic_lengths(self, random):
        lengths = sorted({int(each) for each in re.findall(r"\b\d+\b", self.parameters)})
        return replace(self, dynamic=tuple(random.sample(lengths, random.randint(1, len(lengths)))))

    def inputs(self, dtype="half", seed=0):
        rng, arrays = np.random.default_rng(seed), []
        for kind, lengths, name in re.findall(r"(\w+)\(([\d, ]*)\) (\w+)", self.parameters):
            shape, kind = tuple(map(int, filter(None, lengths.split(",")))), dtype if kind == "half" else kind
            given = self.values.get(name)
            arrays.append(
                numerics.cast(np.asarray(given(rng, shape)), BY_NAME[kind])
                if given
                else random_values(rng, shape, kind)
            )
        return arrays


def _ids_below(limit):
    return lambda rng, shape: rng.integers(0, limit, shape)


CONTRACTIONS = {
    "row_row": Problem("half(72,136) A, half(80,136) B", "Y(m,n) +=! A(m,k) * B(n,k)"),
    "row_column": Problem("half(70,72) A, half(72,136) B", "Y(m,n) +=! A(m,k) * B(k,n)"),
    "column_row": Problem("half(40,136) A, half(24,40) B", "Y(m,n) +=! float(A(k,m)) * float(B(n,k))"),
    "column_column": Problem("half(67,72) A, half(67,96) B", "Y(n,m) +=! A(k,m) * B(k,n)"),
    "odd": Problem("half(67,37) A, half(37,45) B", "Y(m,n) +=! A(m,k) * B(k,n)"),
    "half_aligned": Problem("half(33,44) A, half(44,34) B", "Y(m,n) +=! A(m,k) * B(k,n)"),
    "deep": Problem(
        "half(17,600) A, half(24,600) B, half(24) C", "S(m,n) +=! A(m,k) * B(n,k)  Y(m,n) = tanh(S(m,n) + C(n))"
    ),
    "many_tiles": Problem("half(200,32) A, half(168,32) B", "Y(m,n) +=! A(m,k) * B(n,k)"),
    "batched": Problem("half(3,40,2,32) A, half(3,2,32,48) B", "Y(b,h,m,n) +=! A(b,m,h,k) * B(b,h,k,n)"),
    "shared_heads": Problem("half(4,40,32) A, half(2,24,32) B", "Y(h,m,n) +=! A(h,m,k) * B(h/2,n,k)"),
    "einsum": Problem("half(5,6,7,8) A, half(8,3,6,4) B", "Y(c,x,a,y) +=! A(a,b,c,d) * B(d,x,b,y)"),
    "batch_last": Problem("half(20,16,3) A, half(16,18,3) B", "Y(m,n,b) +=! A(m,k,b) * B(k,n,b)"),
    "convolution": Problem("half(2,9,8,16) X, half(32,3,3,16) W", "Y(n,h,w,f) +=! X(n,h+p,w+q,c) * W(f,p,q,c)"),
    "strided_dilated": Problem("half(2,13,12,8) X, half(3,2,8,24) W", "Y(n,h,w,f) +=! X(n,2*h+p,w+3*q,c) * W(p,q,c,f)"),
    "padded": Problem(
        "half(2,7,6,16) X, half(16,3,3,16) W",
        "Y(n,h,w,f) +=! pad(X(n,h+p-1,w+q-1,c), 0) * W(f,p,q,c) where h in 0:7, w in 0:6",
    ),
    "guarded": Problem(
        "half(40,16) X, half(16,3,16) W", "Y(t,f) +=! (t >= p ? X(t-p,c) : 0) * W(f,p,c) where t in 0:40, p in 0:3"
    ),
    "channels_first": Problem(
        "half(2,5,9,8) X, half(20,5,3,3) W",
        "Y(n,f,h,w) +=! pad(X(n,c,2*h+p-1,w+q-1), 0) * W(f,c,p,q) where h in 0:5, w in 0:8",
    ),
    "prologue": Problem(
        "half(40,48) A, half(32,48) B, half(48) C", "P(m,k) = A(m,k) + C(k)  Y(m,n) +=! relu(P(m,k)) * B(n,k)"
    ),
    "quantised": Problem(
        "half(24,64) A, int8(40,64) B, float(40) C", "Y(m,n) +=! float(A(m,k)) * float(B(n,k)) * C(n)"
    ),
    "gathered": Problem(
        "half(9,32) A, int32(50) I, half(24,32) B", "Y(m,n) +=! A(I(m),k) * B(n,k)", {"I": _ids_below(9)}
    ),
    "gathered_depth": Problem(
        "half(9,32) A, int32(50) I, half(24,50) B", "Y(m,n) +=! B(m,k) * A(I(k),n)", {"I": _ids_below(9)}
    ),
    "residual": Problem(
        "half(40,32) A, half(64,32) B, half(40,64) C, half(64,40) D",
        "Z(m,n) +=! float(A(m,k)) * float(B(n,k))  Y(m,n) = half(Z(m,n) + C(m,n) * D(n,m))  P(m,n) = Z(m,n) > 0",
        results="Z, Y, P",
    ),
    "gated": Problem(
        "half(70,48) X, half(64,48) A, half(48,64) B",
        "G(m,n) +=! X(m,k) * A(n,k)  U(m,n) +=! X(m,k) * B(k,n)  Y(m,n) = G(m,n) * sigmoid(G(m,n)) * U(m,n)",
    ),
    "difference": Problem(
        "half(24,32) A, half(24,32) B, half(32,16) C, half(32,16) D", "Y(m,n) +=! A(m,k) * C(k,n) - B(m,k) * D(k,n)"
    ),
    "added": Problem(
        "half(70,136) X, half(70,136) H, half(70,137) G, half(136,40) A, half(136,40) B, half(136,40) C",
        """S(m,n) +=! float(X(m,k)) * A(k,n)  T(m,n) +=! float(H(m,k)) * B(k,n)  U(m,n) +=! float(G(m,k+1)) * C(k,n)
        Y(m,n) = relu(S(m,n) + T(m,n) + U(m,n))""",
    ),
    "added_across_layouts": Problem(
        "half(40,72) X, half(40,72) H, half(72,24) A, half(24,72) B", "Y(m,n) +=! X(m,k) * A(k,n) + H(m,k) * B(n,k)"
    ),
    "added_and_kept": Problem(
        "half(40,48) X, half(40,48) H, half(24,48) A, half(24,48) B",
        "S(m,n) +=! float(X(m,k)) * A(n,k)  T(m,n) +=! float(H(m,k)) * B(n,k)  Y(m,n) = (S(m,n) + T(m,n)) * S(m,n)",
    ),
    "two_depths": Problem(
        "half(24,32) X, half(24,48) H, half(40,32) A, half(40,48) B",
        "S(m,n) +=! X(m,k) * A(n,k)  S(m,n) += H(m,j) * B(n,j)  Y(m,n) = tanh(S(m,n))",
    ),
    "tf32": Problem("float(70,36) A, float(40,36) B", "Y(m,n) +=! A(m,k) * B(n,k)", tf32=True),
    "tf32_transposed": Problem("float(21,40) A, float(21,33) B", "Y(m,n) +=! A(k,m) * B(k,n)", tf32=True),
    "float": Problem("float(70,136) A, float(136,40) B", "Y(m,n) +=! A(m,k) * B(k,n)"),
    "float_flat": Problem("float(21,24) A, float(21,132) B", "Y(m,n) +=! A(k,m) * B(k,n)"),
    "float_by_half": Problem("float(40,72) A, half(24,72) B", "S(m,n) +=! A(m,k) * B(n,k)  Y(m,n) = half(S(m,n))"),
    "tf32_by_bfloat16": Problem("float(40,72) A, bfloat16(24,72) B", "Y(m,n) +=! A(m,k) * B(n,k)", tf32=True),
    "float_convolution": Problem(
        "float(2,3,9,8) X, float(20,3,3,3) W",
        "Y(n,f,h,w) +=! pad(X(n,c,h+1-p,2*w+q-1), 0) * W(f,c,p,q) where h in 0:9, w in 0:4",
    ),
    "guarded_product": Problem(
        "half(40,16) X, half(16,3,16) W",
        "Y(t,f) +=! t >= p && f > p ? float(pad(X(t-p,c), 1)) * W(f,p,c) : 0 where t in 0:40, p in 0:3",
        {"W": lambda rng, shape: np.where(rng.random(shape) < 0.01, np.inf, rng.normal(size=shape))},
    ),
    "pooled": Problem(
        "half(2,5,10,10) X, half(20,5,3,3) W",
        """T(n,f,h,w) +=! X(n,c,h+p,w+q) * W(f,c,p,q)
        Y(n,f,h,w) max=! relu(T(n,f,2*h+p,2*w+q)) where p in 0:2, q in 0:2""",
    ),
    "double": Problem("double(40,38) A, double(38,34) B", "Y(m,n) +=! A(m,k) * B(k,n)"),
    "double_short_axes": Problem("double(5,4,7,3) A, double(3,6,4,3) B", "Y(a,b,i,j) +=! A(a,e,i,m) * B(m,b,e,j)"),
    "bytes": Problem("int8(70,144) A, int8(40,144) B", "Y(m,n) +=! int32(A(m,k)) * int32(B(n,k))"),
    "bytes_of_both_signs": Problem("uint8(33,50) A, int8(50,40) B", "Y(m,n) +=! int64(A(m,k)) * B(k,n)"),
    "float8": Problem(
        "float8_e4m3(70,144) A, float8_e5m2(144,40) B", "S(m,n) +=! A(m,k) * B(k,n)  Y(m,n) = bfloat16(S(m,n) / 4)"
    ),
}

_AXIS_COUNTS = {"b": (0, 0, 1, 2), "m": (1, 1, 2), "n": (1, 1, 2), "k": (1, 1, 2), "e": (1, 1, 2)}
_QKV = "half(2,70,32) Q, half(2,150,32) K, half(2,150,24) V"
_SCORES = "S(b,s,t) +=! float(Q(b,s,d)) * float(K(b,t,d))"
_SOFTMAX = """Top(b,s) max=! X(b,s,t)  P(b,s,t) = exp(X(b,s,t) - Top(b,s))  Sum(b,s) +=! P(b,s,t)
    Acc(b,s,e) +=! float(half(P(b,s,t))) * float(V(b,t,e))  Y(b,s,e) = half(Acc(b,s,e) / Sum(b,s))"""


_TEXTBOOK = """S(b,s,t) +=! Q(b,s,d) * K(b,t,d)  X(b,s,t) = S(b,s,t) / sqrt(32.0)  Top(b,s) max=! X(b,s,t)
    E(b,s,t) = exp(X(b,s,t) - Top(b,s))  Sum(b,s) +=! E(b,s,t)  P(b,s,t) = E(b,s,t) / Sum(b,s)
    Acc(b,s,e) +=! P(b,s,t) * V(b,t,e)"""


def _leading_blocks_masked(lowest):
    def mask(rng, shape):
        return np.where(np.arange(shape[1]) < rng.integers(0, shape[1], (shape[0], 1)), lowest, rng.normal(size=shape))

    return mask


_BACKWARD_INPUTS = "half(2,150,32) Q, half(2,140,32) K, half(2,140,32) V, half(2,150,32) G, float(2,150) Top"
_BACKWARD = """S(b,s,t) +=! float(Q(b,s,d)) * K(b,t,d)  dP(b,s,t) +=! float(G(b,s,d)) * V(b,t,d)
    P(b,s,t) = exp((t <= s ? S(b,s,t) / 8 : -inf) - Top(b,s))
    dS(b,s,t) = half(t <= s ? dP(b,s,t) * P(b,s,t) : 0.0)  """
# The first row of one matrix was masked whole, so its weights are NaN where the mask hides them too.
_TOPS = {"Top": lambda rng, shape: np.where(np.arange(300).reshape(shape) == 150, -np.inf, rng.uniform(3, 4, shape))}
CHAINS = {
    "attention": Problem(
        _QKV,
        _SCORES + _SOFTMAX.replace("X(b,s,t) - Top(b,s)", "(S(b,s,t) - Top(b,s)) * rsqrt(2.0)").replace("X(", "S("),
    ),
    "all_in_half": Problem(
        "half(64,64) Q, half(128,64) K, half(128,64) V",
        """S(s,t) +=! Q(s,d) * K(t,d)  Top(s) max=! S(s,t) / 3  E(s,t) = exp(S(s,t) / 3 - Top(s))  Z(s) +=! E(s,t)
        P(s,t) = E(s,t) / Z(s)  Y(s,e) +=! P(s,t) * V(t,e)""",
    ),
    "causal_with_bias": Problem(
        _QKV + ", half(70,150) B", _SCORES + " X(b,s,t) = t <= s ? S(b,s,t) * 0.25 + B(s,t) : -inf " + _SOFTMAX
    ),
    "leading_blocks_masked": Problem(
        _QKV + ", float(70,150) M",
        _SCORES + " X(b,s,t) = S(b,s,t) + M(s,t) " + _SOFTMAX,
        {"M": _leading_blocks_masked(-np.inf)},
    ),
    "huge_finite_mask": Problem(
        _QKV + ", float(70,150) M",
        _SCORES + " X(b,s,t) = S(b,s,t) + M(s,t) " + _SOFTMAX,
        {"M": _leading_blocks_masked(-1e30)},
    ),
    "whole_rows_masked": Problem(_QKV, _SCORES + " X(b,s,t) = t < 3 * s - 9 ? S(b,s,t) : -inf " + _SOFTMAX),
    "sliding_window": Problem(_QKV, _SCORES + " X(b,s,t) = t > 2 * s || t < 2 * s - 20 ? -inf : S(b,s,t) " + _SOFTMAX),
    "sequence_lengths": Problem(
        _QKV + ", int32(2) L",
        _SCORES + " X(b,s,t) = t < L(b) ? S(b,s,t) : -inf " + _SOFTMAX,
        {"L": lambda rng, shape: [33, 1000]},
    ),
    "infinity_behind_the_mask": Problem(
        _QKV,
        _SCORES + " X(b,s,t) = t <= s ? S(b,s,t) : -inf " + _SOFTMAX,
        {
            "V": lambda rng, shape: np.where(
                np.arange(np.prod(shape)).reshape(shape) == 3590, np.inf, rng.normal(size=shape)
            )
        },
    ),
    "zeros_for_empty_rows": Problem(
        _QKV,
        _SCORES
        + """Top(b,s) max=! t < s - 9 ? S(b,s,t) : -inf  P(b,s,t) = half(t < s - 9 ? exp(S(b,s,t) - Top(b,s)) : 0)
        Y(b,s,e) +=! P(b,s,t) * V(b,t,e)""",
    ),
    "paged_with_bias_table": Problem(
        "half(40,32) Q, half(9,32) K, half(9,16) V, int32(90) I, float(9) B, int32(40,90) J",
        """S(s,t) +=! float(Q(s,d)) * float(K(I(t),d))  X(s,t) = S(s,t) + B(J(s,t))  Top(s) max=! X(s,t)
        Y(s,e) +=! half(exp(X(s,t) - Top(s))) * V(I(t),e)""",
        {"I": _ids_below(9), "J": _ids_below(9)},
    ),
    "assignment": Problem(
        "half(90,16) X, half(200,16) C, float(200) N",
        "S(m,n) +=! float(X(m,k)) * float(C(n,k))  Y(m) argmin=! N(n) - 2 * S(m,n)",
    ),
    "soft_cap": Problem(_QKV, _SCORES + " X(b,s,t) = 3 * tanh(S(b,s,t) / 3) " + _SOFTMAX),
    "scale_of_either_sign": Problem(
        _QKV + ", float(2) C",
        _SCORES + _SOFTMAX.replace("X(b,s,t) - Top(b,s)", "(S(b,s,t) - Top(b,s)) * C(b)").replace("X(", "S("),
        {"C": lambda rng, shape: [0.5, -0.25]},
    ),
    "grouped_heads": Problem(
        "half(9,2,4,40) Q, half(67,2,40) K, half(2,20,67) V",
        """S(g,h,s,t) +=! float(Q(s,g,h,d)) * float(K(t,g,d))  Top(g,h,s) max=! S(g,h,s,t)
        Z(g,h,s) +=! exp(S(g,h,s,t) - Top(g,h,s))  L(g,h,s) = Top(g,h,s) + log(Z(g,h,s))
        P(g,h,s,t) = half(exp(S(g,h,s,t) - L(g,h,s)))  Y(s,g,h,e) +=! P(g,h,s,t) * V(g,e,t)""",
        results="Y, L",
    ),
    "log_sum_exp": Problem(
        "half(20,272) X, half(140,272) W",
        "S(m,n) +=! float(X(m,k)) * float(W(n,k))  Top(m) max=! S(m,n)"
        " Z(m) +=! exp(S(m,n) - Top(m))  Y(m) = log(Z(m)) + Top(m)",
    ),
    "nearest": Problem(
        "half(90,16) X, half(300,16) C, float(300) N",
        "S(m,n) +=! float(X(m,k)) * float(C(n,k))  Y(m) min=! N(n) - 2 * S(m,n)",
    ),
    "textbook": Problem(_QKV, _TEXTBOOK + " Y(b,s,e) = half(Acc(b,s,e))"),
    "float_attention": Problem(_QKV.replace("half", "float").replace("2,", "1,"), _TEXTBOOK, results="Acc"),
    "tf32_attention": Problem(
        "float(1,40,20) Q, float(1,50,20) K, float(1,50,9) V", _TEXTBOOK, results="Acc", tf32=True
    ),
    "float_perceptron": Problem(
        "float(20,136) X, float(136,40) A, half(16,40) B", "H(m,n) +=! X(m,k) * A(k,n)  Y(m,e) +=! H(m,n) * B(e,n)"
    ),
    "float_wide_outputs": Problem(
        "half(17,16) X, half(20,16) A, float(20,136) B", "H(m,n) +=! X(m,k) * A(n,k)  Y(m,e) +=! H(m,n) * B(n,e)"
    ),
    "squared_error": Problem(
        "half(40,32) A, float(70,32) B, float(40,70) R",
        "S(m,n) +=! A(m,k) * B(n,k)  Y +=! (S(m,n) - R(m,n)) * (S(m,n) - R(m,n))  Z max=! S(m,n)",
        results="Y, Z",
    ),
    "scaled_weights": Problem(
        "half(20,16) Q, half(40,16) K, half(40,16) V, float(20) C",
        "S(s,t) +=! Q(s,d) * K(t,d)  P(s,t) = half(tanh(S(s,t)))  Y(s,e) +=! P(s,t) * C(s) * V(t,e)",
    ),
    "with_its_statistics": Problem(
        "half(2,70,32) Q, half(2,150,32) K, half(2,150,24) V",
        """S(b,s,t) +=! float(Q(b,s,d)) * K(b,t,d)  X(b,s,t) = t <= 2 * s ? S(b,s,t) : -inf  Top(b,s) max=! X(b,s,t)
        P(b,s,t) = exp(X(b,s,t) - Top(b,s))  Sum(b,s) +=! P(b,s,t)  Mix(b,s,e) +=! float(half(P(b,s,t))) * V(b,t,e)
        Y(b,s,e) = half(Mix(b,s,e) / Sum(b,s))""",
        results="Y, Top, Sum, Mix",
    ),
    "backward_along_rows": Problem(_BACKWARD_INPUTS, _BACKWARD + "Y(b,s,d) +=! float(dS(b,s,t)) * K(b,t,d)", _TOPS),
    "backward_along_columns": Problem(
        _BACKWARD_INPUTS,
        _BACKWARD + "Y(b,t,d) +=! float(dS(b,s,t)) * Q(b,s,d)  Z(b,t,d) +=! float(half(P(b,s,t))) * G(b,s,d)",
        _TOPS,
        results="Y, Z",
    ),
    "backward_of_grouped_heads": Problem(
        "half(3,256,16) Q, half(150,16) K, half(3,256,16) G",
        """S(h,s,t) +=! float(Q(h,s,d)) * K(t,d)  P(h,s,t) = half(t <= s && s < t + 90 ? tanh(S(h,s,t)) : 0.0)
        Y(t,d) +=! float(P(h,s,t)) * G(h,s,d)""",
    ),
    "backward_of_packed_sequences": Problem(
        "half(300,16) Q, half(300,16) K, half(300,16) G, int32(300) Start",
        """S(s,t) +=! float(Q(s,d)) * K(t,d)
        Y(t,e) +=! t >= Start(s) && t <= s ? float(G(s,e)) * half(tanh(S(s,t))) : 0.0""",
        {"Start": lambda rng, shape: np.where(np.arange(300) == 200, -3, np.arange(300) // 50 * 50)},
    ),
    "decay_for_each_head": Problem(
        "half(70,32) Q, half(70,32) K, half(70,2,24) V, float(2,70) D",
        """S(s,t) +=! float(Q(s,d)) * K(t,d)  W(h,s,t) = half(t <= s ? S(s,t) * exp(D(h,s) - D(h,t)) : 0.0)
        Y(s,h,e) +=! float(W(h,s,t)) * V(t,h,e)""",
    ),
    "perceptron": Problem(
        "half(70,272) X, half(272,72) A, half(16,72) B", "H(m,n) +=! X(m,k) * A(k,n)  Y(m,e) +=! relu(H(m,n)) * B(e,n)"
    ),
}
# Only Hopper makes chains of these.
WIDE_CHAINS = {
    "values_in_the_keys": Problem(
        "half(2,40,320) Q, half(2,100,320) K",
        f"{_SCORES}  X(b,s,t) = S(b,s,t) / 16  {_SOFTMAX.replace('V(b,t,e))', 'K(b,t,e)) where e in 0:288')}",
    ),
    "wide_values": Problem(
        "half(2,70,32) Q, half(2,100,32) K, half(2,100,264) V",
        f"{_SCORES}  X(b,s,t) = t <= s ? S(b,s,t) : -inf  {_SOFTMAX}",
    ),
}


def tensor_choice(random, plan, fuse=True):
    """Every tensor-core family at a random legal schedule, which may be far from any seed."""
    choice = choose(plan, Schedule({("tensor_cores",): True, ("fuse",): fuse}))
    for name in (name for name in choice if name.endswith((".mma", ".chain"))):
        family = plan.families[name]
        for _ in range(200):
            share = random.choice((0.3, 1))
            drawn = {each.path: random.choice(each.choices) for each in family.knobs if random.random() < share}
            drawn |= {("parts",): random.choice((1, 1, 2, 3))}
            try:
                family.lower(schedule := family.repair(random.choice(family.seeds()) | drawn))
            except tc.ScheduleError:
                continue
            choice[name] = schedule
            break
    return choice


def random_problem(random):
    """Axes in every role and order, with windows, reversals, padding and gathers, and at times a chain after it."""
    sizes = (2, 3, 4, 5, 8, 8, 9, 16, 24)
    roles = {role: [f"{role}{at}" for at in range(random.choice(counts))] for role, counts in _AXIS_COUNTS.items()}
    extents = {
        axis: random.choice(sizes[: 2 if role == "b" else 7 if axes[1:] else 9])
        for role, axes in roles.items()
        for axis in axes
    }
    for role in "mnk":
        extents[roles[role][-1]] = random.choice((8, 16, 24, 40, 10, 13) if len(roles[role]) > 1 else (16, 33, 40, 72))
    parameters, values = [], {}

    def shuffled(letters):
        axes = [axis for role in letters for axis in roles[role]]
        return random.sample(axes, len(axes)) if random.random() < 0.6 else axes

    def read(letters, dtype="half"):
        name, axes, subscripts, lengths, form = f"X{len(parameters)}", shuffled(letters), [], [], "{}"
        while axes:
            axis, kind = axes.pop(0), random.randrange(14)
            n = extents[axis]
            if kind == 0 and axes:
                other, step = axes.pop(), random.choice((1, 2))
                subscript, n = f"{step} * {axis} + {other}", step * n + extents[other]
            elif kind == 1:
                subscript, form = f"{axis} - 1", "pad({}, 0)"
            elif kind == 2:
                parameters.append(f"int32({n}) I{name}{axis}")
                subscript, values[f"I{name}{axis}"] = f"I{name}{axis}({axis})", _ids_below(n)
            else:
                subscript, n = {3: (f"{n - 1} - {axis}", n), 4: (f"{axis} + 8", n + 8), 5: (f"{axis} / 2", n)}.get(
                    kind, (axis, n)
                )
            subscripts.append(subscript)
            lengths.append(str(n))
        parameters.append(f"{dtype}({','.join(lengths)}) {name}")
        return form.format(f"{name}({','.join(subscripts)})")

    def statement(name, letters, assignment, value, reduced=""):
        order[name] = order.get(name) or shuffled(letters)
        ranges = ", ".join(f"{axis} in 0:{extents[axis]}" for role in letters + reduced for axis in roles[role])
        return f"{at(name)} {assignment} {value} where {ranges}\n"

    def at(name):
        return f"{name}({','.join(order[name])})"

    order = {}
    left = random.choice(("{}", "{}", "float({})", "relu({})", "2 * {}")).format(read("bmk"))
    body = statement("S", "bmn", "+=!", f"{left} * {read(random.choice(('bnk', 'nk')))}", "k")
    score = random.choice(
        ("{}", f"{{}} + {read('n')}", f"{{}} * {read('mn', 'float')}", "(n0 <= m0 + 3 ? {} : -inf)")
    ).format(at("S"))
    if random.random() < 0.6:
        return Problem(", ".join(parameters), body + statement("Y", "bmn", "=", score), values)
    body += statement("T", "bm", "max=!", score, "n") + statement("P", "bmn", "=", f"half(exp({score} - {at('T')}))")
    if random.random() < 0.3:
        body += statement("Y", "bm", "+=!", at("P"), "n")
    else:
        body += statement("Y", "bme", "+=!", f"{at('P')} * {read('bne')}", "n")
    return Problem(", ".join(parameters), body, values)
