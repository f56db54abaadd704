"""A default schedule of each family, compiled for each GPU model."""

import re
import struct

import pytest

import tcjit as tc
from tcjit.codegen.device import GPU_MODELS
from tcjit.codegen.families.tensor.emit.block_shape import has_tensor_cores
from tcjit.runtime.binaries import build, toolchain
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import choose, plan_for

MATMUL = "def f(float(M, K) A, float(K, N) B) -> C { C(m, n) +=! A(m, k) * B(k, n) }"
SOFTMAX = """def f(float(N, K) x) -> y {
    m(n) max=! x(n, k)  s(n) +=! exp(x(n, k) - m(n))  y(n, k) = exp(x(n, k) - m(n)) / s(n) }"""
SCATTER = "def f(float(N, D) g, int32(N) ids, float(V, D) w) -> y { y(v, d) = w(v, d)  y(ids(n), d) += g(n, d) }"
MIXTURE = """def f(float(N, D) x, float(M, D) c) -> y {
    s(n, m) +=! fabs(x(n, d) - c(m, d))  y(n, e) +=! s(n, m) * c(m, e) }"""
ATTENTION = """def f(half(H, T, D) q, half(H, T, D) k, half(H, T, D) v) -> y {
    s(h, i, j) +=! float(q(h, i, d)) * float(k(h, j, d))
    m(h, i) max=! s(h, i, j)
    p(h, i, j) = exp(s(h, i, j) - m(h, i))
    z(h, i) +=! p(h, i, j)
    o(h, i, e) +=! float(half(p(h, i, j))) * float(v(h, j, e))
    y(h, i, e) = half(o(h, i, e) / z(h, i)) }"""
FAMILIES = {
    "TiledFamily": (MATMUL, [(4096, 4096)] * 2),
    "FusedFamily": (SOFTMAX, [(8192, 1024)]),
    "ScatterFamily": (SCATTER, [(65536, 128), (65536,), (10000, 128)]),
    "RecomputingFamily": (MIXTURE, [(65536, 32), (16384, 32)]),
    "MatmulFamily": (MATMUL.replace("float", "half"), [(4096, 4096)] * 2),
    "ChainFamily": (ATTENTION, [(32, 2048, 64)] * 3),
}
MAX_SPILLED_BYTES = 128  # the assembler spills a few registers beside the widest tiles of sums, which have 512


def frame_bytes(cubin):
    """The local memory of a thread, for arrays and spilled registers: EIATTR_FRAME_SIZE in the section .nv.info."""
    [table], (size, count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + size * at) for at in range(count)]
    [info] = [
        cubin[at : at + n] for name, at, n in sections if cubin.startswith(b".nv.info\0", sections[names][1] + name)
    ]
    return max(int.from_bytes(each, "little") for each in re.findall(rb"(?s)\x04\x11\x08\x00....(....)", info))


@pytest.mark.parametrize("family", FAMILIES)
def test_default_schedules_keep_their_tiles_in_registers_on_every_model(family):
    pytest.importorskip("numba_cuda")
    text, shapes = FAMILIES[family]
    kernel, known = tc.define(text), {}
    for name, model in sorted(GPU_MODELS.items(), key=lambda item: item[1].compute_capability):
        if family in ("MatmulFamily", "ChainFamily") and not has_tensor_cores(model):
            continue
        plan, capability = plan_for(kernel, shapes, model), model.compute_capability
        choice = choose(plan, {("tensor_cores",): family in ("MatmulFamily", "ChainFamily")})
        [own] = [each for each in choice if type(plan.families[each]).__name__ == family]
        for job in (build.job_for(each, plan, fast_math=False) for each in plan.families[own].lower(choice[own])):
            major, _, *variant = toolchain.ptx_architecture(capability)
            if (key := (job.source, major, *variant)) not in known:  # Numba is the slow step, and 8.0 does for 8.9
                known[key] = toolchain.to_ptx(job)
            assert ".local" not in known[key], name
            assert frame_bytes(toolchain.to_cubin(known[key], capability)) <= MAX_SPILLED_BYTES, name


def test_a_tile_in_local_memory_would_be_noticed():
    pytest.importorskip("numba_cuda")
    source = """from tcjit.codegen.primitives.cuda import int64, pointer, registers
def KERNEL(x: pointer(int64)):
    tile = registers(int64, 64)
    tile[x[0]] = x[1]
    x[2] = tile[x[3]]
LAUNCH_BOUNDS = 32"""
    assert frame_bytes(toolchain.build(toolchain.Job(source, (12, 0))).code) == 512


def test_source_is_planned_for_the_named_model():
    product, shapes = tc.define(MATMUL.replace("float", "half")), [(1024, 1024)] * 2
    assert [name for name in ("T4", "H100", "B200") if "wgmma" in product.source(*shapes, gpu_model=name)] == ["H100"]
    with pytest.raises(tc.OptionsError, match=r"are T4, A100, L4, RTX 3090, RTX 4090, RTX 5090, H100, H200, B200$"):
        product.source(*shapes, gpu_model="V100")
    with pytest.raises(tc.OptionsError, match="needs the target 'cuda'"):
        product.source(*shapes, target="cpu", gpu_model="T4")


def test_an_input_may_be_called_gpu_model():
    kernel = tc.define("def f(float(N) gpu_model) -> y { y(i) = gpu_model(i) }")
    assert kernel.source(gpu_model=(8,)) == kernel.source((8,)) != kernel.source((8,), gpu_model="T4")


@pytest.mark.gpu
def test_a_model_is_what_the_driver_reports():
    named = [each for each in GPU_MODELS.values() if each.name == gpu(0).model.name]
    if not named:
        pytest.skip("this GPU has no model")
    assert named == [gpu(0).model]


@pytest.mark.parametrize(
    ("dtype", "wanted"),
    [
        ("float", {"A100": "m16n8k16.row.col.f32.bf16", "H100": "k16.f32.bf16.bf16", "RTX 5090": "m16n8k16"}),
        ("double", {"A100": "m8n8k4.row.col.f64", "H100": "m16n8k8.row.col.f64", "B200": "m16n8k8.row.col.f64"}),
        ("int8", {"L4": "m16n8k32.row.col.s32.s8.s8", "H100": "k32.s32.s8.s8", "B200": "m16n8k32"}),
    ],
)
def test_each_type_compiles_to_its_own_matrix_instruction(dtype, wanted):
    pytest.importorskip("numba_cuda")
    read = "int32" if dtype == "int8" else dtype
    kernel = tc.define(f"def f({dtype}(M,K) a, {dtype}(N,K) b) -> y {{ y(m,n) +=! {read}(a(m,k)) * b(n,k) }}")
    for name, instruction in wanted.items():
        plan = plan_for(kernel, [(2048, 2048)] * 2, GPU_MODELS[name])
        [product] = [each for each in plan.lower(choose(plan, {("tensor_cores",): True})) if each.own_demand]
        ptx = toolchain.to_ptx(build.job_for(product, plan, fast_math=False))
        assert instruction in ptx and ".local" not in ptx, name
        assert frame_bytes(toolchain.to_cubin(ptx, plan.device.compute_capability)) <= MAX_SPILLED_BYTES, name
