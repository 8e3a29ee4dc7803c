"""Types. They are immutable, and equality ignores origins.

The variables here hold no value: a solver maps them. `str()` of a type is an annotation that the
reader accepts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from relayish.diagnostics import Origin, error
from relayish.immutable import immutable
from relayish.ir import dtypes as dt
from relayish.ir.dims import UNKNOWN, Dim, DimVar, Symbol

FLOATS: frozenset[str] = frozenset(one for one in dt.COMPUTED if one.is_float)
INTS: frozenset[str] = frozenset(one for one in dt.COMPUTED if one.is_int)
BOOLS: frozenset[str] = frozenset({dt.BOOL})
NUMBERS = FLOATS | INTS
COMPLEXES: frozenset[str] = frozenset({dt.COMPLEX64, dt.COMPLEX128})
ALL_DTYPES = NUMBERS | BOOLS | COMPLEXES


@immutable(slots=True)
class DType:
    name: str
    origin: Origin | None = field(default=None, compare=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy reads this attribute, so `np.zeros(3, ry.float32)` works."""
        return np.dtype(self.name)

    def __call__(self, value: Any) -> Any:
        """Cast, inside a model or outside."""
        return value.astype(self) if hasattr(value, "astype") else self.dtype.type(value)

    def from_bits(self, bits: int) -> Any:
        """The scalar with this bit pattern: how printed IR spells a NaN with a payload."""
        return np.array(bits, f"uint{8 * self.dtype.itemsize}").view(self.dtype)[()]

    def __repr__(self) -> str:
        return f"ry.{self.name}"


float32, float64 = DType(dt.FLOAT32), DType(dt.FLOAT64)
int32, int64, bool_ = DType(dt.INT32), DType(dt.INT64), DType(dt.BOOL)
complex64, complex128 = DType(dt.COMPLEX64), DType(dt.COMPLEX128)
_PYTHON_DTYPES = {float: float32, int: int64, bool: bool_, complex: complex64}


def as_dtype(spec: Any) -> DType | None:
    """The dtype that a relayish, NumPy or Python spelling names, if a model has it."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, type) and spec in _PYTHON_DTYPES:
        return _PYTHON_DTYPES[spec]
    if isinstance(spec, np.dtype) or (isinstance(spec, type) and issubclass(spec, np.generic)):
        spec = np.dtype(spec).name
    return DType(spec) if isinstance(spec, str) and spec in ALL_DTYPES else None


@immutable(slots=True, eq=False)
class DTypeVar:
    """A dtype still to be found, one of `allowed`."""

    allowed: frozenset[str] = ALL_DTYPES
    origin: Origin | None = None
    default: str | None = None


@immutable(slots=True)
class Shape:
    dims: tuple[Dim, ...]
    origin: Origin | None = field(default=None, compare=False)


class ShapeVar:
    """A shape whose rank is still to be found."""

    __slots__ = ()


SCALAR = Shape(())


class Type:
    __slots__ = ()

    def __repr__(self) -> str:
        return format_type(self)

    def __or__(self, other: object) -> Type:
        """`Tensor[3] | None`: None there is an option, which has no type."""
        return self if other is None else NotImplemented

    def _repr_html_(self) -> str:
        from html import escape

        return f"<code>{escape(repr(self))}</code>"


@immutable(slots=True, eq=False, repr=False)
class TypeVar(Type):
    name: str = ""


@immutable(slots=True, repr=False)
class NeverType(Type):
    """The type of no value: the element of a list that is always empty."""


NEVER = NeverType()


@immutable(slots=True, repr=False)
class TensorType(Type):
    extent: Shape | ShapeVar
    dtype: DType | DTypeVar

    @property
    def shape(self) -> tuple[Dim, ...]:
        assert isinstance(self.extent, Shape), "the rank is not known"
        return self.extent.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def element(self) -> dt.Element:
        assert isinstance(self.dtype, DType), "the dtype is not known"
        return dt.RECORDS[self.dtype.name]


@immutable(slots=True, repr=False)
class TupleType(Type):
    """A tuple, or with `names` a record. The record of no names is None."""

    fields: tuple[Type, ...]
    names: tuple[str, ...] | None = None
    origin: Origin | None = field(default=None, compare=False)


@immutable(slots=True, repr=False)
class FuncType(Type):
    params: tuple[Type, ...]
    result: Type


@dataclass(eq=False)
class Constructor:
    name: str
    data: DataDef
    field_names: tuple[str, ...]
    cls: type | None = None
    field_types: tuple[Type, ...] = ()

    @property
    def tag(self) -> int:
        return self.data.constructors.index(self)

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class DataDef:
    """An algebraic data type. `sizes` are the named sizes in its fields: implicit parameters."""

    name: str
    params: tuple[TypeVar, ...] = ()
    constructors: list[Constructor] = field(default_factory=list)
    sizes: tuple[Symbol, ...] = ()
    builtin: bool = False
    resolve: Callable[[], None] | None = None

    def complete(self) -> DataDef:
        """Read the field annotations, which may name classes defined later than this one."""
        if self.resolve is not None:
            self.resolve()
        return self

    def __deepcopy__(self, memo: Any) -> DataDef:
        return self


@immutable(slots=True, repr=False)
class DataType(Type):
    """`sizes` gives a value to each of `data.sizes`; None leaves them to their own names."""

    data: DataDef
    args: tuple[Type, ...] = ()
    sizes: Shape | ShapeVar | None = None
    origin: Origin | None = field(default=None, compare=False)

    def fields(self, constructor: Constructor) -> tuple[Type, ...]:
        """The types of a constructor's fields in this instance."""
        types: dict[Type, Type] = dict(zip(self.data.params, self.args, strict=True))
        given = self.sizes.dims if isinstance(self.sizes, Shape) else ()
        sizes: dict[Symbol | DimVar, Dim] = dict(zip(self.data.sizes, given, strict=False))

        def instance(part: Type) -> Type:
            if isinstance(part, TypeVar):
                return types.get(part, part)
            return map_dims(map_children(part, instance), lambda d: d.substitute(sizes.get))

        return tuple(instance(t) for t in constructor.field_types)


