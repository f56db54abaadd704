"""`einsum`: NumPy's subscripts, written out as a program for the same compiler."""

import operator
import re
import string
import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from tcjit.errors import ArgumentError, Error, ProgramError, ShapeError
from tcjit.hooks import HOOKS
from tcjit.jit.comprehension import Comprehension, Described, Placeholder, outline
from tcjit.jit.function import listed
from tcjit.kernel import Kernel, make_kernel
from tcjit.lang.binding import Shape
from tcjit.lang.check.function import InputType
from tcjit.lang.dtypes import LITERAL_TYPES, DType, promote
from tcjit.lang.parser import parse_function
from tcjit.lang.source import Source
from tcjit.options.options import OptionsLike
from tcjit.runtime.arrays.tensors import is_compiling
from tcjit.runtime.arrays.view import dtype_named
from tcjit.runtime.call.arguments import Scalar, input_type
from tcjit.support.messages import counted

_Labels = tuple[str, ...]  # letters, and dot0, dot1... for the dimensions of an ellipsis, counted from the last
_TracedShape = tuple[int | None, ...]  # with None for a symbolic length

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order that NumPy numbers them
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_MAX_SIGNATURES = 4096
_GUESSED_LENGTH = 4096
_by_signature: dict[Hashable, Kernel] = {}


def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    options: OptionsLike = None,
    device: Any = None,
    dynamic: str | Sequence[str] = "",
    optimize: object = True,
) -> Any:
    """As `numpy.einsum`: subscripts and then the operands, or each operand followed by a list of its labels.

    It computes in `dtype`, or in the type of a wider `out`.
    `dynamic` has the letters whose lengths may change without compiling again. `optimize` is accepted for NumPy's sake:
    the order is always chosen. The other keywords are a Kernel's.
    """
    subscripts, arrays = _split(operands)
    if is_compiling():
        return _traced(subscripts, arrays, dynamic, dtype, out, options=options, device=device)
    kernel = _kernel(subscripts, arrays, dynamic, dtype, out)
    if out is None and options is None and device is None:
        return kernel(*arrays)
    return kernel(*arrays, out=out, options=options, device=device)


def einsum_kernel(*operands: Any, dtype: Any = None, dynamic: str | Sequence[str] = "") -> Kernel:
    """The Kernel that `einsum` calls for these operands, to tune or to inspect."""
    return _kernel(*_split(operands), dynamic, dtype)


