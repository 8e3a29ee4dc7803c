"""What the prompt and the command line show of a model: its type, and its program at a stage."""

from __future__ import annotations

from typing import Any

import relayish as ry
from relayish.diagnostics import NOWHERE
from relayish.display.notebook import call_signature
from relayish.driver import checked
from relayish.driver.binding import Binding
from relayish.driver.checked import Checked
from relayish.driver.compiled import Compiled, version_for
from relayish.driver.model import Model
from relayish.ir import nodes as ir
from relayish.ir.module import program_in
from relayish.ir.weights import dequantized
from relayish.loading.models import Subject
from relayish.passes import manager, traits
from relayish.passes.notes import Notes
from relayish.passes.pipeline import STAGES, compiling


def compiled(subject: Subject) -> Compiled:
    return ry.compile(subject.module, subject.params)


def _checked(subject: Subject) -> Checked:
    called = subject.inputs is not None
    binding = Binding(subject.module, subject.params, lenient=called)
    return binding.check(subject.args, subject.keywords) if called else binding.in_general()


def signature_of(subject: Subject) -> str:
    """Checks the model, and gives its type: for its inputs if it has any, and else in general."""
    return call_signature(subject.name, _checked(subject))


def program_of(
    subject: Subject, stage: str | None, recurrence: str | None, **unrolling: int
) -> ir.Program:
    """The program at `stage`, after its recurrent layers are put in the form `recurrence`."""
    stage = stage or "source"
    if stage == "source" and recurrence is None:
        return _checked(subject).model.program
    if recurrence is None:
        return compiled(subject).program(*subject.args, **subject.keywords, stage=stage)
    from relayish.transforms.recurrence import in_form

    parameters = subject.module.parameters.without(subject.params)
    given = {} if subject.inputs is None else parameters.bind(subject.args, subject.keywords)
    optional = {*parameters.defaults, *parameters.keyword_only}
    options = {name: given.pop(name) for name in optional & given.keys()}
    bound = ry.Module(subject.module, {**subject.params, **options})
    rewritten = in_form(bound, recurrence, *given.values(), **unrolling)
    if stage == "source":
        return program_in(rewritten)
    return ry.compile(rewritten).program(*given.values(), stage=stage)


def debuggable(subject: Subject) -> tuple[Model, list[Any], ir.Program]:
    """A call as the interpreter runs it: the model, its inputs in order, and the core program."""
    binding = Binding(subject.module, subject.params, lenient=True)
    model, inputs = binding.bind(subject.args, subject.keywords)
    found = checked.check(model, inputs, checked.TO_INTERPRET)
    if model.program.main.span.in_library:
        # With no line of the user's to stand for it, library code keeps its own lines.
        found = checked.check(model, inputs, checked.TO_INTERPRET, NOWHERE)
    return model, inputs, dequantized(found.core(to_run=True))


def pass_times(subject: Subject) -> str:
    """Each pass that runs, in order, with its time and the bindings that it leaves."""
    version = version_for(compiled(subject), subject.args, subject.keywords)
    lines = [f"{'pass':<18}{'ms':>9}{'bindings':>10}"]
    for step in manager.steps(version.core().program, compiling(version.threads), Notes()):
        if step.seconds and step.name not in STAGES:
            size = sum(traits.size(function.body) for function in step.program.functions.values())
            lines.append(f"{step.name:<18}{1000 * step.seconds:>9.1f}{size:>10,}")
    return "\n".join(lines) + "\n"
