"""What helps training at few bits: pinning weights that oscillate, and distilling."""

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import keras_qdq as qdq
from keras_qdq.callbacks import (
    EnableQuantization,
    FreezeBatchNorm,
    FreezeOscillations,
    FreezeRanges,
    RangeMonitor,
)
from keras_qdq.layers import FakeQuant, Quantized
from keras_qdq.layers._control import layers_of


def scheme(bits=3, **options):
    options = {"symmetric": True, "per_channel": True, "learn_range": True, **options}
    return qdq.Scheme(qdq.QuantSpec(bits, **options))


def codes(q):
    pairs = [pair for w in layers_of(q, Quantized) for pair in w.step().weights_to_round()]
    deployed = [quantizer.deployed(weight) for quantizer, weight in pairs]
    return np.concatenate([np.ravel(tensor.codes) for tensor in deployed])


def late_flips(model, x, own_scheme, callbacks, **options):
    """The share of codes that change in an epoch, late in a regression on the float model."""
    q, seen = qdq.quantize_model(model, own_scheme), []
    q.compile(keras.optimizers.SGD(0.3), "mse", **options)
    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(codes(q)))
    data = tf.data.Dataset.from_tensors((x, model(x))).repeat(48)
    callbacks = [*callbacks, recorder]
    history = q.fit(data, epochs=10, shuffle=False, callbacks=callbacks, verbose=0).history
    return np.mean(np.diff(seen[-4:], axis=0) != 0), history, q


def negative_gains():
    norm = L.BatchNormalization(gamma_initializer=keras.initializers.Constant(-1), trainable=False)
    return [L.Dense(8), norm]


CASES = {
    "dense": ((16,), lambda: [L.Dense(8)], scheme()),
    "negative_gains": ((16,), negative_gains, scheme()),
    "depthwise": ((4, 4, 4), lambda: [L.DepthwiseConv2D(3, depth_multiplier=2)], scheme()),
    "transposed": ((3, 3, 4), lambda: [L.Conv2DTranspose(3, 2)], scheme()),
    "groups": ((20,), lambda: [L.Dense(8)], scheme(group_size=8)),
    "found": ((16,), lambda: [L.Dense(8)], scheme(symmetric=False, learn_range=False)),
    "recurrent": ((2, 8), lambda: [L.SimpleRNN(8)], scheme()),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These layers stay")
@pytest.mark.parametrize("kind", CASES)
def test_oscillating_weights_come_to_rest(kind):
    shape, layers, own_scheme = CASES[kind]
    model, x = keras.Sequential([keras.Input(shape), *layers()]), checks.normal(128, *shape)
    options = {"steps_per_execution": 16}
    plain, before, _ = late_flips(model, x, own_scheme, [], **options)
    pinned, after, _ = late_flips(model, x, own_scheme, [FreezeOscillations()], **options)
    assert pinned < plain / 4
    assert after["loss"][-1] < before["loss"][-1]
    assert 0 < after["pinned_share"][5] < after["pinned_share"][-1] <= 1


def test_a_weight_is_pinned_to_the_integer_where_it_mostly_was():
    """The regression of Nagel et al.: each weight spends its time in proportion to its nearness."""
    targets = np.float32([7, 0.2, 0.8, -2.3, 3.7])
    kernel = keras.initializers.Constant(targets[:, None])
    layer = L.Dense(1, use_bias=False, kernel_initializer=kernel)
    q = qdq.quantize_model(keras.Sequential([keras.Input((5,)), layer]), "weights-int4")
    q.compile(keras.optimizers.SGD(0.2), "mse", steps_per_execution=100)
    data = tf.data.Dataset.from_tensors((np.eye(5, dtype="float32"), targets)).repeat(400)
    qdq.freeze_ranges(q)
    layers_of(q, Quantized)[0].weight_quantizers[0].hold([[-7.0], [7.0]])
    logs = q.fit(data, shuffle=False, callbacks=[FreezeOscillations(threshold=0.3)], verbose=0)
    assert logs.history["pinned_share"] == [0.8]
    np.testing.assert_allclose(np.ravel(layers_of(q, L.Dense)[0].kernel), np.rint(targets), 0, 1e-6)


def test_it_acts_in_every_step_beside_the_monitor_and_leaves_nothing_behind():
    model, x = keras.Sequential([keras.Input((16,)), L.Dense(8)]), checks.normal(128, 16)
    results = []
    for options, others in (({}, []), ({"steps_per_execution": 16}, [RangeMonitor()])):
        callbacks = [*others, FreezeOscillations(threshold=0.02)]
        _, history, q = late_flips(model, x, scheme(), callbacks, **options)
        results.append(q.get_weights())
    checks.assert_same_bits(*results)
    assert {"range_drift", "pinned_share"} < set(history)
    before = codes(q)
    assert list(q.fit(x, -model(x), verbose=0).history) == ["loss"]
    assert np.mean(codes(q) != before) > 1 - history["pinned_share"][-1]


def test_it_resumes_with_its_pins(tmp_path):
    def fit(q, **epochs):
        callbacks = [FreezeOscillations(threshold=0.02)]
        logs = q.fit(x, model(x), 8, shuffle=False, callbacks=callbacks, verbose=0, **epochs)
        return logs.history["pinned_share"][-1]

    model, x = keras.Sequential([keras.Input((16,)), L.Dense(8)]), checks.normal(128, 16)
    (q := qdq.quantize_model(model, scheme())).compile(keras.optimizers.Adam(0.01), "mse")
    assert fit(q, epochs=3) > 0.1
    resumed = checks.reloaded(q, tmp_path)
    assert fit(resumed, initial_epoch=3, epochs=4) == fit(q, initial_epoch=3, epochs=4)
    checks.assert_same_bits(resumed.get_weights(), q.get_weights())


@pytest.mark.filterwarnings("ignore:divide by zero")  # In `codes`, while rounding is off.
@pytest.mark.parametrize("options", [{"jit_compile": True}, {"policy": "mixed_float16"}])
def test_it_waits_while_rounding_is_off_and_anneals_by_default(options):
    options = dict(options)
    layer = L.Dense(8, dtype=options.pop("policy", None))
    model, x = keras.Sequential([keras.Input((16,)), layer]), checks.normal(128, 16)
    callbacks = [EnableQuantization(after_epochs=2), FreezeOscillations()]
    _, history, q = late_flips(model, x, scheme(), callbacks, **options)
    assert history["pinned_share"][1] == 0 < history["pinned_share"][5]
    assert history["pinned_share"][-1] > history["pinned_share"][5]
    assert checks.snr(q, model, x) > 12


def test_it_says_when_it_has_nothing_to_do_and_names_a_bad_threshold():
    model, x = keras.Sequential([keras.Input((4,)), L.Dense(4)]), checks.normal(8, 4)
    q = qdq.quantize_model(model)
    q.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="nothing to do"):
        q.fit(x, x, callbacks=[FreezeOscillations()], verbose=0)
    with pytest.raises(ValueError, match="`threshold` must be a share"):
        FreezeOscillations(threshold=2)


