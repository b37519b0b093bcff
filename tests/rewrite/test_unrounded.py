"""Only magnitudes are rounded: no ids, no sentinels, no divisor to zero, no loss's input."""

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from checks import normal
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant, Quantized

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay in float")
IDS = np.random.default_rng(0).integers(0, 1000, (64, 2)).astype("float32")


@keras.saving.register_keras_serializable("tests")
class RawTable(keras.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(1000, 4))

    def call(self, ids):
        return tf.gather(self.table, tf.cast(ids, tf.int32))


class RegisteredTable(RawTable):
    pass


qdq.register_layer(RegisteredTable, weights={"table": 0})


class Offsets(keras.Layer):
    def build(self, shape):
        self.offsets = keras.Variable(np.float32([3, 1001]), trainable=False)

    def call(self, ids):
        return ids + self.offsets


def table(ids, size=1000):
    return L.Embedding(size, 4)(ids)


ID_READERS = {
    "arithmetic": lambda i: table(i[:, :1] * 2.0 + i[:, 1:] - 0.0, 3000),
    "rescaling": lambda i: table(L.Rescaling(2, 1)(i), 2000),
    "buffer": lambda i: table(Offsets()(i), 2002),
    "clip": lambda i: table(ops.clip(i, 0, 900)),
    "modulo": lambda i: table(ops.mod(L.Flatten()(i), 7.0)),
    "lookup": lambda i: table(L.IntegerLookup(vocabulary=[*range(999)])(L.Reshape((2, 1))(i))),
    "hashing": lambda i: table(L.Hashing(50)(L.Concatenate()([i, i]))),
    "bins": lambda i: table(L.Discretization([n + 0.5 for n in range(999)])(L.Flatten()(i))),
    "multi_hot": lambda i: L.CategoryEncoding(1000)(L.Flatten()(i)),
    "one_hot": lambda i: ops.one_hot(ops.cast(i * 1.0, "int32"), 1000),
    "raw_tensorflow": lambda i: RawTable()(L.Flatten()(i)),
    "registered": lambda i: RegisteredTable()(L.Flatten()(i)),
    "by_step": lambda i: L.TimeDistributed(L.Embedding(1000, 4))(L.Reshape((2, 1))(i)),
    "parity": lambda i: ops.cast(ops.equal(ops.floor(i / 2) * 2, i), "float32"),
}


@pytest.mark.parametrize("reader", ID_READERS)
def test_ids_stay_whole_whatever_reads_them(reader):
    ids = keras.Input((2,))
    model = keras.Model(ids, L.Dense(4)(ID_READERS[reader](ids)))
    assert checks.snr(checks.quantized(model, IDS), model, IDS) > 35


def test_a_model_with_shifted_ids_exports_as_it_is(tmp_path):
    ids = keras.Input((2,))
    q = checks.quantized(keras.Model(ids, table(ops.add(ids, np.float32([0, 9])), 1009)), IDS)
    assert list(qdq.report(q).float_layers.values()) == [
        "its values are ids, categories or sentinels"
    ]
    for name in ("m.tflite", "m.onnx"):
        assert qdq.export(q, tmp_path / name, verify=IDS).max_error_steps == 0


@pytest.mark.parametrize(
    "clean",
    [
        lambda x: L.Masking(-999.0)(L.Reshape((4, 2))(x)),
        lambda x: ops.where(ops.equal(x, -999.0), 0.0, x),
        lambda x: x * ops.cast(ops.greater(x, -500.0), "float32"),
    ],
)
def test_a_sentinel_is_recognized_and_stretches_no_range(clean):
    inputs, x = keras.Input((8,)), normal(64, 8)
    x[::2, 6:] = -999
    model = keras.Model(inputs, L.Dense(4)(clean(inputs)))
    assert checks.snr(checks.quantized(model, x), model, x) > 35


@pytest.mark.parametrize(
    "read",
    [
        lambda x: L.Softmax()(x, mask=x != -999),
        lambda x: ops.softmax(x + ops.cast(ops.equal(x, -999), "float32") * -1e9),
        lambda x: ops.max(ops.where(ops.flip(x != -999, 1), ops.flip(x, 1), -1e9), 1),
    ],
)
def test_a_mask_of_sentinels_stretches_no_range(read, tmp_path):
    inputs, x = keras.Input((8,)), normal(64, 8)
    x[::2, 6:] = -999
    q = checks.quantized(model := keras.Model(inputs, read(inputs)), x)
    assert checks.snr(q, model, x) > 33
    assert qdq.export(q, tmp_path / "m.tflite", verify=x, allow_float=True).float_error < 0.025


def test_a_class_beside_its_score_stays_whole():
    x = keras.Input((4,))
    scores = L.Dense(300)(x)
    best = ops.cast(ops.argmax(scores, -1, keepdims=True), "float32")
    model = keras.Model(x, [L.Concatenate()([ops.max(scores, -1, keepdims=True), best]), scores])
    joined, scores = checks.quantized(model, normal(64, 4))(normal(64, 4))
    np.testing.assert_array_equal(joined[:, 1], np.argmax(scores, -1))


# Divisors

UNEVEN = normal(256, 4) * np.linspace(0.03, 3, 256, dtype="float32")[:, None]


def squares(h):
    return ops.sum(ops.square(h), -1, keepdims=True)


