"""Trains an LSTM to predict a text's next character, and then lets it write.

    python examples/training/characters.py tinyshakespeare.txt

Any UTF-8 text will do. This one is in https://github.com/karpathy/char-rnn, under data/.
Its last twentieth is held out. The figure is the loss on the start of that, in nats a character.
"""

import sys
from pathlib import Path

import numpy as np
import runs

import relayish as ry
from relayish import Cons, Nil, nn, ops, prelude

WINDOW, EMBEDDING, TEMPERATURE = 64, 32, 0.7
OPTIMISER = nn.Adam(5e-3, clip_norm=1.0)
lstm = nn.LSTM()


@ry.function
def loss(w, text):
    """`text` is [characters, batch]. Each character is predicted from those before it."""
    ys, _ = lstm(nn.embedding(text[:-1], w.embedding), w.lstm)
    return nn.cross_entropy(nn.dense(ys, w.head), text[1:])


@ry.function
def write(w, prompt, noise):
    """One character for each row of `noise`: the argmax of logits plus Gumbel noise is a sample."""
    ys, state = lstm(nn.embedding(prompt, w.embedding), w.lstm)
    h, written = ys[-1], Nil()
    for gumbel in noise:
        token = ops.argmax(nn.dense(h, w.head) / TEMPERATURE + gumbel)
        ys, state = lstm(nn.embedding(token, w.embedding)[None], w.lstm, state)
        h, written = ys[0], Cons(token, written)
    return prelude.reverse(written)


def main(argv=None):
    parser = runs.parser(__doc__, steps=1500, batch=32, hidden=256)
    parser.add_argument("text", type=Path, help="the file to learn from")
    parser.add_argument("--write", type=runs.positive, default=500, help="characters to generate")
    args = parser.parse_args(argv)
    text = args.text.read_text("utf-8-sig", errors="replace")
    if len(text) < (least := 20 * (WINDOW + 1)):
        sys.exit(f"{args.text} is too short: it needs at least {least} characters")
    alphabet, tokens = np.unique(
        np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
    )
    training, held = np.split(tokens, [-(len(tokens) // 20)])
    windows = held[: len(held) // (WINDOW + 1) * (WINDOW + 1)].reshape(-1, WINDOW + 1)[:256].T

    def batch(number):
        rng = np.random.default_rng((args.seed, number))
        starts = rng.integers(len(training) - WINDOW, size=args.batch)
        return training[np.arange(WINDOW + 1)[:, None] + starts]

    init = runs.Init(args.seed)
    first = ry.Record(
        embedding=init.embedding(len(alphabet), EMBEDDING),
        lstm=init.lstm(EMBEDDING, args.hidden),
        head=init.dense(args.hidden, len(alphabet)),
    )
    losses, unseen = {}, {}
    w, losses["relayish"] = runs.train(loss, OPTIMISER, first, batch, args)
    unseen["relayish"] = float(ry.compile(loss, {"w": w})(windows))
    if twins := runs.twins(args):
        twin = twins.Characters(first)
        losses["torch"] = twins.train(twin, OPTIMISER, batch, args)
        unseen["torch"] = twin(windows).item()

    prompt, noise = tokens[:15], init.rng.gumbel(size=(args.write, len(alphabet)))
    written = np.asarray(ry.compile(write, {"w": w})(prompt, noise))
    sample = "".join(map(chr, alphabet[np.concatenate([prompt, written])]))
    print(f"\n{sample}\n")
    return runs.report(args, "Character LSTM", losses, {"held-out loss": unseen}, sample)


if __name__ == "__main__":
    runs.command(main)
