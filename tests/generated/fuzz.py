"""Checks many generated programs: `python -m tests.generated.fuzz`, or `make fuzz`."""

import argparse
import gc
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from hypothesis import HealthCheck, Phase, given, reject, seed, settings, strategies

from tests.generated import growth, recurrent
from tests.generated.agreement import LeftOut, Trial
from tests.generated.everyday import Everyday
from tests.generated.forests import Forests
from tests.generated.numbers import Numbers
from tests.generated.programs import Program, programs

KINDS = (
    *[recurrent.Recurrent] * 9,
    Program,
    Program,
    Numbers,
    Everyday,
    Everyday,
    Forests,
    growth.Linear,
)


def mixed(kinds=KINDS):
    def text(choices):
        return random.Random(choices).choice(kinds)(choices).text()

    return strategies.binary(min_size=800, max_size=800).map(text)


def run(count, native=0, start=0, shrink=True, report=None, strategy=programs):
    """Check `count` programs, `native` of them as native code too. Gives the totals.

    A failure is raised with its program as a note, or is given to `report` and counted.
    """
    totals, phases = Counter(), [Phase.generate] + [Phase.shrink] * shrink
    passed, failed_natively = set(), False

    @seed(start)
    @settings(
        max_examples=count,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy())
    def check(source):
        nonlocal failed_natively
        if source in passed:
            reject()
        try:
            trial = Trial(source, totals)
            trial.as_plain_python()
            trial.prints_and_parses()
            trial.passes()
            if failed_natively or totals["native"] * count < (totals["programs"] + 1) * native:
                before, failed_natively = failed_natively, True
                trial.native()
                if growth.MARK in source:
                    growth.check(source)
                    totals["run at ten times the steps"] += 1
                failed_natively = before
                totals["native"] += 1
        except LeftOut as cause:
            totals[f"left out: {cause}"] += 1
            reject()
        except Exception as failure:
            failure.add_note(f"The program:\n\n{source}")
            if report is None:
                raise
            report(failure)
            totals["disagreements"], failed_natively = totals["disagreements"] + 1, False
        passed.add(source)
        totals["programs"] += 1

    check()
    return totals


def _share(count, native, start, shrink):
    def report(failure):
        notes = [note for note in getattr(failure, "__notes__", []) if note.startswith("The prog")]
        print(f"seed {start}: {type(failure).__name__}: {failure}", *notes, sep="\n", flush=True)

    gc.set_threshold(20_000, 20, 50)
    began = time.process_time()
    try:
        totals = run(count, native, start, shrink, None if shrink else report, mixed)
    except Exception as failure:
        report(failure)
        totals = Counter({"disagreements": 1})
    done = ", ".join(f"{totals[name]} {name}" for name in ("programs", "native", "disagreements"))
    print(f"seed {start}: {done}", flush=True)
    return totals + Counter({"CPU seconds": round(time.process_time() - began)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="to take through the passes")
    parser.add_argument("--native", type=int, default=200, help="of those, to compile as well")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    parser.add_argument("--shrink", action="store_true", help="spend minutes to shrink a failure")
    options = parser.parse_args()
    # Machine code is never unloaded, so each process takes one share and ends.
    count = max(options.jobs, -(-options.programs // 1000), -(-options.native // 100))
    shares = [
        [(total + i) // count for i in range(count)] for total in (options.programs, options.native)
    ]
    seeds = [f"{options.seed}.{i}" for i in range(count)]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("RELAYISH_CACHE", cache)
        with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
            totals = sum(pool.map(_share, *shares, seeds, [options.shrink] * count), Counter())
    for name in dict.fromkeys(["programs", "native", "disagreements", *sorted(totals)]):
        print(f"{totals[name]:>8,} {name}")
    print(f"{totals[recurrent.REACHED] / max(totals['programs'], 1):>8.0%} {recurrent.REACHED}")
    return 1 if totals["disagreements"] else 0


if __name__ == "__main__":
    sys.exit(main())
