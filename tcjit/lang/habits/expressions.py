"""The table of habits that one expression can mend."""

import re
from collections.abc import Mapping

from tcjit.lang.builtins import ARITY, CONSTANTS, EXPANSIONS
from tcjit.lang.habits.rewriting import Bindings, Habit, Maker, Rewriter, Text
from tcjit.lang.habits.tree import COMPARISON, LEVELS, TYPE_NAMES, Node

_ARITIES = ARITY | {name: len(parameters.split()) for name, (parameters, _) in EXPANSIONS.items()}
_ARITIES |= dict.fromkeys(TYPE_NAMES, 1)
_OTHER_NAMES = {"maximum": "max", "minimum": "min", "power": "pow", "absolute": "abs", "clip": "clamp"}
_OTHER_NAMES |= {"ln": "log", "expit": "sigmoid", "swish": "silu", "gamma": "tgamma", "gammaln": "lgamma"}
_OTHER_NAMES |= {f"arc{name[1:]}": name for name in ARITY if re.match(r"a(sin|cos|tan)", name)}
_OTHER_NAMES |= {f"{prefix}{name}f": name for name in ARITY for prefix in ("", "__")}

# Calls that look at a tensor's shape, and not at its elements.
MEASURES = frozenset({"len", "size", "numel", "shape", "dtype"})


def _read(rewriter: Rewriter, node: Node, _: Bindings) -> Text | None:
    if not (access := rewriter.scene.access(node)) or (node.kind == "call" and node.operands[0].kind == "name"):
        return None
    if any(each.kind in ("slice", "keyword") for each in access[1]):
        return None
    return Text(f"{access[0]}({', '.join(rewriter.text(each).code for each in access[1])})")


def _built_in(rewriter: Rewriter, node: Node, _: Bindings) -> Text | None:
    """One that has a module, is a method, or goes by another name."""
    if not (call := rewriter.scene.foreign_call(node)):
        return None
    name = TYPE_NAMES.get(call.name) or _OTHER_NAMES.get(call.name, call.name)
    if _ARITIES.get(name) != len(call.arguments) or (name == call.name and not call.module):
        return None
    if any(each.kind == "keyword" or each.text == "None" for each in call.arguments):
        return None
    if call.name in ("min", "max") and call.arguments[1].integer is not None:  # that is an axis
        return None
    variables = "ABCD"[: len(call.arguments)]
    return rewriter.filled(f"{name}({', '.join(variables)})", dict(zip(variables, call.arguments, strict=True)))


def _length(rewriter: Rewriter, _: Node, bound: Bindings) -> Text | None:
    name, dim = bound["X"].text, (bound["N"].integer or 0) if "N" in bound else 0
    dim += (rewriter.scene.ranks[name] or 0) if dim < 0 else 0
    return Text(f"{name}.{dim}") if dim >= 0 else None


def _element_count(rewriter: Rewriter, node: Node, bound: Bindings) -> Text | None:
    name, parent = bound["X"].text, rewriter.scene.parents.get(node)
    if not (rank := rewriter.scene.ranks[name]) or (parent and parent.kind == "call" and parent.operands[0] is node):
        return None
    lengths = " * ".join(f"{name}.{dim}" for dim in range(rank))
    return Text(lengths, LEVELS["*"]) if rank > 1 else Text(lengths)


def _integer_quotient(rewriter: Rewriter, node: Node, bound: Bindings) -> Text | None:
    kinds = {rewriter.scene.is_float(each) for each in bound.values()}
    is_integer = kinds == {False} or (True not in kinds and rewriter.scene.is_position(node))
    return rewriter.filled("A / B", bound) if is_integer else None


def _float_quotient(rewriter: Rewriter, _: Node, bound: Bindings) -> Text | None:
    """An unknown word after `//` may be a comment."""
    is_known = all(map(rewriter.scene.is_index, rewriter.scene.free_names(bound["B"])))
    return rewriter.filled("floor(A / B)", bound) if is_known else None


def _range(rewriter: Rewriter, node: Node, bound: Bindings) -> Text | None:
    parent = rewriter.scene.parents.get(node)
    if not parent or not (parent.kind == "in" or parent.operands[0].text == "reversed"):
        return None
    return rewriter.filled("A:B" if "B" in bound else "0:A", bound)


def _joined_comparisons(rewriter: Rewriter, node: Node, _: Bindings) -> Text | None:
    """`a < b & c < d`, which the language reads as `a < (b & c) < d`."""
    left = node.operands[0]
    if node.level != COMPARISON or left.level != COMPARISON or (middle := left.operands[1]).text not in ("&", "|"):
        return None
    parts = dict(zip("ABCD", (left.operands[0], *middle.operands, node.operands[1]), strict=True))
    template = f"A {left.text} B {middle.text * 2} C {node.text} D"
    is_refused = rewriter.scene.refuses(middle.text) and COMPARISON not in (each.level for each in parts.values())
    return rewriter.filled(template, parts) if is_refused and middle.operands[0].text not in ("&", "|") else None


