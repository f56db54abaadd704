import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tcjit as tc
from tcjit.options import store
from tcjit.runtime.cpu.launch import cpu_model
from tests.harness.processes import environment

VERSION_1 = Path(__file__).with_name("version_1.yaml")
MATMUL = "def matmul(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }"
SHAPES = (64, 32), (32, 48)


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "o.yaml").write_text(text)
        return tc.Options.load(tmp_path / "o.yaml")

    return from_text


def test_a_version_1_file_opens_whole_and_round_trips(tmp_path):
    options = tc.Options.load(VERSION_1)
    assert options.sizes == [{"M": 64, "K": 32, "N": 48}]
    assert options.tuner == {"gpus": (0, 1), "budget": 60, "pop_size": 32, "generations": 10, "seed": 0}
    assert [winner.best_us for winner in options.tuned] == [2.5, 4.0]
    options.save(tmp_path / "copy.yaml")
    assert tc.Options.load(tmp_path / "copy.yaml") == options == tc.Options.from_dict(options.to_dict())


@pytest.mark.parametrize(
    "source",
    [MATMUL, "def mm(float(P,Q) B,float(Q,R) A)->(Out){ # other names\n Out(n,m)+=!B(n,j)*A(j,m)}"],
)
def test_a_version_1_winner_is_used_whatever_the_names(source):
    generated = tc.define(source).source(*SHAPES, target="cuda", options=VERSION_1)
    assert "LAUNCH_BOUNDS = (24, 3)" in generated
    assert "shared(float32" in generated


def test_a_winner_is_only_for_its_own_program_shapes_and_precision():
    options = tc.Options.load(VERSION_1)
    sources = [
        tc.define(MATMUL.replace("*", "+")).source(*SHAPES, target="cuda", options=options),
        tc.define(MATMUL).source((64, 32), (32, 97), target="cuda", options=options),
        tc.define(MATMUL, options=options).source(*SHAPES, target="cuda", options="default"),
        tc.define(MATMUL, options=options).source(*SHAPES, target="cuda", options={"precision": {"fast_math": True}}),
    ]
    assert not any("(24, 3)" in source for source in sources)


@pytest.mark.parametrize(
    ("m", "k", "n", "is_borrowed"),
    [(128, 64, 96, True), (32, 33, 47, True), (129, 32, 48, False), (64, 15, 48, False)],
)
def test_a_new_shape_borrows_a_winner_within_twice_its_extents(m, k, n, is_borrowed):
    kernel, shapes = tc.define(MATMUL), [(m, k), (k, n)]
    generated = kernel.source(*shapes, target="cuda", options=VERSION_1)
    assert ("LAUNCH_BOUNDS = (24, 3)" in generated) == is_borrowed
    assert (generated == kernel.source(*shapes, target="cuda", options="default")) != is_borrowed


def test_the_nearest_stored_winner_is_the_one_borrowed(own_cache):
    kernel, winner = tc.define(MATMUL), tc.Options.load(VERSION_1).tuned[1]

    def at(rows, width):
        problem = replace(winner.problem, inputs=(f"float32[{rows},32]", "float32[32,48]"), device=cpu_model().name)
        return replace(winner, problem=problem, schedules={"C": winner.schedules["C"] | {("width", "m"): width}})

    store.remember(store.path_of(winner.problem.program), [at(50, 5), at(70, 7), at(110, 3)])
    for rows, width in [(40, 5), (64, 7), (70, 7), (200, 3)]:
        pinned = {"schedule": at(rows, width).schedules["C"].to_nested()}
        assert kernel.source((rows, 32), (32, 48)) == kernel.source((rows, 32), (32, 48), options=pinned)
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in [(61, 37), (37, 43)])
    np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-5)
    assert len(store.winners_in(*store.files())) == 3


def test_a_winner_from_another_device_is_used_with_a_note_and_fits_any_strides(fake_cuda):
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in SHAPES)
    kernel = tc.define(MATMUL, options=VERSION_1)
    with pytest.warns(tc.TuningWarning, match="was tuned on NVIDIA H100"):
        kernel(a, b, device=0)
    result = kernel(tc.to_device(a.T.copy()).T, tc.to_device(b[:, ::-1].copy())[:, ::-1])
    np.testing.assert_allclose(tc.to_numpy(result), a @ b, rtol=1e-5)


def test_a_cpu_call_with_only_gpu_winners_warns_once():
    options = tc.Options.load(VERSION_1)
    del options.tuned[1]
    kernel, inputs = tc.define(MATMUL, options=options), [np.ones(shape, np.float32) for shape in SHAPES]
    with pytest.warns(tc.TuningWarning, match="device='cuda'") as caught:
        kernel(*inputs), kernel(*inputs, out=np.empty((48, 64), np.float32).T)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version: 1\ntunner: {}", "o.yaml:2: unknown key 'tunner'; did you mean 'tuner'"),
        ("tuner:\n  seed: 1\n  popsize: 3", "o.yaml:3: unknown key 'popsize'; did you mean 'pop_size'"),
        ("tuner:\n  budget: -1", "o.yaml:2: 'budget' must be a number of seconds"),
        ("tuner: {gpus: first}", "GPU numbers"),
        ("precision: {tf32: 1}", "true or false"),
        ("sizes:\n  M: 1\n  M: 2", "o.yaml:3: 'M' appears twice"),
        ("sizes: {M: 1,024}", "write 1024"),
        ("sizes: {M: 2.5}", "a whole number"),
        ("sizes: {M: 1:30}", "a whole number"),
        ("sizes: 3", "'key: value' pairs"),
        ("version: 2", "reads version 1"),
        ("schedule: {threads: [1, 2]}", "'threads' must be"),
        ("tuned:\n- {name: f}", "o.yaml:2: this winner lacks"),
        ("sizes: {M: 1", "not valid YAML"),
        ("sizes: !!python/object/apply:os.getcwd []\ntuner: !!python/name:os.getcwd ''", "not valid YAML"),
        ("sizes: &loop [*loop]", "nested too deeply"),
    ],
)
def test_mistakes_give_their_line(text, words, load):
    with pytest.raises(tc.OptionsError, match=words):
        load(text)


