"""Draws a program's dataflow with graphviz. Functions, loops and branches are boxes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ir.printer import literal

MOST_NODES = 2500
_FILLS = {
    "operator": "#ffffff", "call": "#ffe0b2", "input": "#c8e6c9", "weight": "#e0e0e0",
    "join": "#fff9c4", "exit": "#ffcdd2",
}  # fmt: skip
_BOXES = {"function": "#fafafa", "loop": "#e3f2fd", "branch": "#f3e5f5", "arm": "#fdf8fe"}
_LONGEST = 60
Joins = dict[ir.Jump, list[str]]


def as_dot(program: ir.Program, types: bool = True) -> str:
    return str(_Drawing(program, types).graph.source)


def as_svg(program: ir.Program, types: bool = True) -> str:
    count = sum(1 for f in program.functions.values() for _ in walk.all_lets(f.body))
    if count > MOST_NODES:
        message = f"{count} operations are too many to lay out; the most is {MOST_NODES}"
        raise error("limit", message, hint="draw one function of it, or take the DOT text (--dot)")
    graphviz, graph = _graphviz(), _Drawing(program, types).graph
    try:
        return str(graph.pipe(format="svg", encoding="utf-8", quiet=True))
    except graphviz.ExecutableNotFound:
        hint = "install Graphviz: `apt-get install graphviz`, `brew install graphviz` or the like"
        raise error("missing-dependency", "drawing needs the program `dot`", hint=hint) from None
    except graphviz.CalledProcessError as cause:
        raise error("limit", f"`dot` could not lay this graph out: {cause.stderr}") from None


def _graphviz() -> Any:
    try:
        import graphviz
    except ImportError:
        message = "drawing needs the Python package `graphviz`"
        raise error("missing-dependency", message, hint='pip install ".[graphviz]"') from None
    return graphviz


def _label(*lines: str) -> Any:
    """Text that DOT shows as it is: it has escapes, entities and HTML of its own."""

    def plain(line: str) -> str:
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        line = line if len(line) <= _LONGEST else line[: _LONGEST - 3] + "..."
        return line.replace("\\", "\\\\").replace("&", "&amp;").replace('"', "&quot;")

    return _graphviz().nohtml("\\n".join(plain(line) for line in lines if line))


def _pattern(pattern: ir.Pattern) -> str:
    match pattern:
        case ir.Var():
            return pattern.name or "_"
        case ir.Const():
            return str(pattern.value)
        case ir.Alias():
            return f"{_pattern(pattern.pattern)} as {pattern.var.name}"
        case ir.Destructure(constructor, fields):
            return f"{constructor.name if constructor else ''}({', '.join(map(_pattern, fields))})"
    return "_"


class _Drawing:
    """Every edge is added to the outermost graph, so that it pulls no node into a box."""

    def __init__(self, program: ir.Program, types: bool) -> None:
        self.types, self.numbers = types, itertools.count()
        font = {"fontname": "Helvetica", "fontsize": "10"}
        self.graph = _graphviz().Digraph(
            "model",
            graph_attr={**font, "labeljust": "l", "ranksep": "0.3", "newrank": "true"},
            node_attr={**font, "shape": "box", "style": "rounded,filled", "height": "0.3"},
            edge_attr={**font, "arrowsize": "0.6", "color": "#607d8b"},
        )
        self.sources: dict[ir.Atom, tuple[str, str]] = {}
        self.edges: list[tuple[str, str, dict[str, Any]]] = []
        self.waiting: list[str] = []
        """A test whose arm takes no value from it: a dotted edge leads to the arm's first node."""
        for function in walk.reachable(program).functions.values():
            composite = function.attrs.get("composite")
            box = self.box(
                "function", function.name + (f" (composite {composite})" if composite else "")
            )
            for param in function.params:
                self.variable(box, param, "input")
            self.block(box, function.body, {})
            self.graph.subgraph(box)
        for tail, head, attrs in self.edges:
            self.graph.edge(tail, head, **attrs)

    def box(self, kind: str, title: str) -> Any:
        attrs = {"label": _label(title), "style": "rounded,filled", "fillcolor": _BOXES[kind]}
        return _graphviz().Digraph(f"cluster_{next(self.numbers)}", graph_attr=attrs)

    def node(self, box: Any, kind: str, *lines: str) -> str:
        name = f"n{next(self.numbers)}"
        box.node(name, _label(*lines), fillcolor=_FILLS[kind])
        while self.waiting:
            self.edges.append((self.waiting.pop(), name, {"style": "dotted"}))
        return name

    def type(self, var: ir.Var) -> str:
        return str(var.type) if self.types and var.type is not None else ""

    def variable(self, box: Any, var: ir.Var, kind: str) -> str:
        name = var.name or ("" if self.type(var) else "_")
        self.sources[var] = (self.node(box, kind, name, self.type(var)), "")
        return self.sources[var][0]

    def feed(self, box: Any, atom: ir.Atom, head: str, **attrs: Any) -> None:
        if isinstance(atom, ir.Var):
            tail, name = self.sources[atom]
        elif isinstance(atom, ir.Weight):
            tail, name = self.node(box, "weight", atom.name, str(atom.type) * self.types), ""
        else:
            tail, name = self.node(box, "weight", str(atom.value)), ""
        self.edges.append((tail, head, attrs | ({"label": _label(name)} if name else {})))

    def block(self, box: Any, block: ir.Block, joins: Joins) -> None:
        for let in block.lets:
            if walk.blocks_of(let.expr):
                self.control(box, let, joins)
            else:
                self.operation(box, let)
        exit_ = block.exit
        if exit_.jump is ir.Jump.RETURN:
            self.feed(box, exit_.args[0], self.node(box, "exit", "return"))
        elif exit_.jump is ir.Jump.RAISE:
            self.node(box, "exit", "raise", exit_.message)
        elif exit_.jump in joins:
            back = exit_.jump is ir.Jump.CONTINUE
            attrs = {"style": "dashed", "constraint": "false"} if back else {}
            for atom, head in zip(exit_.args, joins[exit_.jump], strict=True):
                self.feed(box, atom, head, **attrs)
            if exit_.jump is not ir.Jump.YIELD and not (exit_.args and back):
                self.node(box, "exit", exit_.jump.value)

    def operation(self, box: Any, let: ir.Let) -> None:
        expr, kind, detail = let.expr, "operator", ""
        match expr:
            case ir.Prim():
                title = expr.op
                detail = ", ".join(
                    f"{k}={literal(v)}" for k, v in expr.attrs.items() if v is not None
                )
            case ir.Call() | ir.Closure():
                title, kind = f"{type(expr).__name__.lower()} {expr.function}", "call"
            case ir.Construct():
                title = expr.constructor.name
            case _:
                title = type(expr).__name__.lower()
        single = let.targets[0] if len(let.targets) == 1 else None
        if single and single.name:
            title = f"{single.name} = {title}"
        node = self.node(box, kind, title, detail, self.type(single) if single else "")
        for atom in expr.args:
            self.feed(box, atom, node)
        self.sources.update((var, (node, "" if single else var.name)) for var in let.targets)

    def control(self, box: Any, let: ir.Let, joins: Joins) -> None:
        expr = let.expr
        results = [self.variable(box, var, "join") for var in let.targets]
        if isinstance(expr, ir.Loop):
            inner = self.box("loop", "loop")
            params = [self.variable(inner, var, "join") for var in expr.params]
            for atom, head in zip(expr.args, params, strict=True):
                self.feed(box, atom, head)
            self.block(inner, expr.body, {ir.Jump.BREAK: results, ir.Jump.CONTINUE: params})
        else:
            kind = type(expr).__name__.lower()
            inner = self.box("branch", kind)
            test = self.node(inner, "join", kind)
            self.feed(box, expr.args[0], test)
            for title, bound, body in _arms(expr):
                arm = self.box("arm", title)
                for var in bound:
                    self.edges.append((test, self.variable(arm, var, "input"), {}))
                if not bound and (body.lets or body.exit.jump is not ir.Jump.YIELD):
                    self.waiting.append(test)
                self.block(arm, body, {**joins, ir.Jump.YIELD: results})
                inner.subgraph(arm)
        box.subgraph(inner)


def _arms(expr: ir.Expr) -> Sequence[tuple[str, Sequence[ir.Var], ir.Block]]:
    if isinstance(expr, ir.If):
        return [("then", (), expr.then), ("else", (), expr.otherwise)]
    assert isinstance(expr, ir.Match)
    return [
        (f"case {_pattern(a.pattern)}", walk.pattern_vars(a.pattern), a.body) for a in expr.arms
    ]
