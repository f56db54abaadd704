"""`tcjit run`."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tcjit.cli.request import FlagError, Request, chosen_gpu
from tcjit.jit.comprehension import as_given, host_values
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import Array
from tcjit.lang.reference import evaluator
from tcjit.runtime.call.arguments import Scalar
from tcjit.runtime.cuda.device import gpu
from tcjit.support.files import write_atomically
from tcjit.support.host_memory import require_host_memory
from tcjit.tune.measure.random_inputs import blaming_random_inputs, random_inputs

_MAX_TERMS = 30_000_000  # a few seconds of the reference evaluator


def run(request: Request, device: str | None, output: Path | None, check: bool, seed: int, as_json: bool) -> bool:
    """Returns false if a check failed."""
    ordinal = chosen_gpu(device)
    if seed < 0:
        raise FlagError("--seed must be a whole number from 0")
    place = "the CPU" if ordinal is None else str(gpu(ordinal))
    given = request.inputs(request.size_sets()[0])
    described = request.parsed.describe(given)
    bound, rng = request.parsed.bind(described), np.random.default_rng(seed)
    require_host_memory(sum(map(bound.nbytes, bound.program.inputs + bound.program.results)), "the inputs and results")
    inputs = random_inputs(bound, known := host_values(bound, described, bound.program.inputs), rng)
    updated = bound.program.updated
    arguments = [
        each.value if isinstance(each, Scalar) else as_given(bound, name, array.copy() if name in updated else array)
        for each, (name, array) in zip(described, inputs.items(), strict=True)
    ]
    with blaming_random_inputs(bound, known):
        returned = request.function.run(
            arguments, options=request.options, device="cpu" if ordinal is None else ordinal
        )
    results = dict(zip(bound.program.results, returned, strict=True))

    report: dict[str, Any] = {"name": request.kernel.name, "device": place}
    report["results"] = {name: {"dtype": str(each.dtype), "shape": each.shape} for name, each in results.items()}
    if output:
        _save(output, results)
        report["output"] = str(output)
    if check:
        tf32 = ordinal is not None and request.compiler.select(request.options).tf32
        report["check"] = _check(bound, inputs, results, rng, tf32)
    if as_json:
        for name, values in results.items() if not output else ():
            report["results"][name]["values"] = _for_json(_portable(values))
        print(json.dumps(report))
    else:
        _print(bound, report, results)
    return not check or not report["check"]["wrong"]


def _portable(values: Array) -> Array:
    """NumPy's files have no name for bfloat16 or an 8-bit float, and float32 holds them exactly."""
    return values if values.dtype.isbuiltin == 1 else values.astype(np.float32)


def _in_parts(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def _for_json(values: Array) -> Any:
    """JSON has no number for NaN or infinity, so those are text. A complex number is a list of its parts."""
    values = _in_parts(values)
    odd = ~np.isfinite(values)
    return (np.where(odd, values.astype(str).astype(object), values.astype(object)) if odd.any() else values).tolist()


def _save(path: Path, results: Mapping[str, Array]) -> None:
    data = io.BytesIO()
    if path.suffix == ".npy":
        if len(results) != 1:
            raise FlagError(f"a .npy file holds one array, and there are {len(results)} results; use a .npz file")
        np.save(data, _portable(*results.values()))
    else:
        with zipfile.ZipFile(data, "w") as archive:  # np.savez cannot take a result called `file`
            for name, values in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _portable(values))
    write_atomically(path, data.getvalue())


def _check(
    bound: Bound, inputs: Mapping[str, Array], results: Mapping[str, Array], rng: np.random.Generator, tf32: bool
) -> dict[str, int]:
    wanted, _ = evaluator.affordable_sample(bound, _MAX_TERMS, rng)
    expected = evaluator.estimate(bound, inputs, wanted, tf32)
    wrong = [expected[name].mismatches(evaluator.take(_in_parts(x), wanted[name])) for name, x in results.items()]
    return {
        "elements": sum(_in_parts(values).size for values in results.values()),
        "compared": sum(each.size for each in wrong),
        "wrong": sum(int(each.sum()) for each in wrong),
    }


def _print(bound: Bound, report: Mapping[str, Any], results: Mapping[str, Array]) -> None:
    print(f"{report['name']} on {report['device']}")
    for name, values in results.items():
        print(f"{name}: {bound.describe(name)}")
        if "output" not in report:
            print(np.array2string(_portable(values), precision=5, threshold=200, max_line_width=120))
    if "output" in report:
        print(f"saved to {report['output']}")
    if check := report.get("check"):
        verdict = f"FAILED: {check['wrong']} differ from" if check["wrong"] else "passed: all agree with"
        print(f"check {verdict} the reference ({check['compared']} of {check['elements']} elements compared)")
