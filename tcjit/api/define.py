"""The two ways to make a Kernel."""

import ast
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

from tcjit.api import library
from tcjit.errors import ArgumentError, ProgramError
from tcjit.jit.comprehension import Comprehension
from tcjit.jit.derived import likeliest
from tcjit.kernel import Kernel, make_kernel
from tcjit.lang.parser import Outside, has_header, parse_function, parse_short_form
from tcjit.lang.source import Source
from tcjit.lang.syntax import Function
from tcjit.options.options import OptionsLike, as_options, without_pins
from tcjit.support.files import StrPath, read_text

BackwardLike = str | Callable[..., Any] | None


class _Keywords(TypedDict, total=False):
    name: str | None
    options: OptionsLike
    results: Sequence[str] | str | None
    dynamic: Sequence[str] | str | None
    constants: Mapping[str, Any] | None
    training: bool
    backward: BackwardLike


@overload
def define(function_or_source: Callable[..., Any] | str, **keywords: Unpack[_Keywords]) -> Kernel: ...
@overload
def define(**keywords: Unpack[_Keywords]) -> Callable[[Callable[..., Any]], Kernel]: ...


def define(
    function_or_source: Callable[..., Any] | str | None = None,
    *,
    name: str | None = None,
    options: OptionsLike = None,
    results: Sequence[str] | str | None = None,
    dynamic: Sequence[str] | str | None = None,
    constants: Mapping[str, Any] | None = None,
    training: bool = False,
    backward: BackwardLike = None,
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
        parsed = from_text(function_or_source, "<string>", name, constants, _kernels_of_caller())
        return _kernel(parsed.with_dynamic(dynamic), options, training, backward)
    if not callable(function_or_source) or not hasattr(function_or_source, "__name__"):
        raise ArgumentError(f"define takes TC text or a function, not {type(function_or_source).__name__}; see tc.load")
    listed = results.replace(",", " ").split() if isinstance(results, str) else results
    parsed = from_docstring(function_or_source, name, listed, constants)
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
    backward: BackwardLike = None,
) -> Kernel:
    """A Kernel from a `.tc` file, or from a bundle that `Kernel.export` wrote.

    A bundle holds machine code, so load only one that you would trust as a library.
    """
    from tcjit.jit.bundles.archive import is_bundle

    if is_bundle(path):
        return _from_bundle(path, name, options, dynamic, training, backward)
    parsed = from_text(read_text(path), str(path), name, None)
    return _kernel(parsed.with_dynamic(dynamic), options, training, backward)


def _from_bundle(
    path: StrPath, name: str | None, options: OptionsLike, dynamic: object, training: bool, backward: BackwardLike
) -> Kernel:
    from tcjit.jit import loading
    from tcjit.jit.bundles import archive, manifest

    bundle = manifest.loads(data := archive.read(path), path)
    parsed = loading.comprehension_of(bundle)
    if name not in (None, parsed.function.name):
        raise ArgumentError(f"{path} holds {parsed.function.name}, not {name}")
    if dynamic is not None:
        raise ArgumentError(f"{path} is a bundle, whose dynamic sizes are those that it was exported with")
    options = bundle.options.updated_with(as_options(options))
    kernel = _kernel(parsed, options, training, loading.backward_for(bundle, backward))
    loading.attach(likeliest(kernel.__tcjit__), bundle, str(path), data)
    return kernel


def _kernel(parsed: Comprehension, options: OptionsLike, training: bool, backward: BackwardLike) -> Kernel:
    if isinstance(backward, str):
        if parsed.function.short_form:
            raise ArgumentError(f"backward='{backward}' names a function, and the short form has none; pass a Kernel")
        sibling = Comprehension(parse_function(parsed.function.span.source, backward, parsed.function.kernels.get))
        shared = [x for x in parsed.dynamic_names if x in sibling.program(sibling.guessed_types()).size_names]
        backward = make_kernel(sibling.with_dynamic(shared), without_pins(as_options(options)))
    elif backward is not None and not callable(backward):
        raise ArgumentError(f"backward= takes a function's name, a Kernel or a callable, not {type(backward).__name__}")
    return make_kernel(parsed, options, bool(training), backward)


def from_text(
    text: str,
    filename: str,
    name: str | None,
    constants: Mapping[str, Any] | None,
    outside: Outside = library.function_named,
) -> Comprehension:
    return Comprehension(parse_function(Source(fill_constants(text, constants), filename), name, outside))


def _kernels_of_caller(also: Mapping[str, Any] | None = None) -> Outside:
    """Those that the nearest code outside this module sees. A docstring's names make no closure."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back

    def outside(name: str) -> Function | None:
        # Only on demand: before Python 3.13, `f_locals` is a copy that keeps the caller's arrays alive.
        scopes = (frame.f_locals, frame.f_globals) if frame else ()
        if isinstance(found := ChainMap(*scopes, dict(also or {})).get(name), Kernel):
            return likeliest(found.__tcjit__).parsed.function
        return library.function_named(name)

    return outside


def from_docstring(
    python: Callable[..., Any], name: str | None, results: Sequence[str] | None, constants: Mapping[str, Any] | None
) -> Comprehension:
    if not python.__doc__ or not python.__doc__.strip():
        raise ProgramError(f"{python.__name__} has no docstring to hold its program (python -OO removes them)")
    source = Source(fill_constants(python.__doc__, constants), *_docstring_place(python))
    outside = _kernels_of_caller(getattr(python, "__globals__", None))
    if has_header(source):
        if results is not None:
            raise ArgumentError("results= is for the short form; this program lists its results after '->'")
        return Comprehension(parse_function(source, name, outside))
    parameters = inspect.signature(python).parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        raise ArgumentError(f"{python.__name__}: give each input its own parameter, without * or **")
    function = parse_short_form(source, name or python.__name__, [each.name for each in parameters], results, outside)
    return Comprehension(function, {each.name: each.default for each in parameters if each.default is not each.empty})


def fill_constants(text: str, constants: Mapping[str, Any] | None) -> str:
    try:
        return text.format(**constants) if constants else text
    except (KeyError, IndexError, ValueError, AttributeError) as failure:
        fix = "give every {field} a value, and write the body's own braces as {{ and }}"
        raise ProgramError(f"cannot fill in constants= ({type(failure).__name__}: {failure}): {fix}") from None


def _docstring_place(python: Callable[..., Any]) -> tuple[str, int, tuple[str, ...]]:
    """The file, the docstring's first line in it, and the file's text from there on."""
    try:
        lines, first = inspect.getsourcelines(python)
        indented = lines[0][:1].isspace()
        tree = ast.parse("".join(["if True:\n", *lines] if indented else lines))
        definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    except (OSError, TypeError, SyntaxError, StopIteration):
        return f"<docstring of {python.__name__}>", 1, ()
    skipped = definition.body[0].lineno - 1 - indented
    return inspect.getfile(python), first + skipped, tuple(lines[skipped:])
