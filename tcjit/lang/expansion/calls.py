"""Calls of functions of tensors. The callee's statements take their place, under names that clash with none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tcjit.errors import TypeMismatch
from tcjit.lang import limits, syntax
from tcjit.lang.builtins import CONSTANTS, is_built_in
from tcjit.lang.dtypes import BY_NAME
from tcjit.lang.expansion.names import Change, mapped, names_in, unused
from tcjit.lang.expansion.runs import signature_without_runs, statement_without_runs
from tcjit.lang.expansion.values import Callers, ValueExpander, constant, enter
from tcjit.lang.source import Span
from tcjit.support.graph import fold, walk
from tcjit.support.messages import counted, suggest


def written_out(function: syntax.Function, ranks: Sequence[int]) -> syntax.Function:
    """For inputs of these ranks."""
    if not function.needs_expansion:
        return function
    values = ValueExpander()
    plain, run = _plain(function, ranks, values, (function,))
    expander = _Expander(plain, ranks, values)
    expander.add(plain.statements, function, run, (function,))
    return replace(plain, statements=tuple(expander.statements), declared=tuple(expander.declared))


def _plain(
    function: syntax.Function, ranks: Sequence[int], values: ValueExpander, callers: Callers
) -> tuple[syntax.Function, int | None]:
    """With no run or call in its signature. It also gives the run's length."""
    plain, run = signature_without_runs(function, ranks)
    inputs, results = (
        tuple(mapped(each, lambda root: values.expanded(root, function.callees, callers)) for each in side)
        for side in (plain.inputs, plain.results)
    )
    return replace(plain, inputs=inputs, results=results), run


