"""What docs/limits.md states."""

import contextlib
import cProfile
import json
import pickle
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.ir import algebra as al
from tcjit.options import document
from tcjit.support import host_memory
from tests.harness.cases import H100, define_quietly, plan_for
from tests.harness.examples import ROOT
from tests.harness.processes import run_python

# Runs commands with 1 GiB to spare, and 10 s of processor time for each.
CAPPED = """
    import contextlib, io, json, resource, signal, sys
    from tcjit.cli.main import main

    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
    signal.signal(signal.SIGPROF, lambda *_: sys.exit("out of processor time"))
    results = {}
    for name, arguments in json.loads(sys.argv[1]).items():
        signal.setitimer(signal.ITIMER_PROF, 10)
        with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
            try:
                main(arguments)
            except SystemExit as ended:
                results[name] = ended.code, said.getvalue()
    print(json.dumps(results))
"""


def program(body):
    return f"# sizes: N=1000\ndef f(float(N) x) -> y {{\n{body}\n}}"


def doubled(first, step, use):
    macros = [f"m{at + 1} = {step.format(m=f'm{at}')}" for at in range(40)]
    return program(f"y(i) = {use} where m0 = {first}, {', '.join(macros)}")


def chain(step, length):
    steps = [f"t{at + 1}(i) = {step.format(t=f't{at}')}" for at in range(length - 2)]
    return program("\n".join(["t0(i) = x(i)", *steps, f"y(i) = t{length - 2}(i)"]))


def indices(count):
    return ", ".join(f"i{at}" for at in range(count))


def aliases(leaf, levels):
    return f"a0: &a0 {leaf}\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at},' * 9}]\n" for at in range(levels))


REFUSED = {
    "long.tc": (program("y(i) = " + "1+" * 2**19 + "x(i)"), "the limit is 1048576"),
    "deep.tc": (program("y(i) = " + "(" * 400_000 + "x(i)" + ")" * 400_000), "the limit is 1000"),
    "statements.tc": (program("y = 1\n" * 10_001), "10001 statements, and the limit is 10000"),
    "input_rank.tc": (f"def f(float({'N,' * 64}N) x) -> y {{ y = 1 }}", "rank 65, and the limit is 64"),
    "result_rank.tc": (program(f"y({indices(9999)}) = 1"), "the limit is 64"),
    "power.tc": (doubled("N", "{m} * {m}", "x(i) + m40"), "too large to keep exact"),
    "name.tc": (program(f"{'ab' * 100_000} = 1  y(i) = x(i) + {'ba' * 100_000}c(i)"), "undefined variable"),
    "long.yaml": ("#" * (16 << 20) + "\n", "the limit is 16 MiB"),
    "deep.yaml": ("[" * 1_000_000, "nest"),
    "deep_block.yaml": ("- " * 1_000_000, "the limit is 20 levels"),
    "aliases.yaml": (aliases("1", 15), "the limit is 1000000 keys and values"),
    "text_aliases.yaml": (aliases("x" * 1_000_000, 5), "the limit is 16777216 characters"),
}
ACCEPTED = {
    "nested.tc": program("y(i) = " + "sin(" * 999 + "x(i)" + ")" * 999),
    "rank.tc": f"def f(float({'1,' * 63}1) x) -> y {{ y +=! x({indices(64)}) }}",
    "statements_200.tc": chain("tanh({t}(i)) * {t}(i)", 200),
    "stencils_200.tc": chain("{t}(i) + {t}(i + 1)", 200),
    "strides.tc": chain("{t}(2 * i) + {t}(3 * i)", 50),
    "size_macros.tc": doubled("N", "{m} / 2 + {m} / 3", "x(i) + x(i + m40)"),
    "quotient_macros.tc": doubled("i", "{m} / 2 + {m} / 3", "x(i) + x(m40)"),
    "quotients.tc": program(f"y(i) = x(i) + x(i{' / 2' * 1000}) + N{' / 2' * 1000}"),
    "macros.tc": doubled("x(i)", "sin({m}) + cos({m})", "m40"),
    "guard_macros.tc": doubled("x(i)", "x(i) > 0 ? {m} * 2 : {m} + 1", "m40"),
    "subscript_macros.tc": doubled("i", "({m} + {m}) % 7", "x(i) + x(m40)"),
}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """The exit status and the message for each file."""
    if sys.platform != "linux":
        pytest.skip("the caps are Linux's")
    folder, matmul, commands = tmp_path_factory.mktemp("limits"), str(ROOT / "examples/matmul.tc"), {}
    for name, text in (ACCEPTED | {name: text for name, (text, _) in REFUSED.items()}).items():
        (folder / name).write_text(text)
        commands[name] = (
            ["show", name, "--target", "cpu"] if name.endswith(".tc") else ["check", matmul, "--options", name]
        )
    commands["huge"] = ["run", matmul, "--device", "cpu", "--size", "M=1e6,K=1,N=1e6"]
    return json.loads(run_python("-c", CAPPED, json.dumps(commands), cwd=folder))


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit_comes_a_quick_refusal(name, capped):
    status, message = capped[name]
    assert status == 1
    assert name in message
    assert REFUSED[name][1] in message
    assert len(message) < 1000 or name == "name.tc"


@pytest.mark.parametrize("name", ACCEPTED)
def test_within_the_limits_code_is_generated_under_the_same_caps(name, capped):
    assert capped[name] == [0, ""]


def test_sizes_beyond_memory_are_refused(capped):
    assert "3.638 TiB more was needed for the inputs and results" in capped["huge"][1]


