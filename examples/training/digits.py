"""Trains a small CRNN to read strings of digits, saves it as ONNX, and checks that in onnxruntime.

    pip install pillow onnx onnxruntime
    python examples/training/digits.py digits.onnx

The images are drawn as they are needed, in Pillow's own font: one to six digits, of varied size,
slant and spacing, under noise. The model is told which digits an image has, but never where.
"""

import functools
import importlib.util
import sys
from pathlib import Path

import numpy as np
import runs

import relayish as ry
from relayish import Tensor, nn, ops

HEIGHT, WIDTH, LONGEST, BLANK = 16, 96, 6, 10
OPTIMISER = nn.Adam(5e-3, clip_norm=5.0)
B, W = ry.dims("B W")
bilstm = nn.LSTM(bidirectional=True)


@ry.function
def scores(w, images):
    """From [batch, 1, height, width] to logits [width // 4, batch, 11]."""
    x = ops.relu(ops.max_pool(nn.conv(images, w.first, padding=1), 2))
    x = ops.relu(ops.max_pool(nn.conv(x, w.second, padding=1), 2))
    batch, channels, rows, steps = x.shape
    columns = ops.reshape(ops.moveaxis(x, 3, 0), (steps, batch, channels * rows))
    ys, _ = bilstm(columns, w.lstm)
    return nn.dense(ys, w.head)


@ry.function
def loss(w, batch):
    images, labels = batch
    return nn.ctc_loss(scores(w, images), labels, blank=BLANK)


@ry.function
def read(w, images: Tensor[B, 1, HEIGHT, W]):
    """The digits [batch, steps], filled with -1, and the logits."""
    logits = scores(w, images)
    return nn.ctc_decode(logits, blank=BLANK)[0], logits


@functools.cache
def glyph(digit, size, angle):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("L", (48, 48))
    ImageDraw.Draw(image).text((8, 8), str(digit), 255, ImageFont.load_default(size))
    image = image.rotate(angle, Image.Resampling.BILINEAR)
    return np.asarray(image.crop(image.getbbox()), np.float32) / 255


def rendered(count, seed):
    """Images [count, 1, height, width], and their digits [count, 6], filled with -1."""
    rng = np.random.default_rng(seed)
    images = 0.15 * rng.standard_normal((count, 1, HEIGHT, WIDTH), np.float32)
    labels = np.full((count, LONGEST), -1)
    for (image,), row in zip(images, labels, strict=True):
        digits = rng.integers(10, size=rng.integers(1, LONGEST + 1))
        size, row[: len(digits)] = int(rng.integers(14, 19)), digits
        glyphs = [glyph(digit, size, 5 * int(rng.integers(-2, 3))) for digit in digits]
        widths = [g.shape[1] + rng.integers(3) for g in glyphs]
        left = rng.integers(WIDTH - sum(widths) + 1)
        for g, width in zip(glyphs, widths, strict=True):
            top = rng.integers(HEIGHT - len(g) + 1)
            image[top : top + len(g), left : left + g.shape[1]] += g
            left += width
    return images, labels


def strings(rows):
    return np.array(["".join(str(digit) for digit in row if digit >= 0) for row in rows])


def main(argv=None):
    parser = runs.parser(__doc__, steps=1200, batch=32, hidden=64)
    parser.add_argument("model", type=Path, nargs="?", default="digits.onnx", help="where to save")
    args = parser.parse_args(argv)
    if not all(map(importlib.util.find_spec, ("PIL", "onnx", "onnxruntime"))):
        sys.exit("this example needs more packages: pip install pillow onnx onnxruntime")
    if args.model.suffix.lower() != ".onnx" or not args.model.parent.is_dir():
        sys.exit(f"{args.model} must end in .onnx, and be in a folder that exists")
    import onnxruntime

    def batch(number):
        return rendered(args.batch, (args.seed, 1 + number))

    init = runs.Init(args.seed)
    first = ry.Record(
        first=init.dense(1, 16, 3, 3, gain=6**0.5),
        second=init.dense(16, 32, 3, 3, gain=6**0.5),
        lstm=init.lstm(32 * (HEIGHT // 4), args.hidden, bidirectional=True),
        head=init.dense(2 * args.hidden, BLANK + 1),
    )
    images, labels = rendered(500, (args.seed, 0))
    losses, said = {}, {}
    w, losses["relayish"] = runs.train(loss, OPTIMISER, first, batch, args)
    model = ry.Module(read, {"w": w})
    digits, logits = ry.compile(model)(images)
    said["relayish"] = strings(digits)

    ry.save(model, args.model)
    digits, their_logits = onnxruntime.InferenceSession(args.model).run(None, {"images": images})
    said["onnxruntime"] = strings(digits)
    if twins := runs.twins(args):
        twin = twins.Digits(first)
        losses["torch"] = twins.train(twin, OPTIMISER, batch, args)
        said["torch"] = strings(twin.read(images))

    truth, gap = strings(labels), float(np.abs(logits - their_logits).max())
    figures = {
        "strings read right": {name: float(np.mean(s == truth)) for name, s in said.items()},
        "strings read as relayish reads them": {
            "onnxruntime": float(np.mean(said["onnxruntime"] == said["relayish"]))
        },
        "largest difference of a logit": {"onnxruntime": gap},
    }
    pairs = zip(truth[:5], said["relayish"], strict=False)
    sample = "\n".join(f"{shown:>6} is read as {found or 'nothing'}" for shown, found in pairs)
    print(f"\n{sample}\n\nsaved {args.model}")
    return runs.report(args, "CRNN with CTC", losses, figures, sample)


if __name__ == "__main__":
    runs.command(main)
