"""Each family of composite kinds is close to float, and exact on each target."""

import checks
import composite_kinds as kinds
import keras
import numpy as np
import pytest
import tensorflow as tf
from composite_kinds import data_for, side_by_side
from target_cases import differences, file_for, run_file, targeted

import keras_qdq as qdq

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(in float|may differ)")]

LEAST_SNR = 27
"""In dB. One rounding of normal data leaves about 41, and these kinds round up to ten times."""


def assert_exact_in_integers(q, target, batches, folder):
    qdq.set_target(q, target)
    report = qdq.export(q, file_for(target, folder))
    assert report.float_ops == []
    for x in batches:
        assert differences(q, report, x, predict=q) == {}, target


def far_from_float(q, model, x):
    """Returns the kinds that are, each with its signal-to-noise ratio or its share of misses."""
    found, results = {}, q(x)
    for name, expected in model(x).items():
        expected, errors = np.float64(expected), np.float64(results[name]) - np.float64(expected)
        if name in kinds.JUMPING:
            misses = np.mean(np.abs(errors) > 0.05 * np.abs(expected).max())
            found |= {name: misses} if misses > 0.05 else {}
        elif (snr := 10 * np.log10(np.sum(expected**2) / np.sum(errors**2))) < LEAST_SNR:
            found[name] = snr
    return found


def gradients(model, x):
    with tf.GradientTape() as tape:
        outputs = [y for y in model(x, training=True).values() if y.dtype.is_floating]
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
    found = [own for own in tape.gradient(loss, model.trainable_weights) if own is not None]
    values = np.concatenate([np.ravel(tf.convert_to_tensor(own)) for own in found])
    return np.sort(values)


@pytest.mark.parametrize("family", kinds.FAMILIES)
def test_a_family_is_close_to_float_and_exact_on_each_target(family, tmp_path):
    model = side_by_side(kinds.FAMILIES[family])
    x, q = data_for(model, 64), qdq.quantize_model(model)
    checks.assert_same_function(q, model, x)
    qdq.calibrate(q, x, verbose=False)
    assert far_from_float(q, model, x) == {}
    loaded, beyond = checks.reloaded(q, tmp_path), [1.5 * own[:8] for own in x]
    checks.assert_same_bits(loaded(beyond), q(beyond))
    for target in ("litert", "onnxruntime", "micro", "ethos-u"):
        assert_exact_in_integers(loaded, target, [beyond], tmp_path)
    assert np.isfinite(gradients(q, x)).all()


@pytest.mark.parametrize("family", kinds.FAMILIES)
def test_a_family_has_the_gradients_of_its_source_and_is_exact_at_16_bits(family, tmp_path):
    model = side_by_side(kinds.FAMILIES[family])
    x, q = data_for(model, 8), qdq.quantize_model(model, "w8a16")
    with checks.switched_off(q):
        ours, theirs = gradients(q, x), gradients(model, x)
    if family != "Recurrent":  # Its dropout draws other masks.
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    assert_exact_in_integers(q, "litert", [x], tmp_path)


def test_free_sizes_are_exact_at_every_size(tmp_path):
    model = side_by_side(kinds.AT_FREE_SIZES)
    x = data_for(model, 16)
    q = targeted(model, x, None)
    checks.assert_same_function(q, model, data_for(model, 2, free_size=9))
    batches = [data_for(model, 2, size) for size in (1, 4, 11)]
    for target in ("litert", "onnxruntime"):
        assert_exact_in_integers(q, target, batches, tmp_path)


@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_free_sizes_are_right_with_float_activations(target, tmp_path):
    model = side_by_side(kinds.AT_FREE_SIZES)
    q = qdq.quantize_model(model, "weights-int8", target=target)
    report = qdq.export(q, file_for(target, tmp_path))
    for x in (data_for(model, 2, size) for size in (4, 11)):
        for ours, theirs in zip(keras.tree.flatten(q(x)), run_file(report, x), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=0.02 * np.abs(ours).max())


@pytest.mark.parametrize("target", ["micro", "litert"])
def test_instance_norm_takes_more_squares_than_one_product_sums(target, tmp_path):
    model = checks.chain((190, 190, 2), keras.layers.GroupNormalization(-1))
    q = targeted(model, x := checks.normal(2, 190, 190, 2), target)
    assert checks.snr(q, model, x) > 30
    assert_exact_in_integers(q, target, [x], tmp_path)