def of_hidden(function):
    x = keras.Input((4,))
    return keras.Model(x, function(L.Dense(8, name="hidden")(x)))


@pytest.mark.parametrize(
    "divide",
    [
        lambda h: h / ops.sqrt(squares(h)),
        lambda h: h / (ops.max(ops.abs(h), -1, keepdims=True) + 1e-6),
        lambda h: ops.power(squares(h), -0.5),
        lambda h: ops.divide_no_nan(h, squares(h)),
        lambda h: L.Lambda(lambda pair: pair[0] / pair[1])([h, ops.sqrt(squares(h))]),
    ],
)
def test_the_steps_that_make_a_divisor_are_not_rounded(divide):
    q = checks.quantized(of_hidden(divide), UNEVEN)
    hidden = keras.Model(q.input, q.get_layer("hidden").output)(UNEVEN[16:])
    np.testing.assert_allclose(q(UNEVEN[16:]), divide(hidden), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Rounding ruins")
@pytest.mark.parametrize(
    "function",
    [
        lambda h: h / ops.sqrt(squares(h)),
        lambda h: h / L.Dense(8, "softplus")(h * 9.0),
        lambda h: ops.reciprocal(h),
        lambda h: h * ops.rsqrt(squares(h)),
        lambda h: ops.log(squares(h)),
        lambda h: ops.sqrt(squares(h)),
    ],
)
def test_a_value_that_rounds_to_zero_gives_no_infinity_and_no_nan(function, tmp_path):
    q, tiny = checks.quantized(of_hidden(function), UNEVEN), UNEVEN[:8] / 100
    q = checks.reloaded(q, tmp_path)
    qdq.freeze_ranges(q)
    x = np.concatenate([tiny, UNEVEN])
    with tf.GradientTape() as tape:
        y = q(x, training=True)
    assert all(np.isfinite(t).all() for t in (y, q(x), *tape.gradient(y, q.trainable_weights)))
    report = qdq.export(q, tmp_path / "m.tflite", verify=x, allow_float=True, max_error=np.inf)
    assert report.first_mismatch is None


# Probabilities

CLASSES = 1000
X, Y = normal(32, 16), np.eye(CLASSES, dtype="float32")[:32]
HEADS = {
    "softmax": lambda x: L.Dense(CLASSES, "softmax")(x),
    "reshaped": lambda x: L.Flatten()(L.Softmax()(L.Reshape((1, -1))(L.Dense(CLASSES)(x)))),
    "averaged": lambda x: L.Average()([L.Dense(CLASSES, "softmax")(x) for _ in range(2)]),
    "sigmoid": lambda x: ops.reshape(ops.sigmoid(L.Dense(CLASSES)(x) - 9.0), (-1, CLASSES)),
    "joined": lambda x: L.Concatenate()([L.Dense(CLASSES // 2, "softmax")(x) for _ in range(2)]),
}
LOSSES = ["categorical_crossentropy", "categorical_focal_crossentropy", "kl_divergence"]


def loss_and_gradient(model, name):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.get(name)(Y, model(X, training=True)))
    return loss, tf.linalg.global_norm(tape.gradient(loss, model.trainable_weights))


@pytest.mark.filterwarnings("ignore:Rounding ruins")
@pytest.mark.parametrize("head", HEADS)
def test_any_loss_trains_and_evaluates_as_in_float(head, tmp_path):
    x = keras.Input((16,))
    model = keras.Model(x, HEADS[head](x))
    q = checks.reloaded(checks.quantized(model, X), tmp_path)
    qdq.freeze_ranges(q)
    for name in [*LOSSES, "binary_focal_crossentropy"]:
        np.testing.assert_allclose(*(loss_and_gradient(m, name) for m in (q, model)), rtol=0.01)
    for network in (q, model):
        network.compile(loss=LOSSES[1], metrics=["mean_squared_error"])
    (ours, metric), (theirs, _) = (m.evaluate(X, Y, verbose=0) for m in (q, model))
    assert ours == pytest.approx(theirs, rel=0.01)
    assert metric == pytest.approx(np.mean((q(X) - Y) ** 2), rel=1e-6)  # Metrics see the device's.


def test_a_hand_built_model_trains_too_and_rounds_its_inner_probabilities():
    inner, head = Quantized(L.Dense(16, "sigmoid")), Quantized(L.Dense(CLASSES, "softmax"))
    model = keras.Sequential([keras.Input((16,)), FakeQuant(), inner, head])
    assert loss_and_gradient(model, "kl_divergence")[1] > 0.1
    steps = 256 * np.asarray(inner(X, training=True))
    np.testing.assert_array_equal(steps, np.round(steps))


@pytest.mark.parametrize(("scheme", "least"), [("w8a16", 25), (None, 40)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_rule_gives_probabilities_more_bits_or_keeps_them_float(fused, scheme, least, tmp_path):
    head = [L.Dense(CLASSES, "softmax", name="head")]
    head = head if fused else [L.Dense(CLASSES), L.Softmax(name="head")]
    model = keras.Sequential([keras.Input((16,)), *head])
    rule = qdq.Rule("head/activation" if fused else "head", scheme)
    q = checks.quantized(model, X, rules=[rule])
    assert checks.snr(q, model, X) > least and q.output_names == ["head"]
    assert "w8a8" in [row.format for row in qdq.report(q).rows]
    assert qdq.export(q, tmp_path / "m.tflite", verify=X).first_mismatch is None
