"""Syntax tree to checked program."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from tcjit.errors import Error, ProgramError, TypeMismatch
from tcjit.lang import syntax
from tcjit.lang.builtins import CONSTANTS, is_built_in
from tcjit.lang.check.arguments import argument_rules
from tcjit.lang.check.expressions import ExpressionChecker, Scope
from tcjit.lang.check.loops import check_in_loops, check_loop
from tcjit.lang.check.statements import StatementChecker, WiderState
from tcjit.lang.check.suspects import negative_subscripts, suspects
from tcjit.lang.check.widening import with_wide_temporaries
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.expansion.calls import written_out
from tcjit.lang.habits.helps import with_habit_help
from tcjit.lang.habits.scene import Known
from tcjit.lang.program import Loop, Program, Rule, SizeValue, Statement, Tensor, indices_in, reads_in
from tcjit.lang.sizes import Range, Size
from tcjit.lang.source import mistake_in
from tcjit.support.graph import walk
from tcjit.support.messages import suggest


@dataclass(frozen=True)
class InputType:
    """What the short form learns from an argument. A Python number promotes as a literal does."""

    dtype: DType
    rank: int
    is_number: bool = False


def check(function: syntax.Function, types: Sequence[InputType] | None = None, warn: bool = True) -> Program:
    """Raises at the first mistake. Only a generic function takes `types`."""
    try:
        return _check(function, types, warn)
    except ProgramError as error:
        raise _with_help(error, function, types or ()) from None


def _with_help(error: ProgramError, root: syntax.Function, types: Sequence[InputType]) -> Error:
    """The mistake may be in the text of something that `root` calls."""
    if not (mistake := mistake_in(error)):
        return error
    owner, waiting, seen = root, [root], {id(root)}
    while waiting and (owner := waiting.pop()).span.source is not mistake.span.source:
        waiting += [x for x in owner.siblings.values() if isinstance(x, syntax.Function) and id(x) not in seen]
        seen.update(map(id, waiting))
    inputs = [each.name.text for each in owner.inputs]
    given = zip(inputs, () if mistake.span.caller else types, strict=False)
    tensors = {name: (each.rank, each.dtype) for name, each in given}
    return with_habit_help(error, Known(inputs if owner.short_form else None, tensors, owner.siblings.keys()))


def _check(function: syntax.Function, types: Sequence[InputType] | None, warn: bool) -> Program:
    ranks = [each.rank for each in types] if types else [len(each.dims or ()) for each in function.inputs]
    function, fingerprint = written_out(function, ranks), function.fingerprint
    scope = _input_scope(function, types)
    if scope.scalar_sizes or any(each.loops for each in function.statements):
        trial = _tried(function, types)
        scope.scalar_sizes &= trial.bounding
        scope.widened = trial.widened
    return replace(_check_body(function, scope, warn), fingerprint=fingerprint)


def _tried(function: syntax.Function, types: Sequence[InputType] | None) -> Scope:
    """Shows which integer scalars bound anything, and which types the states of loops need."""
    widened: dict[str, DType] = {}
    while True:
        try:
            _check_body(function, trial := replace(_input_scope(function, types), widened=widened), warn=False)
            return trial
        except WiderState as state:
            widened[state.name] = state.dtype


def _input_scope(function: syntax.Function, types: Sequence[InputType] | None) -> Scope:
    """With every integer scalar as a size."""
    scope = Scope(targets=function.written_names)
    for position, parameter in enumerate(function.inputs):
        _declare(scope, parameter, types[position] if types is not None else None)
    declared = {each.name.text: each.dims for each in function.inputs if each.dims}
    scalars = [each for each in scope.tensors.values() if not each.box and each.name not in {*declared, *scope.targets}]
    scope.scalar_sizes = {each.name for each in scalars if not each.dtype.is_float and each.dtype is not DType.BOOL}
    for name, dims in declared.items():
        box = tuple(Range(Size.of(0), _length(scope, dim)) for dim in dims)
        scope.tensors[name] = replace(scope.tensors[name], box=box)
    for node in walk(expr for statement in function.statements for expr in statement.expressions):
        if isinstance(node, syntax.Call) and node.text in scope.tensors:
            pairs = zip(node.operands, scope.tensors[node.text].box, strict=False)
            scope.usual_lengths |= {at.text: dim.length for at, dim in pairs if isinstance(at, syntax.Name)}
    return scope


def _check_body(function: syntax.Function, scope: Scope, warn: bool) -> Program:
    inputs = {parameter.name.text: parameter.name.span for parameter in function.inputs}
    results = _results(function, scope)
    scope.updated = results.keys() & inputs.keys() if function.names_results else set()
    declared = results | {each.name.text: each for each in function.declared}
    scope.bounding.update(node.text for each in function.declared for node in walk(each.dims or ()))
    scope.assembled = {name for name, result in declared.items() if _is_assembled(result, function)}
    statements, deferred, positions = list[Statement](), list[Rule](), list[tuple[str, Rule]]()
    loops: dict[syntax.Loop, Loop] = {}

    def apply(rule: Rule) -> None:
        if not rule.is_error and not warn:
            return
        if rule.excess.constant is None:
            deferred.append(rule)
        else:
            rule.enforce()

    for written in function.statements:
        target = written.target
        syntax.refuse_builtin_name(target)
        if target.text in scope.sizes:
            raise target.span.error(f"'{target.text}' is a size and cannot be written", "write to a new name")
        if target.text in inputs and target.text not in scope.updated:
            listed = f"results=['{target.text}']" if function.short_form else f"'-> ({target.text})'"
            fix = f"write to a new name, or to update it in place, name it among the results: {listed}"
            raise target.span.error(f"'{target.text}' is an input and cannot be written", fix)
        scope.loops = ()
        for loop in written.loops:
            scope.loops += (loops.get(loop) or loops.setdefault(loop, check_loop(loop, scope)),)
        for rule in (each for argument in written.arguments for each in argument_rules(argument, scope)):
            apply(rule)
        for argument in written.arguments if warn else ():  # not in a trial
            _require_fixed_lengths(argument, scope)
        checker, made = _check_statement(written, scope, declared, function.short_form)
        statements += made
        for rule in (*checker.rules, *(suspects(checker, made) if warn else ())):
            apply(rule)
        deferred += negative_subscripts(checker, made)
        if checker.needs_points:
            positions.append((target.text, checker.needs_points))
    for name, rule in positions:
        apply(rule if name in results else _where_read(rule, name, statements))
    names = function.name, tuple(inputs), tuple(results)
    scalar_sizes = tuple(name for name in inputs if name in scope.scalar_sizes)
    program = Program(*names, scope.tensors, tuple(statements), tuple(deferred), inputs, scalar_sizes)
    return with_wide_temporaries(program)


def _require_fixed_lengths(argument: syntax.Argument, scope: Scope) -> None:
    """A size that data or a loop's index took the place of would pad the callee's tensors, and change its results."""

    def type_of(value: syntax.Expr) -> InputType:
        if isinstance(value, syntax.Name) and (tensor := scope.tensors.get(value.text)):
            return InputType(tensor.dtype, len(tensor.box), value.text in scope.numbers)
        return InputType(ExpressionChecker(scope).check(value).type, 0)

    value, name = argument.value, argument.parameter.name.text
    if argument.is_result or (given := type_of(value)).rank or given.dtype.is_float:
        return
    found = ExpressionChecker(scope).check(value).expr
    if not (reads_in([found]) or indices_in([found])):
        return
    try:
        alone = _check(argument.callee, list(map(type_of, argument.call.operands)), warn=False)
    except ProgramError:
        return  # its statements will show what is wrong
    for tensor in alone.tensors.values() if name in alone.scalar_sizes else ():
        if any(name in dim.lo.names | dim.hi.names for dim in tensor.box):
            raise value.span.error(
                f"'{name}' sets a length of '{tensor.name}' in '{argument.call.text}', so it must act as a size",
                "pass sizes, numbers or an integer input, and not data or a loop's index",
            )


def _is_assembled(result: syntax.Parameter, function: syntax.Function) -> bool:
    """Whether a declared length is an expression, or `=` writes at one. Other lengths only serve a scatter."""
    writes = (each for each in function.statements if each.target.text == result.name.text)
    subscripts = [subscript for each in writes if each.assignment.text == "=" for subscript in each.subscripts]
    is_placed = not all(isinstance(each, syntax.Name) for each in subscripts)
    return bool(result.dims) and (is_placed or any(dim.operands for dim in result.dims or ()))


def _check_statement(
    written: syntax.Statement, scope: Scope, results: Mapping[str, syntax.Parameter], short_form: bool
) -> tuple[StatementChecker, list[Statement]]:
    """`pi` is an index wherever it can be one, and otherwise the constant."""
    constants = set(CONSTANTS)
    if any(node.text == "pi" for node in walk(written.expressions)):
        with contextlib.suppress(ProgramError):
            trial = replace(scope.trial(), bounding=set())
            check_in_loops(partial(StatementChecker, written, results, short_form, constants - {"pi"}), trial)
            constants.remove("pi")
    return check_in_loops(partial(StatementChecker, written, results, short_form, constants), scope)


def _where_read(rule: Rule, tensor: str, statements: Sequence[Statement]) -> Rule:
    """The rule, unless every statement that reads the tensor has an empty range."""
    readers = [each for each in statements if any(read.tensor == tensor for read in each.reads)]
    shortest = [reduce(Size.min, (found.length for found in each.ranges.values()), Size.of(1)) for each in readers]
    return replace(rule, excess=rule.excess.min(reduce(Size.max, shortest))) if readers else rule


def check_untyped(function: syntax.Function) -> None:
    """Reports the mistakes in a generic function that no choice of arguments could mend."""
    errors = list[ProgramError]()
    guesses = (tuple(guessed_rank(function, each.name.text, run) for each in function.inputs) for run in (1, 0, 2))
    for ranks in dict.fromkeys(guesses):
        try:
            _check(function, [InputType(DType.INT32, rank) for rank in ranks], warn=False)
        except ProgramError as error:
            errors.append(error)
            if not isinstance(error, TypeMismatch) and _headline(error) == _headline(errors[0]):
                continue
        return
    raise _with_help(errors[0], function, ()) from None


def _headline(error: Error) -> str:
    return str(error).partition("\n")[0]


def guessed_rank(function: syntax.Function, name: str, run: int = 1, callers: tuple[int, ...] = ()) -> int:
    """An input's rank as declared or in its first access, or else enough for the lengths that are asked of it.

    Each `...` counts as `run` dimensions. With 0, a call that could be a built-in's is taken for one.
    """

    def count(listed: Sequence[syntax.Expr]) -> int:
        return sum(run if isinstance(each, syntax.Run) else 1 for each in listed)

    for parameter in (each for each in function.inputs if each.name.text == name and each.type):
        return count(parameter.dims or ())
    nodes = list(walk(expr for statement in function.statements for expr in statement.expressions))
    written: dict[syntax.Expr, Sequence[syntax.Expr]] = {each.target: each.subscripts for each in function.statements}
    passed = {
        argument: guessed_rank(callee, parameter.name.text, run, (*callers, id(function)))
        if run or not is_built_in(statement.value.text)
        else 0
        for statement in function.statements
        if (callee := function.callee_of(statement)) and id(function) not in callers
        for argument, parameter in zip(statement.value.operands, callee.inputs, strict=False)
        if argument.text == name
    }
    ranks = [passed.get(node, count(written.get(node, node.operands))) for node in nodes if node.text == name]
    lengths = (node.text.partition(".") for node in nodes if isinstance(node, syntax.LengthOf))
    selected = [int(dim[:2]) + 1 for tensor, _, dim in lengths if tensor == name]
    return ranks[0] if ranks else max(selected, default=0)


def _declare(scope: Scope, parameter: syntax.Parameter, given: InputType | None) -> None:
    """The lengths of a declared input wait until all sizes are known."""
    name = parameter.name.text
    if given and (not parameter.type or parameter.type.text == syntax.ANY):
        dtype, lengths = given.dtype, [Size.of(f"{name}.{dim}") for dim in range(0 if parameter.type else given.rank)]
        if given.is_number:
            scope.numbers.add(name)
    else:
        dtype, lengths = _declared_type(parameter), []
    for dim in (each for each in parameter.dims or () if isinstance(each, syntax.Name)):
        syntax.refuse_builtin_name(dim)
        if dim.text in scope.tensors:
            raise dim.span.error(f"'{dim.text}' is already defined, as a tensor", "give the size its own name")
        scope.sizes.add(dim.text)
    syntax.refuse_builtin_name(parameter.name)
    if kind := scope.kind_of(name):
        raise parameter.name.span.error(f"'{name}' is already defined, as a {kind}", "give each input its own name")
    scope.tensors[name] = Tensor(name, dtype, tuple(Range(Size.of(0), length) for length in lengths))


def _declared_type(parameter: syntax.Parameter) -> DType:
    name, written = parameter.name, parameter.type
    if written is None:
        raise name.span.error(f"the input '{name.text}' needs a type", f"write, for instance, 'float(N) {name.text}'")
    if written.text not in BY_NAME:
        fix = suggest(written.text, BY_NAME) or f"the types are {', '.join(BY_NAME)}"
        raise written.span.error(f"unknown type '{written.text}'", fix)
    return BY_NAME[written.text]


def _length(scope: Scope, dim: syntax.Expr) -> Size:
    """An integer scalar in it acts as a size."""
    names = [node for node in walk([dim]) if isinstance(node, syntax.Name) and node.text not in scope.sizes]
    scalars = {each.text: scope.tensors[each.text] for each in names if each.text in scope.scalar_sizes}
    for name in (each for each in names if each.text not in scalars):
        fix = suggest(name.text, scope.sizes) or f"let '{name.text}' stand alone as a length of some input"
        raise name.span.error(f"no input fixes the size '{name.text}'", fix)
    scope.bounding |= scalars.keys()
    length = ExpressionChecker(Scope(scalars, scope.sizes, scalar_sizes=set(scalars))).check(dim, is_position=True).expr
    if not isinstance(length, SizeValue) or (length.size.constant or 0) < 0:
        raise dim.span.error("expected integral type for a length", "write whole numbers, sizes and + - * / %")
    return length.size


def _results(function: syntax.Function, scope: Scope) -> dict[str, syntax.Parameter]:
    results: dict[str, syntax.Parameter] = {}
    for result in function.results:
        name = result.name
        if result.type:
            given = scope.tensors.get(name.text)
            if (
                result.type.text != syntax.ANY
                and (dtype := _declared_type(result))
                and given
                and given.dtype is not dtype
            ):
                message = f"'{name.text}' is updated in place, so it stays {given.dtype}"
                raise result.type.span.error(message, f"list it with no type: '-> ({name.text})'")
            scope.bounding.update(node.text for node in walk(result.dims or ()))
        if name.text in results:
            raise name.span.error(f"the result '{name.text}' is listed twice", "list it once")
        if name.text not in scope.targets:
            fix = suggest(name.text, scope.targets) or "add a statement that writes it"
            raise name.span.error(f"the result '{name.text}' is never written", fix)
        results[name.text] = result
    return results
