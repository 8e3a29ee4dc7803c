"""`.rly`: a safetensors file whose metadata holds a format version and the printed program.

Loading parses that text and runs none of it.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from relayish.diagnostics import Error
from relayish.dsl.text import parse
from relayish.ir import frozen
from relayish.ir.module import Module, program_in
from relayish.ir.printer import Printer
from relayish.storage.container import Container
from relayish.storage.files import unreadable

_FILE = Container(
    "relayish", 2, "a .rly file", "relayish program", "ry.save",
    "pass its tensors as `params` to a function that uses them",
)  # fmt: skip


def save(module: Module, path: Path, recurrence: str) -> None:
    if recurrence != "fused":
        module = _in_form(module, recurrence)
    printer = Printer(program_in(module))
    text = printer.text()
    # Better to fail now, while the model is still at hand, than at the first load.
    parse(text, printer.weights, f"{path} (text)")
    _FILE.write(path, text, printer.weights)


def _in_form(module: Module, recurrence: str) -> Module:
    from relayish.transforms.recurrence import in_form

    try:
        return in_form(module, recurrence)
    except Error as failure:
        if failure.diagnostics[0].code not in ("bad-argument", "cannot-unroll"):
            raise
        hint = "annotate the inputs' sizes, or save `ry.unroll(model, *example_inputs)`"
        raise Error(*(replace(problem, hint=hint) for problem in failure.diagnostics)) from None


def load(path: Path) -> Module:
    text, tensors = _FILE.read(path)
    weights = {name: frozen.adopt(array) for name, array in tensors.items()}
    try:
        return Module(parse(text, weights, f"{path} (text)"))
    except Error as failure:
        summary = unreadable(path, "the program in it is not valid")
        raise Error(*summary.diagnostics, *failure.diagnostics) from None
