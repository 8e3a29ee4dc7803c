"""Expression graphs: what `ops` functions and Python's operators make of symbolic values.

The builder, the DSL reader and the passes all describe new code this way, and `lowering` flattens
it into bindings. Given only plain values, outside `staging()`, an operator runs at once.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from relayish.diagnostics import Span, caller_span, error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import upcalls
from relayish.ir.data import Symbolic, record_items
from relayish.ir.linker import Definition

if TYPE_CHECKING:
    from relayish.ir.lowering import Lowering

_site: contextvars.ContextVar[Span | None] = contextvars.ContextVar("site", default=None)


@contextlib.contextmanager
def staging(span: Span) -> Iterator[None]:
    """Inside, every operator gives a node, placed at `span`."""
    token = _site.set(span)
    try:
        yield
    finally:
        _site.reset(token)


def here() -> Span:
    return _site.get() or caller_span()


def nodes_in(values: Iterable[Any]) -> Iterator[Node | Definition]:
    """The nodes and functions among `values`, and inside the containers there."""
    for value in values:
        if isinstance(value, Node | Definition):
            yield value
        elif isinstance(value, int | float):
            continue
        elif isinstance(value, tuple | list):
            yield from nodes_in(value)
        elif (items := record_items(value)) is not None:
            yield from nodes_in(items.values())


def is_staged(values: Iterable[Any]) -> bool:
    return _site.get() is not None or any(isinstance(n, Node) for n in nodes_in(values))


def _binary(op: str, swapped: bool = False) -> Callable[[Node, Any], Any]:
    return lambda self, other: prim(op, other, self) if swapped else prim(op, self, other)


BINARY = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//",
    "remainder": "%", "power": "**", "matmul": "@",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
    "equal": "==", "not_equal": "!=",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
}  # fmt: skip


class Node(Symbolic):
    """A value that the model computes. `make` emits it, given its operands."""

    __slots__ = ("length", "make", "name", "operands", "span")
    __array_ufunc__ = None  # so that `array + node` comes to `__radd__`
    methods: ClassVar[dict[str, Callable[..., Any]]] = {}
    properties: ClassVar[dict[str, Callable[[Node], Any]]] = {}

    def __init__(
        self,
        make: Callable[[Lowering, Node], ir.Atom],
        operands: Sequence[Any] = (),
        span: Span | None = None,
        name: str = "",
    ) -> None:
        self.make, self.operands, self.name = make, tuple(operands), name
        self.span = span or here()
        self.length: int | None = None

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")

    def __eq__(self, other: object) -> Any:
        return prim("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return prim("not_equal", self, other)

    def __hash__(self) -> int:
        return id(self) >> 4

    def __neg__(self) -> Any:
        return prim("negative", self)

    def __invert__(self) -> Any:
        return prim("invert", self)

    def __abs__(self) -> Any:
        return prim("abs", self)

    def __getitem__(self, key: Any) -> Any:
        return index(self, key)

    def __call__(self, /, *args: Any) -> Any:
        return simple(ir.Apply, self, *args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return attribute(self, name)

    def __iter__(self) -> Iterator[Any]:
        if self.length is None:
            self._refuse("unpack or iterate over", "index it (`pair[0]`), or fold over a list")
        return (self[i] for i in range(self.length))

    def __bool__(self) -> bool:
        self._refuse("branch on", "use ScopeBuilder.if_scope or ops.where")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self._refuse("give NumPy", "use the function of the same name in relayish.ops")

    def _refuse(self, action: str, hint: str) -> NoReturn:
        message = f"Python cannot {action} a value that the model has yet to compute"
        raise error("unsupported-python", message, here(), hint=hint)

    def construct(self, constructor: ty.Constructor, fields: Sequence[Any]) -> Node:
        return simple(lambda args: ir.Construct(args, constructor), *fields)

    def __repr__(self) -> str:
        return f"<{self.name or 'expression'} at {self.span}>"


def attribute(node: Node, name: str) -> Any:
    if name in Node.properties:
        return Node.properties[name](node)
    if name in Node.methods:
        return lambda *args, **kwargs: Node.methods[name](node, *args, **kwargs)
    return prim("field", node, key=name)


class Known(Node):
    """A value that has been emitted."""

    __slots__ = ("atom",)

    def __init__(self, atom: ir.Atom, span: Span | None = None) -> None:
        super().__init__(lambda lowering, node: atom, (), span or atom.span)
        self.atom = atom


wrap = Known


def simple(build: Callable[[tuple[ir.Atom, ...]], ir.Expr], *operands: Any) -> Node:
    def make(lowering: Lowering, node: Node) -> ir.Atom:
        args = tuple([lowering.atom(operand, node.span) for operand in node.operands])
        return lowering.bind(build(args), node.span)

    return Node(make, operands)


def prim(op: str, /, *operands: Any, **attrs: Any) -> Any:
    """Apply an operator. Its attributes must be known now."""
    attrs = {name: plain_attribute(op, name, value) for name, value in attrs.items()}
    node = simple(lambda args: ir.Prim(args, op, attrs), *operands)
    return node if is_staged(operands) else upcalls.evaluate(node)


def plain_attribute(op: str, name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(plain_attribute(op, name, item) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | str | ty.DType):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    known_late = isinstance(value, Node)
    raise error(
        "bad-attribute",
        f"`{name}` of `{op}` must be a constant"
        + (", but is computed by the model" if known_late else f", not {type(value).__name__}"),
        here(),
        hint="write a number here, or make it a keyword-only parameter: def f(x, *, axis)"
        if known_late
        else None,
    )


def index(target: Any, key: Any) -> Any:
    """`target[key]`."""
    if isinstance(key, str):
        return prim("field", target, key=key)
    items, operands = index_of(key)
    return prim("getitem", target, *operands, index=items)


def index_of(key: Any) -> tuple[list[Any], list[Any]]:
    """The `index` attribute for a key, and its operands. It has one item for each of the key's:

    "i" takes an operand, None is a new axis, "..." the axes left, and `(start, stop, step)` a
    slice, whose first two say whether it takes an operand for that bound.
    """
    items: list[Any] = []
    operands = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            operands += [bound for bound in (item.start, item.stop) if bound is not None]
            step = 1 if item.step is None else item.step
            items.append((item.start is not None, item.stop is not None, step))
        elif item is None or item is Ellipsis:
            items.append(item if item is None else "...")
        else:
            items.append("i")
            if isinstance(item, list) and is_symbolic(item):
                item = prim("stack", tuple(item), axis=0)
            operands.append(
                np.array(item, None if item else np.int64) if isinstance(item, list) else item
            )
    return items, operands


def unpacked(whole: Any, count: int) -> list[Any]:
    """The fields of a tuple or a record, from one binding."""
    fields: list[ir.Var] = []

    def make(lowering: Lowering, node: Node) -> ir.Atom:
        atom = lowering.atom(whole, node.span)
        fields[:] = (ir.Var("", None, node.span) for _ in range(count))
        lowering.lets.append(ir.Let(tuple(fields), ir.Unpack((atom,)), node.span))
        return atom

    opened = Node(make, [whole])
    return [Node(lambda lowering, node, i=i: fields[i], [opened]) for i in range(count)]  # type: ignore[misc]


def is_symbolic(values: Iterable[Any]) -> bool:
    return any(isinstance(node, Node) for node in nodes_in(values))


def call(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
    def make(lowering: Lowering, node: Node) -> ir.Atom:
        return lowering.call(definition, args, kwargs, node.span)

    return Node(make, (*args, *kwargs.values(), Callee(definition)))


class Callee:
    """Marks an operand that is called, and so needs no closure."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
