"""A detector and a recommender, from a trained float model to a file that has only integers."""

import checks
import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L
from keras import ops
from sklearn.datasets import load_digits
from target_cases import file_for, run_file

import keras_qdq as qdq

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(in float|may differ)")]

CELLS, STRIDE, CLASSES, MOST_OBJECTS = 8, 4, 10, 3
ITEMS, TASTES, LONGEST_HISTORY = 200, 20, 30


def scores_on_each_target(model, x, score, folder):
    """Returns the score of the float model, and that of each target's file."""
    q, scores = checks.quantized(model, x[:256]), [score(*model.predict_on_batch(x))]
    for target in ("litert", "micro", "onnxruntime"):
        qdq.set_target(q, target)
        report = qdq.export(q, file_for(target, folder), verify=x[:16])
        assert (report.float_ops, report.mismatch_fraction) == ([], 0)
        if target != "onnxruntime":
            tensors = Interpreter(str(report.path)).get_tensor_details()
            assert [t["name"] for t in tensors if t["dtype"] == np.float32] == []
        scores.append(score(*run_file(report, [x])))
    return scores


def scenes(count, seed):
    """Returns images with two handwritten digits each, and their classes and centres."""
    digits, rng = load_digits(), np.random.default_rng(seed)
    images, objects = np.zeros((count, 32, 32, 1), "float32"), np.zeros((count, 2, 3), int)
    for image, own in zip(images, objects, strict=True):
        for half in (0, 1):
            n, top, left = rng.integers((0, 0, 16 * half), (len(digits.images), 24, 16 * half + 8))
            image[top : top + 8, left : left + 8, 0] = digits.images[n] / 16
            own[half] = digits.target[n], top + 4, left + 4
    return images, objects


def trained_detector():
    """As in CenterNet, it gives each cell a score for each class, and the offset of a centre."""
    images, objects = scenes(2048, seed=0)
    heat, offsets = (np.zeros((len(images), CELLS, CELLS, n), "float32") for n in (CLASSES, 2))
    for number, own in enumerate(objects):
        for label, *centre in own:
            cell, rest = np.divmod(centre, STRIDE)
            heat[number, *cell, label], offsets[number, *cell] = 1, rest
    x = image = keras.Input((32, 32, 1))
    for filters, size, stride in [(16, 4, 2), (32, 4, 2), (48, 3, 1)]:
        x = L.ReLU()(L.GroupNormalization(4)(L.Conv2D(filters, size, stride, "same")(x)))
    rare = keras.initializers.Constant(-5)
    model = keras.Model(
        image, [L.Dense(CLASSES, "sigmoid", bias_initializer=rare)(x), L.Dense(2)(x)]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.01, 64 * 8)
    model.compile(keras.optimizers.Adam(rate), ["binary_crossentropy", "mse"], [CLASSES * 4, 4])
    weights = [np.ones(heat.shape[:-1]), heat.max(-1)]
    model.fit(images, [heat, offsets], sample_weight=weights, epochs=8, verbose=0)
    return model


def with_decoding(detector):
    """Returns the classes and the centres of the highest peaks, and whether each is an object."""
    heat, offsets = detector.outputs
    peaks = ops.where(ops.equal(heat, L.MaxPooling2D(3, 1, "same")(heat)), heat, 0.0)
    scores, indices = ops.top_k(L.Flatten()(peaks), MOST_OBJECTS)
    cells, labels = indices // CLASSES, indices % CLASSES
    corners = ops.cast(ops.stack([cells // CELLS, cells % CELLS], -1) * STRIDE, "float32")
    chosen = ops.take_along_axis(L.Reshape((-1, 2))(offsets), ops.expand_dims(cells, -1), 1)
    return keras.Model(detector.input, [labels, corners + chosen, scores > 0.3])


def test_a_detector_with_its_decoding_stays_within_a_point_of_float(tmp_path):
    images, objects = scenes(1000, seed=1)

    def f1_score(labels, centres, is_object):
        is_near = np.abs(centres[:, :, None] - objects[:, None, :, 1:]).max(-1) <= 2
        hits = is_near & (labels[..., None] == objects[:, None, :, 0]) & is_object[..., None]
        return 2 * hits.any(1).sum() / (is_object.sum() + objects[..., 0].size)

    model = with_decoding(trained_detector())
    in_float, *in_files = scores_on_each_target(model, images, f1_score, tmp_path)
    assert in_float > 0.7 and min(in_files) > in_float - 0.01


def histories(count, seed):
    """Returns padded lists of 1 to 30 items, and the next item. Most suit the user's taste."""
    rng, shape = np.random.default_rng(seed), (count, LONGEST_HISTORY + 1)
    liked = rng.integers(TASTES, size=(count, 1)) + TASTES * rng.integers(10, size=shape)
    items = np.int32(1 + np.where(rng.random(shape) < 0.7, liked, rng.integers(ITEMS, size=shape)))
    is_known = np.arange(LONGEST_HISTORY) < rng.integers(1, LONGEST_HISTORY + 1, (count, 1))
    return items[:, :-1] * is_known, items[:, -1]


def test_a_recommender_with_a_padded_history_stays_within_a_point_of_float(tmp_path):
    history = keras.Input((LONGEST_HISTORY,), dtype="int32")
    user = L.GlobalAveragePooling1D()(L.Embedding(ITEMS + 1, 32, mask_zero=True)(history))
    logits = L.Dense(ITEMS + 1)(L.UnitNormalization()(L.Dense(32)(user)))
    model = keras.Model(history, logits)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(*histories(20_000, seed=0), batch_size=128, epochs=3, verbose=0)
    x, following = histories(2000, seed=1)

    def hit_rate(_, items):
        return np.mean((items == following[:, None]).any(1))

    model = keras.Model(history, list(ops.top_k(logits, 10)))
    in_float, *in_files = scores_on_each_target(model, x, hit_rate, tmp_path)
    assert in_float > 0.6 and min(in_files) > in_float - 0.01
