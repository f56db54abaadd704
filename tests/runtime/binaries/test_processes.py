"""The disk cache, imports and fork: what shows only across processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.binaries import build, cache, toolchain
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.recipe import Binary
from tests.harness.processes import run_python

SOURCE = "def f(float(N, K) x) -> y { y(n) +=! erfinv(x(n, k)) + exp(x(n, k)) }"
CALL = f"""
import sys, numpy as np, tcjit as tc
kernel, x = tc.define({SOURCE!r}), np.zeros((2000, 1000), np.float32)
print(kernel(x, device=sys.argv[1])[-1], "numba" in sys.modules)
"""


def test_import_loads_no_framework():
    heavy = "numba llvmlite torch scipy deap cupy jax rich".split()
    assert run_python("-c", f"import sys, tcjit; print([name for name in {heavy} if name in sys.modules])") == "[]\n"


def test_concurrent_processes_share_the_cache_and_the_next_compiles_nothing(own_cache, device):
    with ThreadPoolExecutor(2) as pool:
        assert {printed.split()[0] for printed in pool.map(lambda _: run_python("-c", CALL, device), range(2))} == {
            "1000.0"
        }
    assert run_python("-c", CALL, device) == "1000.0 False\n"


def test_cpu_code_never_imports_numba_cuda(own_cache):
    assert run_python("-c", CALL + "print('numba.cuda' in sys.modules)", "cpu").split() == ["1000.0", "True", "False"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_compiled_again(damage, own_cache):
    x = np.zeros((2, 3), np.float32)
    tc.define(SOURCE)(x)
    intact = {path: path.read_bytes() for path, _ in cache.entries()}
    for path, data in intact.items():
        path.write_bytes(damage(data))
    assert tc.define(SOURCE)(x).tolist() == [3, 3]
    assert all(cache.get(path.name) for path in intact)


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, so that even root can make no folder in it")
    monkeypatch.setenv("TCJIT_CACHE_DIR", str(tmp_path / "home" / "cache"))
    assert tc.define(SOURCE)(np.zeros((2, 3), np.float32)).tolist() == [3, 3]


def test_the_least_recently_used_entries_go_first(own_cache, monkeypatch):
    monkeypatch.setenv("TCJIT_CACHE_MIB", "1")
    for age, key in enumerate("abc"):
        cache.put(key, bytes(300_000))
        os.utime(own_cache / "compiled" / key, (age, age))
    cache.get("a")
    cache.put("d", bytes(300_000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_writes_seldom_scan_the_cache_and_it_keeps_its_limit(own_cache, monkeypatch):
    monkeypatch.setenv("TCJIT_CACHE_MIB", "1")
    entries, scans = cache.entries, []
    monkeypatch.setattr(cache, "entries", lambda: scans.append(1) or entries())
    for number in range(600):
        cache.put(str(number), bytes(4000))
    assert len(scans) < 20
    assert 0.85 < sum(status.st_size for _, status in entries()) / 2**20 <= 1


def test_code_for_another_processor_or_tool_chain_is_never_loaded(fake_cuda, monkeypatch):
    cpu_job, gpu_job = toolchain.Job("source", None), toolchain.Job("source", (8, 0))
    for job, device in ((cpu_job, None), (gpu_job, gpu(0))):
        build.store_binary(job, device, Binary(b"code", "entry"))
        assert build.cached_binary(job, device) == Binary(b"code", "entry")
    assert build.cached_binary(toolchain.Job("source", (9, 0)), gpu(0)) is None
    monkeypatch.setattr(toolchain, "host_cpu", lambda: ("nehalem", "-avx2"))
    assert build.cached_binary(cpu_job, None) is None
    monkeypatch.setattr(build, "_versions", lambda packages: ["99"])
    assert build.cached_binary(gpu_job, gpu(0)) is None


def test_each_missing_kernel_is_built_once_and_all_come_back_in_order(fake_cuda, own_cache, monkeypatch):
    built = []
    monkeypatch.setattr(build, "usable_cores", lambda: 4)
    monkeypatch.setattr(toolchain, "build", lambda job: built.append(job.source) or Binary(b"code", job.source))
    for sources in (["b"], ["a", "ccc", "b", "a", "dd"]):
        binaries = build.compiled([toolchain.Job(source, (8, 0)) for source in sources], gpu(0))
        assert [each.entry for each in binaries] == sources
    assert sorted(built) == ["a", "b", "ccc", "dd"]


def test_a_thread_may_call_after_the_main_one_has_ended():
    later = "import threading as t; t.Thread(target=lambda: (t.main_thread().join(), print(kernel(x)[0]))).start()"
    assert run_python("-c", CALL + later, "cpu").splitlines()[-1] == "1000.0"


def test_after_fork_the_cpu_works_and_the_gpu_says_why_not(device):
    script = f"""{CALL}
import os
sys.stdout.flush()
kernel(x)
if os.fork() == 0:
    print(kernel(x)[-1], kernel(x[:9])[-1])
    try:
        print(kernel(x, device=sys.argv[1])[-1])
    except tc.DeviceError as error:
        print(error)
    sys.stdout.flush()
    os._exit(0)
assert os.wait()[1] == 0
"""
    _, on_cpu, on_device = run_python("-c", script, device).splitlines()
    assert on_cpu == "1000.0 1000.0"
    assert on_device == "1000.0" if device == "cpu" else "'spawn'" in on_device
