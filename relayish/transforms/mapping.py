"""`ry.vmap`: a function that stands for another's calls on each of many items."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import error
from relayish.dsl.functions import Wrapper
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir.data import record_items
from relayish.ir.linker import Definition, Linker, Parameters, option_key
from relayish.transforms.linking import Writer, call, closure, wrapped


@at_read_time
def vmap(f: Any, in_axes: Any = 0, out_axes: Any = 0) -> Any:
    """The function that applies `f` to each of many items, batched where that pays.

    `in_axes` gives each argument's axis of items, or None for one that they share: one for all, or
    a tuple with one for each, which may follow an argument's tuples and keys. A `List` is mapped
    over its items, and the result is then a `List`. `out_axes` says where results have that axis.
    """
    make = functools.partial(Mapped, _axes(in_axes, "in_axes"), _axes(out_axes, "out_axes"))
    return wrapped(make, f)


def _axes(given: Any, what: str) -> Any:
    """As `ops.mapping.is_axes` has them."""
    if (fields := record_items(given)) is not None:
        return ("by key", *((key, _axes(value, what)) for key, value in fields.items()))
    if isinstance(given, tuple | list):
        return tuple(_axes(value, what) for value in given)
    if given is None or (isinstance(given, int | np.integer) and not isinstance(given, bool)):
        return given if given is None else int(given)
    message = f"`{what}` holds whole numbers and None, in tuples and dicts, but not {given!r}"
    raise error("bad-argument", message, graph.here())


class Mapped(Definition, Wrapper):
    """It has the parameters of `inner`, of which `in_axes` does not count the `hidden` first."""

    def __init__(self, in_axes: Any, out_axes: Any, inner: Definition, hidden: int = 0) -> None:
        self.inner, self.out_axes = inner, out_axes
        self.name, self.span, given = f"vmap_{inner.name}", graph.here(), inner.parameters
        names = [name for name in given.names[hidden:] if name not in given.keyword_only]
        each = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(names)
        needed = sum(name not in given.defaults for name in names)
        if not needed <= len(each) <= len(names) or each[:1] == ("by key",):
            message = (
                f"`in_axes` needs an item for each argument of `{inner.name}`: {', '.join(names)}"
            )
            raise error("bad-argument", message, self.span)
        self.in_axes = dict.fromkeys(given.keyword_only, 0) | dict(zip(names, each, strict=False))

    @property
    def parameters(self) -> Parameters:
        return self.inner.parameters

    def captures(self) -> Sequence[graph.Node]:
        captured: Sequence[graph.Node] = self.inner.captures()
        return captured

    @property
    def key(self) -> Hashable:
        return "vmap", tuple(sorted(self.in_axes.items())), self.out_axes, self.inner.key, self.span

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        each = self.inner.link(linker, options)
        passed = [name for name in self.parameters.names if name not in options]
        names = [*(node.name for node in self.captures()), *passed]
        axes = (*[None] * len(self.captures()), *map(self.in_axes.get, passed))
        key = self.key, each, option_key(sorted(options.items()))
        writer = Writer(linker, key, self.inner.name, self.span)

        def whole(*args: Any) -> Any:
            item = writer.function(
                "item", ["args"], lambda x: call(each, *graph.unpacked(x, len(names)))
            )
            return graph.prim("mapped", closure(item), args, in_axes=axes, out_axes=self.out_axes)

        return writer.function("mapped", names, whole)

    def __repr__(self) -> str:
        return f"<ry.vmap of {self.inner.name}>"
