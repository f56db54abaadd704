"""Version 1 of what a bundle holds: `manifest.json`, and each kernel's machine code under its SHA-256.

Every field is spelled out here, so that no change to a class changes the format. The code also relies on these, and a
release that changes one has to keep the old way for version 1:

- A GPU kernel takes its parameters in order, and then its tensor maps. A CPU kernel takes a structure of them, and
  its first block and the one past its last.
- The workspace and new results start at a multiple of 16 bytes. No result shares memory with another argument.
- A kernel reports a bad index by writing its number in `faults`, from 1, plus `#first_fault` to `#status`.
"""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tcjit.codegen.ir.expr import Buffer, Space
from tcjit.codegen.ir.statements import TensorMap
from tcjit.codegen.planner.variant import Layout
from tcjit.errors import Error, FileError
from tcjit.jit.bundles import archive
from tcjit.jit.bundles.build import Build, Passed
from tcjit.jit.bundles.machines import CpuMachine, GpuMachine, Machine
from tcjit.lang.check.function import InputType
from tcjit.lang.dtypes import BY_LABEL, DType
from tcjit.lang.sizes import SIZE_OPERATIONS, Signed, Size
from tcjit.options.options import Options, restored
from tcjit.runtime.recipe import Binary, HostLoop, Launch, Recipe
from tcjit.support.files import StrPath

_MANIFEST = "manifest.json"
_MALFORMED = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError
Data = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """A build, and the function that it computes."""

    types: tuple[InputType, ...] | None  # of the program's inputs, where its text leaves them open
    wrt: tuple[str, ...]  # the inputs whose gradients it gives; none for the program itself
    build: Build
    of: tuple[str, ...] = ()  # the results whose gradients it takes; none for all


@dataclass(frozen=True)
class Bundle:
    """A kernel's text and settings, and its machine code."""

    function: Sequence[Any]  # as `function_data.as_data` gives it
    defaults: Mapping[str, bool | int | float]
    dynamic: Sequence[str]
    options: Options
    has_own_backward: bool
    entries: Sequence[Entry] = ()


def dumps(bundle: Bundle, path: StrPath) -> bytes:
    members: dict[str, bytes] = {}
    manifest = {
        "function": bundle.function,
        "defaults": bundle.defaults,
        "dynamic": bundle.dynamic,
        "preset": bundle.options.preset,
        "options": bundle.options.to_dict(),
        "has_own_backward": bundle.has_own_backward,
        "builds": [_entry_data(each, members) for each in bundle.entries],
    }
    return archive.pack({_MANIFEST: json.dumps(manifest).encode()} | members, path)


def loads(data: bytes, path: StrPath) -> Bundle:
    try:
        members = archive.unpack(data, path)
        found = json.loads(members[_MANIFEST])
        options, entries = restored(found["preset"], found["options"]), [_entry(x, members) for x in found["builds"]]
        defaults, dynamic = dict(found["defaults"]), list(found["dynamic"])
        return Bundle(found["function"], defaults, dynamic, options, found["has_own_backward"], entries)
    except (*_MALFORMED, zipfile.BadZipFile, zlib.error) as failure:
        if isinstance(failure, Error):
            raise
        raise FileError(f"cannot read {path}: its contents are not a bundle's ({failure!r}); export it again") from None


def _entry_data(entry: Entry, members: dict[str, bytes]) -> Data:
    build, recipe = entry.build, entry.build.recipe
    return {
        "description": build.description,
        "types": entry.types and [[each.dtype.label, each.rank, each.is_number] for each in entry.types],
        "wrt": entry.wrt,
        "of": entry.of,
        "machine": _machine_data(build.machine),
        "arguments": {name: _passed_data(each, recipe.arguments[name]) for name, each in build.arguments.items()},
        "results": build.results,
        "guards": [[_size_data(guard), answer] for guard, answer in recipe.guards.items()],
        "sizes": recipe.sizes,
        "temporaries": recipe.temporaries,
        "workspace_bytes": recipe.workspace_bytes,
        "faults": recipe.faults,
        "launches": [_launch_data(each, members) for each in recipe.launches],
    }


