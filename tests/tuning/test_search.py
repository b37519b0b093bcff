"""`search_rules`, against the models and files that its rules give."""

import itertools
import pickle

import checks
import keras
import numpy as np
import pytest
from checks import normal
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq._schemes import NAMED_SCHEMES
from keras_qdq._search import ladder
from keras_qdq._search.mixes import Costs, Harms
from keras_qdq._search.simulation import Simulation
from keras_qdq._search.trials import Bench

pytestmark = pytest.mark.filterwarnings("error:No mix", "ignore:Rounding ruins")
X = normal(64, 16)


def residual_stream(depth=4):
    """One channel of the stream is huge, and no branch reads it."""
    inputs = keras.Input((16,), name="x")
    x = L.Dense(16, name="stem", bias_initializer=keras.initializers.Constant([300] + [0] * 15))(
        inputs
    )
    for n in range(depth):
        y = L.Dense(64, "relu", name=f"block{n}_expand")(x)
        x = L.Add(name=f"block{n}_add")([x, L.Dense(16, name=f"block{n}_project")(y)])
    model = keras.Model(inputs, L.Dense(4, name="head")(x))
    for layer in model.layers:
        if layer.name.endswith(("expand", "head")):
            layer.kernel.assign(layer.kernel * np.float32([0] + [1] * 15)[:, None])
    return model


def uneven_layers():
    """Rounding the weights of "sensitive" does the most harm, and "large" has the most."""
    inputs = keras.Input((16,))
    quiet = L.Dense(16, name="quiet")(L.Dense(256, name="large")(inputs))
    model = keras.Model(inputs, L.Add()([L.Dense(16, name="sensitive")(inputs), quiet]))
    (kernel := model.get_layer("quiet").kernel).assign(kernel / 20)
    return model


def built(model, x, scheme, rules, **options):
    q = qdq.quantize_model(model, scheme, rules=rules, **options)
    qdq.calibrate(q, x, verbose=False)
    return q


def error(q, model, x):
    return 10 ** (-checks.snr(q, model, x) / 20)


def formats(q):
    return {row.name: row.format for row in qdq.report(q).rows}


@pytest.mark.slow
def test_faults_that_show_only_together_get_a_few_rules_that_print_as_code(tmp_path):
    model = residual_stream()
    source = model.get_weights()
    rules = qdq.search_rules(model, X, target="litert", verbose=False)
    checks.assert_same_bits(model.get_weights(), source)
    assert len(rules) <= 4
    assert eval(repr(rules), vars(qdq)) == rules == pickle.loads(pickle.dumps(rules))
    assert f"{rules.error:.2%} error, {rules.size_bytes:,} bytes" in str(rules)

    q = built(model, X, "int8", rules, target="litert")
    assert error(q, model, X) == pytest.approx(rules.error, rel=1e-3)
    assert rules.error <= 0.05
    assert {formats(q)[f"block{n}_project"] for n in range(4)} == {"w8a8"}
    report = qdq.export(q, tmp_path / "model.tflite", verify=X)
    assert (report.float_ops, report.mismatch_fraction) == ([], 0)
    assert report.size_bytes == pytest.approx(rules.size_bytes, abs=64)
    for rule in rules:
        assert error(built(model, X, "int8", [rule]), model, X) > 0.2


def test_the_simulation_and_its_gradients_agree_with_real_models():
    model = uneven_layers()
    bench = Bench(model, normal(256, 16), NAMED_SCHEMES["w4a8"], None, 256)
    rungs = [bench.base, *bench.climb([NAMED_SCHEMES["int8"]])]
    costs, simulation = Costs(rungs, 0, bench.batches[0]), Simulation(rungs)
    each = simulation.harms(bench.batches)
    harms = Harms(costs, simulation.knobs, each)
    for wide in (["quiet"], ["large", "quiet"], ["sensitive"]):
        knobs = harms.knobs_on(np.int64([path in wide for path in costs.paths]))
        simulation.set(knobs)
        real = bench.run([qdq.Rule(name, "int8") for name in wide])[1].error
        simulated = bench.reference.error_of(rungs[1].model, simulation.infer)
        assert simulated == pytest.approx(real, rel=0.05)
        assert np.sqrt(each @ knobs + rungs[1].trial.error ** 2) == pytest.approx(real, rel=0.2)


def test_it_finds_what_trying_every_mix_finds():
    model, names = uneven_layers(), ("sensitive", "large", "quiet")
    mixes = []
    for wide in itertools.product((False, True), repeat=3):
        rules = [qdq.Rule(name, "weights-int8") for name in itertools.compress(names, wide)]
        q = qdq.quantize_model(model, "weights-int4", rules=rules)
        mixes.append((sum(row.size_bytes for row in qdq.report(q).rows), error(q, model, X)))

    rules = qdq.search_rules(model, X, "weights-int4", max_error=0.02, verbose=False)
    assert rules == [qdq.Rule("sensitive", "weights-int8")]
    assert rules.size_bytes == min(size for size, own in mixes if own <= 0.02)
    budget = rules.size_bytes + 2100
    rules = qdq.search_rules(model, X, "weights-int4", max_bytes=budget, verbose=False)
    assert rules.size_bytes <= budget
    assert rules.error <= min(own for size, own in mixes if size <= budget) * 1.05


