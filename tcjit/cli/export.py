"""`tcjit export`."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tcjit.cli.request import FlagError, Request
from tcjit.errors import OptionsError
from tcjit.jit import exporting
from tcjit.jit.bundles.archive import VERSION
from tcjit.jit.bundles.manifest import Entry
from tcjit.lang.sizes import LONGEST
from tcjit.options.values import whole_number
from tcjit.runtime.cuda.device import gpu_count
from tcjit.support.messages import brief, counted, format_bytes, with_slip


def export(
    request: Request,
    output: Path,
    targets: Sequence[str],
    gpu_models: Sequence[str],
    cpu_models: Sequence[str],
    dynamic: Sequence[str],
    grad: bool,
    wrt: Sequence[str],
    as_json: bool,
) -> None:
    ranges = _ranges(_items(dynamic))
    usual = [] if gpu_models or cpu_models else ["cuda" if gpu_count() else "cpu"]
    try:
        places = exporting.destinations(targets or usual, _items(gpu_models), _items(cpu_models), [])
    except OptionsError as mistake:
        raise FlagError(str(mistake)) from None
    greatest = {name: ends[1] for name, ends in ranges.items()}
    calls = [request.parsed.describe(request.inputs(greatest | sizes)) for sizes in request.size_sets()]

    def progress(entry: Entry) -> None:
        name = request.kernel.name + (f".grad({', '.join(entry.wrt)})" if entry.wrt else "")
        results = f" from {', '.join(entry.of)}" if entry.of else ""
        print(f"compiled {name}{entry.build.description}{results} for {entry.build.machine}", file=sys.stderr)

    gradients = _items(wrt) or grad
    bundle = exporting.export(request.function, output, calls, places, request.options, ranges, gradients, progress)
    nbytes, devices = output.stat().st_size, [str(place.machine) for place in places]
    if not as_json:
        print(f"{output}: {request.kernel.name}, {counted(len(bundle.entries), 'build')} in {format_bytes(nbytes)}")
        print("\n".join(f"  for {each}" for each in devices))
        return
    builds = [
        {"device": str(x.build.machine), "inputs": x.build.description, "gradient_of": x.wrt, "from": x.of}
        for x in bundle.entries
    ]
    report = {"name": request.kernel.name, "output": str(output), "version": VERSION, "bytes": nbytes}
    print(json.dumps(report | {"devices": devices, "builds": builds}, indent=1))


def _items(flags: Sequence[str]) -> list[str]:
    """A flag may be repeated, or list several things."""
    return [item.strip() for flag in flags for item in flag.split(",") if item.strip()]


def _ranges(items: Sequence[str]) -> dict[str, tuple[int, int]]:
    ranges = {}
    for item in items:
        try:
            name, *ends = re.split(r"\s*(?:=|\.\.)\s*", item)
            least, greatest = map(whole_number, ends)
            if not least <= greatest <= LONGEST:
                raise ValueError
        except ValueError:
            expected = f"--dynamic takes a size with its least and greatest value, as in N=1..4096, not {brief(item)}"
            raise FlagError(with_slip(expected, item)) from None
        if name in ranges:
            raise FlagError(f"--dynamic: {name} is given twice")
        ranges[name] = least, greatest
    return ranges
