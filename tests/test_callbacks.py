import csv
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers as L

import keras_qdq as qdq
from keras_qdq.callbacks import EnableQuantization, FreezeBatchNorm, FreezeRanges, RangeMonitor
from keras_qdq.layers import FakeQuant, Quantized

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 4)).astype("float32")


class Nested(keras.Model):
    """A Sequential inside a layer inside a subclassed model."""

    class Block(L.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x):
            return self.inner(x)

    def __init__(self, **compile_options):
        super().__init__()
        self.quantizer, self.norm = FakeQuant(3, observer="ema"), L.BatchNormalization()
        self.block = self.Block(keras.Sequential([self.quantizer, Quantized(self.norm)]))
        self(X)
        self.compile("sgd", "mse", **compile_options)

    def call(self, x, training=None):
        return self.block(x, training=training)


def moves(model, callback, read):
    """Fits for two epochs of four steps, and tells for each call whether `read()` changed."""
    values = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: values.append(np.array(read()))
    )
    model.fit(X, X, batch_size=8, epochs=2, callbacks=[callback, recorder], verbose=0)
    return "".join(".x"[int(np.any(step))] for step in np.diff([*values, np.array(read())], axis=0))


SCHEDULES = [
    ({"after_steps": 3}, 1, "xxx....."),
    ({"after_steps": 3}, 2, "xx.."),
    ({"after_epochs": 1}, 1, "xxxx...."),
]


@pytest.mark.parametrize(("when", "steps_per_execution", "expected"), SCHEDULES)
def test_freeze_ranges(when, steps_per_execution, expected):
    model = Nested(steps_per_execution=steps_per_execution)
    assert moves(model, FreezeRanges(**when), lambda: model.quantizer.bounds) == expected


@pytest.mark.parametrize(("when", "steps_per_execution", "expected"), SCHEDULES)
def test_freeze_batch_norm(when, steps_per_execution, expected):
    model = Nested(steps_per_execution=steps_per_execution)
    assert moves(model, FreezeBatchNorm(**when), lambda: model.norm.moving_mean) == expected
    gamma = model.norm.gamma.numpy()
    np.testing.assert_allclose(model(X), model.block.inner(X, training=True), atol=0.05)
    model.train_on_batch(X, X)
    assert np.any(model.norm.gamma.numpy() != gamma)


@pytest.mark.parametrize(("steps_per_execution", "float_calls"), [(1, 3), (2, 2)])
def test_enable_quantization(steps_per_execution, float_calls):
    model = keras.Sequential([keras.Input((4,)), FakeQuant(2), L.Dense(4)])
    model.set_weights([*model.layers[0].get_weights(), np.eye(4), np.zeros(4)])
    model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=steps_per_execution)
    losses = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    model.fit(
        X, X, batch_size=4, callbacks=[EnableQuantization(after_steps=3), recorder], verbose=0
    )
    assert not any(losses[:float_calls])
    assert all(losses[float_calls:])


def test_a_later_fit_goes_on_with_the_schedule():
    model, callback = Nested(), FreezeRanges(after_steps=10)
    assert moves(model, callback, lambda: model.quantizer.bounds) == "xxxxxxxx"
    assert moves(model, callback, lambda: model.quantizer.bounds) == "xx......"


@pytest.mark.parametrize(
    "when", [{}, {"after_steps": 1, "after_epochs": 1}, {"after_steps": -1}, {"after_epochs": 0.5}]
)
def test_a_schedule_needs_one_count(when):
    with pytest.raises(ValueError, match="either `after_steps` or `after_epochs`"):
        FreezeRanges(**when)


