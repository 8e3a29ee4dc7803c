"""Layers, written in the DSL, with PyTorch's names, layouts and gate orders. See docs/nn.md.

A layer takes its weights as one record. docs/training.md has the losses, the optimisers and
checkpoints. `__all__` is the interface.
"""

from relayish.nn.activations import activate
from relayish.nn.attending import attention, cached_attention, empty_cache, multi_head_attention
from relayish.nn.cells import gru, gru_cell, lstm, lstm_cell, rnn, rnn_cell
from relayish.nn.checkpoints import load_checkpoint, save_checkpoint
from relayish.nn.combinators import bidirectional, recurrent, stacked
from relayish.nn.decoding import beam_search, ctc_decode, greedy_decode
from relayish.nn.feedforward import batch_norm, conv, conv_transpose, dense, embedding, layer_norm
from relayish.nn.losses import cross_entropy, ctc_loss, mse_loss
from relayish.nn.noise import dropout
from relayish.nn.optimisers import SGD, Adam
from relayish.nn.stacks import GRU, LSTM, RNN
from relayish.nn.trees import (
    BinaryTree,
    Branch,
    Leaf,
    child_sum_tree_lstm,
    tree_lstm,
    tree_lstm_branch,
    tree_lstm_leaf,
)
from relayish.nn.weights import load_weights

__all__ = [
    "GRU", "LSTM", "RNN", "SGD", "Adam", "BinaryTree", "Branch", "Leaf", "activate", "attention",
    "batch_norm", "beam_search", "bidirectional", "cached_attention", "child_sum_tree_lstm", "conv",
    "conv_transpose", "cross_entropy", "ctc_decode", "ctc_loss", "dense", "dropout", "embedding",
    "empty_cache", "greedy_decode", "gru", "gru_cell", "layer_norm", "load_checkpoint",
    "load_weights", "lstm", "lstm_cell", "mse_loss", "multi_head_attention", "recurrent", "rnn",
    "rnn_cell", "save_checkpoint", "stacked", "tree_lstm", "tree_lstm_branch", "tree_lstm_leaf",
]  # fmt: skip
