"""`tcjit tune`."""

import contextlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tcjit.cli.request import FlagError, Request
from tcjit.options.options import Options
from tcjit.options.values import TUNER_SETTINGS
from tcjit.options.winners import Winner
from tcjit.runtime.cuda.device import gpu_count
from tcjit.support.files import check_writable
from tcjit.tune.report.progress import format_time
from tcjit.tune.task import Outcome


def tune(
    request: Request,
    flags: Mapping[str, Any],
    cpu: bool,
    ray: str | None,
    output: Path | None,
    report: Path | None,
    as_json: bool,
) -> bool:
    """Returns whether it was interrupted."""
    from tcjit.tune.autotune import autotune
    from tcjit.tune.report.html import write_report

    settings = {key: value for key, value in flags.items() if value is not None}
    for key, value in settings.items():
        try:
            TUNER_SETTINGS[key](value)
        except ValueError as expected:
            raise FlagError(f"--{key.replace('_', '-')} must be {expected}, not {value}") from None
    if cpu and "gpus" in settings:
        raise FlagError("--cpu and --gpus cannot both be given")
    if "gpus" not in settings and "gpus" not in request.options.tuner and not cpu and not ray and gpu_count():
        settings["gpus"] = 0
    for path in filter(None, (output, report)):  # a file that cannot be written is refused before any time is spent
        check_writable(path)
    if output and output.exists():
        Options.load(output)

    rows, outcomes, interrupted = [], list[Outcome](), False
    for inputs in [request.inputs(sizes) for sizes in request.size_sets()]:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # Ray reports a dead actor there
                tuned = autotune(
                    request.function, inputs, request.options, None, True, settings, on_cpu=cpu, cluster=ray
                )
        except KeyboardInterrupt:
            interrupted = True
            break
        outcomes += tuned.outcomes
        if output:
            tuned.options.save(output)
        if report:
            write_report(report, request.kernel.name, str(request.kernel), outcomes)
        places = [str(path) for path in (output, tuned.stored_at) if path]
        for winner, outcome in zip(tuned.options.tuned, tuned.outcomes, strict=True):
            rows.append(_row(winner, outcome, places))
            if not as_json:
                _print(rows[-1])
        interrupted = any(outcome.interrupted for outcome in tuned.outcomes)
        if any(outcome.is_unfinished for outcome in tuned.outcomes):
            break
    if as_json:
        print(json.dumps(rows, indent=1))
    return interrupted


def _row(winner: Winner, outcome: Outcome, places: list[str]) -> dict[str, Any]:
    return winner.to_data() | {
        "speedup": round(winner.default_us / winner.best_us, 3) if winner.best_us else 1.0,
        "measured": outcome.measured,
        "resumed": outcome.resumed,
        "seconds": round(outcome.seconds, 2),
        "failures": outcome.failures,
        "checked_against": outcome.checked_against,
        "stored": places,
    }


def _print(row: Mapping[str, Any]) -> None:
    failures = "".join(f", {count} {cause}" for cause, count in row["failures"].items())
    resumed = f", {row['resumed']} resumed" if row["resumed"] else ""
    print(f"{row['name']}({', '.join(row['inputs'])}) on {row['device']}")
    print(f"  default     {format_time(row['default_us'])}")
    print(f"  best        {format_time(row['best_us'])}, checked against {row['checked_against']}")
    print(f"  speed-up    {row['speedup']:.2f}x")
    print(f"  candidates  {row['measured']} measured in {row['seconds']:.1f} s{resumed}{failures}")
    print(f"  stored in   {' and '.join(row['stored']) or 'no file; pass -o to keep it'}", flush=True)
