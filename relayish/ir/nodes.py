"""IR nodes: flat blocks of bindings in single-assignment form, with Python's structured exits.

Every operand is an atom. Functions are all global; a closure is one with its leading arguments
given. Three forms share these classes:

- *source*: polymorphic and higher-order. A variable's `type` is an optional annotation.
- *core*: every variable and constant has a type with known rank and dtype.
- *loop form*: core, first-order, with recursion turned into `Loop` wherever that is possible.

Binding a value to a typed variable checks, at run time, each constant size that its source left
unknown. No branch or loop has a result or a parameter that nothing reads.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from relayish.diagnostics import NOWHERE, Span
from relayish.immutable import immutable
from relayish.ir import frozen
from relayish.ir import types as ty
from relayish.ir.quantized import Quantized, Stored

Attrs: TypeAlias = Mapping[str, Any]


@immutable(slots=True, eq=False)
class Var:
    """`name` is the user's, for display only; a temporary has none."""

    name: str = ""
    type: ty.Type | None = None
    span: Span = field(default=NOWHERE, repr=False)
    type_span: Span | None = field(default=None, repr=False)


@immutable(slots=True, eq=False)
class Const:
    """A NumPy scalar, or a Python number, which takes the dtype of what it meets."""

    value: Any
    span: Span = field(default=NOWHERE, repr=False)

    @property
    def type(self) -> ty.TensorType | None:
        if isinstance(self.value, np.generic):
            return _tensor((), self.value.dtype)
        return None


@immutable(slots=True, eq=False)
class Weight:
    """A named constant tensor: frozen, and of rank 1 or more."""

    name: str
    stored: Stored = field(repr=False)
    span: Span = field(default=NOWHERE, repr=False)

    @property
    def value(self) -> np.ndarray:
        """Of a quantized weight, a new array."""
        return self.stored.widened() if isinstance(self.stored, Quantized) else self.stored

    @property
    def quantized(self) -> Quantized | None:
        return self.stored if isinstance(self.stored, Quantized) else None

    @property
    def type(self) -> ty.TensorType:
        return _tensor(self.stored.shape, self.stored.dtype)


@functools.lru_cache(maxsize=4096)
def _tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> ty.TensorType:
    return ty.tensor(shape, dtype.name)


BACKWARD = "the backward pass of "
"""How the title of a function that differentiation wrote begins."""
Atom: TypeAlias = Var | Const | Weight


@immutable(slots=True, eq=False)
class Expr:
    args: tuple[Atom, ...]


@immutable(slots=True, eq=False)
class Prim(Expr):
    """An operator, by its name in the registry."""

    op: str
    attrs: Attrs = field(default_factory=dict)


@immutable(slots=True, eq=False)
class Call(Expr):
    function: str


@immutable(slots=True, eq=False)
class Closure(Expr):
    """`function` with its leading arguments given."""

    function: str


@immutable(slots=True, eq=False)
class Apply(Expr):
    """Calls the function value `args[0]` on the rest."""


@immutable(slots=True, eq=False)
class Pack(Expr):
    """A tuple, or with `names` a record."""

    names: tuple[str, ...] | None = None


@immutable(slots=True, eq=False)
class Unpack(Expr):
    """Binds one target to each field of a tuple."""


@immutable(slots=True, eq=False)
class Construct(Expr):
    constructor: ty.Constructor


@immutable(slots=True, eq=False)
class Copy(Expr):
    """The same value, at the target's type."""


@immutable(slots=True, eq=False)
class If(Expr):
    then: Block
    otherwise: Block


@immutable(slots=True, eq=False)
class Match(Expr):
    arms: tuple[Arm, ...]


@immutable(slots=True, eq=False)
class Loop(Expr):
    """Binds `params` to `args` and runs `body` until it breaks."""

    params: tuple[Var, ...]
    body: Block


@immutable(slots=True, eq=False)
class Wildcard:
    span: Span = NOWHERE


@immutable(slots=True, eq=False)
class Destructure:
    """A constructor's fields, or with no constructor a tuple's."""

    constructor: ty.Constructor | None
    fields: tuple[Pattern, ...]
    span: Span = NOWHERE


@immutable(slots=True, eq=False)
class Alias:
    """`pattern as var`."""

    pattern: Pattern
    var: Var
    span: Span = NOWHERE


Pattern: TypeAlias = Wildcard | Var | Const | Destructure | Alias


@immutable(slots=True, eq=False)
class Arm:
    pattern: Pattern
    body: Block


@immutable(slots=True, eq=False)
class Let:
    """`aliases` are for the debugger: names given to existing values since the last binding."""

    targets: tuple[Var, ...]
    expr: Expr
    span: Span = field(default=NOWHERE, repr=False)
    aliases: tuple[tuple[str, Atom], ...] = field(default=(), repr=False)


class Jump(enum.Enum):
    YIELD = "yield"  # to the targets of the enclosing If or Match
    BREAK = "break"  # to the targets of the innermost Loop
    CONTINUE = "continue"  # to the parameters of the innermost Loop
    RETURN = "return"
    RAISE = "raise"
    NONE = "none"  # control never gets past the last binding


@immutable(slots=True, eq=False)
class Exit:
    jump: Jump
    args: tuple[Atom, ...] = ()
    span: Span = field(default=NOWHERE, repr=False)
    message: str = ""


@immutable(slots=True, eq=False)
class Block:
    lets: tuple[Let, ...]
    exit: Exit


@immutable(slots=True, eq=False)
class Function:
    """`attrs` mark a composite (`composite="lstm"` and its options) or a fused kernel.

    `title` is the name that the user knows it by, where `name` had to be made unique.
    """

    name: str
    params: tuple[Var, ...]
    body: Block
    result: ty.Type | None = None
    attrs: Attrs = field(default_factory=dict)
    span: Span = NOWHERE
    result_span: Span | None = None
    title: str = ""


@immutable(slots=True, eq=False)
class Program:
    functions: Mapping[str, Function]
    entry: str

    @property
    def main(self) -> Function:
        return self.functions[self.entry]


def type_of(atom: Atom) -> ty.Type:
    """The type of an atom in core."""
    found = atom.type
    assert found is not None, f"{atom} has no type"
    return found


def tensor_of(atom: Atom) -> ty.TensorType:
    found = atom.type
    assert isinstance(found, ty.TensorType), f"{atom} is not a tensor"
    return found


def quantized_of(atom: Atom) -> Quantized | None:
    return atom.quantized if isinstance(atom, Weight) else None


def stored_of(atom: Atom) -> Any:
    """A constant as it is held, or for a variable None."""
    return atom.stored if isinstance(atom, Weight) else getattr(atom, "value", None)


def constant(value: Any, name: str = "constant", span: Span = NOWHERE) -> Const | Weight:
    """A NumPy value as an atom. Its data is copied, unless that is frozen already."""
    if isinstance(value, Quantized):
        return Weight(name, value, span) if value.ndim else Const(value.widened()[()], span)
    array = frozen.freeze(value)
    return Weight(name, array, span) if array.ndim else Const(array[()], span)
