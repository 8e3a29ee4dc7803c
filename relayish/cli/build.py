"""`relayish build`."""

from __future__ import annotations

import argparse

from relayish import deploy
from relayish.cli.arguments import MODEL, Resolve, add_inputs, find_model
from relayish.driver.binding import Binding
from relayish.loading.models import bound, given_inputs
from relayish.storage.files import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL)
    parser.add_argument("output", help="the file to write: .a, .so, .wasm or .whl")
    add_inputs(parser, types=True)
    add = parser.add_argument
    add("--target", help="x86_64, aarch64 or wasm32, or a triple (default: this kind of machine)")
    add("--cpu", help="native, x86-64-v4, cortex-a76 and others (default: AVX2, or NEON)")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    deploy.kind_of(path := as_path(args.output))
    subject = bound(find_model(args, resolve, types=True))
    given, model = given_inputs(subject), Binding(subject.module).plain
    declared = zip(model.inputs, model.input_types(), strict=True)
    inputs = [given.get(name, type_) for name, type_ in declared]
    path = deploy.build(subject.module, path, *inputs, target=args.target, cpu=args.cpu)
    beside = {".a": ".h", ".so": ".h", ".wasm": ".mjs"}.get(path.suffix.lower())
    for written in (path, *([path.with_suffix(beside)] if beside else [])):
        print(f"wrote {written}: {written.stat().st_size:,} bytes")
    return 0
