"""Integer recurrent layers in training: they follow Keras, keep one range, and save."""

import checks
import keras
import numpy as np
import pytest
import recurrent_cases as cases
import tensorflow as tf
import zoo
from keras import layers as L
from recurrent_cases import single

import keras_qdq as qdq
from keras_qdq.layers._hook import PLAIN, using_hook

slow = pytest.mark.slow
QUICK = ["lstm", "gru", "gru_dropout", "custom_cell", "given_state", "bidirectional_masked"]


def quantized(kind, scheme="int8", rules=(), **options):
    model, x = single(kind, **options)
    return qdq.quantize_model(model, scheme, rules=rules, target="micro"), model, x


def gradients(model, x, training):
    with tf.GradientTape() as tape:
        tape.watch(x := tf.convert_to_tensor(x))
        loss = tf.reduce_sum(tf.sin(model(x, training=training)))
    return tape.gradient(loss, [x, *model.trainable_weights])


@pytest.mark.parametrize(
    "kind", [k if k in QUICK else pytest.param(k, marks=slow) for k in cases.KINDS]
)
def test_with_rounding_off_each_kind_is_its_source(kind):
    q, model, x = quantized(kind, length=4)
    qdq.set_quantization(q, False)
    with using_hook(PLAIN):  # It spares the trace of exact inference.
        pairs = zip(checks.outputs(q, x), checks.outputs(model, x), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "gru_reset_before"])
def test_gradients_are_the_float_ones_in_a_traced_loop(kind):
    q, model, x = quantized(kind)
    qdq.set_quantization(q, False)
    ours, theirs = tf.function(gradients, autograph=False)(q, x, True), gradients(model, x, True)
    by_shape = {tuple(gradient.shape): gradient for gradient in theirs}
    assert len(ours) == len(theirs) == 4
    for gradient in ours:
        np.testing.assert_allclose(gradient, by_shape[tuple(gradient.shape)], atol=1e-4)


@slow
def test_gradients_flow_through_exact_inference():
    q, _, x = quantized(L.SimpleRNN(3))
    q(x, training=True)
    simulated = gradients(q, x, True)
    for exact, expected in zip(gradients(q, x, False), simulated, strict=True):
        np.testing.assert_allclose(exact, expected, atol=0.1 * np.abs(expected).max())


def test_learned_ranges_get_their_gradients_in_a_traced_loop():
    q, _, x = quantized("gru_reset_before", "w4a8", length=3)
    q(x, training=True)
    qdq.freeze_ranges(q)
    traced = tf.function(gradients, autograph=False)(q, x, True)
    for ours, eager in zip(traced, gradients(q, x, True), strict=True):
        np.testing.assert_allclose(ours, eager, atol=1e-4)


def test_the_training_graph_does_not_grow_with_the_sequence():
    def size(length):
        q, _, x = quantized(L.SimpleRNN(3, unroll=True), length=length)
        graph = tf.function(lambda: q(x, training=True)).get_concrete_function().graph
        return len(graph.get_operations())

    assert size(3) == size(30)


def test_a_range_takes_in_all_steps_at_once():
    q, _, x = quantized(L.SimpleRNN(3, return_sequences=True, name="rnn"))
    product = q.get_layer("rnn").body.get_layer("rnn_kernel")
    kernel, bias = product.layer.get_weights()
    qdq.set_quantization(q, False)
    train = tf.function(lambda x: q(x, training=True))
    for batch in (x, 3 * x):
        train(batch)
        seen = np.array([f(batch @ kernel + bias) for f in (np.min, np.max)])
        np.testing.assert_allclose(product.output_quantizers[0].bounds, seen, rtol=1e-5)
    qdq.set_quantization(q, True)
    qdq.freeze_ranges(q)
    before = checks.ranges(q)
    steps = np.asarray(train(9 * x)) / checks.output_step(q)
    checks.assert_same_bits(checks.ranges(q), before)
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)


@slow
@pytest.mark.parametrize("layer", [L.LSTM, L.GRU])
def test_a_state_is_remembered_for_a_thousand_steps(layer):
    """With 8 bits, a gate of 255/256 would leave 2% of it."""
    model = keras.Sequential([keras.Input((1000, 1)), layer(1, return_sequences=True)])
    if layer is L.LSTM:
        model.set_weights([np.array([[18, 0, 1, 0]]), np.zeros((1, 4)), np.array([-9, 9, 0, 9])])
    else:
        biases = np.array([[9, 0, 0], [0, 0, 0]])
        model.set_weights([np.array([[-18, 0, 1]]), np.zeros((1, 3)), biases])
    x = np.float32(np.arange(1000) == 0).reshape(1, -1, 1)
    q, expected = checks.quantized(model, x, target="micro"), model.predict_on_batch(x)
    assert expected[0, -1] > 0.5 and np.abs(q.predict_on_batch(x) - expected).max() < 0.03


@pytest.mark.parametrize("layer", [L.SimpleRNN, L.LSTM])
def test_dropout_keeps_its_units_for_a_sequence_and_changes_them_between_batches(layer):
    model = keras.Sequential([keras.Input((6, 6)), layer(1, dropout=0.5, return_sequences=True)])
    q = qdq.quantize_model(model, target="micro")
    qdq.set_quantization(q, False)
    traced = tf.function(lambda: gradients(q, checks.normal(8, 6, 6), True)[0] != 0)
    first, second = np.asarray(traced()), np.asarray(traced())
    assert (first == first[:, :1]).all() and 0.2 < first.mean() < 0.8 and (first != second).any()


