"""Finds everything in a model that relayish lacks, before any of it is built."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relayish.formats.from_keras.description import MODELS, Layer
from relayish.formats.from_keras.layers import activations
from relayish.formats.from_keras.rules import DTYPES, RULES
from relayish.formats.importing import Unsupported
from relayish.formats.importing.state import ADVICE

_HALVES = ("float16", "bfloat16", "mixed_float16", "mixed_bfloat16")
# These matter only in training, or repeat what the weights' shapes say.
_INERT = frozenset((
    "name", "trainable", "dtype", "autocast", "dynamic", "seed", "batch_input_shape", "batch_shape",
    "batch_size", "input_shape", "build_input_shape", "input_length", "dropout", "rate",
    "recurrent_dropout", "noise_shape", "stddev", "l1", "l2", "implementation", "unroll",
    "use_cudnn", "unit_forget_bias", "momentum", "synchronized", "renorm_momentum", "lora_rank",
    "lora_alpha", "query_shape", "key_shape", "value_shape", "flash_attention", "optional",
))  # fmt: skip
_OF_TRAINING = ("_initializer", "_regularizer", "_constraint")
_CODE = "relayish runs no code from a file, so rebuild those parts from Keras's own layers"
_TEXT = "leave text and category preprocessing out of the model, and pass it numbers"
_PREPROCESSING = ("TextVectorization", "StringLookup", "IntegerLookup", "Hashing")

Problem = tuple[str, str | None]


def check(model: Layer, path: Path, carries: bool) -> list[str]:
    """Raises one error for all that is unsupported. Gives what the user should be told."""
    unsupported, halves, stateful = Unsupported(path), [], []
    for layer in model.walk():
        for what, hint in dict.fromkeys(_problems(layer)):
            unsupported.add(what, f"`{layer.path}`", hint)
        halves += [layer.policy] * (layer.policy in _HALVES)
        stateful += [f"`{layer.path}`"] * bool(layer.options.get("stateful"))
    unsupported.raise_any()
    notices = [f"{path} has {half} layers, which relayish computes in float32" for half in halves]
    if stateful and not carries:
        layers = ", ".join(stateful)
        notices.append(
            f"{path} has stateful layers ({layers}); here each call starts from zeros; {ADVICE}"
        )
    return list(dict.fromkeys(notices))


def _is_set(value: Any) -> bool:
    return not (value is None or value is False or value == [] or value == {})


def _problems(layer: Layer) -> Iterator[Problem]:
    kind = layer.kind.replace("op:", "the operation ")
    if layer.custom or layer.kind == "Lambda":
        yield f"the custom class {kind}" if layer.custom else kind, _CODE
        return
    if layer.kind not in (*RULES, *MODELS):
        yield kind, _TEXT if kind in _PREPROCESSING else None
        return
    if layer.kind == "InputLayer" and layer.policy not in DTYPES:
        yield f"an input of dtype {layer.policy}", _TEXT if layer.policy == "string" else None
    elif layer.policy not in (*DTYPES, *_HALVES):
        yield f"the quantized dtype policy {layer.policy}", "save the model before quantizing it"
    rule = RULES.get(layer.kind)
    takes = rule.takes if rule else {"inputs", "mask"}
    for given in (layer.options, *(call.kwargs for call in layer.calls)):
        for key, value in given.items():
            if key in ("activation", "recurrent_activation") and key in takes:
                if (name := activations.unknown(value)) is not None:
                    yield f"the activation {name}", _CODE
            elif rule and key in rule.choices:
                if value not in rule.choices[key]:
                    yield f"{kind} with {key}={value!r}", None
            elif key not in takes and key not in _INERT and not key.endswith(_OF_TRAINING):
                # Keras 3 hands a mask to layers that only pass it on.
                if _is_set(value) and key != "mask" and (key, value) != ("groups", 1):
                    shown = f"={value!r}" if isinstance(value, bool | int | float | str) else ""
                    yield f"{kind} with {key}{shown}", None