def _c_cast(rewriter: Rewriter, node: Node, _: Bindings) -> Text | None:
    return rewriter.filled(f"{TYPE_NAMES[node.text]}(A)", {"A": node.operands[0]})


def _number(_rewriter: Rewriter, node: Node, _: Bindings) -> Text | None:
    if not (parts := re.fullmatch(r"(?i)([\d.]+(?:e[+-]?\d+)?)(f|j|u?l{0,2})", node.text)) or not parts[2]:
        return None
    digits, suffix = parts[1], parts[2].lower()
    if suffix == "j":
        return Text(f"complex(0, {digits})")
    if suffix == "f" or not digits.isdigit():
        return Text(f"{digits}.0" if digits.isdigit() else digits)
    return Text(f"{'u' * ('u' in suffix)}int{64 if 'l' in suffix else 32}({digits})")


def _update(rewriter: Rewriter, node: Node, _: Bindings) -> Text | None:
    """`y(i) -= x(i)` and its like, as a whole statement."""
    (symbol, _sign, bang), (left, value, *clauses) = node.text.partition("="), node.operands
    if symbol not in LEVELS or symbol in ("+", "*", "//"):
        return None
    reduces = not set(rewriter.scene.free_names(value)) <= set(rewriter.scene.free_names(left))
    if symbol == "-" or (symbol == "/" and (reduces or bang)):
        template = f"A +={bang} -B" if symbol == "-" else f"A *={bang} 1.0 / B"
    elif reduces or bang:
        return None
    else:
        template = "A = pow(A, B)" if symbol == "**" else f"A = A {symbol} B"
    text, where = rewriter.filled(template, {"A": left, "B": value}), ", ".join(rewriter.text(x).code for x in clauses)
    return text and Text(f"{text.code} where {where}" if where else text.code)


def _habits(message: str, templates: Mapping[str, str | Maker], note: str = "") -> list[Habit]:
    return [Habit(pattern, template, message, note) for pattern, template in templates.items()]


_NAN = "0.0 / 0.0"

