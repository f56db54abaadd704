"""Tool chains whose parts differ in age, and Numba's settings."""

import re

import pytest

import tcjit as tc
from tcjit.runtime.binaries import toolchain
from tests.harness.processes import run_python

pytest.importorskip("numba_cuda")

EMPTY = toolchain.Job("def KERNEL(): pass\nLAUNCH_BOUNDS = 1", (8, 0))
COMPILE = r"""
import hashlib, re
import tcjit as tc
from tcjit.runtime.binaries import toolchain

kernel = tc.define("def f(float(N, K) x, int32(N) i) -> y { y(n) +=! exp(x(i(n), k)) / max(i(n) % 3, 1) }")
jobs = [toolchain.Job(kernel.source((9, 7), (9,), target=t), cc) for t, cc in [("cpu", None), ("cuda", (8, 0))]]

def digest():
    code = toolchain._to_llvm(jobs[0]) + toolchain.to_ptx(jobs[1])
    return hashlib.sha256(re.sub(r"\w*tcjit_generated\w*|[$]\d+", "", code).encode()).hexdigest()
"""


def test_the_short_pipeline_gives_the_instructions_of_numbas_own():
    kernel = tc.define("def f(float(M, K) a, float(K, N) b) -> c { c(m, n) +=! a(m, k) * b(k, n) }")
    pins = {"threads": {"m": 4, "n": 8}, "repeat": {"m": 2, "k": 2}, "width": {"m": 2, "n": 2}, "split": 1}
    job = toolchain.Job(kernel.source((30, 40), (40, 32), target="cuda", options={"schedule": pins}), (8, 0))
    ours = toolchain.to_ptx(job)
    module, signature = toolchain._execute(job)
    with toolchain._row_stack_restored():
        numbas, _ = toolchain._numba_cuda().compile_ptx(
            module["KERNEL"], signature, cc=(8, 0), launch_bounds=module["LAUNCH_BOUNDS"]
        )
    instructions = re.compile(r"(?m)^\t([a-z]+)")
    assert sorted(instructions.findall(ours)) == sorted(instructions.findall(numbas))


def test_compiling_imports_no_slow_library_and_leaves_numba_its_bfloat16():
    script = """
toolchain.build(jobs[1])
import sys
assert not {"ml_dtypes", "scipy.linalg", "numba.np.arraymath"} & sys.modules.keys()
import ml_dtypes, numpy
from numba.cuda.typing.typeof import typeof
print(*(typeof(numpy.ones(1, each)).dtype for each in (ml_dtypes.bfloat16, "float32")))
"""
    assert run_python("-c", COMPILE + script) == "__nv_bfloat16 float32\n"


def test_ptx_from_a_newer_nvvm_is_assembled():
    ptx = toolchain.to_ptx(EMPTY)
    assert toolchain.to_cubin(re.sub(r"\.version \d+", ".version 12", ptx), (8, 0)).startswith(b"\x7fELF")


def test_a_gpu_newer_than_the_linker_gets_one_line():
    with pytest.raises(tc.DeviceError, match=r"^nvJitLink \S+ cannot assemble for compute capability 99\.0: upgrade"):
        toolchain.to_cubin(toolchain.to_ptx(EMPTY), (99, 0))


def test_no_setting_of_numba_changes_the_code_or_is_changed(tmp_path):
    every_switch = """
print(digest())
from numba import config
facts = "IS_WIN32", "IS_OSX", "IS_32BITS", "MACHINE_BITS"
for name, value in list(vars(config).items()):
    if name.isupper() and name not in facts and (isinstance(value, int) or name == "BOUNDSCHECK"):
        setattr(config, name, type(value or 0)(not value))
users = dict(vars(config))
print(digest())
assert vars(config) == users
"""
    users_own = """
print(digest())
import numba
assert (numba.config.OPT, numba.config.FORCE_CUDA_CC, numba.njit(digest)) == (0, (7, 5), digest)
"""
    (tmp_path / ".numba_config.yaml").write_text("force_cuda_cc: '7.5'\ncuda_debuginfo: 1")
    variables = dict(OPT="0", DISABLE_JIT="1", DEBUGINFO="1", CPU_NAME="generic", CUDA_ENABLE_NRT="1", BOUNDSCHECK="1")
    digests = run_python("-c", COMPILE + every_switch).split()
    digests += run_python(
        "-c", COMPILE + users_own, cwd=tmp_path, **{f"NUMBA_{k}": v for k, v in variables.items()}
    ).split()
    assert digests == digests[:1] * 3


@pytest.mark.parametrize(("name", "value"), [("NUMBA_ENABLE_CUDASIM", "1"), ("NUMBA_NUM_THREADS", "0")])
def test_a_setting_that_stops_compilation_is_named(name, value):
    script = COMPILE + "try: digest()\nexcept tc.DeviceError as error: print(error)"
    assert name in run_python("-c", script, **{name: value})
