"""Every differentiable function against torch: at 0, at its kinks, at ties, and far out."""

import numpy as np
import onnx
import pytest
import torch

import relayish as ry
from relayish import nn, ops
from relayish.nn.activations import ACTIVATIONS
from relayish.ops.record import REGISTRY, Family
from relayish.passes.gradient.rules import FLAT

F = torch.nn.functional
POINTS = np.float32([0, 0.5, -0.5, 1, -1, 2, 3, -3, 6, 20, -20, 100, -100, 1e30, -1e30])
PAIRS = [side.ravel() for side in np.meshgrid(POINTS, POINTS)]
ROWS = np.float32(
    [[0, 0, 0], [2, 2, 2], [1, 1, -1], [0, 3, 0], [0, 3, 2], [100, -100, 0], [100, 100, -100],
     [1e30, 1e30, 0], [1e30, -1e30, 0], [-1e30, -1e30, -1e30]]
)  # fmt: skip


def shares(y):
    """Unequal, so that a softmax has a gradient."""
    return 1 + np.arange(np.prod(y.shape, dtype=int)).reshape(y.shape) % 3


def slopes(theirs, args, dtype):
    leaves = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in args]
    y = theirs(*leaves)
    found = torch.autograd.grad((y * torch.tensor(shares(y))).sum(), leaves)
    return y.detach().numpy(), [slope.numpy() for slope in found]


def agree(ours, theirs, *args, native=False):
    """Wherever float32 is enough for torch to have the answer that it has in float64."""
    (y, narrow), (_, wide) = (slopes(theirs, args, d) for d in (torch.float32, torch.float64))
    weights, is_binary = shares(y).astype("float32"), len(args) == 2

    @ry.function
    def loss(xs):
        return ops.sum((ours(xs[0], xs[1]) if is_binary else ours(xs[0])) * weights)

    for engine in (ry.interpret, *[ry.compile] * native):
        for got, near, exact in zip(engine(ry.grad(loss))(args), narrow, wide, strict=True):
            with np.errstate(all="ignore"):
                known = np.isfinite(near) & np.isclose(near, exact, 1e-5, 1e-7)
                known &= ~np.isnan(y) if y.shape == near.shape else True
            assert known.any()
            wrong = known & ~np.isclose(got, near, 1e-4, 1e-6)
            assert not wrong.any(), ([x[wrong] for x in args], got[wrong], near[wrong])


NAMED = {
    "linear": lambda x: x,
    "affine": lambda x: 1.0 * x,
    "clip": F.hardtanh,
    "hard_sigmoid": F.hardsigmoid,
    "scaled_tanh": torch.tanh,
    "thresholded_relu": lambda x: F.threshold(x, 1, 0),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    ours = ry.function(lambda x: nn.activate(x, name))
    agree(ours, NAMED.get(name) or getattr(F, name), POINTS, native=True)


@pytest.mark.parametrize("name", ["softplus", "gelu", "silu", "sigmoid", "tanh"])
def test_smooth_activations_have_their_curvature_at_zero(name):
    ours = ry.function(lambda x: nn.activate(x, name))
    x = torch.zeros((), requires_grad=True)
    (slope,) = torch.autograd.grad(getattr(F, name)(x), x, create_graph=True)
    (expected,) = torch.autograd.grad(slope, x)
    assert ry.grad(ry.grad(ours))(np.float32(0)) == pytest.approx(float(expected), abs=1e-6)


def _is_differentiable(op):
    if op.family is not Family.ELEMENTWISE or "float32" not in op.allowed or op.name in FLAT:
        return False
    if op.name in ("where", "astype", "floor_divide") or op.name not in ops.__all__:
        return False
    return getattr(ops, op.name)(*[POINTS[1:3]] * op.arity).dtype == np.float32


@pytest.mark.parametrize("name", [op.name for op in REGISTRY.values() if _is_differentiable(op)])
def test_elementwise_operators(name):
    theirs = torch.pow if name == "power" else getattr(torch, name)
    args = [POINTS] if REGISTRY[name].arity == 1 else PAIRS
    agree(getattr(ops, name), theirs, *args, native=True)


LABELS = np.arange(len(ROWS)) % 3
ALONG_ROWS = {
    "sum": (lambda x: ops.sum(x, -1), lambda x: x.sum(-1)),
    "mean": (lambda x: ops.mean(x, -1), lambda x: x.mean(-1)),
    "prod": (lambda x: ops.prod(x, -1), lambda x: x.prod(-1)),
    "max": (lambda x: ops.max(x, -1), lambda x: x.amax(-1)),
    "min": (lambda x: ops.min(x, -1), lambda x: x.amin(-1)),
    "var": (lambda x: ops.var(x, -1), lambda x: x.var(-1, correction=0)),
    "std": (lambda x: ops.std(x, -1), lambda x: x.std(-1, correction=0)),
    "cumsum": (lambda x: ops.cumsum(x, -1), lambda x: x.cumsum(-1)),
    "square": (lambda x: ops.square(x), torch.square),
    "softmax": (lambda x: ops.softmax(x), lambda x: x.softmax(-1)),
    "log_softmax": (lambda x: ops.log_softmax(x), lambda x: x.log_softmax(-1)),
    "layer_norm": (lambda x: nn.layer_norm(x), lambda x: F.layer_norm(x, (3,))),
    "avg_pool": (lambda x: ops.avg_pool(x[None], 2, 1), lambda x: F.avg_pool1d(x[None], 2, 1)),
    "mse_loss": (lambda x: nn.mse_loss(x, ROWS), lambda x: ((x - torch.tensor(ROWS)) ** 2).mean()),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, LABELS, reduction="none", label_smoothing=0.1),
        lambda x: F.cross_entropy(x, torch.tensor(LABELS), reduction="none", label_smoothing=0.1),
    ),
}


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_reductions_and_losses(name):
    ours, theirs = ALONG_ROWS[name]
    agree(ry.function(ours), theirs, ROWS, native=True)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def imported(function, *args):
    example = torch.Generator().manual_seed(0)
    given = tuple(torch.rand(x.shape, generator=example) * 0.8 + 0.1 for x in args)
    agree(ry.from_torch(Calling(function), given), function, *args)


