"""Running a compiled call on XLA's buffers and stream."""

from collections.abc import Sequence
from typing import Any

from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES
from tcjit.codegen.planner.variant import Variant
from tcjit.jax.subnormals import keeping_subnormals
from tcjit.jit.compiler import Compiler
from tcjit.lang.binding import Bound
from tcjit.options.options import Options
from tcjit.runtime.arrays.dlpack import address_of
from tcjit.runtime.arrays.view import Library, View, byte_strides
from tcjit.runtime.binaries.build import argument_order
from tcjit.runtime.call.arguments import Scalar
from tcjit.runtime.call.general import Executable, GeneralCall
from tcjit.runtime.cuda.driver import LEGACY_STREAM, driver
from tcjit.runtime.cuda.faults import faults
from tcjit.runtime.cuda.launch import GpuExecutable
from tcjit.runtime.recipe import Sizing


class _Xla(Library):
    frees_in_stream_order = False  # it lends no memory while it runs


class Launch:
    """A callback for `buffer_callback`, compiled for the GPU `ordinal` or else for the CPU.

    Its operands are the inputs that are not sizes. Its outputs are the results, and then the workspace if it needs one.
    All are row-major, and an updated input is aliased to its result.
    """

    def __init__(self, compiler: Compiler, bound: Bound, options: Options | None, ordinal: int | None) -> None:
        self._compiler, self._bound, self._selection = compiler, bound, compiler.select(options)
        program, self._is_gpu = bound.program, ordinal is not None
        self._variant = Variant(scalars=frozenset(program.scalar_sizes))
        self._operands = [name for name in program.inputs if name not in program.scalar_sizes]
        self._sizes = {name: bound.sizes[name] for name in program.scalar_sizes}
        self._parameters = argument_order(program, self._variant)
        self._alignments = [
            (name, WIDEST_ACCESS_BYTES if self._is_gpu else bound.dtype(name).itemsize)
            for name in (*self._operands, *program.new_results)
        ]
        self._clashes = [
            (name, other, range(1 - bound.nbytes(name), bound.nbytes(other)))
            for name in program.updated
            for other in self._operands
            if other != name
        ]
        self._by_device: dict[int, tuple[int | None, Executable, Sizing | None]] = {}
        self.workspace_bytes = self._executable(self._variant, ordinal).workspace_bytes

    def __call__(self, context: Any, outputs: Sequence[Any], *operands: Any) -> None:
        if self._is_gpu:
            self._run(outputs, operands, context.stream)
        else:
            with keeping_subnormals():
                self._run(outputs, operands, LEGACY_STREAM)

    def _run(self, outputs: Sequence[Any], operands: Sequence[Any], stream: int) -> None:
        given = dict(zip(self._operands, map(address_of, operands), strict=True))
        made = dict(zip(self._bound.program.results, map(address_of, outputs), strict=False))
        ordinal, executable, sizing = self._prepared(outputs[0], [*given.values(), *made.values()])
        if executable.workspace_bytes > self.workspace_bytes or faults.flag.value or not self._is_usual(given, made):
            self._run_in_general(given, made, ordinal, stream)
            return
        values = given | made | self._sizes
        arguments = [values[name] for name in self._parameters]
        workspace = address_of(outputs[-1]) if self.workspace_bytes else 0
        if isinstance(executable, GpuExecutable):
            executable.run(arguments, workspace, stream, sizing=sizing)
        else:
            executable.run(arguments, workspace, sizing=sizing)

    def _executable(self, variant: Variant, ordinal: int | None) -> Executable:
        return self._compiler.executable(self._bound, variant, ordinal, self._selection)

    def _prepared(self, buffer: Any, addresses: Sequence[int]) -> tuple[int | None, Executable, Sizing | None]:
        """One program of XLA's may run on any of its devices."""
        device = int(buffer.__dlpack_device__()[1]) if self._is_gpu else 0
        if device not in self._by_device:
            owners = (driver().locate(each)[0] for each in addresses if each)
            ordinal = next((each for each in owners if each is not None), device) if self._is_gpu else None
            executable, (_, sizes) = self._executable(self._variant, ordinal), self._variant.in_bucket(self._bound)
            self._by_device[device] = ordinal, executable, executable.recipe.sizing(sizes) if sizes else None
        return self._by_device[device]

    def _is_usual(self, given: dict[str, int], made: dict[str, int]) -> bool:
        """Whether the buffers are aligned, and each update is in place and overlaps no other input."""
        addresses = given | made
        return not (
            any(addresses[name] % alignment for name, alignment in self._alignments)
            or any(given[name] != made[name] for name in self._bound.program.updated)
            or any(made[name] - given[other] in distances for name, other, distances in self._clashes)
        )

    def _run_in_general(self, given: dict[str, int], made: dict[str, int], ordinal: int | None, stream: int) -> None:
        """It copies what it has to, and raises a bad index that an earlier kernel met."""
        bound, library = self._bound, _Xla()

        def view(name: str, address: int) -> View:
            shape, dtype = bound.array_type(name)
            return View(address, shape, byte_strides(shape, dtype), dtype, ordinal, stream, library, None)

        outputs = {name: view(name, address) for name, address in made.items()}
        inputs = {name: outputs[name] if made.get(name) == at else view(name, at) for name, at in given.items()}
        arguments = [inputs.get(name) or Scalar(self._sizes[name]) for name in bound.program.inputs]
        call = GeneralCall(bound, arguments, list(outputs.values()), ordinal)
        call.run(lambda variant: self._executable(variant, ordinal))
