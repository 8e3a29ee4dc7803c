"""The arguments of `relayish bench`, and what it does with them."""

from __future__ import annotations

import argparse
import functools
import json
import math
import os
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relayish.bench.peers import PEERS, TRAINING_PEERS
from relayish.diagnostics import error, suggest
from relayish.storage.files import as_path

if TYPE_CHECKING:
    from relayish.bench.cases import Case
    from relayish.bench.measure import Settings
    from relayish.bench.results import Report

Resolve = Callable[[str], Any]
_SUITES = (
    "layers",
    "spellings",
    "batching",
    "threads",
    "published",
    "quantized",
    "decoders",
    "start",
    "growth",
)
_SHORTCUTS = ("steps", "batch", "input", "hidden")


def at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return read


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=N")
    return name.strip(), at_least(1)(value)


def add_seeding(parser: Any, seed: int | None) -> None:
    """The options of every command that can make up a model's inputs."""
    add = parser.add_argument
    add("--size", type=_size, action="append", metavar="NAME=N", help="set a size; may be repeated")
    add("--seed", type=at_least(0), default=seed, metavar="N", help="for what is seeded")


def add_quantize(parser: Any) -> None:
    from relayish.passes.quantization.narrow import SCHEMES

    purpose = f"narrow the weights first: {', '.join(SCHEMES)}"
    parser.add_argument("--quantize", choices=SCHEMES, metavar="SCHEME", help=purpose)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", metavar="MODEL",
        help="a workload's name, file.py:function or a model file (default: every workload); "
        "then any inputs of your own model, as NAME=INPUT",
    )  # fmt: skip
    parser.add_argument(
        "--suite", choices=_SUITES,
        help="an LSTM at many sizes, and softmax; an LSTM written in many ways, and an invented "
        "cell; many examples at once; "
        "several threads against one; published model files; int8 and float16; "
        "Whisper, distilgpt2, MiniLM and Piper; start-up and memory; ten times the work",
    )  # fmt: skip
    parser.add_argument(
        "--train", action="store_true",
        help="time forward plus backward, beside torch, torchscript and jax",
    )  # fmt: skip

    group = parser.add_argument_group("what to run on")
    add = group.add_argument
    for name in _SHORTCUTS:
        add(f"--{name}", type=at_least(1), metavar="N", help=f"short for --size {name}=N")
    add_seeding(group, 0)
    add(
        "--assets", type=as_path, metavar="FOLDER", help="the published models (or RELAYISH_ASSETS)"
    )
    add("--treebank", type=as_path, metavar="FILE", help="s-expression trees for tree_lstm")
    add_quantize(group)
    add("--args", type=as_path, metavar="FILE.npz", help="your own model's arguments, by name")

    add = parser.add_argument_group("how to measure").add_argument
    names = ",".join(peer.name for peer in PEERS)
    add("--threads", type=at_least(1), metavar="N", help="for every engine (default 1)")
    add("--scaling", action="store_true", help="time --threads (default 2) beside one thread")
    add("--peers", metavar="LIST", help=f"some of {names}, or none")
    add("--rounds", type=at_least(1), default=15, metavar="N", help="timed rounds (default 15)")
    add("--tolerance", type=positive, metavar="X", help="of outputs (1e-5; for files 1e-4)")
    add("--no-startup", action="store_true", help="skip start-up and memory, which are slow")

    output = parser.add_argument_group("output")
    either = output.add_mutually_exclusive_group().add_argument
    either("--json", action="store_true", help="print every figure and sample as JSON")
    either("--markdown", action="store_true", help="print Markdown tables")
    output.add_argument(
        "--chart", type=as_path, metavar="FILE", help="also draw a .svg, .png or .pdf"
    )


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    """`resolve` finds a model that is not a workload. The status is 0, or an error is raised."""
    # Imported here, so that the other commands start without them.
    from rich.console import Console

    from relayish.bench import chart, tables, training

    if args.chart:
        chart.check_path(args.chart)
    report = _measure(settings=_settings(args), cases=_cases(args, resolve))
    if args.train:
        training.add_notes(report)
    if args.json:
        print(json.dumps(report.as_json(), indent=2))
    elif args.markdown:
        print(tables.markdown(report), end="")
    else:
        tables.show(report, Console(highlight=False))
    if args.chart:
        chart.save(report, args.chart)
    return _status(report)


def _status(report: Report) -> int:
    """A peer's fault is shown in the table. One of relayish's own also fails the command."""
    from rich.console import Console

    faulty = [(r.name, e) for r in report.results for e in r.spellings if e.status != "ok"]
    for name, entry in faulty:
        what = "differs from the interpreter" if entry.status == "wrong" else "failed"
        which = f"{name} ({entry.engine})" if entry.variant else name
        message = f"error: compiled, {which} {what}: {entry.reason}"
        Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)
    return 1 if faulty else 0


def _settings(args: argparse.Namespace) -> Settings:
    from relayish.bench.measure import Settings
    from relayish.bench.processes import usable_cores

    peers = TRAINING_PEERS if args.train else PEERS
    known = [peer.name for peer in peers]
    listed = known if args.peers is None else args.peers.split(",")
    chosen = [name.strip().lower() for name in listed if name.strip()]
    for name in chosen:
        if name not in (*known, "none"):
            notes = [f"the peers are {', '.join(known)}"]
            message = f"there is no peer `{name}`"
            raise error("unknown-name", message, hint=suggest(name, known), notes=notes)
    scaling = args.scaling or args.suite == "threads"
    threads = args.threads or (2 if scaling else 1)
    if scaling and threads == 1:
        raise error("bad-argument", "comparing with one thread needs --threads 2 or more")
    if threads > usable_cores():
        message = f"{threads} threads cannot be timed on {usable_cores()} cores"
        raise error("bad-argument", message)
    return Settings(
        threads=threads,
        scaling=scaling,
        rounds=args.rounds,
        tolerance=args.tolerance,
        startup=not args.no_startup,
        warm_starts=args.rounds if args.suite == "start" else 1,
        peers=[peer for peer in peers if peer.name in chosen],
    )


