"""`compress`, against Keras's own metrics, and the files that its models give."""

import functools
import itertools

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from sklearn.datasets import load_digits

import keras_qdq as qdq
from keras_qdq._compress import result
from keras_qdq._compress.judge import Judge
from keras_qdq._compress.measures import Closeness
from keras_qdq._compress.samples import split_samples
from keras_qdq._data import Batch

pytestmark = pytest.mark.filterwarnings("error:No model")
_X, Y = load_digits(return_X_y=True)
X = np.float32(_X / 16)
SEEN, UNSEEN = (X[600:1500], Y[600:1500]), (X[1500:], Y[1500:])


@functools.cache
def classifier():
    keras.utils.set_random_seed(0)
    model = checks.chain((64,), L.Dense(128, "relu", name="hidden"), L.Dense(10, "softmax"))
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    model.fit(X[:600], Y[:600], epochs=8, verbose=0)
    return model


def accuracy(model, x, y):
    return np.mean(np.argmax(model(x), -1) == y)


def compressed(model=None, data=SEEN, **options):
    options = {"target": "c", "minimize": "size", "max_drop": 0.03, "verbose": False} | options
    return qdq.compress(model or classifier(), data, **options)


def judge_of(model, x, y=None, metric=None, higher_is_better=None, max_drop=0.05):
    parts = [slice(n, n + 50) for n in range(0, len(x), 50)]
    batches = [Batch(x[part], None if y is None else y[part]) for part in parts]
    return Judge(model, batches, metric, higher_is_better, max_drop)


def test_the_smallest_model_keeps_its_budget_and_is_an_ordinary_one(tmp_path, capsys):
    weights = classifier().get_weights()
    best = compressed(verbose=True)
    checks.assert_same_bits(classifier().get_weights(), weights)
    assert best.meets_budget and best.metric == "accuracy"
    assert accuracy(best.model, *UNSEEN) >= accuracy(classifier(), *UNSEEN) - 0.03
    int8 = next(trial for trial in best.trials if trial.scheme == "int8")
    assert best.best.size_bytes < 0.8 * int8.size_bytes
    printed = capsys.readouterr().out
    assert all(trial.name in printed and trial.name in repr(best) for trial in best.trials)
    assert best._repr_html_().count("<tr>") == len(best.trials) + 1
    assert best.plot().get_suptitle()

    report = qdq.export(checks.reloaded(best.model, tmp_path), tmp_path / "net.c", verify=X[:32])
    assert 0 <= best.best.size_bytes - report.flash_bytes <= 1024
    again = qdq.quantize_model(classifier(), best.scheme, rules=best.rules, target="c")
    assert qdq.report(again).size_bytes == qdq.report(best.model).size_bytes
    best.model.compile("adam", "sparse_categorical_crossentropy")
    assert np.isfinite(best.model.fit(*SEEN, verbose=0).history["loss"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["litert", "onnxruntime", "micro", "ethos-u"])
def test_no_candidate_that_keeps_the_budget_is_faster(target, tmp_path):
    best = compressed(target=target, minimize="latency")
    names = {"int8"} | ({"float", "dynamic-int8"} if best.latency_unit == "ms" else set())
    rivals = [trial for trial in best.trials if trial.name in names]
    assert len(rivals) == len(names)
    assert best.best.latency <= min(trial.latency for trial in rivals)
    qdq.export(best.model, tmp_path / f"m.{'onnx' if 'onnx' in target else 'tflite'}", verify=X[:8])


@pytest.mark.slow
def test_the_size_is_that_of_the_file_and_no_labels_are_needed(tmp_path):
    best = compressed(data=SEEN[0], target="litert")
    assert best.metric == "agreement with float" and best.float_score == 1
    size = qdq.export(best.model, tmp_path / "m.tflite").size_bytes
    assert abs(size - best.best.size_bytes) < 0.02 * size
    assert accuracy(best.model, UNSEEN[0], np.argmax(classifier()(UNSEEN[0]), -1)) >= 0.97


@pytest.mark.slow
def test_only_the_layers_that_need_wide_weights_get_them():
    inputs = keras.Input((64,))
    quiet = L.Dense(16, name="quiet")(L.Dense(512, name="large")(inputs))
    model = keras.Model(inputs, L.Add()([L.Dense(16, name="sensitive")(inputs), quiet]))
    (kernel := model.get_layer("quiet").kernel).assign(kernel / 50)
    x = checks.normal(1024, 64)

    def error(y_true, y_pred):
        return np.sqrt(np.mean(np.square(y_true - y_pred)))

    best = compressed(model, (x, np.asarray(model(x))), metric=error, max_drop=0.04)
    bits = {row.name: int(row.format[1]) for row in qdq.report(best.model).rows}
    assert bits["large"] <= 3 and bits["sensitive"] >= 6
    unseen = np.random.default_rng(1).normal(size=x.shape).astype("float32")
    assert error(model(unseen), best.model(unseen)) <= 0.04


@pytest.mark.slow
def test_activations_are_narrowed_to_fit_into_ram(tmp_path):
    inputs = keras.Input((8, 8, 1))
    wide = L.Conv2D(64, 3, padding="same", activation="relu")(inputs)
    model = keras.Model(inputs, L.Dense(10)(L.Flatten()(wide)))
    x = X.reshape(-1, 8, 8, 1)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:600], Y[:600], epochs=5, verbose=0)
    plain = checks.quantized(model, x[:8], target="c")
    ram = int(0.85 * qdq.export(plain, tmp_path / "plain.c").arena_bytes)
    best = compressed(model, (x[600:], Y[600:]), minimize="latency", ram=ram)
    assert best.meets_budget
    assert qdq.export(best.model, tmp_path / "net.c").arena_bytes + 64 + 10 <= ram


