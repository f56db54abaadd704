"""Linear layers whose weights are packed into few bits, in the layouts that model files use."""

import torch
import torch.nn.functional as F

from .entry import POSITIVE, Entry, wide

NIBBLES = """def {}(half(M,K) X, uint8(N,P) W, half(N,G) Scale) -> (Y) {{
    Y(m,n) +=! X(m,k) * half((q - 8) * Scale(n,k/128)) where q = W(n,k/2) >> 4*(k%2) & 15
}}"""


def unpacked(words, count, dim):
    """The 4-bit numbers in each word, from the lowest."""
    return torch.stack([words >> 4 * at & 15 for at in range(count)], dim + 1).flatten(dim, dim + 1)


def nibbles(x, w, scale):
    return F.linear(x, (unpacked(w, 2, 1).to(x.dtype) - 8) * scale.repeat_interleave(128, 1))


def layer(name, rows, depth, width):
    sizes = f"M={rows} K={depth}:256 P={depth // 2}:128 G={depth // 128}:2 N={width}"
    return Entry(NIBBLES.format(name), sizes, nibbles, W=256, Scale=0.01)


KINDS = {
    "quantised": [
        layer("nibbles_one_row", 1, 4096, 11008),
        layer("nibbles_deep", 4, 11008, 4096),
        layer("nibbles_batch", 64, 5120, 13824),
        layer("nibbles_prompt", 512, 4096, 11008),
        Entry(
            """def words_down_columns(half(M,K) X, int32(P,N) W, half(G,N) Scale, half(G,N) Zero) -> (Y) {
                Y(m,n) +=! X(m,k) * half(((W(k/8,n) >> 4*(k%8) & 15) - Zero(k/128,n)) * Scale(k/128,n))
            }""",
            "M=8 K=8192:256 P=1024:32 G=64:2 N=8192",
            lambda x, w, scale, zero: (
                x @ ((unpacked(w, 8, 0) - zero.repeat_interleave(128, 0)) * scale.repeat_interleave(128, 0))
            ),
            W=2**31,
            Scale=0.01,
            Zero=(7, 9),
        ),
        Entry(
            """def coded_weights(bfloat16(M,K) X, uint8(N,P) W, float(N,G) Scale, float(16) Code) -> (Y) {
                Y(m,n) +=! X(m,k) * bfloat16(Code(W(n,k/2) >> 4*(k%2) & 15) * Scale(n,k/64))
            }""",
            "M=16 K=4096:128 P=2048:64 G=64:2 N=12288",
            lambda x, w, scale, code: F.linear(
                x, (code[unpacked(w, 2, 1).long()] * scale.repeat_interleave(64, 1)).to(x.dtype)
            ),
            W=256,
            Scale=0.05,
        ),
        Entry(
            """def byte_weights(bfloat16(M,K) X, int8(N,K) W, float(N) Scale) -> (Y) {
                Sum(m,n) +=! float(X(m,k)) * W(n,k)
                Y(m,n) = bfloat16(Sum(m,n) * Scale(n))
            }""",
            "M=24 K=4096 N=14336",
            lambda x, w, scale: (F.linear(x, w.to(x.dtype)) * scale).to(x.dtype),
            W=128,
            Scale=0.01,
        ),
        Entry(
            """def gated_bytes(half(M,K) X, int8(N,K) Gate, int8(N,K) Up) -> (Y) {
                G(m,n) +=! float(X(m,k)) * Gate(n,k)
                U(m,n) +=! float(X(m,k)) * Up(n,k)
                Y(m,n) = half(silu(G(m,n) / 256) * U(m,n) / 256)
            }""",
            "M=8 K=4096 N=11008",
            lambda x, gate, up: F.silu(F.linear(x / 256, gate.to(x.dtype))) * F.linear(x / 256, up.to(x.dtype)),
            Gate=128,
            Up=128,
        ),
        Entry(
            """def float8_blocks(bfloat16(M,K) X, float8_e4m3fn(N,K) W, float(R,G) Scale) -> (Y) {
                Y(m,n) +=! X(m,k) * bfloat16(W(n,k) * Scale(n/128,k/128))
            }""",
            "M=32 K=7168:256 G=56:2 N=9216:128 R=72:1",
            lambda x, w, scale: F.linear(
                x, (w.to(scale.dtype) * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)).to(x.dtype)
            ),
            Scale=POSITIVE,
        ),
        Entry(
            """def rounded_on_the_way(float(M,K) X, bfloat16(K) Gain, bfloat16(N,K) W) -> (Y) {
                Y(m,n) +=! bfloat16(relu(X(m,k)) * Gain(k)) * W(n,k)
            }""",
            "M=32768 K=2048 N=128",
            lambda x, gain, w: F.linear((x.relu() * wide(gain)).to(w.dtype), w),
            W=0.03,
        ),
    ]
}
