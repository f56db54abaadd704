"""Small changes of spelling that the cost model expects to make a program several times faster."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.families.prepared import unprepared
from tcjit.codegen.families.tensor.emit.block_shape import has_tensor_cores
from tcjit.codegen.families.tensor.family import TensorCoreFamily
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.plan import Plan, make_plan
from tcjit.codegen.schedule import Choice, Schedule
from tcjit.jit.comprehension import Comprehension
from tcjit.lang import syntax
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer, Tensor
from tcjit.lang.source import Source, Span
from tcjit.runtime.binaries.build import remembered_choice
from tcjit.support.graph import walk

_LEAST_GAIN = 3
_LEAST_US = 50  # a quicker program is not worth planning again
_MAX_TRIALS = 3
_MAX_FACTORS = 16


@dataclass(frozen=True)
class _Rounding:
    """Of one factor of a statement to 16 bits, like the tensor that it multiplies."""

    statement: syntax.Statement
    factor: syntax.Expr
    cast: str

    @property
    def text(self) -> str:
        span, operands = self.factor.span, self.factor.operands
        is_in_brackets = span.text.startswith("(") and all(span.start < each.span.start for each in operands)
        return f"float({self.cast}{span.text if is_in_brackets else f'({span.text})'})"

    def applied_to(self, function: syntax.Function) -> syntax.Function:
        def rounded(node: syntax.Expr) -> syntax.Expr:
            if node is self.factor:
                return syntax.Call(node.span, "float", (syntax.Call(node.span, self.cast, (node,)),))
            return replace(node, operands=tuple(map(rounded, node.operands))) if _factors_of(node) else node

        whole, part = self.statement.span, self.factor.span
        text = whole.source.text[whole.start : part.start] + self.text + whole.source.text[part.end : whole.end]
        changed = replace(self.statement, span=Span(Source(text), 0, len(text)), value=rounded(self.statement.value))
        statements = (changed if each is self.statement else each for each in function.statements)
        return replace(function, statements=tuple(statements))


def faster_spelling(parsed: Comprehension, plan: Plan, choice: Choice, kernels: Sequence[DeviceKernel]) -> str | None:
    """The text of a warning. Each change is planned, so that none is advised that would not help."""
    if plan.bound.forward or not has_tensor_cores(plan.device):
        return None
    trials = list(islice(_roundings(parsed.function, plan, choice), _MAX_TRIALS))
    if not trials or (now_us := estimate_us(kernels, plan.device)) < _LEAST_US:
        return None
    for trial in trials:
        program = parsed.respelled(plan.bound.program, trial.applied_to(parsed.function))
        if program is plan.bound.program:
            return None
        other = make_plan(replace(plan.bound, program=program), plan.variant, plan.device, plan.tf32)
        chosen = remembered_choice(other, Schedule(), Pins(other, {}).choose)
        if (gain := now_us / estimate_us(other.lower(chosen), plan.device)) >= _LEAST_GAIN:
            return trial.factor.span.describe(
                "warning",
                "this factor has 32 bits, which the tensor cores can take only in several pieces",
                f"if {trial.cast} is precise enough, write {trial.text}, for an estimated {gain:.0f} times the speed",
            )
    return None


def _roundings(function: syntax.Function, plan: Plan, choice: Choice) -> Iterator[_Rounding]:
    program = plan.bound.program
    on_tensor_cores = (each for each in map(unprepared, plan.in_use(choice)) if isinstance(each, TensorCoreFamily))
    at_full_speed = {text for each in on_tensor_cores if not each.contraction.has_pieces for text in each.comments}
    sums = {
        each.span: each for each in program.statements if each.reducer is Reducer.SUM and each.value.dtype.bits <= 32
    }
    for written in (each for each in function.statements if each.span in sums):
        tree = _product_tree(written.value)
        if written.span.text in at_full_speed or len(tree) > _MAX_FACTORS:
            continue
        narrow = {node: dtype for node in tree if (dtype := _type_read(node, program.tensors)) and dtype.is_half}
        for node in tree if narrow else ():
            is_wide = narrow.keys().isdisjoint(_product_tree(node)) and _is_float(node, program.tensors)
            if is_wide and any(each.text in sums[written.span].reduced for each in walk([node])):
                yield _Rounding(written, node, next(iter(narrow.values())).keyword)


def _factors_of(node: syntax.Expr) -> Sequence[syntax.Expr]:
    if not isinstance(node, syntax.Operator):
        return ()
    return {"*": node.operands, "/": node.operands[:1]}.get(node.text, ())


def _product_tree(node: syntax.Expr) -> list[syntax.Expr]:
    return list(walk([node], _factors_of))


def _type_read(node: syntax.Expr, tensors: Mapping[str, Tensor]) -> DType | None:
    """Of a read, whether or not it is cast to `float`."""
    node = node.operands[0] if isinstance(node, syntax.Call) and node.text == "float" else node
    return tensors[node.text].dtype if node.text in tensors else None


def _is_float(node: syntax.Expr, tensors: Mapping[str, Tensor]) -> bool:
    """Rounding an integer could turn its division into a float's."""
    types = [_type_read(each, tensors) for each in walk([node])]
    return any(each and each.is_float for each in types)
