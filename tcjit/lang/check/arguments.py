"""Checking what a call passes to a function of tensors against that function's signature."""

from collections.abc import Iterator

from tcjit.errors import TypeMismatch
from tcjit.lang import syntax
from tcjit.lang.affine import form_of
from tcjit.lang.check.clauses import Clauses
from tcjit.lang.check.expressions import ExpressionChecker, Scope, require_integer
from tcjit.lang.check.statements import WiderState
from tcjit.lang.dtypes import BY_NAME, DType, promote
from tcjit.lang.program import Rule, indices_in
from tcjit.lang.sizes import Size


def argument_rules(argument: syntax.Argument, scope: Scope) -> Iterator[Rule]:
    """Raises what does not depend on sizes. The ranks are known to agree."""
    if argument.is_result:
        yield from _result_rules(argument, scope)
        return
    value, parameter, checker = argument.value, argument.parameter, ExpressionChecker(scope)
    takes = f"'{argument.call.text}' takes {{}} for '{parameter.name.text}'"
    wanted = BY_NAME.get(parameter.type.text) if parameter.type else None
    tensor = scope.tensors.get(value.text) if isinstance(value, syntax.Name) else None
    if not tensor or not tensor.box:
        typed = checker.check(value)
        for index in (each for each in indices_in([typed.expr]) if all(each != loop.index for loop in scope.loops)):
            raise checker.indices[index].error(f"undefined variable '{index}'", "pass a tensor by name, or one value")
        if wanted and not wanted.is_float:
            require_integer(typed, value.span)
            number = form.offset.constant if (form := form_of(typed.expr)) and not form.parts else None
            if number is not None and wanted is not DType.BOOL and wanted.wrap(number) != number:
                message = f"{takes.format(wanted)}, which cannot hold {number}"
                raise value.span.error(message, f"declare '{parameter.name.text}' with a wider type", TypeMismatch)
        return
    if wanted and tensor.dtype is not wanted:
        if scope.loops and tensor.name in scope.literals and promote(tensor.dtype, wanted) is wanted:
            raise WiderState(tensor.name, wanted)
        fix = f"convert it first, or declare '{parameter.name.text}' as any"
        raise value.span.error(f"{takes.format(wanted)}, but this is {tensor.dtype}", fix, TypeMismatch)
    for dim, (written, found) in enumerate(zip(parameter.dims or (), tensor.box, strict=False)):
        length = Clauses(checker).length(written)
        message = f"{takes.format('length {}')} in dimension {dim}, but this has {{}}"
        yield Rule(
            length.distance(found.length),
            value.span,
            message,
            (length, found.length),
            "pass equal lengths",
            equates=True,
        )
        message = f"dimension {dim} of '{tensor.name}' starts at {{}}, and that of an argument has to start at 0"
        yield Rule(
            found.lo.distance(Size.of(0)), value.span, message, (found.lo,), "shift its index where it is written"
        )


def _result_rules(result: syntax.Argument, scope: Scope) -> Iterator[Rule]:
    """A tensor keeps its lengths, so a shorter result would leave old values behind it."""
    target = result.parameter.name
    boxes = scope.tensors[result.value.text].box, scope.tensors[target.text].box
    for dim, (new, old) in enumerate(zip(*boxes, strict=False)):
        message = f"'{result.call.text}' gives {{}}:{{}} in dimension {dim}, but '{target.text}' already has {{}}:{{}}"
        excess = new.lo.distance(old.lo).max(new.hi.distance(old.hi))
        yield Rule(excess, target.span, message, (new.lo, new.hi, old.lo, old.hi), "give the result a new name")
