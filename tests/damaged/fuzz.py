"""Feeds damaged files to the readers: `python -m tests.damaged.fuzz`, or `make fuzz`.

Each must load or raise `ry.Error`, in a process whose memory and time are capped.
"""

import argparse
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import psutil

import relayish as ry
from tests.damaged import mutations, specimens

_MOST_SECONDS = 10  # of the processor's time, for a file that a sound one takes 0.1 of
_MOST_GROWTH = 256 << 20
_GREEDY = "it takes too much memory"
_CAP = 2 << 30


def read(path):
    if path.suffix == ".py":
        module = ry.parse(path.read_bytes().decode(errors="replace"))
    else:
        module = ry.load(path)
    str(module), ry.infer(module)


def _peak():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _work(files, scratch, seed, numbers, pipe):
    """Sends each case's path before reading it, and its outcome after."""
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + _CAP] * 2)
    for number in numbers:
        rng = random.Random(f"{seed} {number}")
        suffix = sorted(files)[number % len(files)]
        sound = rng.choice(files[suffix])
        path = scratch / f"{seed}-{number}-{sound.name}"
        path.write_bytes(mutations.damaged(sound.read_bytes(), suffix, rng))
        pipe.send(path)
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)  # which ends the process
        before = _peak()
        try:
            read(path)
            outcome = "loads"
        except ry.Error as failure:
            outcome = "refused" if str(failure) else "an empty report"
        except Exception:
            outcome = traceback.format_exc(-4)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if _peak() - before > _MOST_GROWTH:
            return pipe.send(_GREEDY)  # the peak never falls, so another process must go on
        pipe.send(outcome)


def run(folder, scratch, count, seed=1, suffixes=tuple(mutations.INSIDE)):
    """The totals by format, and what went wrong by file. Those files stay in `scratch`."""
    files = {suffix: sorted(folder.glob(f"*{suffix}")) for suffix in suffixes}
    files = {suffix: found for suffix, found in files.items() if found}
    totals, faults, context = Counter(), {}, multiprocessing.get_context("spawn")
    while (done := totals.total()) < count:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(
            target=_work, args=(files, scratch, seed, range(done, count), theirs)
        )
        worker.start()
        theirs.close()
        for _ in range(done, count):
            path = ours.recv()
            try:
                outcome = ours.recv()
            except EOFError:
                worker.join()
                outcome = "it hangs" if worker.exitcode == -signal.SIGPROF else "it crashes"
            if outcome in ("loads", "refused"):
                path.unlink()
            else:
                faults[path], outcome = outcome, "FAULTS"
            totals[path.suffix, outcome] += 1
            if faults.get(path) in ("it hangs", "it crashes", _GREEDY):
                break
        worker.join()
    return totals, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--formats", nargs="+", default=list(mutations.INSIDE), metavar=".onnx")
    parser.add_argument("--specimens", type=Path, help="a folder of sound files, in place of ours")
    options = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="relayish-damaged-"))
    with tempfile.TemporaryDirectory() as own:
        if not options.specimens:
            specimens.write(Path(own))
        folder = options.specimens or Path(own)
        totals, faults = run(folder, scratch, options.files, options.seed, options.formats)
    for outcome, path in {outcome: path for path, outcome in faults.items()}.items():
        print(f"{path}: {outcome}")
    for (suffix, outcome), number in sorted(totals.items()):
        print(f"{number:>8,} {suffix} {outcome}")
    if not faults:
        scratch.rmdir()
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
