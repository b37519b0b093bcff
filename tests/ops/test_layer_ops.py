"""The ops that layers use: against stock TensorFlow, and native against portable."""

import contextlib
import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from op_cases import (
    DTYPES,
    MODES,
    assert_close,
    assert_equal,
    examples,
    generators,
    gradients,
    op_types,
    round_modes,
    shapes,
    spoil,
)

from keras_qdq import ops
from keras_qdq.ops._layer_ops import (
    ZEROS_ONLY,
    Affine,
    IntType,
    channel_moments,
    finite_bounds,
    grid,
    quantize,
    snap,
    update_bounds,
)
from keras_qdq.ops._library import stock_ops

INT8 = IntType(-128, 127, symmetric=False)
SYMMETRIC = IntType(-127, 127, symmetric=True)
UNSEEN, ZEROS = [0.0, 0.0], np.float32([0, ZEROS_ONLY])


@pytest.mark.parametrize(
    ("bounds", "fmt", "scale", "zero_point"),
    [
        ([-1, 2], INT8, 3 / 255, -43),
        ([0, 6], INT8, 6 / 255, -128),
        ([-3, 2], SYMMETRIC, 3 / 127, 0),
        ([-3, 2], IntType(0, 255, True), 2 / 255, 0),
        ([-3, 0], IntType(0, 255, True), 1 / 255, 0),
        (UNSEEN, INT8, 0, 0),
        (ZEROS, INT8, 1 / 255, -128),
        (ZEROS, SYMMETRIC, 1 / 127, 0),
        ([-(2.0**127), 2.0**127], IntType(0, 256, False), 2.0**120, 128),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_grid(mode, bounds, fmt, scale, zero_point):
    found = MODES[mode](lambda bounds: grid(bounds, fmt))(tf.constant(bounds, tf.float32))
    assert_equal(found, np.float32([scale, zero_point]))


@pytest.mark.parametrize(
    ("bounds", "observed", "momentum", "expected"),
    [
        ([-1, 2], [-3, 1], None, [-3, 2]),
        ([-1, 2], [-5, 6], 0.75, [-2, 3]),
        ([-1, 2], UNSEEN, 0.75, [-1, 2]),
        (UNSEEN, [-5, 6], 0.75, [-5, 6]),
        (ZEROS, [-5, 6], 0.75, [-5, 6]),
    ],
)
def test_update_bounds(bounds, observed, momentum, expected):
    assert_equal(update_bounds(bounds, observed, momentum), expected)


@pytest.mark.usefixtures("kernels")
class TestMeaning:
    def test_finite_bounds(self):
        x = [[1, -2, 0, np.nan, 1e300], [3, np.inf, 0, -np.inf, 1]]
        largest = np.finfo(np.float32).max
        expected = np.float32([[0, -2, 0, 0, 0], [3, 0, ZEROS_ONLY, 0, largest]])
        assert_equal(finite_bounds(np.float64(x), axis=-1), expected)
        assert_equal(finite_bounds(tf.zeros([0, 3])), UNSEEN)
        assert_equal(finite_bounds(tf.zeros([0, 3]), axis=1), np.zeros((2, 3)))

    @pytest.mark.parametrize("shape", [(7,), (1, 5), (3000, 3), (4, 33, 33, 40)], ids=str)
    def test_moments_bear_a_large_mean(self, shape):
        x = np.random.default_rng(0).normal(1e4, 0.5, shape).astype(np.float32)
        rows = x.reshape(-1, shape[-1]).astype(np.float64)
        mean, variance = channel_moments(x, 1.0)
        np.testing.assert_allclose(mean, rows.mean(0), rtol=2e-7)
        np.testing.assert_allclose(variance, rows.var(0), rtol=1e-4)

    def test_moments_are_zero_when_not_live_or_empty(self):
        assert_equal(channel_moments(tf.ones([4, 3]), 0.0), np.zeros((2, 3)))
        assert_equal(channel_moments(tf.ones([0, 3]), 1.0), np.zeros((2, 3)))

    def test_a_scale_of_zero_passes_values_and_gradients(self):
        def op(x):
            return snap(x, [0, 1], [0, 0], IntType(0, 3, False), axis=1)

        x = tf.constant([[0.25, 0.25], [np.inf, 9]])
        assert_equal(op(x), [[0.25, 0], [np.inf, 3]])
        assert_equal(gradients(op, x)[0], [[1, 1], [1, 0]])

    def test_snap_takes_the_limits_of_int32(self):
        y = snap([1e6 + 0.25, -1e30], 0.5, 0, IntType(1 - 2**31, 2**31 - 1, True))
        assert_equal(y, [1e6, -(2**30)])

    def test_the_grid_is_the_old_one_unless_that_is_blank(self):
        x, fmt = [[0.4, 0.4], [14.0, 14.0]], IntType(-7, 7, True)
        q = quantize(x, [[0, 0], [7, 0]], fmt, axis=1, observe=1)
        assert_equal(q.y, [[0, 0], [7, 14]])
        assert_equal(q.scale, [1, 2])
        assert_equal(q.bounds, [[0, 0], [14, 14]])

    def test_shared_bounds_widen_the_grid_but_not_the_state(self):
        q = quantize([0.4, 200.0], [0, 1], INT8, shared=[0, 255])
        assert_equal(q.y, [0, 200])
        assert_equal(q.bounds, [0, 1])

    @pytest.mark.parametrize(("bounds", "enabled"), [(UNSEEN, 1.0), ([-1, 1], 0.0)])
    def test_unseen_or_disabled_only_activates(self, bounds, enabled):
        q = quantize([-3, 0.125, 9, np.nan], bounds, INT8, enabled=enabled, clamp=(0, 6))
        assert_equal(q.y, [0, 0.125, 6, np.nan])
        assert_equal(q.scale, 0)

    def test_the_clamp_excludes_its_ends_and_the_grid_includes_them(self):
        x = tf.constant([0.0, 1, 3, 3.5, 6])
        for gradient, expected in [("mask", [0, 1, 1, 0, 0]), ("identity", [0, 1, 1, 1, 0])]:

            def op(x, gradient=gradient):
                return quantize(x, [0, 3], IntType(0, 3, False), clamp=(0, 6), gradient=gradient).y

            assert_equal(gradients(op, x)[0], expected)

    def test_a_symmetric_grid_equals_v4(self):
        x = tf.random.stateless_normal([999], [0, 0]) * 9
        expected = ops.quantize_and_dequantize(x, -127 / 8, 127 / 8, narrow_range=True)
        assert_equal(quantize(x, [-1, 127 / 8], SYMMETRIC).y, expected)

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("live", [0.0, 1.0])
    def test_batch_norm_gradients_equal_tensorflows(self, mode, live):
        rng = np.random.default_rng(0)
        x, dy = (tf.constant(rng.normal(2, 3, (6, 9, 5))) for _ in range(2))
        gamma, beta = (tf.constant(rng.normal(1, 1, 5)) for _ in range(2))

        def fused(x, gamma, beta):
            mean, variance = channel_moments(x, 1.0)
            inverse = 1 / (variance + 1e-3)
            gain = gamma * tf.sqrt(inverse)
            affine = Affine(beta - mean * gain, gain, mean, inverse, tf.constant(live))
            return quantize(x, [0, 6], INT8, clamp=(0, 2), affine=affine).y

        def stock(x, gamma, beta):
            moments = tf.nn.moments(x if live else tf.stop_gradient(x), [0, 1])
            return tf.clip_by_value(tf.nn.batch_normalization(x, *moments, beta, gamma, 1e-3), 0, 2)

        actual = MODES[mode](lambda *inputs: gradients(fused, *inputs, upstream=dy))(x, gamma, beta)
        for ours, theirs in zip(actual, gradients(stock, x, gamma, beta, upstream=dy), strict=True):
            assert_close(ours, theirs, 1e-12)

    def test_a_learned_range_follows_the_values_that_it_clips(self):
        def op(bounds, shared):
            fmt = IntType(0, 8, False)
            return quantize([-50.0, 50, 50], bounds, fmt, shared=shared, gradient="learned").y

        d_bounds, d_shared = gradients(op, tf.constant([-2.0, 1]), tf.constant([-1.0, 6]))
        assert_close(d_bounds, [1, 0])
        assert_close(d_shared, [0, 2])


@st.composite
def quantize_calls(draw):
    """`(inputs, function)`, where the function quantizes the inputs in some arbitrary way."""
    rng, shape, dtype = draw(generators), draw(shapes), draw(st.sampled_from(DTYPES))
    fields = draw(st.sampled_from([0, 0, 0, 1, 2, 5]))
    axis = None if fields else draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    bits, signed = draw(st.integers(2, 16)), draw(st.booleans())
    quant_min = -(2 ** (bits - 1)) * signed
    fmt = IntType(quant_min, quant_min + 2**bits - 1, draw(st.booleans()), draw(round_modes))

    def some_bounds():
        channels = () if axis is None else (shape[axis],)
        usual = np.stack([-rng.uniform(0, 3, channels), rng.uniform(0, 3, channels)])
        blank = np.stack([np.zeros(channels), rng.choice([0, ZEROS_ONLY], channels)])
        return tf.constant(np.where(rng.random(channels) < 0.2, blank, usual), tf.float32)

    x = rng.normal(size=shape) * 2
    real = tf.float64 if dtype == tf.float64 else tf.float32
    affine = [tf.constant(rng.normal(size=shape[-1]), real) for _ in range(min(fields, 4))]
    inputs = [tf.cast(spoil(rng, x) if draw(st.booleans()) and not fields else x, dtype)]
    inputs += [some_bounds(), some_bounds(), *affine[:2]]
    flags = st.sampled_from([1.0, 1.0, 0.0]) | st.sampled_from([1.0, 0.0]).map(tf.constant)
    statistics = [*affine[2:], tf.constant(float(draw(st.booleans())))] if fields == 5 else []
    use_shared = draw(st.booleans())
    options = {
        "axis": axis,
        "enabled": draw(flags),
        "observe": draw(flags),
        "momentum": draw(st.sampled_from([None, 0.0, 0.9])),
        "clamp": draw(st.sampled_from([(-math.inf, math.inf), (0, math.inf), (0, 6), (-1, 0.3)])),
        "gradient": draw(st.sampled_from(["identity", "mask", "learned"])),
    }

    def function(x, bounds, shared, *affine):
        shared = shared if use_shared else None
        affine = Affine(*affine, *statistics) if affine else None
        return quantize(x, bounds, fmt, shared=shared, affine=affine, **options)

    return inputs, function


def on_both(function):
    """The results of the native ops and of the portable twin."""
    results = []
    for context in (contextlib.nullcontext, stock_ops):
        with context():
            results.append(function())
    return results


@pytest.mark.usefixtures("native")
class TestNativeEqualsPortable:
    @examples(300)
    @given(quantize_calls())
    def test_values(self, call):
        inputs, function = call
        for ours, twin in zip(*on_both(lambda: function(*inputs)), strict=True):
            assert ours.dtype == twin.dtype
            assert_equal(ours, twin)

    @examples(200)
    @given(quantize_calls(), generators)
    def test_gradients(self, call, rng):
        inputs, function = call
        x = inputs[0] = tf.where(tf.math.is_nan(inputs[0]), tf.ones_like(inputs[0]), inputs[0])
        dy = tf.cast(rng.normal(size=x.shape), x.dtype)
        results = on_both(lambda: gradients(lambda *i: function(*i).y, *inputs, upstream=dy))
        for source, ours, twin in zip(inputs, *results, strict=True):
            ours, twin = (tf.zeros_like(source) if g is None else g for g in (ours, twin))
            assert_close(ours, twin, {tf.float16: 2**-10, tf.bfloat16: 2**-7}.get(ours.dtype, 1e-4))

    @examples(15)
    @given(quantize_calls(), generators)
    def test_forward_gradients(self, call, rng):
        inputs, function = call
        real = inputs[-1].dtype if len(inputs) > 3 else tf.float32
        inputs[0] = tf.constant(rng.normal(size=inputs[0].shape), real)
        tangents = [tf.constant(rng.normal(size=i.shape), i.dtype) for i in inputs]

        def push_forward():
            with tf.autodiff.ForwardAccumulator(inputs, tangents) as accumulator:
                y = function(*inputs).y
            return accumulator.jvp(y, unconnected_gradients="zero")

        assert_close(*on_both(push_forward), 1e-4)

    def test_quantize_is_one_node_each_way(self):
        @tf.function
        def step(x, offset):
            return gradients(lambda x, b: quantize(x, [0, 1], INT8, affine=Affine(b)).y, x, offset)

        types = op_types(step.get_concrete_function(tf.ones([2, 3]), tf.ones(3)))
        plumbing = ("Const", "Placeholder", "Identity")
        assert [t for t in types if t not in plumbing] == ["KerasQdqQuantize", "KerasQdqSnapGrad"]
