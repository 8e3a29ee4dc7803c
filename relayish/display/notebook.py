"""Functions and modules in Jupyter. Types and errors carry their own HTML."""

from __future__ import annotations

from html import escape

from relayish.diagnostics import Error
from relayish.driver.binding import Binding
from relayish.driver.callables import Runnable, binding_of
from relayish.driver.checked import Checked
from relayish.ir import types as ty
from relayish.ir.linker import Definition
from relayish.ir.module import Module

_OPEN_UP_TO, _MOST_LINES, _MOST_WEIGHTS = 40, 1000, 100


def call_signature(name: str, checked: Checked) -> str:
    """`name(x: Tensor[3]) -> float`, without the parameters that are bound as weights.

    Lines below it give the equations that remain, and say which ranks are only assumed.
    """
    names: dict[ty.Type, ty.Type] = {}

    def named(part: ty.Type) -> ty.Type:
        if isinstance(part, ty.TypeVar) and not part.name:
            return names.setdefault(part, ty.TypeVar(f"T{len(names)}"))
        return ty.map_children(part, named)

    from relayish.typeinfer.ranks import likeliest

    model, (whole, guessed, equations, doubt) = checked.model, likeliest(checked.typed)
    pairs = zip(model.names, whole.params, strict=True)
    params = [f"{_plain(n)}: {named(type_)}" for n, type_ in pairs if n in model.inputs]
    lines = [f"{name}({', '.join(params)}) -> {named(whole.result)}"]
    lines += (f"  where {equation}" for equation in equations)
    if guessed:
        listed = ", ".join(_plain(model.names[position]) for position in guessed)
        lines.append(f"  (ranks assumed for {listed}; others may work too)")
    if doubt:
        line = doubt.labels[0].span.line
        lines.append(f"  (at the likeliest ranks, line {line} fails: {doubt.message})")
    return "\n".join(lines)


def _heading(text: str) -> str:
    first, *notes = map(escape, text.splitlines())
    return "<br>".join([f"<code>{first}</code>", *notes])


def _plain(name: str) -> str:
    return name if name.isidentifier() else repr(name)


def definition_html(definition: Definition) -> str:
    """The inferred signature, the program and its weights; or the report, if it has mistakes."""
    from relayish.display.code import code_html
    from relayish.display.values import summary

    try:
        module = definition if isinstance(definition, Module) else Module(definition)
        heading = call_signature(module.name, Binding(module).in_general())
    except Error as failure:
        return failure._repr_html_()
    lines = str(module).splitlines()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"# ... and {len(lines) - _MOST_LINES} more lines"]
    parts = [f"<p>{_heading(heading)}</p>"]
    parts.append(_folded("IR", code_html("\n".join(lines)), len(lines) <= _OPEN_UP_TO))
    if weights := module.weights:
        rows = "".join(
            f'<tr><td>{escape(name)}</td><td style="text-align:left">{summary(value)}</td></tr>'
            for name, value in list(weights.items())[:_MOST_WEIGHTS]
        )
        numbers = sum(value.size for value in weights.values())
        title = f"Weights: {len(weights)}, with {numbers:,} numbers"
        parts.append(_folded(title, f"<table>{rows}</table>", False))
    return "".join(parts)


def runnable_html(runnable: Runnable) -> str:
    binding = binding_of(runnable)
    try:
        heading = _heading(call_signature(binding.definition.name, binding.in_general()))
    except Error as failure:
        return failure._repr_html_()
    model = binding.plain
    bound = f", with {escape(', '.join(model.weights))} bound" if model.weights else ""
    return f"<p>{heading}<br>{type(runnable).__name__.lower()}{bound}</p>"


def _folded(title: str, body: str, opened: bool) -> str:
    return f"<details{' open' * opened}><summary>{title}</summary>{body}</details>"


def html(thing: Definition | Runnable) -> str:
    return runnable_html(thing) if isinstance(thing, Runnable) else definition_html(thing)
