"""Updates recorded.tar.xz: small models saved by Keras 2 and 3, with the outputs that Keras gives.

    pip install tensorflow-cpu keras tf-keras
    python tests/formats/from_keras/record.py [MODEL ...]

The tests need only the archive. A file's name has the release that wrote it, and those of other
releases are kept. Weights and inputs are seeded.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

BATCH, STEPS = 2, 7
MODELS = []


def model(*versions, formats=("keras", "h5")):
    def register(build):
        MODELS.append((build, versions or (2, 3), formats))
        return build

    return register


def each(k, x, *layers):
    """One model with an output for each layer."""
    return k.Model(x, tf.nest.flatten([layer(x) for layer in layers]))


def tokens(k, name="tokens"):
    return k.Input((None,), dtype="int32", name=name)


@model()
def recurrent_options(k, L):
    return each(
        k, k.Input((None, 3)),
        L.SimpleRNN(4, return_sequences=True, return_state=True),
        L.SimpleRNN(3, activation="relu", use_bias=False),
        L.LSTM(4, go_backwards=True, return_sequences=True, return_state=True),
        L.LSTM(3, activation="softsign", recurrent_activation="hard_sigmoid", use_bias=False),
        L.LSTM(4, activation=None, dropout=0.5, recurrent_dropout=0.5),
        L.GRU(3, go_backwards=True, return_sequences=True),
        L.GRU(4, reset_after=False, recurrent_activation="hard_sigmoid", return_state=True),
        L.GRU(4, use_bias=False, activation="swish"),
    )  # fmt: skip


@model()
def cells(k, L):
    return each(
        k, k.Input((None, 3)),
        L.RNN(L.LSTMCell(4), return_sequences=True),
        L.RNN([L.GRUCell(4), L.GRUCell(2)], return_state=True),
        L.RNN([L.LSTMCell(4), L.SimpleRNNCell(2)], go_backwards=True, return_sequences=True),
        L.Bidirectional(L.RNN(L.GRUCell(2))),
    )  # fmt: skip


@model(formats=("keras",))
def cell_call(k, L):
    x, h, c = k.Input((3,)), k.Input((4,)), k.Input((4,))
    y, state = L.LSTMCell(4)(x, [h, c])
    return k.Model([x, h, c], [y, *state, L.GRUCell(4)(x, [h])[0]])


@model(formats=("keras",))
def odd_cells(k, L):
    masked = L.Masking()(x := k.Input((None, 3)))
    outputs = [
        L.LSTM(3, activation="softmax", return_sequences=True, go_backwards=True)(masked),
        L.GRU(3, activation="exponential", reset_after=False)(masked),
        L.SimpleRNN(2, activation="softmax", return_sequences=True)(x),
    ]
    return k.Model(x, outputs)


@model(formats=("keras",))
def hierarchical(k, L):
    words = [k.Input((5,), dtype="int32"), L.Embedding(6, 3, mask_zero=True)]
    sentence = k.Sequential([*words, L.Bidirectional(L.GRU(2))])
    x = k.Input((STEPS, 5), dtype="int32")
    return k.Model(x, L.LSTM(2)(L.TimeDistributed(sentence)(x)))


@model()
def bidirectional(k, L):
    return each(
        k, k.Input((None, 3)),
        *(L.Bidirectional(L.GRU(2, return_sequences=True), m) for m in ("sum", "mul", "ave", None)),
        L.Bidirectional(L.LSTM(4, return_state=True)),
        L.Bidirectional(L.SimpleRNN(4, return_sequences=True, return_state=True), None),
        L.Bidirectional(L.LSTM(2), backward_layer=L.GRU(2, go_backwards=True)),
    )  # fmt: skip


@model()
def masks(k, L):
    x = L.Embedding(6, 3, mask_zero=True)(ids := tokens(k))
    both = L.Bidirectional(L.LSTM(2, return_sequences=True))(x)
    carried = L.LayerNormalization()(L.Dropout(0.5)(L.Dense(3, "tanh")(both)))
    outputs = [
        L.LSTM(4, return_sequences=True, return_state=True)(x),
        L.GRU(4, return_sequences=True, zero_output_for_mask=True)(x),
        L.GRU(4, zero_output_for_mask=True)(x),
        L.SimpleRNN(4, return_sequences=True, go_backwards=True)(x),
        L.RNN([L.GRUCell(4), L.LSTMCell(2)], return_sequences=True)(x),
        L.Bidirectional(L.GRU(2))(x),
        both,
        L.GRU(2)(carried),
        L.GlobalAveragePooling1D()(carried),
        L.GRU(2)(L.Conv1D(2, 3, padding="same")(x)),
        L.GRU(2)(L.TimeDistributed(L.Dense(2))(x)),
        L.GRU(2)(L.BatchNormalization()(L.SpatialDropout1D(0.5)(L.Activation("relu")(x)))),
    ]
    return k.Model(ids, tf.nest.flatten(outputs))


@model()
def merged_masks(k, L):
    inputs = [tokens(k, "left"), tokens(k, "right")]
    a, b = (L.Embedding(6, 3, mask_zero=True)(ids) for ids in inputs)
    plain = L.Embedding(6, 3)(inputs[1])
    merges = (L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum, L.Concatenate)
    merged = [merge()([a, other]) for merge in merges for other in (b, plain)]
    return k.Model(inputs, [L.SimpleRNN(2)(x) for x in merged])


@model()
def masking(k, L):
    return k.Sequential(
        [k.Input((None, 3)), L.Masking(), L.GRU(4, return_sequences=True), L.LSTM(2), L.Dense(2)]
    )


@model()
def seq2seq(k, L):
    source, target = tokens(k, "source"), tokens(k, "target")
    embed = L.Embedding(6, 3, mask_zero=True)
    memory, *halves = L.Bidirectional(L.LSTM(2, return_sequences=True, return_state=True))(
        embed(source)
    )
    state = [L.Concatenate()(halves[i::2]) for i in (0, 1)]
    decoded = L.LSTM(4, return_sequences=True)(embed(target), initial_state=state)
    context = L.Attention()([decoded, memory])
    scores = L.TimeDistributed(L.Dense(6, "softmax"))(L.Concatenate()([decoded, context]))
    return k.Model([source, target], scores)


@model()
def states_in(k, L):
    x, h, c = k.Input((None, 3), name="x"), k.Input((4,), name="h"), k.Input((4,), name="c")
    masked = L.Masking()(x)
    outputs = [
        L.LSTM(4, return_state=True)(x, initial_state=[h, c]),
        L.GRU(4, return_sequences=True)(masked, initial_state=h),
        L.Bidirectional(L.GRU(4, return_state=True))(x, initial_state=[h, c]),
    ]
    return k.Model([x, h, c], tf.nest.flatten(outputs))


@model()
def stateful(k, L):
    return k.Sequential([k.Input((STEPS, 3), BATCH), L.LSTM(4, stateful=True, unroll=True)])


@model(2)
def time_major(k, L):
    return each(k, k.Input((None, 3)), L.GRU(4, time_major=True, return_sequences=True))


@model()
def built_by_call(k, L):
    made = k.Sequential([L.Embedding(6, 3), L.GRU(4), L.Dense(1, "sigmoid")])
    made(np.zeros((1, STEPS), np.int32))
    return made


@model()
def crnn(k, L):
    made = k.Sequential([
        k.Input((8, 6, 1)), L.Rescaling(0.5, 0.25), L.Conv2D(2, 3, padding="same"),
        L.BatchNormalization(), L.ReLU(), L.MaxPooling2D(), L.Permute((2, 1, 3)),
        L.Reshape((-1, 8)), L.Bidirectional(L.LSTM(4, return_sequences=True)),
        L.Dense(5), L.Softmax(),
    ])  # fmt: skip
    made.compile("adam", "mse")
    made.train_on_batch(np.ones((1, 8, 6, 1)), np.ones((1, 3, 5)))
    return made


@model()
def autoencoder(k, L):
    return k.Sequential([
        k.Input((STEPS, 3)), L.GaussianNoise(1.0), L.LSTM(4), L.RepeatVector(STEPS),
        L.LSTM(4, return_sequences=True), L.TimeDistributed(L.Dense(3)),
    ])  # fmt: skip


@model()
def nested(k, L):
    frozen = L.Dense(3, trainable=False)
    frame = k.Sequential([k.Input((4, 2)), L.Conv1D(2, 2), L.BatchNormalization(), L.Flatten()])
    x = k.Input((None, 6))
    y, h = L.GRU(4, return_sequences=True, return_state=True)(L.BatchNormalization()(frozen(x)))
    encoder = k.Model(x, [L.Dense(2)(y), h])
    a, b = k.Input((None, 4, 2), name="a"), k.Input((None, 6), name="b")
    first, second = encoder(L.TimeDistributed(frame)(a)), encoder(b)
    head = k.Sequential([L.Dense(3), L.Dense(1)])
    return k.Model([a, b], [head(L.Subtract()([first[1], second[1]])), first[0]])


@model()
def shared_between_models(k, L):
    shared, x = L.Dense(3), k.Input((3,))
    inner = k.Sequential([k.Input((3,)), shared, L.Dense(3)])
    steps = L.TimeDistributed(shared)(L.RepeatVector(2)(shared(inner(x))))
    return k.Model(x, L.Dense(2)(steps))


@model()
def dictionaries(k, L):
    z, a = k.Input((3,), name="z"), k.Input((2,), name="a")
    return k.Model({"z": z, "a": a}, {"y": L.Dense(4)(z), "b": L.Dense(1)(a)})


@model()
def convolution_1d(k, L):
    return each(
        k, k.Input((None, 4)),
        L.Conv1D(2, 3, padding="causal", dilation_rate=2, activation="relu"),
        L.Conv1D(2, 4, strides=2, padding="same", use_bias=False),
        L.Conv1D(6, 2, groups=2),
        L.SeparableConv1D(3, 3, depth_multiplier=2, padding="same"),
        L.DepthwiseConv1D(3, strides=2, depth_multiplier=2),
        L.Conv1DTranspose(3, 3, strides=2, padding="same"),
        L.Conv1DTranspose(3, 2, strides=3),
        L.Conv1DTranspose(3, 2, strides=3, padding="same"),
        L.Conv1DTranspose(3, 3, strides=2, output_padding=1),
        L.MaxPooling1D(3, 2, "same"), L.AveragePooling1D(4, 2, "same"), L.AveragePooling1D(2),
        L.GlobalMaxPooling1D(), L.GlobalAveragePooling1D(keepdims=True),
        L.ZeroPadding1D((1, 2)), L.Cropping1D((2, 0)), L.Cropping1D(1), L.UpSampling1D(3),
    )  # fmt: skip


@model()
def convolution_2d(k, L):
    return each(
        k, k.Input((5, 6, 2)),
        L.Conv2D(3, (2, 3), strides=(2, 1), padding="same"),
        L.SeparableConv2D(3, 2, dilation_rate=2), L.DepthwiseConv2D((3, 2), depth_multiplier=2),
        L.Conv2DTranspose(3, (4, 3), strides=2, padding="same"),
        L.MaxPooling2D((2, 3)), L.AveragePooling2D(2, padding="same"),
        L.GlobalAveragePooling2D(), L.GlobalMaxPooling2D("channels_first", keepdims=True),
        L.ZeroPadding2D(((1, 0), (2, 3))), L.Cropping2D((1, 2)), L.UpSampling2D((2, 3)),
        L.ZeroPadding2D(1, "channels_first"), L.Flatten("channels_first"),
        k.Sequential([L.Reshape((5, 3, 2, 2)), L.Conv3D(2, 2), L.MaxPooling3D((2, 1, 1))]),
    )  # fmt: skip


@model()
def convolutional_lstm(k, L):
    x = k.Input((None, 4, 5, 2))
    return each(
        k, x,
        L.ConvLSTM2D(3, 3, padding="same", return_sequences=True),
        L.ConvLSTM2D(2, (2, 3), strides=(2, 1), go_backwards=True, return_state=True),
        L.Bidirectional(L.ConvLSTM2D(2, 2, use_bias=False, return_sequences=True)),
    )  # fmt: skip


@model()
def normalisation(k, L):
    adapted = L.Normalization()
    adapted.adapt(np.arange(4 * STEPS * 4, dtype=np.float32).reshape(4, STEPS, 4) / 50)
    return each(
        k, k.Input((STEPS, 4)),
        L.BatchNormalization(axis=1), L.BatchNormalization(scale=False, epsilon=0.1),
        L.BatchNormalization(center=False), L.BatchNormalization(trainable=False),
        L.LayerNormalization(axis=[1, 2]), L.LayerNormalization(axis=1, center=False),
        L.LayerNormalization(scale=False), L.GroupNormalization(2), L.UnitNormalization(),
        adapted, L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True),
        L.Normalization(axis=None, mean=2.0, variance=3.0),
    )  # fmt: skip


@model()
def activations(k, L):
    names = "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus "
    names += "softsign swish tanh"
    return each(
        k, k.Input((STEPS, 4)),
        *map(L.Activation, names.split()),
        L.ReLU(1.0, 0.1, 0.5), L.ReLU(6.0), L.LeakyReLU(), L.LeakyReLU(0.1), L.ELU(0.5),
        L.PReLU(shared_axes=[1]), L.Softmax(1), L.Softmax([1, 2]),
    )  # fmt: skip


@model(3, formats=("keras",))
def newer_layers(k, L):
    names = "celu glu hard_shrink hard_silu hard_tanh leaky_relu log_sigmoid log_softmax relu6 "
    names += "soft_shrink squareplus tanh_shrink"
    return each(
        k, k.Input((STEPS, 4)),
        *map(L.Activation, names.split()),
        L.Dense(2, L.LeakyReLU(0.1)), L.LSTM(2, activation=L.LeakyReLU(0.1)),
        L.GRU(2, activation="mish"), L.RMSNormalization(), L.Identity(),
    )  # fmt: skip


@model()
def products(k, L):
    a, b, v = k.Input((STEPS, 3), name="a"), k.Input((5, 3), name="b"), k.Input((3,), name="v")
    outputs = [
        L.Dot(2)([a, b]), L.Dot(-1, normalize=True)([v, v]), L.Dot((2, 1))([a, v]),
        L.Dot((1, 2))([v, b]), L.Dot(1)([a, a]), L.Add()([a, v, a]), L.Concatenate(1)([a, b]),
        L.EinsumDense("abc,cde->abde", (None, 2, 4), "relu", "de")(a),
        L.EinsumDense("...c,cd->...d", 2, bias_axes="d")(a),
        L.EinsumDense("abc,bcd->ad", 2)(a),
    ]  # fmt: skip
    return k.Model([a, b, v], outputs)


@model()
def attention(k, L):
    ids, free = tokens(k), k.Input((5, 4), name="free")
    x = L.Embedding(6, 4, mask_zero=True)(ids)
    y = L.Dense(4)(x)
    attended = L.MultiHeadAttention(2, 3)(y, y, use_causal_mask=True)
    outputs = [
        L.Attention(use_scale=True)([free, x], return_attention_scores=True),
        L.Attention(score_mode="concat", use_scale=True)([x, x, x], use_causal_mask=True),
        L.AdditiveAttention()([x, free]),
        L.MultiHeadAttention(2, 3, 5, output_shape=(2,), use_bias=False)(free, L.Dense(4)(x)),
        L.MultiHeadAttention(2, 2, dropout=0.5)(L.Dense(2)(x), free),
        L.MultiHeadAttention(2, 2)(query=free, value=free, return_attention_scores=True),
        attended,
        L.GlobalAveragePooling1D()(L.LayerNormalization()(L.Add()([y, attended]))),
    ]
    return k.Model([ids, free], tf.nest.flatten(outputs))


@model(3)
def operations(k, L):
    x, o = k.Input((None, 4)), k.ops
    y = L.GRU(4, return_sequences=True)(x)
    outputs = [
        2 * (x + y) - 1, 1 / (2 + o.abs(-y)), y[:, -1], y[:, ::2, 1:3], y[..., None], y**2,
        o.sum(y * o.softmax(y, 1), axis=1), o.mean(y, (1, 2), keepdims=True), o.max(y, -1),
        o.concatenate([x, y], -1), o.stack([x, y], 1), o.expand_dims(y, 1), o.split(y, 2, -1),
        o.transpose(y, (0, 2, 1)) @ x, o.reshape(y, (-1, 2)), o.clip(y, -0.1, 0.2), o.tanh(y),
        o.where(x > 0, y, x), o.cast(o.argmax(y, -1), "float32"), o.squeeze(y[..., :1], 2),
        o.sqrt(o.exp(y)), y + np.arange(4, dtype=np.float32), o.flip(y, 1), o.relu(y),
        L.GRU(2)(x, mask=o.any(o.not_equal(x, 0), axis=-1)),
    ]  # fmt: skip
    return k.Model(x, tf.nest.flatten(outputs))


@model(2)
def tensorflow_operations(k, L):
    x = k.Input((None, 4))
    y = L.GRU(4, return_sequences=True)(x)
    outputs = [
        2 * (x + y) - 1, 1 / (2 + tf.abs(-y)), y[:, -1], y[:, ::2, 1:3], y[:, None], y**2,
        tf.reduce_sum(y * tf.nn.softmax(y, 1), axis=1), tf.reduce_mean(y, (1, 2), keepdims=True),
        tf.concat([x, y], -1), tf.stack([x, y], 1), tf.expand_dims(y, 1), tf.split(y, 2, -1),
        tf.transpose(y, (0, 2, 1)) @ x, tf.reshape(y, (-1, 2)), tf.tanh(y), tf.nn.relu(y),
        tf.clip_by_value(y, -0.1, 0.2), tf.squeeze(y[:, :1], 1), tf.where(x > 0, y, x),
        tf.matmul(x, y, transpose_b=True), tf.cast(x > 0, tf.float32),
        y + np.arange(4, dtype=np.float32), L.ThresholdedReLU(0.1)(y),
    ]  # fmt: skip
    return k.Model(x, tf.nest.flatten(outputs))


@model(formats=("keras",))
def double_precision(k, L):
    wide = {"dtype": "float64"}
    return k.Sequential([k.Input((None, 3), **wide), L.GRU(2, **wide), L.Dense(2, **wide)])


@model(formats=("keras",))
def masks_through(k, L):
    """Whether each layer hands the mask on differs between the releases."""
    embedded = L.Embedding(6, 4, mask_zero=True)(x := tokens(k))
    cast = (tf if k is tf_keras else k.ops).cast
    steps = [L.Identity(), L.Rescaling(2.0), L.Normalization(), lambda y: cast(y, "float32")]
    return k.Model(x, [L.GRU(2)(step(embedded)) for step in steps])


@model(formats=("keras",))
def narrow_casts(k, L):
    o, x = tf if k is tf_keras else k.ops, k.Input((8,))
    whole = [o.cast(o.cast(x * 200, "int32"), dtype) for dtype in ("uint8", "int8", "uint16")]
    halves = [o.cast(x * 40, dtype) for dtype in ("float16", "bfloat16")]
    return k.Model(x, [o.cast(z, "float32") for y in (*whole, *halves) for z in (y, y * y + y)])


@model()
def refused(k, L):
    class Dense(L.Layer):
        """Not Keras's own, despite its name."""

        def call(self, x):
            return x

    def double(x):
        return 2 * x

    double.__code__ = double.__code__.replace(co_filename="record.py")
    inner = k.Sequential([L.Lambda(double, name="twice")], name="inner")
    layers = [Dense(name="mine"), inner, L.Dense(2, double, name="head"), L.Discretization([0.0])]
    return k.Sequential([k.Input((3,)), *layers])