def test_values_as_people_write_them(load):
    assert load("") == load("# nothing yet\n") == tc.Options()
    assert load('sizes: {NO: 1e3, ON: 1_024, n: "128", M: 010}').sizes == [{"NO": 1000, "ON": 1024, "n": 128, "M": 10}]
    assert {load(f"tuner:\n\tgpus: {text}").tuner["gpus"] for text in ("0,1", '"0, 1"', "[0, 1]")} == {(0, 1)}


def test_saving_keeps_other_entries_and_comments(tmp_path):
    path, (first, second) = tmp_path / "o.yaml", tc.Options.load(VERSION_1).tuned
    head, tail = "# Mine.\nsizes: {M: 1e3}  # roughly\n", "\n# About the tuner.\ntuner:\n  seed: 7\n"
    path.write_text(head + "tuned: []\n" + tail)
    for winner in (first, second, replace(first, best_us=1.0)):
        options = tc.Options()
        options.tuned = [winner]
        options.save(path)
    assert path.read_text().startswith(head)
    assert tail in path.read_text()
    assert [winner.best_us for winner in tc.Options.load(path).tuned] == [1.0, 4.0]


def test_saving_never_overwrites_a_file_it_cannot_read(tmp_path):
    (tmp_path / "notes.yaml").write_text("shopping: [eggs]\n")
    with pytest.raises(tc.OptionsError):
        tc.Options.load(VERSION_1).save(tmp_path / "notes.yaml")
    assert (tmp_path / "notes.yaml").read_text() == "shopping: [eggs]\n"


def test_saving_never_changes_the_precision_under_other_winners(tmp_path):
    tc.Options.load(VERSION_1).save(tmp_path / "o.yaml")
    with pytest.raises(tc.OptionsError, match="winners for another 'fast_math'"):
        tc.Options.from_dict({"precision": {"fast_math": True}}).save(tmp_path / "o.yaml")


def test_an_unknown_knob_gives_its_line(load):
    with pytest.raises(tc.ScheduleError, match=r"o.yaml:3: .* did you mean 'width.n'"):
        tc.define(MATMUL).source(*SHAPES, options=load("schedule:\n  unroll: true\n  widht: {n: 4}"))


def test_writers_at_the_same_time_lose_nothing(own_cache):
    winner = tc.Options.load(VERSION_1).tuned[0]
    winners = [replace(winner, problem=replace(winner.problem, device=f"GPU {number}")) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        [path] = set(pool.map(lambda each: store.remember(store.path_of("f"), [each]), winners))
    assert len(store.winners_in(path)) == 8


def test_jobs_with_their_own_temporary_folders_and_names_for_a_file_lose_nothing(tmp_path):
    script = f"""if True:
        import sys, tcjit as tc
        from dataclasses import replace
        options = tc.Options.load({str(VERSION_1)!r})
        winner = options.tuned[0]
        print(flush=True), sys.stdin.read()
        for number in range(8):
            options.tuned = [replace(winner, problem=replace(winner.problem, device=f"{{sys.argv[1]}} {{number}}"))]
            options.save(sys.argv[1])"""
    path, jobs = tmp_path / "shared" / "o.yaml", []
    for home in (tmp_path / name for name in "abc"):
        home.mkdir()
        (home / "link.yaml").symlink_to(path)
        command, own = [sys.executable, "-c", script, home / "link.yaml"], environment(TMPDIR=str(home), HOME=str(home))
        jobs.append(subprocess.Popen(command, env=own, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    for job in jobs:
        job.stdout.readline()
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(subprocess.Popen.communicate, jobs))
    assert len(tc.Options.load(path).tuned) == 24


def test_the_lock_is_open_to_other_users_and_fits_beside_any_name(tmp_path):
    before = os.umask(0o077)
    try:
        tc.Options.load(VERSION_1).save(tmp_path / ("o" * 250 + ".yaml"))
    finally:
        os.umask(before)
    assert [lock.stat().st_mode & 0o777 for lock in tmp_path.glob(".*.lock")] == [0o666]


def test_a_place_that_cannot_hold_the_lock_is_a_file_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tc.FileError, match="cannot write"):
        tc.Options().save(tmp_path / "file" / "o.yaml")


@pytest.mark.parametrize("damage", [b"tuned: [{name: ", bytes(100), b"shopping: [eggs]", b"tuned: [{name: f}]", None])
def test_a_damaged_file_in_the_store_is_set_aside(damage, own_cache):
    path, winners = store.path_of("f"), tc.Options.load(VERSION_1).tuned
    path.parent.mkdir(parents=True)
    path.write_bytes(damage) if damage else path.mkdir()
    with pytest.warns(tc.TuningWarning, match="set aside as"):
        assert store.remember(path, winners) == path
    assert (store.files(), store.winners_in(path)) == ([path], winners)
    [aside] = path.parent.glob("*.damaged")
    assert aside.read_bytes() == damage if damage else aside.is_dir()
