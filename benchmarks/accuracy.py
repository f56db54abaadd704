"""The error of float32 products on the tensor cores, beside cuBLAS's: python accuracy.py

Each is the norm of the difference from a float64 product, over that product's norm.
"""

import torch

import tcjit

SHAPES = [(2048, 2048, 64), (2048, 2048, 128), (2048, 2048, 256), (4096, 4096, 4096), (256, 256, 65536)]
DATA = {
    "normal": lambda x: x,
    "positive": torch.abs,
    "spread": lambda x: x * 2 ** (40 * torch.rand_like(x) - 20),
}


def main() -> None:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    product = tcjit.define(
        "def product(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }",
        options={"schedule": {"tensor_cores": True}},
    )
    print("| M x N x K |", *(f"{kind}: tcjit | cuBLAS |" for kind in DATA))
    for rows, columns, terms in SHAPES:
        errors = []
        for change in DATA.values():
            left, right = (change(torch.randn(shape, device="cuda")) for shape in ((rows, terms), (terms, columns)))
            exact = left.double() @ right.double()
            errors += [(got - exact).norm() / exact.norm() for got in (product(left, right), left @ right)]
        print(f"| {rows} x {columns} x {terms} |", *(f"{each:.1e} |" for each in errors), flush=True)


if __name__ == "__main__":
    main()
