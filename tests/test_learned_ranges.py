"""Learned ranges, against the formulas of LSQ (Esser et al., 2020) and LSQ+ (Bhalgat et al., 2020).

For a value `v = x / s + z` in steps, and a grid from `n` to `p`:

    d x̂ / d s = round(v) - v   inside,    n - z below,   p - z above
    d x̂ / d z = 0              inside,    -s outside
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant, Quantized, _quantizer
from keras_qdq.layers._control import quantizers_of

RNG = np.random.default_rng(0)
X = RNG.normal(0.3, 1.5, (256, 3)).astype("float32")
UPSTREAM = RNG.normal(size=X.shape).astype("float32")


def paper_gradients(x, upstream, s, z, n, p, per_channel):
    """Of `sum(upstream * x̂)` in `x`, `s` and `z`."""
    v = x.astype("float64") / s + z
    below, above = v < n, v > p
    by_scale = np.select([below, above], [n - z + 0 * v, p - z + 0 * v], np.rint(v) - v)
    by_zero_point = np.where(below | above, -s, 0)
    over = 0 if per_channel else None
    return (
        upstream * ~(below | above),
        (upstream * by_scale).sum(over),
        (upstream * by_zero_point).sum(over),
    )


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize(
    ("scale", "zero_point", "axis"),
    [(0.21, 0.0, None), (0.21, -3.0, None), ([0.1, 0.23, 0.9], [-8.0, 2.0, 0.0], -1)],
)
def test_the_op_has_the_papers_gradients(scale, zero_point, axis, mode):
    def gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = qdq.ops.fake_quantize(*inputs, quant_min=-8, quant_max=7, axis=axis)
        return tape.gradient(y, inputs, tf.constant(UPSTREAM))

    run = gradients if mode == "eager" else tf.function(gradients, jit_compile=mode == "xla")
    s, z = np.float32(scale), np.float32(zero_point)
    expected = paper_gradients(X, UPSTREAM, s, z, -8, 7, axis is not None)
    for ours, theirs in zip(run(*map(tf.constant, (X, s, z))), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def gradient_of_bounds(quantizer, forward):
    """The optimizer is shown the gradient of a bound's logarithm, divided by the speed."""
    with tf.GradientTape() as tape:
        y = forward()
    step = tape.gradient(y, quantizer.range_step, tf.constant(UPSTREAM))
    return step.numpy() * _quantizer._RANGE_SPEED / quantizer.bounds.numpy()


@pytest.mark.parametrize("axis", [None, -1])
def test_the_layer_has_the_gradients_of_lsq_plus(axis):
    low, high = (-1.1, 2.3) if axis is None else (np.array([-1.1, -0.4, -2]), np.array([2.3, 1, 3]))
    layer = FakeQuant(4, axis=axis, learn_range=True, initial_range=(low, high))
    layer.build(X.shape)
    s = (high - low) / 15
    _, by_s, by_z = paper_gradients(X, UPSTREAM, s, np.rint(-8 - low / s), -8, 7, axis is not None)
    # The chain rule, through s = (high - low) / 15 and z = -8 - low / s.
    by_high = (by_s + by_z * low / s**2) / 15
    expected = [-by_high - by_z / s, by_high]
    ours = gradient_of_bounds(layer, lambda: layer(X, training=True))
    np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_kernel_has_the_gradient_of_lsq(per_channel):
    spec = qdq.QuantSpec(4, True, narrow_range=True, per_channel=per_channel, learn_range=True)
    layer = Quantized(keras.layers.Dense(3, use_bias=False), qdq.Scheme(weights=spec))
    layer.build((None, len(X)))
    layer.layer.kernel.assign(X)
    (quantizer,) = layer.weight_quantizers
    high = np.array([2.3, 1.0, 3.1]) if per_channel else 2.3
    quantizer.bounds.assign([-0.5 * high, high])
    _, by_s, _ = paper_gradients(X, UPSTREAM, high / 7, 0, -7, 7, per_channel)
    ours = gradient_of_bounds(quantizer, lambda: layer(tf.eye(len(X)), training=True))
    np.testing.assert_allclose(ours, [0 * by_s, by_s / 7], rtol=1e-3, atol=1e-3)


