"""Makes one small change at a time to the example models, and scores the reports.

`python -m tests.typeinfer.mutants` prints the figures in docs/errors.md, and each miss.
"""

import ast
import itertools
import linecache
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import relayish as ry

MODELS = sorted((Path(__file__).parents[2] / "examples" / "models").glob("*.py"))
DTYPES = {"float32": ["float64", "int64"], "int64": ["float32", "bool"]}


@dataclass
class Mutant:
    kind: str
    line: int
    source: str
    diagnostics: list

    @property
    def found(self):
        """Whether the first report has at most five labels, one of them on the changed line."""
        labels = self.diagnostics[0].labels
        return len(labels) <= 5 and self.line in [label.span.line for label in labels]


def run(source, file):
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    with mock.patch.object(ry, "compile", ry.interpret):
        exec(compile(source, file, "exec"), {"__name__": "__main__", "print": lambda *_: None})


def edits(tree):
    """Each is a kind, and the nodes to replace with their new texts."""
    constants = next(n for n in tree.body if isinstance(n, ast.Assign)).targets[0].elts
    sizes = [name.id for name in constants]
    in_model = {n for f in tree.body if getattr(f, "decorator_list", None) for n in ast.walk(f)}
    for node in ast.walk(tree):
        swappable = []
        match node:
            case ast.Name(id=name, ctx=ast.Load()) if name in sizes:
                yield "dimension", {node: f"({name} + 1)"}
                yield "dimension", {node: sizes[sizes.index(name) - 1]}
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                yield "dimension", {node: str(number + 1)}
            case ast.Attribute(value=ast.Name(id=module), attr=name) if name in DTYPES:
                yield from (("dtype", {node: f"{module}.{other}"}) for other in DTYPES[name])
            case ast.Assign(targets=[ast.Name()], value=value) if node in in_model:
                yield "dtype", {value: f"({ast.unparse(value)}).astype(ry.int32)"}
            case ast.BinOp(op=ast.MatMult()):
                swappable = [node.left, node.right]
            case ast.Tuple() if node in in_model:
                swappable = [item for item in node.elts if not isinstance(item, ast.Slice)]
            case ast.Call():
                swappable = node.args
                if ast.unparse(node.func) == "normal":
                    yield "dtype", {node: f"({ast.unparse(node)} > 0)"}
        for a, b in itertools.pairwise(swappable):
            yield "order", {a: f"({ast.unparse(b)})", b: f"({ast.unparse(a)})"}


def modules_in(failure):
    return [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(failure.__traceback__)]


def mutants(path):
    """The ill-typed ones. The others run, fail on a value as they run, or fail in NumPy."""
    text = path.read_text()
    for number, (kind, changes) in enumerate(edits(ast.parse(text))):
        spanned = {line for node in changes for line in (node.lineno, node.end_lineno)}
        if len(spanned) > 1:
            continue
        lines, (line,) = text.splitlines(True), spanned
        for node in sorted(changes, key=lambda node: -node.col_offset):
            old = lines[line - 1]
            lines[line - 1] = old[: node.col_offset] + changes[node] + old[node.end_col_offset :]
        try:
            run("".join(lines), f"<{path.stem} {number}>")
        except ry.Error as failure:
            if "relayish.interp.machine" not in modules_in(failure):
                yield Mutant(kind, line, lines[line - 1], failure.diagnostics)
        except (TypeError, ValueError, IndexError) as failure:
            assert not any("relayish" in name for name in modules_in(failure)), lines[line - 1]


if __name__ == "__main__":
    everything = [mutant for path in MODELS for mutant in mutants(path)]
    for mutant in everything:
        if not mutant.found or len(mutant.diagnostics) > 1:
            print("SEVERAL" if mutant.found else "MISS", mutant.line, mutant.source.strip())
            print(*mutant.diagnostics, sep="\n", end="\n\n")
    for kind in ("dimension", "dtype", "order", "all"):
        chosen = [mutant for mutant in everything if kind in (mutant.kind, "all")]
        found, single = sum(m.found for m in chosen), sum(len(m.diagnostics) == 1 for m in chosen)
        print(f"{kind}: {len(chosen)} mutants, {found} on the line, {single} with one error")
