"""GPT-2 and Whisper as torch exports them to ONNX: a step that takes and gives its cache."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from . import Job


class _Graph(torch.nn.Module):
    def __init__(self, net: Any, body: Callable[..., Any]) -> None:
        super().__init__()
        self.net, self.body = net, body

    def forward(self, *args: Any) -> Any:
        return self.body(*args)


def _cache(tensors: Sequence[Any]) -> Any:
    cache = transformers.DynamicCache()
    for layer, pair in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(*pair, layer)
    return cache


def _tensors(cache: Any) -> list[Any]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _write(
    job: Job, name: str, graph: _Graph, args: Sequence[Any], open_axes: Mapping[int, int]
) -> str:
    path, names = (
        Path(job["folder"], f"{job['kind']}_{name}.onnx"),
        [f"x{i}" for i in range(len(args))],
    )
    axes = {names[i]: {axis: f"n{axis}"} for i, axis in open_axes.items()}
    if not path.exists():
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                graph.eval(), tuple(args), path, dynamo=False, input_names=names, dynamic_axes=axes
            )
    if not job.get("int8"):
        return str(path)
    from onnxruntime.quantization import quantize_dynamic

    if not (narrow := path.with_suffix(".int8.onnx")).exists():
        quantize_dynamic(path, narrow, op_types_to_quantize=["MatMul", "Gather"])
    return str(narrow)


def _gpt2(job: Job) -> list[str]:
    net = transformers.AutoModelForCausalLM.from_pretrained(job["name"])

    def step(token: Any, *past: Any) -> Any:
        out = net(token, cache=_cache(past))
        return out.logits[:, -1], *_tensors(out.cache)

    past = _tensors(net(torch.tensor([[1, 2, 3]])).cache)
    axes = dict.fromkeys(range(1, len(past) + 1), 2)
    return [_write(job, "step", _Graph(net, step), [torch.tensor([[1]]), *past], axes)]


def _whisper(job: Job) -> list[str]:
    net = transformers.WhisperForConditionalGeneration.from_pretrained(job["name"])
    attentions = [layer.encoder_attn for layer in net.model.decoder.layers]

    def encode(features: Any) -> Any:
        """The keys and the values that each layer of the decoder looks at."""
        heard = net.model.encoder(features).last_hidden_state
        parts = ((a, project(heard)) for a in attentions for project in (a.k_proj, a.v_proj))
        return tuple(x.view(1, -1, a.num_heads, a.head_dim).transpose(1, 2) for a, x in parts)

    def step(token: Any, *tensors: Any) -> Any:
        cross, past = tensors[: len(heard)], tensors[len(heard) :]
        cache: Any = transformers.EncoderDecoderCache(_cache(past), _cache(cross))
        for layer, keys, values in zip(
            cache.cross_attention_cache.layers, cross[::2], cross[1::2], strict=True
        ):
            layer.keys, layer.values = keys, values  # `update` would copy them
        unused = (torch.zeros(1, 1, net.config.d_model),)
        out = net(decoder_input_ids=token, encoder_outputs=unused, cache=cache)
        return out.logits[:, -1], *_tensors(cache.self_attention_cache)

    features = torch.zeros(1, net.config.num_mel_bins, 2 * net.config.max_source_positions)
    heard = [x.detach() for x in encode(features)]
    args = [torch.tensor([[1, 2]]), *heard, *(x[:, :, :3] for x in heard)]
    axes = {0: 1} | dict.fromkeys(range(1 + len(heard), len(args)), 2)
    return [
        _write(job, "encoder", _Graph(net, encode), [features], {}),
        _write(job, "step", _Graph(net, step), args, axes),
    ]


def exported(job: Job) -> list[str]:
    return {"gpt2": _gpt2, "whisper": _whisper}[job["kind"]](job)
