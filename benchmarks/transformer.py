"""The layers of a transformer, written as their forward formulas alone.

`python training.py --suite transformer --sides eager default`. The peer of a modified attention is `flex_attention`,
compiled, so it stands on the `eager` side.
"""

from functools import cache

import torch
import torch.nn.functional as F
from real_ops import bf16
from torch.nn.attention import flex_attention as flex
from workloads import Input, Workload

GROUP = "transformer"
HEADS, LENGTH, WINDOW, CAP = 16, 4096, 1024, 30
QKV = (bf16(2, HEADS, LENGTH, 128),) * 3
ATTENTION = """def attention(bfloat16(B,H,S,D) Q, bfloat16(B,G,S,D) K, bfloat16(B,G,S,D) V{further}) -> (O) {{
    Dot(b,h,s,t) +=! float(Q(b,h,s,d)) * K(b,{head},t,d) * rsqrt(float(D))
    Score(b,h,s,t) = {mask} ? {score} : -inf
    Top(b,h,s) max=! Score(b,h,s,t)
    P(b,h,s,t) = exp(Score(b,h,s,t) - Top(b,h,s))
    Sum(b,h,s) +=! P(b,h,s,t)
    Mix(b,h,s,d) +=! float(bfloat16(P(b,h,s,t))) * V(b,{head},t,d)
    O(b,h,s,d) = bfloat16(Mix(b,h,s,d) / Sum(b,h,s))
}}"""
SWIGLU = """def swiglu(bfloat16(T,D) X, bfloat16(F,D) Gate, bfloat16(F,D) Up) -> (Y) {
    G(t,f) +=! float(X(t,d)) * Gate(f,d)
    U(t,f) +=! float(X(t,d)) * Up(f,d)
    Y(t,f) = bfloat16(silu(G(t,f)) * U(t,f))
}"""
LOSS = """def loss(bfloat16(T,D) X, bfloat16(V,D) W, int64(T) Target) -> (Loss) {
    Logit(t,v) +=! float(X(t,d)) * W(v,d)
    Loss = cross_entropy(Logit, Target)
}"""

_flex = torch.compile(flex.flex_attention, dynamic=False)


def attention(name, twin, inputs=QKV, mask="t <= s", score="Dot(b,h,s,t)", head="h", further=""):
    source = ATTENTION.format(mask=mask, score=score, head=head, further=further)
    return Workload(name, GROUP, source.replace("B,G,", "B,H,") if head == "h" else source, inputs, twin)


def causal(b, h, s, t):
    return t <= s


@cache
def block_mask(mask):
    """Made once, as it is for all the layers of a model."""
    return flex.create_block_mask(mask, None, None, LENGTH, LENGTH)


def flexible(mask=causal, change=lambda score, b, h, s, t: score):
    def twin(q, k, v):
        if q.is_cuda and q.dtype is not torch.float64:
            return _flex(q, k, v, change, block_mask(mask))
        h, s, t = torch.meshgrid(
            *(torch.arange(n, device=q.device) for n in (*q.shape[1:3], k.shape[2])), indexing="ij"
        )
        score = change(q @ k.mT * q.shape[-1] ** -0.5, 0, h, s, t)
        return score.masked_fill(~mask(0, h, s, t), -torch.inf).softmax(-1).to(v.dtype) @ v

    return twin


def with_bias(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias + torch.full_like(bias[0], -torch.inf).triu(1))


def loss(x, w, target):
    return F.cross_entropy((x @ w.T).to(torch.promote_types(x.dtype, torch.float32)), target, reduction="none")


WORKLOADS = [
    attention("causal", lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)),
    attention("window", flexible(lambda b, h, s, t: (t <= s) & (s - t < WINDOW)), mask=f"t <= s && s - t < {WINDOW}"),
    attention(
        "alibi",
        flexible(change=lambda score, b, h, s, t: score + torch.exp2(-8.0 * (h + 1) / HEADS) * (t - s)),
        score="Dot(b,h,s,t) + exp2(-8.0 * (h + 1) / H) * (t - s)",
    ),
    attention(
        "soft_cap",
        flexible(change=lambda score, b, h, s, t: CAP * torch.tanh(score / CAP)),
        score=f"{CAP} * tanh(Dot(b,h,s,t) / {CAP})",
    ),
    attention(
        "grouped_heads",
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        (QKV[0], *[bf16(2, HEADS // 4, LENGTH, 128)] * 2),
        head="h / 4",
    ),
    attention(
        "learned_bias",
        with_bias,
        (*[bf16(8, HEADS, 1024, 64)] * 3, bf16(HEADS, 1024, 1024)),
        score="Dot(b,h,s,t) + Bias(h,s,t)",
        further=", bfloat16(H,S,S) Bias",
    ),
    Workload(
        "swiglu",
        GROUP,
        SWIGLU,
        (bf16(4096, 4096), *[bf16(8192, 4096, scale=1 / 64)] * 2),
        lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T),
    ),
    Workload(
        "linear_loss",
        GROUP,
        LOSS,
        (bf16(8192, 2048), bf16(32000, 2048, scale=1 / 45), Input((8192,), torch.int64, 32000)),
        loss,
    ),
]
