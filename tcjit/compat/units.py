"""The API of upstream's v0.1.1."""

import os
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tcjit.api.define import define, fill_constants
from tcjit.compat import caches, master, tclib
from tcjit.compat.functions import TcFunction, as_list, function_named, parse_defs
from tcjit.compat.mapping_options import Options
from tcjit.compat.switches import refuse_cuda_code
from tcjit.compat.tuner_config import RELEASE_DEFAULTS, tuner_keywords
from tcjit.errors import ArgumentError, OptionsError
from tcjit.options.options import OptionsLike, cache_file
from tcjit.runtime.arrays.tensors import requires_gradients
from tcjit.support.files import StrPath
from tcjit.tune.training import result_placeholders


class TcUnit:
    """A layer of v0.1.1. The keywords of `define` win over those of each call, and unknown ones are ignored."""

    def __init__(self, lang: str, **keywords: Any) -> None:
        self.lang, self.keywords = lang, keywords
        self._functions: dict[Hashable, TcFunction] = {}
        self._merged({})
        if "name" in keywords and (keywords.get("constants") or "{{" not in lang):
            self._passes(keywords)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        keywords = self._merged(keywords)
        passes = self._passes(keywords)
        forward, *backward = (partial(each.run, options=o) for each, o in zip(passes, _options(keywords), strict=False))
        if backward and requires_gradients(inputs):
            reorder, count = _reordering(keywords), len(inputs)
            call = master.make_autograd(
                lambda *values: forward(values),
                lambda *values: backward[0]([*values[:count], *reorder(values[count:])]),
            )
            results = as_list(call(*inputs))
            if outputs := as_list(keywords.get("outputs")):
                results = [output.copy_(result) for output, result in zip(outputs, results, strict=True)]
        else:
            results = forward(inputs, outputs=keywords.get("outputs"))
        return results[0] if len(results) == 1 else results

    def autotune(self, *inputs: Any, **keywords: Any) -> Options | list[Options]:
        keywords = self._merged(keywords)
        if keywords.get("cache") is True:
            keywords["cache"] = os.path.join(tempfile.mkdtemp(prefix="tcjit-"), "cache")
        passes, settings = self._passes(keywords), tuner_keywords(RELEASE_DEFAULTS, keywords)
        values = [each.detach() if hasattr(each, "detach") and passes[1:] else each for each in inputs]
        gradients = _reordering(keywords)(result_placeholders(passes[0].plan(values).bound)) if passes[1:] else []
        best = []
        for function, given, start, prefix in zip(
            passes, (values, [*values, *gradients]), _options(keywords), _prefixes(keywords), strict=False
        ):
            best.append(function.tune(given, start, settings))
            if prefix:
                caches.store_prefix(prefix, best[-1], function.source(given, best[-1]))
        # The options of a derived backward pass are among those of the forward one.
        return [best[0], best[-1]] if keywords.get("training") else best[0]

    def _merged(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        merged = {**keywords, **self.keywords}
        for name in ("inject_kernel", "cuda_code"):
            if merged.get(name):
                raise refuse_cuda_code(f"{name}=")
        return merged

    def _passes(self, keywords: Mapping[str, Any]) -> list[TcFunction]:
        """The forward function, and the hand-written backward one if there is one."""
        text, backward = fill_constants(self.lang, keywords.get("constants")), keywords.get("backward")
        derives = bool(keywords.get("training")) and not backward
        keys = [(text, name, derives) for name in (keywords.get("name"), *as_list(backward))]
        for key in keys:
            if key not in self._functions:
                self._functions[key] = TcFunction(define(text, name=key[1], training=derives))
        return [self._functions[key] for key in keys]


def _reordering(keywords: Mapping[str, Any]) -> Callable[[Sequence[Any]], list[Any]]:
    reorder = keywords.get("reorder_function") or list
    return lambda gradients: as_list(reorder(list(gradients)))


def _prefixes(keywords: Mapping[str, Any]) -> list[str | None]:
    if not isinstance(prefix := keywords.get("cache"), str | os.PathLike) or not (prefix := os.fspath(prefix)):
        return [None, None]
    return [prefix, prefix if os.fspath(cache_file(prefix)) == prefix else f"{prefix}_backward"]


def _options(keywords: Mapping[str, Any]) -> Iterator[OptionsLike]:
    """For the forward and the backward function. A function's own tuning applies where these ask for nothing."""
    given = as_list(keywords.get("options")) or [None]
    if len(given) > 2:
        raise OptionsError(f"options= takes one Options, or those of forward and backward, but has {len(given)}")
    for options, prefix in zip((given[0], given[-1]), _prefixes(keywords), strict=True):
        yield caches.load_prefix(prefix) if options is None and prefix else options


class TcCompilationUnit:
    def __init__(self) -> None:
        self._lang = ""
        self._handles: list[tuple[str, tclib.TcExecutor]] = []

    def define(self, lang: str) -> None:
        parse_defs(lang)
        self._lang += f"{lang}\n"

    def compile(self, name: str, inputs: Sequence[Any], options: OptionsLike = None, **keywords: Any) -> int:
        chosen = next(_options({**keywords, "options": options}))
        self._handles.append((name, tclib.compile(self._lang, name, inputs, chosen)))
        return len(self._handles) - 1

    def run(self, handle: int, name: str, inputs: Sequence[Any], outputs: Any = None, **_keywords: Any) -> list[Any]:
        if handle not in range(len(self._handles)) or self._handles[handle][0] != name:
            raise ArgumentError(f"{handle!r} is not a handle that compile gave for {name}")
        return as_list(self._handles[handle][1].run(inputs, outputs))

    def compile_and_run(self, name: str, inputs: Sequence[Any], outputs: Any = None, **keywords: Any) -> list[Any]:
        return function_named(self._lang, name).run(inputs, next(_options(keywords)), outputs)

    def manual_cuda_injection(self, *_arguments: Any, **_keywords: Any) -> None:
        raise refuse_cuda_code("manual_cuda_injection")


class TcAutotuner:
    def __init__(self, tc_lang: str, **settings: Any) -> None:
        self._unit, self._settings = TcUnit(tc_lang), settings

    def set_autotuner_parameters(self, **settings: Any) -> None:
        self._settings |= settings

    def autotune(self, *inputs: Any, **keywords: Any) -> Options | list[Options]:
        return self._unit.autotune(*inputs, **(self._settings | keywords))

    def tune_and_store(
        self, tc_name: str, inputs: Sequence[Any], mapping_options: OptionsLike, cache_file: StrPath = ""
    ) -> Options:
        best = self.autotune(
            *inputs, name=tc_name, options=mapping_options, cache=cache_file, training=False, backward=None
        )
        return best[0] if isinstance(best, list) else best

    def load(self, filename: StrPath, tc_name: str, inputs: Sequence[Any], num_candidates: int = 1) -> Any:
        function = self._unit._passes(self._settings | {"name": tc_name})[0]
        found = function.best_in(caches.load_prefix(filename), inputs)[:num_candidates]
        if num_candidates == 1 and not found:
            raise OptionsError(f"the cache {filename} has no options for {tc_name} on these inputs")
        return found[0] if num_candidates == 1 else found