UNIT, NONE = TupleType(()), TupleType((), ())
_TEXT = "\0"
INT, FLOAT, BOOL = TensorType(SCALAR, int64), TensorType(SCALAR, float32), TensorType(SCALAR, bool_)


def tensor(shape: Any, dtype: DType | DTypeVar | str = float32) -> TensorType:
    dtype = DType(dtype) if isinstance(dtype, str) else dtype
    return TensorType(Shape(tuple(Dim.of(d) for d in shape)), dtype)


def of_text(text: str) -> TupleType:
    """A string, such as a record's key, is known from its type alone."""
    return TupleType((UNIT,), (_TEXT + text,))


def text_of(type_: Type | None) -> str | None:
    names = getattr(type_, "names", None)
    return names[0][1:] if names and names[0].startswith(_TEXT) else None


def children(type_: Type) -> tuple[Type, ...]:
    match type_:
        case TupleType():
            return type_.fields
        case FuncType():
            return (*type_.params, type_.result)
        case DataType():
            return type_.args
    return ()


def map_children(type_: Type, change: Callable[[Type], Type]) -> Type:
    match type_:
        case TupleType():
            return TupleType(tuple(map(change, type_.fields)), type_.names, type_.origin)
        case FuncType():
            return FuncType(tuple(map(change, type_.params)), change(type_.result))
        case DataType():
            return DataType(type_.data, tuple(map(change, type_.args)), type_.sizes, type_.origin)
    return type_


def map_dims(type_: Type, change: Callable[[Dim], Dim]) -> Type:
    """Change the sizes that `type_` holds itself, not those of its children."""
    if isinstance(type_, TensorType) and isinstance(type_.extent, Shape):
        return TensorType(Shape(tuple(map(change, type_.shape)), type_.extent.origin), type_.dtype)
    if isinstance(type_, DataType) and type_.data.sizes and not isinstance(type_.sizes, ShapeVar):
        given = type_.sizes.dims if type_.sizes else map(Dim.of, type_.data.sizes)
        return DataType(type_.data, type_.args, Shape(tuple(map(change, given))), type_.origin)
    return type_


def parts(type_: Type) -> Iterator[Type]:
    """The type and every type inside it."""
    stack = [type_]
    while stack:
        part = stack.pop()
        yield part
        stack.extend(reversed(children(part)))


