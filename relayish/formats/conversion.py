"""Writing a model with a report, and counting the operators of the file that it came from."""

from __future__ import annotations

import contextlib
from collections import Counter
from pathlib import Path

from relayish import formats
from relayish.diagnostics import Error
from relayish.formats import rly
from relayish.formats.exporting import Report, Request, signature
from relayish.formats.exporting.report import STEPS, layers_in
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ir.module import Module, program_in
from relayish.passes.forms.flatten import is_composite
from relayish.storage.files import within_memory
from relayish.transforms import recurrence

_FORMS = {"fused": ("one call", "a loop"), "loop": ("a loop",) * 2, "unrolled": (STEPS, STEPS)}
"""What a .rly file holds of a layer, and of any other loop."""


def write(module: Module, path: Path, request: Request) -> Report:
    with within_memory("write", path):
        return _write(module, path, request)


def _write(module: Module, path: Path, request: Request) -> Report:
    if (writer := formats.writer_for(path)) is not rly:
        report: Report = writer.write(module, path, request)
        return report
    form, given = request.recurrence, [x for x in request.inputs if x is not None]
    examples = given if len(given) == len(module.inputs) else []
    typed, _ = recurrence.core(module, examples, exact=False)
    saved = module
    if typed is not None or form != "fused":
        saved = recurrence.in_form(module, form, *examples, length=request.length)
    rly.save(saved, path, "fused")
    if typed is None:
        # With open ranks nothing is recognised, and a guess serves only to list the layers.
        with contextlib.suppress(Error):
            typed, _ = signature.typed(module, ())
    elif form == "fused":
        typed, _ = recurrence.core(saved, (), exact=False)
    outcomes = layers_in(typed, *_FORMS[form]) if typed else []
    return Report(outcomes, operators=_in_program(program_in(saved)))


def operators_of(path: Path | None, module: Module) -> Counter[str]:
    """The nodes of the file that `module` was read from, or else its own operators."""
    extension = path.suffix.lower() if path else ""
    if path and extension == ".onnx":
        from relayish.formats.from_onnx.file import File, shown

        graphs, found = [File(path).model.graph], Counter[str]()
        for graph in graphs:
            found.update(shown(node.op_type) for node in graph.node)
            graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        return found
    if path and extension in (".tflite", ".circle"):
        from relayish.formats.from_tflite.reading import read

        return Counter(operator.kind for operator in read(path).operators())
    return _in_program(program_in(module))


def _in_program(program: ir.Program) -> Counter[str]:
    """A composite counts as one, whatever it holds."""
    found, names = Counter[str](), [program.entry]
    for name in names:
        for let in walk.all_lets(program.functions[name].body):
            expr = let.expr
            if isinstance(expr, ir.Prim):
                found[expr.op] += 1
            elif isinstance(expr, ir.Loop | ir.If | ir.Match):
                found[type(expr).__name__.lower()] += 1
            elif isinstance(expr, ir.Call | ir.Closure):
                if is_composite(callee := program.functions[expr.function]):
                    found[callee.attrs["composite"]] += 1
                elif callee.name not in names:
                    names.append(callee.name)
    return found
