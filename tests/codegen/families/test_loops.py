"""Loops in one kernel, as parallel scans, and with launches in each step."""

import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tcjit.lang.dtypes import BY_NAME
from tcjit.runtime.binaries.build import remembered_choice
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tests.codegen.test_forms import assert_as_expected, inputs_of, kernel_of
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    as_options,
    assert_matches_reference,
    choose,
    interpret,
    plan_for,
    random_choice,
    random_schedule,
)
from tests.harness.differences import as_tuple
from tests.harness.forms.loops import LOOPS
from tests.harness.loop_cases import random_loop_case

STEPWISE = {("fuse",): False}
LINEAR = tc.define("def f(float(B, T) a, float(B, T) x) -> (h) { h(b, t) = a(b, t) * pad(h(b, t - 1), 0) + x(b, t) }")
CUMSUM = tc.define("def f(float(B, T) x) -> (c) { c(b, t) +=! x(b, k) where k in 0:t + 1 }")
SCANS = [
    {"step_threads": 8, "unroll": 4, "runs": 4},
    {"step_threads": 64, "unroll": 2},
    {"step_threads": 1, "split": 5},
    {"step_threads": 64, "unroll": 1, "runs": 2, "split": 3},
    {"step_threads": 64, "unroll": 2, "runs": 2, "look_back": True},
]
rng = np.random.default_rng(0)


def scanned(kernel, inputs, knobs, device):
    """On a real GPU, or else in the interpreter."""
    plan = plan_for(kernel, inputs, SMALL_GPU)
    [family] = plan.in_use({})
    if device == "cuda":
        return kernel(*inputs, device=device, options={"schedule": {family.name: knobs}})
    return interpret(plan, choose(plan, {(family.name, knob): value for knob, value in knobs.items()}), inputs)[0]


@pytest.mark.parametrize("name", LOOPS)
def test_launches_in_each_step(name, device):
    kernel = kernel_of(name, is_dynamic=len(name) % 2)
    assert_as_expected(name, kernel(*inputs_of(name), device=device, options={"schedule": {"fuse": False}}))


@pytest.mark.parametrize("name", LOOPS)
def test_gpu_code_with_launches_in_each_step(name):
    plan, draw = plan_for(kernel_of(name), inputs_of(name), SMALL_GPU), random.Random(0)
    families = [each for region in plan.regions for each in Pins(plan, STEPWISE).alternatives(region)[0]]
    choice = {family.name: random_schedule(draw, family) for family in families}
    assert_as_expected(name, tuple(interpret(plan, choice, inputs_of(name))))


@pytest.mark.parametrize("knobs", SCANS, ids=str)
@pytest.mark.parametrize(
    "step",
    [
        "a(b, t) * pad(h(b, t - 1), 0) + x(b, t)",
        "x(b, t) - pad(h(b, t + 1), 3) / (a(b, t) + 2)",
        "max(pad(h(b, t - 1), -inf) + a(b, t), x(b, t))",
        "a(b, t) > 0.9 ? x(b, t) : pad(h(b, t - 1), 0) + x(b, t)",
        "x(b, t) + 0.5 * pad(h(b, t - 1), 0) - 0.25 * pad(h(b, t - 3), 0)",
    ],
)
def test_a_step_that_composes_is_scanned(step, knobs, device):
    kernel = tc.define(f"def f(float(B, T) a, float(B, T) x) -> (h) {{ h(b, t) = {step} }}")
    inputs = list(rng.uniform(-1, 1, (2, 3, 333)).astype("f"))
    assert_matches_reference(kernel, inputs, scanned(kernel, inputs, knobs, device))


@pytest.mark.parametrize("knobs", SCANS, ids=str)
def test_a_scan_keeps_zeros_and_infinities_where_its_products_leave_the_range(knobs, device):
    a, x = np.float32([[1e30], [1e-30], [0.5]]).repeat(300, 1), np.zeros((3, 300), "f")
    x[0, -1], x[1, 3], x[2, 100] = 1, np.inf, np.nan
    np.testing.assert_array_equal(scanned(LINEAR, [a, x], knobs, device), LINEAR.reference(a, x))