class _Expander:
    def __init__(self, root: syntax.Function, ranks: Sequence[int], values: ValueExpander) -> None:
        self.ranks = {
            x.name.text: rank if x.type is None else len(x.dims or ())
            for x, rank in zip(root.inputs, ranks, strict=True)
        }
        self.taken, self.values = names_in(root.expressions), values
        self.lasting = root.own_names  # tensors and sizes, which an index must not be named after
        self.typed = {each.name.text: len(each.dims or ()) for each in root.results if each.type}
        self.statements: list[syntax.Statement] = []
        self.declared: list[syntax.Parameter] = []
        self._arguments: list[syntax.Argument] = []  # for the next statement to check
        self._waiting = set[str]()  # the names in callees that are written out only in part

    def add(
        self, statements: Sequence[syntax.Statement], owner: syntax.Function, run: int | None, callers: Callers
    ) -> None:
        """They have their final names, but for those of functions."""
        loops: dict[syntax.Loop, syntax.Loop] = {}

        def with_values(root: syntax.Expr) -> syntax.Expr:
            return self.values.expanded(root, owner.callees, callers)

        for statement in statements:
            own = tuple(loops.get(x) or loops.setdefault(x, self._loop(x, with_values)) for x in statement.loops)
            statement = replace(statement, loops=own)
            self.lasting |= {each.index.text for each in own} & CONSTANTS.keys()
            if (callee := owner.callee_of(statement)) and not self._means_built_in(statement):
                given = (fold(with_values(each), self._with_constants) for each in statement.value.operands)
                call = replace(statement.value, operands=tuple(given))
                self._call(replace(statement, value=call), callee, callers)
            elif statement.further_targets:
                name = statement.value.text if isinstance(statement.value, syntax.Call) else ""
                fix = suggest(name, owner.siblings) or "write each tensor in a statement of its own"
                raise statement.value.span.error("only a function of tensors gives several results", fix)
            else:
                self._emit(
                    mapped(statement_without_runs(statement, self.typed | self.ranks, run, self.lasting), with_values)
                )

    def _with_constants(self, node: syntax.Expr, operands: list[syntax.Expr]) -> syntax.Expr:
        """Or a callee's index could capture `pi`."""
        if isinstance(node, syntax.Name) and node.text in CONSTANTS and node.text not in self.lasting:
            return constant(node.text, node.span)
        return replace(node, operands=tuple(operands))

    def _means_built_in(self, call: syntax.Statement) -> bool:
        """On single values, `y = sigmoid(s)` is an expression, whatever else has that name."""
        has_tensor = any(isinstance(each, syntax.Name) and self.ranks.get(each.text) for each in call.value.operands)
        return is_built_in(call.value.text) and not has_tensor and not call.further_targets

    def _loop(self, loop: syntax.Loop, change: Change) -> syntax.Loop:
        """The same one unless it changes, since a callee's statements have to stay in their caller's loops."""
        lo, hi = change(loop.lo), change(loop.hi)
        return loop if lo is loop.lo and hi is loop.hi else replace(loop, lo=lo, hi=hi)

    def _emit(self, statement: syntax.Statement) -> None:
        self.statements.append(replace(statement, arguments=tuple(self._arguments)))
        self.ranks.setdefault(statement.target.text, len(statement.subscripts))
        self._arguments = []
        limits.check_expanded_statements(len(self.statements), statement.span)

    def _new(self, wanted: str, beside: set[str]) -> str:
        name = unused(wanted, self.taken | self._waiting | beside)
        self.taken.add(name)
        self.lasting.add(name)
        return name

    def _copy(self, target: str, source: syntax.Expr, call: syntax.Statement) -> None:
        """Of a whole tensor, or of one value."""
        span, rank = call.span, self.ranks.get(source.text, 0) if isinstance(source, syntax.Name) else 0
        indices = tuple(syntax.Name(span, unused(f"i{at}", self.taken)) for at in range(rank))
        value = syntax.Call(source.span, source.text, indices) if rank else source
        self._emit(
            syntax.Statement(
                span, syntax.Name(call.target.span, target), indices, call.assignment, value, (), call.loops
            )
        )

    def _clear(self, tensor: str, call: syntax.Statement) -> None:
        span = call.span
        indices = tuple(syntax.Name(span, unused(f"i{at}", self.taken)) for at in range(self.ranks[tensor]))
        zero = syntax.CastLike(span, f"{tensor}.dtype", (syntax.Number(span, "0"),))
        self._emit(syntax.Statement(span, syntax.Name(span, tensor), indices, call.assignment, zero, (), call.loops))

    def _call(self, call: syntax.Statement, callee: syntax.Function, callers: Callers) -> None:
        inputs, given = [each.name.text for each in callee.inputs], call.value.operands
        callers, targets = enter(callee, call.value, inputs, callers), [call.target, *call.further_targets]
        _check_targets(targets, callee, call.value)
        ranks = [self.ranks.get(each.text, 0) if isinstance(each, syntax.Name) else 0 for each in given]
        plain, run = _plain(callee, ranks, self.values, callers)
        own_names, bound = names_in(plain.expressions), dict[str, syntax.Expr]()
        for parameter, argument, rank in zip(plain.inputs, given, ranks, strict=True):
            self._check_rank(parameter, argument, rank, callee)
            bound[parameter.name.text] = argument
        copies = self._place_results(call, plain, bound, own_names)
        for parameter, argument in zip(plain.inputs, given, strict=True):
            if self._needs_tensor(parameter, argument, plain, call):
                name = parameter.name.text
                bound[name] = syntax.Name(argument.span, self._new(name, own_names - {name}))
                self._copy(bound[name].text, _as_declared(argument, parameter), call)
        for parameter in plain.inputs:
            for dim, length in enumerate(parameter.dims or ()):
                if isinstance(length, syntax.Name) and length.text not in bound:
                    bound[length.text] = syntax.LengthOf(length.span, f"{bound[parameter.name.text].text}.{dim}")
        self.lasting |= {each.index.text for each in call.loops}
        for name in sorted(plain.own_names - bound.keys()):
            bound[name] = syntax.Name(call.span, self._new(name, own_names - {name}))
        renamer = _Renamer(plain, bound, call.value.span, self.lasting, self.taken | own_names)
        self._arguments += [
            syntax.Argument(argument, replace(x, dims=tuple(map(renamer.change, x.dims or ()))), call.value, callee)
            for x, argument in zip(plain.inputs, given, strict=True)
        ]
        declared = [renamer.parameter(x) for x in plain.results if x.type and x.name.text not in inputs]
        self.declared += declared
        self.typed |= {each.name.text: len(each.dims or ()) for each in declared}
        statements, outer = list(renamer.statements(call.loops)), self._waiting
        self.taken |= {loop.index.text for each in statements for loop in each.loops}
        self._waiting = outer | names_in(root for each in statements for root in each.expressions)
        self.add(statements, callee, run, callers)
        self._waiting = outer
        for target, source in copies:
            if target.text in self.ranks:
                self._arguments.append(syntax.Argument(source, syntax.Parameter(target), call.value, callee, True))
            self._copy(target.text, source, call)
        for name in _left_with_gaps(plain, call):
            self._clear(bound[name].text, call)

    def _needs_tensor(
        self, parameter: syntax.Parameter, argument: syntax.Expr, callee: syntax.Function, call: syntax.Statement
    ) -> bool:
        """Whether one value cannot simply stand where the parameter does."""
        name = parameter.name.text
        if name in callee.written_names or (isinstance(argument, syntax.Name) and argument.text in self.ranks):
            return False
        uses = [node for node in walk(callee.expressions) if node.text.partition(".")[0] == name]
        if any(isinstance(x, syntax.CastLike) or (type(x) is syntax.Call and not is_built_in(name)) for x in uses):
            return True
        # A loop's index on the left would write one slice, and keep those of earlier steps.
        is_stepping = not names_in([argument]).isdisjoint(each.index.text for each in call.loops)
        return is_stepping and any(name in _placing_names(each) for each in callee.statements)

    def _check_rank(
        self, parameter: syntax.Parameter, argument: syntax.Expr, rank: int, callee: syntax.Function
    ) -> None:
        wanted = len(parameter.dims or ())
        if parameter.type and rank != wanted:
            takes = f"'{callee.name}' takes {counted(wanted, 'dimension')} for '{parameter.name.text}'"
            is_tensor = isinstance(argument, syntax.Name) and argument.text in self.ranks
            fix = "pass another tensor" if is_tensor else "pass the name of a tensor that has been written"
            raise argument.span.error(f"{takes}, but this has {rank}", fix, TypeMismatch)

    def _place_results(
        self, call: syntax.Statement, callee: syntax.Function, bound: dict[str, syntax.Expr], beside: set[str]
    ) -> list[tuple[syntax.Name, syntax.Expr]]:
        """The callee writes each target itself where nothing could tell. It gives the copies that follow otherwise."""
        used = [node.text.partition(".")[0] for each in call.value.operands for node in walk([each])]
        inputs, copies = {each.name.text: each for each in callee.inputs}, []
        for target, result in zip((call.target, *call.further_targets), callee.results, strict=True):
            name, argument = result.name.text, bound.get(result.name.text)
            if argument:
                is_direct = (
                    isinstance(argument, syntax.Name) and argument.text == target.text and used.count(target.text) == 1
                )
            else:
                is_new = target.text not in self.ranks and target.text not in self.typed and target.text not in used
                is_direct = is_new and name not in _left_with_gaps(callee, call)
            bound[name] = target if is_direct else syntax.Name(target.span, self._new(name, beside - {name}))
            if not is_direct:
                copies.append((target, bound[name]))
                if argument:
                    self._copy(bound[name].text, _as_declared(argument, inputs[name]), call)
        return copies


