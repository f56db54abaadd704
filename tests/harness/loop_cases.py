"""Random programs with loops. Their values are small whole numbers, so every order of operations gives the same."""

import re

import numpy as np

from tcjit.lang.dtypes import BY_NAME
from tests.harness.cases import Case, in_random_layout

_TYPES = ("float",) * 5 + ("double", "half", "bfloat16", "int32", "int32", "int64", "int8", "uint16", "bool")
_LENGTHS = {"B": (1, 2, 3, 4, 8), "T": (0, 1, 2, 3, 5, 5, 8, 8, 11), "D": (1, 2, 3, 4, 8, 12)}
_OWN, _OTHER = {"B": "b", "T": "i", "D": "d"}, {"B": "a", "T": "k", "D": "e"}
_OUTER = ["0:T"] * 6 + ["1:T", "0:T - 1", "T / 2:T", "T:2"]
_INNER = ["0:{t}", "{t}:T", "{t}:min({t} + 2, T)", "max({t} - 2, 0):{t} + 1", "0:min(T, 3)"]
_RUNS = ["0:i + 1", "0:i + 1", "0:i", "i:T", "i + 1:T", "1:i + 1", "0:min(i + 3, T)", "max(i - 1, 0):T", "0:i - 2"]


class _Writer:
    """A tensor's dimensions are a string of size names, and a *scope* gives the indices that run along each."""

    def __init__(self, random, lengths):
        self.random, self.rng, self.lengths = random, np.random.default_rng(random.getrandbits(32)), lengths
        self.dtype, self.inputs, self.written, self.final = random.choice(_TYPES), {}, {}, []
        self.layout = random.choice(["B", "B", "BD", "BD", "D", ""])

    def input(self, dims, values=(-2, -1, 0, 1, 2), dtype=None):
        name, dtype = f"x{len(self.inputs)}", dtype or self.dtype
        drawn = self.rng.choice(values, [self.lengths[each] for each in dims])
        self.inputs[name] = dtype, dims, np.asarray(np.abs(drawn) if BY_NAME[dtype].is_unsigned else drawn)
        return name

    def plain(self, scope, *arguments):
        """A read of a new input."""
        pairs = [(dim, self.random.choice(own)) for dim, own in scope.items() if own and self.random.random() < 0.8]
        pairs += [(dim, own[0]) for dim, own in scope.items() if own[1:] and self.random.random() < 0.5]
        pairs = self.random.sample(pairs, len(pairs))[:3]
        name = self.input("".join(dim for dim, _ in pairs), *arguments)
        return f"{name}({', '.join(index for _, index in pairs)})" if pairs else name

    def position(self, dim, scope):
        return self.plain(scope, range(max(self.lengths[dim], 1)), "int32")

    def read(self, name, scope):
        subscripts, is_padded = [], False
        for dim in self.written[name]:
            own, kind = self.random.choice(scope.get(dim) or ["0"]), self.random.randrange(9 if dim == "T" else 30)
            shift = self.random.choice((-1, -1, -1, -2, -3, -9, 1, 2))
            if kind == 0:
                own = self.random.choice([f"{dim} - 1 - {own}", f"{own} / 2", self.position(dim, scope)])
            elif kind < 4:
                own, is_padded = f"{own} + {shift}", True
            subscripts.append(own)
        text = f"{name}({', '.join(subscripts)})" if subscripts else name
        fill = self.random.choice(["0", "0", "1", None]) if is_padded else ""
        return f"pad({text}, {fill or self.plain({**scope, 'T': []})})" if is_padded else text

    def value(self, scope, target):
        def operand():
            names = [name for name in self.written if name != target]
            if not names or self.random.random() < 0.35:
                return self.random.choice([self.plain(scope)] * 5 + [f"{each} % 3" for each in scope.get("T", ())])
            return f"clamp(int32({self.read(self.random.choice(names[-4:]), scope)}), -3, 3)"

        form = self.random.choice(["{}", "{}", "({} + {})", "{} * {}", "max({}, {})", "({} > 0 ? {} : 1)"])
        return f"{self.dtype}({form.format(*(operand() for _ in range(form.count('{}'))))})"

    def step(self, old, scope, target):
        """Most of these compose."""
        sign, new = self.plain(scope, (-1, 0, 1, 1, 1)), self.value(scope, target)
        forms = ["{s} * {h} + {x}", "{h} + {x}", "{x} - {h}", "max({h} + {s}, {x})", "{s} == 0 ? {x} : {h} + {x}"]
        form = self.random.choice([*forms, "min({h}, {x})", "clamp({h} * {h} - {x}, -2, 2)", "{x}"])
        return f"{self.dtype}({form.format(s=sign, h=old, x=new)})"

    def new(self, has_steps):
        dims = list(self.random.choice([self.layout] * 4 + [self.layout[:1], "BD", "D"]))
        dims.insert(self.random.randint(0, len(dims)), "T" * has_steps)
        return f"v{len(self.written) + len(self.final)}", "".join(dims)

    def statement(self, loops, name=None, dims=None):
        random, is_new = self.random, name is not None
        name = name or random.choice(list(self.written))
        dims, step = dims if is_new else self.written[name], loops and random.random() < 0.9 and random.choice(loops)
        scope = {dim: [_OWN[dim]] for dim in dims} | ({"T": [step]} if step else {})
        ranges = {own[0]: f"0:{dim}" for dim, own in scope.items() if own[0] not in loops}
        left, kind = [scope[dim][0] for dim in dims], random.randrange(12)
        old = f"{name}({', '.join(left)})"
        if kind < 4:
            dim = random.choice("BDDDT")
            scope[dim], ranges[_OTHER[dim]] = [_OTHER[dim], *scope.get(dim, ())], f"0:{dim}"
            if step and random.random() < 0.3:
                ends = [f"0:{self.position(dim, {'T': [step]})}", *[f"0:{step}", f"{step} + 1:T"] * (dim == "T")]
                ranges[_OTHER[dim]] = random.choice(ends)
            reducer = random.choice(["+=", "+=", "max=", "min="]) + "!" * (is_new or random.random() < 0.4)
            value = self.value(scope, name)
            if is_new and kind == 0 and self.lengths[dim]:
                reducer, value = random.choice(["argmax=!", "argmin=!"]), f"{value} + {_OTHER[dim]} % 2"
                if dim == "D" and "d" in left and random.random() < 0.5:
                    value, ranges["d"] = re.sub(r"\bd\b", "e", value), "ranks"
                self.final.append(name)
            text = f"{old} {reducer} {value}"
        elif kind == 4 and not is_new and dims:
            at = random.randrange(len(dims))
            left[at] = self.position(dims[at], scope)
            text = f"{name}({', '.join(left)}) {random.choice(['+=', 'max='])} {self.value(scope, name)}"
        elif kind == 5 and not is_new and ranges:
            index = random.choice(list(ranges))
            dim = ranges[index][2:]
            ranges[index] = random.choice([f"{dim} / 2:{dim}", f"0:min({step or 1}, {dim})"])
            text = f"{old} {random.choice(['=', '+='])} {self.value(scope, name)}"
        else:
            if "T" in dims and step and not is_new and random.random() < 0.6:
                old = self.read(name, scope)
            text = f"{name}({', '.join(left)}) = {self.value(scope, name) if is_new else self.step(old, scope, name)}"
        if name not in self.final:
            self.written[name] = dims
        return _with_ranges(text, ranges)

    def recurrence(self):
        (name, dims), direction = self.new(True), self.random.choice("-+")
        scope = {dim: [_OWN[dim]] for dim in dims}

        def earlier():
            shifts = {"T": f" {direction} {self.random.choice((1, 1, 1, 2, 3, 10))}"}
            shifts["D"] = self.random.choice([""] * 6 + [" - 1", " + 1"])
            fill = self.random.choice(["0", "0", "1", self.plain({**scope, "T": []}), self.plain(scope)])
            return f"pad({name}({', '.join(_OWN[dim] + shifts.get(dim, '') for dim in dims)}), {fill})"

        old = earlier() if self.random.random() < 0.7 else f"max({earlier()}, {earlier()})"
        text = f"{name}({', '.join(map(_OWN.get, dims))}) = {self.step(old, scope, name)}"
        self.written[name] = dims
        return _with_ranges(text, {_OWN[dim]: f"0:{dim}" for dim in dims})

    def running(self):
        random, (name, dims) = self.random, self.new(True)
        scope, ranges = {dim: [_OWN[dim]] for dim in dims} | {"T": ["k"]}, {_OWN[dim]: f"0:{dim}" for dim in dims}
        reducer = random.choice(["+=!", "+=!", "+=!", "*=!", "max=!", "min=!", "argmax=!", "argmin=!"])
        has_specials = BY_NAME[self.dtype].is_float and random.random() < 0.4
        values = (-1, 1) * 6 + (0, np.nan, np.inf, -np.inf) * has_specials
        value = self.plain(scope, values) if has_specials or reducer == "*=!" else self.value(scope, name)
        if reducer == "+=!" and random.random() < 0.3:
            ranges["e"], value = "0:D", f"{value} * {self.plain({'D': ['e'], 'T': [random.choice('ik')]}, (1, 2))}"
        ranges["k"] = random.choice(_RUNS)
        if random.random() < 0.2:
            ranges["k"], ranges["i"] = "0:T", re.sub(r"\bi\b", "k", ranges["k"])
        elif random.random() < 0.2:
            mask = random.choice(["k <= i", "k < i", "i <= k", "k > i + 1", "i - 1 >= k"])
            identity = {"+=!": "0", "*=!": "1", "max=!": "-inf"}.get(reducer, "inf")
            ranges["k"], value = "0:T", f"{mask} ? {value} : {identity if has_specials else random.choice('01')}"
        is_final = has_specials or reducer.startswith("arg")
        self.final.append(name) if is_final else self.written.update({name: dims})
        return _with_ranges(f"{name}({', '.join(map(_OWN.get, dims))}) {reducer} {value}", ranges)

    def loop(self, loops):
        random, index = self.random, "tu"[len(loops)]
        steps = random.choice(_INNER).format(t=loops[0]) if loops else random.choice(_OUTER)
        lines = [f"for {index} in {random.choice([steps, steps, f'reversed({steps})'])} {{"]
        for _ in range(random.randint(1, 2 if loops else 4)):
            kind = random.random()
            if kind < 0.1 and not loops and self.lengths["T"] < 10:
                lines += self.loop([index])
            elif kind < 0.45:
                lines.append(self.statement([*loops, index], *self.new(steps == "0:T" and random.random() < 0.5)))
            else:
                lines.append(self.statement([*loops, index]))
        return [*lines, "}"]

    def body(self):
        random, lines = self.random, []
        for kind in random.choice(["sl", "sl", "ssl", "sslp", "ul", "usl", "slsl", "r", "srp", "rr", "c", "scp", "cl"]):
            if kind == "u":
                dims = self.new(random.random() < 0.5)[1] or "B"
                self.written[self.input(dims)] = dims
            elif kind == "l":
                lines += self.loop([]) if self.written else []
            elif kind in "sp":
                lines.append(self.statement([], *self.new(kind == "p" or random.random() < 0.4)))
            else:
                lines.append(self.recurrence() if kind == "r" else self.running())
        return lines


