"""Numba's passes, cut down to what generated source needs on either target.

That source has only numbers, pointers, primitives, `for` and `if`, and a name keeps its type, except that a loop's
counter may next stand for a vector of lane numbers. So one sweep types it, and nothing is left to inline, rewrite or
free. That takes a sixth of the time of all the passes.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from numba import types
from numba.core import cgutils

from tcjit.codegen.primitives.lanes import Vector

_APPLICATIONS = frozenset(("binop", "inplace_binop", "unary", "getitem", "call"))


class WithoutPeepholes:
    """Mixed into a bytecode interpreter. They are for containers, keywords and `with`."""

    def post_process(self, _peepholes: Any, function: Any) -> Any:
        return function


class Typer:
    """Types functions for one target. Numba and numba-cuda each have their own module of `ir` nodes."""

    def __init__(self, context: Any, ir: Any) -> None:
        self._context, self.ir = context, ir
        # Numba tries dozens of templates for one operator.
        self._operator_signature, self._call_signature = cache(self._signature), cache(self._signature)
        self._type_of = lru_cache(maxsize=1 << 12, typed=True)(context.resolve_value_type_prefer_literal)
        # A signature can only be lowered through the very type that resolved it, and Numba makes more as it loads.
        self._operator_type = cache(self._type_of)

    def types_of(self, function: Any, arguments: Sequence[Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
        """The last type of each variable; and the type of each assignment and signature of each application."""
        self._call_signature.cache_clear()  # a primitive is lowered for the target that typed it last
        typemap = {f"arg.{name}": each for name, each in zip(function.arg_names, arguments, strict=True)}
        calltypes: dict[Any, Any] = {}
        for _, block in sorted(function.blocks.items()):
            for statement in block.body:
                if isinstance(statement, self.ir.SetItem):
                    self._type(statement, typemap, calltypes)
                elif isinstance(statement, self.ir.Assign):
                    name, found = statement.target.name, self._type(statement.value, typemap, calltypes)
                    found = found if statement.target.is_temp else types.unliteral(found)
                    known = typemap.get(name, found)
                    assert known == found or Vector in (type(known), type(found)), f"{name} changes its type"
                    typemap[name] = calltypes[statement] = found
        return typemap, calltypes

    def as_call(self, node: Any, typemap: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The function that a store or an expression applies, and the variables that it is given."""
        if isinstance(node, self.ir.SetItem):
            return self._operator_type(operator.setitem), [node.target, node.index, node.value]
        match node.op:
            case "call":
                return typemap[node.func.name], node.args
            case "binop":
                return self._operator_type(node.fn), [node.lhs, node.rhs]
            case "inplace_binop":
                return self._operator_type(node.immutable_fn), [node.lhs, node.rhs]
            case "unary":
                return self._operator_type(node.fn), [node.value]
            case "getitem":
                return self._operator_type(operator.getitem), [node.value, node.index]
        return node.op, [node.value]

    def _signature(self, function: Any, *arguments: Any) -> Any:
        found = self._context.resolve_function_type(function, arguments, {})
        assert found, (function, arguments)
        return found

    def _type(self, node: Any, typemap: dict[str, Any], calltypes: dict[Any, Any]) -> Any:
        if isinstance(node, self.ir.Var):
            return typemap[node.name]
        if isinstance(node, self.ir.Arg):
            return typemap[f"arg.{node.name}"]
        if isinstance(node, (self.ir.Const, self.ir.Global)):
            return self._type_of(node.value)
        match op := getattr(node, "op", None):
            case "cast":
                return typemap[node.value.name]
            case "pair_first":
                return typemap[node.value.name].first_type
            case "pair_second":
                return typemap[node.value.name].second_type
        function, arguments = self.as_call(node, typemap)
        given = [typemap[each.name] for each in arguments]
        if op == "call":
            calltypes[node] = self._call_signature(function, *given)
        else:
            calltypes[node] = self._operator_signature(function, *map(types.unliteral, given))
        return calltypes[node].return_type


class ShortLowering:
    """Mixed into Numba's lowering, which resolves each operator again and prints each statement in case it fails."""

    typer: Typer

    def init(self: Any) -> None:
        """A loop hands its iterator on from block to block. If that went through memory, NVVM would not unroll it."""
        blocks = self.blocks.values()
        assigned = Counter(each.target.name for block in blocks for each in block.find_insts(self.typer.ir.Assign))
        self._singly_assigned_vars = {
            name
            for name, count in assigned.items()
            if (count == 1 and name.startswith("$")) or isinstance(self.typeof(name), types.IteratorType)
        }
        self._blk_local_varmap = dict[str, Any]()
        self._implementation = cache(self.context.get_function)

    def lower_block(self: Any, block: Any) -> None:
        ir = self.typer.ir
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, ir.SetItem):
                self._apply(statement)
            elif isinstance(statement, ir.Assign):
                self._assign(statement)
            else:
                self.lower_inst(statement)

    def _assign(self: Any, statement: Any) -> None:
        name, node, kind = statement.target.name, statement.value, self.fndesc.calltypes[statement]
        if isinstance(node, self.typer.ir.Expr) and node.op in _APPLICATIONS:
            value = self._apply(node)
        else:
            value = self.lower_assign(kind, statement)
        self.fndesc.typemap[name] = kind
        value = self.context.get_dummy_value() if value is None else value
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
            return
        if name not in self.varmap or self.varmap[name].type.pointee != value.type:
            self.varmap[name] = cgutils.alloca_once(self.builder, value.type, name=name)
        self.storevar(value, name)

    def _apply(self: Any, node: Any) -> Any:
        signature, (function, arguments) = self.fndesc.calltypes[node], self.typer.as_call(node, self.fndesc.typemap)
        values = [self._cast_var(each, to) for each, to in zip(arguments, signature.args, strict=True)]
        return self._implementation(function, signature)(self.builder, values)