def lone_quantizer(optimizer, loss="mse", **options):
    layer = FakeQuant(3, learn_range=True, **options)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer, loss)
    return model, layer


@pytest.mark.parametrize("size", [1e-3, 100])
def test_a_range_starts_from_the_first_batch(size):
    _, layer = lone_quantizer("sgd", axis=-1)
    for batch in (X, 2 * X):
        layer(batch * size, training=True)
    np.testing.assert_array_equal(layer.bounds, [(X * size).min(axis=0), (X * size).max(axis=0)])


def test_a_kernels_range_starts_with_less_error_than_its_extremes():
    model = keras.Sequential([keras.Input((len(X),)), keras.layers.Dense(3, use_bias=False)])
    model.set_weights([X])

    def error(learn_range):
        spec = qdq.QuantSpec(3, symmetric=True, per_channel=True, learn_range=learn_range)
        rounded = qdq.quantize_model(model, qdq.Scheme(weights=spec))(np.eye(len(X)))
        return np.mean(np.square(rounded - X), axis=0)

    assert np.all(error(learn_range=True) < 0.8 * error(learn_range=False))


@pytest.mark.parametrize("start", [(-0.3, 0.3), (-10, 12)])
@pytest.mark.parametrize(
    "optimizer",
    [lambda: keras.optimizers.Adam(), lambda: keras.optimizers.SGD(0.01, momentum=0.9)],
    ids=["adam", "sgd"],
)
def test_a_bad_range_is_learned_at_the_usual_learning_rate(optimizer, start):
    model, layer = lone_quantizer(optimizer(), initial_range=start)
    model.fit(np.tile(X, (100, 1)), np.tile(X, (100, 1)), verbose=0)
    learned = model.test_on_batch(X, X)
    qdq.calibrate(layer, X, method="mse", verbose=False)
    assert learned < 1.25 * np.mean(np.square(layer(X) - X))


def test_a_scale_stays_positive_under_a_wild_learning_rate():
    model, layer = lone_quantizer(keras.optimizers.SGD(1e6), "mae", initial_range=(-1, 1))
    model.fit(X, 0 * X, batch_size=1, verbose=0)
    low, high = layer.bounds.numpy()
    assert -1e-2 < low < 0 < high < 1e-2
    assert layer.scale > 0


def test_weight_decay_leaves_ranges_alone():
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    model, layer = lone_quantizer(optimizer, lambda _, y: 0 * y, initial_range=(-2, 5))
    model.fit(X, X, verbose=0)
    assert layer.bounds.numpy().tolist() == [-2, 5]


@pytest.mark.parametrize(
    "optimizer",
    [lambda: keras.optimizers.AdamW(), lambda: keras.optimizers.SGD(0.01, momentum=0.9)],
    ids=["adamw", "sgd"],
)
def test_freezing_stops_ranges_despite_momentum(optimizer):
    q = qdq.quantize_model(keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)]), "w4a4")
    q.compile(optimizer(), "mse")
    steps = []

    def record(batch, logs):
        bounds = [quantizer.bounds.numpy() for quantizer in quantizers_of(q)]
        steps.append((bounds, q.layers[-1].layer.kernel.numpy()))

    recorder = keras.callbacks.LambdaCallback(on_train_batch_begin=record)
    q.fit(X, X, callbacks=[qdq.callbacks.FreezeRanges(after_steps=4), recorder], verbose=0)
    (early, _), (frozen, kernel), (last, last_kernel) = steps[3], steps[4], steps[-1]
    assert all(np.any(a != b) for a, b in zip(early, frozen, strict=True))
    np.testing.assert_equal(last, frozen)
    assert np.any(last_kernel != kernel)