@pytest.mark.parametrize("knobs", SCANS, ids=str)
def test_a_scan_forgets_what_a_step_drops(knobs, device):
    kernel = tc.define("def f(bool(T) s, float(T) x) -> (h) { h(t) = s(t) ? x(t) : pad(h(t - 1), 0) + x(t) }")
    starts, x = np.arange(300) % 70 == 0, np.ones(300, "f")
    x[[5, 100]] = np.nan, np.inf
    np.testing.assert_array_equal(scanned(kernel, [starts, x], knobs, device), kernel.reference(starts, x))


@pytest.mark.parametrize("knobs", SCANS, ids=str)
@pytest.mark.parametrize(
    "body",
    [
        "y(t) = x(t) + pad(y(t - 2), 0)",
        "s = 0.0  h = 0.0  for t in 0:T { s += 1  h += s + x(t)  y(t) = t < 290 ? s : h }",
        "s = 0.0  h = 0.0  for t in 0:T { h = t % 50 == 0 ? s : h + x(t)  s += 1  y(t) = h }",
        "s = 0.0  h = 0.0  for t in 0:T { s = max(s - 1, t % 7)  h = max(h + x(t), s)  y(t) = t < 290 ? s : h }",
    ],
)
def test_a_nan_in_a_scan_reaches_only_the_states_that_use_it(body, knobs, device):
    kernel, x = tc.define(f"def f(float(T) x) -> (y) {{ {body} }}"), np.ones(300, "f")
    x[10] = np.nan
    np.testing.assert_array_equal(scanned(kernel, [x], knobs, device), kernel.reference(x))


@pytest.mark.parametrize(
    ("shape", "is_scan", "is_split"),
    [((256, 131072), True, False), ((1, 1 << 27), True, True), ((1 << 20, 8), False, False)],
)
def test_few_rows_get_a_parallel_scan(shape, is_scan, is_split):
    [schedule] = choose(plan_for(LINEAR, [shape] * 2, H100)).values()
    assert (
        schedule.number("step_threads") > 1,
        schedule.number("split") > 1 or schedule.get(("look_back",), False),
    ) == (is_scan, is_split)


@pytest.mark.parametrize(
    "name", ["a selective scan", "a selective scan in one line", "Viterbi scores with their pointers"]
)
def test_a_loop_with_rows_is_one_kernel_with_no_workspace(name):
    plan = plan_for(kernel_of(name), inputs_of(name), H100)
    kernels = plan.lower(choose(plan))
    assert [each.launches for each in kernels] == [1]
    assert workspace(plan, kernels)[1] == 0


def test_a_state_too_large_for_a_block_takes_launches():
    plan = plan_for(kernel_of("a stencil with no independent axis"), [(2048, 2048), 100], H100)
    assert max(each.launches for each in plan.lower(choose(plan))) == 100


def test_a_range_that_only_data_limits_is_not_swept_whole():
    kernel = tc.define("def f(int32(T) n) -> (s) { s = 0  for t in 0:T { s += k where k in 0:n(t) } }")
    assert not any(".loop" in name for name in plan_for(kernel, [(3,)], H100).families)
    assert kernel(np.int32([3, 0, 5]), device="cpu", options={"schedule": {"fuse": True}}) == 13


def test_a_remembered_choice_is_for_one_program_with_its_loops(own_cache):
    for number, steps in enumerate(["0:t + 1", "t:T"]):
        kernel = tc.define(
            f"def f(float(T) x) -> (s) {{ s = 0.0  for t in 0:T {{ for u in {steps} {{ s += x(u) }} }} }}"
        )
        choice = {f"kernel{number}": Schedule()}
        assert remembered_choice(plan_for(kernel, [(9,)], H100), Schedule(), choice.copy) == choice


def test_code_does_not_grow_with_the_steps():
    lengths = [
        len(LINEAR.source((2048, steps), (2048, steps), target="cuda").splitlines()) for steps in (1 << 15, 1 << 20)
    ]
    assert lengths[0] == lengths[1]


@pytest.mark.parametrize("right", ["+=! k <= t ? x(k) : 0", "max=! t < k ? x(k) : -inf", "*=! k - t < 1 ? x(k) : 1.0"])
def test_a_mask_makes_a_running_reduction_too(right):
    kernel = tc.define(f"def f(float(T) x) -> (c) {{ c(t) {right} where t in 0:T }}")
    inputs = [rng.uniform(0.9, 1.1, 300).astype("f")]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    assert list(choose(plan)) == ["c.loop"]
    assert_matches_reference(kernel, inputs, interpret(plan, choose(plan), inputs))


