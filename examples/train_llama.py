"""Trains a small Llama-style model on tcjit's kernels, and its twin in plain PyTorch: python examples/train_llama.py

Only forward formulas are written here. The embedding and the plain projections are PyTorch's in both models.
"""

import time
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import tcjit as tc
from tcjit import library

RATE, BETAS, EPS, DECAY = 1e-3, (0.9, 0.95), 1e-6, 0.1


@tc.define
def swiglu(x, gate, up):
    """
    g(b, t, f) +=! x(b, t, d) * gate(f, d)
    u(b, t, f) +=! x(b, t, d) * up(f, d)
    y(b, t, f) = x.dtype(silu(g(b, t, f)) * u(b, t, f))
    """


@tc.define
def linear_loss(x, head, target):
    """
    logit(n, v) +=! x(n, d) * head(v, d)
    loss = cross_entropy(logit, target)
    """


def plain_rotary(x, cosine, sine):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1).to(x.dtype)


OURS = SimpleNamespace(
    norm=lambda x, gain: library.rms_norm(x, gain, EPS),
    rotary=library.rotary,
    attention=library.causal_attention,
    swiglu=swiglu,
    loss=linear_loss,
)
PLAIN = SimpleNamespace(
    norm=lambda x, gain: F.rms_norm(x, gain.shape, gain, EPS),
    rotary=plain_rotary,
    attention=partial(F.scaled_dot_product_attention, is_causal=True),
    swiglu=lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T),
    loss=lambda x, head, target: F.cross_entropy((x @ head.T).float(), target, reduction="none"),
)


@dataclass(frozen=True)
class Config:
    vocabulary: int = 32000
    width: int = 1024
    heads: int = 8
    layers: int = 4
    batch: int = 8
    length: int = 2048
    dtype: torch.dtype = torch.bfloat16


def weights_of(config, device):
    torch.manual_seed(0)
    d, words = config.width, config.vocabulary
    layer = [(d,), (d, d), (d, d), (d, d), (d, d), (d,), (3 * d, d), (3 * d, d), (d, 3 * d)]
    shapes = [(words, d), *layer * config.layers, (d,), (words, d)]
    made = (torch.randn(x, device=device) / x[1] ** 0.5 if x[1:] else torch.ones(x, device=device) for x in shapes)
    return [each.to(config.dtype).requires_grad_() for each in made]


def loss_of(ops, config, weights, tokens, angles):
    embedding, *layers, last_gain, head = weights
    x = F.embedding(tokens[:, :-1], embedding)
    for at in range(0, len(layers), 9):
        gain, wq, wk, wv, wo, mlp_gain, gate, up, down = layers[at : at + 9]
        normal = ops.norm(x, gain)
        q, k, v = ((normal @ w.T).unflatten(-1, (config.heads, -1)).transpose(1, 2) for w in (wq, wk, wv))
        mixed = ops.attention(ops.rotary(q, *angles), ops.rotary(k, *angles), v)
        x = x + mixed.transpose(1, 2).flatten(2) @ wo.T
        x = x + ops.swiglu(ops.norm(x, mlp_gain), gate, up) @ down.T
    return ops.loss(ops.norm(x, last_gain).flatten(0, 1), head, tokens[:, 1:].flatten()).mean()


class AdamW:
    def __init__(self, weights):
        self.states, self.steps = [(w, torch.zeros_like(w), torch.zeros_like(w)) for w in weights], 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for w, mean, square in self.states:
            library.adamw_step(w, w.grad, mean, square, self.steps, RATE, *BETAS, EPS, DECAY)


def train(side, config, device, steps):
    """Yields each step's loss. The text counts upward from a random word, so there is something to learn."""
    weights, half = weights_of(config, device), config.width // config.heads // 2
    plain_adamw = partial(torch.optim.AdamW, lr=RATE, betas=BETAS, eps=EPS, weight_decay=DECAY, fused=True)
    optimiser = (AdamW if side == "tcjit" else plain_adamw)(weights)
    forward = partial(loss_of, OURS if side == "tcjit" else PLAIN, config)
    forward = torch.compile(forward) if side == "compile" else forward
    angle = torch.outer(torch.arange(config.length), 1e4 ** (-torch.arange(half) / half)).to(device)
    angles, counting = (angle.cos(), angle.sin()), torch.arange(config.length + 1, device=device)
    for _ in range(steps):
        tokens = (torch.randint(config.vocabulary, (config.batch, 1), device=device) + counting) % config.vocabulary
        for each in weights:
            each.grad = None
        (loss := forward(weights, tokens, angles)).backward()
        optimiser.step()
        yield loss.item()


def report(side, config, device, steps=20, warm=4):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    losses, times = zip(*((loss, time.perf_counter()) for loss in train(side, config, device, steps)), strict=True)
    peak = f", {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB at the peak" if device == "cuda" else ""
    step_ms = (times[-1] - times[warm]) / (steps - 1 - warm) * 1000
    print(f"{side:8} loss {losses[0]:.3f} to {losses[-1]:.3f}, {step_ms:.1f} ms a step{peak}")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        curves = [report(side, Config(), "cuda") for side in ("tcjit", "eager", "compile")]
    else:
        curves = [report(side, Config(256, 64, 2, 2, 4, 64, torch.float32), "cpu") for side in ("tcjit", "eager")]
    torch.testing.assert_close(curves[0], curves[1], rtol=2e-2, atol=0)
