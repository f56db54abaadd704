"""Numba's compiler for the CPU, as far as LLVM IR."""

from typing import Any

from llvmlite import ir as llvm
from numba.core import bytecode, compiler, cpu, funcdesc, interpreter, ir, lowering, registry, targetconfig, types
from numba.core.target_extension import target_override

from tcjit.runtime.binaries.numba_settings import own_settings
from tcjit.runtime.binaries.short_passes import ShortLowering, Typer, WithoutPeepholes


class _Interpreter(WithoutPeepholes, interpreter.Interpreter):
    pass


class _Lower(ShortLowering, lowering.Lower):
    typer = Typer(registry.cpu_target.typing_context, ir)


def to_llvm_ir(kernel: Any, parameters: Any, fast_math: bool, entry: str) -> str:
    """A module in which only `entry` is called from outside."""
    # Numba's calling convention has two more parameters in front, for the result and for exceptions.
    inner = _translated(kernel, parameters, fast_math)
    inner.linkage = "internal"
    signature = llvm.FunctionType(llvm.VoidType(), [each.type for each in inner.args[2:]])
    outer = llvm.Function(inner.module, signature, "blocks")
    outer.attributes.add("noinline")  # which would lose what its parameters promise
    for parameter in (each for each in outer.args if isinstance(each.type, llvm.PointerType)):
        parameter.add_attribute("noalias")  # a call never writes to memory that it also reads by another name
    builder = llvm.IRBuilder(outer.append_basic_block())
    builder.call(inner, [*(builder.alloca(each.type.pointee) for each in inner.args[:2]), *outer.args])
    builder.ret_void()
    _add_entry(outer, entry)
    return str(inner.module)


def _translated(kernel: Any, parameters: Any, fast_math: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    flags.fastmath = cpu.FastMathOptions({"arcp", "afn"} if fast_math else False)
    target = registry.cpu_target.target_context
    library = target.codegen().create_library("kernel")
    library.add_ir_module = lambda _: None  # which would optimise it
    target.refresh()  # which compiles the run time that the user's functions share
    with own_settings(), target_override("cpu"), targetconfig.ConfigStack().enter(flags):
        context, identity = compiler._make_subtarget(target, flags), bytecode.FunctionIdentity.from_function(kernel)
        function = _Interpreter(identity).interpret(bytecode.ByteCode(identity))
        typemap, calltypes = _Lower.typer.types_of(function, parameters)
        described = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            function, typemap, types.void, calltypes, context.mangler, inline=False, noalias=False, abi_tags=()
        )
        with context.push_code_library(library):
            (lowered := _Lower(context, library, described, function, {})).lower()
    return lowered.function


def _add_entry(kernel: Any, name: str) -> None:
    """All kernels are entered alike: with a structure of arguments, and the first block and the one past the last."""
    *fields, first, stop = (each.type for each in kernel.args)
    signature = llvm.FunctionType(llvm.VoidType(), [llvm.LiteralStructType(fields).as_pointer(), first, stop])
    entry = llvm.Function(kernel.module, signature, name)
    builder, (packed, *blocks) = llvm.IRBuilder(entry.append_basic_block()), entry.args
    places = (builder.gep(packed, [llvm.IntType(32)(0), llvm.IntType(32)(at)]) for at in range(len(fields)))
    builder.call(kernel, [*map(builder.load, places), *blocks])
    builder.ret_void()
