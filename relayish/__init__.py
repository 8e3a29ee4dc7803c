"""A compiler for neural networks with control flow.

The names in `__all__` here, in `ops`, in `prelude` and in `nn` are the interface. All else is
internal.
"""

import importlib as _importlib
import typing as _typing

from relayish import ops
from relayish.api import compile, infer, interpret, load, parse, save
from relayish.diagnostics import Error
from relayish.formats.from_torch import from_torch
from relayish.ir.builder import Function, ScopeBuilder, free_vars, var
from relayish.ir.data import Data, Record
from relayish.ir.dims import dims
from relayish.ir.lists import Cons, List, Nil, Nothing, Option, Some
from relayish.ir.module import Module
from relayish.ir.types import Tensor, complex64, complex128, float32, float64, int32, int64
from relayish.ir.types import bool_ as bool
from relayish.ops.leaves import leaves, map_leaves

if _typing.TYPE_CHECKING:
    from relayish import nn, prelude, random, workloads
    from relayish.deploy import build
    from relayish.dsl.functions import function
    from relayish.transforms.custom import checkpoint, custom_vjp
    from relayish.transforms.gradients import grad, value_and_grad
    from relayish.transforms.mapping import vmap
    from relayish.transforms.products import jvp, vjp
    from relayish.transforms.quantization import quantize
    from relayish.transforms.recurrence import decompose, recognise, unroll
    from relayish.transforms.streaming import stream

__version__ = "0.1.0"

__all__ = [
    "Cons", "Data", "Error", "Function", "List", "Module", "Nil", "Nothing", "Option", "Record",
    "ScopeBuilder", "Some", "Tensor", "bool", "build", "checkpoint", "compile",
    "complex64", "complex128", "custom_vjp",
    "decompose", "dims", "float32", "float64", "free_vars", "from_torch", "function", "grad",
    "infer", "int32", "int64", "interpret", "jvp", "leaves", "load", "map_leaves", "nn", "ops",
    "parse", "prelude", "quantize", "random", "recognise", "save", "stream", "unroll",
    "value_and_grad", "var", "vjp", "vmap", "workloads",
]  # fmt: skip

# A process that only runs a compiled file needs none of these.
_MODULES_ON_USE = ("nn", "prelude", "random", "workloads")
_NAMES_ON_USE = {
    "build": "deploy",
    "function": "dsl.functions",
    "quantize": "transforms.quantization",
    "stream": "transforms.streaming",
    **dict.fromkeys(("grad", "value_and_grad"), "transforms.gradients"),
    "vmap": "transforms.mapping",
    **dict.fromkeys(("jvp", "vjp"), "transforms.products"),
    **dict.fromkeys(("checkpoint", "custom_vjp"), "transforms.custom"),
    **dict.fromkeys(("decompose", "recognise", "unroll"), "transforms.recurrence"),
}


def load_ipython_extension(shell: _typing.Any) -> None:
    """`%load_ext relayish` adds the `%relayish` magic."""
    _importlib.import_module(f"{__name__}.repl.magic").register(shell)


def __getattr__(name: str) -> _typing.Any:
    if name in _MODULES_ON_USE:
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _NAMES_ON_USE:
        globals()[name] = getattr(
            _importlib.import_module(f"{__name__}.{_NAMES_ON_USE[name]}"), name
        )
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