@pytest.mark.slow
def test_a_size_under_that_of_the_scheme_narrows_weights_and_bounds_the_file(tmp_path):
    model = uneven_layers()
    whole = qdq.export(built(model, X, "int8", [], target="micro"), tmp_path / "a.tflite")
    budget = whole.size_bytes - 1000
    rules = qdq.search_rules(model, X, target="micro", max_bytes=budget, verbose=False)
    q = built(model, X, "int8", rules, target="micro")
    assert qdq.export(q, tmp_path / "b.tflite", verify=X).size_bytes <= budget
    assert formats(q)["sensitive"].startswith("w8")


@pytest.mark.slow
def test_a_layer_stays_narrow_where_the_target_lacks_a_wider_kernel():
    layers = [L.Conv2D(4, 1), L.UpSampling2D(interpolation="bilinear", name="up"), L.Conv2D(4, 1)]
    model, x = keras.Sequential([keras.Input((4, 4, 2)), *layers]), normal(16, 4, 4, 2)
    with pytest.warns(UserWarning, match="No mix of integer formats"):
        rules = qdq.search_rules(model, x, target="micro", max_error=1e-4, verbose=False)
    found = formats(built(model, x, "int8", rules, target="micro"))
    assert (found["up"], found[layers[0].name]) == ("a8", "w8a16")


def test_a_good_scheme_needs_no_rule():
    rules = qdq.search_rules(uneven_layers(), X, verbose=False)
    assert rules == [] and 0 < rules.error < 0.05


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_sample_that_is_not_finite_is_left_out(value):
    model, x = keras.Sequential([keras.Input((16,)), L.Dense(8, "relu"), L.Dense(4)]), X.copy()
    x[3, 2] = value
    rules = qdq.search_rules(model, x, verbose=False)
    assert rules.error == qdq.search_rules(model, np.delete(X, 3, 0), verbose=False).error
    with pytest.raises(ValueError, match="NaN or infinity"):
        qdq.search_rules(model, X * np.nan)


def test_a_fixed_batch_size_gets_whole_batches():
    model, x = keras.Sequential([keras.Input((16,), batch_size=10), L.Dense(4)]), normal(135, 16)
    q = qdq.quantize_model(model, rules=qdq.search_rules(model, x, verbose=False))
    for tune in (qdq.calibrate, qdq.optimize_weights):
        tune(q, x, verbose=False)
        assert error(q, model, x[:10]) < 0.05
        for data in (x[:9], [x[:10], x[:32]]):
            with pytest.raises(ValueError, match="batches of exactly 10"):
                tune(q, data, verbose=False)


def test_a_budget_that_cannot_be_met_gets_the_best_result_and_says_so():
    model = uneven_layers()
    with pytest.warns(UserWarning, match=r"meets max_error=1e-06.*least error"):
        assert qdq.search_rules(model, X, max_error=1e-6) == [qdq.Rule("*", "w8a16")]
    with pytest.warns(UserWarning, match=r"fits in max_bytes=100\b.*smallest"):
        assert qdq.search_rules(model, X, max_bytes=100) == [qdq.Rule("*", "w4a8")]


class Classifier(keras.Model):
    """It flattens an input with an outlier, and returns classes."""

    def __init__(self):
        super().__init__()
        self.flatten, self.first, self.second = L.Flatten(), L.Dense(32, "relu"), L.Dense(3)

    def call(self, x):
        return ops.argmax(self.second(self.first(self.flatten(x))), -1)


def test_a_subclassed_model_with_classes_for_outputs_and_a_layer_that_only_moves():
    model, x = Classifier(), normal(128, 4, 4)
    x[:, 0, 0] = 500
    model(x)
    model.first.kernel.assign(model.first.kernel * np.float32([0] + [1] * 15)[:, None])
    rules = qdq.search_rules(model, x, verbose=False)
    q = built(model, x, "int8", rules, sample_input=x)
    assert np.mean(q(x) != model(x)) == rules.error <= 0.05
    assert formats(q)[model.second.name] == "w8a8"


def test_each_named_scheme_climbs_through_named_ones():
    def names(find, name):
        return [ladder.by_name(scheme) for scheme in find(NAMED_SCHEMES[name])]

    assert names(ladder.wider_schemes, "w4a4") == ["w4a8", "int8", "w8a16"]
    assert names(ladder.wider_schemes, "dynamic-int4-g32") == ["dynamic-int8"]
    assert names(ladder.wider_schemes, "weights-int8") == []
    assert names(ladder.narrower_schemes, "w8a16") == ["w4a8"]
    assert names(ladder.narrower_schemes, "dynamic-int8") == ["dynamic-int4-g32"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 5}, "`max_error` must be a share"),
        ({"max_error": float("nan")}, "`max_error` must be"),
        ({"max_bytes": "1MB"}, "`max_bytes` must be"),
        ({"target": "lite"}, "Did you mean 'litert'"),
        ({"scheme": "int9"}, "Did you mean 'int8'"),
        ({"scheme": "w4a4", "target": "litert"}, "4-bit"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        qdq.search_rules(uneven_layers(), X, **options)


def test_a_quantized_model_is_refused_and_a_ruined_one_points_here():
    q = qdq.quantize_model(residual_stream(1))
    with pytest.warns(UserWarning, match="search_rules"):
        qdq.calibrate(q, X, verbose=False)
    with pytest.raises(ValueError, match="Pass the float model"):
        qdq.search_rules(q, X)
