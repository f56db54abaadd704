"""Time every point of three sub-spaces of schedules on GPU 0, for `replay.py`.

    python -m benchmarks.tuner.record [FOLDER]

Each point is also checked against the reference. The files hold all that a replay needs.
"""

import itertools
import json
import sys
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

import tcjit
from benchmarks.workloads import WORKLOADS
from tcjit.codegen.schedule import Schedule
from tcjit.errors import ScheduleError
from tcjit.runtime.binaries.build import job_for, make_recipe
from tcjit.tune.measure.fixture import make_fixture
from tcjit.tune.measure.runner import Trial
from tcjit.tune.workers.compile_pool import CompilePool, compiler_count
from tcjit.tune.workers.local import LocalSite
from tcjit.tune.workers.measure_pool import MeasurePool, SharedFixture
from tcjit.tune.workers.site import Device, Site

# For each workload, the knobs that are fixed, and the values of those that vary. Any other knob is 1 or off.
SPACES = {
    "tmm_medium": (
        {"lanes": "n", "shared": {"A": "m", "B": "n"}, "double_buffer": True, "unroll": True},
        {
            "threads": {"m": [4, 8, 16], "n": [8, 16, 32], "k": [1, 2, 4]},
            "repeat": {"k": [4, 8, 16]},
            "width": {"m": [2, 4, 8], "n": [2, 4]},
            "split": [1, 4],
        },
    ),
    "tbmm": (
        {"lanes": "k", "width": {"m": 4}, "unroll": True},
        {
            "threads": {"b": [1, 2, 4], "n": [2, 4, 7], "k": [4, 7], "m": [1, 2]},
            "repeat": {"m": [3, 9]},
            "width": {"n": [2, 4], "k": [2, 4]},
            "shared": {"X": [False, "m"], "Y": [False, "k"]},
        },
    ),
    "gconv_14": (
        {"lanes": "w", "repeat": {"p": 3}, "width": {"q": 3}, "unroll": True},
        {
            "threads": {"n": [1, 4], "f": [1, 2], "h": [2, 4], "w": [3, 6]},
            "repeat": {"c": [1, 4]},
            "width": {"f": [2, 4, 8], "h": [1, 2, 3], "w": [1, 2]},
            "shared": {"Wt": [False, "f"]},
        },
    ),
}


def record(name: str, site: Site, device: Device, compilers: CompilePool) -> dict[str, object]:
    [workload] = (each for each in WORKLOADS if each.name == name)
    kernel, shapes = tcjit.define(workload.source), [each.shape for each in workload.inputs]
    compiler = kernel.__tcjit__.compiler
    plan = compiler.plan(compiler.parsed.describe(shapes), device.model, compiler.select()).plan
    [family] = plan.regions[0].in_use({})
    fixed, varied = map(Schedule.from_nested, SPACES[name])

    def submit(point: tuple) -> tuple | None:
        try:
            kernels = family.lower(family.repair(fixed | dict(zip(varied, point, strict=True))))
        except ScheduleError:
            return None
        return kernels, [compilers.binary(job_for(each, plan, False), device, is_required=True) for each in kernels]

    def time_us(kernels: list, binaries: list) -> float:
        trial = Trial(make_recipe(plan, kernels, [each.result() for each in binaries]), slice(None))
        measure_pool.check(trial.recipe).result()
        return round(measure_pool.compare([trial]).result()[0], 2)

    fixture: Future[SharedFixture] = Future()
    measure_pool = MeasurePool(site, [device], fixture)
    fixture.set_result(SharedFixture(site.share(make_fixture(plan, lambda names: {}, seed=0)[0]), True, {}))
    points = list(map(submit, itertools.product(*varied.values())))
    times_us = [point and time_us(*point) for point in points]
    measure_pool.workers.stop()
    factors = {knob.path: knob.factor_of for knob in family.knobs}
    return {
        "about": "times_us has every combination of the choices, the last knob varying fastest; null cannot run",
        "device": device.model.name,
        "program": workload.source,
        "shapes": shapes,
        "fixed": fixed.to_nested(),
        "knobs": [{"path": path, "choices": choices, "factor_of": factors[path]} for path, choices in varied.items()],
        "times_us": times_us,
    }


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("timings")
    with closing(LocalSite()) as site:
        [device] = site.devices((0,))
        compilers = CompilePool(device.model, compiler_count(None, 1))
        for name in SPACES:
            fields = record(name, site, device, compilers).items()
            lines = (f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in fields)
            (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print("recorded", name, flush=True)
        compilers.workers.stop()


if __name__ == "__main__":
    main()
