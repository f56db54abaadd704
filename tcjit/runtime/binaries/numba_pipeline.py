"""Numba's compiler for the GPU, cut down to what generated source needs.

That source has only numbers, pointers, primitives, `for` and `if`, and a name keeps its type. So one sweep types it,
and nothing is left to inline, rewrite or free. That takes a sixth of the time of all the passes.
"""

import operator
from collections import Counter
from functools import cache, lru_cache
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


def _signature(function: Any, *arguments: Any) -> Any:
    found = cuda_target.typing_context.resolve_function_type(function, arguments, {})
    assert found, (function, arguments)
    return found


# Numba tries dozens of templates for one operator.
_operator_signature, _call_signature = cache(_signature), cache(_signature)


@lru_cache(maxsize=1 << 12, typed=True)
def _type_of(value: Any) -> Any:
    return cuda_target.typing_context.resolve_value_type_prefer_literal(value)


# A signature can only be lowered through the very type that resolved it, and Numba makes a new one as it loads more.
_operator_type = cache(_type_of)


def _as_call(node: Any, typemap: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The function that a store or an expression applies, and the variables that it is given."""
    if isinstance(node, ir.setitem_types):
        return _operator_type(operator.setitem), [node.target, node.index, node.value]
    match node.op:
        case "call":
            return typemap[node.func.name], node.args
        case "binop":
            return _operator_type(node.fn), [node.lhs, node.rhs]
        case "inplace_binop":
            return _operator_type(node.immutable_fn), [node.lhs, node.rhs]
        case "unary":
            return _operator_type(node.fn), [node.value]
        case "getitem":
            return _operator_type(operator.getitem), [node.value, node.index]
    return node.op, [node.value]


class _Interpreter(compiler.CUDABytecodeInterpreter):
    def post_process(self, _peepholes: Any, function: Any) -> Any:
        return function  # they are for containers, keywords and `with`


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
        _call_signature.cache_clear()  # a primitive is lowered for the target that typed it last, which may be the CPU
        state.typemap = {f"arg.{name}": each for name, each in zip(state.func_ir.arg_names, state.args, strict=True)}
        state.calltypes = {}
        for _, block in sorted(state.func_ir.blocks.items()):
            for statement in block.body:
                if isinstance(statement, ir.setitem_types):
                    self._type(statement, state)
                elif isinstance(statement, ir.assign_types):
                    name, found = statement.target.name, self._type(statement.value, state)
                    found = found if statement.target.is_temp else types.unliteral(found)
                    assert state.typemap.setdefault(name, found) == found, f"{name} changes its type"
        return False

    def _type(self, node: Any, state: Any) -> Any:
        typemap = state.typemap
        if isinstance(node, ir.var_types):
            return typemap[node.name]
        if isinstance(node, ir.arg_types):
            return state.args[node.index]
        if isinstance(node, ir.const_types + ir.global_types):
            return _type_of(node.value)
        match getattr(node, "op", None):
            case "cast":
                return typemap[node.value.name]
            case "pair_first":
                return typemap[node.value.name].first_type
            case "pair_second":
                return typemap[node.value.name].second_type
        function, arguments = _as_call(node, typemap)
        given = [typemap[each.name] for each in arguments]
        if getattr(node, "op", None) == "call":
            state.calltypes[node] = _call_signature(function, *given)
        else:
            state.calltypes[node] = _operator_signature(function, *map(types.unliteral, given))
        return state.calltypes[node].return_type


class _Lower(lowering.CUDALower):
    """Numba's own would resolve each operator again, and print each statement in case it fails."""

    def init(self) -> None:
        """A loop hands its iterator on from block to block. If that went through memory, NVVM would not unroll it."""
        blocks = self.blocks.values()
        assigned = Counter(each.target.name for block in blocks for each in block.find_insts(ir.assign_types))
        self._singly_assigned_vars = {
            name
            for name, count in assigned.items()
            if isinstance(self.typeof(name), types.IteratorType) or (count == 1 and name.startswith("$"))
        }
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_block(self, block: Any) -> None:
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, ir.setitem_types):
                self._apply(statement)
            elif isinstance(statement, ir.assign_types):
                name = statement.target.name
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
            else:
                self.lower_inst(statement)

    def lower_expr(self, result_type: Any, node: Any) -> Any:
        if node.op in ("binop", "inplace_binop", "unary", "getitem", "call"):
            value = self._apply(node)
            return self.context.get_dummy_value() if value is None else value
        return super().lower_expr(result_type, node)

    def _apply(self, node: Any) -> Any:
        signature, (function, arguments) = self.fndesc.calltypes[node], _as_call(node, self.fndesc.typemap)
        values = [self._cast_var(each, to) for each, to in zip(arguments, signature.args, strict=True)]
        return self.context.get_function(function, signature)(self.builder, values)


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
