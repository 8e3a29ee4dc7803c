"""Writes docs/operators.md from the functions in `relayish.ops`: `python docs/operators.py`."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from relayish import ops, random
from relayish.ops.record import REGISTRY, Family

PAGE = Path(__file__).with_suffix(".md")
SECTIONS = {
    "Elementwise": ("elementwise", "special"),
    "Reductions and sorting": ("reduction",),
    "Products": ("contraction", "einstein"),
    "Linear algebra": ("linalg",),
    "Complex numbers and signals": ("complex_numbers", "fft", "spectrogram"),
    "Convolution and pooling": ("convolution", "pooling"),
    "Softmax": ("softmaxes",),
    "Shapes and views": ("view", "structure"),
    "Indexing": ("indexing", "selection", "positions"),
    "Making and joining tensors": ("create", "padding", "arranging"),
    "Random numbers": ("randomness",),
}
HEAD = """\
# Operators

Everything in `relayish.ops` and `relayish.random`. Inside a model an operator describes work; on
plain arrays it runs at once.

```python
import relayish as ry
from relayish import ops

@ry.function
def sample(key, logits, temperature):
    best, ids = ops.top_k(logits, 2)
    return ids[ry.random.categorical(key, best / temperature)]

assert sample(ry.random.key(0), ops.array([1.0, 3.0, 0.0, 2.0]), 0.7) in (1, 3)
```

Names, arguments and defaults are NumPy's wherever NumPy has them, and JAX's for random numbers.
Axes, strides and other options must be constants. Only a size known to be 1 broadcasts, and [two
tensors' dtypes](language.md#numbers) do not promote.

Random numbers are Threefry's: both engines and every built model draw the same ones. `split`,
`uniform`, `gumbel`, `bernoulli` and `categorical` also draw what JAX does from the same seed;
`normal` and `randint` do not.

`python docs/operators.py` writes this page.
"""


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _section(names: dict[Any, list[str]]) -> list[str]:
    """Plain elementwise operators differ only in arity and dtypes, so they share a row."""
    rows: list[str] = []
    alike: dict[tuple[str, str], list[str]] = {}
    for function, (name, *aliases) in names.items():
        also = "".join(f" (also `{alias}`)" for alias in aliases)
        text = " ".join((inspect.getdoc(function) or "").split()).replace("|", r"\|")
        op = REGISTRY.get(function.__name__)
        if op and op.family is Family.ELEMENTWISE and text.startswith("Elementwise"):
            key = _signature(function), ", ".join(sorted(op.allowed))
            alike.setdefault(key, []).append(f"`{name}`{also}")
        else:
            rows.append(f"| `{name}{_signature(function)}`{also} | {text} |")
    shared = [
        f"| {', '.join(group)} | Take `{signature}`, of {dtypes}. |"
        for (signature, dtypes), group in sorted(alike.items())
    ]
    return ["| Operator | Meaning |", "|---|---|", *shared, *rows]


def _public(module: Any, prefix: str = "") -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        found += _public(thing, f"{name}.") if inspect.ismodule(thing) else [(prefix + name, thing)]
    return found


def render() -> str:
    titles = {module: title for title, modules in SECTIONS.items() for module in modules}
    found: dict[str, dict[Any, list[str]]] = {title: {} for title in SECTIONS}
    for name, function in _public(ops) + _public(random, "random."):
        title = titles.get(function.__module__.rpartition(".")[2], "Others")
        names = found.setdefault(title, {}).setdefault(function, [])
        names.insert(0 if name.rpartition(".")[2] == function.__name__ else len(names), name)
    lines = [HEAD]
    for title, section in found.items():
        lines += [f"## {title}\n", *_section(section), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
