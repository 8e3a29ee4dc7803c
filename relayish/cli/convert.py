"""`relayish convert`."""

from __future__ import annotations

import argparse
import sys
from collections import Counter

from relayish import formats
from relayish.cli.arguments import MODEL, Resolve, add_inputs, find_model
from relayish.diagnostics import error
from relayish.formats import conversion
from relayish.formats.exporting import Request
from relayish.ir.module import Module
from relayish.loading.models import given_inputs
from relayish.storage.files import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL)
    parser.add_argument("output", help="the file to write: .onnx, .tflite, .circle or .rly")
    add_inputs(parser, types=True)
    parser.add_argument(
        "--recurrence",
        choices=formats.RECURRENCES,
        default="fused",
        help="the form of recurrent layers (default fused)",
    )
    parser.add_argument("--length", type=int, help="the steps to unroll, where no size says")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    if args.length is not None and args.recurrence != "unrolled":
        raise error("bad-argument", "--length goes with --recurrence unrolled")
    path = as_path(args.output)
    formats.writer_for(path)  # A wrong extension shows before a large model is read.
    subject = find_model(args, resolve, types=True)
    module = Module(subject.module, subject.params)
    if isinstance(subject.module, Module) and not subject.params:
        module = subject.module
    given = given_inputs(subject)
    inputs = [given.get(name) for name in module.inputs] if given else []
    before = conversion.operators_of(subject.path, module)
    report = conversion.write(
        module, path, Request(args.recurrence, inputs, args.length, rerolls=True)
    )
    for outcome in report.outcomes:
        print(outcome)
    if not report.outcomes:
        print("no recurrent layer, and no loop")
    for limit in (x for x in report.limits if x not in report.warnings):
        print(limit)
    print("\n".join(_table(before, report.operators)))
    sys.stdout.flush()
    for warning in report.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"wrote {path}: {path.stat().st_size:,} bytes")
    return 0


def _table(before: Counter[str], after: Counter[str]) -> list[str]:
    names = [name if name.isprintable() else ascii(name) for name in sorted({*before, *after})]
    counts = ((before[name], after[name]) for name in sorted({*before, *after}))
    rows = [
        ("operator", ("before", "after")),
        *zip(names, counts, strict=True),
        ("total", (before.total(), after.total())),
    ]
    width = max(len(name) for name, _ in rows)
    return [f"{name:<{width}}  {old:>6}  {new:>6}" for name, (old, new) in rows]
