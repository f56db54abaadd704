"""Bundles as files: old ones open, damaged ones do not, and a later compiler cannot make one run wrongly."""

import importlib
import json
from dataclasses import replace

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner import variant
from tcjit.jit.bundles import archive, manifest
from tcjit.jit.bundles.build import Positions, make_build
from tcjit.jit.bundles.machines import cpu_destination
from tcjit.jit.compiler import target_model
from tcjit.lang.buckets import Bucket, Dynamic
from tcjit.runtime.binaries.build import make_recipe
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.recipe import Binary
from tests.harness.examples import ROOT
from tests.harness.processes import run_python

# Written once, and never again, from the text that it holds:
# tcjit export stored.tc --size B=3,V=5 --dynamic T=5..8 --wrt table --cpu-model x86-64-v3 --gpu-model H100
STORED = ROOT / "tests/jit/bundles/version_1.tcb"
TABLE, IDS = np.arange(5, dtype=np.float32), np.arange(3 * 9, dtype=np.int32).reshape(3, 9) % 5


@pytest.fixture
def stored(uninstall):
    if problem := manifest.loads(STORED.read_bytes(), STORED).entries[0].build.machine.shortfall(None):
        pytest.skip(problem)
    uninstall()
    return STORED


def run_stored(kernel, length):
    ids = IDS[:, :length].copy()
    centred, total = kernel(TABLE, ids, 0.5)
    np.testing.assert_allclose(total, 0.5 * ids.sum())
    np.testing.assert_allclose(centred, 0.5 * (ids - ids.mean()), atol=1e-5)


def test_version_1_runs(stored):
    kernel = tc.load(stored)
    for length in (5, 8, 6):
        run_stored(kernel, length)
    ids = IDS[:, :7].copy()
    gradient = kernel.grad("table")(TABLE, ids, 0.5, np.zeros((3, 7), np.float32), np.array(2, np.float32))
    np.testing.assert_allclose(gradient, np.bincount(ids.ravel()))
    with pytest.raises(tc.IndexOutOfRange):
        kernel(TABLE, ids + 1, 0.5)


@pytest.mark.gpu
def test_version_1_runs_on_hopper(uninstall):
    if problem := manifest.loads(STORED.read_bytes(), STORED).entries[-1].build.machine.shortfall(gpu(0)):
        pytest.skip(problem)
    uninstall()
    kernel = tc.load(STORED)
    run_stored(lambda *inputs: kernel(*inputs, device="cuda"), 7)


def test_other_buckets_do_not_widen_what_it_serves(stored, monkeypatch):
    monkeypatch.setattr(Dynamic, "bucket", lambda self, sizes: Bucket({"T": range(3, 100)}, self.sizes))
    kernel = tc.load(stored)
    for length in (6, 8, 5):
        run_stored(kernel, length)
    for length in (9, 4):
        with pytest.raises(tc.BundleError):
            run_stored(kernel, length)


def test_other_names_for_launch_arguments_make_no_difference(stored, monkeypatch):
    for module in ("codegen.planner.variant", "jit.bundles.build", "runtime.call.fast_path_sizes"):
        module = importlib.import_module(f"tcjit.{module}")
        monkeypatch.setattr(module, "size_argument", lambda name: f"length of {name}")
        monkeypatch.setattr(module, "stride_argument", lambda array, dim: f"step {dim} of {array}")
    kernel = tc.load(stored)
    for length in (6, 7):
        run_stored(kernel, length)


def test_other_meanings_of_strides_pass_it_over(stored, monkeypatch):
    monkeypatch.setattr(variant, "_generalised", lambda layout, shape, moves: layout)
    with pytest.raises(tc.BundleError):
        run_stored(tc.load(stored), 6)


def test_other_shapes_of_results_pass_it_over(stored, path):
    members = archive.unpack(stored.read_bytes(), stored)
    members["manifest.json"] = members["manifest.json"].replace(b"total / (B * T)", b"total where t in 0:T - 1")
    path.write_bytes(archive.pack(members, path))
    with pytest.raises(tc.BundleError):
        run_stored(tc.load(path), 6)