def _split(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    if len(operands) < 2:
        raise ArgumentError("einsum takes subscripts and at least one operand, as in einsum('ij,jk->ik', a, b)")
    if isinstance(operands[0], str):
        return operands[0], operands[1:]
    paired = len(operands) // 2 * 2
    terms, output = map(_spell, operands[1:paired:2]), [f"->{_spell(each)}" for each in operands[paired:]]
    return ",".join(terms) + "".join(output), operands[:paired:2]


def _spell(labels: Any) -> str:
    try:
        return "".join("..." if each is ... else dict(enumerate(_LETTERS))[operator.index(each)] for each in labels)
    except (TypeError, KeyError):
        raise ArgumentError(f"einsum: labels are lists of numbers from 0 to 51 and '...', not {labels!r}") from None


def _traced(subscripts: str, arrays: Sequence[Any], dynamic: Any, dtype: Any, out: Any, **keywords: Any) -> Any:
    """torch.compile traces this function."""
    from tcjit.pytorch.outlines import Named, outline_of

    outlines, outs = (tuple([outline_of(each) for each in side]) for side in (arrays, listed(out)))
    handle, mistake = _handle(subscripts, outlines, dynamic, dtype, outs)
    if mistake:  # PyTorch shows this, or else runs the call eagerly, which raises the real one
        raise ArgumentError(mistake)
    return HOOKS.trace(Named("einsum", handle), arrays, out=out, **keywords)


def _handle(subscripts: str, operands: Sequence[Any], dynamic: Any, dtype: Any, outs: Sequence[Any]) -> tuple[str, str]:
    """That of the kernel for these outlines, or else what is wrong with them."""
    from tcjit.pytorch.portable import from_handle

    def described(each: Any) -> Described:
        return Placeholder(each[0], dtype_named(each[1])) if isinstance(each, tuple) else Scalar(each)

    try:
        given, held = (list(map(described, side)) for side in (operands, outs))
        handle = _for_outlines(subscripts, given, _letters(dynamic), dtype, held).__tcjit__.handle
    except Error as mistake:
        return "", str(mistake)
    from_handle(handle)  # which keeps it alive for the graph
    return handle, ""


vars(_handle)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result does


def _letters(dynamic: str | Sequence[str]) -> str:
    """The warning about recompiling names them as sizes."""
    if not isinstance(dynamic, Sequence) or not all(isinstance(each, str) for each in dynamic):
        raise ArgumentError(f"einsum: dynamic= takes letters of the subscripts, such as 'bt', not {dynamic!r}")
    return re.sub(r"dot\d+", "...", "".join(dynamic).replace(_size(""), ""))


def _kernel(
    subscripts: str, arrays: Sequence[Any], dynamic: str | Sequence[str], dtype: Any, out: Any = None
) -> Kernel:
    if not isinstance(dynamic, str):
        dynamic = _letters(dynamic)
    try:
        wanted = None if dtype is None and out is None else (str(dtype), None if out is None else out.dtype)
        key: Hashable = subscripts, dynamic, wanted, *[(each.shape, each.dtype) for each in arrays]
        if kernel := _by_signature.get(key):
            return kernel
    except (AttributeError, TypeError, RuntimeError):  # a Python number, or an array with no plain shape
        key = None
    arguments = [outline(f"operand {at}", each) for at, each in enumerate(arrays)]
    kernel = _for_outlines(subscripts, arguments, dynamic, dtype, [outline("out=", each) for each in listed(out)])
    if len(_by_signature) > _MAX_SIGNATURES:
        _by_signature.clear()
    if key:
        _by_signature[key] = kernel
    return kernel


def _for_outlines(
    subscripts: str, arguments: Sequence[Described], dynamic: str, dtype: Any, outs: Sequence[Described]
) -> Kernel:
    symbolic = type(None), getattr(sys.modules.get("torch"), "SymInt", ())
    shapes = [tuple(None if isinstance(n, symbolic) else int(n) for n in each.shape) for each in arguments]
    types = list(map(input_type, arguments))
    text, sizes = _program(subscripts, shapes, types, _computed_type(types, dtype, outs))
    if unknown := [letter for letter in dynamic if letter.isalpha() and letter not in subscripts]:
        raise ArgumentError(f"einsum: dynamic= has '{unknown[0]}', which is not in '{subscripts}'")
    varying = [label for label in sizes if label in dynamic or (label.startswith("dot") and "..." in dynamic)]
    return _defined(text, tuple(map(_size, varying)))


@lru_cache(maxsize=1024)
def _defined(text: str, dynamic: tuple[str, ...]) -> Kernel:
    """Narrow sums wrap here as they do in NumPy, so the language's warning about them is left out."""
    return make_kernel(Comprehension(parse_function(Source(text, "<einsum>")), warn=False).with_dynamic(dynamic))


def _size(label: str) -> str:
    return f"len_{label}"


def _program(
    subscripts: str, traced: Sequence[_TracedShape], types: Sequence[InputType], dtype: DType
) -> tuple[str, dict[str, int]]:
    """The text, and the length of each label."""
    terms, output = _parse(subscripts, traced)
    shapes = _with_guesses(terms, traced)
    lengths = _lengths(terms, shapes)
    parameters, factors = [], []
    for at, (labels, shape, given) in enumerate(zip(terms, shapes, types, strict=True)):
        kept = [label if length == lengths[label] else None for label, length in zip(labels, shape, strict=True)]
        parameters.append(f"{given.dtype}({', '.join(_size(label) if label else '1' for label in kept)}) op{at}")
        read = f"op{at}({', '.join(label or '0' for label in kept)})"
        factors.append((read if given.dtype is dtype else f"{dtype}({read})", tuple(filter(None, kept))))

    statements = []
    for step, chosen in enumerate(steps := _order([labels for _, labels in factors], output, lengths), start=1):
        taken, factors = [factors[at] for at in chosen], [each for at, each in enumerate(factors) if at not in chosen]
        needed = {*output, *(label for _, labels in factors for label in labels)}
        used = tuple(dict.fromkeys(label for _, labels in taken for label in labels))
        name = "result" if step == len(steps) else f"step{step}"
        left = output if step == len(steps) else tuple(label for label in used if label in needed)
        factors.append((f"{name}({', '.join(left)})", left))
        # A sum, even of one term, keeps a step in float where 16 bits could overflow.
        assignment = "+=!" if len(left) < len(used) or (dtype.is_narrow and step < len(steps)) else "="
        statements.append(f"    {factors[-1][0]} {assignment} {' * '.join(read for read, _ in taken)}\n")
    return f"def einsum({', '.join(parameters)}) -> (result) {{\n{''.join(statements)}}}", lengths


def _parse(subscripts: str, shapes: Sequence[_TracedShape]) -> tuple[list[_Labels], _Labels]:
    def mistake(message: str) -> ProgramError:
        return ProgramError(f"einsum('{subscripts}'): {message}")

    def labels(term: str, rank: int | None, most_dots: int = 0) -> _Labels:
        if not (match := _TERM.fullmatch(term)):
            raise mistake(f"'{term}' must be letters, with at most one '...'")
        dots = most_dots if rank is None else rank - len(match[1] + match[3])
        if dots < 0 or (dots and not match[2]):
            unlettered = "needs '...' for the dimensions that have no letter"
            raise mistake(f"'{term}' {unlettered if rank is None else f'does not fit rank {rank}'}")
        return (*match[1], *(f"dot{dim}" for dim in reversed(range(dots))), *match[3])

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(written := left.split(",")) != len(shapes):
        raise mistake(f"it has {counted(len(written), 'term')}, but {counted(len(shapes), 'operand')}")
    terms = [labels(term, len(shape)) for term, shape in zip(written, shapes, strict=True)]
    every = [label for term in terms for label in term]
    if not arrow:
        right = "..." + "".join(letter for letter in _LETTERS if every.count(letter) == 1)
    output = labels(right, None, len({label for label in every if label.startswith("dot")}))
    for label in output:
        if label not in every or output.count(label) > 1:
            raise mistake(f"the output has '{label}' " + ("twice" if label in every else "but no operand does"))
    return terms, output


def _with_guesses(terms: Sequence[_Labels], shapes: Sequence[_TracedShape]) -> list[Shape]:
    """A symbolic length is taken not to be broadcast. The kernel checks that at each call."""
    dims = [list(zip(labels, shape, strict=True)) for labels, shape in zip(terms, shapes, strict=True)]
    known = {label: n for each in dims for label, n in each if n is not None and n != 1}
    return [tuple(known.get(label, _GUESSED_LENGTH) if n is None else n for label, n in each) for each in dims]


def _lengths(terms: Sequence[_Labels], shapes: Sequence[Shape]) -> dict[str, int]:
    """A length of 1 is broadcast against another operand's, but not along a diagonal."""
    lengths: dict[str, int] = {}
    for at, (labels, shape) in enumerate(zip(terms, shapes, strict=True)):
        for label, length in zip(labels, shape, strict=True):
            own, known = shape[labels.index(label)], lengths.get(label, 1)
            if own != length or (known != length and 1 not in (known, length)):
                name, other = "..." if label.startswith("dot") else label, known if own == length else own
                raise ShapeError(f"einsum: '{name}' has length {other}, but {length} in operand {at} of shape {shape}")
            lengths[label] = known if length == 1 else length
    return lengths


def _result_type(types: Sequence[InputType]) -> DType:
    """As in the language, a Python number counts as a literal, unless there is nothing else."""
    arrays = [each.dtype for each in types if not each.is_number]
    dtype = _common_type(arrays or [each.dtype for each in types])
    numbers = [LITERAL_TYPES.get(each.dtype, each.dtype) for each in types if each.is_number]
    if DType.COMPLEX64 in numbers:
        return dtype.as_complex
    if not arrays or dtype.is_float:
        return dtype
    return dtype if dtype is DType.UINT64 and DType.FLOAT32 not in numbers else _common_type([dtype, *numbers])


def _common_type(dtypes: Sequence[DType]) -> DType:
    """The language's promotion, but NumPy's for integers, which holds both a signed and an unsigned one."""
    if any(each.is_float for each in dtypes):
        return reduce(promote, dtypes)
    return dtype_named(np.result_type(*(each.numpy for each in dtypes)).name)


def _computed_type(types: Sequence[InputType], dtype: Any, outs: Sequence[Described]) -> DType:
    computed = _result_type(types)
    if dtype is not None:
        computed = _named_type(dtype)
        for given in (each.dtype for each in types if not each.is_number):
            if _common_type([given, computed]) is not computed:
                raise ArgumentError(f"einsum: dtype={computed} cannot hold a {given} operand; convert that first")
        if not computed.is_complex and any(each.dtype.is_complex for each in types):
            raise ArgumentError(f"einsum: dtype={computed} cannot hold a complex number; take its real part first")
        if not computed.is_float and any(each.dtype.is_float for each in types):
            raise ArgumentError(f"einsum: dtype={computed} cannot hold a float; convert that first")
    for out in outs:
        if (held := out.dtype) and _common_type([computed, held]) is held:
            computed = held
    return computed


def _named_type(dtype: Any) -> DType:
    """The type for a dtype of NumPy, JAX or PyTorch."""
    name = str(dtype).removeprefix("torch.")
    try:
        return dtype_named(name if name == "bfloat16" or name != str(dtype) else np.dtype(dtype).name)
    except TypeError:
        raise ArgumentError(f"einsum: dtype= takes a type such as numpy.float32, not {dtype!r}") from None


def _order(terms: Sequence[_Labels], output: _Labels, lengths: dict[str, int]) -> Sequence[Sequence[int]]:
    """The positions of the factors that each step takes off the list, to whose end it adds their product."""
    if len(terms) < 3:
        return [range(len(terms))]
    import opt_einsum

    symbols = {label: opt_einsum.get_symbol(at) for at, label in enumerate(lengths)}
    *inputs, result = ("".join(symbols[label] for label in labels) for labels in (*terms, output))
    shapes = [tuple(max(lengths[label], 1) for label in labels) for labels in terms]
    return list(opt_einsum.contract_path(f"{','.join(inputs)}->{result}", *shapes, shapes=True)[0])
