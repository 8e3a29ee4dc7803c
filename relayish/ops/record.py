"""The record that describes an operator, and what its type rule may ask of inference."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, NoReturn, Protocol, TypeAlias, TypeVar

from relayish.diagnostics import error
from relayish.immutable import immutable
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim

Static: TypeAlias = "Dim | tuple[Static, ...] | None"
"""What is known of an integer, or of a tuple of them, before the program runs."""
Operand: TypeAlias = int | ty.Type
Element: TypeAlias = ty.DType | ty.DTypeVar
F = TypeVar("F", bound=Callable[..., Any])
SIZES_DIFFER = "sizes that must be equal differ: {} and {}"


class Context(Protocol):
    """One use of an operator. A method that needs what is not yet known suspends the rule, which
    then runs again from its start, so a rule must be safe to repeat."""

    attrs: ir.Attrs
    count: int
    knows_arguments: bool
    """Whether the entry's arguments are known. If not, some types never will be."""
    converts: bool
    """Whether bools and integers are converted where they meet other numbers, as in NumPy."""
    lenient: bool
    """Set for a second try: assume less of what is not known yet."""

    def means(self, build: Callable[..., Any]) -> NoReturn:
        """This use stands for what `build` makes of nodes for the operands. Inference types that
        instead, and no later stage sees the operator. A Python bool decides a branch."""

    def known(self, operand: Operand) -> ty.Type | None:
        """The operand's type, if its outermost form is known. It does not wait."""

    def is_scalar(self, operand: Operand) -> bool:
        """Whether the tensor is known to have no axes. It does not wait."""

    def is_list(self, operand: Operand) -> None:
        """Require a list, and if nothing is known of the operand make it one."""

    def function(self, operand: int) -> Callable[..., Any]:
        """For `means`: calls a function operand, if possible at other types each time."""

    def type(self, operand: Operand) -> ty.Type:
        """The operand's type, once its outermost form is known."""

    def tensor(self, operand: Operand, allowed: frozenset[str] = ty.ALL_DTYPES) -> ty.TensorType:
        """The operand as a tensor, once its rank is known."""

    def dtype(self, *operands: Operand, allowed: frozenset[str] = ty.ALL_DTYPES) -> Element:
        """The one dtype of these tensors. It does not wait for their ranks."""

    def candidates(self, dtype: Element, wait: bool = False) -> frozenset[str]:
        """The names that `dtype` may still take. With `wait`, suspend until they are fewer."""

    def fresh(self, allowed: frozenset[str], default: str | None = None) -> Element:
        """A dtype for the result to take from whatever it meets."""

    def paired(self, dtype: Element, table: Mapping[Any, Any]) -> Element:
        """What `table` makes of `dtype`. Whichever of the two is found first decides the other."""

    def gives(self, dtype: Element) -> None:
        """Say, ahead of any waiting, that the result is a tensor of this dtype."""

    def tied(self, left: ty.Type, right: ty.Type) -> bool:
        """If nothing is known of either type, make the two one and say so. It does not wait."""

    def same(self, left: Dim, right: Dim, what: str, hint: str | None = None) -> Dim:
        """Require two sizes to be equal. `what` completes "... differ"."""

    def multiple(self, size: Dim, factor: Dim, code: str, message: str) -> Dim:
        """Require `size` to be a multiple of `factor`, and give the quotient."""

    def static(self, operand: int) -> Static: ...

    def fail(self, code: str, message: str, *evidence: Any, hint: str | None = None) -> NoReturn:
        """Reject this use. `evidence` are the sizes, shapes and dtypes whose origins to show."""


class Family(enum.Enum):
    """Passes ask for the family, and the backend lowers by it."""

    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    CONTRACTION = "contraction"
    VIEW = "view"
    GATHER = "gather"
    CREATE = "create"
    STRUCTURE = "structure"
    MACRO = "macro"


class Fault(Exception):
    """An operator's NumPy meaning raises this; the interpreter adds the place."""

    def __init__(self, code: str, message: str) -> None:
        self.code, self.message = code, message


@immutable()
class Op:
    """One operator.

    rule      the result's type
    evaluate  the meaning, on NumPy values and the attributes; None for a `macro`
    arity     the number of operands; None for any number above zero
    attrs     a check for each attribute
    fails     whether operands of the right shapes can still make it fail
    lanes     for an elementwise operator, its native code, written on `vectors.Value`s
    expand    the same thing in other operators, given the operands' nodes and `types`, or None to
              stay. The backend needs to know only what is left
    native    whether the backend has quicker code for it than its expansion gives
    effect    whether it acts outside the model, so that it runs just when and as often as written
    sees_type whether `evaluate` and `expand` are given the result's type, as `result`
    static    the value of an integer result, where sizes decide it
    """

    name: str
    family: Family
    rule: Callable[[Context], ty.Type]
    evaluate: Callable[..., Any]
    arity: int | None = 1
    attrs: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    fails: Callable[[ir.Prim], bool] | bool = False
    lanes: Callable[..., Any] | None = None
    expand: Callable[..., Any] | None = None
    static: Callable[[Context], Static] | None = None
    allowed: frozenset[str] = ty.ALL_DTYPES
    native: bool = False
    sees_type: bool = False
    effect: bool = False


REGISTRY: dict[str, Op] = {}


def define(name: str, family: Family, rule: Any, evaluate: Any, **traits: Any) -> Op:
    assert name not in REGISTRY, name
    REGISTRY[name] = Op(name, family, rule, evaluate, **traits)
    return REGISTRY[name]


