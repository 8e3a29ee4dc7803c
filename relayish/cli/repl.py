"""`relayish repl`."""

from __future__ import annotations

import argparse

from relayish.cli.arguments import MODEL, Resolve
from relayish.repl.session import start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=f"to load first: {MODEL}")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    return start(args.model)
