"""`tcjit devices` and `tcjit cache`."""

import json
from importlib import metadata
from typing import Any

from tcjit.errors import DeviceError, FileError
from tcjit.options import store
from tcjit.runtime.binaries import cache, toolchain
from tcjit.runtime.binaries.build import require_toolchain
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import Gpu, gpu
from tcjit.runtime.cuda.driver import driver
from tcjit.support.messages import counted, format_bytes
from tcjit.tune import journal
from tcjit.tune.report.progress import format_time


def devices(as_json: bool) -> None:
    report: dict[str, Any] = {"cpu": cpu_model().name, "threads": cpu_model().processors, "gpus": [], "problems": []}
    report |= {"numba": metadata.version("numba"), "driver": None, "cuda": None}
    try:
        report["driver"] = "{}.{}".format(*driver().version)
        report["gpus"] = [_describe(gpu(ordinal)) for ordinal in range(driver().count)]
        for ordinal in range(driver().count):
            require_toolchain(gpu(ordinal))
    except DeviceError as problem:
        report["problems"].append(str(problem))
    try:
        report["cuda"] = "{}.{}".format(*toolchain.cuda_version())
    except DeviceError as problem:
        report["problems"] += [] if report["gpus"] else [str(problem)]
    if as_json:
        print(json.dumps(report, indent=1))
        return
    print(f"{report['cpu']}: {counted(report['threads'], 'thread')}, Numba {report['numba']}")
    for each in report["gpus"]:
        print(
            f"GPU {each['number']}: {each['name']}, compute capability {each['compute_capability']},"
            f" {each['multiprocessors']} multiprocessors, {format_bytes(each['memory_bytes'])}"
        )
    print(f"CUDA driver: {report['driver'] or 'none'}, CUDA tool chain: {report['cuda'] or 'none'}")
    for line in report["problems"]:
        print(line)


def _describe(device: Gpu) -> dict[str, Any]:
    return {
        "number": device.ordinal,
        "name": device.model.name,
        "compute_capability": "{}.{}".format(*device.model.compute_capability),
        "multiprocessors": device.model.processors,
        "memory_bytes": device.driver.memory_bytes(device.handle),
    }


def list_cache(as_json: bool) -> None:
    sizes = [status.st_size for _, status in cache.entries()]
    winners = [winner for path in store.files() for winner in store.winners_in(path)]
    if as_json:
        compiled, tuned = {"entries": len(sizes), "bytes": sum(sizes)}, [winner.to_data() for winner in winners]
        print(json.dumps({"path": str(cache.root()), "compiled": compiled, "tuned": tuned}, indent=1))
        return
    print(f"{cache.root()}: {format_bytes(sum(sizes))} of compiled code, {counted(len(winners), 'tuning result')}")
    for winner in winners:
        times = f"{format_time(winner.best_us)} (default {format_time(winner.default_us)})"
        print(f"  {winner.name}({', '.join(winner.problem.inputs)}) on {winner.problem.device}: {times}")


def clear_cache(keep_tuned: bool) -> None:
    paths = [path for path, _ in cache.entries()] + ([] if keep_tuned else store.files() + journal.files())
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as failure:
            raise FileError(f"cannot delete {path}: {failure.strerror}") from None
    print(f"deleted {counted(len(paths), 'file')} from {cache.root()}")
