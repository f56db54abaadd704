import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import tcjit as tc
from tcjit.cli.request import Request
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import build, toolchain
from tests.harness.cases import H100, SMALL_GPU, assert_every_seed_is_right, choose, interpret, plan_for
from tests.harness.examples import EXAMPLES, ROOT, small_example

MATMUL = tc.load(ROOT / "examples/matmul.tc")
SCANS = ("cumsum", "linear_recurrence", "second_order_filter")  # they carry 64 bits on purpose
SINES = ("dft",)  # libdevice reduces a huge angle with doubles and a local array


def default_jobs(path, device):
    request = Request(str(path), None, None, None, None)
    plan = plan_for(request.kernel, request.inputs(request.size_sets()[0]), device)
    return [build.job_for(kernel, plan, fast_math=False) for kernel in plan.lower(choose(plan))]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_compiles_to_a_cubin(path):
    pytest.importorskip("numba_cuda")
    capability = [(7, 5), (8, 0), (9, 0)][EXAMPLES.index(path) % 3]
    for job in default_jobs(path, replace(H100, compute_capability=capability, shared_bytes=64 * 1024)):
        assert toolchain.build(job).code.startswith(b"\x7fELF")


@pytest.mark.parametrize("path", [x for x in EXAMPLES if x.stem not in SINES], ids=lambda path: path.stem)
def test_register_tiles_stay_in_registers_and_floats_stay_narrow(path):
    pytest.importorskip("numba_cuda")
    for job in default_jobs(path, H100):
        ptx = toolchain.to_ptx(job)
        assert ".local" not in ptx
        assert ".f64" not in ptx or "double" in path.read_text() or path.stem in SCANS


@pytest.mark.parametrize("dtype", ["float", "half", "int8", "double"])
def test_aligned_data_moves_16_bytes_at_a_time(dtype):
    pytest.importorskip("numba_cuda")
    plan = plan_for(tc.define(f"def f({dtype}(N, D) x) -> y {{ y(n, d) = x(n, d) + x(n, d) }}"), [(4099, 4096)], H100)
    [kernel] = plan.lower(choose(plan))
    accesses = re.findall(r"(?:ld|st)\.global\S*", toolchain.to_ptx(build.job_for(kernel, plan, fast_math=False)))
    assert accesses
    assert all(re.search(r"\.v4\.\w32|\.v2\.\w64", access) for access in accesses)


def test_numpy_is_left_as_it_was_found(monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.delitem(vars(np), "row_stack", raising=False)
    toolchain.to_ptx(toolchain.Job("def KERNEL(): pass\nLAUNCH_BOUNDS = 1", (8, 0)))
    assert "row_stack" not in vars(sys.modules["numpy"])


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_seed_of_every_example_is_right(path):
    assert_every_seed_is_right(*small_example(path))


@pytest.mark.parametrize("shape", [(128, 64, 128), (131, 67, 259), (3, 300, 5)])
@pytest.mark.parametrize("split", [1, 3])
def test_a_double_buffered_matmul_with_tails(shape, split):
    m, k, n = shape
    a, b = (np.random.default_rng(0).random(each, np.float32) for each in [(m, k), (k, n)])
    tiles = {"threads": {"m": 8, "n": 16, "k": 2}, "repeat": {"m": 2, "n": 2, "k": 8}, "width": {"m": 4, "n": 4}}
    pins = Schedule.from_nested(tiles | {"shared": {"A": "m", "B": "n"}, "double_buffer": True, "split": split})
    plan = plan_for(MATMUL, [a, b], SMALL_GPU)
    np.testing.assert_allclose(interpret(plan, choose(plan, pins), [a, b])[0], a @ b, rtol=1e-5)


def test_a_large_matmul_gets_shared_and_register_tiles_by_default():
    [schedule] = choose(plan_for(MATMUL, [(4096, 4096)] * 2, H100), {("tensor_cores",): False}).values()
    assert all(schedule.under("shared").values())
    assert np.prod([schedule[level, axis] for level in ("repeat", "width") for axis in "mn"]) >= 64


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ({"threads": {"m": 64, "n": 64, "k": 1}}, "4096 threads in a block, and the limit is 1024"),
        ({"width": {"m": 32, "n": 32}}, "register tiles hold"),
        (
            {
                "threads": {"m": 16, "n": 16},
                "width": {"m": 8},
                "repeat": {"k": 512},
                "unroll": False,
                "shared": {"A": "m"},
            },
            "shared memory",
        ),
        ({"thread": {"m": 2}}, "did you mean 'threads.m'"),
        ({"threads": {"m": 0}}, "a whole number from 1"),
        ({"lanes": "q"}, "one of"),
        ({"fuse": 3}, "true or false"),
    ],
)
def test_a_pin_that_cannot_run_says_why(pins, words):
    with pytest.raises(tc.ScheduleError, match=words):
        MATMUL.source((1024, 1024), (1024, 1024), target="cuda", options={"schedule": pins})


def test_pins_are_kept_and_the_rest_is_chosen():
    plan = plan_for(MATMUL, [(1024, 1024)] * 2, H100)
    [schedule] = choose(plan, Schedule.from_nested({"C": {"repeat": {"k": 8}}})).values()
    assert schedule["repeat", "k"] == 8
    assert schedule["shared", "A"]
    assert Schedule.from_nested(schedule.to_nested()) == schedule
