"""`relayish cache`."""

from __future__ import annotations

import argparse
from collections import defaultdict

from rich.filesize import decimal

from relayish import cache, limits
from relayish.cli.arguments import Resolve
from relayish.diagnostics import error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["show", "clear"], default="show", help="default: show")
    add("--clear", action="store_true", help="the same as `clear`")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    limit, entries = limits.CACHE.value, cache.entries()
    if args.clear or args.action == "clear":
        cache.trim(0)
        left = {entry.path: entry.kind for entry in cache.entries()}
        if stuck := [entry for entry in entries if left.get(entry.path, "draft") != "draft"]:
            raise error("bad-file", f"cannot remove {len(stuck)} entries from {cache.folder()}")
        gone = [entry.size for entry in entries if entry.path not in left]
        print(f"removed {len(gone)} entries, {decimal(sum(gone))}, from {cache.folder()}")
        return 0
    sizes = defaultdict(list)
    for entry in entries:
        sizes[entry.kind].append(entry.size)
    total = decimal(sum(entry.size for entry in entries))
    print(f"{cache.folder()}: {len(entries)} entries, {total} of at most {decimal(limit)}")
    for kind, some in sorted(sizes.items()):
        print(f"  {kind:<10}{len(some):>7}{decimal(sum(some)):>12}")
    return 0
