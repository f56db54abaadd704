"""Numba's compiler for the GPU, as far as NVVM's IR."""

from typing import Any

from numba.cuda import compiler, lowering, types, utils
from numba.cuda.core import ir
from numba.cuda.core.compiler import CompilerBase
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.cuda.core.untyped_passes import FixupArgs
from numba.cuda.cudadrv import nvvm
from numba.cuda.descriptor import cuda_target
from numba.cuda.flags import CUDAFlags

from tcjit.runtime.binaries.short_passes import ShortLowering, Typer, WithoutPeepholes


def to_nvvm_ir(kernel: Any, parameters: Any, architecture: tuple[int | str, ...], launch_bounds: Any) -> list[str]:
    """The kernel's module, and those of any functions of Numba's own that it calls."""
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.compute_capability = "numpy", architecture
    typing, target = cuda_target.typing_context, cuda_target.target_context
    with global_compiler_lock, utils.numba_target_override():
        result = _Pipeline(typing, target, None, parameters, types.void, flags, {}).compile_extra(kernel)
    function = result.library.get_function(result.fndesc.llvm_func_name)
    compiler.kernel_fixup(function, debug=False)
    nvvm.set_launch_bounds(function, launch_bounds)
    return list(result.library.llvm_strs)


class _Interpreter(WithoutPeepholes, compiler.CUDABytecodeInterpreter):
    pass


class _Lower(ShortLowering, lowering.CUDALower):
    typer = Typer(cuda_target.typing_context, ir)


@register_pass(mutates_CFG=False, analysis_only=False)
class _Translate(compiler.CUDATranslateBytecode):
    _name = "tcjit_translate"

    def run_pass(self, state: Any) -> bool:
        state.func_ir = _Interpreter(state.func_id).interpret(state.bc)
        return True


@register_pass(mutates_CFG=False, analysis_only=True)
class _TypeInOneSweep(FunctionPass):
    _name = "tcjit_type_in_one_sweep"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        state.typemap, state.calltypes = _Lower.typer.types_of(state.func_ir, state.args)
        return False


@register_pass(mutates_CFG=False, analysis_only=False)
class _Lowering(compiler.BaseNativeLowering):
    _name = "tcjit_lowering"
    lowering_class = _Lower


class _Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = PassManager("tcjit")
        for each in (_Translate, FixupArgs, _TypeInOneSweep, compiler.CreateLibrary, _Lowering, compiler.CUDABackend):
            passes.add_pass(each)
        passes.finalize()
        return [passes]