@pytest.mark.parametrize("callback", [FreezeRanges(after_steps=1), RangeMonitor()])
def test_a_float_model_is_refused(callback):
    model = keras.Sequential([keras.Input((4,)), L.Dense(4)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="has no quantizers"):
        model.fit(X, X, callbacks=[callback], verbose=0)


def clipping_model(**compile_options):
    quantizer = FakeQuant(initial_range=(-1, 1), observer="minmax", name="first")
    model = keras.Sequential([keras.Input((4,)), quantizer, L.Dense(4)])
    model.compile("sgd", "mse", **compile_options)
    return model, quantizer


def share_outside(quantizer):
    (low, high), half_step = quantizer.range, quantizer.scale / 2
    return np.mean((low - half_step > X) | (high + half_step < X))


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 2}, {"jit_compile": True}])
def test_the_monitor_counts_what_a_frozen_range_clips(options):
    model, quantizer = clipping_model(**options)
    quantizer.freeze()
    history = model.fit(
        X, X, batch_size=10, epochs=2, validation_data=(9 * X, X), callbacks=[RangeMonitor()]
    ).history
    assert history["clipped_share"] == pytest.approx([share_outside(quantizer)] * 2)
    assert history["range_drift"] == [0, 0]


def test_the_monitor_reaches_loggers_that_come_before_it(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, _ = clipping_model()
    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    monitor = RangeMonitor(per_layer=True)
    history = model.fit(X, X, epochs=2, callbacks=[*loggers, monitor], verbose=0).history
    drift = (np.abs(X).max() - 1) / np.ptp(X)
    assert history["range_drift"] == history["range_drift/first"] == pytest.approx([drift, 0])
    assert history["clipped_share"][0] > history["clipped_share"][1] == 0
    with open(tmp_path / "log.csv") as file:
        assert [float(row["range_drift"]) for row in csv.DictReader(file)] == history["range_drift"]
    tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    assert {"epoch_range_drift", "epoch_clipped_share"} <= set(tags)


def test_the_monitor_does_not_change_training():
    source = keras.Sequential([keras.Input((4,)), L.Dense(4), L.BatchNormalization(), L.ReLU()])

    def weights_after(callbacks):
        q = qdq.quantize_model(source, "w4a8")
        q.compile("sgd", "mse")
        q.fit(X, X, batch_size=8, shuffle=False, callbacks=callbacks, verbose=0)
        return q.get_weights()

    np.testing.assert_equal(weights_after([RangeMonitor()]), weights_after([]))


def test_the_monitor_leaves_nothing_behind_when_fit_fails():
    model, _ = clipping_model()
    model.fit(X, X, verbose=0)
    plain = model.train_function
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, X, callbacks=[RangeMonitor(), failing], verbose=0)
    assert model.train_function is plain
    failing = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, X, callbacks=[RangeMonitor(per_layer=True), failing], verbose=0)
    assert len(model.fit(X, X, callbacks=[RangeMonitor()], verbose=0).history) == 3
    assert list(model.fit(X, X, verbose=0).history) == ["loss"]


@pytest.mark.slow
def test_the_monitor_counts_and_weights_are_pinned_on_all_replicas():
    script = """
import tensorflow as tf
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from test_callbacks import *
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model, quantizer = clipping_model()
quantizer.freeze()
history = model.fit(X, X, epochs=2, callbacks=[RangeMonitor()], verbose=0).history
assert history["clipped_share"] == pytest.approx([share_outside(quantizer)] * 2), history

with model.distribute_strategy.scope():
    source = keras.Sequential([keras.Input((4,)), L.Dense(4)])
    q = qdq.quantize_model(source, "weights-int4")
    q.compile(keras.optimizers.SGD(0.3), "mse")
pinning = qdq.callbacks.FreezeOscillations(threshold=0.02)
history = q.fit(X, source(X), batch_size=4, epochs=20, callbacks=[pinning], verbose=0).history
assert history["pinned_share"][-1] > 0.25, history
for weight in q.weights:
    np.testing.assert_array_equal(*q.distribute_strategy.experimental_local_results(weight.value))
"""
    folder = __file__.removesuffix("test_callbacks.py")
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
