"""Calls of functions of values, such as `def swish(v) = v * sigmoid(v)`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcjit.lang import limits, syntax
from tcjit.lang.builtins import CONSTANTS, is_built_in
from tcjit.lang.dtypes import BY_NAME
from tcjit.lang.source import Span
from tcjit.support.graph import fold, walk
from tcjit.support.messages import suggest

Callers = tuple[syntax.Definition, ...]  # whose calls are being expanded, the outermost first


def enter(callee: syntax.Definition, call: syntax.Expr, parameters: Sequence[str], callers: Callers) -> Callers:
    """Refuses a call that cannot be expanded."""
    if any(each is callee for each in callers):
        cycle = callers[[each is callee for each in callers].index(True) :]
        message = f"'{call.text}' calls itself" + "".join(f", through '{each.name}'" for each in cycle[1:])
        raise call.span.error(message, "functions are written out where they are called: repeat with a 'for' loop")
    limits.check_call_depth(len(callers), call.span)
    syntax.require_arguments(call, parameters)
    return *callers, callee


class ValueExpander:
    """An argument that a function uses twice stays one node, and so is computed once."""

    def __init__(self) -> None:
        self._nodes = 0

    def expanded(self, root: syntax.Expr, callees: Mapping[str, syntax.Definition], callers: Callers) -> syntax.Expr:
        def visit(node: syntax.Expr, operands: list[syntax.Expr]) -> syntax.Expr:
            node = node if tuple(operands) == node.operands else replace(node, operands=tuple(operands))
            return self._called(node, callees, callers) if type(node) is syntax.Call else node

        return fold(root, visit) if callees else root

    def _called(self, call: syntax.Expr, callees: Mapping[str, syntax.Definition], callers: Callers) -> syntax.Expr:
        callee = callees.get(call.text)
        if isinstance(callee, syntax.Function) and not is_built_in(call.text):
            statement = f"p = {call.text}({', '.join(each.name.text for each in callee.inputs)})"
            message = f"'{call.text}' is a function of whole tensors, so its call is a statement of its own"
            raise call.span.error(message, f"write '{statement}' with no subscripts, and then read p")
        if not isinstance(callee, syntax.ValueFunction):
            return call
        names = [each.text for each in callee.parameters]
        callers, arguments = enter(callee, call, names, callers), dict(zip(names, call.operands, strict=True))
        self._nodes += sum(1 for _ in walk([callee.value]))
        limits.check_expanded_nodes(self._nodes, call.span)

        def visit(node: syntax.Expr, operands: list[syntax.Expr]) -> syntax.Expr:
            node = replace(node, span=node.span.called_at(call.span), operands=tuple(operands))
            if isinstance(node, syntax.Name) and node.text in arguments:
                return arguments[node.text]
            if isinstance(node, syntax.Call) and node.text in callee.callees:
                return self._called(node, callee.callees, callers)
            return _own(node, callee)

        return fold(callee.value, visit)


def _own(node: syntax.Expr, function: syntax.ValueFunction) -> syntax.Expr:
    """A name that is no parameter means what the language says, whatever the caller calls its tensors."""
    name, parameters = node.text.partition(".")[0], [each.text for each in function.parameters]
    if isinstance(node, syntax.Number | syntax.Operator) or (isinstance(node, syntax.Name) and name in BY_NAME):
        return node
    if isinstance(node, syntax.Name) and name in CONSTANTS:
        return constant(name, node.span)
    if isinstance(node, syntax.Call) and is_built_in(name) and name not in parameters:
        return syntax.BuiltIn(node.span, node.text, node.operands)
    if name in parameters:
        message = f"'{name}' is one value, with no subscripts, lengths or dtype"
        raise node.span.error(message, f"write '{name}' alone, or make '{function.name}' a function of tensors")
    fix = suggest(name, [*parameters, *function.siblings]) or f"add '{name}' to its parameters"
    raise node.span.error(f"undefined variable '{node.text}' in '{function.name}'", fix)


def constant(name: str, span: Span) -> syntax.Expr:
    return syntax.Number(span, repr(CONSTANTS[name]))