@pytest.mark.parametrize(
    ("body", "steps", "knobs"),
    [
        ("y(b, t) = x(b, t) - pad(y(b, t - 1), 0)", 1, {}),
        ("for t in 0:T { y(b) = x(b, t) }", 40, {"step_threads": 8}),
    ],
)
def test_nothing_is_read_before_it_is_written(body, steps, knobs):
    kernel, x = tc.define(f"def f(float(B, T) x) -> (y) {{ {body} }}"), rng.integers(0, 3, (5, steps)).astype("f")
    np.testing.assert_array_equal(scanned(kernel, [x], knobs, "cpu"), kernel.reference(x))


def test_one_thread_copies_an_operand_that_all_of_a_row_read():
    kernel = tc.define("""def f(float(N) x, float(K) w, int32(T) at) -> (h) { h(i) = x(i)
        for t in 0:T { s(i) max=! w(k) * h(i) + h(at(t))  h(i) = min(s(i), 9) } }""")
    inputs = [*(rng.integers(-2, 3, length).astype("f") for length in (64, 41)), np.int32([3, 1, 2])]
    knobs = {"row_threads": 32, "held_registers": 16}
    np.testing.assert_array_equal(scanned(kernel, inputs, knobs, "cpu"), kernel.reference(*inputs))


@pytest.mark.parametrize("dtype", ["half", "float"])
def test_a_step_chooses_an_operand_of_the_tensor_cores(dtype):
    kernel = tc.define(f"""def f({dtype}(B, N) x, {dtype}(T, N, N) w) -> (y) {{ y(b, j) = x(b, j)
        for t in reversed(0:T) {{ z(b, j) +=! y(b, k) * w(t, j, k)  y(b, j) = {dtype}(clamp(z(b, j), -2, 2)) }} }}""")
    inputs = [rng.integers(-1, 2, shape).astype(BY_NAME[dtype].numpy) for shape in [(72, 64), (2, 64, 64)]]
    plan = plan_for(kernel, inputs, H100)
    choice = choose(plan, {("tensor_cores",): True})
    assert any(name.endswith(".mma") for name in choice)
    np.testing.assert_array_equal(interpret(plan, choice, inputs)[0], kernel.reference(*inputs))


def assert_random_program_is_exact(seed, model, run):
    case = random_loop_case(source := random.Random(seed))
    try:
        expected = as_tuple((kernel := case.kernel).reference(*case.copies))
    except (tc.ProgramError, tc.ShapeError, IndexError):
        return  # a few are invalid, or read out of range
    plan = plan_for(kernel, case.inputs, model)
    for fuse in (True, False):
        choice = random_choice(source, plan, {("fuse",): fuse})
        for got, want in zip(run(kernel, plan, choice, case), expected, strict=True):
            np.testing.assert_array_equal(tc.to_numpy(got).astype("d"), want.astype("d"), f"{case}\n{choice}")


@pytest.mark.parametrize("seed", range(40))
def test_gpu_code_of_random_loops(seed):
    assert_random_program_is_exact(seed, SMALL_GPU, lambda _, plan, choice, case: interpret(plan, choice, case.inputs))


@pytest.mark.parametrize("seed", range(40, 44))
def test_random_loops(seed, device):
    def run(kernel, _, choice, case):
        return as_tuple(kernel(*case.copies, device=device, options=as_options(choice)))

    assert_random_program_is_exact(seed, cpu_model() if device == "cpu" else gpu(0).model, run)


def test_a_long_running_sum_does_not_drift(device):
    x = np.full((1, 1 << 22), 0.1, "f")
    np.testing.assert_allclose(CUMSUM(x, device=device), np.cumsum(x, 1, dtype="d"), rtol=1e-7)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "s = 0.0  for t in 0:T { s += x(at(t))  y(t) = s }",
        "y(t) = x(t)  for t in 0:T { y(at(t)) += 1 }",
        "y(t) = x(t)  for t in 0:T { y(t) += at(t) != 1 ? y(t - 1) : 0 }",
    ],
)
def test_a_bad_subscript_in_a_step_is_reported(body, fuse):
    kernel = tc.define(f"def f(float(T) x, int32(T) at) -> (y) {{ {body} }}", options={"schedule": {"fuse": fuse}})
    inputs = [np.ones(40, "f"), np.int32([40, *[1] * 39])]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    for run in (
        kernel.reference,
        lambda *xs: kernel(*xs, device="cpu"),
        lambda *xs: interpret(plan, choose(plan, {("fuse",): fuse}), xs),
    ):
        with pytest.raises(IndexError, match=r"a subscript of '[xy]'"):
            run(*inputs)


