"""With rounding off, the quantized model is the source model."""

import random
import warnings

import checks
import keras
import numpy as np
import pytest
import random_models
import tensorflow as tf
import zoo
from checks import normal
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq._model.pairing import pair_weights
from keras_qdq._running import restoring, running_state

pytestmark = pytest.mark.filterwarnings("error:The quantized model can't follow")
TOKENS = np.int32([[3, 5, 0, 0, 0, 0], [1, 2, 7, 0, 0, 0]])


def unrounded(model, *args, **kwargs):
    q = qdq.quantize_model(model, *args, **kwargs)
    qdq.set_quantization(q, False)
    return q


def behaviour(model, x, weights):
    """Outputs and masks of two calls in each mode, and the gradients of `weights`."""
    results = []
    with restoring(running_state(model)):
        for training in (False, False, True):
            with tf.GradientTape() as tape:
                outputs = model(x, training=training)
                loss = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
            masks = [getattr(y, "_keras_mask", None) for y in outputs]
            results += [*outputs, *(-1 if mask is None else mask for mask in masks)]
        gradients = tape.gradient(loss, [w.value for w in weights], unconnected_gradients="zero")
    return [np.asarray(tf.convert_to_tensor(y), "float32") for y in results + gradients]


def assert_twins(q, model, x):
    pairs = {id(theirs): (ours, theirs) for ours, theirs in pair_weights(q, model)}.values()
    assert len(pairs) == len(model.weights)
    assert [ours.trainable for ours, _ in pairs] == [theirs.trainable for _, theirs in pairs]
    assert len(q.trainable_weights) == len(model.trainable_weights)
    ours, theirs = zip(*(pair for pair in pairs if pair[1].trainable), strict=True)
    for a, b in zip(behaviour(q, x, ours), behaviour(model, x, theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-3 * max(np.abs(b).max(), 1))


def check_random_model(folder, plan, scheme):
    keras.utils.set_random_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, x = random_models.build(plan)
        try:
            q = unrounded(zoo.randomize(model), scheme)
        except ValueError as error:
            assert "is called more than once" in str(error) and "stateful" in str(plan)
            return
        assert_twins(q, model, x)
        if "lora" in str(plan):  # Keras merges the factors when it saves.
            flags = [layer.trainable for layer in checks.layers_of(model, keras.Layer)]
            model = checks.reloaded(model, folder)
            for layer, flag in zip(checks.layers_of(model, keras.Layer), flags, strict=True):
                layer.trainable = flag  # Keras's loading unfreezes the inside of a custom layer.
        q = checks.reloaded(q, folder)
        assert_twins(q, model, x)
        for layer in (*q.layers, *checks.layers_of(model, keras.Layer)):
            layer.trainable = True
        assert len(q.trainable_weights) == len(model.trainable_weights)


@pytest.mark.slow
@settings(
    max_examples=10,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(random_models.plans, st.sampled_from(["int8", "weights-int8"]))
def test_a_random_model_has_its_sources_outputs_gradients_and_weights(tmp_path, plan, scheme):
    check_random_model(tmp_path, plan, scheme)


# State


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.LSTM(4, stateful=True, name="rnn"),
        lambda: L.Bidirectional(L.SimpleRNN(2, stateful=True), name="rnn"),
    ],
)
def test_a_stateful_layer_goes_on_from_the_sources_state_until_it_is_reset(make):
    model = keras.Sequential([keras.Input(batch_shape=(1, 1, 3)), make(), L.Dense(2)])
    frames = normal(6, 1, 3)
    fresh = model.predict(frames, 1, verbose=0)
    q = unrounded(model)
    qdq.calibrate(q, frames, verbose=False), qdq.report(q, frames)
    ours, theirs = (m.predict(frames, 1, verbose=0) for m in (q, model))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    qdq.reset_states(q)
    np.testing.assert_allclose(q.predict(frames, 1, verbose=0), fresh, atol=1e-6)


