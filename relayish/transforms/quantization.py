"""`ry.quantize`. docs/quantization.md says what each scheme does."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from relayish import limits
from relayish.diagnostics import error, suggest
from relayish.ir import walk
from relayish.ir.module import Module, program_in
from relayish.ir.weights import by_name
from relayish.passes.quantization.narrow import SCHEMES, narrow


def quantize(m: Any, scheme: str = "int8", *, skip: Iterable[str] = ()) -> Module:
    """`m` with its large matrices, kernels and tables in fewer bits, but for those in `skip`.

    "int8" also rounds the other operand of each product as the model runs, and multiplies integers.
    "int8-weights", "float16" and "bfloat16" only store the weights so.
    """
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        listed = ", ".join(f'"{name}"' for name in SCHEMES)
        message = f"`scheme` is one of {listed}, not {scheme!r}"
        raise error("bad-argument", message, hint=suggest(str(scheme), SCHEMES))
    if not isinstance(skip, Iterable):
        raise error("bad-argument", f"`skip` takes the names of weights, not {skip!r}")
    program = program_in(m if isinstance(m, Module) else Module(m))
    if not any(weight.type.rank > 1 for weight in walk.weights(program)):
        message = "this model has no matrix among its weights, so nothing is quantized"
        warnings.warn(f"{message}; bind them first, with ry.Module(f, params)", stacklevel=2)
    skipped = by_name(program, [skip] if isinstance(skip, str) else skip).values()
    with limits.reporting_memory("to quantize this model"):
        return Module(narrow(program, scheme, set(skipped)))
