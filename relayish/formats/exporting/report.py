"""What an export did to each recurrent layer and each loop."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from relayish.diagnostics import Span
from relayish.formats.exporting.calls import RECURRENT, title_of
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from relayish.passes.forms.flatten import flatten

STEPS = "separate steps"
_MODEL_FILES = (".onnx", ".tflite", ".circle", ".keras", ".h5")


@dataclass(frozen=True)
class Outcome:
    """`why` is the reason that a fused operator was asked for and not written."""

    what: str
    span: Span
    written: str
    why: str = ""
    warnings: tuple[str, ...] = ()

    @staticmethod
    def of_loop(let: ir.Let, loop: ir.Loop, written: str, fuse: bool) -> Outcome:
        if not any(traits.is_op(inner.expr, "matmul") for inner in walk.all_lets(loop.body)):
            return Outcome("loop", let.span, written)
        why = "it is not a plain LSTM, GRU or RNN over a whole sequence" if fuse else ""
        return Outcome("cell", let.span, written, why)

    @property
    def place(self) -> str:
        """A line of Python, or the node of a model file, which a line of its listing names."""
        span = self.span
        if span.in_library or not span.line:
            return ""
        if span.source and span.file.lower().endswith(_MODEL_FILES):
            return f" from {span.source.line(span.line).partition(' gives ')[0]}"
        return "" if span.file == "<command line>" else f" at {span.short_file}:{span.line}"

    def __str__(self) -> str:
        why = f", because {self.why}" if self.why else ""
        return f"{self.what}{self.place}: written as {self.written}{why}"


@dataclass
class Report:
    """`notes` are warnings about the whole file, and `operators` counts its nodes."""

    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    """What the runtimes of small devices cannot run of it."""
    operators: Counter[str] = field(default_factory=Counter)

    @property
    def warnings(self) -> list[str]:
        own = (warning for outcome in self.outcomes for warning in outcome.warnings)
        return list(dict.fromkeys([*self.notes, *own]))


def layers_in(program: ir.Program, layer: str, loop: str) -> list[Outcome]:
    """The recurrent layers and the other loops of a core program, each kind with one fate."""
    flat, found = flatten(program, lambda composite: True), []
    for let in walk.all_lets(flat.main.body):
        if isinstance(let.expr, ir.Loop) and let.expr.params:
            found.append(Outcome.of_loop(let, let.expr, loop, fuse=False))
        elif isinstance(let.expr, ir.Call):
            if (callee := flat.functions[let.expr.function]).attrs.get("composite") in RECURRENT:
                found.append(Outcome(title_of(callee), let.span, layer))
    return found
