"""Complex numbers, and programs that call the library.

`python measure.py --suite composed`.
"""

import torch
import torch.nn.functional as F
from workloads import Input, Workload, f16, f32

from tcjit import library

GROUP = "composed"
PRODUCT = "def product(any(M,K) A, any(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"


def c64(*shape):
    return Input(shape, torch.complex64)


WORKLOADS = [
    Workload("cgemm", GROUP, PRODUCT, (c64(2048, 2048),) * 2, torch.mm),
    Workload("zgemm", GROUP, PRODUCT, (Input((2048, 2048), torch.complex128),) * 2, torch.mm),
    Workload(
        "cgemv",
        GROUP,
        "def f(any(M,K) A, any(K) X) -> (Y) { Y(m) +=! A(m,k) * X(k) }",
        (c64(8192, 8192), c64(8192)),
        torch.mv,
    ),
    Workload(
        "phase_shift",
        GROUP,
        """def f(any(B,N) Z, any(N) W, any(B,N) Angle) -> (Y) {
            Y(b,n) = Z(b,n) * conj(W(n)) * exp(complex(0, Angle(b,n)))
        }""",
        (c64(4096, 4096), c64(4096), f32(4096, 4096)),
        lambda z, w, angle: z * w.conj() * (1j * angle).exp(),
    ),
    Workload(
        "spectral_mixing",
        GROUP,
        "def f(any(B,I,X) Z, any(I,O,X) W) -> (Y) { Y(b,o,x) +=! Z(b,i,x) * W(i,o,x) }",
        (c64(64, 64, 1024), c64(64, 64, 1024)),
        lambda z, w: torch.einsum("bix,iox->box", z, w).contiguous(),
    ),
    Workload(
        "library_attention",
        GROUP,
        str(library.causal_attention),
        (f16(4, 16, 2048, 64),) * 3,
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
    ),
    Workload(
        "library_block",
        GROUP,
        """def block(half(T,D) X, half(D) Gain, half(E,D) W, half(E) Bias) -> (Y) {
            Normal = rms_norm(X, Gain, 1e-5)
            Sum = linear(Normal, W, Bias)
            Y = gelu(Sum)
        }""",
        (f16(8192, 1024), f16(1024), f16(4096, 1024, scale=1 / 32), f16(4096)),
        lambda x, gain, w, bias: F.gelu(F.linear(F.rms_norm(x, gain.shape, gain, 1e-5), w, bias)),
    ),
]
