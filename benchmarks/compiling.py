"""How a first CPU call's time grows with the length of the program: python compiling.py"""

import os
import tempfile
import time

import numpy as np

import tcjit

# A program, and each of the steps in it. `{old}` and `{new}` number them.
_STATEMENTS = "a0(i) = x(i)  {steps}  y(i) = a{new}(i)"
CHAINS = {
    "pointwise": (_STATEMENTS, "a{new}(i) = tanh(a{old}(i)) + x(i)\n"),
    "sums": (_STATEMENTS, "s{new} +=! a{old}(i)  a{new}(i) = a{old}(i) / s{new}\n"),
    "macros": ("y(i) = m{new} where m0 = x(i){steps}", ", m{new} = sin(m{old}) + cos(m{old})"),
}
STEPS = {"pointwise": (100, 200, 400, 800), "sums": (25, 50, 100, 200), "macros": (10, 20, 40, 80)}


def seconds(name: str, steps: int) -> float:
    program, step = CHAINS[name]
    body = program.format(steps="".join(step.format(old=at, new=at + 1) for at in range(steps)), new=steps)
    x = np.ones(1000, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TCJIT_CACHE_DIR"] = folder
        began = time.process_time()
        tcjit.define(f"def f(float(N) x) -> y {{\n{body}\n}}")(x)
        return time.process_time() - began


def main() -> None:
    seconds("pointwise", 1)  # starts Numba
    print("| chain | steps | seconds |")
    for name, lengths in STEPS.items():
        times = ", ".join(f"{seconds(name, steps):.2g}" for steps in lengths)
        print(f"| {name} | {', '.join(map(str, lengths))} | {times} |", flush=True)


if __name__ == "__main__":
    main()
