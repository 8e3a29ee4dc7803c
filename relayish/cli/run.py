"""`relayish run`."""

from __future__ import annotations

import argparse
import shlex
from dataclasses import replace

import relayish as ry
from relayish.bench.command import add_seeding
from relayish.cli.arguments import Resolve, add_model, find_model
from relayish.cli.arrays import check_output_path, named_outputs, write_result
from relayish.diagnostics import error
from relayish.display.values import summary
from relayish.ir.data import Data
from relayish.ir.lists import List
from relayish.loading.models import given_inputs, seeded
from relayish.storage.files import as_path

_MOST_LINES = 20
_MOST_FILES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, types=False)
    add_seeding(parser, None)
    parser.add_argument("-o", "--output", type=as_path, metavar="FILE", help="a .npy or .npz file")
    parser.add_argument("--interpret", action="store_true", help="use the reference interpreter")
    parser.add_argument("--threads", type=int, help="the most that native code may use")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    if args.output:
        check_output_path(args.output)
    seeding = args.seed is not None or bool(args.size)
    subject = find_model(args, resolve, types=seeding)
    given = given_inputs(subject) if args.inputs else {}
    # An input that was forgotten beside others is a mistake, and is not made up unasked.
    if seeding or (not args.inputs and subject.path and subject.path.suffix.lower() != ".rly"):
        subject = replace(subject, inputs=subject.inputs if args.inputs else None)
        subject = seeded(subject, dict(args.size or ()), args.seed or 0)
    parameters = subject.module.parameters.without(subject.params)
    needed = [name for name in parameters.names if name not in parameters.defaults]
    if subject.inputs is None and needed:
        files = [f"{name}.npy" for name in needed] if len(needed) <= _MOST_FILES else ["inputs.npz"]
        weights = ["--params", args.params] if args.params else []
        hint = shlex.join(["relayish", "run", args.model, *files, *weights])
        raise error("arity", f"`{subject.name}` needs inputs: {', '.join(needed)}", hint=hint)
    model = (
        ry.interpret(subject.module, subject.params)
        if args.interpret
        else ry.compile(subject.module, subject.params, args.threads)
    )
    result = model(*subject.args, **subject.keywords)
    outputs = named_outputs(result, subject.output_names)
    if args.output:
        write_result(outputs, args.output)
    for name, value in zip(parameters.names, subject.args, strict=False):
        if given.get(name) is not value:
            print(f"example input {name}: {summary(value)}")
    for name, value in list(outputs.items())[:_MOST_LINES]:
        constructor = isinstance(value, Data) and not isinstance(value, List)
        print(f"{name}: {type(value).__name__ if constructor else summary(value)}")
    if len(outputs) > _MOST_LINES:
        print(f"... and {len(outputs) - _MOST_LINES} more")
    if args.output:
        print(f"wrote {args.output}")
    return 0
