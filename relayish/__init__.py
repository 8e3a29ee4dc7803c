"""A compiler for neural networks with control flow.

The names in `__all__` here, in `ops`, in `prelude` and in `nn` are the interface. All else is
internal.
"""

from relayish import ops, prelude
from relayish.api import compile, infer, interpret, parse
from relayish.diagnostics import Error
from relayish.dsl.functions import function
from relayish.ir.builder import Function, ScopeBuilder, free_vars, var
from relayish.ir.data import Data, Record
from relayish.ir.dims import dims
from relayish.ir.lists import Cons, List, Nil, Nothing, Option, Some
from relayish.ir.module import Module
from relayish.ir.types import Tensor, float32, float64, int32, int64
from relayish.ir.types import bool_ as bool

__version__ = "0.1.0"

__all__ = [
    "Cons", "Data", "Error", "Function", "List", "Module", "Nil", "Nothing", "Option", "Record",
    "ScopeBuilder", "Some", "Tensor", "bool", "compile", "dims", "float32", "float64", "free_vars",
    "function", "infer", "int32", "int64", "interpret", "ops", "parse", "prelude", "var",
]  # fmt: skip