def test_a_quantized_teacher_is_left_alone():
    model, x = keras.Sequential([keras.Input((4,)), L.Dense(4)]), checks.normal(8, 4)
    teacher, student = (qdq.quantize_model(model, name) for name in ("weights-int8", "w4a8"))
    before = teacher.get_weights()
    distiller = keras.distillation.Distiller(
        teacher, student, keras.distillation.LogitsDistillation()
    )
    distiller.compile("sgd", "mse")
    distiller.fit(x, callbacks=[EnableQuantization(after_epochs=5)], verbose=0)
    checks.assert_same_bits(teacher.get_weights(), before)
    assert not any(quantizer.enabled.numpy() for quantizer in layers_of(student, FakeQuant))


@pytest.mark.slow
def test_all_callbacks_work_in_a_distiller_on_unlabelled_data(tmp_path):
    layers = [L.Dense(32), L.BatchNormalization(momentum=0.5), L.ReLU(), L.Dense(4)]
    model, x = keras.Sequential([keras.Input((16,)), *layers]), checks.normal(1024, 16)
    for _ in range(20):
        model(x, training=True)
    source, q = model.get_weights(), qdq.quantize_model(model, "w4a8", target="litert")
    qdq.calibrate(q, x, verbose=False)
    before = checks.snr(q, model, x)

    loss = keras.distillation.LogitsDistillation(loss="mse", temperature=1.0)
    distiller = keras.distillation.Distiller(model, q, loss, student_loss_weight=0.0)
    distiller.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, 640)), "mse"
    )
    callbacks = [
        EnableQuantization(after_steps=1),
        FreezeRanges(after_steps=500),
        FreezeBatchNorm(after_epochs=1),
        FreezeOscillations(),
        RangeMonitor(per_layer=True),
    ]
    history = distiller.fit(x, epochs=20, callbacks=callbacks, verbose=0).history
    assert history["range_drift"][0] > 0 == history["range_drift"][-1]
    assert history["pinned_share"][-1] > 0
    assert all(quantizer.frozen for quantizer in layers_of(q, FakeQuant))
    assert checks.snr(q, model, x) > before + 1
    checks.assert_same_bits(model.get_weights(), source)
    assert qdq.export(q, tmp_path / "model.tflite", verify=x).mismatch_fraction == 0
