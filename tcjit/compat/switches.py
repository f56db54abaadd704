"""Debug output, and the warning for whatever has no meaning here."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tcjit.errors import ArgumentError, TuningWarning
from tcjit.support.messages import warn

enabled: set[str] = set()
_has_warned: set[str] = set()


def ignore(what: str) -> None:
    if what not in _has_warned:
        _has_warned.add(what)
        warn(f"{what} has no meaning in tcjit, and is ignored", TuningWarning)


def refuse_cuda_code(what: str) -> ArgumentError:
    return ArgumentError(f"{what} is not supported: tcjit runs no hand-written CUDA C; write the kernel in TC")


def show(text: str) -> None:
    print(text, file=sys.stderr if "logtostderr" in enabled else sys.stdout)


def progress() -> bool | None:
    """For the tuner. Scripts assign SILENT on the package."""
    return True if "debug_tuner" in enabled else False if sys.modules["tcjit.compat"].SILENT else None


def _switch(name: str) -> Callable[..., None]:
    def switch(on: bool = True) -> None:
        (enabled.add if on else enabled.discard)(name)

    return switch


def _ignored(name: str) -> Callable[..., None]:
    def switch(_setting: Any = True) -> None:
        ignore(name)

    return switch


dump_cuda, dump_ptx, debug_tuner, debug_lang, logtostderr = map(
    _switch, ["dump_cuda", "dump_ptx", "debug_tuner", "debug_lang", "logtostderr"]
)
debug_halide, debug_tc_mapper, cuda_compiler, llvm_flags, nvcc_flags = map(
    _ignored, ["debug_halide", "debug_tc_mapper", "cuda_compiler", "llvm_flags", "nvcc_flags"]
)
__all__ = ["debug_lang", "debug_tuner", "dump_cuda", "dump_ptx", "logtostderr"]
__all__ += ["cuda_compiler", "debug_halide", "debug_tc_mapper", "llvm_flags", "nvcc_flags"]


def GlobalDebugInit(flags: Sequence[str]) -> None:
    for flag in [flags] if isinstance(flags, str) else flags:
        name, _, value = flag.lstrip("-").partition("=")
        if name == "dump_cuda":
            dump_cuda(value.lower() not in ("false", "0", "no"))
        elif flag.startswith("-"):  # scripts put a program name first
            ignore(f"--{name}")
