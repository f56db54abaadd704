"""The Kernel class: a program that can be called, tuned and inspected."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tcjit.errors import ArgumentError, Error
from tcjit.hooks import HOOKS
from tcjit.jit.compiler import Compiler, target_model
from tcjit.jit.comprehension import Comprehension, as_given, host_values, program_text
from tcjit.jit.derived import AnyFunction, concrete, gradient_of, likeliest
from tcjit.jit.function import JitFunction
from tcjit.jit.function_data import as_data, from_data
from tcjit.lang.reference import evaluator
from tcjit.options.options import Options, OptionsLike, restored
from tcjit.options.winners import Winner
from tcjit.runtime.arrays.tensors import is_compiling
from tcjit.runtime.call import fast_path
from tcjit.runtime.call.arguments import read_argument
from tcjit.runtime.call.fast_path_sizes import WarmCalls
from tcjit.support.files import StrPath

if TYPE_CHECKING:
    from tcjit.tune.report.benchmark import Benchmark


class Kernel:
    """Made by `tcjit.define` and `tcjit.load`. It compiles once for each set of sizes, layouts and device."""

    def __init__(self, function: AnyFunction, origin: tuple["Kernel", tuple[str, ...]] | None = None) -> None:
        """`origin` is the kernel and the inputs that it is the gradient for."""
        self.__tcjit__ = function  # what the rest of tcjit works with
        self._origin, self._gradients = origin, dict[object, Kernel]()
        self._warm = function.compiler.warm if isinstance(function, JitFunction) else WarmCalls()

    @property
    def name(self) -> str:
        return self.__tcjit__.name

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        """Runs the program. Gives one result bare, and several as a tuple.

        Inputs may be given by name. The other keywords are:

        - `out` (or `outputs`): an array for each result, to be filled wherever it lives.
        - `options`: Options, a YAML file, a dict or a preset name.
        - `device`: "cpu", "cuda", "cuda:1" or a GPU's number. Otherwise the call runs where its inputs are.
        - `cache`: the prefix that `autotune` was given.
        """
        if not keywords and not is_compiling() and not (calls := self._warm).is_under_mode():
            key, values = fast_path.signature(inputs)
            if (repeat := calls.by_key.get(key)) and (results := repeat(values, inputs)):
                return results[0] if len(results) == 1 else tuple(results)
        return self.__tcjit__(*inputs, **keywords)

    def autotune(
        self,
        /,
        *inputs: Any,
        options: OptionsLike = None,
        cache: StrPath | bool | None = None,
        progress: bool | None = None,
        **keywords: Any,
    ) -> Options:
        """Searches for the fastest schedules, which later calls then use, and returns them.

        Inputs are arrays on any device, or shape tuples. They are never written. The tuner's keywords are:

        - `gpus`: "0,1", a list or "all". Otherwise the inputs' GPU, or the CPU for host arrays.
        - `budget`: wall-clock seconds; 60 unless `generations` is given.
        - `pop_size`, `generations`, `crossover_rate`, `mutation_rate`, `number_elites`, `seed`: the search.
        - `threads`: how many compilations run at once.
        - `report`: an HTML page to write.
        - `ray`: the address of a cluster to tune on.

        `cache` is the prefix of a YAML file to save to. `progress` is on by default only in a terminal.
        If inputs require gradients, or the kernel was defined for `training`, the backward kernel is tuned too.
        """
        from tcjit.tune.training import autotune_for_training

        function = concrete(self.__tcjit__, inputs, keywords)
        return autotune_for_training(function, inputs, options, cache, progress, keywords)

    def benchmark(
        self,
        /,
        *inputs: Any,
        against: Callable[..., Any] | None = None,
        options: OptionsLike = None,
        device: Any = None,
        **named: Any,
    ) -> "Benchmark":
        """Times the kernel where a call on these inputs would run. The result prints as a report.

        Inputs are arrays, or shape tuples for random data. They are never written. `against` is a function of the same
        inputs, which must agree with the kernel, and is timed beside it.
        """
        from tcjit.tune.benchmark import benchmark

        function = concrete(self.__tcjit__, inputs, named)
        keywords = {key: value for key, value in (("options", options), ("device", device)) if value is not None}
        rivals = None if against is None else (partial(self, **keywords), against)
        return benchmark(function, function.parsed.in_order(inputs, named), options, device, rivals)

    def grad(self, *wrt: str) -> "Kernel":
        """The kernel that gives the gradients of the named inputs; by default, of all that are floating-point.

        It takes this kernel's inputs, and then the gradient of each result.
        """
        gradient = Kernel(function := gradient_of(self.__tcjit__, wrt), (self, wrt))
        return self._gradients.setdefault(function, gradient) if isinstance(function, JitFunction) else gradient

    def source(
        self,
        /,
        *inputs: Any,
        target: str | None = None,
        options: OptionsLike = None,
        gpu_model: Any = None,
        **named: Any,
    ) -> str:
        """The generated Python for "cuda" or "cpu"; by default, for where the inputs are. It needs no GPU.

        `gpu_model`, such as "RTX 4090", is the GPU to plan for in place of this machine's.
        """
        given = named if isinstance(gpu_model, str | None) else named | {"gpu_model": gpu_model}
        compiler = concrete(self.__tcjit__, inputs, given).compiler
        if "gpu_model" in compiler.parsed.unfilled(inputs) and "gpu_model" in given:
            named, gpu_model = given, None
        described = compiler.parsed.describe(compiler.parsed.in_order(inputs, named))
        device = target_model(target, described, gpu_model)
        lowered = compiler.lower(*compiler.specialise(described, device), compiler.select(options))
        return "\n\n".join(job.source for job in lowered.jobs)

    def export(
        self,
        path: StrPath,
        /,
        *inputs: Any,
        target: str | Sequence[str] | None = None,
        gpu_model: str | Sequence[str] | None = None,
        cpu_model: str | Sequence[str] | None = None,
        dynamic: Mapping[str, tuple[int, int]] | None = None,
        grad: bool | str | Sequence[str] = False,
        also: Sequence[Sequence[Any]] = (),
        options: OptionsLike = None,
    ) -> None:
        """Writes a bundle, from which `tcjit.load` gives a kernel that runs without the tool chain.

        Inputs are arrays or shape tuples, in order, and `also` lists the inputs of further calls.

        - `target`, `gpu_model`, `cpu_model`: one name or several. By default, the code is for where the inputs are.
        - `dynamic`: the least and the greatest value of some sizes, as in `{"N": (1, 4096)}`.
        - `grad`: adds the gradient, of all inputs or of the named ones.
        """
        from tcjit.jit.exporting import destinations, export

        function = concrete(self.__tcjit__, inputs, {})
        if not isinstance(also, list | tuple) or not all(isinstance(each, list | tuple) for each in also):
            raise ArgumentError("also= takes a list of calls, each of which is a list of inputs")
        calls = [function.parsed.describe(function.parsed.in_order(each, {})) for each in (inputs, *also)]
        export(function, path, calls, destinations(target, gpu_model, cpu_model, calls[0]), options, dynamic, grad)

    def reference(self, /, *inputs: Any, **named: Any) -> Any:
        """The results as NumPy arrays, from a slow evaluator that shares nothing with code generation."""
        parsed = concrete(self.__tcjit__, inputs, named).parsed
        arguments = list(map(read_argument, parsed.inputs, parsed.in_order(inputs, named)))
        bound = parsed.bind(arguments)
        found = evaluator.evaluate(bound, host_values(bound, arguments, bound.program.inputs))
        results = tuple(as_given(bound, name, values) for name, values in found.items())
        return results[0] if len(results) == 1 else results

    def __str__(self) -> str:
        try:
            return program_text(likeliest(self.__tcjit__).parsed.function)
        except Error:  # a short form that does not take float32 data
            return f"# {self.name} is derived at its first call, for the types of its arguments"

    def __repr__(self) -> str:
        inputs = f"({', '.join(self.__tcjit__.parsed.inputs)})" if isinstance(self.__tcjit__, JitFunction) else ""
        return f"<tcjit.Kernel {self.name}{inputs}>"

    def __reduce__(self) -> Any:
        """Only text and plain data, so that a pickle names nothing but the `_load` functions below."""
        own = self.__tcjit__
        winners = [each.to_data() for each in own.compiler.winners] if isinstance(own, JitFunction) else []
        if self._origin or not isinstance(own, JitFunction):
            return _load_gradient, (*(self._origin or ()), winners)
        function, options = own.parsed.function, own.compiler.options
        state = own.parsed.defaults, (options.preset, options.to_dict()), winners, own.parsed.dynamic_names
        plain = (*as_data(function), *state, own.training)
        if not (shipped := own.compiler.shipped):
            return _load, (*plain, own.backward)
        from tcjit.jit.loading import missing_backward

        return _load_shipped, (
            plain,
            None if own.backward is missing_backward else own.backward,
            shipped.path,
            shipped.data,
        )


def make_kernel(
    parsed: Comprehension, options: OptionsLike = None, training: bool = False, backward: Any = None
) -> Kernel:
    return Kernel(JitFunction(Compiler(parsed, options), HOOKS, training, backward))


def _load(source: Any, name: str, short_form: Any, defaults: Any, options: Any, winners: Any, *rest: Any) -> Kernel:
    function = from_data(source, name, short_form)
    return _unpickle(function, defaults, restored(*options), list(map(Winner.from_data, winners)), *rest)


def _load_shipped(plain: Sequence[Any], backward: Any, path: str, data: bytes) -> Kernel:
    from tcjit.jit.bundles.manifest import loads
    from tcjit.jit.loading import attach, backward_for

    bundle = loads(data, path)
    kernel = _load(*plain, backward_for(bundle, backward))
    attach(likeliest(kernel.__tcjit__), bundle, path, data)
    return kernel


def _load_gradient(forward: Kernel, wrt: Sequence[str], winners: Sequence[Any]) -> Kernel:
    gradient = forward.grad(*wrt)
    if winners:
        likeliest(gradient.__tcjit__).compiler.adopt(list(map(Winner.from_data, winners)))
    return gradient


def _unpickle(function: Any, defaults: Any, options: Options, winners: Any, dynamic: Any = (), *rest: Any) -> Kernel:
    """The pickles of release 0.1.0 name this function."""
    kernel = make_kernel(Comprehension(function, defaults, warn=False).with_dynamic(dynamic), options, *rest)
    likeliest(kernel.__tcjit__).compiler.adopt(winners)
    return kernel
