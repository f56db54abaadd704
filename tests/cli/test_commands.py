import json
import re
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.cuda.device import gpu_count
from tcjit.tune.report import progress
from tests.harness.examples import EXAMPLES, ROOT

MATMUL = ROOT / "examples/matmul.tc"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_runs_at_its_own_sizes(path, device, tcjit):
    assert "check passed" in tcjit("run", path, "--check", "--device", device).out


def test_run_reads_and_writes_files(tcjit):
    a, b = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[1], [10], [100]])
    np.save("a.npy", np.asfortranarray(a))
    np.save("b b.npy", b.astype(">f4"))
    inputs = ["--input", "A=a.npy", "--input", "B=b b.npy"]
    tcjit("run", MATMUL, *inputs, "--output", "out.npz")
    assert np.load("out.npz")["C"].tolist() == [[321], [654]]
    report = json.loads(tcjit("run", MATMUL, *inputs, "--json", "--check").out)
    assert report["results"]["C"]["values"] == [[321], [654]]
    assert report["check"] == {"elements": 2, "compared": 2, "wrong": 0}


def test_json_stays_valid_with_nan_and_infinity(tcjit, tmp_path):
    (tmp_path / "f.tc").write_text("def f() -> y { y(i) = log(i - 1) where i in 0:3 }")
    assert json.loads(tcjit("run", "f.tc", "--json").out)["results"]["y"]["values"] == ["nan", "-inf", 0]


def test_a_failed_check_is_status_1(tcjit, monkeypatch):
    monkeypatch.setattr("tcjit.jit.function.JitFunction.run", lambda *_, **__: (np.zeros((2, 2), np.float32),))
    assert "FAILED: 4 differ" in tcjit("run", MATMUL, "--size", "M=2,K=2,N=2", "--check", status=1).out


def test_a_decorated_kernel(tcjit):
    target = f"{ROOT}/examples/quickstart.py:matmul"
    assert "C: float16[4,6]" in tcjit("run", target, "--input", "A=half[4,5]", "--input", "B=half[5,6]", "--check").out
    assert "--input 'A=float" in tcjit("run", target, status=2).err


def test_sizes_come_from_flags_then_options_then_the_comment(tcjit, tmp_path):
    (tmp_path / "o.yaml").write_text("sizes: {M: 5, K: 6}")
    report = json.loads(tcjit("check", MATMUL, "--options", "o.yaml", "--size", "M=2", "--json").out)
    assert report["sizes"] == {"M": 2, "K": 6, "N": 1024}
    assert report["tensors"][-1] == dict(name="C", role="result", dtype="float32", ranges=["M", "N"], shape=[2, 1024])


def test_check_gives_symbolic_shapes_and_warnings_without_sizes(tcjit, tmp_path):
    (tmp_path / "f.tc").write_text("def f(float(L) x, float(T) w) -> y {\n  y(p) += x(p + t) * w(t)\n}")
    printed = tcjit("check", "f.tc")
    assert "float32(L - T + 1) y" in printed.out
    assert printed.err.startswith("f.tc:2:8: warning:")


def test_show_prints_the_plan_and_code_whose_schedule_can_be_pinned(tcjit, tmp_path):
    softmax = ROOT / "examples/softmax.tc"
    shown = tcjit("show", softmax).out
    assert "1 kernel, workspace 0 bytes" in shown
    compile(shown, "shown", "exec")
    schedule = json.loads(tcjit("show", softmax, "--json").out)["schedule"]
    tc.Options.from_dict({"schedule": schedule}).save(tmp_path / "pins.yaml")
    assert tcjit("show", softmax, "--options", "pins.yaml").out == shown
    (tmp_path / "apart.yaml").write_text("schedule: {fuse: false}")
    assert (
        "3 kernels, workspace 32768 bytes" in tcjit("show", softmax, "--options", "apart.yaml", "--target", "cpu").out
    )


def test_show_says_why(tcjit, tmp_path):
    def kernels(text, *flags):
        (tmp_path / "f.tc").write_text(f"# sizes: M=4096, N=4096, K=4096\ndef f{text}")
        return json.loads(tcjit("show", "f.tc", "--gpu-model", "H100", "--json", *flags).out)["kernels"]

    product = "({0}(M, K) a, {0}(K, N) b) -> (c) {{ c(m, n) +=! a(m, k) * b(k, n) }}"
    [plain], [half] = kernels(product.format("int32")), kernels(product.format("half"))
    assert "8 bits" in plain["no_tensor_cores"]
    assert (plain["limited_by"], plain["not_fused"]) == ("instructions", None)
    assert (half["limited_by"], half["no_tensor_cores"]) == ("the tensor cores", None)
    assert half["estimated_us"] < plain["estimated_us"] / 5
    both_ways = "(float(M, N) x) -> (y) { s(m) +=! x(m, n)  y(n) +=! x(m, n) / s(M - 1 - m) }"
    first, second, *_ = kernels(both_ways)
    assert (first["limited_by"], first["no_tensor_cores"]) == ("memory bandwidth", None)
    assert "more of s " in second["not_fused"]
    assert "not fused with the kernel before: it reads more of s" in tcjit("show", "f.tc").out
    assert any("dx(" in text for each in kernels(both_ways, "--grad") for text in each["statements"])


def test_show_says_how_a_loop_is_launched(tcjit, tmp_path):
    (tmp_path / "f.tc").write_text("""def f(float(N) x) -> (u) { u(i) = x(i)
        for s in 0:50 { v(i) = pad(u(i - 1), 0) + pad(u(i + 1), 0) + u(i)  u(i) = v(i) / 3 } }""")
    [small] = json.loads(tcjit("show", "f.tc", "--size", "N=256", "--json").out)["kernels"]
    assert (small["loops"], small["launches"], small["not_one_kernel"]) == ([], 1, None)
    large = tcjit("show", "f.tc", "--size", "N=1000000").out
    assert "launched in each step of: s, 50 times in all" in large
    assert "the loop is not one kernel: one row keeps" in large


