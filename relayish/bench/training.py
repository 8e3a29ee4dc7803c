"""`relayish bench --train`: each case as a loss and its gradient with respect to the weights.

The loss is the sum of the squares of the model's float outputs. In training the weights change
between calls, so every engine takes them as an argument, and none can prepare them once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import relayish as ry
from relayish.bench.cases import Case
from relayish.bench.results import Report
from relayish.diagnostics import error
from relayish.ops.leafwise import sum_of_squares

WORKLOADS = ("lstm", "bilstm", "layernorm_lstm", "tree_lstm", "mamba", "min_gru", "mlstm")
_LAYER_SIZES = ("steps=43,batch=16,input=256,hidden=64", "steps=100,batch=1,input=128,hidden=128")
SUITE = (*(f"{name}:{sizes}" for name in WORKLOADS[:2] for sizes in _LAYER_SIZES), *WORKLOADS[2:])
TOLERANCE = 1e-4  # A weight's gradient is a sum over every step, in each engine's own order.


def differentiated(build: Callable[[], ry.Module], weights: Sequence[str]) -> ry.Module:
    """From a record of the parameters named `weights`, and the others, to `(loss, gradient)`.

    With no such names, the weights are those that the module holds.
    """
    model = build()
    w, inputs = ry.var("w"), [ry.var(name) for name in model.inputs if name not in weights]
    if weights:
        named = {x.name: x for x in inputs} | {name: w[name] for name in weights}
        outputs = model(**named)
    else:
        outputs = model.trainable()[0](w, *inputs)
    loss = ry.Function([w, *inputs], sum_of_squares(outputs), name="loss")
    return ry.Module(ry.value_and_grad(loss))


def of_case(case: Case) -> Case:
    if not case.params and not any(x.dtype.kind == "f" for x in case.module.weights.values()):
        hint = "bind them with ry.Module(f, params), or refer to them as arrays"
        raise error("bad-argument", f"`{case.name}` has no weights to train", hint=hint)
    weights = ry.Record(**case.params) if case.params else case.build().trainable()[1]
    build = functools.partial(differentiated, case.build, tuple(case.params))
    job = case.peer_job if case.peer_job and case.peer_job["model"] != "file" else None
    return replace(
        case,
        module=build(),
        params={},
        examples=[(weights, *example) for example in case.examples],
        build=build,
        peer_job=job and job | {"train": True},
        variants={},
        tolerance=TOLERANCE,
    )


def of_spellings(case: Case) -> Case:
    variants = {name: of_case(variant) for name, variant in case.variants.items()}
    return replace(of_case(case), name=f"{case.name}, gradient", variants=variants, peer_job=None)


def add_notes(report: Report) -> None:
    """The table compares with the fastest peer. These notes compare with each, and in memory."""
    for result in report.results:
        own, speeds, memory = result.own, [], ""
        for peer in result.entries[1:]:
            if own.median and peer.median:
                speeds.append(f"{peer.median / own.median:.2f}x {peer.engine}")
                if peer.engine == "torch" and own.peak_memory and peer.peak_memory:
                    memory = f" Peak memory is {own.peak_memory / peer.peak_memory:.0%} of torch's."
        compared = f"Speed is {', '.join(speeds)}.{memory}" if speeds else result.note
        result.note = f"Forward plus backward. {compared}".strip()