def test_a_recipe_with_tensor_maps_comes_back_the_same(path):
    kernel = tc.define("def mm(half(M, K) a, half(K, N) b) -> (c) { c(m, n) +=! float(a(m, k)) * float(b(k, n)) }")
    compiler, model = kernel.__tcjit__.compiler, target_model("cuda", gpu_model="H100")
    bound, usual, _ = compiler.specialise(compiler.parsed.describe([(1024, 512), (512, 1024)]), model)
    lowered, call = compiler.lower(bound, usual, model, compiler.select()), Positions(bound, usual)
    recipe = make_recipe(lowered.pins.plan, lowered.kernels, [Binary(b"code", "entry")] * len(lowered.kernels))
    assert any(each.tensor_maps for each in recipe.launches)
    entry = manifest.Entry(None, (), make_build(cpu_destination().machine, call, recipe, ""))
    data = manifest.dumps(replace(manifest.loads(STORED.read_bytes(), STORED), entries=[entry]), path)
    assert manifest.loads(data, path).entries[0].build.fitted(call) == recipe


def test_any_damage_is_found(path):
    data = STORED.read_bytes()
    places = [*range(48), *range(48, len(data), 97), len(data) - 1]
    flipped = (data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in places)
    for damaged in [*flipped, *(data[:at] for at in places), data + b"\0", data.replace(b"\r\n", b"\n")]:
        with pytest.raises(tc.FileError, match="it is damaged"):
            manifest.loads(damaged, path)
    path.write_bytes(b"")
    with pytest.raises(tc.FileError, match=r"kernel\.tcb: it is damaged"):
        tc.load(path)


@pytest.mark.parametrize("text", [None, "[", "[]", "{}", '{"preset": null, "options": {}, "builds": [{}]}'])
def test_a_sound_archive_of_something_else_is_refused(text, path):
    path.write_bytes(archive.pack({"manifest.json": text.encode()} if text else {}, path))
    with pytest.raises(tc.FileError, match="not a bundle's"):
        tc.load(path)


def test_a_newer_version_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(archive, "VERSION", 2)
        path.write_bytes(archive.pack({}, path))
    with pytest.raises(tc.FileError, match="format version 2, and this tcjit reads up to 1; upgrade"):
        tc.load(path)


def test_it_is_known_by_its_signature_and_holds_no_pickle(tmp_path):
    (copy := tmp_path / "kernel.bin").write_bytes(STORED.read_bytes())
    assert tc.load(copy, name="stored").name == "stored"
    members = archive.unpack(STORED.read_bytes(), STORED)
    assert json.loads(members.pop("manifest.json"))["dynamic"] == ["T"]
    assert all(code.startswith(b"\x7fELF") for code in members.values())
    for keywords in ({"name": "other"}, {"dynamic": "B"}):
        with pytest.raises(tc.ArgumentError):
            tc.load(copy, **keywords)


def test_it_runs_with_only_the_packages_of_a_bare_install(stored, own_cache):
    script = """
        import sys

        class Bare:
            def find_spec(self, name, path, target=None):
                allowed = {"tcjit", "numpy", "lark", "yaml", "platformdirs", "ml_dtypes", "llvmlite"}
                if name.partition(".")[0] not in allowed | sys.stdlib_module_names:
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)

        sys.meta_path.insert(0, Bare())
        import numpy as np
        import tcjit as tc

        kernel = tc.load(sys.argv[1])
        print(kernel(np.ones(5, np.float32), np.zeros((3, 6), np.int32), 0.5)[1])
        try:
            kernel(np.ones(5, np.float32), np.zeros((3, 9), np.int32), 0.5)
        except tc.BundleError as error:
            print(error)
    """
    printed = run_python("-c", script, stored)
    assert printed.startswith("9.0\n") and "needs Numba, which is not installed" in printed