def test_show_plans_for_a_named_gpu(tcjit):
    assert json.loads(tcjit("show", MATMUL, "--gpu-model", "RTX 4090", "--json").out)["device"].endswith("RTX 4090")


def test_show_ptx(tcjit):
    pytest.importorskip("numba_cuda")
    assert "fma.rn.f32" in tcjit("show", MATMUL, "--ptx").out


@pytest.mark.graph
def test_tune_with_the_example_options_then_the_cache_commands(tcjit, own_cache, device):
    where = ["--cpu"] if device == "cpu" else ["--gpus", "0"]
    flags = ["--options", ROOT / "examples/options.yaml", "--generations", 1, "--pop-size", 3, "--threads", 2]
    printed = tcjit("tune", MATMUL, *flags, *where, "-o", "tuned.yaml")
    assert printed.out.count("speed-up") == 2
    assert "tuning matmul" in printed.err
    winners = tc.Options.load("tuned.yaml").tuned
    assert [winner.schedules["C"]["width", "n"] for winner in winners] == [4, 4]
    assert tcjit("cache", "path").out == f"{own_cache}\n"
    assert "matmul(float32[32,1024], float32[1024,512])" in tcjit("cache", "list").out
    tcjit("cache", "clear")
    listed = json.loads(tcjit("cache", "list", "--json").out)
    assert (listed["tuned"], listed["compiled"]["entries"]) == ([], 0)


def test_the_report_is_one_page_in_which_the_program_is_only_text(tcjit, own_cache, tmp_path):
    source = "def f(float(N) x) -> y {\n  y(i) = x(i) < 0 ? 2 * x(i) : 1  # </pre><script>alert(1)</script>\n}"
    (tmp_path / "f.tc").write_text(source)
    (tmp_path / "o.yaml").write_text("sizes: [{N: 100}, {N: 0}]")
    flags = ["--cpu", "--options", "o.yaml", "--generations", 1, "--pop-size", 3, "--report", "r.html"]
    tcjit("tune", "f.tc", *flags)

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "r.html").read_text())
    names = [name for name, _ in tags]
    assert (names.count("h2"), names.count("svg"), names.count("script")) == (2, 1, 0)
    assert not {"src", "href"} & {key for _, attributes in tags for key, _ in attributes}
    assert source in texts
    assert tc.load("f.tc").source((100,)) in texts
    assert "The rates count 800 bytes of inputs and results, and 200 operations." in texts


def test_a_terminal_gets_a_live_table_and_a_log_gets_lines(tcjit, own_cache, monkeypatch):
    flags = ["tune", MATMUL, "--cpu", "--size", "M=8,K=8,N=8", "--generations", 2, "--pop-size", 1]
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0)
    log = tcjit(*flags).err
    assert re.search(r"generation 2 of 2; best .* us \(.*x, default .*; candidates 2 on CPU; failures none; time", log)
    assert "\x1b" not in log
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    live = tcjit(*flags).err
    assert all(words in live for words in ("\x1b[2K", "2 of 2", "best", "on CPU", "failures", "time left"))


def test_devices(tcjit, fake_cuda):
    assert "GPU 1: Fake GPU, compute capability 8.0" in tcjit("devices").out


def test_with_no_gpu_there_is_one_clear_line(tcjit):
    if gpu_count():
        pytest.skip("needs a machine with no GPU")
    [line] = tcjit("tune", MATMUL, "--gpus", "0", status=1).err.splitlines()
    assert "no NVIDIA GPU" in line
    assert "--cpu" in line
    assert "no NVIDIA GPU" in tcjit("devices").out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "missing.tc"], 1, "cannot read missing.tc"),
        (["run", MATMUL, "--size", "M=1,024"], 2, "write 1024"),
        (["run", MATMUL, "--size", "m=4"], 2, "did you mean 'M'"),
        (["run", MATMUL, "--input", "Z=z.npy"], 2, "the inputs are A, B"),
        (["run", MATMUL, "--input", "A=half[2,2]"], 1, "expected type float32"),
        (["run", MATMUL, "--input", f"A={MATMUL}"], 1, "not a whole .npy file"),
        (["run", MATMUL, "--device", "tpu"], 2, "unknown device"),
        (["run", MATMUL, "--size", "M=1e9,K=1e9"], 1, "out of memory"),
        (["tune", MATMUL, "--gpus", "zero"], 2, "--gpus must be"),
        (["tune", MATMUL, "--gpus", "0", "--cpu"], 2, "cannot both"),
        (["tune", MATMUL, "-o", MATMUL], 1, "matmul.tc"),
        (["tune", MATMUL, "-o", MATMUL / "tuned.yaml"], 1, "cannot write"),
        (["tune", MATMUL, "-o", "x" * 300], 1, "name too long"),
        (["run", MATMUL, "--input", "A=\u22121"], 1, "MINUS SIGN"),
        (["tune", MATMUL, "--report", "."], 1, "cannot write"),
        (["run", MATMUL, "--size", "M=1,K=1,N=1", "-o", "."], 1, "cannot write"),
        (["show", MATMUL, "--target", "metal"], 2, "metal"),
        (["show", MATMUL, "--gpu-model", "V100"], 2, "the models are T4, A100"),
        (["show", MATMUL, "--gpu-model", "T4", "--target", "cpu"], 2, "needs the target 'cuda'"),
    ],
)
def test_mistakes_get_a_message_and_a_status(arguments, status, words, tcjit):
    assert words in tcjit(*arguments, status=status).err
