import json

import numpy as np
import pytest

import tcjit as tc
from tcjit.cli.main import main
from tcjit.codegen.device import GPU_MODELS
from tcjit.lang.dtypes import DType
from tcjit.runtime.cuda.device import gpu_count
from tcjit.tune.measure import peaks
from tests.harness.examples import ROOT, small_example
from tests.harness.fake_cuda import add_timing

CENTRE = """def centre(float(N, D) x, float a) -> (y) {
    total +=! x(n, d)
    best(r) max=! x(n, 0) where r ranks 0:2
    y(n, d) = a * x(n, d) - total + best(1)
}"""
STEP = "def step(float(N) w, float(N) g) -> (w) { w(i) = w(i) - g(i) }"


def centre(x, a):
    return a * x - x.sum() + np.sort(x[:, 0])[-2]


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture(autouse=True)
def small_probes(monkeypatch):
    monkeypatch.setattr(peaks, "_COPIED_BYTES", 1 << 16)
    monkeypatch.setattr(peaks, "_MATRIX_SIDE", 16)


@pytest.fixture(params=["cpu", "fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "fake":
        add_timing(request.getfixturevalue("fake_cuda"))
    return "cpu" if request.param == "cpu" else "cuda"


def test_shares_and_rates_follow_from_the_time(place):
    result = tc.define(CENTRE).benchmark((6, 8), (), device=place)
    assert isinstance(result, tc.Benchmark) and result.inputs == ("float32[6,8]", "float32[]")
    assert len(result.launches) > 1 and all(each.time_us >= 0 and each.name in str(result) for each in result.launches)
    assert sum(each.share for each in result.launches) == pytest.approx(1)
    assert result.gb_s * result.time_us * 1e3 == pytest.approx(2 * 48 * 4 + 4)
    assert result.gflop_s * result.time_us * 1e3 == pytest.approx(48 + 6 * 2 + 3 * 48)
    assert result.peaks.gb_s > 0 and result.peaks.gflop_s > 0 and result.speedup is None


def test_each_launch_gets_what_it_adds_and_the_gpu_is_left_as_it_was(fake_cuda):
    add_timing(fake_cuda)
    result = tc.define(CENTRE).benchmark(random(8, 6).T, 2, device="cuda:1")
    assert [each.time_us for each in result.launches] == pytest.approx([500] * len(result.launches))
    assert {ordinal for ordinal, _ in fake_cuda.launches} == {1} and not fake_cuda.blocks


def test_it_is_timed_against_a_function_that_agrees(place):
    result = tc.define(CENTRE).benchmark(random(6, 8), a=2.0, against=centre, device=place)
    assert result.speedup == result.against_us / result.call_us and f"{result.speedup:.2f}x" in str(result)


@pytest.mark.parametrize(
    ("against", "message"),
    [
        (lambda x, a: centre(x, a) + (x == x[2, 3]), r"disagrees: its y\(2, 3\)"),
        (lambda x, a: centre(x, a) * np.nan, "is nan"),
        (lambda x, a: centre(x, a).T, r"the shape \(8, 6\)"),
        (lambda x, a: (x, x), "1 result"),
        (lambda x, a: None, "what against= returned"),
        ("numpy", "takes a function"),
    ],
)
def test_a_function_that_differs_is_refused(against, message):
    with pytest.raises(tc.ArgumentError, match=message):
        tc.define(CENTRE).benchmark(random(6, 8), 2.0, against=against)


def test_inputs_are_never_written(place):
    w, g = random(9), np.ones(9, np.float32)
    given = [x.copy() if place == "cpu" else tc.to_device(x) for x in (w, g)]
    tc.define(STEP).benchmark(*given, against=tc.define(STEP))
    assert np.array_equal(tc.to_numpy(given[0]), w)


def test_tensors_are_compared_outside_autograd(device):
    torch = pytest.importorskip("torch")
    w, g = torch.ones(9, device=device, requires_grad=True), torch.ones(9, device=device)
    assert tc.define(STEP).benchmark(w, g, against=lambda w, g: w.sub_(g)).against_us > 0
    assert w.eq(1).all() and w._version == 0


def test_a_dynamic_kernel_is_timed_at_these_sizes_and_reports_bad_indices(place):
    pick = tc.define("def pick(float(N) x, int(M) at) -> (y) { y(m) = x(at(m)) }", dynamic="M")
    pick(random(4), np.zeros(5, np.int32), device=place)
    with pytest.raises(tc.IndexOutOfRange):
        pick.benchmark(random(4), np.array([0] * 7 + [4], np.int32), device=place)
    assert pick.benchmark((4,), (0,), device=place).launches == ()


def test_ragged_work_gets_no_rates():
    kernel, inputs = small_example(ROOT / "examples/spmm.tc")
    result = kernel.benchmark(*inputs)
    assert (result.gb_s, result.gflop_s) == (None, None) and "not known" in str(result)


def test_peaks_match_the_data_sheet():
    found = peaks.peaks_of(GPU_MODELS["A100"], DType.FLOAT32)
    assert (found.gb_s, found.gflop_s, found.tensor_core_gflop_s) == pytest.approx((1555, 19_500, 312_000), rel=0.01)
    assert peaks.peaks_of(GPU_MODELS["A100"], DType.FLOAT64).gflop_s == pytest.approx(9700, rel=0.01)


def test_the_command_gives_json(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["bench", str(ROOT / "examples/transpose.tc"), "--input", "X=double[2,3,4,5]", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert ended.value.code == 0 and report["time_us"] == sum(each["time_us"] for each in report["launches"]) > 0
    assert report["peaks"]["are_measured"] is not bool(gpu_count())
