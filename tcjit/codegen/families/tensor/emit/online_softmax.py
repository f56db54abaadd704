"""Online softmax: a chain's running results for each row, and taking one more tile of scores into them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tcjit.codegen.families.tensor.emit.epilogue import FragmentView
from tcjit.codegen.families.tensor.emit.mma import Fragments, Warps
from tcjit.codegen.families.tensor.match.chain import Chain, Weight
from tcjit.codegen.families.tensor.match.factors import constant_value, product
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Op, Var
from tcjit.codegen.ir.stage import Reduction, label
from tcjit.codegen.ir.statements import Comment, KernelBuilder, Store
from tcjit.codegen.ir.summation import LONGEST_PLAIN_SUM
from tcjit.lang.dtypes import DType

_F32 = DType.FLOAT32
_ZERO, _LOWEST = al.const(0, _F32), al.const(-math.inf, _F32)


@dataclass(frozen=True)
class RowState:
    """A thread's registers, by the result that each holds."""

    scores: dict[Var, Fragments]  # of the first products, for one tile
    running: dict[Var, Buffer]  # of the reductions, with an element for each row
    sums: dict[Var, Fragments]  # of the second products

    @staticmethod
    def declare(warps: Warps, wide: Warps, chain: Chain, width: int) -> "RowState":
        """`wide` is `warps` across the second products."""
        builder = warps.builder
        scores = {each.result: warps.fragments("scores", warps.shape.columns) for each in chain.products}
        sums = {each.result: wide.fragments("sums", width) for each in chain.seconds}
        warps.clear(list(sums.values()))
        running = {}
        for each in chain.reductions:
            running[each.result] = builder.registers(label(each.result.name), each.result.dtype, warps.rows)
            own = builder.counter("row", warps.rows)
            with builder.loop(own, unrolled=True):
                builder.emit(Store(al.load(running[each.result], al.add(own)), _identity(each)))
        return RowState(scores, running, sums)

    def postponed_ratios(self, warps: Warps, chain: Chain) -> dict[Var, Buffer]:
        """Room for what each row of the sums must be rescaled by, once their products have finished."""
        return {
            each: warps.builder.registers("ratios", _F32, warps.rows) for each in self.sums if chain.weight_of(each)
        }

    def rescale(self, warps: Warps, ratios: Mapping[Var, Buffer]) -> None:
        for result, buffer in ratios.items():
            own = warps.builder.counter("row", warps.rows)
            with warps.builder.loop(own, unrolled=True):
                _rescale_row(warps.builder, self.sums[result], al.add(own), al.load(buffer, al.add(own)))

    def combine(self, warps: Warps, chain: Chain) -> None:
        """Only the running maxima have been combined across lanes at every tile."""
        own = warps.builder.counter("row", warps.rows)
        with warps.builder.loop(own, unrolled=True):
            for each in chain.reductions:
                if all(each != weight.top for weight in chain.weights):
                    _combine_quad(warps.builder, each, al.load(self.running[each.result], al.add(own)))

    def results(self, row: Expr, piece: Expr, lane: Expr) -> dict[Expr, Expr]:
        rows: dict[Expr, Expr] = {result: al.load(buffer, row) for result, buffer in self.running.items()}
        return rows | {result: sums.at(row, piece, lane) for result, sums in self.sums.items()}


