"""From a command's file and flags to a kernel and its inputs."""

import contextlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcjit.api.define import load
from tcjit.errors import ArgumentError, Error, FileError, OptionsError, PlacementError, ProgramError
from tcjit.jit.comprehension import Placeholder
from tcjit.jit.derived import likeliest
from tcjit.kernel import Kernel
from tcjit.lang.check.function import guessed_rank
from tcjit.lang.dtypes import BY_NAME
from tcjit.lang.program import Program
from tcjit.lang.source import Span
from tcjit.options.options import Options, as_options
from tcjit.options.values import whole_number
from tcjit.runtime.call.placement import parse_device
from tcjit.runtime.cuda.device import gpu_count
from tcjit.support.files import unreadable
from tcjit.support.host_memory import require_host_memory
from tcjit.support.messages import brief, suggest, typing_slip, with_slip


class FlagError(Error, ValueError):
    """A flag is malformed, or one that is needed is missing."""


class Request:
    """The kernel, options and inputs that a command's flags ask for."""

    def __init__(
        self,
        file: str,
        name: str | None,
        options: str | None,
        sizes: Sequence[str] | None,
        inputs: Sequence[str] | None,
    ) -> None:
        try:
            self._flag_sizes = {size: value for text in sizes or () for size, value in _parse_sizes(text).items()}
        except ValueError as problem:
            raise FlagError(f"--size: {problem}") from None
        self.kernel = _kernel(file, name)
        self.function = likeliest(self.kernel.__tcjit__)
        self.compiler, self.parsed = self.function.compiler, self.function.parsed
        self.options: Options = self.compiler.options.updated_with(as_options(options))
        self.given = dict(map(self._input, inputs or ()))
        self.declared = declared = self._declared()
        for size in self._flag_sizes:
            if not declared or size not in declared.size_names:
                known = declared.size_names if declared else []
                hint = suggest(size, known) or (f"it has {', '.join(known)}" if known else "give shapes with --input")
                raise FlagError(f"--size: {self.kernel.name} has no size '{size}'; {hint}")

    def _declared(self) -> Program | None:
        """What a header leaves open comes from --input, or else `any` is float and `...` is one dimension."""
        parsed = self.parsed
        if parsed.declared or parsed.function.short_form:
            return parsed.declared
        inputs = [self.given.get(name, (1,) * guessed_rank(parsed.function, name)) for name in parsed.inputs]
        return parsed.program(parsed.types(parsed.describe(inputs)))

    def _input(self, text: str) -> tuple[str, Any]:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or name not in self.parsed.inputs:
            hint = suggest(name, self.parsed.inputs) or f"the inputs are {', '.join(self.parsed.inputs)}"
            raise FlagError(f"--input takes NAME=FILE.npy, NAME=float[128,64] or NAME=NUMBER, not '{text}'; {hint}")
        if match := re.fullmatch(r"(\w+)\s*\[(.*)\]", value):
            try:
                shape = tuple(whole_number(length) for length in match[2].split(",") if match[2].strip())
                return name, Placeholder(shape, BY_NAME[match[1]])
            except (ValueError, KeyError):
                problem = f"--input: '{value}' is not a type and a shape, such as half[128,64]"
                raise FlagError(with_slip(problem, value)) from None
        is_size = (dtype := self.parsed.function.declared_dtypes.get(name)) and not dtype.is_float
        for number in (int, whole_number, float) if is_size else (int, float, complex):
            with contextlib.suppress(ValueError):
                return name, number(value)
        return name, _read_array(value)

    def size_sets(self) -> list[dict[str, int]]:
        """Flags win over the arrays' own lengths, those over the options file, and that over the program's comment."""
        declared, from_arrays = self.declared, dict[str, int]()
        for name, value in self.given.items() if declared else ():
            lengths = zip(declared.as_written(name).box, getattr(value, "shape", ()), strict=False)  # type: ignore[union-attr]
            from_arrays |= {str(dim.hi): length for dim, length in lengths}
            if name in declared.scalar_sizes and isinstance(value, int):  # type: ignore[union-attr]
                from_arrays[name] = value
        comment = self._comment_sizes()
        known = declared.size_names if declared else []
        for size in {size for sizes in self.options.sizes for size in sizes} - set(known):
            if hint := suggest(size, [each for each in known if all(each not in s for s in self.options.sizes)]):
                raise OptionsError(f"the options give a size '{size}', which {self.kernel.name} does not have; {hint}")
        for size, length in self._flag_sizes.items():
            if from_arrays.get(size, length) != length:
                raise FlagError(f"--size has {size}={length}, but --input has {size}={from_arrays[size]}")
        merged = [comment | sizes | from_arrays | self._flag_sizes for sizes in self.options.sizes or [{}]]
        chosen = [{size: sizes[size] for size in known if size in sizes} for sizes in merged]
        return [sizes for at, sizes in enumerate(chosen) if sizes not in chosen[:at]]

    def _comment_sizes(self) -> dict[str, int]:
        """From the `# sizes:` comments inside the function, or else from the nearest one above it or below it."""
        span = self.parsed.function.span
        comments = list(re.finditer(r"#\s*sizes\s*:([^#\n]*)", span.source.text, re.IGNORECASE))
        inside = [each for each in comments if span.start < each.start() < span.end]
        above = [each for each in comments if each.start() < span.start]
        sizes: dict[str, int] = {}
        for comment in [*above, *inside] or comments[:1]:
            try:
                sizes |= _parse_sizes(comment[1])
            except ValueError as problem:
                raise Span(span.source, *comment.span()).error(str(problem), "write '# sizes: M=1024, K=64'") from None
        return sizes

    def missing(self, sizes: Mapping[str, int]) -> list[str]:
        """The sizes that have no value, or for the short form the inputs."""
        if declared := self.declared:
            return [size for size in declared.size_names if size not in sizes and size not in self.given]
        return [name for name in self.parsed.inputs if name not in self.given and name not in self.parsed.defaults]

    def inputs(self, sizes: Mapping[str, int]) -> list[Any]:
        """Arrays and numbers where they were given, and placeholders for the rest."""
        declared, known = self.declared, self.parsed.defaults | self.given
        if missing := self.missing(sizes):
            if declared:
                example = ",".join(f"{size}=128" for size in missing)
                raise FlagError(f"no size for {', '.join(missing)}: pass --size {example}, or add a '# sizes:' comment")
            raise FlagError(f"no shape for {', '.join(missing)}: pass --input '{missing[0]}=float[128,64]' and so on")
        if not declared:
            return [known[name] for name in self.parsed.inputs]
        shapes = {
            name: tuple(dim.hi.evaluate(sizes) for dim in declared.as_written(name).box) for name in declared.inputs
        }
        known = {name: sizes[name] for name in declared.scalar_sizes if name in sizes} | known
        return [known.get(name, Placeholder(shape)) for name, shape in shapes.items()]


