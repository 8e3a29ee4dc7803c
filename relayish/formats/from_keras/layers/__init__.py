"""A rule for each of Keras's layers, by family. Importing this fills `rules.RULES`."""

from relayish.formats.from_keras.layers import (
    activations,
    attention,
    convolution,
    core,
    merges,
    normalisation,
    operations,
    recurrent,
    shapes,
)

__all__ = [
    "activations", "attention", "convolution", "core", "merges", "normalisation", "operations",
    "recurrent", "shapes",
]  # fmt: skip