def _with_ranges(text, ranges):
    clauses = [f"{index} ranks 0:D" if span == "ranks" else f"{index} in {span}" for index, span in ranges.items()]
    return text.replace("()", "") + (" where " + ", ".join(clauses) if clauses else "")


def random_loop_case(random, lengths=_LENGTHS):
    drawn = {dim: random.choice(each) for dim, each in lengths.items()}
    writer = _Writer(random, drawn)
    body = "\n".join(writer.body())
    for dim in drawn:
        writer.input(dim)
    names = [name for name in writer.written if name not in writer.inputs or re.search(rf"^{name}\(", body, re.M)]
    results = [x for x in names if x == names[-1] or x in writer.inputs or random.random() < 0.4] + writer.final
    used = {x: each for x, each in writer.inputs.items() if re.search(rf"\b{x}\b", body) or len(each[1]) == 1}
    inputs = [f"{dtype}({', '.join(dims)}) {name}".replace("()", "") for name, (dtype, dims, _) in used.items()]
    arrays = [values.astype(BY_NAME[dtype].numpy) for dtype, _, values in used.values()]
    arrays = [in_random_layout(random, each) if random.random() < 0.2 else each for each in arrays]
    share = random.choice((0, 0, 0.5, 1))
    dynamic = tuple(dim for dim in drawn if random.random() < share)
    return Case(f"def f({', '.join(inputs)}) -> ({', '.join(results)}) {{\n{body}\n}}", arrays, dynamic)
