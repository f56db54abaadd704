"""The commands' flags, and the exit status. The work is in the modules beside this one."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import tcjit
from tcjit.cli import machine, run, show, tune
from tcjit.cli.request import FlagError, Request
from tcjit.codegen.device import GPU_MODELS
from tcjit.errors import Error, PerformanceWarning, ProgramWarning, TuningWarning
from tcjit.jit.bundles.machines import CPU_MODELS
from tcjit.runtime.binaries import cache

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
cache_app = typer.Typer(no_args_is_help=True, help="See or clear compiled kernels and tuning results.")
app.add_typer(cache_app, name="cache")


class TargetFlag(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"


def _option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


File = Annotated[str, typer.Argument(metavar="FILE", help="A .tc file, a bundle, or FILE.py:NAME for a Python kernel.")]
NameFlag = Annotated[str | None, _option("--name", metavar="F", help="The function, if the file has several.")]
Sizes = Annotated[list[str] | None, _option("--size", metavar="M=128,K=64", help="The lengths to use.")]
Inputs = Annotated[
    list[str] | None,
    _option("--input", metavar="A=VALUE", help="A .npy file, a number, or random data such as half[128,64]."),
]
OptionsFile = Annotated[str | None, _option("--options", metavar="O.yaml", help="An options file, or a preset.")]
Json = Annotated[bool, _option("--json", help="Print the result as JSON.")]
Device = Annotated[str | None, _option(metavar="D", help="cpu, cuda or cuda:1. Default: GPU 0, if any.")]
Seed = Annotated[int | None, _option("--seed", metavar="N", help="For random inputs, and for the search.")]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"tcjit {tcjit.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Write tensor math in index notation, and get a fast GPU kernel."""


@app.command("tune")
def tune_command(
    file: File,
    gpus: Annotated[str | None, _option(metavar="0,1", help="The GPUs, or 'all'. Default: GPU 0, if any.")] = None,
    cpu: Annotated[bool, _option("--cpu", help="Tune for the CPU, even if there is a GPU.")] = False,
    size: Sizes = None,
    inputs: Inputs = None,
    name: NameFlag = None,
    options: OptionsFile = None,
    output: Annotated[Path | None, _option("-o", "--output", metavar="TUNED.yaml", help="Also save here.")] = None,
    budget: Annotated[float | None, _option(metavar="S", help="Seconds for each shape. Default: 60.")] = None,
    pop_size: Annotated[int | None, _option(metavar="N", help="Candidates in a generation.")] = None,
    generations: Annotated[int | None, _option(metavar="N", help="Stop after this many generations.")] = None,
    threads: Annotated[int | None, _option(metavar="N", help="Compilations at once.")] = None,
    seed: Seed = None,
    report: Annotated[Path | None, _option(metavar="R.html", help="Write a page about the run.")] = None,
    ray: Annotated[str | None, _option(metavar="ADDRESS", help="Measure on a Ray cluster, or 'auto'.")] = None,
    as_json: Json = False,
) -> None:
    """Search for the fastest schedule, and store it for later runs."""
    flags = dict(gpus=gpus, budget=budget, pop_size=pop_size, generations=generations, threads=threads, seed=seed)
    if tune.tune(Request(file, name, options, size, inputs), flags, cpu, ray, output, report, as_json):
        raise typer.Exit(130)


@app.command("run")
def run_command(
    file: File,
    size: Sizes = None,
    inputs: Inputs = None,
    name: NameFlag = None,
    options: OptionsFile = None,
    device: Device = None,
    output: Annotated[Path | None, _option("-o", "--output", metavar="OUT.npz", help="Save the results.")] = None,
    check: Annotated[bool, _option("--check", help="Compare the results with the reference evaluator.")] = False,
    seed: Seed = None,
    as_json: Json = False,
) -> None:
    """Run a program, on random data for the inputs that are not given."""
    if not run.run(Request(file, name, options, size, inputs), device, output, check, seed or 0, as_json):
        raise typer.Exit(1)


