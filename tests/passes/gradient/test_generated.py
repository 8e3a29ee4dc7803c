"""Gradients of random programs, against finite differences."""

import os

import numpy as np

import relayish as ry
from relayish.driver.binding import Binding
from relayish.driver.interpreted import run_on
from relayish.ir import types as ty
from relayish.passes.gradient.cotangents import has_cotangent
from tests.generated.agreement import Counted, LeftOut, load
from tests.generated.programs import Program
from tests.passes.gradient.checks import check_gradient, mapped

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))


def scoring(result):
    """The source of `score`, which reads every float in a value of this type."""
    names, lines = {}, []

    def function(type_):
        if type_ in names:
            return names[type_]
        names[type_] = name = f"score{len(names)}"
        body = ["return ry.float64(0)"]
        if isinstance(type_, ty.TensorType) and type_.element == "float64":
            body = ["return ops.sum(ops.sin(ops.cumsum(x)))"]
        elif isinstance(type_, ty.TupleType):
            body = [returned((f"x[{i}]", t) for i, t in enumerate(type_.fields))]
        elif isinstance(type_, ty.DataType) and ty.NEVER not in type_.args:
            body = ["match x:"]
            for constructor in type_.data.constructors:
                fields = {f"y{i}": t for i, t in enumerate(type_.fields(constructor))}
                body += [f"    case {constructor.name}({', '.join(fields)}):"]
                body += [f"        {returned(fields.items())}"]
        lines.extend(["@ry.function", f"def {name}(x):", *(f"    {line}" for line in body)])
        return name

    def returned(parts):
        terms = [f"{function(t)}({x}) / {i}" for i, (x, t) in enumerate(parts, 1)]
        return f"return {' + '.join(terms) or 'ry.float64(0)'}"

    function(result)
    return "\n".join(lines)


def problem(seed):
    """A loss and its arguments, or None if it fails, or is not finite and smooth there."""
    source = Program(np.random.default_rng(seed).bytes(800)).text().replace("float32", "float64")
    # Zero times infinity is NaN in any gradient, wherever the infinity lies.
    source = source.replace(", 0.1)", ", 0)").replace("math.inf", "9").replace("math.nan", "7")
    try:
        file = load(source)
        args = (*file.ARGS, *file.PARAMS.values())
        model, _ = checked = Binding(file.main).check(args)
        run_on(Counted(core := checked.core()), model, args)
        listed = ", ".join(model.names)
        loss = f"@ry.function\ndef loss({listed}):\n    return score0(main({listed}))\n"
        whole = load(f"{source}\n{scoring(core.main.result)}\n{loss}")
        args = (*whole.ARGS, *whole.PARAMS.values())
        run, random, ends = ry.interpret(whole.loss), np.random.default_rng(seed), []
        varied = tuple(i for i, p in enumerate(core.main.params) if has_cotangent(p.type))
        direction = mapped(lambda x: random.standard_normal(np.shape(x)), args)
        for h in (-2e-6, -1e-6, 0, 1e-6, 2e-6):
            ends.append(run(*mapped(lambda x, d, h=h: x + h * d, args, direction)))
    except (ry.Error, LeftOut):
        return None
    smooth = np.abs(np.diff(ends, 2)).max() < 1e-10 and np.ptp(ends) > 0
    return (whole.loss, args, varied) if varied and smooth else None


def test_random_programs():
    problems = filter(None, map(problem, range(2000 if THOROUGH else 16)))
    checked = [check_gradient(loss, *args, argnums=varied) for loss, args, varied in problems]
    assert len(checked) >= 4
