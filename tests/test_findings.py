"""A ruined model is named, with a rule that cures it, and a healthy one is left in peace."""

import re

import checks
import custom_models
import keras
import numpy as np
import pytest
import zoo
from checks import normal
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant

pytestmark = pytest.mark.filterwarnings("error:Rounding ruins", "error:The range of")
RNG = np.random.default_rng(0)
TABLE = np.float32(np.c_[RNG.uniform(20, 80, 256), RNG.uniform(1e4, 2e5, 256), RNG.random(256)])


def normalized(x):
    return L.Normalization(mean=TABLE.mean(0), variance=TABLE.var(0), name="norm")(x)


def tabular(prepare):
    x = keras.Input((3,))
    return keras.Model(x, L.Dense(1)(L.Dense(16, "relu")(prepare(x)))), TABLE


def detector(axis):
    x = keras.Input((8,))
    boxes, scores = L.Dense(4)(x) * 300.0, L.Dense(4, "sigmoid")(x)
    parts = [L.Reshape((2, 2))(part) for part in (boxes, scores)]
    return keras.Model(x, L.Concatenate(axis, name="join")(parts)), normal(64, 8)


def many_classes():
    head = L.Dense(1000, "softmax", name="head")
    return keras.Sequential([keras.Input((16,)), head]), normal(64, 16)


def long_attention():
    x = keras.Input((700, 4))
    y = L.MultiHeadAttention(1, 4, name="attention")(x, x)
    return keras.Model(x, x + y), normal(2, 700, 4) / 9


def outlier():
    first, second = L.Dense(8, name="first"), L.Dense(4)
    model = keras.Sequential([keras.Input((8,)), L.Dense(8), first, second])
    first.bias.assign([900] + [0] * 7)
    second.kernel.assign(second.kernel * np.float32([0] + [1] * 7)[:, None])
    return model, normal(64, 8)


def one_huge_sample():
    x = normal(512, 4)
    x[0] *= 500
    return keras.Sequential([keras.Input((4,)), L.Dense(3)]), x


RUINED = {
    "one_huge_sample": (one_huge_sample, "mostly noise.*for a typical sample"),
    "by_hand": (lambda: tabular(lambda x: (x - TABLE.mean(0)) / TABLE.std(0)), "too small for the"),
    "scores_last": (
        lambda: detector(-1),
        r"'join', entries \[2, 3\] of axis 2 are too small for the range",
    ),
    "scores_inside": (
        lambda: detector(1),
        r"'join', entries \[2, 3\] of axis 1 are too small for the range",
    ),
    "many_classes": (many_classes, "probabilities of 'head' round to 0"),
    "outlier": (outlier, "'first'"),
}


@pytest.mark.parametrize("case", RUINED)
def test_calibrate_names_the_cause_and_its_rules_cure_it(case):
    make, symptom = RUINED[case]
    model, x = make()
    rules, q = [], qdq.quantize_model(model)
    with pytest.warns(UserWarning, match=symptom) as caught:
        qdq.calibrate(q, x, verbose=False)
    for advice in re.findall(r"`rules=(.*?)`", str(caught[0].message)):
        rules += eval(advice, {"Rule": qdq.Rule})
    assert checks.snr(checks.quantized(model, x, rules=rules), model, x) > 25


def test_an_output_that_is_mostly_noise_comes_with_its_worst_layers():
    layers = [L.Dense(32, name=f"dense{n}") for n in range(9)]
    model, x = keras.Sequential([keras.Input((32,)), *layers]), normal(64, 32)
    coarse = qdq.Scheme(qdq.QuantSpec(2, symmetric=True, narrow_range=True), qdq.QuantSpec())
    expected = r"mostly noise.*worst layers are 'dense6'.*rules=\[Rule\('dense6', 'int8'\)\]"
    with pytest.warns(UserWarning, match=expected):
        checks.quantized(model, x, rules=[qdq.Rule("dense6", coarse)])


def test_the_report_counts_a_drowned_part_as_an_output():
    model, x = detector(-1)
    q = qdq.quantize_model(model)
    q(x, training=True)
    with pytest.warns(UserWarning, match="too small for the"):
        report = qdq.report(q, x)
    assert report.output_error == 1 and report.rows[0].name == "join"
    assert report.findings[0] in str(report)


def noisy():
    x = keras.Input((8,))
    return keras.Model(x, L.Dropout(0.5)(L.Dense(8)(x), training=True)), normal(64, 8)


def sorted_by_size():
    x = normal(640, 8)
    x[:100] /= 1e4  # As audio starts in silence.
    return keras.Sequential([keras.Input((8,)), L.Dense(8)]), x


def classes():
    x = keras.Input((8,))
    return keras.Model(x, ops.argmax(L.Dense(5)(x), -1)), normal(64, 8)


HEALTHY = {
    "normalization": lambda: tabular(normalized),
    "behind_moves": lambda: tabular(lambda x: normalized(L.Flatten()(x))),
    "concatenated": lambda: tabular(lambda x: normalized(L.Concatenate()([x[:, :1], x[:, 1:]]))),
    "long_attention": long_attention,
    "convnet": lambda: (zoo.randomize(zoo.convnet()), normal(64, 8, 8, 1)),
    "transformer": lambda: (custom_models.language_model(), custom_models.padded_tokens()),
    "unet": lambda: (custom_models.unet(), normal(8, 8, 8, 3)),
    "noisy": noisy,
    "sorted_by_size": sorted_by_size,
    "classes": classes,
}


@pytest.mark.parametrize("scheme", ["int8", "w4a8"])
@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_model_stays_quiet_and_as_it_was(case, scheme, recwarn):
    model, x = HEALTHY[case]()
    q = qdq.quantize_model(model, scheme)
    qdq.set_quantization(q, False)
    qdq.calibrate(q, x, verbose=False)
    assert not [warning for warning in recwarn if "Rounding" in str(warning.message)]
    assert not any(weight.numpy() for weight in q.weights if weight.name == "enabled")


def test_a_pinned_batch_norm_is_calibrated_as_it_runs_and_keeps_its_statistics():
    x, norm = keras.Input((4,)), L.BatchNormalization()
    model, data = keras.Model(x, norm(L.Dense(4)(x), training=True)), normal(32, 4) * 5 + 3
    q = checks.quantized(model, data)
    assert not any(np.any(weight) for weight in q.weights if weight.name == "moving_mean")
    assert checks.snr(q, model, data) > 35


@pytest.mark.parametrize(
    "freeze",
    [
        qdq.freeze_ranges,
        lambda q: q.layers[1].freeze(),
        lambda q: setattr(q.layers[1], "trainable", False),
        lambda q: [qdq.callbacks.FreezeRanges(after_epochs=0)],
    ],
)
def test_freezing_a_range_that_has_seen_no_data_warns(freeze):
    def train(q):
        callbacks = freeze(q)
        q.compile("sgd", "mse")
        q.fit(normal(8, 2), normal(8, 2), callbacks=callbacks, verbose=0)

    model = keras.Sequential([keras.Input((2,), name="x"), L.Dense(2)])
    with pytest.warns(UserWarning, match="'x_quantizer'.* has seen no data.*calibrate"):
        train(qdq.quantize_model(model))
    train(checks.quantized(model, normal(8, 2)))
    FakeQuant(initial_range=(0, 1)).freeze()
