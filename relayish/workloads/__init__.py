"""Models with seeded weights and example inputs. See docs/workloads.md.

Each name in `NAMES` is a factory that takes sizes and a `seed`. `__all__` is the interface.
"""

from relayish.workloads.create import create_workload
from relayish.workloads.decoders import attention, char_rnn, seq2seq
from relayish.workloads.feedforward import mlp, resnet
from relayish.workloads.inception import inception_v3
from relayish.workloads.linear import mamba, min_gru, mlstm
from relayish.workloads.recurrent import bilstm, crnn, gru, layernorm_lstm, lstm
from relayish.workloads.treebank import Phrase, parse_treebank, read_treebank
from relayish.workloads.trees import binary_tree, tree_lstm
from relayish.workloads.vision import dcgan, densenet, dqn, mobilenet, resnet_3d, squeezenet, vgg
from relayish.workloads.workload import Workload

WITH_PEERS = (
    "lstm", "gru", "bilstm", "crnn", "tree_lstm", "char_rnn", "seq2seq", "attention",
    "layernorm_lstm", "mlp", "resnet", "mamba", "min_gru", "mlstm",
)  # fmt: skip
"""Those that `bench` has twins of in other engines."""
NAMES = (
    *WITH_PEERS, "dqn", "dcgan", "mobilenet", "squeezenet", "vgg", "densenet", "inception_v3",
    "resnet_3d",
)  # fmt: skip

__all__ = [
    "NAMES", "Phrase", "Workload", "attention", "bilstm", "binary_tree", "char_rnn",
    "create_workload", "crnn", "dcgan", "densenet", "dqn", "gru", "inception_v3", "layernorm_lstm",
    "lstm", "mamba", "min_gru", "mlp", "mlstm", "mobilenet", "parse_treebank", "read_treebank",
    "resnet", "resnet_3d", "seq2seq", "squeezenet", "tree_lstm", "vgg",
]  # fmt: skip
