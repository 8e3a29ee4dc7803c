"""`relayish show`."""

from __future__ import annotations

import argparse
import sys

from relayish.cli.arguments import Resolve, add_model, find_model
from relayish.diagnostics import error
from relayish.display.code import show_code
from relayish.display.graph import as_dot, as_svg
from relayish.formats import RECURRENCES
from relayish.ir.printer import Printer
from relayish.loading import views
from relayish.passes.manager import names
from relayish.passes.pipeline import STAGES, compiling
from relayish.storage.files import as_path, replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, types=True)
    how_far = parser.add_mutually_exclusive_group().add_argument
    how_far("--stage", choices=STAGES, help="how far to compile (default: source)")
    passes = [name for name in dict.fromkeys(names(compiling())) if name not in STAGES]
    how_far("--after", choices=passes, metavar="PASS", help=f"one of {', '.join(passes)}")
    parser.add_argument(
        "--types",
        action=argparse.BooleanOptionalAction,
        help="show every inferred type, or none (default: those that the stage has)",
    )
    parser.add_argument("--recurrence", choices=RECURRENCES, help="the form of recurrent layers")
    parser.add_argument("--length", type=int, help="the number of steps to unroll for")
    parser.add_argument("--factor", type=int, help="unroll this many steps in each round")
    views_ = parser.add_mutually_exclusive_group()
    for flag, purpose in (
        ("source", "the generated source, in place of IR"),
        ("explain", "the optimisations that applied, and why not"),
        ("passes", "each pass that runs, with its time"),
        ("svg", "a graph, with loops and branches as boxes"),
        ("dot", "that graph as DOT text"),
    ):
        views_.add_argument(
            f"--{flag}", dest="view", action="store_const", const=flag, help=purpose
        )
    parser.add_argument(
        "-o",
        "--output",
        type=as_path,
        metavar="FILE",
        help="write here; .svg and .dot draw the graph",
    )


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    suffix = args.output.suffix.lower() if args.output else ""
    view = args.view or {".svg": "svg", ".dot": "dot"}.get(suffix, "ir")
    args.stage = args.stage or args.after
    if view in ("source", "explain", "passes") and (args.stage or args.recurrence):
        flag = "--after" if args.after else "--stage"
        raise error("bad-argument", f"{flag} and --recurrence are for IR, not for --{view}")
    unrolling = {k: v for k in ("length", "factor") if (v := getattr(args, k)) is not None}
    if unrolling and args.recurrence != "unrolled":
        raise error("bad-argument", "--length and --factor go with --recurrence unrolled")
    if view == "svg" and args.inputs and args.inputs[-1].endswith(".svg") and not args.output:
        args.output = as_path(args.inputs.pop())
    subject = find_model(args, resolve, types=True)
    if view == "passes":
        text = views.pass_times(subject)
    elif view in ("source", "explain"):
        text = str(getattr(views.compiled(subject), view)(*subject.args, **subject.keywords))
    else:
        # Inferred types exist from the core stage on.
        stage = "core" if args.types and args.stage in (None, "source") else args.stage
        program = views.program_of(subject, stage, args.recurrence, **unrolling)
        types = args.types is not False
        draw = {"svg": as_svg, "dot": as_dot}.get(view)
        text = draw(program, types) if draw else Printer(program, types).text()
    if args.output:
        with replacing(args.output) as file:
            file.write(text.encode(errors="backslashreplace"))
        print(f"wrote {args.output}")
    elif view in ("ir", "source"):
        show_code(text, sys.stdout)
    else:
        print(text.rstrip("\n"))
    return 0
