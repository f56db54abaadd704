"""A fused program beside its NumPy and SciPy forms, with the time and memory of each: python demo.py [POINTS]"""

import os

os.environ.update(dict.fromkeys(("TCJIT_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1"))  # before imports

import sys
import time
import tracemalloc

import numpy as np
from scipy.spatial.distance import cdist

import tcjit as tc

nearest = tc.define("""
def nearest(float(N, D) points, float(M, D) centres) -> (best) {
    dist(n, m) +=! fabs(points(n, d) - centres(m, d))
    best(n) min=! dist(n, m)
}""")
matmul = tc.define("def matmul(float(M, K) a, float(K, N) b) -> (c) { c(m, n) +=! a(m, k) * b(k, n) }")


def broadcast(points, centres):
    return np.abs(points[:, None] - centres).sum(2).min(1)


def in_chunks(points, centres):
    """Pieces that stay in the cache, summed along the axis that NumPy is quickest on."""
    columns = np.ascontiguousarray(centres.T)
    gaps = (points[at : at + 8, :, None] - columns for at in range(0, len(points), 8))
    return np.concatenate([np.abs(each, out=each).sum(1).min(1) for each in gaps])


def with_scipy(points, centres):
    return cdist(points, centres, "cityblock").min(1)


def peak_mib(function, inputs):
    tracemalloc.start()
    function(*inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def compare(kernel, inputs, rivals):
    started = time.perf_counter()
    kernel(*inputs)
    first_s = time.perf_counter() - started
    results = {name: kernel.benchmark(*inputs, against=rival) for name, rival in rivals.items()}
    own_us = np.median([each.call_us for each in results.values()])
    print(f"{kernel}\n\n  {', '.join(next(iter(results.values())).inputs):42}{'time':>10}{'memory':>13}")
    print(f"  {'tcjit':42}{own_us / 1e3:7.2f} ms{peak_mib(kernel, inputs):9.2f} MiB")
    for name, result in results.items():
        time_us, memory = result.against_us, peak_mib(rivals[name], inputs)
        print(f"  {name:42}{time_us / 1e3:7.2f} ms{memory:9.2f} MiB   {time_us / own_us:5.2f}x tcjit's time")
    print(
        f"\n  The results agree. tcjit's first call took {first_s:.1f} s; it compiles once, and keeps that on disk.\n"
    )


def main(count):
    rng = np.random.default_rng(0)
    points, centres, a, b = (
        rng.standard_normal(shape, np.float32) for shape in ((count, 32), (512, 32), (count // 4, 512), (512, 512))
    )
    print("Each side has one thread of this CPU, and tcjit is not tuned. Memory is the peak of a call's own arrays.\n")
    print("Where no library has the whole operation, fusing pays. Here the distances are never stored.\n")
    rivals = {"NumPy, broadcast": broadcast, "NumPy, in chunks": in_chunks, "SciPy's cdist, in float64": with_scipy}
    compare(nearest, (points, centres), rivals)
    print("Where a library has it, there is nothing to fuse, and either side may win.\n")
    compare(matmul, (a, b), {"NumPy's matmul": np.matmul})
    try:
        print(f"The first program on the GPU, without copies:\n\n{nearest.benchmark(points, centres, device='cuda')}")
    except tc.DeviceError as problem:
        print(f"Not run on a GPU: {str(problem).partition(':')[0]}.")
    print("\nNext: tcjit bench examples/nearest.tc, then tcjit tune examples/nearest.tc --budget 20")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4096)