def _entry(data: Data, members: Mapping[str, bytes]) -> Entry:
    recipe = Recipe(
        arguments={name: _dtype(each["by_value"]) for name, each in data["arguments"].items()},
        launches=tuple(_launch(each, members) for each in data["launches"]),
        temporaries=dict(data["temporaries"]),
        workspace_bytes=int(data["workspace_bytes"]),
        faults=tuple(data["faults"]),
        sizes=dict(data["sizes"]),
        guards={_size(guard): bool(answer) for guard, answer in data["guards"]},
    )
    arguments = {name: _passed(each) for name, each in data["arguments"].items()}
    types = data["types"] and tuple(InputType(BY_LABEL[label], *rest) for label, *rest in data["types"])
    build = Build(_machine(data["machine"]), arguments, tuple(data["results"]), recipe, data["description"])
    return Entry(types, tuple(data["wrt"]), build, tuple(data.get("of", ())))


def _machine_data(machine: Machine) -> Data:
    if isinstance(machine, CpuMachine):
        return {"target": "cpu", "name": machine.name, "triple": machine.triple, "features": machine.features}
    return {
        "target": "cuda",
        "name": machine.name,
        "compute_capability": machine.compute_capability,
        "processors": machine.processors,
        "shared_bytes": machine.shared_bytes,
        "has_clusters": machine.has_clusters,
        "cuda_major": machine.cuda_major,
    }


def _machine(data: Data) -> Machine:
    if data["target"] == "cpu":
        return CpuMachine(data["name"], data["triple"], tuple(data["features"]))
    needs = (data[key] for key in ("processors", "shared_bytes", "has_clusters", "cuda_major"))
    return GpuMachine(data["name"], tuple(data["compute_capability"]), *needs)


def _passed_data(passed: Passed, by_value: DType | None) -> Data:
    data: Data = {"dtype": passed.dtype.label, "by_value": by_value and by_value.label}
    if layout := passed.layout:
        data |= {"strides": layout.strides, "alignment_bytes": layout.alignment_bytes, "scaled": layout.scaled}
    return data


def _passed(data: Data) -> Passed:
    if data["by_value"]:
        return Passed(BY_LABEL[data["dtype"]], None)
    layout = Layout(tuple(data["strides"]), data["alignment_bytes"], tuple(data["scaled"]))
    return Passed(BY_LABEL[data["dtype"]], layout)


def _launch_data(launch: Launch, members: dict[str, bytes]) -> Data:
    members[member := f"code/{hashlib.sha256(launch.binary.code).hexdigest()}"] = launch.binary.code
    return {
        "name": launch.name,
        "code": member,
        "entry": launch.binary.entry,
        "parameters": [[name, dtype and dtype.label] for name, dtype in launch.parameters.items()],
        "blocks": launch.blocks,
        "threads": launch.threads,
        "shared_bytes": launch.shared_bytes,
        "cpu_threads": launch.cpu_threads,
        "tensor_maps": [
            [x.buffer.name, x.buffer.dtype.label, x.buffer.size, x.offset, x.extents, x.strides, x.box]
            for x in launch.tensor_maps
        ],
        "grid": launch.grid and _size_data(launch.grid),
        "loops": [[each.step, _size_data(each.start), _size_data(each.stop)] for each in launch.loops],
    }


def _launch(data: Data, members: Mapping[str, bytes]) -> Launch:
    return Launch(
        binary=Binary(members[data["code"]], data["entry"]),
        parameters={name: _dtype(label) for name, label in data["parameters"]},
        blocks=data["blocks"],
        threads=data["threads"],
        shared_bytes=data["shared_bytes"],
        cpu_threads=data["cpu_threads"],
        tensor_maps=tuple(
            TensorMap(Buffer(name, BY_LABEL[label], Space.GLOBAL, size), offset, *map(tuple, shapes))
            for name, label, size, offset, *shapes in data["tensor_maps"]
        ),
        grid=data["grid"] and _size(data["grid"]),
        loops=tuple(HostLoop(step, _size(start), _size(stop)) for step, start, stop in data["loops"]),
        name=data["name"],
    )


def _dtype(label: str | None) -> DType | None:
    return None if label is None else BY_LABEL[label]


def _size_data(size: Size) -> list[Any]:
    """Steps, of which the last is the value. Each is a number, a name, or an operation on two earlier steps."""
    steps: dict[Any, int] = {}

    def step(content: Any) -> int:
        return steps.setdefault(content, len(steps))

    size.fold(step, lambda *operation: step(operation))
    return list(steps)


def _size(steps: Sequence[Any]) -> Size:
    values: list[Size] = []
    for step in steps:
        if isinstance(step, list):
            values.append(SIZE_OPERATIONS[step[0]](values[step[1]], values[step[2]]))
        else:
            values.append(Size.of(Signed(step) if isinstance(step, str) else step))
    return values[-1]