IN_TORCH = "rsqrt reciprocal log2 log10 exp2 erfc tan sinh cosh frac logit"
IN_FUNCTIONAL = """gelu elu softplus silu selu relu6 celu mish logsigmoid leaky_relu hardsigmoid
    hardswish hardtanh hardshrink softshrink softsign tanhshrink"""
TORCH_ELEMENTWISE = {
    **{name: getattr(torch, name) for name in IN_TORCH.split()},
    **{name: getattr(F, name) for name in IN_FUNCTIONAL.split()},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x: F.softplus(x, 2, 10),
    "celu_alpha": lambda x: F.celu(x, 2.0),
    "threshold": lambda x: F.threshold(x, 1.0, 5.0),
    "prelu": lambda x: F.prelu(x, torch.tensor([0.25], dtype=x.dtype)),
    "clamp": lambda x: x.clamp(0, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(1),
    "logit_eps": lambda x: torch.logit(x, 1e-3),
    "fmod": lambda x: x.fmod(2),
    "nan_to_num": torch.nan_to_num,
}  # fmt: skip
TORCH_PAIRS = {
    "logaddexp": torch.logaddexp,
    "hypot": torch.hypot,
    "lerp": lambda x, y: torch.lerp(x, y, 0.25),
    "l1_loss": lambda x, y: F.l1_loss(x, y, reduction="none"),
    "binary": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
}
TORCH_ROWS = {
    # torch's own gradient is wrong for the far rows: it gives 1 to each of two equal elements.
    "logsumexp": lambda x: x[:7].logsumexp(-1),
    "std": lambda x: x.std(-1),
    "norm": lambda x: x.norm(dim=-1),
    "norm_1": lambda x: x.norm(1, -1),
    "norm_3": lambda x: x.norm(3, -1),
    "normalize": F.normalize,
    "cumprod": lambda x: x.cumprod(-1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(0)),
    "cdist": lambda x: torch.cdist(x[:7], x[:7]),
    "rms_norm": lambda x: F.rms_norm(x, (3,), eps=1e-5),
}


@pytest.mark.parametrize("name", [*TORCH_ELEMENTWISE, *TORCH_PAIRS, *TORCH_ROWS])
def test_functions_imported_from_torch(name):
    for table, args in [(TORCH_ELEMENTWISE, [POINTS]), (TORCH_PAIRS, PAIRS), (TORCH_ROWS, [ROWS])]:
        if name in table:
            imported(table[name], *args)


ONNX = {
    "Softplus": F.softplus, "Mish": F.mish, "Asinh": torch.asinh, "Acosh": torch.acosh,
    "Atanh": torch.atanh, "Sinh": torch.sinh, "Cosh": torch.cosh, "Celu": F.celu, "Selu": F.selu,
    "Elu": F.elu, "HardSwish": F.hardswish, "LeakyRelu": F.leaky_relu, "Softsign": F.softsign,
    "Gelu": F.gelu, "ReduceL1": lambda x: x.norm(1, -1, True),
    "ReduceL2": lambda x: x.norm(2, -1, True),
    "ReduceLogSumExp": lambda x: (x.softmax(-1).detach() * x).sum(-1, True),
}  # fmt: skip


@pytest.mark.parametrize("name", ONNX)
def test_functions_imported_from_onnx(name, tmp_path):
    x, operands = (ROWS, "x, last") if name.startswith("Reduce") else (POINTS, "x")
    given, result = (", ".join(sizes) for sizes in (map(str, x.shape), "?" * x.ndim))
    text = f"""<ir_version: 9, opset_import: ["": 20]>
        g (float[{given}] x) => (float[{result}] y) <int64[1] last = {{-1}}>
        {{ y = {name}({operands}) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    agree(ry.load(tmp_path / "m.onnx"), ONNX[name], x)