def _as_declared(argument: syntax.Expr, parameter: syntax.Parameter) -> syntax.Expr:
    if parameter.type and parameter.type.text in BY_NAME and not parameter.dims:
        return syntax.BuiltIn(argument.span, parameter.type.text, (argument,))
    return argument


def _placing_names(statement: syntax.Statement) -> set[str]:
    """Those in its left-hand subscripts, through any macros."""
    macros = {each.name.text: each.value for each in statement.clauses if isinstance(each, syntax.Macro)}
    nodes = walk(statement.subscripts, lambda node: [macros[node.text]] if node.text in macros else node.operands)
    return {node.text for node in nodes}


def _left_with_gaps(callee: syntax.Function, call: syntax.Statement) -> list[str]:
    """The tensors that its own loops may not fill. In a caller's loop, they must be 0 again for the next step."""
    inputs = {each.name.text for each in callee.inputs}
    first_writes = {x.target.text: x for x in callee.statements[::-1] if call.loops and x.target.text not in inputs}

    def has_gaps(write: syntax.Statement) -> bool:
        steps, bare = {loop.index.text for loop in write.loops}, {each.text for each in write.subscripts}
        is_shifted = not _placing_names(write) <= bare or any(each.operands for each in write.subscripts)
        is_triangular = not steps.isdisjoint(names_in(end for loop in write.loops for end in (loop.lo, loop.hi)))
        return not steps.isdisjoint(_placing_names(write)) and (is_shifted or is_triangular)

    return [name for name, write in first_writes.items() if has_gaps(write)]