def test_arrays_that_fit_only_one_at_a_time_are_refused_before_any_is_made(tcjit, tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text("MemTotal:  8000000 kB\nMemFree: 1 kB\nSwapTotal:  10240 kB\n")
    monkeypatch.setattr(host_memory, "memory_limit", lambda: 100 << 20)
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.delattr(np, "empty")
    message = tcjit("run", ROOT / "examples/matmul.tc", "--size", "M=4096,K=4096,N=4096", status=1).err
    assert "192 MiB more was needed" in message
    assert "110 MiB in all" in message


def test_doubling_macros_in_sizes_and_subscripts_give_the_right_values():
    size, place, x = 10**6, np.arange(1000), np.arange(1000, dtype=np.float32)
    for _ in range(40):
        size, place = size // 2 + size // 3, place // 2 + place // 3 + 9
    assert tc.define(doubled("N * N", "{m} / 2 + {m} / 3", "x(i) + m40"))(x).tolist() == (x + size).tolist()
    assert tc.define(doubled("i", "{m} / 2 + {m} / 3 + 9", "x(i) + x(m40)"))(x).tolist() == (x + x[place]).tolist()


def test_a_size_too_long_to_write_out_has_no_gradient():
    with pytest.raises(tc.ProgramError, match="more than 100000 characters"):
        tc.define(ACCEPTED["size_macros.tc"]).grad()


def test_a_long_chain_of_gathers_is_cut_into_kernels():
    kernel = tc.define(chain("{t}(p(i))", 40).replace("x)", "x, int(N) p)", 1))
    assert kernel.source((10**6,), (10**6,), target="cpu").count("KERNEL = ") == 3


def test_calls_and_tuning_add_up_their_arrays_first(monkeypatch, own_cache):
    monkeypatch.setattr(host_memory, "host_capacity", lambda: 100 << 20)
    x = np.ones(4096, np.float32)
    two = tc.define("def f(float(N) x) -> (y, z) { y(i, j) = x(i) * x(j)  z(i, j) = x(i) + x(j) }")
    for attempt in (two, two.reference, lambda x: two.autotune(x, generations=1)):
        with pytest.raises(tc.OutOfMemory, match="128 MiB more was needed"):
            attempt(x)


def test_a_statement_beyond_numpys_dimensions_has_no_reference():
    kernel = tc.define(program(f"y +=! {' * '.join(f'x(i{at})' for at in range(70))}"))
    with pytest.raises(tc.ProgramError, match="too many dimensions"):
        kernel.reference(np.ones(1, np.float32))


@pytest.mark.parametrize("step", ["tanh({t}(i)) + 1", "{t}(2 * i) + {t}(3 * i)"])
def test_the_work_of_planning_is_linear_in_the_statements(step):
    def simplifications(count):
        for remembering in (each for each in vars(al).values() if hasattr(each, "cache_clear")):
            remembering.cache_clear()
        with mock.patch.object(al, "op", wraps=al.op) as counted:
            plan_for(define_quietly(chain(step, count), dynamic="N"), [(1000,)], H100)
        return counted.call_count

    # Both chains are longer than the deepest expression that is inlined, below which the work is less.
    assert simplifications(240) < 4 * simplifications(80)


def numbered(part, count):
    return "".join(part.format(at=at, after=at + 1) for at in range(count))


LONG_STATEMENTS = {
    "reads": lambda n: "y(i) = x(i)" + " + x(i)" * n,
    "negative subscripts": lambda n: "y(i) = x(i)" + " + x(-1)" * n,
    "nested quotients": lambda n: "y(i) = x(i) + i" + " / N" * n,
    "a sum of quotients": lambda n: f"y(i) = x(i) * (i{' + i / N' * n})",
    "quotients in macros": lambda n: f"y(i) = x(i) + m{n} where m0 = i" + numbered(", m{after} = m{at} + i / N", n),
    "terms with macros in common": lambda n: (
        f"y +=! x(i){numbered(' + m{after}', n)} where m0 = x(i){numbered(', m{after} = m{at} + 1', n)}"
    ),
}


@pytest.mark.filterwarnings("ignore::tcjit.ProgramWarning")
@pytest.mark.parametrize("shape", LONG_STATEMENTS)
def test_the_work_of_checking_is_linear_in_a_statements_length(shape):
    def calls(length):
        with cProfile.Profile() as profile, contextlib.suppress(tc.ShapeError):
            tc.define(program(LONG_STATEMENTS[shape](length)))
        return sum(each.callcount for each in profile.getstats())

    calls(1)  # builds the parser
    assert calls(300) < 3.3 * calls(100)


def test_a_long_sum_can_be_pickled():
    kernel = tc.define(program("y(i) = " + "x(i) - 1 + " * 1000 + "1"))
    assert pickle.loads(pickle.dumps(kernel)).reference(np.float32([3])) == 2001


def test_options_that_contain_themselves():
    data = {}
    data["schedule"] = data
    with pytest.raises(tc.OptionsError, match="nested too deeply"):
        tc.Options.from_dict(data)


def test_saving_never_takes_a_file_past_its_limits(tmp_path, monkeypatch):
    options, path = tc.Options.load(ROOT / "tests/options/version_1.yaml"), tmp_path / "o.yaml"
    options.save(path)
    before = path.read_text()
    monkeypatch.setattr(document, "MAX_NODES", 200)
    options.tuned = [replace(each, problem=replace(each.problem, device="another")) for each in options.tuned]
    with pytest.raises(tc.OptionsError, match="the limit is 200"):
        options.save(path)
    assert path.read_text() == before
