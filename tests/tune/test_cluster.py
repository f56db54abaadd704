"""Tuning on a real Ray cluster of one node, on the loopback address."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tcjit as tc
from tcjit.options import store
from tcjit.tune import journal
from tests.harness.examples import ROOT
from tests.harness.processes import descendants, environment, run_python, wait_until

pytestmark = [
    pytest.mark.usefixtures("own_cache"),
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]

LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
HEAD = """if True:
    import sys, ray
    started = ray.init("local", num_cpus=1, num_gpus=2, include_dashboard=False, object_store_memory=100 << 20)
    print(started.address_info["gcs_address"], flush=True)
    sys.stdin.read()"""
# Every Python process of the cluster runs this first.
SITE = """if True:
    import ctypes
    load = ctypes.CDLL.__new__

    def simulate(kind, name, *rest, **more):
        if name != "libcuda.so.1":
            return load(kind)
        from tests.harness.fake_gpus import Machine, SimulatedCuda
        return SimulatedCuda(Machine.current())

    ctypes.CDLL.__new__ = simulate"""


@contextlib.contextmanager
def started_cluster():
    """Its process, its address, and the variables that its clients need. Its two GPUs are simulated."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, since Ray puts sockets in it
        # Without this file, Ray asks the network which cloud it is in, even with its usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        Path(home, "sitecustomize.py").write_text(SITE)
        machine = json.dumps({"log": f"{home}/log", "models": ["A", "B"]})
        own = {"HOME": home, "RAY_TMPDIR": home, "TCJIT_FAKE_MACHINE": machine, **LOCAL_ONLY}
        variables = environment(**own)
        variables["PYTHONPATH"] += os.pathsep + home
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", HEAD], env=variables, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield head, address, own


@pytest.fixture(scope="module")
def cluster():
    with started_cluster() as started:
        yield started


def actors(head):
    found = []
    for pid in descendants(head.pid):
        with contextlib.suppress(OSError):
            found += [pid] * Path(f"/proc/{pid}/cmdline").read_text().startswith("ray::Service")
    return found


def test_tuning_goes_on_after_an_actor_is_killed(cluster):
    head, address, variables = cluster
    flags = ["--size", "M=32,K=32,N=32", "--cpu", "--generations", "3", "--pop-size", "4", "--threads", "1", "--json"]
    command = [sys.executable, "-m", "tcjit", "tune", ROOT / "examples/matmul.tc", *flags, "--ray", address]
    with subprocess.Popen(command, env=environment(**variables), stdout=subprocess.PIPE) as tuner:
        try:
            wait_until(lambda: tuner.poll() or any(len(journal.read(path)) >= 2 for path in journal.files()))
            [actor] = actors(head)
            os.kill(actor, signal.SIGKILL)
            [row] = json.loads(tuner.communicate(timeout=100)[0])
        finally:
            tuner.kill()
    assert (row["measured"], row["failures"]) == (11, {"crashed": 1})
    assert row["best_us"] <= row["default_us"]
    wait_until(lambda: not actors(head))


def test_each_gpu_of_the_cluster_gets_an_actor(cluster):
    _, address, variables = cluster
    script = f"""
        import pytest
        import tcjit as tc
        from tcjit.tune.workers import local
        from tests.harness.fake_gpus import MATMUL, ONE_LAUNCH
        local._SERVER_MODULE = "tests.harness.fake_gpus"
        kernel, settings = tc.define(MATMUL, options=ONE_LAUNCH), dict(ray={address!r}, pop_size=4, generations=1)
        print(*sorted(each.problem.device for each in kernel.autotune((8, 8), (8, 8), **settings).tuned))
        with pytest.raises(tc.DeviceError, match="no GPU 2: the Ray cluster has 2 GPUs"):
            kernel.autotune((8, 8), (8, 8), gpus="0,2", **settings)"""
    assert run_python("-c", script, **variables) == "A B\n"


def test_a_cluster_that_stops_ends_the_run_with_the_best_so_far():
    with started_cluster() as (head, address, variables):
        flags = ["--size", "M=32,K=32,N=32", "--cpu", "--budget", "600", "--threads", "1", "--json", "--ray", address]
        command = [sys.executable, "-m", "tcjit", "tune", ROOT / "examples/matmul.tc", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment(**variables), **pipes) as tuner:
            try:
                wait_until(lambda: tuner.poll() or any(len(journal.read(path)) >= 2 for path in journal.files()))
                head.stdin.close()
                out, errors = tuner.communicate(timeout=100)
            finally:
                tuner.kill()
    [line] = (each for each in errors.splitlines()[1:] if not each.startswith("  CPU"))
    assert line.startswith("tcjit: warning: tuning ended early, with the best so far")
    [row], [winner] = json.loads(out), tc.Options.load(*store.files()).tuned
    assert (tuner.returncode, row["best_us"]) == (0, winner.best_us)
    assert journal.files()  # so that a rerun resumes


def test_a_connection_that_the_caller_made_is_used_and_left_open(cluster):
    _, address, variables = cluster
    script = f"""
        import ray, tcjit as tc
        ray.init({address!r}, log_to_driver=False)
        kernel = tc.define("def f(float(N) x) -> y {{ y(i) = 2 * x(i) }}")
        from tcjit.tune.autotune import autotune
        tuned = autotune(kernel.__tcjit__, [(8,)], None, None, False, dict(pop_size=1, generations=1), True, "auto")
        print(len(tuned.options.tuned), ray.is_initialized())"""
    assert run_python("-c", script, **variables) == "1 True\n"
