"""`relayish verify`."""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import asdict
from typing import Any

from relayish.bench import cases, command
from relayish.bench.measure import Settings
from relayish.bench.tables import duration
from relayish.cli.arguments import Resolve, add_model, find_model
from relayish.display.values import summary
from relayish.loading.models import given_inputs
from relayish.verify.verdict import Verdict, verify, verify_quantized


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, types=True)
    command.add_seeding(parser, 0)
    add = parser.add_argument
    add("--tolerance", type=command.positive, metavar="X", help="default 1e-4 for an imported file")
    add("--threads", type=command.at_least(1), default=1, metavar="N", help="for both (default 1)")
    add("--rounds", type=command.at_least(0), default=7, metavar="N", help="timed; 0 times nothing")
    add("--json", action="store_true", help="print the outcome as JSON")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    scheme, args.quantize = args.quantize, None
    subject = find_model(args, resolve, types=True)
    case = cases.of_model(subject, dict(args.size or ()), {}, args.seed)
    settings = Settings(args.threads, args.rounds, tolerance=args.tolerance, startup=False)
    if scheme:
        verdict = verify_quantized(cases.quantized(case, scheme), subject.output_names, settings)
    else:
        verdict = verify(case, subject.output_names, settings)
    if args.json:
        print(json.dumps(_as_json(verdict), indent=2))
        return int(not verdict.ok)
    given = given_inputs(subject)
    inputs = [name for name in case.module.inputs if name not in case.params]
    for name, value in zip(inputs, case.examples[0], strict=False):
        seeded = name not in given or given[name] is not value
        print(f"{'seeded input' if seeded and subject.path else 'input'} {name}: {summary(value)}")
    print("\n".join(_lines(verdict, args.threads)))
    return int(not verdict.ok)


def _lines(verdict: Verdict, threads: int) -> list[str]:
    lines = []
    for output in verdict.outputs:
        parts = [f"{output.dtype}{list(output.shape)}"] if output.dtype else []
        parts += [] if output.error is None else [f"max error {output.error:.1e}"]
        parts += [f"DIFFERS: {output.problem}" if output.problem else "ok"]
        lines.append(f"{output.name}: {', '.join(parts)}")
    if verdict.entries:
        times = ", ".join(f"{entry.engine} {duration(entry.median)}" for entry in verdict.entries)
        ratio = f": {verdict.ratio:.2f}x as fast" if verdict.ratio else ""
        lines.append(f"speed, on {threads} thread{'s' * (threads != 1)}: {times}{ratio}")
    if verdict.weight_bytes:
        before, after = verdict.weight_bytes
        share = f"{after / max(before, 1):.0%} of the size"
        lines.append(f"weights: {after:,} bytes, from {before:,}: {share}")
    lines += [f"note: {note}" for note in verdict.notes]
    if verdict.ok and math.isinf(verdict.tolerance):
        return [*lines, f"ok: errors are against {verdict.against}; --tolerance sets a limit"]
    outcome = "ok: relayish matches" if verdict.ok else "failed: relayish does not match"
    return [*lines, f"{outcome} {verdict.against} to {verdict.tolerance:g}"]


def _as_json(verdict: Verdict) -> dict[str, Any]:
    return {
        "ok": verdict.ok,
        "against": verdict.against,
        "tolerance": None if math.isinf(verdict.tolerance) else verdict.tolerance,
        "outputs": [asdict(output) for output in verdict.outputs],
        "seconds": {entry.engine: entry.median for entry in verdict.entries},
        "ratio": verdict.ratio,
        "notes": verdict.notes,
    } | ({"weight_bytes": verdict.weight_bytes} if verdict.weight_bytes else {})
