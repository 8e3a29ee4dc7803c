"""What inference learns about one use of a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relayish.diagnostics import Span
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ops.record import Static


@dataclass(slots=True, eq=False)
class Inferred:
    """A variable's type, and for integers what else is known.

    `static` gives its value in terms of sizes, at the price of `cost` steps. A `weak` integer acts
    as a Python one does: in arithmetic it is converted to the dtype that it meets.
    """

    type: ty.Type
    static: Callable[[], Static] | None = None
    cost: int = 1
    weak: bool = False


class Rewrite(NamedTuple):
    """What a binding or an exit stands for in one instance. With `exit`, its block ends there."""

    lets: Sequence[ir.Let]
    exit: ir.Exit | None = None


@dataclass(eq=False)
class Instance:
    """A function, as called at `site`. The functions of one recursive cycle share a `group`."""

    function: ir.Function
    caller: Instance | None
    site: Span
    group: dict[str, Instance] = field(default_factory=dict)
    call: ir.Let | None = None
    result: ty.Type = field(default_factory=ty.TypeVar)
    values: dict[ir.Var, Inferred] = field(default_factory=dict)
    operands: dict[object, list[Inferred]] = field(default_factory=dict)
    callees: dict[ir.Let, Instance] = field(default_factory=dict)
    variables: dict[Any, Any] = field(default_factory=dict)
    """This instance's own copy of each variable in the function's annotations."""
    stuck: set[ir.Let] = field(default_factory=set)
    """The operators whose rules still wait. At the end, no value can ever reach them."""
    rewrites: dict[ir.Let | ir.Exit, Rewrite] = field(default_factory=dict)
    cursors: set[ir.Atom] = field(default_factory=set)
    """The tuples that loops run over."""
    closures: dict[ir.Atom, ir.Closure] = field(default_factory=dict)
    returned: Inferred | None = None
    walked: bool = False

    def __post_init__(self) -> None:
        self.anchor: Span = self.caller.place(self.site) if self.caller else self.site

    def place(self, span: Span) -> Span:
        """`span`, or for library code the user's call that led to it."""
        return self.anchor if span.in_library and not self.anchor.in_library else span

    def steps(self, block: ir.Block) -> Iterator[ir.Let | ir.Exit]:
        """A block's bindings and then its exit. Where one is found to have a rewrite, before or
        just after it is given, the rewrite follows."""
        pending: list[ir.Let | ir.Exit] = [block.exit, *reversed(block.lets)]
        while pending:
            if (step := pending.pop()) not in self.rewrites:
                yield step
            if (rewrite := self.rewrites.get(step)) is not None:
                pending = pending if rewrite.exit is None else [rewrite.exit]
                pending += reversed(rewrite.lets)

    def chain(self) -> Iterator[Instance]:
        instance: Instance | None = self
        while instance is not None:
            yield instance
            instance = instance.caller

    @property
    def title(self) -> str:
        return self.function.title or self.function.name
