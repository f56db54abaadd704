"""Random programs, inputs, layouts and schedules, and running them on each target."""

import re
import warnings
from dataclasses import dataclass, replace
from math import prod
from unittest import mock

import numpy as np

import tcjit as tc
from tcjit.codegen.device import GPU_MODELS, DeviceModel
from tcjit.codegen.families.defaults import check_knobs
from tcjit.codegen.ir.expr import Buffer
from tcjit.codegen.ir.stage import stored_type
from tcjit.codegen.ir.statements import FIRST_FAULT, STATUS
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.plan import make_plan, storage_limit
from tcjit.codegen.planner.variant import Variant
from tcjit.codegen.schedule import Schedule
from tcjit.jit.comprehension import as_given
from tcjit.lang import numerics
from tcjit.lang.dtypes import BY_NAME
from tcjit.lang.reference import evaluator
from tcjit.runtime.arrays.memory import numpy_view
from tcjit.runtime.binaries.build import make_recipe
from tests.harness.interpreter import Memory, require, run_kernel

SMALL_GPU = DeviceModel("cuda", "a small GPU", 4, (8, 0), 99 * 1024, 2048, 4 << 20, 1400, 400)
H100 = replace(GPU_MODELS["H100"], name="an H100")

_EXTENTS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 40, 64, 67, 130, 256)
_TYPES = ("float",) * 8 + ("double", "half", "bfloat16", "int32", "int64", "int8", "uint8", "uint16", "bool")
_TYPES += ("float8_e4m3",)
_MAX_POINTS = 6000
_MAX_THREADS = 1 << 22  # the interpreter holds every thread's registers at once


@dataclass
class Case:
    text: str
    inputs: list[np.ndarray]
    dynamic: tuple[str, ...] = ()

    @property
    def kernel(self):
        return define_quietly(self.text, dynamic=self.dynamic)

    @property
    def copies(self):
        """Of the inputs, in the same layouts, for a call that may update some."""
        return list(map(copy_of, self.inputs))

    def __repr__(self):
        return f"{self.text}\nstrides: {[array.strides for array in self.inputs]}, dynamic: {self.dynamic}"


def define_quietly(text, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tc.ProgramWarning)
        return tc.define(text, **keywords)


def random_values(rng, shape, dtype):
    dtype = BY_NAME[dtype]
    if dtype.is_float:
        return numerics.cast(np.asarray(rng.uniform(-1, 1, shape)), dtype)
    return np.asarray(rng.integers(0 if dtype.is_unsigned else -4, 2 if dtype.bits == 1 else 5, shape)).astype(
        dtype.numpy
    )


def in_random_layout(random, array):
    """The same values, transposed in memory, spread out, reversed or shifted off alignment."""
    order = random.sample(range(array.ndim), array.ndim) if random.random() < 0.5 else list(range(array.ndim))
    steps = [random.choice((1, 1, 1, 2, -1)) for _ in order]
    padded = [array.shape[dim] * abs(step) + random.choice((0, 0, 3)) for dim, step in zip(order, steps, strict=True)]
    memory = np.zeros(prod(padded) + 3, array.dtype)[random.choice((0, 0, 1, 2)) :][: prod(padded)].reshape(padded)
    view = memory[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*(slice(array.shape[dim]) for dim in order), ...)].transpose(np.argsort(order))
    view[...] = array
    return view


def _laid_out_alike(array):
    view = numpy_view(array)
    first = view.span.start % 16 + view.pointer - view.span.start
    memory = np.zeros(view.span.start % 16 + len(view.span), np.uint8)
    (copied := np.ndarray(array.shape, array.dtype, memory, first, array.strides))[...] = array
    return copied, memory, first


def copy_of(array):
    return _laid_out_alike(array)[0]


def on_gpu(array):
    """A copy on GPU 0 with the same strides and alignment."""
    view, (_, memory, first) = numpy_view(array), _laid_out_alike(array)
    copied = tc.to_device(memory)._view
    return tc.DeviceArray(
        replace(copied, pointer=copied.pointer + first, shape=view.shape, strides=view.strides, dtype=view.dtype)
    )