def dims_in(type_: Type) -> Iterator[Dim]:
    for part in parts(type_):
        if isinstance(part, TensorType) and isinstance(part.extent, Shape):
            yield from part.shape
        elif isinstance(part, DataType) and isinstance(part.sizes, Shape):
            yield from part.sizes.dims


def without_sizes(type_: Type) -> Type:
    """The same structure, ranks and dtypes, with every size left to run time."""
    return map_dims(map_children(type_, without_sizes), lambda _: UNKNOWN)


class _TensorAnnotation:
    """`Tensor[B, 4 * H]` or `Tensor[N, ry.int64]`: float32 unless a dtype comes last.

    `None` is a size known only at run time, and `...` leaves the rank to inference.
    """

    def __getitem__(self, items: Any) -> TensorType:
        sizes = list(items) if isinstance(items, tuple) else [items]
        dtype = as_dtype(sizes[-1]) if sizes else None
        if dtype is not None:
            sizes.pop()
        if len(sizes) == 1 and sizes[0] is Ellipsis:
            return TensorType(ShapeVar(), dtype or float32)
        return TensorType(Shape(tuple(map(as_dim, sizes))), dtype or float32)

    def __or__(self, other: object) -> Any:
        return self if other is None else NotImplemented

    def __repr__(self) -> str:
        return "Tensor"


def as_dim(size: Any) -> Dim:
    if size is None:
        return UNKNOWN
    if isinstance(size, str) and size.isidentifier():
        return Dim.of(Symbol(size))
    if isinstance(size, int | np.integer) and not isinstance(size, bool):
        size = Dim.of(int(size))
    if isinstance(size, Dim) and (size.value is None or size.value >= 0):
        return size
    raise error(
        "bad-annotation",
        f"{size!r} is neither a size nor a dtype",
        hint="a size is a whole number, a name from ry.dims, or None; the dtype comes last",
    )


Tensor: Any = _TensorAnnotation()
Speller: TypeAlias = Callable[[DataDef], str]
_SCALAR_NAMES: dict[str, str] = {dt.FLOAT32: "float", dt.INT64: "int", dt.BOOL: dt.BOOL}


def format_type(type_: Type, spell: Speller | None = None) -> str:
    """Annotation text. Without `spell`, functions are written with an arrow, for people."""
    names: dict[TypeVar, str] = {}

    def text(part: Type) -> str:
        match part:
            case TensorType(ShapeVar(), DTypeVar()) if spell:
                return "Tensor"
            case TensorType():
                return _format_tensor(part)
            case TupleType(fields, None):
                return f"tuple[{', '.join(map(text, fields)) or '()'}]"
            case TupleType((), ()):
                return "None"
            case TupleType() if not spell and text_of(part) is not None:
                return f"the string {text_of(part)!r}"
            case TupleType(fields, keys) if keys is not None:
                pairs = ", ".join(f"{k!r}: {text(f)}" for k, f in zip(keys, fields, strict=True))
                return f"Record[{{{pairs}}}]"
            case FuncType(params, result):
                listed = ", ".join(map(text, params))
                form = "Callable[[{}], {}]" if spell else "({}) -> {}"
                return form.format(listed, text(result))
            case DataType(data, args, sizes):
                items = [*map(text, args), *map(str, getattr(sizes, "dims", ()))]
                name = spell(data) if spell else data.name
                return f"{name}[{', '.join(items)}]" if items else name
            case TypeVar(name):
                return name or ("Any" if spell else names.setdefault(part, f"T{len(names)}"))
        return "Never"

    return text(type_)


def _format_tensor(type_: TensorType) -> str:
    items = [*map(str, type_.shape)] if isinstance(type_.extent, Shape) else ["..."]
    if isinstance(type_.dtype, DTypeVar):
        if not items:
            return "scalar" if dt.FLOAT32 in type_.dtype.allowed else "int"
        if type_.dtype.allowed <= INTS:
            items.append("ry.int64")
    elif not items and type_.dtype.name in _SCALAR_NAMES:
        return _SCALAR_NAMES[type_.dtype.name]
    elif type_.dtype.name != dt.FLOAT32:
        items.append(repr(type_.dtype))
    return f"Tensor[{', '.join(items)}]"