def seeded_input(tensor, random):
    """Sequences have holes of zeros, at their start and end too."""
    shape = [BATCH, *(size or STEPS for size in tensor.shape[1:])]
    dtype = getattr(tensor.dtype, "name", tensor.dtype)
    whole = dtype == "int32" or shape == [BATCH, STEPS]
    x = random.integers(1, 6, shape) if whole else random.standard_normal(shape)
    if shape[1] == STEPS:
        x[0, [0, random.integers(1, STEPS - 1)]] = x[1, -random.integers(1, 4) :] = 0
    return x.astype(dtype)


def record(build, version, formats, folder):
    k, random = {2: tf_keras, 3: keras}[version], np.random.default_rng(0)
    k.backend.clear_session()
    release = ".".join(k.__version__.split(".")[:2])
    made, stem = build(k, k.layers), folder / f"{build.__name__}-{release}"
    for weight in made.weights:
        value = 0.5 * random.standard_normal(weight.shape)
        if "variance" in weight.name:
            value = np.abs(value) + 0.5
        if "count" not in weight.name:
            weight.assign(value.astype(weight.numpy().dtype))
    for layer in made.layers:
        layer.finalize_state() if hasattr(layer, "finalize_state") else None
    for extension in formats:
        made.save(f"{stem}.{extension}")
    xs = [seeded_input(tensor, random) for tensor in made.inputs]
    given = xs[0] if len(xs) == 1 else xs
    if build is dictionaries:
        given = {tensor.name: x for tensor, x in zip(made.inputs, xs, strict=True)}
    ys = tf.nest.flatten(made(tf.nest.map_structure(tf.constant, given), training=False))
    arrays = {f"x{i}": x for i, x in enumerate(xs)} | {f"y{i}": y for i, y in enumerate(ys)}
    np.savez(f"{stem}.npz", **arrays)
    if build is masking:
        made.save_weights(f"{stem}.weights.h5")


def main(names):
    path = Path(__file__).with_name("recorded.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
        for build, versions, formats in MODELS:
            for version in versions if build.__name__ in names or not names else ():
                record(build, version, formats, Path(folder))
        with tarfile.open(path, "w:xz") as archive:
            for file in sorted(Path(folder).iterdir()):
                archive.add(file, file.name)


if __name__ == "__main__":
    main(sys.argv[1:])
