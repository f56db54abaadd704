"""Finding the function that a graph names, and names that carry their programs to another process.

A handle is a root, and then a step after each `/` that derives one function from another. A root is a name from
`jit/handles.py`, or else holds JSON, quoted so that it is plain text in any code that PyTorch generates.
"""

import json
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NoReturn
from urllib.parse import quote_plus, unquote_plus

from tcjit.errors import ArgumentError, Error
from tcjit.hooks import HOOKS
from tcjit.jit import handles
from tcjit.jit.compiler import Compiler
from tcjit.jit.comprehension import Comprehension
from tcjit.jit.derived import AnyFunction, DeferredGradient, likeliest, rederived
from tcjit.jit.function import JitFunction
from tcjit.jit.function_data import as_data, from_data
from tcjit.options.options import Options, restored
from tcjit.options.winners import Winner, merged

_PREFIX = "tcjit-program."
_VERSION = 1


@cache
def from_handle(handle: str) -> AnyFunction:
    """A graph that PyTorch loads from disk may name a gradient that this process has not derived yet."""
    origin, _, step = handle.rpartition("/")
    if origin:
        return rederived(likeliest(from_handle(origin)), step)
    if handle.startswith(_PREFIX):
        return _loaded(handle)
    function: AnyFunction | None = handles.find(handle)
    if function is None:
        raise ArgumentError(f"this graph calls the kernel {handle}, which this process has not defined; trace it again")
    return function


def portable(handle: str) -> str:
    """A handle for the same function, with its text, its options and its winners as they are now."""
    root, slash, steps = handle.partition("/")
    if root.startswith(_PREFIX):
        return handle
    own = from_handle(handle)
    data = _as_data(from_handle(root), own.compiler.winners if isinstance(own, JitFunction) else [])
    return _PREFIX + quote_plus(json.dumps({"version": _VERSION, **data}, separators=(",", ":"))) + slash + steps


def _as_data(function: AnyFunction, winners: Sequence[Winner]) -> dict[str, Any]:
    if isinstance(function, DeferredGradient):
        return {"gradient_of": portable(function.forward.handle), "wrt": function.wrt}
    options = function.compiler.select().options.updated_with(Options())
    options.tuned = merged(options.tuned, winners)
    data = {
        "function": as_data(function.parsed.function),
        "dynamic": function.parsed.dynamic_names,
        "options": [options.preset, options.to_dict()],
    }
    if function.backward_function:
        return data | {"backward": portable(function.backward_function.handle)}
    return data | {"backward_in_python": function.handle} if function.backward else data


def _loaded(handle: str) -> AnyFunction:
    try:
        data = json.loads(unquote_plus(handle.removeprefix(_PREFIX)))
        if data["version"] > _VERSION:
            raise ArgumentError("this graph was saved by a newer version of tcjit; upgrade, or export it again")
        function = _from_data(data)
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as failure:
        raise ArgumentError(f"a program in this graph is damaged ({failure!r}); export it again") from None
    function.handle = handle  # so the graphs that PyTorch makes from this one carry it too
    return function


def _from_data(data: dict[str, Any]) -> AnyFunction:
    if "gradient_of" in data:
        return DeferredGradient(from_handle(data["gradient_of"]), tuple(data["wrt"]))
    parsed = Comprehension(from_data(*data["function"]), warn=False).with_dynamic(data["dynamic"])
    backward: Any = None
    if "backward" in data:
        backward = _Backward(from_handle(data["backward"]))
    elif "backward_in_python" in data:
        original = handles.find(data["backward_in_python"])
        backward = original.backward if original else partial(_refuse_backward, parsed.function.name)
    return JitFunction(Compiler(parsed, restored(*data["options"])), HOOKS, backward=backward)


class _Backward:
    """As much of a `Kernel` as `backward=` needs."""

    def __init__(self, function: AnyFunction) -> None:
        self.__tcjit__ = function

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        return self.__tcjit__(*inputs, **keywords)


def _refuse_backward(name: str, *_: Any) -> NoReturn:
    raise ArgumentError(
        f"the backward= of {name} is a Python function, which a saved graph cannot carry: make it a Kernel,"
        " and export again"
    )