def _cases(args: argparse.Namespace, resolve: Resolve) -> list[Case]:
    """Every option has to apply to something: a mistyped size must not pass for the default."""
    from relayish import workloads
    from relayish.bench import cases, training
    from relayish.workloads.workload import default_sizes

    sizes = {name: getattr(args, name) for name in _SHORTCUTS if getattr(args, name) is not None}
    sizes |= dict(args.size or ())
    trained = training.WORKLOADS if sizes else training.SUITE
    usual = trained if args.train else workloads.WITH_PEERS
    specs = args.models or ([] if args.suite else list(usual))
    names = [spec.partition(":")[0] for spec in specs]
    takes = {n: default_sizes(getattr(workloads, n)) for n in names if n in workloads.NAMES}
    known = list(dict.fromkeys(size for defaults in takes.values() for size in defaults))
    own_model = any(name not in takes for name in names)
    for size in sizes:
        if size not in known and not own_model:
            notes = [f"the sizes are {', '.join(known)}" if known else "a suite's sizes are fixed"]
            message = f"nothing here has a size `{size}`"
            raise error("bad-argument", message, hint=suggest(size, known), notes=notes)
    if args.train and args.suite:
        raise error("bad-argument", "--train times models or workloads, and not a --suite")
    if args.treebank and "tree_lstm" not in names and args.suite != "batching":
        raise error("bad-argument", "--treebank is for the tree_lstm workload, or --suite batching")
    if args.assets and args.suite not in ("published", "quantized", "decoders", "start"):
        message = "--assets is for --suite published, quantized, decoders or start"
        raise error("bad-argument", message)
    if args.quantize and (args.train or args.suite):
        raise error("bad-argument", "--quantize is for models and workloads, as they infer")
    if args.args and not own_model:
        raise error("bad-argument", "--args is for a model of your own: a workload has its inputs")

    found = []
    for name, spec in zip(names, specs, strict=True):
        if name in takes:
            given: dict[str, Any] = {k: v for k, v in sizes.items() if k in takes[name]}
            if name == "tree_lstm" and args.treebank:
                given["treebank"] = args.treebank
            given = {"seed": args.seed, **given, **_written_sizes(spec)}
            found.append(cases.of_workload(getattr(workloads, name)(**given)))
        else:
            its = {size: value for size, value in sizes.items() if size not in known}
            model, arrays = resolve(spec), _arrays(args.args)
            found.append(cases.of_model(model, its, arrays, args.seed, "--args FILE.npz"))
    found = [cases.quantized(case, args.quantize) for case in found] if args.quantize else found
    return list(map(training.of_case, found)) if args.train else found + _suite(args)


def _suite(args: argparse.Namespace) -> list[Case]:
    from relayish.bench import batching, cases, published, quantized, spellings, starting, suite

    say = functools.partial(print, file=sys.stderr)
    match args.suite:
        case "layers" | "threads":
            return list(map(cases.of_workload, getattr(suite, args.suite)(args.seed)))
        case "spellings":
            return list(spellings.spellings(args.seed))
        case "batching":
            return list(batching.batching(args.seed, args.treebank))
        case "decoders":
            from relayish.bench.decoders import decoders

            return list(decoders(args.assets, args.seed, say))
        case "growth":
            return list(starting.growth(args.seed))
        case "published" | "start":
            make = published.published if args.suite == "published" else starting.start
            return list(make(published.folder_of(args.assets), args.seed, say))
        case "quantized":
            if not args.assets and not os.environ.get("RELAYISH_ASSETS"):
                say("skipped: the model files, which need --assets FOLDER")
                return list(quantized.cells(args.seed))
            folder = published.folder_of(args.assets, [name for name, _ in quantized.FILES])
            return [*quantized.cells(args.seed), *quantized.files(folder, args.seed, say)]
    return []


def _written_sizes(spec: str) -> dict[str, Any]:
    """Those after the colon of `lstm:hidden=32,steps=5`. The factory checks them."""
    items = (item.partition("=") for item in spec.partition(":")[2].split(",") if item.strip())
    return {
        name.strip(): int(value) if value.strip().isdecimal() else value.strip(" '\"")
        for name, _, value in items
    }


def _arrays(path: Path | None) -> dict[str, Any]:
    import numpy as np

    if path is None:
        return {}
    hint = "write it with np.savez(path, name=array, ...)"
    try:
        with path.open("rb") as file:
            if zipfile.is_zipfile(file):
                file.seek(0)
                return dict(np.load(file, allow_pickle=False))
    except OSError as cause:
        raise error("bad-file", f"cannot read {path}: {cause.strerror or cause}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as cause:
        raise error("bad-file", f"cannot read {path}: {cause}", hint=hint) from None
    raise error("bad-file", f"{path} is not an .npz file", hint=hint)


def _measure(cases: Sequence[Case], settings: Settings) -> Report:
    """With a progress bar on standard error, if that is a terminal."""
    from rich import progress
    from rich.console import Console

    from relayish.bench.measure import measure

    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Drawn only between measurements: a thread that refreshes it would disturb them.
    with progress.Progress(
        *columns, console=console, auto_refresh=False, transient=True,
        disable=not console.is_terminal,
    ) as bar:  # fmt: skip
        task = bar.add_task("", total=len(cases))

        def update(done: int, doing: str) -> None:
            bar.update(task, completed=done, description=doing, refresh=True)

        return measure(cases, settings, update)