@pytest.mark.gpu
@pytest.mark.graph
def test_launches_in_each_step_are_captured_in_a_graph():
    torch = pytest.importorskip("torch")
    a, x = torch.rand(2, 5, 40, device="cuda")
    options = {"schedule": {"fuse": False}}
    LINEAR(a, x, options=options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        h = LINEAR(a, x, options=options)
    x.normal_()
    graph.replay()
    assert_matches_reference(LINEAR, [a, x], h)


@pytest.mark.parametrize(("dtype", "steps"), [("double", 32 * 1024 + 45), ("int64", 32 * 70), ("float", 32 * 33 + 1)])
def test_blocks_look_back_through_every_level(dtype, steps, device):
    kernel = tc.define(
        f"""def f({dtype}(B, T) a, {dtype}(B, T) x) -> (last, h) {{ s(b) = x(b, 0)
            for t in 0:T {{ s(b) = a(b, t) * s(b) + x(b, t)  h(b, t) = s(b) }}
            last(b) = s(b) }}""",
        dynamic="T" if dtype == "float" else (),
    )
    a, x = (rng.choice(values, (3, steps)).astype(dtype.replace("float", "f")) for values in ([-1, 1], 9))
    h = a.cumprod(1) * (x[:, :1] + (x * a.cumprod(1)).cumsum(1))
    pins = {"h.loop": {"step_threads": 32, "groups": 2, "unroll": 1, "look_back": True}}
    plan = plan_for(kernel, [a, x], SMALL_GPU)
    if device == "cuda":
        results = kernel(a, x, device=device, options={"schedule": pins})
    else:
        results = interpret(plan, choose(plan, Schedule.from_nested(pins)), [a, x])
    for got, wanted in zip(results, (h[:, -1], h), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("seed", range(2))
def test_a_gradient_that_sums_across_rows_is_still_one_kernel(seed, device):
    kernel = tc.define(f"def f{LOOPS['a selective scan'][0]}", dynamic="T" if seed else ()).grad()
    inputs = [
        rng.uniform(-1, 1, shape).astype("f") for shape in [(2, 35, 256), (256, 4), *[(2, 35, 4)] * 2, (2, 35, 256)]
    ]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    choice = random_choice(random.Random(seed), plan) if seed else choose(plan)
    assert all(each.launches == 1 for each in plan.lower(choice))
    assert_matches_reference(
        kernel, inputs, interpret(plan, choice, inputs) if device == "cpu" else kernel(*inputs, device=device)
    )


@pytest.mark.parametrize(
    ("text", "shapes", "loops"),
    [
        ("(float(H, W) x) -> (c) { c(h, w) +=! x(p, q) where p in 0:h + 1, q in 0:w + 1 }", [(2048, 2048)], 2),
        (
            "(float(T, D) q, float(T, D) k) -> (o) { o(t, j) +=! q(t, i) * k(s, i) * k(s, j) where s in 0:t + 1 }",
            [(4096, 64)] * 2,
            1,
        ),
    ],
    ids=["summed_area_table", "linear_attention"],
)
def test_a_reduction_around_a_running_one_takes_linear_time(text, shapes, loops):
    choice = choose(plan_for(tc.define("def f" + text), shapes, H100))
    assert sum(".loop" in name for name in choice) == len(choice) == loops


@pytest.mark.parametrize("pins", [{"step_threads": 1, "split": 1}, {"split": 64}, {"look_back": True}], ids=str)
def test_the_other_knobs_give_way_to_pins(pins):
    kernel = tc.define(
        "def f(float(B, T) a, float(B, T) x) -> (h) { h(b, t) = a(b, t) * pad(h(b, t - 1), 0) + x(b, t) }"
    )
    choice = choose(plan_for(kernel, [(2, 1000000)] * 2, H100), Schedule.from_nested({"h.loop": pins}))
    assert pins.items() <= choice["h.loop"].to_nested().items()
