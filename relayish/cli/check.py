"""`relayish check`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

from relayish.cli.arguments import Resolve, add_model, find_model
from relayish.diagnostics import Diagnostic, Error, render
from relayish.loading import models, views
from relayish.loading.usercode import report_of, run_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, types=True)
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON")


def run(args: argparse.Namespace, resolve: Resolve) -> int:
    signatures: dict[str, str] = {}
    problems: dict[object, Diagnostic] = {}

    def note(cause: Exception) -> None:
        # A mistake in one function shows again in each function that calls it.
        for problem in report_of(cause).diagnostics:
            problems.setdefault((problem.code, *(x.span for x in problem.labels[:1])), problem)

    subjects: Sequence[models.Subject] = ()
    try:
        subjects = _subjects(args, resolve)
    except Exception as cause:
        note(cause)
    for subject in subjects:
        try:
            signatures[subject.name] = views.signature_of(subject)
        except Exception as cause:
            note(cause)
    found = list(problems.values())
    if args.json:
        lines = {name: text.split("\n  ") for name, text in signatures.items()}
        outcome = {
            "ok": not found,
            "types": {name: first for name, (first, *_) in lines.items()},
            "conditions": {name: rest for name, (_, *rest) in lines.items() if rest},
            "diagnostics": list(map(_as_json, found)),
        }
        print(json.dumps(outcome, indent=2))
    elif found:
        render.show(found, sys.stderr)
        print(f"\n{len(found)} error{'s' * (len(found) > 1)}", file=sys.stderr)
    else:
        print("\n".join(f"ok: {signature}" for signature in signatures.values()))
    return int(bool(found))


def _subjects(args: argparse.Namespace, resolve: Resolve) -> list[models.Subject]:
    """A Python file by itself stands for all the models that it defines."""
    found = models.python_file(args.model)
    if found is None or found[1] or args.inputs or args.params or args.quantize:
        return [find_model(args, resolve, types=True)]
    with contextlib.redirect_stdout(sys.stderr):
        space = run_file(found[0])
    subjects = [models.subject_of(value, name) for name, value in models.defined_in(space).items()]
    return [s for s in subjects if not _needs_options(s)] or [models.pick(space, *found)]


def _needs_options(subject: models.Subject) -> bool:
    """Such a function has no code until a caller gives the options, and is checked there."""
    try:
        parameters = subject.module.parameters.without(subject.params)
    except Error:
        return False
    return bool(parameters.keyword_only - parameters.defaults.keys())


def _as_json(problem: Diagnostic) -> dict[str, Any]:
    place = ("file", "line", "column", "end_line", "end_column")
    return {
        "code": problem.code,
        "message": problem.message,
        "labels": [
            {"message": label.message, "span": {key: getattr(label.span, key) for key in place}}
            for label in problem.labels
        ],
        "notes": list(problem.notes),
        "hint": problem.hint,
        "rendered": str(problem),
    }
