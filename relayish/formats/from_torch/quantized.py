"""Float layers that stand in for dynamically quantized ones, whose kernels cannot be traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.ao.nn import quantized as static
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized import dynamic

from relayish.diagnostics import error
from relayish.ir.quantized import Quantized, quantized

_LAYER_OPTIONS = ("num_layers", "bias", "batch_first", "bidirectional")
_RECURRENT: dict[type, tuple[Any, tuple[str, ...]]] = {
    dynamic.LSTM: (nn.LSTM, _LAYER_OPTIONS),
    dynamic.GRU: (nn.GRU, _LAYER_OPTIONS),
    dynamic.LSTMCell: (nn.LSTMCell, ()),
    dynamic.GRUCell: (nn.GRUCell, ()),
    dynamic.RNNCell: (nn.RNNCell, ("nonlinearity",)),
}


class _Weight(nn.Parameter):
    """The floats that `stored` stands for."""

    stored: Quantized


def stored_of(tensor: Any) -> Quantized | None:
    return tensor.stored if type(tensor) is _Weight else None


def _weight(stored: Quantized) -> _Weight:
    weight = _Weight(torch.tensor(stored.widened()), requires_grad=False)
    weight.stored = stored
    return weight


def _matrix(given: Any) -> _Weight:
    """torch hands back a float16 matrix as float32."""
    if not given.is_quantized:
        return _weight(quantized(given.numpy(force=True).astype(np.float16)))
    if given.qscheme() == torch.per_tensor_affine:
        scale, zero = given.q_scale(), given.q_zero_point()
    else:
        scale, zero = given.q_per_channel_scales(), given.q_per_channel_zero_points()
        scale, zero = scale.numpy()[:, None], zero.numpy()[:, None]
    return _weight(quantized(given.int_repr().numpy(), scale, zero))


def _filled(layer: Any, matrices: dict[str, Any], biases: dict[str, Any]) -> Any:
    for name, matrix in matrices.items():
        setattr(layer, name, _matrix(matrix))
    for name, bias in biases.items():
        setattr(layer, name, None if bias is None else nn.Parameter(bias, requires_grad=False))
    return layer


class _Embedding(nn.Module):
    """A row's zero point is no whole number, so it is looked up beside the row."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        scale = table.q_per_channel_scales().float()[:, None]
        self.offset = -table.q_per_channel_zero_points().float()[:, None] * scale
        codes = ((table.dequantize() - self.offset) / scale).round().to(torch.uint8)
        self.weight = _weight(quantized(codes.numpy(), scale.numpy()))

    def forward(self, indices: Any) -> Any:
        return self.weight[indices] + self.offset[indices]


class _EmbeddingBag(_Embedding):
    """torch's quantized kernel sums, whatever the layer's mode."""

    ends = False

    def forward(self, indices: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        options = {"per_sample_weights": per_sample_weights, "include_last_offset": self.ends}
        rows, offset = (
            nn.functional.embedding_bag(indices, table, offsets, mode="sum", **options)
            for table in (self.weight, self.offset)
        )
        return rows + offset


def _stand_in(part: Any, name: str) -> Any:
    kind = type(part)
    if kind in (dynamic.Linear, LinearReLU):
        layer = nn.Linear(part.in_features, part.out_features, device="meta")
        _filled(layer, {"weight": part.weight()}, {"bias": part.bias()})
        return nn.Sequential(layer, nn.ReLU()) if kind is LinearReLU else layer
    if kind in _RECURRENT:
        plain, names = _RECURRENT[kind]
        options = {name: getattr(part, name) for name in names}
        layer = plain(part.input_size, part.hidden_size, device="meta", **options)
        return _filled(layer, part.get_weight(), part.get_bias())
    if kind is static.Embedding:
        return _Embedding(part.weight())
    if kind is static.EmbeddingBag:
        bag = _EmbeddingBag(part.weight())
        bag.ends = part.include_last_offset
        return bag
    message = (
        f"{name} is a quantized {kind.__name__}, which is not one of `quantize_dynamic`'s layers"
    )
    hint = (
        "import the module from before it was quantized and use ry.quantize, or export it to ONNX"
    )
    raise error("unsupported-operator", message, hint=hint)


def _is_quantized(part: Any) -> bool:
    path = type(part).__module__
    return path.startswith("torch.ao.nn.") and ".quantized." in path


@contextlib.contextmanager
def standing_in(module: Any) -> Iterator[Any]:
    """Yields the module to trace, and afterwards puts the quantized layers back."""
    if _is_quantized(module):
        yield _stand_in(module, "this module").eval()
        return
    swapped, made, todo = [], {}, [("", module)]
    try:
        for prefix, parent in todo:
            for name, part in parent.named_children():
                if not _is_quantized(part):
                    todo.append((f"{prefix}{name}.", part))
                elif part not in made:
                    made[part] = _stand_in(part, f"`{prefix}{name}`").eval()
            for name, part in list(parent._modules.items()):
                if part in made:
                    swapped.append((parent._modules, name, part))
                    parent._modules[name] = made[part]
        yield module
    finally:
        for table, name, part in swapped:
            table[name] = part
