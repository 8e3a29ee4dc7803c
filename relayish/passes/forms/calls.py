"""Folds what surrounds a recurrent call into its options.

A transposed or reversed input becomes `time_major` or `reverse`, and a sequence of which only the
last step is read becomes `return_sequences=False`. So a layer has one spelling, whether it arrived
as a fused operator or as a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.linker import Definition
from relayish.passes.emit import Emitter
from relayish.passes.forms.staging import staged
from relayish.passes.simplify import simplify_function
from relayish.passes.views import WHOLE, Definitions, View, key_of, rank_of, tidied, view_of

Layers = Mapping[str, Definition]
"""The composites "lstm", "gru" and "rnn", which are written in a layer above the passes."""


def fold_calls(
    function: ir.Function, functions: dict[str, ir.Function], layers: Layers
) -> ir.Function | None:
    """None if there is nothing to fold."""
    result = None
    for change in (_Folder.last_step, _Folder.options, _Folder.last_output):
        folder = _Folder(function, functions, layers)
        body = folder.block(function.body, change)
        if folder.found:
            function = simplify_function(replace(function, body=body))
            result = function = simplify_function(tidied(function))
    return result


class _Folder:
    def __init__(
        self, function: ir.Function, functions: dict[str, ir.Function], layers: Layers
    ) -> None:
        self.functions, self.layers, self.found = functions, layers, False
        self.made, self.uses = Definitions(function.body), walk.use_counts(function.body)
        lets = walk.all_lets(function.body)
        self.unpacked = {x.expr.args[0]: x.targets for x in lets if isinstance(x.expr, ir.Unpack)}

    def block(self, block: ir.Block, change: Any) -> ir.Block:
        """`change` gives new values for a binding's targets, or none."""
        lets: list[ir.Let] = []
        for let in block.lets:
            out = Emitter(let.span)
            if values := change(self, let, out):
                self.found, pairs = True, zip(let.targets, values, strict=True)
                lets += out.lets + [ir.Let((t,), ir.Copy((v,)), let.span) for t, v in pairs]
            else:
                lets.append(walk.map_blocks(let, lambda inner: self.block(inner, change)))
        return ir.Block(tuple(lets), block.exit)

    def _layer(self, expr: ir.Expr | None) -> ir.Function | None:
        """The composite that this calls, if it has a batch axis and no padding."""
        if not isinstance(expr, ir.Call):
            return None
        callee = self.functions[expr.function]
        if callee.attrs.get("composite") not in self.layers or rank_of(expr.args[0]) != 3:
            return None
        return None if {"lengths", "mask"} & {param.name for param in callee.params} else callee

    def last_step(self, let: ir.Let, out: Emitter) -> Sequence[ir.Atom]:
        """The final h, in place of the row of the output that holds it."""
        expr = let.expr
        if not isinstance(expr, ir.Prim) or expr.op != "getitem" or rank_of(expr.args[0]) != 3:
            return ()
        view, key = view_of(self.made, expr.args[0]), key_of(expr)
        source = self.made.lets.get(view.base)
        if not source or not isinstance(source.expr, ir.Unpack):
            return ()
        callee = self._layer(self.made.expr(source.expr.args[0]))
        if not callee or source.targets[0] is not view.base:
            return ()
        time = 0 if callee.attrs["time_major"] else 1
        place, steps = view.axes.index(time), ir.tensor_of(view.base).shape[time].value
        if len(key) != 3 or not steps or view.flipped - {time} or view.axes[2] != 2:
            return ()
        position = key.pop(place)
        last = 0 if callee.attrs["reverse"] != (time in view.flipped) else steps - 1
        if not isinstance(position, ir.Const) or int(position.value) not in (last, last - steps):
            return ()
        if key != [WHOLE, WHOLE]:
            return ()
        state = source.targets[1]
        return out.unpack(state)[:1] if isinstance(state.type, ty.TupleType) else [state]

    def last_output(self, let: ir.Let, out: Emitter) -> Sequence[ir.Atom]:
        """With no sequence the output is the final h, and formats that hide the state give that."""
        if not isinstance(let.expr, ir.Unpack):
            return ()
        (whole,), outer = let.expr.args, self.made.lets.get(let.expr.args[0])
        nested = outer is not None and isinstance(outer.expr, ir.Unpack)
        source = outer if outer and nested else let
        callee, at = self._layer(self.made.expr(source.expr.args[0])), int(not nested)
        if not callee or callee.attrs["return_sequences"] or not self.uses[let.targets[at]]:
            return ()
        if not isinstance(let.targets[at].type, ty.TensorType):
            return ()
        first, second = out.unpack(whole)
        return (source.targets[0], second) if nested else (first, first)

    def options(self, let: ir.Let, out: Emitter) -> Sequence[ir.Atom]:
        """The call's result, from a call that needs no view of its input and gives no more."""
        if not (callee := self._layer(let.expr)):
            return ()
        given = {name: value for name, value in callee.attrs.items() if name != "composite"}
        time = 0 if given["time_major"] else 1
        view = view_of(self.made, let.expr.args[0])
        if view.axes[2] != 2 or view.flipped - {view.axes[time]}:
            view = View.whole(let.expr.args[0])
        fields = self.unpacked.get(let.targets[0], ())
        unread = bool(fields) and self.uses[let.targets[0]] == 1 and not self.uses[fields[0]]
        options = given | {
            "time_major": view.axes[time] == 0,
            "reverse": given["reverse"] != bool(view.flipped),
            "return_sequences": given["return_sequences"] and not unread,
        }
        if options == given:
            return ()

        def build() -> Any:
            pairs = zip(callee.params[1:], let.expr.args[1:], strict=True)
            tensors = {param.name: graph.wrap(arg) for param, arg in pairs}
            layer = self.layers[callee.attrs["composite"]]
            return graph.call(layer, [graph.wrap(view.base)], options | tensors)

        if (result := staged(build, out, self.functions)) is None:
            return ()
        ys, state = out.unpack(result)
        output: ir.Atom = ys
        if options["return_sequences"]:
            output = replace(view, base=ys).as_tensor(out)
        elif given["return_sequences"]:
            # Nothing reads it, so anything of its type will do, and `simplify` drops that.
            output = ir.Var("", fields[0].type, let.span)
        type_ = ty.TupleType((ir.type_of(output), ir.type_of(state)))
        return [out.let(ir.Pack((output, state)), type_)]
