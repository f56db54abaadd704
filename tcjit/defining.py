"""The two ways to make a Kernel."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from tcjit import comprehension
from tcjit.errors import ArgumentError
from tcjit.files import StrPath, read_text
from tcjit.kernel import Kernel
from tcjit.options.options import OptionsLike


@overload
def define(
    function_or_source: Callable[..., Any] | str,
    *,
    name: str | None = None,
    options: OptionsLike = None,
    results: Sequence[str] | str | None = None,
    dynamic: Sequence[str] | str | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Kernel: ...


@overload
def define(
    *,
    name: str | None = None,
    options: OptionsLike = None,
    results: Sequence[str] | str | None = None,
    dynamic: Sequence[str] | str | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Callable[[Callable[..., Any]], Kernel]: ...


def define(
    function_or_source: Callable[..., Any] | str | None = None,
    *,
    name: str | None = None,
    options: OptionsLike = None,
    results: Sequence[str] | str | None = None,
    dynamic: Sequence[str] | str | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """A Kernel from TC text, or from a Python function whose docstring is the program.

    `name` picks one of several functions in the text. `results` names the results of the short form, which are
    otherwise the last statement's tensor. `dynamic` names the sizes, such as "N" or "x.0", that may change from call
    to call without compiling again. `constants` fills `{fields}` in the text, as `str.format` does.
    """
    if function_or_source is None:
        return functools.partial(
            define, name=name, options=options, results=results, dynamic=dynamic, constants=constants
        )
    if isinstance(function_or_source, str):
        if results is not None:
            raise ArgumentError("results= is for the short form, in a decorated function's docstring")
        return Kernel(
            comprehension.from_text(function_or_source, "<string>", name, constants).with_dynamic(dynamic), options
        )
    if not callable(function_or_source) or not hasattr(function_or_source, "__name__"):
        raise ArgumentError(f"define takes TC text or a function, not {type(function_or_source).__name__}; see tc.load")
    listed = results.replace(",", " ").split() if isinstance(results, str) else results
    kernel = Kernel(
        comprehension.from_docstring(function_or_source, name, listed, constants).with_dynamic(dynamic), options
    )
    functools.update_wrapper(kernel, function_or_source, updated=())
    return kernel


def load(
    path: StrPath, *, name: str | None = None, options: OptionsLike = None, dynamic: Sequence[str] | str | None = None
) -> Kernel:
    """A Kernel from a `.tc` file."""
    return Kernel(comprehension.from_text(read_text(path), str(path), name, None).with_dynamic(dynamic), options)