@app.command("bench")
def bench_command(
    file: File,
    size: Sizes = None,
    inputs: Inputs = None,
    name: NameFlag = None,
    options: OptionsFile = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time a program and each of its launches, and compare its rates with the device's peaks."""
    from tcjit.cli.bench import bench

    bench(Request(file, name, options, size, inputs), device, as_json)


@app.command()
def check(
    file: File,
    size: Sizes = None,
    inputs: Inputs = None,
    name: NameFlag = None,
    options: OptionsFile = None,
    as_json: Json = False,
) -> None:
    """Report a program's mistakes, and the shapes and types that it gives its tensors."""
    show.check(Request(file, name, options, size, inputs), as_json)


@app.command("show")
def show_command(
    file: File,
    size: Sizes = None,
    inputs: Inputs = None,
    name: NameFlag = None,
    options: OptionsFile = None,
    target: Annotated[TargetFlag, typer.Option(help="What to generate code for.")] = TargetFlag.CUDA,
    gpu_model: Annotated[str | None, _option(metavar="NAME", help=f"The GPU: {', '.join(GPU_MODELS)}.")] = None,
    grad: Annotated[bool, _option("--grad", help="Show the gradient instead.")] = False,
    ptx: Annotated[bool, _option("--ptx", help="Print PTX instead of Python.")] = False,
    as_json: Json = False,
) -> None:
    """Print the fusion plan, the schedules and the generated code. Needs no GPU."""
    show.show(Request(file, name, options, size, inputs), target.value, gpu_model, grad, ptx, as_json)


@app.command("export")
def export_command(
    file: File,
    output: Annotated[Path, _option("-o", "--output", metavar="NAME.tcb", help="The bundle to write.")],
    size: Sizes = None,
    inputs: Inputs = None,
    name: NameFlag = None,
    options: OptionsFile = None,
    target: Annotated[list[TargetFlag] | None, _option(help="What to compile for. Default: GPU 0, if any.")] = None,
    gpu_model: Annotated[list[str] | None, _option(metavar="NAME", help=f"GPUs: {', '.join(GPU_MODELS)}.")] = None,
    cpu_model: Annotated[list[str] | None, _option(metavar="NAME", help=f"CPUs: {', '.join(CPU_MODELS)}.")] = None,
    dynamic: Annotated[list[str] | None, _option(metavar="N=1..4096", help="The range of a size that varies.")] = None,
    grad: Annotated[bool, _option("--grad", help="Add the gradient.")] = False,
    wrt: Annotated[list[str] | None, _option(metavar="W,b", help="Add the gradient of just these inputs.")] = None,
    as_json: Json = False,
) -> None:
    """Compile ahead of time, into a file that tcjit.load runs without the tool chain."""
    from tcjit.cli.export import export

    targets = [each.value for each in target or ()]
    request = Request(file, name, options, size, inputs)
    export(request, output, targets, gpu_model or [], cpu_model or [], dynamic or [], grad, wrt or [], as_json)


@app.command()
def devices(as_json: Json = False) -> None:
    """List the hardware and the tool chain that were found."""
    machine.devices(as_json)


@cache_app.command("list")
def list_cache(as_json: Json = False) -> None:
    """List what is stored."""
    machine.list_cache(as_json)


@cache_app.command("clear")
def clear_cache(compiled: Annotated[bool, _option("--compiled", help="Keep the tuning results.")] = False) -> None:
    """Delete compiled kernels and stored tuning results."""
    machine.clear_cache(compiled)


@cache_app.command("path")
def cache_path() -> None:
    """Print the cache folder, which TCJIT_CACHE_DIR moves."""
    print(cache.root())


def _plainly(text: str, severity: str) -> None:
    """A diagnostic already says where it is and how severe."""
    print(text if f": {severity}: " in text.partition("\n")[0] else f"tcjit: {severity}: {text}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        for category in (PerformanceWarning, ProgramWarning, TuningWarning):
            warnings.simplefilter("default", category)
        warnings.showwarning = lambda message, *_, **__: _plainly(str(message), "warning")
        try:
            app(arguments, prog_name="tcjit")
        except Error as mistake:
            _plainly(str(mistake), "error")
            sys.exit(2 if isinstance(mistake, FlagError) else 1)
        except MemoryError as failure:
            _plainly(f"out of memory on the host. {failure}", "error")
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)
