"""One TC function, as both of upstream's APIs run and tune it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tcjit.api.define import define
from tcjit.codegen.planner.plan import Plan
from tcjit.compat import hints, switches
from tcjit.compat.mapping_options import Options
from tcjit.jit.compiler import target_model
from tcjit.jit.comprehension import Described, Placeholder
from tcjit.jit.derived import likeliest
from tcjit.kernel import Kernel
from tcjit.lang.parser import parse_functions
from tcjit.lang.source import Source
from tcjit.options import options as core
from tcjit.options.winners import Winner
from tcjit.runtime.arrays.tensors import requires_gradients
from tcjit.runtime.arrays.view import View
from tcjit.runtime.cuda.device import gpu_count


def parse_defs(tc: str) -> list[str]:
    return list(parse_functions(Source(tc, "<string>")))


def as_list(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def signature(inputs: Sequence[Any]) -> Hashable:
    """What upstream compiles once for."""
    return tuple((getattr(x, "shape", ()), str(getattr(x, "dtype", "")), str(getattr(x, "device", ""))) for x in inputs)


@lru_cache(maxsize=256)
def function_named(tc: str, name: str) -> "TcFunction":
    return TcFunction(define(tc, name=name))


class TcFunction:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.compiler = kernel, likeliest(kernel.__tcjit__).compiler
        self._followed: dict[Hashable, core.Options] = {}
        self._dumped: set[Hashable] = set()

    def run(self, inputs: Sequence[Any], options: core.OptionsLike = None, outputs: Any = None) -> list[Any]:
        outputs, chosen = as_list(outputs), self.resolve(inputs, options)
        self._dump(inputs, chosen)
        keywords: dict[str, Any] = {"options": chosen} if chosen else {}
        if outputs and requires_gradients([*inputs, *outputs]):
            results = as_list(self.kernel(*inputs, **keywords))
            return [output.copy_(result) for output, result in zip(outputs, results, strict=True)]
        return as_list(self.kernel(*inputs, **keywords, **({"out": outputs} if outputs else {})))

    def compile(self, inputs: Sequence[Any], options: core.OptionsLike) -> None:
        described, chosen = self._describe(inputs), self.resolve(inputs, options)
        self._dump(inputs, chosen)
        plan, ordinals = self.plan(inputs, chosen), [each.gpu for each in described if isinstance(each, View)]
        ordinal = next((each for each in ordinals if each is not None), 0) if plan.device.is_gpu else None
        self.compiler.executable(plan.bound, plan.variant, ordinal, self.compiler.select(chosen))

    def plan(self, inputs: Sequence[Any], options: core.OptionsLike = None) -> Plan:
        """Upstream fills shape tuples with data on the GPU."""
        described = self._describe(inputs)
        target = "cuda" if _are_shapes(described) and gpu_count() else None
        return self.compiler.plan(described, target_model(target, described), self.compiler.select(options)).plan

    def resolve(self, inputs: Sequence[Any], options: core.OptionsLike) -> core.Options | None:
        """tcjit's own options, with any hints as a winner for these inputs. None if they ask for nothing."""
        given = core.as_options(options)
        if not (wishes := getattr(given, "hints", None)):
            return given if given.preset == "default" or given.tuned or given.schedule or given.precision else None
        key = signature(inputs), tuple(x for x in inputs if isinstance(x, int | tuple)), given.key, repr(wishes)
        if key not in self._followed:
            plan, selection = self.plan(inputs, given), self.compiler.select(given)
            choice, followed = hints.follow(wishes, plan, selection.tuned_choice(plan)), core.Options()
            names = selection.function.identity[1]
            followed.tuned = [Winner(selection.problem(plan), self.kernel.name, names, choice, 0, 0)]
            self._followed[key] = given.updated_with(followed)
        return self._followed[key]

    def tune(self, inputs: Sequence[Any], start: core.OptionsLike, settings: Mapping[str, Any]) -> Options:
        on_gpu = {"gpus": "0"} if _are_shapes(self._describe(inputs)) and gpu_count() else {}
        options, settings = self.resolve(inputs, start), on_gpu | dict(settings)
        return Options.of(self.kernel.autotune(*inputs, options=options, progress=switches.progress(), **settings))

    def best_in(self, stored: core.Options, inputs: Sequence[Any]) -> list[Options]:
        """The winners among `stored` for these inputs: this device's first, and then the fastest."""
        wanted = self.compiler.select(stored).problem(self.plan(inputs))
        alike = [each for each in stored.tuned if replace(each.problem, device=wanted.device) == wanted]
        found = []
        for winner in sorted(alike, key=lambda each: (each.problem != wanted, each.best_us)):
            found.append(options := Options(None))
            options.precision, options.tuned = dict(stored.precision), [winner]
        return found

    def source(self, inputs: Sequence[Any], options: core.OptionsLike) -> str:
        return self.kernel.source(*inputs, target=self.plan(inputs).device.target, options=options)

    def _describe(self, inputs: Sequence[Any]) -> list[Described]:
        parsed = self.compiler.parsed
        return parsed.describe(parsed.in_order(inputs, {}))

    def _dump(self, inputs: Sequence[Any], options: core.Options | None) -> None:
        wanted = switches.enabled & {"debug_lang", "dump_cuda", "dump_ptx"}
        if not wanted:
            return
        if (key := (signature(inputs), options.key if options else None, frozenset(wanted))) in self._dumped:
            return
        self._dumped.add(key)
        if "debug_lang" in wanted:
            bound = self.plan(inputs).bound
            types = (f"# {each}: {bound.describe(each)}" for each in bound.program.tensors)
            switches.show("\n".join([str(self.kernel), *types]))
        if "dump_cuda" in wanted:
            switches.show(self.source(inputs, options))
        if "dump_ptx" in wanted:
            switches.show(self._ptx(inputs, options))

    def _ptx(self, inputs: Sequence[Any], options: core.Options | None) -> str:
        from tcjit.runtime.binaries import toolchain  # it imports Numba

        described, selection = self._describe(inputs), self.compiler.select(options)
        lowered = self.compiler.lower(*self.compiler.specialise(described, target_model("cuda", described)), selection)
        return "\n".join(map(toolchain.to_ptx, lowered.jobs))


def _are_shapes(inputs: Sequence[Described]) -> bool:
    return any(isinstance(each, Placeholder) for each in inputs) and not any(isinstance(each, View) for each in inputs)