class _Writer:
    """Writes a valid program. Each index has one extent throughout, so statements often fuse."""

    def __init__(self, random):
        self.random, self.rng = random, np.random.default_rng(random.getrandbits(32))
        self.extents = {}
        for index in "ijkl":
            room = _MAX_POINTS // prod(self.extents.values())
            self.extents[index] = random.choice([extent for extent in _EXTENTS if extent <= room])
        self.extents = dict(zip("ijkl", random.sample(list(self.extents.values()), 4), strict=True))
        self.inputs, self.written, self.statements = {}, {}, []

    def new_input(self, subscripts, shape, dtype=None, values=None):
        name, dtype = f"x{len(self.inputs)}", dtype or self.random.choice(_TYPES)
        self.inputs[name] = dtype, random_values(self.rng, shape, dtype) if values is None else values
        return f"{name}({', '.join(subscripts)})"

    def subscript(self, index, scope):
        n, other = self.extents[index], self.random.choice(scope)
        m = self.extents[other]
        kind = self.random.randrange(16)
        if kind == 0:
            ids = self.rng.integers(0, 9, n).astype(np.int32)
            return self.new_input([index], (n,), "int32", ids), 9
        return {
            1: (f"{index} + {other}", n + m - 1),
            2: (f"2 * {index} + {other} + 1", 2 * n + m),
            3: (f"{n - 1} - {index}", n),
            4: (f"{index} / 2", n),
            5: (f"({index} + {other}) % 3", 3),
            6: (f"{index} + 4", n + 4),
        }.get(kind, (index, n))

    def leaf(self, scope, target):
        random = self.random
        readable = [
            name for name, (_, indices) in self.written.items() if set(indices) <= set(scope) and name != target
        ]
        choice = random.random()
        if readable and choice < 0.55:
            name = random.choice(readable[-3:])
            return f"{name}({', '.join(self.written[name][1])})"
        if choice > 0.95:
            first, second = random.choice(scope), random.choice(scope)
            bits = self.new_input([first], [self.extents[first]], random.choice(("int8", "uint16", "int64")))
            forms = [f"random(7, {first}, {second})", f"({bits} >> ({second} & 3) ^ {second} & 5)"]
            return random.choice(["2", "0.5", *scope, *forms])
        used = random.sample(scope, random.randint(max(len(scope) - 2, 0), len(scope)))
        if used and choice < 0.65 and random.random() < 0.3:
            return self.padded(used, scope, readable)
        if used and choice > 0.91:
            read = self.new_input([f"{used[0]} - 1", *used[1:]], [self.extents[index] for index in used])
            return f"({used[0]} > 0 ? {read} : 0)"
        subscripts = [self.subscript(index, scope) for index in used]
        return self.new_input([text for text, _ in subscripts], [length for _, length in subscripts])

    def padded(self, used, scope, readable):
        random = self.random
        name = random.choice(readable) if readable and random.random() < 0.5 else None
        used = (name and self.written[name][1]) or used
        shifts = ("{0}", "{0} - 1", "{0} + 2", "{0} - 4", "{0} + {1} - 1", "2 * {0} + {1} - 3", "3 - {0}")
        subscripts = [random.choice(shifts).format(index, random.choice(scope)) for index in used]
        if name and self.written[name][1]:
            return f"pad({name}({', '.join(subscripts)}), 1)"
        shape = [random.choice((self.extents[index], self.extents[index], 4, 8)) for index in used]
        return f"pad({self.new_input(subscripts, shape)}, {random.choice(('0', '-2.5'))})"

    def scattered(self, index, scope):
        """A left-hand subscript that stays within the extent of `index`."""
        n, other = self.extents[index], self.random.choice(scope)
        if self.random.random() < 0.5:
            ids = self.rng.integers(0, n, self.extents[other])
            return self.new_input([other], ids.shape, "int64", ids)
        return self.random.choice([index, f"({index} + {other}) % {n}", f"{n - 1} - {index}", f"{index} / 2", "0"])

    def permuted(self, index):
        """A left-hand subscript that gives each value of `index` an element of its own."""
        n = self.extents[index]
        shuffled = self.new_input([index], (n,), "int64", self.rng.permutation(n))
        return self.random.choice([shuffled, f"{n - 1} - {index}", f"({index} + 1) % {n}"])

    def ragged(self, index, scope):
        """A range within the extent of `index`, which may depend on one of the others."""
        n, others = self.extents[index], self.random.sample(scope, min(len(scope), 1))
        shape = [self.extents[other] for other in others] or [1]

        def data():
            return self.new_input(others or ["0"], shape, "int32", self.rng.integers(0, n + 1, shape, np.int32))

        lo = self.random.choice(["0", data, *(f"max({other} - 2, 0)" for other in others)])
        hi = self.random.choice([data, *(f"min({other} + 1, n{n})" for other in others)])
        return ":".join(each() if callable(each) else each for each in (lo, hi))

    def expression(self, scope, target, depth):
        if depth == 0 or self.random.random() < 0.2:
            return self.leaf(scope, target)
        form = self.random.choice(
            ["{} * {}"] * 5
            + ["({} + {})", "({} - {})", "min({}, {})", "max({}, {})", "({} < {} ? {} : 1)", "-{}", "abs({})"]
            + ["tanh({})", "{} / (2 + fabs({}))", "sigmoid({})", "(int32(3 * {}) % 3)"]
            + ["silu({})", "clamp({}, -0.5, 0.5)"]
        )
        return form.format(*(self.expression(scope, target, depth - 1) for _ in range(form.count("{}"))))

    def statement(self):
        random = self.random
        name, ranges, rewrites = f"t{len(self.statements)}", {}, bool(self.written) and random.random() < 0.35
        dtype, indices = random.choice(_TYPES), random.sample("ijkl", random.choice((0, 1, 1, 2, 2, 2, 3, 3)))
        last = list(self.written.values())[-1][1] if self.written else []
        if updates := not rewrites and random.random() < 0.15:
            name = self.new_input(indices, [self.extents[index] for index in indices], dtype).partition("(")[0]
            self.written[name], rewrites = (dtype, indices), True
        if rewrites:
            name = name if updates else random.choice(list(self.written))
            dtype, indices = self.written[name]
            if indices and random.random() < 0.3:
                ranges[indices[0]] = (
                    f"{random.randint(0, self.extents[indices[0]] // 2)}:{(self.extents[indices[0]] + 1) // 2}"
                )
        elif last and random.random() < 0.6:
            indices = random.choice([last, last[:-1], last[1:], list(dict.fromkeys([*last, random.choice("ijkl")]))])
        others = sorted((index for index in "ijkl" if index not in indices), key=lambda index: index not in last)
        reduced = others[: random.choice((0, 1, 1, 1, 2))]
        value = self.expression([*indices, *reduced], name, random.choice((1, 1, 2))) if indices or reduced else "1.5"
        assignment = (
            random.choice(("+=", "+=", "+=", "max=", "min=", "*=")) if reduced or random.random() < 0.1 else "="
        )
        if assignment == "*=":
            value = f"1 + {value} / 64"
        if assignment != "=" and (not rewrites or random.random() < 0.3):
            assignment += "!"
        if rewrites and assignment == "=":
            value = f"{name}({', '.join(indices)}) + {value}"
        left = indices
        if rewrites and assignment != "=" and random.random() < 0.7:
            left = [self.scattered(index, [*indices, *reduced]) for index in indices]
        elif not rewrites and len(reduced) == 1 and re.search(rf"\b{reduced[0]}\b", value) and random.random() < 0.15:
            assignment = random.choice(("argmax=!", "argmin=!"))
        elif rewrites and assignment == "=" and indices and random.random() < 0.5:
            value, turned = value.partition(" + ")[2], random.randrange(len(indices))
            left = [self.permuted(index) if at == turned else index for at, index in enumerate(indices)]
        ranks = [index for index in indices if not re.search(rf"\b{index}\b", value)]
        is_best = assignment.endswith(("max=!", "min=!")) and left is indices and len(reduced) == 1
        is_ranked = is_best and ranks and re.search(rf"\b{reduced[0]}\b", value) and not ranges
        rank = ranks[0] if is_ranked and self.extents[ranks[0]] <= self.extents[reduced[0]] else None
        scope = [index for index in (*indices, *reduced) if index != rank]
        for index in random.sample(scope, len(scope)):
            scope.remove(index)
            if random.random() < 0.12 and (index in reduced or (rewrites and f"{name}(" not in value)):
                ranges[index] = self.ragged(index, scope)
        ranges = {index: ranges.get(index, f"0:n{self.extents[index]}") for index in (*indices, *reduced)}
        clauses = [f"{index} {'ranks' if index == rank else 'in'} {bounds}" for index, bounds in ranges.items()]
        where = " where " + ", ".join(clauses) if clauses else ""
        self.statements.append(f"{name}({', '.join(left)}) {assignment} {dtype}({value}){where}")
        dtype = "int64" if assignment.startswith("arg") else dtype
        self.written[name] = self.written.pop(name, (dtype, indices))