class RowUpdate:
    """Takes one tile of one of a thread's rows into the running results."""

    def __init__(
        self, chain: Chain, state: RowState, window: FragmentView, own: Expr, answers: Mapping[Op, bool]
    ) -> None:
        """Some tests are known to give these `answers` throughout the tile."""
        self.answers: dict[Expr, Expr] = {test: al.TRUE if holds else al.FALSE for test, holds in answers.items()}
        self.chain, self.state, self.window, self.own = chain, state, window, own
        self.builder, self.pieces = window.warps.builder, window.warps.shape.columns // 8
        self.row = window.row_point(own)[0]
        self.kept: dict[Reduction, Buffer] = {}  # the terms of the running maxima
        self.shifts: dict[Reduction, Expr] = {}

    def emit(self, lefts: Mapping[Var, Fragments], ratios: Mapping[Var, Buffer]) -> None:
        """The sums that have `ratios` are not rescaled yet."""
        for top in dict.fromkeys(weight.top for weight in self.chain.weights):
            self._raise_top(top, ratios)
        self._accumulate(lefts)

    def _keep(self, name: str, value: Expr) -> Load:
        place = al.load(self.builder.registers(name, _F32, 1), 0)
        self.builder.emit(Store(place, value))
        return place

    def _running(self, result: Var) -> Load:
        return al.load(self.state.running[result], self.own)

    def _known(self, piece: Expr, lane: Expr) -> dict[Expr, Expr]:
        return self.answers | {each: scores.at(self.own, piece, lane) for each, scores in self.state.scores.items()}

    def _raise_top(self, top: Reduction, ratios: Mapping[Var, Buffer]) -> None:
        builder, running = self.builder, self._running(top.result)
        builder.emit(Comment("Raise the row's running maximum, and rescale what was summed under the old one."))
        old, piece = self._keep("old_top", running), builder.counter("piece", self.pieces)
        self.kept[top] = kept = builder.registers("terms", _F32, 2 * self.pieces)
        with builder.loop(piece, unrolled=True), self.window.runs(self.row, al.add(piece)) as (run, first, has_column):
            lane = al.add(first, run.lane)
            [term] = run.values([top.term], self._known(al.add(piece), lane))
            place = al.load(kept, al.linear([(piece, 2), (lane, 1)]))
            with builder.loop(run.lane, unrolled=True):
                builder.emit(Store(place, al.select(has_column, term, _LOWEST)))
                builder.emit(Store(running, al.op("max", running, place)))
        _combine_quad(builder, top, running)
        # While every term so far is -inf, their weights must be 0 and not NaN.
        self.shifts[top] = self._keep("shift", al.select(al.compare("eq", running, _LOWEST), _ZERO, running))
        for weight in (each for each in self.chain.weights if each.top == top):
            ratio = self._keep("ratio", al.select(al.compare("eq", old, _LOWEST), _ZERO, self._weigh(weight, old)))
            for result in (each for each in self.chain.terms if self.chain.weight_of(each) == weight):
                if result in ratios:
                    builder.emit(Store(al.load(ratios[result], self.own), ratio))
                elif result in self.state.sums:
                    _rescale_row(builder, self.state.sums[result], self.own, ratio)
                else:
                    builder.emit(Store(self._running(result), al.op("mul", self._running(result), ratio)))

    def _weigh(self, weight: Weight, value: Expr) -> Expr:
        rate = product([al.substitute(weight.rate, self.row), al.const(math.log2(math.e), _F32)])
        folded = rate if (number := constant_value(rate)) is None else al.const(number, _F32)
        # The difference comes first. Folded into one multiply-add, a mask of -1e30 would leave a huge residue.
        return al.op("fast_exp2", al.op("mul", al.op("sub", value, self.shifts[weight.top]), folded))

    def _accumulate(self, lefts: Mapping[Var, Fragments]) -> None:
        builder, chain = self.builder, self.chain
        others = [each for each in chain.reductions if each not in self.kept]
        is_long = chain.columns.extent > LONGEST_PLAIN_SUM  # then each tile is a block of the sums
        blocks = {each: self._keep("block_sum", _ZERO) for each in others if each.drifts and is_long}
        piece = builder.counter("piece", self.pieces)
        with builder.loop(piece, unrolled=True), self.window.runs(self.row, al.add(piece)) as (run, first, has_column):
            lane = al.add(first, run.lane)
            kept = {top: al.load(buffer, al.linear([(piece, 2), (lane, 1)])) for top, buffer in self.kept.items()}
            known = self._known(al.add(piece), lane) | {top.term: place for top, place in kept.items()}
            known |= {weight.value: self._weigh(weight, kept[weight.top]) for weight in chain.weights}
            terms = run.values([*(each.term for each in others), *(each.left for each in chain.seconds)], known)
            with builder.loop(run.lane, unrolled=True):
                for each, term in zip(others, terms, strict=False):
                    running = blocks.get(each) or self._running(each.result)
                    masked = al.select(has_column, term, _identity(each))
                    builder.emit(Store(running, al.op(each.reducer.value, running, masked)))
                for second, term in zip(chain.seconds, terms[len(others) :], strict=True):
                    place = lefts[second.result].at(self.own, al.add(piece), lane)
                    builder.emit(Store(place, al.select(has_column, term, _ZERO)))
        for each, block in blocks.items():
            running = self._running(each.result)
            builder.emit(Store(running, al.op("add", running, block)))


def _rescale_row(builder: KernelBuilder, sums: Fragments, row: Expr, ratio: Expr) -> None:
    piece, lane = builder.counter("piece", sums.pieces), builder.counter("e", 2)
    place = sums.at(row, al.add(piece), al.add(lane))
    with builder.loops([piece, lane]):
        builder.emit(Store(place, al.op("mul", place, ratio)))


def _identity(reduction: Reduction) -> Expr:
    return al.const(reduction.reducer.identity(reduction.result.dtype), reduction.result.dtype)


def _combine_quad(builder: KernelBuilder, reduction: Reduction, place: Load) -> None:
    """Leaves the result of the four lanes that share a row in each of them."""
    for distance in (1, 2):
        other = al.op("shuffle_xor", place, al.const(distance))
        builder.emit(Store(place, al.op(reduction.reducer.value, place, other)))
