"""Define a kernel, call it, tune it, and keep the result: python examples/quickstart.py [SECONDS]"""

import sys

import numpy as np

import tcjit as tc


@tc.define
def matmul(A, B):
    """C(m, n) +=! A(m, k) * B(k, n)"""


if __name__ == "__main__":
    A, B = np.random.default_rng(0).random((2, 256, 256), dtype=np.float32)
    np.testing.assert_allclose(matmul(A, B), A @ B, rtol=1e-4)

    # Host arrays tune on the CPU. Add gpus="0" here, and device="cuda" below, to use a GPU.
    best = matmul.autotune(A, B, budget=float(sys.argv[1]) if sys.argv[1:] else 10)
    best.save("matmul.yaml")
    print(best)

    np.testing.assert_allclose(matmul(A, B, options="matmul.yaml"), A @ B, rtol=1e-4)
    print("the tuned kernel agrees with NumPy")