def random_case(random):
    """Each length has a name, such as n12. In some cases, some of those are dynamic."""
    writer = _Writer(random)
    for _ in range(random.choice((1, 1, 2, 3, 4, 5))):
        writer.statement()
    *earlier, last = writer.written
    results = [name for name in earlier if random.random() < 0.3] + [last]
    for extent in sorted(set(writer.extents.values())):
        writer.new_input([], (extent,), "bool")
    inputs = [f"{dtype}({', '.join(f'n{n}' for n in x.shape)}) {name}" for name, (dtype, x) in writer.inputs.items()]
    written = [name for name, (_, x) in writer.inputs.items() if name in writer.written]
    results += [name for name in written if name not in results]
    lengths, share = sorted({n for _, x in writer.inputs.values() for n in x.shape}), random.choice((0, 0, 0, 0.4, 1))
    dynamic = tuple(f"n{length}" for length in lengths if random.random() < share)
    body = "".join(f"    {statement}\n" for statement in writer.statements)
    arrays = [in_random_layout(random, a) if random.random() < 0.25 else a for _, a in writer.inputs.values()]
    return Case(f"def f({', '.join(inputs)}) -> ({', '.join(results)}) {{\n{body}}}", arrays, dynamic)


def random_call(source, text, device, sizes):
    """With each length drawn from its `sizes`, some of them dynamic, and some inputs in odd layouts."""
    declared = text[text.index("(") + 1 : text.index(") ->")]
    lengths = {name: source.choice(each) for name, each in sizes.items()}
    kernel = define_quietly(text, dynamic=[name for name in sizes if name in declared and source.random() < 0.25])
    rng, inputs = np.random.default_rng(source.getrandbits(32)), []
    for each in declared.split(", "):
        dtype, shape = each[: each.index(")")].split("(")
        values = random_values(rng, [lengths[name] for name in shape.split(",")], dtype)
        inputs.append(in_random_layout(source, values) if source.random() < 0.2 else values)
    return kernel, inputs, plan_for(kernel, inputs, device)


