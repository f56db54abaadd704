"""One definition serves every dtype, and runs where its tensors are: python examples/pytorch_layer_norm.py"""

import torch

import tcjit as tc


@tc.define
def layer_norm(X, Gain, Shift, eps=1e-5):
    """
    Mean(n) +=! float(X(n, d)) / X.1
    Var(n) +=! gap * gap / X.1 where gap = X(n, d) - Mean(n)
    Y(n, d) = (X(n, d) - Mean(n)) * rsqrt(Var(n) + eps) * Gain(d) + Shift(d)
    """


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for dtype in (torch.float32, torch.float64):
        x, gain, shift = (torch.randn(shape, dtype=dtype, device=device) for shape in [(512, 768), 768, 768])
        expected = torch.nn.functional.layer_norm(x, [768], gain, shift)
        torch.testing.assert_close(layer_norm(x, gain, shift), expected, rtol=1e-4, atol=1e-4)
        print(f"{dtype} on {device} agrees with PyTorch")