def _check_targets(targets: Sequence[syntax.Expr], callee: syntax.Function, call: syntax.Expr) -> None:
    results = [each.name.text for each in callee.results]
    if len(targets) != len(results):
        listed = f"({', '.join(results)})" if results[1:] else "".join(results)
        message = f"'{call.text}' gives {counted(len(results), 'result')}, but this takes {len(targets)}"
        raise call.span.error(message, f"write '{listed} = {call.span.text}'")
    for at, target in enumerate(targets):
        if any(each.text == target.text for each in targets[:at]):
            raise target.span.error(f"'{target.text}' is listed twice", "give each result its own name")
    written = callee.written_names
    for result in (each.name for each in callee.results if each.name.text not in written):
        raise result.span.called_at(call.span).error(
            f"the result '{result.text}' is never written", "add a statement that writes it"
        )
    for name in (each.name for each in callee.inputs if each.name.text in written - set(results)):
        message = f"'{name.text}' is an input and cannot be written"
        raise name.span.called_at(call.span).error(message, "write to a new name, or list it among the results")


class _Renamer:
    """Puts a callee's code in its caller's terms. `bound` has what its tensors and sizes become."""

    def __init__(
        self, callee: syntax.Function, bound: Mapping[str, syntax.Expr], call: Span, lasting: set[str], taken: set[str]
    ) -> None:
        self.callee, self.bound, self.call, self.lasting, self.taken = callee, bound, call, lasting, taken
        scalars = (each for each in callee.inputs if each.type and not each.dims and each.type.text in BY_NAME)
        self.casts = {x.name.text: x.type.text for x in scalars if x.type and x.name.text not in callee.written_names}

    def change(self, root: syntax.Expr) -> syntax.Expr:
        return fold(root, self._visit)

    def parameter(self, parameter: syntax.Parameter) -> syntax.Parameter:
        return replace(mapped(parameter, self.change), type=parameter.type)

    def statements(self, around: tuple[syntax.Loop, ...]) -> Iterator[syntax.Statement]:
        loops = {loop: mapped(loop, self.change) for each in self.callee.statements for loop in each.loops}
        written = {each.name.text for each in self.callee.inputs}
        for statement in self.callee.statements:
            sign, is_first = statement.assignment, statement.target.text not in written and not statement.loops
            written.update(each.text for each in (statement.target, *statement.further_targets))
            if is_first and sign.text != "=" and not sign.text.endswith("!"):  # a call has no `out=` to continue from
                statement = replace(statement, assignment=replace(sign, text=f"{sign.text}!"))
            yield replace(
                mapped(statement, self.change),
                span=statement.span.called_at(self.call),
                loops=(*around, *map(loops.__getitem__, statement.loops)),
                needs_equal_lengths=self.callee.short_form,
            )

    def _visit(self, node: syntax.Expr, operands: list[syntax.Expr]) -> syntax.Expr:
        node = replace(node, span=node.span.called_at(self.call), operands=tuple(operands))
        name, dot, rest = node.text.partition(".")
        if isinstance(node, syntax.Number | syntax.Operator | syntax.Run):
            return node
        if name not in self.bound or (isinstance(node, syntax.Call) and is_built_in(name) and not self._has_rank(name)):
            return self._unbound(node)
        value = self.bound[name]
        if isinstance(node, syntax.Name) and name in self.casts:
            return syntax.BuiltIn(node.span, self.casts[name], (value,))
        if isinstance(node, syntax.Name) and not isinstance(value, syntax.Name):
            return replace(value, span=node.span) if isinstance(value, syntax.LengthOf) else value
        if not isinstance(value, syntax.Name):
            raise node.span.error(f"'{name}' is given one value, which is no tensor", "pass the name of a tensor")
        return replace(node, text=value.text + dot + rest)

    def _has_rank(self, name: str) -> bool:
        """A scalar does not hide a built-in."""
        return not any(each.name.text == name and each.type and not each.dims for each in self.callee.inputs)

    def _unbound(self, node: syntax.Expr) -> syntax.Expr:
        """An index, a macro, a constant or a function."""
        if isinstance(node, syntax.Name):
            if node.text not in self.lasting or node.text in BY_NAME:
                return node
            return (
                constant(node.text, node.span)
                if node.text in CONSTANTS
                else replace(node, text=unused(node.text, self.taken))
            )
        if isinstance(node, syntax.Call) and node.text in self.callee.callees:
            return node
        if isinstance(node, syntax.Call) and is_built_in(node.text):
            return syntax.BuiltIn(node.span, node.text, node.operands)
        name = node.text.partition(".")[0]
        fix = suggest(name, [*self.bound, *self.callee.siblings]) or f"add it to the inputs of '{self.callee.name}'"
        raise node.span.error(f"undefined variable '{name}': it is neither a tensor nor a built-in", fix)
