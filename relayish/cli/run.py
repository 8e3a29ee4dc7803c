"""`relayish run`."""

from __future__ import annotations

import argparse
from pathlib import Path

import relayish as ry
from relayish.cli.arguments import Resolve, add_model, find_model
from relayish.cli.arrays import check_output_path, named_outputs, write_result
from relayish.diagnostics import error
from relayish.display.values import summary
from relayish.ir.data import Data
from relayish.ir.lists import List

_MOST_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, types=False)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .npy or .npz file")
    parser.add_argument("--interpret", action="store_true", help="use the reference interpreter")
    parser.add_argument("--threads", type=int, help="the most that native code may use")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    if args.output:
        check_output_path(args.output)
    subject = find_model(args, resolve, types=False)
    parameters = subject.module.parameters.without(subject.params)
    needed = [name for name in parameters.names if name not in parameters.defaults]
    if subject.inputs is None and needed:
        hint = f"relayish run {args.model} {' '.join(f'{name}.npy' for name in needed[:6])}"
        raise error("arity", f"`{subject.name}` needs inputs: {', '.join(needed)}", hint=hint)
    model = (
        ry.interpret(subject.module, subject.params)
        if args.interpret
        else ry.compile(subject.module, subject.params, args.threads)
    )
    result = model(*subject.args, **subject.keywords)
    if args.output:
        write_result(result, args.output)
    if not args.inputs and subject.inputs:
        for name, value in zip(parameters.names, subject.inputs, strict=False):
            print(f"example input {name}: {summary(value)}")
    outputs = named_outputs(result)
    for name, value in list(outputs.items())[:_MOST_LINES]:
        constructor = isinstance(value, Data) and not isinstance(value, List)
        print(f"{name}: {type(value).__name__ if constructor else summary(value)}")
    if len(outputs) > _MOST_LINES:
        print(f"... and {len(outputs) - _MOST_LINES} more")
    if args.output:
        print(f"wrote {args.output}")
    return 0