def test_a_stateful_layer_goes_on_from_its_source_until_it_is_reset():
    model, x = single(L.Bidirectional(L.SimpleRNN(3, stateful=True)), length=3, batch_size=8)
    fresh = model(x)
    qdq.set_quantization(q := qdq.quantize_model(model, target=None), False)
    qdq.reset_states(q)
    np.testing.assert_allclose(q(x), fresh, atol=1e-5)
    model, x = single(L.LSTM(3, stateful=True), length=3, batch_size=8)
    fresh = model(x)
    qdq.set_quantization(q := qdq.quantize_model(model, target="micro"), False)
    for _ in range(2):
        np.testing.assert_allclose(q(x, training=True), model(x), atol=1e-5)
    qdq.reset_states(q)
    np.testing.assert_allclose(q(x, training=True), fresh, atol=1e-5)


@pytest.mark.parametrize("kind", ["gru_dropout", pytest.param("custom_cell", marks=slow)])
def test_it_saves_with_its_weights_shared_and_its_ranges_united(kind, tmp_path):
    q, model, x = quantized(kind, "w4a8", length=3)
    q(x, training=True)
    q.save_weights(path := tmp_path / "model.weights.h5")
    checkpoint = tf.train.Checkpoint(model=q).save(tmp_path / "checkpoint")
    twins = [checks.reloaded(q, tmp_path), *(quantized(kind, "w4a8", length=3)[0] for _ in "ab")]
    twins[1].load_weights(path)
    tf.train.Checkpoint(model=twins[2]).restore(checkpoint)
    for twin in twins:
        checks.assert_same_bits(twin.get_weights(), q.get_weights())
        checks.assert_same_bits(checks.ranges(twin), checks.ranges(q))
    for weight in twins[0].trainable_weights:
        weight.assign_add(tf.ones(weight.shape))
    before = model.get_weights()
    qdq.copy_weights(twins[0], model)
    checks.assert_same_bits(model.get_weights(), [weight + 1 for weight in before])


def test_rounded_weights_copy_back_gate_by_gate():
    q, model, _ = quantized("gru_reset_before", "int8-per-tensor")
    qdq.copy_weights(q, model, rounded=True)
    for part in np.split(model.get_weights()[1], [12], axis=1):
        steps = part / np.abs(part).max() * 127
        np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)


def test_regularizers_constraints_and_frozen_layers_carry_over(tmp_path):
    options = {"recurrent_regularizer": "l2", "activity_regularizer": "l1", "reset_after": False}
    layers = L.GRU(3, return_sequences=True, kernel_constraint="non_neg", **options)
    q, model, x = quantized(zoo.chain(layers, L.SimpleRNN(2, trainable=False)), length=3)
    qdq.set_quantization(q := checks.reloaded(q, tmp_path), False)
    for each in (q, model):
        each(x, training=True)
    assert float(sum(q.losses)) == pytest.approx(float(sum(model.losses)), rel=1e-5)
    assert sorted(w.constraint is not None for w in q.trainable_weights) == [False, False, True]


def test_rules_reach_a_cell_and_its_steps():
    def bits(*rules):
        q = quantized(L.LSTM(3, name="rnn"), rules=rules)[0]
        return {row.name: row.format for row in qdq.report(q).rows}

    formats = bits(qdq.Rule("rnn/recurrent_kernel", "w4a8"))
    assert [formats[f"rnn/{name}"] for name in ("kernel", "recurrent_kernel", "forget_gate")] == [
        "w8a8",
        "w4a8",
        "a16",
    ]
    assert bits(qdq.Rule(L.LSTMCell, "w8a16"))["rnn/kernel"] == "w8a16"


def test_the_report_shows_a_cell_state_that_outgrows_its_range():
    model = keras.Sequential([keras.Input((None, 1)), L.LSTM(1, name="rnn")])
    model.set_weights([np.zeros((1, 4)), np.zeros((1, 4)), np.array([5, 5, 1, 5])])
    q = checks.quantized(model, checks.normal(4, 5, 1), target="micro")
    worst = qdq.report(q, checks.normal(4, 50, 1)).rows[0]
    assert worst.name.startswith("rnn/") and worst.clipped > 0.8


def test_a_cell_that_cannot_be_opened_is_named():
    class Raw(L.SimpleRNNCell):
        def call(self, x, states):
            return (y := tf.tanh(x @ self.kernel)), [y]

    with pytest.raises(ValueError, match=r"(?s)'odd': it computes in float, since it calls Tens"):
        quantized(L.RNN(Raw(2), name="odd"))


@slow
@pytest.mark.parametrize("options", [{}, {"jit_compile": True}])
def test_fit_learns_to_remember(options):
    keras.utils.set_random_seed(0)
    x = checks.normal(512, 8, 2)
    model = keras.Sequential([keras.Input((None, 2)), L.GRU(8), L.Dense(1, "sigmoid")])
    q, y = qdq.quantize_model(model, "w4a8", target="micro"), np.float32(x[:, 2, 0] > 0)
    q.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", **options)
    schedule = [qdq.callbacks.FreezeRanges(after_epochs=18), qdq.callbacks.RangeMonitor()]
    q.fit(x, y, epochs=24, verbose=0, callbacks=schedule[: 2 - len(options)])
    assert np.mean((q.predict_on_batch(x)[:, 0] > 0.5) == y) > 0.95
    # A weight may end far outside its learned range, and with rounding off nothing would clip it.
    qdq.copy_weights(q, model, rounded=True)
    qdq.copy_weights(model, q)
    assert qdq.report(q, x, samples=16).output_error < 0.2


def test_a_recurrence_that_was_frozen_in_the_source_can_be_unfrozen():
    model = checks.chain((4, 2), L.LSTM(2))
    model.trainable = False
    q = qdq.quantize_model(model)
    assert not q.trainable_weights
    q.trainable = model.trainable = True
    assert len(q.trainable_weights) == len(model.trainable_weights) == 3
