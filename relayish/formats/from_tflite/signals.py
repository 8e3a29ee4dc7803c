"""Fourier transforms, complex numbers and random ones."""

from __future__ import annotations

from typing import Any

from relayish import ops
from relayish.formats.from_tflite.graphs import Node, Rule
from relayish.formats.importing.chance import key_for
from relayish.ops import randomness


def _rfft2d(node: Node) -> Any:
    if len(sizes := node.items(1)) != 2:
        raise node.invalid("needs two lengths")
    if sizes[0] == 1:  # as TensorFlow writes a transform of one axis
        return ops.fft.rfft(node[0][..., :1, :], sizes[1])
    return ops.fft.rfft2(node[0], sizes)


def _key(node: Node) -> Any:
    first, second = node.option("seed"), node.option("seed2")
    seed = (first * 0x9E3779B1 + second) % 2**63
    if (first or second) and node.builder.nested:
        message = f"{node.operator.kind} with a seed is not supported inside a WHILE or an IF"
        raise node.builder.error("unsupported-operator", message)
    return key_for(node.builder, seed if first or second else None)


def _multinomial(node: Node) -> Any:
    batch, classes = node.builder.sizes(logits := node[0])
    noise = randomness.gumbel(_key(node), (batch, node.items(1)[0], classes))
    return ops.astype(ops.argmax(logits[:, None] + noise, -1), node.dtype)


RULES: dict[str, Rule] = {
    "RFFT2D": _rfft2d,
    "COMPLEX_ABS": lambda node: ops.abs(node[0]),
    "REAL": lambda node: ops.real(node[0]),
    "IMAG": lambda node: ops.imag(node[0]),
    "RANDOM_UNIFORM": lambda node: randomness.uniform(_key(node), node.items(0), node.dtype),
    "RANDOM_STANDARD_NORMAL": lambda node: randomness.normal(_key(node), node.items(0), node.dtype),
    "MULTINOMIAL": _multinomial,
}