def random_schedule(random, family):
    """A legal one: a seed or nothing, with some knobs drawn at random."""
    for attempt in range(40):
        start = random.choice([Schedule(), *family.seeds()])
        share = random.choice((0.2, 0.5, 1)) / (1 + attempt / 4)
        drawn = {
            knob.path: random.choice(knob.choices[: random.choice((3, 6, 99))])
            for knob in family.knobs
            if random.random() < share
        }
        if family.device.is_gpu and random.random() < 0.15:
            drawn[("blocks",)] = random.choice((1, 2, 3))
        try:
            kernels = family.lower(schedule := family.repair(start | drawn))
        except tc.ScheduleError:
            continue
        if family.device is SMALL_GPU and any(x.block.extent * x.thread.extent > _MAX_THREADS for x in kernels):
            continue
        check_knobs(family, schedule)  # else it could not be pinned, or stored as a winner
        return schedule
    return family.repair(Schedule())


def random_choice(random, plan, pins=()):
    pinned = Pins(plan, dict(pins))
    families = [family for region in plan.regions for family in random.choice(pinned.alternatives(region))]
    return {family.name: random_schedule(random, family) for family in families}


def as_options(choice):
    fused = {} if any("+" in name or ".loop" in name for name in choice) else {"fuse": False}
    return {"schedule": fused | {name: schedule.to_nested() for name, schedule in choice.items()}}


def bind(kernel, inputs):
    return kernel.__tcjit__.parsed.bind(kernel.__tcjit__.parsed.describe(inputs))


def plan_for(kernel, inputs, device):
    """`inputs` are host arrays that stand for arrays on the device, or shapes."""
    bound = bind(kernel, inputs)
    arrays = [(name, x) for name, x in zip(bound.program.inputs, inputs, strict=True) if isinstance(x, np.ndarray)]
    layouts = {name: layout for name, x in arrays if (layout := numpy_view(x).layout(device.is_gpu))}
    tf32 = kernel.__tcjit__.compiler.select().tf32
    return make_plan(bound, Variant(layouts), device, tf32, storage_limit(bound))


def choose(plan, pins=(), winners=None):
    return Pins(plan, dict(pins)).choose(winners)


def recomputing_plan(kernel, inputs, device, data_bytes=1):
    """As if the data were small beside the temporaries, at sizes that suit the interpreter."""
    usual = plan_for(kernel, inputs, device)
    with mock.patch("tcjit.codegen.planner.plan._data_bytes", return_value=data_bytes):
        return make_plan(usual.bound, usual.variant, device, largest_stored=0)


