"""`fit` in each of Keras's modes gives what the plain mode gives."""

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from keras import layers as L

import keras_qdq as qdq

X = np.random.default_rng(0).normal(size=(64, 6, 6, 2)).astype("float32")
Y = np.arange(64) % 3


def network():
    keras.utils.set_random_seed(0)
    inputs = keras.Input(X.shape[1:])
    x = zoo.conv_bn(inputs, L.Conv2D(4, 3, padding="same"))
    # With no negative mean, one that cancels would lie at the end of its range, and the order of
    # the sum would decide whether it gets a gradient.
    y = L.DepthwiseConv2D(3, padding="same", bias_initializer=keras.initializers.Constant(-0.7))(x)
    x = L.Concatenate()([x, L.Add()([x, y])])
    x = L.LayerNormalization()(L.GlobalAveragePooling2D()(x)) * 2.0
    return keras.Model(inputs, L.Dense(3, activation="softmax")(x))


def fitted(scheme="int8", optimizer="sgd", x=X, **options):
    q = qdq.quantize_model(network(), scheme)
    q.compile(optimizer=optimizer, loss="sparse_categorical_crossentropy", **options)
    schedule = [qdq.callbacks.FreezeRanges(after_epochs=1)]
    history = q.fit(x, Y, batch_size=16, epochs=2, shuffle=False, verbose=0, callbacks=schedule)
    assert np.isfinite(history.history["loss"]).all()
    assert all(np.isfinite(np.float32(weight)).all() for weight in q.get_weights())
    return q


@pytest.fixture
def policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"jit_compile": True}, marks=pytest.mark.slow),
        {"run_eagerly": True},
        {"steps_per_execution": 3},
    ],
)
@pytest.mark.parametrize("scheme", ["int8", pytest.param("w4a4", marks=pytest.mark.slow)])
def test_the_way_of_running_does_not_matter(scheme, options):
    plain, other = fitted(scheme), fitted(scheme, **options)
    for ours, theirs in zip(other.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02, rtol=0.02)
    before = checks.ranges(other)
    other.evaluate(5 * X, Y, verbose=0)
    other.predict(5 * X, verbose=0)
    checks.assert_same_bits(checks.ranges(other), before)


@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("scheme", ["int8", pytest.param("w4a4", marks=pytest.mark.slow)])
def test_each_dtype_policy_trains_and_keeps_float32_ranges(name, scheme, policy, tmp_path):
    policy(name)
    q = fitted(scheme, x=X * 1e-3)
    assert q(X).dtype == name.removeprefix("mixed_")
    first = checks.fake_quants(q)[0]
    assert first.scale.dtype == tf.float32 and 1e-3 < first.range[1] < 5e-3
    policy("float32")
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(X), q(X))
    if name != "float64" and scheme == "int8":
        report = qdq.export(q, tmp_path / "m.tflite", verify=X * 1e-3)
        assert report.float_ops == [] and report.first_mismatch is None
        assert q(X).dtype == name.removeprefix("mixed_")


@pytest.mark.slow
def test_a_step_that_overflows_leaves_learned_ranges_sound(policy):
    policy("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=2.0**30)
    q = fitted("w4a4", optimizer)
    assert optimizer.dynamic_scale < 2.0**30
    assert all(layer.scale > 0 for layer in checks.fake_quants(q))


@pytest.mark.slow
def test_gradient_accumulation_moves_learned_ranges_with_each_update_only():
    q = qdq.quantize_model(network(), "w4a4")
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=3)
    q.compile(optimizer=optimizer, loss="sparse_categorical_crossentropy")
    scales = []
    for _ in range(3):
        q.train_on_batch(X, Y)
        scales.append(float(checks.fake_quants(q)[1].scale))
    assert scales[0] == scales[1] != scales[2]


@pytest.mark.slow
def test_op_determinism_gives_the_same_bits():
    code = """
        import sys
        sys.path[:0] = sys.argv[1:]
        import checks, tensorflow as tf, test_modes
        tf.config.experimental.enable_op_determinism()
        checks.assert_same_bits(*(test_modes.fitted("w4a4").get_weights() for _ in range(2)))
        print("equal")
    """
    assert "equal" in checks.run_python(code, checks.TESTS, checks.TESTS / "training")


@pytest.mark.slow
def test_memory_is_flat_over_5000_steps():
    code = """
        import sys
        sys.path[:0] = sys.argv[1:]
        import checks, tensorflow as tf, test_modes as t
        q = t.qdq.quantize_model(t.zoo.single("conv2d_batch_norm")[0], "w4a4")
        q.compile(optimizer="adam", loss="mse")
        batch = tf.random.normal((16, *q.input_shape[1:])), tf.ones((16, *q.output_shape[1:]))
        data = tf.data.Dataset.from_tensors(batch).repeat()
        for steps in (500, 5000):
            q.fit(data, steps_per_epoch=steps, verbose=0)
            print(checks.peak_memory())
    """
    before, after = map(
        float, checks.run_python(code, checks.TESTS, checks.TESTS / "training").split()
    )
    print(f"peak memory: {before:.1f} MiB, then {after:.1f} MiB")
    assert after - before < 10
