"""What the three training examples share: first weights, options, and the loop with its bar.

A batch depends only on the seed and the step's number. So the torch twin sees the same data, and
a run that goes on from a checkpoint is the run that was never stopped.
"""

import argparse
import contextlib
import importlib.util
import json
import sys
import time
from pathlib import Path

import numpy as np
from rich import progress
from rich.console import Console

import relayish as ry
from relayish import nn

SAVE_EVERY = 200


class Init:
    """Seeded weights, drawn as PyTorch's layers draw theirs, and under the same names."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def uniform(self, fan_in, *shape):
        return (self.rng.uniform(-1, 1, shape) / fan_in**0.5).astype(np.float32)

    def embedding(self, count, size, scale=1.0):
        return ry.Record(weight=scale * self.rng.standard_normal((count, size), np.float32))

    def dense(self, inputs, outputs, *kernel, gain=1.0):
        """With `kernel`, a convolution."""
        fan_in = inputs * np.prod(kernel)
        weight = gain * self.uniform(fan_in, outputs, inputs, *kernel)
        return ry.Record(weight=weight, bias=self.uniform(fan_in, outputs))

    def lstm(self, inputs, hidden, bidirectional=False):
        shapes = {"weight_ih": (inputs,), "weight_hh": (hidden,), "bias_ih": (), "bias_hh": ()}
        weights = {
            f"{name}_l0{direction}": self.uniform(hidden, 4 * hidden, *shape)
            for direction in ("", "_reverse")[: 1 + bidirectional]
            for name, shape in shapes.items()
        }
        return ry.Record(**weights)


def positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parser(description, steps, batch, hidden):
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = made.add_argument
    add("--steps", type=positive, default=steps, help=f"updates (default {steps})")
    add("--batch", type=positive, default=batch, help=f"examples an update (default {batch})")
    add("--hidden", type=positive, default=hidden, help=f"size of the state (default {hidden})")
    add("--seed", type=positive, default=1)
    add("--no-twin", action="store_true", help="do not train the same model in torch")
    add(
        "--checkpoint", type=Path, metavar="FILE", help="save there, and go on from it if it exists"
    )
    add(
        "--curves", type=Path, metavar="FILE.json", help="write each update's loss, and the figures"
    )
    return made


def rate(optimiser, number, steps):
    """The optimiser's own rate, until it falls to nothing over the last third of the run."""
    return optimiser.lr * min(1.0, 3 * (1 - number / steps))


@contextlib.contextmanager
def bar(title, losses, steps):
    """Gives the function that records one update's loss."""
    columns = (*progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[loss]}"))
    start, first = time.perf_counter(), len(losses)
    with progress.Progress(*columns, console=Console(stderr=True)) as shown:
        task = shown.add_task(f"{title:8}", total=steps, completed=first, loss="")

        def record(loss):
            losses.append(float(loss))
            shown.update(task, advance=1, loss=f"loss {np.mean(losses[-20:]):.3f}")

        yield record
    print(f"{title}: {len(losses) - first} updates in {time.perf_counter() - start:.0f} s")


def train(loss, optimiser, w, batch, args):
    """The weights after `args.steps` updates of `loss(w, batch(number))`, and every loss."""

    @ry.function
    def update(w, state, lr, example):
        value, gradient = ry.value_and_grad(loss)(w, example)
        w, state = optimiser.update(w, gradient, state, lr)
        return w, state, value

    step, state, losses = ry.compile(update), optimiser.init(w), []
    run = {name: vars(args)[name] for name in ("steps", "batch", "hidden", "seed")}
    if args.checkpoint and args.checkpoint.exists():
        saved = nn.load_checkpoint(args.checkpoint)
        if not isinstance(saved, dict) or saved.get("run") != run:
            sys.exit(f"{args.checkpoint} is from a run with other options")
        w, state, losses = saved["w"], saved["state"], saved["losses"]
    with bar("relayish", losses, args.steps) as record:
        for number in range(len(losses), args.steps):
            w, state, value = step(w, state, rate(optimiser, number, args.steps), batch(number))
            record(value)
            if args.checkpoint and (len(losses) % SAVE_EVERY == 0 or len(losses) == args.steps):
                saved = {"run": run, "w": w, "state": state, "losses": losses}
                nn.save_checkpoint(args.checkpoint, saved)
    return w, losses


def twins(args):
    """The module of torch twins, if one is wanted and torch is installed."""
    if args.no_twin:
        return None
    if importlib.util.find_spec("torch") is None:
        print("torch is not installed, so there is no twin", file=sys.stderr)
        return None
    return importlib.import_module("twins")


def report(args, title, losses, figures, sample=""):
    """`losses` and each of `figures` have a value for each engine."""
    last = {engine: float(np.mean(curve[-50:])) for engine, curve in losses.items()}
    figures = {"training loss at the end": last, **figures}
    for name, values in figures.items():
        print(f"{name}: " + ", ".join(f"{engine} {x:.4g}" for engine, x in values.items()))
    result = {"title": title, "losses": losses, "figures": figures, "sample": sample}
    if args.curves:
        rounded = {engine: [round(x, 4) for x in curve] for engine, curve in losses.items()}
        args.curves.parent.mkdir(parents=True, exist_ok=True)
        args.curves.write_text(json.dumps(result | {"losses": rounded}) + "\n")
    return result


def command(main):
    try:
        main()
    except (ry.Error, OSError) as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