def test_a_stateful_layer_with_two_calls_is_refused():
    x, rnn = keras.Input(batch_shape=(1, 2, 3)), L.GRU(2, stateful=True, name="twice")
    with pytest.raises(ValueError, match="'twice' is stateful and is called more than once"):
        qdq.quantize_model(keras.Model(x, rnn(x) + rnn(x * 2)))


GENERATOR = np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.normal([]),
        lambda: keras.random.uniform(()),
        lambda: np.random.rand(),
        lambda: random.random(),
    ],
)
@pytest.mark.parametrize("always", [False, True])
def test_a_random_draw_is_made_anew(draw, always):
    class Noisy(keras.Layer):
        def call(self, x, training=False):
            return x * draw() if training or always else x

    q, x = unrounded(keras.Sequential([keras.Input((4,)), L.Dense(4), Noisy()])), normal(2, 4)
    assert not np.array_equal(q(x, training=True), q(x, training=True))
    assert np.array_equal(q(x), q(x)) != always


def test_a_generator_or_a_tensorflow_variable_keeps_a_layer_whole():
    class Drawing(keras.Layer):
        def call(self, x):
            return x * GENERATOR.random()

    temperature = tf.Variable(1.0)

    class Reading(keras.Layer):
        def call(self, x):
            return x * (1 / temperature)

    model = keras.Sequential([keras.Input((4,)), Drawing(name="drawing"), Reading(name="reading")])
    with pytest.warns(UserWarning, match=r"(?s)drawing: it draws random.*reading: it draws random"):
        qdq.quantize_model(model)


# Masks


@keras.saving.register_keras_serializable("tests")
class RawEmbedding(keras.Layer):
    """It stays whole, and only running it shows that its output has a mask."""

    def build(self, shape):
        self.table = L.Embedding(9, 4, mask_zero=True)
        self.table.build(shape)

    def call(self, ids):
        return self.table(tf.abs(ids))


def embedded(ids):
    return L.Embedding(9, 4, mask_zero=True)(ids)


def two_blocks(x):
    for _ in range(2):
        x = L.LayerNormalization()(L.Add()([x, L.MultiHeadAttention(2, 2)(x, x)]))
    return x