def test_a_limit_that_nothing_meets_gives_the_nearest_model():
    with pytest.warns(UserWarning, match=r"No model fits .* nearest is w2a8, with [\d,]+ bytes"):
        best = compressed(flash=1000)
    assert not best.meets_budget and "No model meets the budget" in repr(best)
    assert best.best.size_bytes == min(trial.size_bytes for trial in best.trials)


@pytest.mark.slow
def test_a_budget_that_nothing_keeps_says_what_training_could_gain():
    model, x = checks.chain((64,), L.Dense(1)), checks.normal(256, 64)
    with pytest.warns(UserWarning, match="drops by .* Training can win back"):
        best = compressed(model, x, max_drop=1e-5, target="micro")
    assert best.metric == "closeness to float" and best.best.outcome == result.OVER


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X[:100], Y[:100]), "max_drop": 0.01}, "too few samples .* at least 172"),
        ({"data": X[:8]}, "too few samples"),
        ({"data": itertools.cycle([(X[:50], Y[:50])]), "max_drop": 0.01}, "too few samples"),
        ({"data": (X, Y + 1)}, "any model would pass"),
        ({"max_drop": 1}, "any model would pass"),
        ({"data": X, "metric": "mse"}, "needs labels"),
        ({"data": (X, X[:, :10]), "metric": "accuracy"}, "labels that are classes"),
        ({"max_drop": 0}, "max_drop=0"),
        ({"flash": "64k"}, "number of bytes"),
        ({"minimize": "speed"}, "one of"),
        ({"target": "litert", "ram": 10_000}, "limit for microcontrollers"),
        ({"target": "tensorrt", "minimize": "latency"}, "can't be timed"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compressed(**options)


@pytest.mark.parametrize("form", [tuple, lambda d: tf.data.Dataset.from_tensor_slices(d).batch(50)])
def test_sorted_data_gives_every_class_to_both_parts_and_no_sample_to_both(form):
    x, y = np.float32(np.arange(400)[:, None].repeat(64, 1)), np.arange(400) // 100
    tuning, scoring = split_samples(classifier(), form((x, y)), 10_000)
    tuned, scored = np.concatenate(tuning)[:, 0], np.concatenate([b.inputs for b in scoring])[:, 0]
    assert sorted([*tuned, *scored]) == list(range(400))
    assert set(tuned // 100) == {0, 1, 2, 3}
    np.testing.assert_array_equal(np.concatenate([b.labels for b in scoring]), scored // 100)


keras_top_two = functools.partial(keras.metrics.sparse_top_k_categorical_accuracy, k=2)


def top_two(y_true, y_pred):
    return np.mean(np.any(np.argsort(y_pred)[:, -2:] == y_true[:, None], axis=1))


@pytest.mark.parametrize(
    ("metric", "reference", "higher_is_better"),
    [
        (None, keras.metrics.sparse_categorical_accuracy, True),
        ("sparse_categorical_crossentropy", keras.losses.sparse_categorical_crossentropy, False),
        (keras.losses.SparseCategoricalCrossentropy(), None, False),
        (keras.metrics.SparseTopKCategoricalAccuracy(2), keras_top_two, True),
        (top_two, None, True),
    ],
)
def test_the_drop_is_that_of_the_metric(metric, reference, higher_is_better):
    x, y = X[600:850], Y[600:850]
    judge = judge_of(classifier(), x, y, metric)
    q = checks.quantized(classifier(), x, "w4a4")
    in_float, ours = (np.mean((reference or metric)(y, np.array(m(x)))) for m in (classifier(), q))
    assert judge.higher_is_better == higher_is_better
    assert judge.float_score == pytest.approx(in_float, abs=1e-5)
    drop = in_float - ours if higher_is_better else ours - in_float
    assert judge.score(q).drop == pytest.approx(drop, abs=1e-5)


def test_the_margin_is_that_of_a_paired_sample():
    x = checks.normal(250, 1)
    model, other = (checks.chain((1,), L.Rescaling(gain)) for gain in (1.0, 2.0))
    score = judge_of(model, x, x, "mae").score(other)
    assert score.drop == pytest.approx(np.abs(x).mean(), rel=1e-5)
    assert score.margin == pytest.approx(1.28 * np.abs(x).std() / 250**0.5, rel=0.3)


def test_a_metric_of_unknown_direction_is_refused():
    with pytest.raises(ValueError, match="Pass `higher_is_better`"):
        judge_of(classifier(), X[:200], Y[:200], lambda _, y_pred: np.max(y_pred, -1))


def test_a_sorted_dataset_is_read_from_end_to_end():
    x, y = np.float32(np.arange(4000)[:, None].repeat(64, 1)), np.arange(4000) // 1000
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(20)
    scoring = split_samples(classifier(), data, 400).scoring
    assert set(np.concatenate([batch.labels for batch in scoring])) == {0, 1, 2, 3}


def test_a_sorted_stream_is_refused_unless_all_of_it_is_read():
    x, y = np.float32(np.arange(400)[:, None].repeat(64, 1)), np.arange(400) // 100

    def stream(rows):
        return ((x[part], y[part]) for part in rows.reshape(-1, 20))

    with pytest.raises(ValueError, match="sorted by class"):
        split_samples(classifier(), stream(np.arange(400)), 200)
    assert split_samples(classifier(), stream(np.arange(400)), 400).scoring
    shuffled = np.random.default_rng(0).permutation(400)
    assert split_samples(classifier(), stream(shuffled), 200).scoring


def test_large_samples_are_read_from_end_to_end(monkeypatch):
    monkeypatch.setattr("keras_qdq._compress.samples._MOST_VALUES", 64 * 400)
    x, y = np.float32(np.arange(4000)[:, None].repeat(64, 1)), np.arange(4000) // 1000
    scoring = split_samples(classifier(), (x, y), 10_000).scoring
    assert set(np.concatenate([batch.labels for batch in scoring])) == {0, 1, 2, 3}


def test_labels_go_by_the_names_of_the_outputs(tmp_path):
    inputs = keras.Input((64,))
    scores = L.Identity(name="digit")(classifier()(inputs))
    model = keras.Model(inputs, [scores, L.Identity(name="big")(scores[:, ::-1])])
    data = SEEN[0], {"digit": SEEN[1], "big": 9 - SEEN[1]}
    expected = accuracy(classifier(), *SEEN)
    judge = Judge(model, split_samples(model, data, 900).scoring, None, None, 0.05)
    assert judge.float_score == pytest.approx(expected, abs=0.02)
    report = qdq.export(checks.quantized(model, X), tmp_path / "m.tflite", verify=data)
    assert report.float_accuracy == pytest.approx(expected)


def test_only_a_failure_is_judged_by_the_first_samples():
    """The second model is right on the first 300 samples, and wrong on a sixth of all."""
    x = np.eye(3, dtype="float32")[y := np.int32([0] * 1000 + [1] * 200)]
    exact, late, wrong = (checks.chain((3,), L.Dense(3, use_bias=False)) for _ in range(3))
    for model, rows in ((exact, [0, 1, 2]), (late, [0, 0, 2]), (wrong, [2, 2, 2])):
        model.set_weights([np.eye(3)[rows]])
    judge = judge_of(exact, x, y)
    assert judge.score(late)[::2] == (pytest.approx(1 / 6), 1200)
    assert judge.score(wrong)[::2] == (1, 300)


def test_a_function_gets_labels_in_the_shape_of_the_outputs():
    model, x = checks.chain((1,), L.Rescaling(2.0)), checks.normal(200, 1)
    judge = judge_of(model, x, 2 * x[:, 0] + 1, lambda a, b: np.mean(np.abs(a - b)))
    assert judge.float_score == pytest.approx(1) and not judge.higher_is_better


@pytest.mark.parametrize("activation", [None, "sigmoid"])
@pytest.mark.parametrize("width", [1, 3])
def test_a_regression_is_not_taken_for_a_classifier(width, activation):
    model = checks.chain((64,), L.Dense(width, activation))
    model.compile(loss="mse")
    assert isinstance(judge_of(model, X[:200]).measure, Closeness)


@pytest.mark.slow
def test_small_savings_add_up():
    model = checks.chain((64,), L.Dense(40), L.Dense(4))
    best = compressed(model, checks.normal(256, 64), max_drop=0.9)
    assert best.best.size_bytes * 0.92 <= min(trial.size_bytes for trial in best.trials)