def _in_parts(array):
    """A complex array as the compiler sees it."""
    return array[..., None].view(array.real.dtype) if np.iscomplexobj(array) else array


def _memory_of(array, dtype):
    view = numpy_view(array)
    origin, size = (view.pointer - view.span.start) // array.itemsize, len(view.span) // array.itemsize
    positions = origin + sum(
        np.ix_(*(np.arange(n) * (s // array.itemsize) for n, s in zip(array.shape, array.strides, strict=True)))
    )
    memory = Memory(np.zeros(size, dtype), origin, view.pointer, np.zeros(size, bool))
    if array.size:
        memory.values[positions], memory.usable[positions] = array, True
    return memory


def interpret(plan, choice, inputs):
    """The results of the GPU code, with no GPU."""
    bound = plan.bound
    arguments = {STATUS.name: Memory(np.zeros(1, np.int32)), FIRST_FAULT.name: 0, **plan.launch_sizes}
    for name, array in zip(bound.program.inputs, inputs, strict=True):
        arguments[name] = _memory_of(_in_parts(np.asarray(array)), stored_type(bound.dtype(name)).numpy)
    for name in bound.program.new_results:
        arguments[name] = Memory.blank(prod(bound.shape(name)), stored_type(bound.dtype(name)).numpy)
    kernels = plan.lower(choice)
    recipe = make_recipe(plan, kernels, [None] * len(kernels))
    steps = [0] * len(recipe.steps)
    for at in recipe.order(recipe.sizing(plan.launch_sizes), None, steps):
        for buffer in kernels[at].parameters:
            if isinstance(buffer, Buffer) and buffer.name not in arguments:
                arguments[buffer.name] = Memory.blank(buffer.size, buffer.dtype.numpy)
        run_kernel(kernels[at], arguments | dict(zip(recipe.steps, steps, strict=True)))
    if site := arguments[STATUS.name].values[0]:
        raise tc.IndexOutOfRange(plan.faults[site - 1])
    new = bound.program.new_results
    require([arguments[name].written.all() for name in new], "part of a result is never written")

    def result(name):
        memory, dtype = arguments[name], bound.dtype(name).numpy
        if name in new:
            return memory.values.view(dtype).reshape(bound.shape(name))
        given = _in_parts(inputs[bound.program.inputs.index(name)])
        return np.ndarray(
            given.shape, dtype, memory.values.view(np.uint8), memory.origin * dtype.itemsize, given.strides
        )

    return [as_given(bound, name, result(name)) for name in bound.program.results]


def assert_matches_reference(kernel, inputs, results, most_terms=10**7):
    """Within the rounding that the dtypes and the lengths of the reductions allow."""
    hosts = [each if isinstance(each, int) else tc.to_numpy(each) for each in inputs]
    bound = bind(kernel, hosts)
    results = results if isinstance(results, list | tuple) else [results]
    hosts, results = list(map(_in_parts, hosts)), [_in_parts(tc.to_numpy(each)) for each in results]
    wanted, _ = evaluator.affordable_sample(bound, most_terms, np.random.default_rng(0))
    expected = evaluator.estimate(
        bound, dict(zip(bound.program.inputs, hosts, strict=True)), wanted, tf32=kernel.__tcjit__.compiler.select().tf32
    )
    complaints = []
    for (name, want), result in zip(expected.items(), results, strict=True):
        assert (result.shape, result.dtype) == (bound.shape(name), bound.dtype(name).numpy)
        got = evaluator.take(result, wanted[name])
        if (wrong := want.mismatches(got)).any():
            complaints.append(
                f"{name}: {wrong.sum()} of {wrong.size}, such as {got[wrong][:4]} for {want.value[wrong][:4]}"
            )
    assert not complaints, "\n".join(complaints)


def assert_every_seed_is_right(kernel, inputs):
    plan = plan_for(kernel, inputs, SMALL_GPU)
    for region in plan.regions:
        own = {family.name for family in region.families}
        others = {name: schedule for name, schedule in choose(plan).items() if name not in own}
        for families in Pins(plan, {}).alternatives(region):
            for turn in range(max(len(family.seeds()) for family in families)):
                choice = {family.name: family.seeds()[turn % len(family.seeds())] for family in families}
                assert_matches_reference(kernel, inputs, interpret(plan, others | choice, inputs))
