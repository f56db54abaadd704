"""The two ways to make a Kernel."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from tcjit import comprehension
from tcjit.comprehension import Comprehension
from tcjit.errors import ArgumentError
from tcjit.files import StrPath, read_text
from tcjit.kernel import Kernel, without_pins
from tcjit.lang.parser import parse_function
from tcjit.options.options import OptionsLike, as_options

Backward = str | Callable[..., Any] | None


@overload
def define(
    function_or_source: Callable[..., Any] | str,
    *,
    name: str | None = None,
    options: OptionsLike = None,
    results: Sequence[str] | str | None = None,
    dynamic: Sequence[str] | str | None = None,
    constants: Mapping[str, Any] | None = None,
    training: bool = False,
    backward: Backward = None,
) -> Kernel: ...


@overload
def define(
    *,
    name: str | None = None,
    options: OptionsLike = None,
    results: Sequence[str] | str | None = None,
    dynamic: Sequence[str] | str | None = None,
    constants: Mapping[str, Any] | None = None,
    training: bool = False,
    backward: Backward = None,
) -> Callable[[Callable[..., Any]], Kernel]: ...


def define(
    function_or_source: Callable[..., Any] | str | None = None,
    *,
    name: str | None = None,
    options: OptionsLike = None,
    results: Sequence[str] | str | None = None,
    dynamic: Sequence[str] | str | None = None,
    constants: Mapping[str, Any] | None = None,
    training: bool = False,
    backward: Backward = None,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """A Kernel from TC text, or from a Python function whose docstring is the program.

    `name` picks one of several functions in the text. `results` names the results of the short form, which are
    otherwise the last statement's tensor. `dynamic` names the sizes, such as "N" or "x.0", that may change from call
    to call without compiling again. `constants` fills `{fields}` in the text, as `str.format` does.

    `backward` replaces the derived gradient under autograd: it is a callable, or the name of another function in the
    text. With `training`, `autotune` always tunes the backward kernel too.
    """
    if function_or_source is None:
        keywords = dict(name=name, options=options, results=results, dynamic=dynamic, constants=constants)
        return functools.partial(define, **keywords, training=training, backward=backward)
    if isinstance(function_or_source, str):
        if results is not None:
            raise ArgumentError("results= is for the short form, in a decorated function's docstring")
        parsed = comprehension.from_text(function_or_source, "<string>", name, constants)
        return _kernel(parsed.with_dynamic(dynamic), options, training, backward)
    if not callable(function_or_source) or not hasattr(function_or_source, "__name__"):
        raise ArgumentError(f"define takes TC text or a function, not {type(function_or_source).__name__}; see tc.load")
    listed = results.replace(",", " ").split() if isinstance(results, str) else results
    parsed = comprehension.from_docstring(function_or_source, name, listed, constants)
    kernel = _kernel(parsed.with_dynamic(dynamic), options, training, backward)
    functools.update_wrapper(kernel, function_or_source, updated=())
    return kernel


def load(
    path: StrPath,
    *,
    name: str | None = None,
    options: OptionsLike = None,
    dynamic: Sequence[str] | str | None = None,
    training: bool = False,
    backward: Backward = None,
) -> Kernel:
    """A Kernel from a `.tc` file."""
    parsed = comprehension.from_text(read_text(path), str(path), name, None)
    return _kernel(parsed.with_dynamic(dynamic), options, training, backward)


def _kernel(parsed: Comprehension, options: OptionsLike, training: bool, backward: Backward) -> Kernel:
    if isinstance(backward, str):
        if parsed.function.short_form:
            raise ArgumentError(f"backward='{backward}' names a function, and the short form has none; pass a Kernel")
        sibling = Comprehension(parse_function(parsed.function.span.source, backward))
        shared = [name for name in parsed.dynamic_names if name in sibling.program(None).size_names]
        backward = Kernel(sibling.with_dynamic(shared), without_pins(as_options(options)))
    elif backward is not None and not callable(backward):
        raise ArgumentError(f"backward= takes a function's name, a Kernel or a callable, not {type(backward).__name__}")
    return Kernel(parsed, options, bool(training), backward)