def macro(name: str, arity: int | None = 1, **attrs: Callable[[Any], bool]) -> Callable[[F], F]:
    """Define an operator by what it stands for at its operands' types.

    The function is given the context, a node for each operand and the attributes. That one
    definition gives the operator's type, its meaning, its native code and its gradient.
    """

    def register(build: F) -> F:
        def rule(c: Context) -> ty.Type:
            c.means(lambda *operands: build(c, *operands, **c.attrs))

        define(name, Family.MACRO, rule, None, arity=arity, attrs=attrs)
        return build

    return register


def fails_on_values(expr: ir.Prim) -> bool:
    fails = REGISTRY[expr.op].fails
    return fails if isinstance(fails, bool) else fails(expr)


def public(function: F) -> F:
    """Mark a function of `relayish.ops`: a model may call it, or pass it as a function."""
    code, optional = function.__code__, len(function.__defaults__ or ())
    function.operands = code.co_varnames[: code.co_argcount - optional]  # type: ignore[attr-defined]
    return function


def derived(**attrs: Callable[[Any], bool]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A `macro`, and its public function: the same one, without its first parameter."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        whole = inspect.signature(build)
        signature = whole.replace(parameters=list(whole.parameters.values())[1:])
        name, names = build.__name__, [name for name in signature.parameters if name not in attrs]
        macro(name, len(names), **attrs)(build)

        @functools.wraps(build)
        def function(*args: Any, **kwargs: Any) -> Any:
            (given := signature.bind(*args, **kwargs)).apply_defaults()
            operands = [as_tuple(given.arguments.pop(key)) for key in names]
            return graph.prim(name, *operands, **given.arguments)

        needed = (
            key for key, param in signature.parameters.items() if param.default is param.empty
        )
        vars(function).update(__signature__=signature, operands=tuple(needed))
        return function

    return register


def is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**62


def is_ints(value: Any) -> bool:
    return isinstance(value, tuple) and all(map(is_int, value))


def is_axes(value: Any) -> bool:
    return value is None or is_int(value) or is_ints(value)


def is_axis(value: Any) -> bool:
    return value is None or is_int(value)


def is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_names(names: Any) -> bool:
    return isinstance(names, tuple) and all(map(is_text, names))


def is_dtype(value: Any) -> bool:
    return value is None or isinstance(value, ty.DType)


def dtype_attr(spec: Any) -> ty.DType | None:
    dtype = ty.as_dtype(spec)
    if dtype is None and spec is not None:
        hint = "the dtypes are ry.float32, ry.float64, ry.int32, ry.int64, ry.bool and ry.complex64"
        raise error("bad-attribute", f"{spec!r} is not a dtype", graph.here(), hint=hint)
    return dtype


def shaped(shape: Sequence[Dim], dtype: Element) -> ty.TensorType:
    return ty.TensorType(ty.Shape(tuple(shape)), dtype)


def axis_of(c: Context, x: ty.TensorType, axis: int, extra: int = 0) -> int:
    """`axis` counted from the front, in `x` with `extra` axes added."""
    rank = x.rank + extra
    if not -rank <= axis < rank:
        c.fail("rank-mismatch", f"there is no axis {axis} in a tensor of rank {rank}", x.extent)
    return axis % rank


def axes_of(c: Context, x: ty.TensorType, axes: Any, extra: int = 0) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(x.rank))
    found = tuple(axis_of(c, x, a, extra) for a in (axes if isinstance(axes, tuple) else (axes,)))
    if len(set(found)) < len(found):
        c.fail("bad-attribute", f"an axis is repeated in {axes}")
    return found


def normal_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """`axes_of`, for attributes that the type rule has accepted."""
    if axes is None:
        return tuple(range(rank))
    return tuple(axis % rank for axis in (axes if isinstance(axes, tuple) else (axes,)))


def broadcast(c: Context, *shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    """NumPy's broadcasting, except that only a size known to be 1 stretches."""
    longest = max(shapes, key=len)
    result = list(longest)
    for shape in shapes:
        if shape is longest:
            continue
        first = next(s for s in shapes if s is shape or s is longest) is shape
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != 1:
                pair = (shape[axis], result[axis]) if first else (result[axis], shape[axis])
                swapped = len(shape) == 2 and tuple(shape[::-1]) == tuple(longest[-2:])
                hint = "one side looks transposed: try `.T`" if swapped else None
                result[axis] = c.same(*pair, f"the sizes on axis {len(result) + axis}", hint)
    return tuple(result)


def integer(c: Context, operand: Operand, what: str) -> None:
    x = c.tensor(operand, ty.INTS)
    if x.rank:
        c.fail("rank-mismatch", f"{what} must be one integer, not a tensor", x.extent)


def size_of(c: Context, operand: int, what: str) -> Dim:
    """An integer operand as a size: `UNKNOWN` unless constants and other sizes decide it."""
    integer(c, operand, what)
    known = c.static(operand)
    return known if isinstance(known, Dim) else UNKNOWN


def sizes_of(c: Context, operand: int) -> list[Dim]:
    """A shape operand: a tuple of integers, or one integer."""
    given = c.type(operand)
    if not isinstance(given, ty.TupleType):
        return [size_of(c, operand, "a size")]
    for item in given.fields:
        integer(c, item, "a size")
    known = c.static(operand)
    if not isinstance(known, tuple):
        return [UNKNOWN] * len(given.fields)
    return [size if isinstance(size, Dim) else UNKNOWN for size in known]


def as_tuple(items: Any) -> Any:
    """Where an operator takes a fixed sequence, a Python list is one."""
    return tuple(items) if isinstance(items, list) else items
