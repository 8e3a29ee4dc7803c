"""Operators, with NumPy's names, arguments and defaults wherever NumPy has them.

Inside a model they describe work; on plain arrays they run at once. `__all__` is the interface.
"""

from relayish.ir import printer as _printer
from relayish.ops import broadcasting as _broadcasting  # noqa: F401
from relayish.ops import fixed_point as _fixed_point  # noqa: F401
from relayish.ops import frames as _frames  # noqa: F401
from relayish.ops import leafwise as _leafwise  # noqa: F401
from relayish.ops import methods as _methods  # noqa: F401
from relayish.ops import nested as _nested  # noqa: F401
from relayish.ops import quantization as _quantization  # noqa: F401
from relayish.ops import tuples as _tuples  # noqa: F401
from relayish.ops.contraction import dense, dot, matmul, outer
from relayish.ops.convolution import conv, conv_transpose
from relayish.ops.create import (
    arange,
    array,
    concatenate,
    eye,
    full,
    full_like,
    ones,
    ones_like,
    stack,
    zeros,
    zeros_like,
)  # fmt: skip
from relayish.ops.differential import stop_gradient
from relayish.ops.elementwise import (
    absolute,
    add,
    astype,
    astype_like,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    relu,
    remainder,
    rint,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)  # fmt: skip
from relayish.ops.indexing import put_along_axis, scatter, take, take_along_axis
from relayish.ops.padding import pad
from relayish.ops.pooling import avg_pool, max_pool
from relayish.ops.reduction import (
    all,
    any,
    argmax,
    argmin,
    argsort,
    cumsum,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)  # fmt: skip
from relayish.ops.selection import gather, top_k
from relayish.ops.softmaxes import log_softmax, softmax
from relayish.ops.structure import shape, unstack
from relayish.ops.view import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    ravel,
    reshape,
    sliding_window_view,
    split,
    squeeze,
    swapaxes,
    transpose,
)  # fmt: skip

abs, mod, round, cast, asarray = absolute, remainder, rint, astype, array

__all__ = [
    "abs", "absolute", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "array",
    "asarray", "astype", "astype_like", "avg_pool", "bitwise_and", "bitwise_or", "bitwise_xor",
    "broadcast_to", "cast", "ceil", "clip", "concatenate", "conv", "conv_transpose", "cos",
    "cumsum", "dense", "divide", "dot", "equal", "erf", "exp", "expand_dims", "expm1", "eye",
    "flip", "floor", "floor_divide", "full", "full_like", "gather", "greater", "greater_equal",
    "invert", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log_softmax",
    "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "max", "max_pool",
    "maximum", "mean", "min", "minimum", "mod", "moveaxis", "multiply", "negative", "not_equal",
    "ones", "ones_like", "outer", "pad", "power", "prod", "put_along_axis", "ravel", "relu",
    "remainder", "reshape", "rint", "round", "scatter", "shape", "sigmoid", "sign", "sin",
    "sliding_window_view", "softmax", "split", "sqrt", "square", "squeeze", "stack", "std",
    "stop_gradient", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tanh", "top_k",
    "transpose", "unstack", "var", "where", "zeros", "zeros_like",
]  # fmt: skip
_printer.PUBLIC_OPERATORS.update({name: globals()[name] for name in __all__})