def chosen_gpu(device: str | None) -> int | None:
    """What --device asks for: a GPU's number, or None for the CPU."""
    try:
        return parse_device(device) if device else 0 if gpu_count() else None
    except PlacementError as problem:
        raise FlagError(f"--device: {problem}") from None


def _parse_sizes(text: str) -> dict[str, int]:
    sizes = {}
    for item in filter(None, re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text))):
        name, equals, value = item.partition("=")
        if not equals or not name.isidentifier():
            raise ValueError(with_slip(f"expected NAME=LENGTH but found {brief(item)}", text))
        if name in sizes:
            raise ValueError(f"{name} is given twice")
        try:
            sizes[name] = whole_number(value.strip("\"'"))
        except ValueError as expected:
            raise ValueError(with_slip(f"{name} must be {expected}, not {brief(value)}", value)) from None
    return sizes


def _kernel(file: str, name: str | None) -> Kernel:
    match = re.fullmatch(r"(.*\.py)(?::(\w+))?", file)
    if not match:
        return load(file, name=name)
    path, wanted = Path(match[1]), match[2] or name
    if not os.path.isfile(path):
        raise FileError(f"cannot read {path}: No such file")
    kernels = {key: value for key, value in _run_script(path).items() if isinstance(value, Kernel)}
    if wanted in kernels or (wanted is None and len(kernels) == 1):
        return kernels[wanted or next(iter(kernels))]
    raise ProgramError(f"write {path}:NAME, where NAME is one of its kernels: {', '.join(kernels) or 'it has none'}")


def _run_script(path: Path) -> dict[str, Any]:
    sys.path.insert(0, str(path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name=path.stem)
    except Error:
        raise
    except Exception as failure:
        lines = [frame.lineno for frame in traceback.extract_tb(failure.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(failure, "lineno", None) or 1
        raise ProgramError(f"{path}:{line}: error: {type(failure).__name__}: {failure}") from None


def _read_array(path: str) -> Any:
    try:
        with open(os.path.expanduser(path), "rb") as file:  # a shell leaves the ~ after A= as it is
            require_host_memory(os.fstat(file.fileno()).st_size, path)
            array = np.load(file, allow_pickle=False)
    except OSError as failure:
        raise unreadable(path, failure, typing_slip(path) if re.fullmatch(r"[\W\d]+", path) else "") from None
    except Error:
        raise
    except Exception:  # a damaged header fails in Python's tokenizer, in zipfile, or when its shape is allocated
        raise FileError(f"cannot read {path}: it is not a whole .npy file of numbers that fits in memory") from None
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"{path} is an archive; save the one array with numpy.save")
    return array
