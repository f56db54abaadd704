"""Transposed convolutions in every spelling: scatters become gathers, and strided axes are split into phases."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.planner import phases
from tcjit.codegen.planner.pins import Pins
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    Case,
    as_options,
    assert_matches_reference,
    choose,
    define_quietly,
    in_random_layout,
    interpret,
    on_gpu,
    plan_for,
    random_schedule,
    random_values,
)

SPELLINGS = ("scatter", "masked_image", "guarded_product", "negated_guard", "gradient")


@dataclass
class Dimension:
    """Position `i` of the image and tap `p` meet at `stride * i + dilation * p - padding` of the result."""

    name: str
    stride: int
    dilation: int
    padding: int
    extra: int

    def __post_init__(self):
        self.tap, self.image, self.taps = f"p{self.name}", self.name.upper(), f"P{self.name}"
        self.full = f"{self.stride} * {self.image} + {self.dilation} * ({self.taps} - 1) + {self.extra + 1}"
        self.range = f"{self.name} in 0:{self.full} - {self.stride + self.padding}"
        self.place = f"{self.stride} * {self.name} + {self.dilation} * {self.tap}"
        self.distance = f"({self.name} + {self.padding} - {self.dilation} * {self.tap})"


def statements(spelling, dims, point):
    """They leave the sums in Z. `point` puts a channel among the other subscripts."""
    own, image = point("f", [d.name for d in dims]), point("c", [f"{d.distance} / {d.stride}" for d in dims])
    weight = f"K(c, f, {', '.join(d.tap for d in dims)})"
    where = "where n in 0:N, " + ", ".join(f"{d.range}, {d.tap} in 0:{d.taps}" for d in dims)
    if spelling == "scatter":
        full = ", ".join(f"{d.name} in 0:{d.full}" for d in dims)
        return f"""Full({own}) = {{dtype}}(0) where n in 0:N, f in 0:F, {full}
        Full({point("f", [d.place for d in dims])}) += X({point("c", [d.name for d in dims])}) * {weight}
        Z({own}) = Full({point("f", [f"{d.name} + {d.padding}" for d in dims])})
            where {", ".join(d.range for d in dims)}"""
    if spelling == "masked_image":
        test = " && ".join(f"{d.distance} % {d.stride} == 0" for d in dims)
        return f"Z({own}) +=! ({test} ? pad(X({image}), 0) : 0) * {weight} {where}"
    if spelling == "guarded_product":
        tests = (
            f"{d.distance} >= 0 && {d.distance} < {d.stride} * {d.image} && {d.distance} % {d.stride} == 0"
            for d in dims
        )
        return f"Z({own}) +=! {' && '.join(tests)} ? X({image}) * {weight} : 0 {where}"
    tests = (
        f"{d.distance} % {d.stride} != 0 || {d.distance} < 0 || {d.distance} / {d.stride} >= {d.image}" for d in dims
    )
    return f"Z({own}) +=! {' || '.join(tests)} ? 0 : X({image}) * {weight} {where}"


def random_convolution(source, spelling, dtype, channels=(2, 8, 1)):
    """A kernel and its inputs, some of which are not finite."""
    names = source.choice(["w", "w", "hw", "hw", "dhw"])
    dims = [Dimension(name, *map(source.choice, [(1, 2, 2, 3, 4), (1, 1, 2, 3), (0, 1), (0, 1, 2)])) for name in names]
    dims[-1] = Dimension("w", source.choice((2, 2, 3)), dims[-1].dilation, dims[-1].padding, dims[-1].extra)
    is_last = source.random() < 0.5

    def point(channel, others):
        return ", ".join(["n" if channel.islower() else "N", *([*others, channel] if is_last else [channel, *others])])

    lengths = {
        name: source.choice(each[: 4 - len(dims)]) for name, each in [("N", (2, 1)), ("C", channels), ("F", channels)]
    }
    for d in dims:
        lengths |= {d.image: source.randint(2, 12 // len(dims)), d.taps: source.randint(1, 6 - len(dims))}
    shapes = {"X": point("C", [d.image for d in dims]), "K": ", ".join(["C", "F", *(d.taps for d in dims)]), "B": "F"}
    own = point("f", [d.name for d in dims])
    if spelling == "gradient":
        padded = f"pad(X({point('f', [f'{d.place} - {d.padding}' for d in dims])}), 0)"
        ranges = ", ".join(f"{d.name} in 0:{d.image} / {d.stride} + 1" for d in dims)
        shapes = {"X": point("F", [d.image for d in dims]), "K": shapes["K"]}
        body = f"Y({point('c', [d.name for d in dims])}) +=! {padded} * K(c, f, {', '.join(d.tap for d in dims)})"
        body += f" where n in 0:N, {ranges}"
    else:
        epilogue = source.choice(["{}", "relu({} + B(f))", "{} * B(f) + pad(X(" + own + "), 1) + w"])
        body = f"{statements(spelling, dims, point).format(dtype=dtype)}\nY({own}) = {epilogue.format(f'Z({own})')}"
    header = ", ".join(f"{dtype}({shape}) {name}" for name, shape in shapes.items())
    dynamic = [name for name in lengths if source.random() < 0.5] if source.random() < 0.3 else []
    kernel = define_quietly(text := f"def f({header}) -> (Y) {{\n{body}\n}}", dynamic=dynamic)
    rng = np.random.default_rng(source.getrandbits(32))
    inputs = [random_values(rng, [lengths[name] for name in each.split(", ")], dtype) for each in shapes.values()]
    if spelling == "gradient":
        kernel, inputs = kernel.grad(), [*inputs, random_values(rng, kernel.reference(*inputs).shape, dtype)]
    for array in inputs if dtype != "int32" and source.random() < 0.5 else ():
        array.flat[source.randrange(array.size)] = source.choice((np.inf, np.inf, np.nan, 1))
    inputs = [in_random_layout(source, each) if source.random() < 0.15 else each for each in inputs]
    print(Case(text, inputs, dynamic), lengths)
    return kernel, inputs


def is_new(alternative):
    return any(".phases" in name or ".gather" in name for name in alternative.names)


def rewritten_choice(source, plan, tensor_cores=False):
    """Nothing if no rewritten alternative is on offer."""
    chosen = [
        max(region.alternatives, key=lambda each: (is_new(each), each.uses_tensor_cores == tensor_cores))
        for region in plan.regions
    ]
    if not any(is_new(each) and each.uses_tensor_cores == tensor_cores for each in chosen):
        return {}
    return {family.name: random_schedule(source, family) for each in chosen for family in each.families}


@pytest.fixture
def at_any_waste(monkeypatch):
    monkeypatch.setattr(phases, "_MOST_WASTE", 1000)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_in_the_interpreter(spelling, at_any_waste):
    checked = 0
    for seed, dtype in enumerate(("float", "half", "double" if spelling == "gradient" else "int32")):
        kernel, inputs = random_convolution(source := random.Random(f"{spelling}{seed}"), spelling, dtype)
        if choice := rewritten_choice(source, plan := plan_for(kernel, inputs, SMALL_GPU)):
            assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))
            checked += 1
    assert checked >= 2


@pytest.mark.parametrize("spelling", SPELLINGS[:2])
def test_on_the_cpu(spelling, at_any_waste):
    kernel, inputs = random_convolution(source := random.Random(5), spelling, "float")
    choice = rewritten_choice(source, plan_for(kernel, inputs, cpu_model()))
    assert choice
    assert_matches_reference(kernel, inputs, kernel(*inputs, options=as_options(choice)))


MASKED = "Y(n,f,w) +=! (i % 2 == 0 ? pad(X(n,c,i/2), 0) : 0) * K(c,f,p) where w in 0:2*W, i = w + 1 - p"
SCATTERED = "Y(n,f,w) = 0.0 where n in 0:N, f in 0:F, w in 0:2*W+1  Y(n, f, 2*w + p) += X(n,c,w) * K(c,f,p)"


@pytest.mark.parametrize(
    ("body", "dtype", "tf32"), [(MASKED, "half", False), (SCATTERED, "float", False), (SCATTERED, "float", True)]
)
def test_on_tensor_cores(body, dtype, tf32, at_any_waste):
    text = f"def f({dtype}(N,C,W) X, {dtype}(C,F,3) K) -> (Y) {{ {body} }}"
    kernel, rng = tc.define(text, options={"precision": {"tf32": tf32}}), np.random.default_rng(0)
    inputs = [random_values(rng, shape, dtype) for shape in [(2, 8, 9), (8, 8, 3)]]
    inputs[0][1, 2, 4] = inputs[1][3, 5, 2] = np.inf
    plan = plan_for(kernel, inputs, H100)
    choice = rewritten_choice(random.Random(0), plan, tensor_cores=True)
    assert choice
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_on_a_gpu(spelling, tensor_cores, at_any_waste):
    for seed, dtype in enumerate(("float", "float", "half", "double" if spelling == "gradient" else "int32")):
        source = random.Random(f"{spelling}{seed}")
        kernel, inputs = random_convolution(source, spelling, dtype, *[(8, 9, 16)] * tensor_cores)
        if choice := rewritten_choice(source, plan_for(kernel, inputs, gpu(0).model), tensor_cores):
            assert_matches_reference(kernel, inputs, kernel(*map(on_gpu, inputs), options=as_options(choice)))


OTHERS = {
    "groups": "y(f,i) +=! x(f / 2 * 2 + c, i + k) * w(k) where f in 0:5, c in 0:2",
    "repeated": "y(i) +=! x(c, (i + 1) / 3) * w((i + 1) % 3) + w(c % 3) where i in 0:19",
    "two_sums": """a(i) +=! ((i - k) % 2 == 1 ? pad(x(c, (i - k) / 2), 0) : 0) * w(k) where i in 0:15, c in 0:6
        b(i) +=! (i - k) % 2 == 0 ? 2 * w(k) : pad(x(c, i - k), 1) where i in 0:15, c in 0:6
        y(i) = a(i) * b(i)""",
    "reversed": "y(i) = w(i % 3) where i in 0:23  y(20 - 3 * j + k) += x(c, j) * w(k)",
    "one_row": "y(r,i) = 1.0 where r in 0:2, i in 0:9  y(1, j + k) += x(c, j) * w(k)",
    "thinned": "y(i) +=! (k % 3 == 1 ? x(i, k) : 0) * w(i % 3) where i in 0:6, k in 0:7",
    "quotients": "y(a,b) = 0.0 where a in 0:3, b in 0:6  y(c % 3, i / 2 * 2 + k) += x(c, i) where i in 0:6, k in 0:2",
    "guarded": """y(i) = 2.0 where i in 0:12
        y(fits ? i : 0) += fits ? x(c, j) * w(k) : 0.0
            where c in 0:6, j in 0:7, k in 0:3, i = 2 * j + k - 1, fits = i >= 0 && i < 12""",
    "crowded": "y(i) = 0.0 where i in 0:2  y(i % 2) += x(c, i % 7) * w(i % 3) where i in 0:600",
    "one_term": "y(i) +=! r == 1 ? x(c, 2 * i + r) : 0 where i in 0:3, c in 0:6, r in 0:2",
    "weight_gradient": """y(k) +=! ((i + 1 - k) % 2 == 0 ? pad(x(c, (i + 1 - k) / 2), 0) : 0) * w(i % 3)
        where k in 0:5, c in 0:6, i in 0:13""",
    "same_labels": """t(j,m) +=! x(k, j) * w(m) where k in 0:3  y(i) = 0.0 where i in 0:15
        y(2 * j + k) += t(j,k)""",
    "no_sum": "y(c,i) = 0.0 where c in 0:6, i in 0:14  y(c, 2 * j + 1) += x(c, j)",
    "twice": "y(i) = 0.0 where i in 0:15  y(2 * j + k) += x(0, j) * w(k)  y(j + 2 * k) += x(1, j) / w(k)",
}


def other_program(body):
    kernel, rng = define_quietly(f"def f(float(6,7) x, float(3) w) -> (y) {{ {body} }}"), np.random.default_rng(0)
    return kernel, [random_values(rng, shape, "float") for shape in [(6, 7), (3,)]]


@pytest.mark.parametrize("body", OTHERS.values(), ids=OTHERS)
def test_other_programs(body, at_any_waste):
    kernel, inputs = other_program(body)
    plan = plan_for(kernel, inputs, SMALL_GPU)
    choice = rewritten_choice(random.Random(0), plan)
    assert choice
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


def test_a_read_that_may_be_out_of_range_is_still_reported(at_any_waste):
    kernel = tc.define("""def f(float(N) x, float(K) w) -> (y) {
        y(i) +=! (i - k) % 2 == 0 && i >= k ? x((i - k) / 2) * w(k) : 0 where i in 0:2*N+1, k in 0:K }""")
    inputs = [np.ones(9, np.float32), np.ones(4, np.float32)]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    with pytest.raises(IndexError):
        interpret(plan, rewritten_choice(random.Random(0), plan) or choose(plan), inputs)


GATHER = """def f(float(N,C,H,W) X, float(C,F,4,4) K) -> (Y) {
    Y(n,f,h,w) +=! (i % 2 == 0 && j % 2 == 0 ? pad(X(n,c,i/2,j/2), 0) : 0) * K(c,f,p,q)
        where h in 0:2*H, w in 0:2*W, i = h + 1 - p, j = w + 1 - q }"""
SCATTER = """def f(float(N,C,H,W) X, float(C,F,3,3) K) -> (Y) {
    Z(n,f,h,w) = 0.0 where n in 0:N, f in 0:F, h in 0:2*H+1, w in 0:2*W+1
    Z(n, f, 2*h + p, 2*w + q) += X(n,c,h,w) * K(c,f,p,q)
    Y(n,f,h,w) = relu(Z(n,f,h+1,w+1)) where h in 0:2*H, w in 0:2*W }"""


def test_a_cropped_scatter_is_one_dense_stage_whose_image_lacks_the_phases():
    plan = plan_for(tc.define(SCATTER), [(8, 64, 20, 20), (64, 32, 3, 3)], cpu_model())
    assert [each.names for each in plan.regions[0].alternatives] == [{"Y.gather"}, {"Z", "Z.scatter", "Y"}]
    stage = plan.families["Y.gather"].stage
    extents = {"n": 8, "f": 32, "h": 20, "h_phase": 2, "w": 20, "w_phase": 2, "p": 2, "q": 2, "c": 64}
    assert {name: axis.extent for name, axis in stage.axes.items()} == extents
    assert al.variables([stage.operands["X"]]) == {stage.axes[name] for name in "nchwpq"}
    assert [each.condition for each in stage.root.writes] == [al.TRUE]


def test_a_stride_that_is_an_argument_splits_into_phases_too():
    shapes = [(8, 64, 20, 20), (64, 32, 4, 4), (32,)]
    assert "y.phases.mma" in choose(plan_for(tc.library.conv_transpose2d, [*shapes, 2, 1], H100))


def test_pins_and_winners_for_the_kernels_as_written_still_select_them():
    plan = plan_for(tc.define(GATHER), [(8, 64, 20, 20), (64, 32, 4, 4)], H100)
    pins = Pins(plan, {("threads", "h"): 4})
    assert all(".phases" in each.name for families in Pins(plan, {}).alternatives(*plan.regions) for each in families)
    assert [[each.name for each in families] for families in pins.alternatives(*plan.regions)] == [["Y"]]
    plan = plan_for(tc.define(SCATTER), [(8, 64, 20, 20), (64, 32, 3, 3)], H100)
    winners = {name: plan.families[name].seeds()[-1] for name in ("Z", "Z.scatter", "Y")}
    assert choose(plan, winners=winners) == winners


@pytest.mark.gpu
@pytest.mark.parametrize("body", OTHERS.values(), ids=OTHERS)
def test_other_programs_on_a_gpu(body, at_any_waste):
    kernel, inputs = other_program(body)
    choice = rewritten_choice(random.Random(0), plan_for(kernel, inputs, gpu(0).model))
    assert_matches_reference(kernel, inputs, kernel(*map(on_gpu, inputs), options=as_options(choice)))


def test_one_reader_of_two_scatters(device):
    kernel = tc.define("""def f(float(N) x) -> y { a(j) = 0.0 where j in 0:2 * N  a(2 * i) += x(i)
        b(j) = 0.0 where j in 0:2 * N  b(2 * i + 1) += x(i)  y(j) = a(j) + b(j) }""")
    x = np.float32([1, 2, 3, 4, 5, 6])
    assert kernel(x, device=device).tolist() == np.repeat(x, 2).tolist()
    plan = plan_for(kernel, [x], SMALL_GPU)
    for each in plan.regions[0].alternatives:
        choice = choose(plan, {(family.name, "blocks"): 0 for family in each.families})
        assert interpret(plan, choice, [x])[0].tolist() == np.repeat(x, 2).tolist()