def nested_with_a_mask(ids):
    inputs = keras.Input((6, 4))
    inner = keras.Model(inputs, L.LayerNormalization()(L.LSTM(4, return_sequences=True)(inputs)))
    return inner(embedded(ids), mask=ops.greater(ids, 2))


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize("scheme", ["int8", "weights-int8"])
@pytest.mark.parametrize(
    "body",
    [
        lambda ids: two_blocks(L.Dropout(0.1)(embedded(ids))),
        lambda ids: L.Dense(4)(embedded(ids)) * 2.0,
        lambda ids: L.Multiply()([L.LayerNormalization()(embedded(ids)), embedded(9 - ids - 1)]),
        lambda ids: L.Multiply()([embedded(ids), embedded(ids // 2), embedded(ids // 3)]),
        lambda ids: L.LayerNormalization()(L.Dense(4)(RawEmbedding()(ids))),
        nested_with_a_mask,
    ],
)
def test_a_mask_goes_exactly_as_far_as_in_the_source(body, scheme, tmp_path):
    ids = keras.Input((6,), dtype="int32")
    model = zoo.randomize(keras.Model(ids, L.GlobalAveragePooling1D()(body(ids))))
    q = checks.reloaded(qdq.quantize_model(model, scheme), tmp_path)
    checks.assert_same_function(q, model, TOKENS)


def test_a_mask_that_depends_on_the_mode_is_named():
    ids = keras.Input((6,), dtype="int32")
    x = embedded(ids)
    dropped = L.Dropout(0.1, name="drop")(x)  # In inference this is `x` itself.
    y = L.Add()([x, L.MultiHeadAttention(2, 2)(dropped, dropped)])
    model = keras.Model(ids, L.GlobalAveragePooling1D(name="pool")(y))
    with pytest.warns(UserWarning, match="pool: in Keras, 'drop' lets a mask"):
        q = qdq.quantize_model(model)
    checks.assert_same_function(q, model, TOKENS)


def test_a_mask_from_outside_is_refused():
    q = qdq.quantize_model(keras.Sequential([keras.Input((6, 4)), L.GRU(2)], name="inner"))
    with pytest.raises(ValueError, match="'inner' got a mask from outside"):
        q(embedded(TOKENS))


@pytest.mark.filterwarnings("ignore:These layers stay in float")
def test_attention_with_a_step_of_its_own_is_not_taken_for_keras():
    class Sharp(L.MultiHeadAttention):
        def _masked_softmax(self, scores, mask=None):
            return super()._masked_softmax(scores * 9, mask)

    x = keras.Input((5, 4))
    model = keras.Model(x, L.Dense(2)(Sharp(2, 2)(x, x)))
    checks.assert_same_function(qdq.quantize_model(model), model, normal(4, 5, 4))


# Trainable weights


@pytest.mark.parametrize("whole", [False, True])
def test_unfreezing_reaches_every_weight_and_no_buffer(whole, tmp_path):
    x = keras.Input((5, 4))
    model = keras.Model(x, random_models.Block()(two_blocks(L.SeparableConv1D(4, 1)(x))))
    count, model.trainable = len(model.trainable_weights), False
    q = checks.reloaded(qdq.quantize_model(model), tmp_path)
    assert not q.trainable_weights
    for value in (True, False, True):
        for layer in [q] if whole else q.layers:
            layer.trainable = value
        assert len(q.trainable_weights) == count * value


def test_one_frozen_projection_stays_frozen_through_saving(tmp_path):
    x, attention = keras.Input((5, 4)), L.MultiHeadAttention(2, 2)
    model = keras.Model(x, attention(x, x))
    attention.key_dense.trainable = False
    assert len(checks.reloaded(qdq.quantize_model(model), tmp_path).trainable_weights) == 6


@pytest.mark.parametrize("scheme", ["int8", "weights-int4"])
def test_lora_trains_its_factors_and_rounds_the_merged_kernel(scheme, tmp_path):
    ids, attention = keras.Input((6,), dtype="int32"), L.MultiHeadAttention(2, 2)
    table, conv = L.Embedding(9, 4), L.Conv1D(4, 2)
    x = table(ids)
    model = keras.Model(ids, conv(attention(x, x)))
    for layer in (table, attention.query_dense, attention.output_dense, conv):
        layer.enable_lora(2, b_initializer="normal")
    q = checks.quantized(model, TOKENS, scheme)
    checks.assert_same_function(q, model, TOKENS)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(q(TOKENS, training=True) ** 2)
    factors = [weight for weight in q.trainable_weights if "lora" in weight.name]
    assert len(factors) == 8 and all(np.any(g) for g in tape.gradient(loss, factors))
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(TOKENS), q(TOKENS))
    assert qdq.export(q, tmp_path / "m.tflite", verify=TOKENS).first_mismatch is None


# Shared layers


@pytest.mark.parametrize("path", ["left", "right"])
@pytest.mark.parametrize("scheme", ["w8a16", None])
def test_a_rule_holds_on_each_path_of_a_shared_layer(path, scheme, tmp_path):
    shared, x = L.Dense(4, name="shared"), keras.Input((4,))
    sides = [keras.Sequential([shared], name=name)(x) for name in ("left", "right")]
    q = qdq.quantize_model(keras.Model(x, sides), rules=[qdq.Rule(f"{path}/shared", scheme)])
    q = checks.reloaded(q, tmp_path)
    formats = {row.name: row.format for row in qdq.report(q).rows if row.kind == "Dense"}
    assert formats.pop(f"{path}/shared") == (scheme or "float") and [*formats.values()] == ["w8a8"]
    assert len(q.trainable_weights) == 2


def test_masked_attention_returns_its_scores():
    ids = keras.Input((6,), dtype="int32")
    x = embedded(ids)
    model = keras.Model(ids, L.MultiHeadAttention(2, 2)(x, x, return_attention_scores=True))
    checks.assert_same_function(qdq.quantize_model(model), model, TOKENS)
