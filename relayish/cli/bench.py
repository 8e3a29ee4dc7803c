"""`relayish bench`: reads the inputs among its words, and leaves the rest to `bench.command`."""

from __future__ import annotations

import argparse
import os

from relayish import workloads
from relayish.bench import command
from relayish.cli.arguments import Resolve, with_inputs
from relayish.diagnostics import error
from relayish.loading.models import Subject, python_file

add_arguments = command.add_arguments


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    inputs = [word for word in args.models if _is_input(word)]
    args.models = [word for word in args.models if word not in inputs]
    if inputs and all(spec.partition(":")[0] in workloads.NAMES for spec in args.models):
        message = f"`{inputs[0]}` is an input, which is for a model of your own"
        raise error("bad-argument", message, hint="set a workload's size with --size NAME=N")

    def find(spec: str) -> Subject:
        return with_inputs(resolve(spec), inputs, types=True) if inputs else resolve(spec)

    return command.run(args, find)


def _is_input(word: str) -> bool:
    if word.lower().endswith((".npy", ".npz")):
        return True
    model = word.partition(":")[0] in workloads.NAMES or python_file(word) or os.path.exists(word)
    return "=" in word and not model
