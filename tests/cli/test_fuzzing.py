"""Damaged copies of real files. Whatever they hold, only tc.Error may escape.

TCJIT_FUZZ=SEED:ROUNDS gives a longer run, or another one.
"""

import contextlib
import io
import os
import random
import re

import numpy as np
import pytest

import tcjit as tc
from tcjit.cli.main import main
from tests.harness.examples import EXAMPLES, ROOT

SEED, ROUNDS = map(int, os.environ.get("TCJIT_FUZZ", "0:500").split(":"))
MATMUL = ROOT / "examples/matmul.tc"
PROGRAMS = [re.sub("#.*", "", path.read_text()) for path in EXAMPLES]
OPTIONS = [(ROOT / path).read_text() for path in ("examples/options.yaml", "tests/options/version_1.yaml")]
OPTIONS += ["schedule: {threads: {m: 4, n: 8}, width: {k: 2}, shared: {A: k}, lanes: n, split: 2, fuse: true}"]

NUMBERS = [*"0 1 2 -1 7 010 1,024 1_0 1e3 1e999 0.5 .5e-9 65536 2147483648 9223372036854775807".split(), "9" * 5000]
NOISE = [*NUMBERS, *"\0\t\n\r\x1b\x85\xa0\ufeff\u2212\u2028\xe9\xb2\u0663;#\"'\\%{}[](),:"]
TC_WORDS = """def -> where in exists = += +=! *=! min= max=! argmax=! argmin=! <=> ? + - * / % ! && || < == inf x.0 A.9
    pad min max exp pow abs fma float half bool int int64 uint8 double bfloat16 lambda""".split()
YAML_WORDS = """&a *a <<: ? - | > --- ... ~ [] {} [[1]] {a:1} NO true .inf .nan 0x1f 0b_ 1:30 2020-13-45 = ! !x !!int
    !!float !!bool !!null !!str !!binary !!timestamp !!set !!omap !!map !!seq !!merge "" "\\ud800" %YAML all
    !%ff !%ed%a0%80 !%c0%80
    float32[,] sizes tuner tuned gpus budget schedule precision tf32""".split()

pytestmark = pytest.mark.filterwarnings("ignore::tcjit.ProgramWarning", "ignore::tcjit.TuningWarning")


def damaged(samples, words, rounds):
    rng = random.Random(SEED)
    for _ in range(rounds):
        tokens = re.findall(r"\w+|\s+|.", rng.choice(samples))
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            at, names = rng.randrange(len(tokens)), [each for each in tokens if each[:1].isalnum()] or NUMBERS
            new = rng.choice(rng.choice([words, NOISE, tokens]))
            kind = rng.randrange(6)
            if kind == 0:
                tokens[at : at + rng.randint(1, 4)] = [""]
            elif kind == 1:
                tokens.insert(at, new + rng.choice(["", " "]))
            elif kind == 2:
                tokens[at] = new
            elif spots := [spot for spot, each in enumerate(tokens) if each in names]:  # these often stay valid
                at, other = rng.choice(spots), rng.choice(rng.choice([names, NUMBERS, words]))
                tokens[at] = other if kind < 5 else rng.choice([f"{tokens[at]} {new} {other}", f"{new} {tokens[at]}"])
        yield "".join(tokens)


def survivors(inputs, attempt):
    """How many raised nothing."""
    count = 0
    for each in inputs:
        try:
            with contextlib.suppress(tc.Error):
                attempt(each)
                count += 1
        except Exception as failure:
            failure.add_note(f"on {each!r:.3000}")
            raise
    return count


def test_programs():
    def attempt(text):
        kernel = tc.define(text)
        program = kernel.__tcjit__.parsed.declared
        shapes = [tuple(dim.hi.constant or 6 for dim in program.tensors[name].box) for name in program.inputs]
        kernel.source(*[shape or 2 for shape in shapes], target="cpu")

    assert 0 < survivors(damaged(PROGRAMS, TC_WORDS, ROUNDS), attempt) < ROUNDS


def test_options(tmp_path):
    kernel, path = tc.load(MATMUL), tmp_path / "o.yaml"

    def attempt(text):
        path.write_bytes(text.encode())
        options = tc.Options.load(path)
        tc.Options.from_dict({"tuner": {"seed": 5}}).save(path)
        assert tc.Options.load(path).tuner["seed"] == 5
        path.write_text(str(options))
        assert str(tc.Options.load(path)) == str(options)
        kernel.source((64, 32), (32, 48), target="cuda", options=options)

    assert 0 < survivors(damaged(OPTIONS, YAML_WORDS, ROUNDS // 4), attempt) < ROUNDS // 4


def status_of(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def test_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = ["--size M=128,K=64", "--input A=float[8,4]", "--input A=0.5", "--name matmul", "--options default"]
    flags = (text.partition(" ")[::2] for text in damaged(samples, TC_WORDS, ROUNDS // 4))
    assert {status_of("check", MATMUL, *each) for each in flags} == {0, 1, 2}


def test_array_files(tmp_path):
    np.save(data := io.BytesIO(), np.ones((2, 2), np.float32))
    header, statuses = data.getvalue()[10:128].decode(), set()
    for text in [header, *damaged([header.strip()], "f2 c8 O U1 M8 V4 True None".split(), ROUNDS // 10)]:
        head = b"\x93NUMPY\1\0" + len(text.encode()).to_bytes(2, "little") + text.encode()
        (tmp_path / "a.npy").write_bytes(head + bytes(64))
        statuses.add(status_of("check", MATMUL, "--input", f"A={tmp_path}/a.npy"))
    assert statuses == {0, 1}
