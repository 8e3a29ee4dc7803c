"""Operators, with NumPy's names, arguments and defaults wherever NumPy has them.

Inside a model they describe work; on plain arrays they run at once. `__all__` is the interface.
"""

from relayish.ir import printer as _printer
from relayish.ops import broadcasting as _broadcasting  # noqa: F401
from relayish.ops import effects as _effects  # noqa: F401
from relayish.ops import fft, linalg
from relayish.ops import fixed_point as _fixed_point  # noqa: F401
from relayish.ops import frames as _frames  # noqa: F401
from relayish.ops import leafwise as _leafwise  # noqa: F401
from relayish.ops import leaves as _leaves  # noqa: F401
from relayish.ops import mapping as _mapping  # noqa: F401
from relayish.ops import methods as _methods  # noqa: F401
from relayish.ops import nested as _nested  # noqa: F401
from relayish.ops import quantization as _quantization  # noqa: F401
from relayish.ops import randomness as _randomness  # noqa: F401
from relayish.ops import tuples as _tuples  # noqa: F401
from relayish.ops.arranging import (
    cumprod,
    diag,
    hstack,
    linspace,
    one_hot,
    repeat,
    roll,
    searchsorted,
    sort,
    tile,
    trace,
    tril,
    triu,
    vstack,
)
from relayish.ops.complex_numbers import angle, conj, imag, real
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
from relayish.ops.einstein import einsum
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
    left_shift,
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
    right_shift,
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
from relayish.ops.positions import nonzero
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
from relayish.ops.special import arctan2, gelu, logaddexp, logsumexp, rsqrt, silu, softplus
from relayish.ops.spectrogram import istft, stft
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
concat, conjugate = concatenate, conj

__all__ = [
    "abs", "absolute", "add", "all", "angle", "any", "arange", "arctan2", "argmax", "argmin",
    "argsort", "array", "asarray", "astype", "astype_like", "avg_pool", "bitwise_and", "bitwise_or",
    "bitwise_xor", "broadcast_to", "cast", "ceil", "clip", "concat", "concatenate", "conj",
    "conjugate", "conv", "conv_transpose", "cos", "cumprod", "cumsum", "dense", "diag", "divide",
    "dot", "einsum", "equal", "erf", "exp", "expand_dims", "expm1", "eye", "fft", "flip", "floor",
    "floor_divide", "full", "full_like", "gather", "gelu", "greater", "greater_equal", "hstack",
    "imag", "invert", "isfinite", "isinf", "isnan", "istft", "left_shift", "less", "less_equal",
    "linalg", "linspace", "log", "log1p", "log_softmax", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "logsumexp", "matmul", "max", "max_pool", "maximum", "mean", "min",
    "minimum", "mod", "moveaxis", "multiply", "negative", "nonzero", "not_equal", "one_hot", "ones",
    "ones_like", "outer", "pad", "power", "prod", "put_along_axis", "ravel", "real", "relu",
    "remainder", "repeat", "reshape", "right_shift", "rint", "roll", "round", "rsqrt", "scatter",
    "searchsorted", "shape", "sigmoid", "sign", "silu", "sin", "sliding_window_view", "softmax",
    "softplus", "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "stft",
    "stop_gradient", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tanh", "tile",
    "top_k", "trace", "transpose", "tril", "triu", "unstack", "var", "vstack", "where", "zeros",
    "zeros_like",
]  # fmt: skip
_printer.PUBLIC_OPERATORS.update(
    {name: globals()[name] for name in __all__ if name not in ("fft", "linalg")}
)
