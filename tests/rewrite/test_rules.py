import os

import checks
import custom_models
import keras
import numpy as np
import pytest
import zoo
from keras import layers as L

import keras_qdq as qdq
from keras_qdq import Rule
from keras_qdq._schemes import NAMED_SCHEMES
from keras_qdq.layers import Quantized
from keras_qdq.layers._control import layers_of


def weight_bits(q):
    """By source path; None for a kernel that stays float."""
    return {
        w.source_path(): w.weight_quantizers[0].num_bits if w.weight_quantizers else None
        for w in layers_of(q, Quantized)
        if hasattr(w.layer, "kernel")
    }


def nested():
    inputs = keras.Input((5, 4))
    x = L.Dense(4, name="first")(inputs)
    x = keras.Sequential([L.Dense(4, name="a"), L.Dense(4, name="b")], name="block")(x)
    x = L.MultiHeadAttention(1, 2, name="attention")(x, x)
    return keras.Model(inputs, L.Conv1D(2, 1, name="head")(x))


def test_the_first_matching_rule_wins_and_covers_what_is_inside():
    rules = [
        Rule("block/b", "int8"),
        Rule("block", None),
        Rule("attention/q*", "w8a16"),
        Rule(L.Conv1D, "weights-int8"),
        Rule("head", None),
    ]
    q = qdq.quantize_model(nested(), "w4a8", rules=rules)
    assert weight_bits(q) == {
        "first": 4,
        "block/a": None,
        "block/b": 8,
        "attention/query": 8,
        "attention/key": 4,
        "attention/value": 4,
        "attention/attention_output": 4,
        "head": 8,
    }
    assert list(qdq.report(q).float_layers) == ["block/a"]


def test_a_rule_reaches_the_model_by_its_name_unless_a_layer_has_it():
    model = nested()
    bits = weight_bits(
        qdq.quantize_model(model, rules=[Rule("head", None), Rule(model.name, "w4a8")])
    )
    assert bits.pop("head") is None and set(bits.values()) == {4}
    model.name = "head"
    bits = weight_bits(qdq.quantize_model(model, rules=[Rule("head", None)]))
    assert bits.pop("head") is None and set(bits.values()) == {8}


def test_batch_norm_and_relu_follow_the_rule_of_their_convolution():
    q = qdq.quantize_model(zoo.convnet(), rules=[Rule("stem", None), Rule("depthwise", "w4a8")])
    for name in ("stem", "depthwise"):
        assert q.get_layer(name).batch_norm is not None and q.get_layer(name).placement.relu
    assert not q.get_layer("stem").output_quantizers


def test_a_layer_reads_no_more_bits_than_its_scheme_has():
    model = keras.Sequential([keras.Input((4,)), L.Dense(4, name="a"), L.Dense(4, name="b")])
    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    q = checks.quantized(model, x, "w4a4", rules=[Rule("a", "int8")])
    assert len(np.unique(keras.Model(q.inputs[0], q.get_layer("b").input)(x))) <= 16


@pytest.mark.slow
@pytest.mark.parametrize("scheme", NAMED_SCHEMES)
def test_each_named_scheme_trains_and_reloads(scheme, tmp_path):
    model, x = zoo.convnet(), np.random.default_rng(0).normal(size=(16, 8, 8, 1))
    q = qdq.quantize_model(model, scheme)
    checks.assert_same_function(q, model, x)
    q.compile(optimizer="adam", loss="sparse_categorical_crossentropy", run_eagerly=True)
    losses = [q.train_on_batch(x, np.arange(16) % 10) for _ in range(4)]
    assert losses[-1] < losses[0]
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))


def test_dynamic_ranges_make_a_sample_independent_of_its_batch():
    model, x = keras.Sequential([keras.Input((4, 4, 8)), L.Conv2D(5, 3)]), checks.normal(8, 4, 4, 8)
    q = qdq.quantize_model(model, "dynamic-int8")
    beside_a_loud_one = q(np.stack([x[0], 1000 * x[1]]))[0]
    np.testing.assert_allclose(beside_a_loud_one, q(x[:1])[0], atol=1e-5)
    assert not np.allclose(q(x), qdq.quantize_model(model, "weights-int8")(x), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qdq.quantize_model(keras.Sequential([L.Dense(1)])), ValueError, "not built"),
        (lambda: qdq.quantize_model(qdq.quantize_model(nested())), ValueError, "already quantized"),
        (lambda: qdq.quantize_model(L.Dense(1)), TypeError, "Quantized"),
        (lambda: qdq.quantize_model(nested(), "int-8"), ValueError, "Did you mean 'int8'"),
        (lambda: qdq.quantize_model(nested(), 8), TypeError, "Scheme"),
        (lambda: qdq.quantize_model(nested(), rules=[Rule("haed", None)]), ValueError, "'head'"),
        (lambda: qdq.quantize_model(nested(), rules=[Rule(L.GRU, None)]), ValueError, "no layer"),
        (lambda: qdq.quantize_model(nested(), rules=[("head", None)]), TypeError, "Rule"),
        (lambda: qdq.quantize_model(nested(), sample_input=3), ValueError, "must be a batch"),
        (lambda: Rule(L.Dense(1), None), TypeError, "layer class"),
        (lambda: Rule("head", "int9"), ValueError, "scheme"),
        (lambda: qdq.QuantSpec(1), ValueError, "2 to 16"),
        (lambda: qdq.QuantSpec(observer="dynamic", learn_range=True), ValueError, "dynamic"),
        (lambda: qdq.Scheme(weights=8), TypeError, "QuantSpec"),
        (lambda: qdq.freeze_ranges(nested()), ValueError, "no quantizers"),
        (lambda: qdq.register_layer(L.Dense(1)), TypeError, "subclass"),
    ],
)
def test_bad_arguments_get_a_message_with_the_cure(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_subclassed_model_asks_for_a_sample():
    model = custom_models.ResidualNetwork()
    model(np.zeros((1, 4, 4, 1)))
    with pytest.raises(ValueError, match="sample_input"):
        qdq.quantize_model(model)


def test_a_keras_2_model_is_recognized():
    legacy = type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})
    with pytest.raises(TypeError, match="TF_USE_LEGACY_KERAS"):
        qdq.quantize_model(legacy())


@pytest.mark.slow
def test_another_backend_is_named_on_import():
    code = """
        import keras
        keras.backend.backend = lambda: "jax"
        try:
            import keras_qdq
        except ImportError as error:
            print(error)
    """
    assert "KERAS_BACKEND=tensorflow" in checks.run_python(code, env=os.environ)
