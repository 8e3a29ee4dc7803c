"""Which parts of a call's result the program uses. A fused operator may lack the others."""

from __future__ import annotations

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ops.indexing import keyed


class Readers:
    def __init__(self) -> None:
        self._noted: set[ir.Function] = set()
        self._of: dict[ir.Atom, list[ir.Let | None]] = {}
        """The bindings that read each variable. None stands for the exit of a block."""

    def note(self, function: ir.Function) -> None:
        if function in self._noted:
            return
        self._noted.add(function)
        for block in walk.all_blocks(function.body):
            for let in block.lets:
                self._of.update({target: self._of.get(target, []) for target in let.targets})
                for atom in let.expr.args:
                    self._of.setdefault(atom, []).append(let)
            for atom in block.exit.args:
                self._of.setdefault(atom, []).append(None)

    def is_read(self, var: ir.Var, *path: int, last: tuple[int, int] | None = None) -> bool:
        """Whether this field of a tuple is used, other than for the row `(axis, position)`."""
        for let in self._of.get(var, [None]):
            if let is not None and path and isinstance(let.expr, ir.Unpack):
                if self.is_read(let.targets[path[0]], *path[1:], last=last):
                    return True
            elif let is None or path or last is None or not _reads_row(let.expr, var, *last):
                return True
        return False


def _reads_row(expr: ir.Expr, var: ir.Var, axis: int, position: int) -> bool:
    """Whether `expr` takes one position, the first or the last, of an axis of `var`."""
    if not isinstance(expr, ir.Prim) or expr.args[0] is not var:
        return False
    rank = ir.tensor_of(var).rank
    if expr.op == "take":
        item = expr.args[1] if expr.attrs["axis"] % rank == axis else None
    elif expr.op == "getitem":
        item = [k for k in keyed(expr.attrs["index"], expr.args[1:], rank) if k is not None][axis]
    else:
        return False
    return isinstance(item, ir.Const) and bool(item.value == position)
