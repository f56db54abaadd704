"""From a bundle to a function that runs its code."""

from typing import Any

from tcjit.errors import ArgumentError
from tcjit.jit.bundles.manifest import Bundle
from tcjit.jit.bundles.shipped import Gradient, Shipped
from tcjit.jit.comprehension import Comprehension
from tcjit.jit.derived import derive
from tcjit.jit.function import JitFunction
from tcjit.jit.function_data import from_data
from tcjit.lang.gradient import differentiable


def comprehension_of(bundle: Bundle) -> Comprehension:
    return Comprehension(from_data(*bundle.function), bundle.defaults, warn=False).with_dynamic(bundle.dynamic)


def attach(function: JitFunction, bundle: Bundle, path: str, data: bytes) -> None:
    """Gives the function and its gradients their builds. `data` is the file's."""
    function.compiler.shipped = shipped = Shipped(path, data, bundle.options)
    for entry in bundle.entries:
        compiler = function.compiler
        if entry.wrt:
            program = function.parsed.program(entry.types)
            gradient = Gradient(entry.wrt, entry.of or differentiable(program, program.results))
            shipped.gradients.setdefault(entry.types, set()).add(gradient)
            compiler = derive(function, entry.types, *gradient).compiler
        assert compiler.shipped
        compiler.shipped.builds.append((compiler.parsed.declared or compiler.parsed.program(entry.types), entry.build))


def backward_for(bundle: Bundle, given: Any) -> Any:
    return missing_backward if given is None and bundle.has_own_backward else given


def missing_backward(*_: Any) -> Any:
    """Stands in for a backward function that a bundle could not hold, since the derived gradient may differ."""
    raise ArgumentError("this bundle's kernel was defined with its own backward=, so pass that to tc.load too")