# The first that fits is used. `{}` in a message is the name or the operator that was written.
HABITS = [
    *_habits("a value is chosen with '?:'", {"A if B else C": "B ? A : C", "where(A, B, C)": "A ? B : C"}),
    *_habits("a value is chosen with '?:'", {"masked_fill(A, B, C)": "B ? C : A"}),
    *_habits(
        "conditions are combined with && || and !",
        {
            "A and B": "A && B",
            "A or B": "A || B",
            "not A": "!A",
            "logical_and(A, B)": "A && B",
            "logical_or(A, B)": "A || B",
            "logical_not(A)": "!A",
            "binary": _joined_comparisons,
        },
    ),
    *_habits("there is no operator for powers", {"S ** 2": "S * S"}),
    *_habits("there is no operator for powers", {"A ** B": "pow(A, B)"}, "it gives a float"),
    *_habits("there is no '//'", {"A // B": _integer_quotient}, "'/' rounds integers down"),
    *_habits("there is no '//'", {"A // B": _float_quotient}, "on integers, '/' alone rounds down"),
    *_habits("there is no prefix '+'", {"+A": "A"}),
    *_habits("there is no '{}': only + * min and max reduce", {"statement": _update}),
    *_habits(
        "a length is written with the number of its dimension",
        {
            "X.shape[N]": _length,
            "X.shape(N)": _length,
            "size(X)[N]": _length,
            "size(X, N)": _length,
            "len(X)": _length,
            "numel(X)": _element_count,
            "X.size": _element_count,
        },
    ),
    *_habits("subscripts use parentheses, in the tensor's own order", {"call": _read}),
    *_habits("subscripts use parentheses", {"brackets": _read}),
    *_habits("a range is written 'lo:hi'", {f"{f}({x})": _range for f in ("range", "arange") for x in ("A", "A, B")}),
    *_habits(
        "a type converts as a function does",
        {
            "astype(A, np.float)": "float(A)",
            "astype(A, float)": "double(A)",
            "astype(A, int)": "int64(A)",
            **{f"{name}(A, T)": "T(A)" for name in ("astype", "to", "type")},
            **{f"{name}(A, X.dtype)": "X.dtype(A)" for name in ("astype", "to")},
            "cast": _c_cast,
        },
    ),
    *_habits("a number has no suffix", {"number": _number}),
    *_habits(
        "the language spells this constant in another way",
        {
            **{f"np.{name}": name for name in CONSTANTS},
            **dict.fromkeys(['float("inf")', "INFINITY", "Inf", "infinity"], "inf"),
            **dict.fromkeys(['float("nan")', "nan", "NaN", "NAN"], _NAN),
            **dict.fromkeys(["True", "true"], "bool(1)"),
            **dict.fromkeys(["False", "false"], "bool(0)"),
            'float("-inf")': "-inf",
            "M_PI": "pi",
            "np.e": repr(2.718281828459045),
            "FLT_MAX": "3.4028235e38",
        },
    ),
    *_habits(
        "the built-in 'round' takes halves away from zero, and 'rint' takes them to even",
        {"np.round(A)": "rint(A)", "around(A)": "rint(A)"},
    ),
    *_habits(
        "the language writes '{}' in another way",
        {
            "math.remainder(A, B)": "remainder(A, B)",
            "np.remainder(A, B)": "A % B",
            "mod(A, B)": "A % B",
            "log(A, B)": "log(A) / log(B)",
            "square(S)": "S * S",
            "square(A)": "pow(A, 2)",
            "reciprocal(A)": "1.0 / A",
            "sign(A)": "A > 0 ? 1 : A < 0 ? -1 : A",
            "isfinite(A)": "abs(A) < inf",
            "add(A, B)": "A + B",
            **dict.fromkeys(["subtract(A, B)", "sub(A, B)"], "A - B"),
            **dict.fromkeys(["multiply(A, B)", "mul(A, B)"], "A * B"),
            **dict.fromkeys(["clamp(A, min=B)", "clip(A, min=B)", "clip(A, B, None)", "clamp_min(A, B)"], "max(A, B)"),
            **dict.fromkeys(["clamp(A, max=B)", "clip(A, max=B)", "clip(A, None, B)", "clamp_max(A, B)"], "min(A, B)"),
            **dict.fromkeys(["clamp(A, min=B, max=C)", "clip(A, min=B, max=C)"], "clamp(A, B, C)"),
            **{f"{name}(A, B, C)": f"{name}({name}(A, B), C)" for name in ("min", "max")},
            **{f"A.{name}": f"{name}(A)" for name in ("real", "imag")},
            **{f"np.{name}(A)": f"{name}(A)" for name in ("real", "imag", "conj")},
        },
    ),
    *_habits("a built-in is called by its own name, with no module or object", {"call": _built_in}),
]

# For what no one text replaces: by the name or the kind of a node, the message and the help.
ADVICE = {
    "//": ("there is no '//'", "write '/' to divide integers, floor(a / b) for floats, or '#' to start a comment"),
    "None newaxis unsqueeze expand_dims expand broadcast_to": (
        "no dimension has to be added for broadcasting",
        "leave out the indices that a tensor lacks, as in 'y(i, j) = a(i) * b(j)'",
    ),
    "slice": ("there are no slices", "use an index, and give it a range: 'x(i + 1) where i in 0:4'"),
    "range arange": ("there is no '{}'", "an index is its own value, and its range is written 'where i in lo:hi'"),
    "@ matmul dot mm bmm einsum": ("there is no '{}'", "sum over an index: 'c(i, j) +=! a(i, k) * b(k, j)'"),
    "sum mean prod amax amin argmax argmin var std norm": (
        "there is no '{}': a reduction is a statement",
        "write it first, as in 't(i) +=! x(i, k)', which sums over the index that is not on the left",
    ),
    "topk sort argsort kthvalue": (
        "there is no '{}': a selection is a statement",
        "rank the terms, as in 'y(r) max=! x(k) where r ranks 0:K', or with 'argmax=!' for their positions",
    ),
    "T transpose permute swapaxes": ("there is no '{}'", "write the subscripts in the order that you need"),
    "reshape view flatten ravel": ("there is no '{}'", "compute the subscripts, as in 'y(k) = x(k / x.1, k % x.1)'"),
    "cat concat concatenate stack": ("there is no '{}'", "declare the result's lengths, and write each part of it"),
    "zeros ones full empty zeros_like ones_like": (
        "there is no '{}'",
        "write the value with a range, as in 'y(i) = 0.0 where i in 0:N'; '+=!' needs no first value",
    ),
    "shape size len": ("there is no '{}'", "write x.0 for the length of dimension 0 of x; dimensions count from 0"),
    "brackets": ("subscripts use parentheses", "write x(i), where x is an input or has been written"),
    "keyword": ("there are no keyword arguments", "pass values by position"),
    "return": ("there is no 'return'", "write the value to a tensor, and name that after '->', or in results="),
    "attribute": ("there are no modules, methods or attributes", "write it with built-ins, such as exp(x(i))"),
}
