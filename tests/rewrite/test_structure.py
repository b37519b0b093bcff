import warnings

import checks
import custom_models
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from checks import normal
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant, Quantized
from keras_qdq.layers._control import layers_of

pytestmark = pytest.mark.filterwarnings("error:These layers stay in float")


# In dB. One rounding of normal data leaves about 41, and these kinds lose more than the others.
LEAST_SNR = {"attention": 32, "attention_causal": 32, "layer_norm_axis1": 34, "average_pool2d": 35}


def wrapping(layer, shape=(6,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, L.Dense(3)(layer(L.Dense(6)(inputs))))


def train(q, x, steps=2, optimizer="sgd"):
    q.compile(optimizer=optimizer, loss="mse", run_eagerly=True)
    target = keras.tree.map_structure(lambda y: np.ones(y.shape, "float32"), q(x))
    return [q.train_on_batch(x, target) for _ in range(steps)]


@pytest.mark.parametrize("kind", [*zoo.KINDS, *zoo.RECURRENT])
def test_each_kind_of_layer_matches_its_source_trains_and_reloads(kind, tmp_path):
    model, x = zoo.single(kind, samples=16)
    q = qdq.quantize_model(model)
    assert q.output_shape == model.output_shape
    checks.assert_same_function(q, model, x)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(q(x, training=True) ** 3)
    gradients = tape.gradient(loss, q.trainable_weights)
    assert len(gradients) == len(model.trainable_weights)
    assert all(np.isfinite(tf.convert_to_tensor(g)).all() for g in gradients)
    qdq.copy_weights(q, model)  # Training has moved any batch norm's statistics.
    qdq.calibrate(q, x, verbose=False)
    assert checks.snr(q, model, x) > LEAST_SNR.get(kind, 36)
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))


def test_a_sequential_in_a_custom_layer_in_a_subclassed_model_is_opened(tmp_path):
    model, x = custom_models.ResidualNetwork(), normal(8, 6, 6, 2)
    model(x)
    q = qdq.quantize_model(zoo.randomize(model), sample_input=x)
    checks.assert_same_function(q, model, x)
    wrappers = layers_of(q, Quantized)
    assert sum(bool(w.weight_quantizers) for w in wrappers) == 5
    assert sum(w.batch_norm is not None and w.placement.relu for w in wrappers) == 2
    train(q, x)
    qdq.freeze_ranges(q)
    assert all(layer.frozen for layer in checks.fake_quants(q))
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))


def test_a_training_branch_acts_in_training_only(tmp_path):
    class Branching(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = L.Dense(4), L.Dense(2)

        def call(self, x, training=False):
            x = self.first(x * 2.0 if training else x)
            if training:
                x = x + 1.0
            y = self.second(x)
            return y if training else ops.softmax(y)

    model, x = Branching(), normal(8, 3)
    model(x)
    q = checks.reloaded(qdq.quantize_model(model, sample_input=x), tmp_path)
    qdq.set_quantization(q, False)
    for training in (False, True):
        np.testing.assert_allclose(q(x, training=training), model(x, training=training), atol=1e-5)


def test_the_source_is_untouched_by_quantizing_and_training():
    model, x = zoo.randomize(zoo.convnet()), normal(8, 8, 8, 1)
    before, config = model.get_weights(), model.get_config()
    train(qdq.quantize_model(model), x)
    checks.assert_same_bits(model.get_weights(), before)
    assert model.get_config() == config


def test_batch_norm_after_an_activation_is_not_folded_through_it():
    inputs = keras.Input((6, 6, 2))
    x = L.BatchNormalization()(L.Conv2D(3, 3, activation="relu")(inputs))
    model = zoo.randomize(keras.Model(inputs, L.Dense(2)(x + 2)))
    checks.assert_same_function(qdq.quantize_model(model), model, normal(4, 6, 6, 2))


@pytest.mark.parametrize("synchronized", [False, True])
def test_live_batch_norm_has_the_gradients_and_statistics_of_keras(synchronized):
    norm = L.BatchNormalization(momentum=0.8, synchronized=synchronized)
    model = keras.Sequential([keras.Input((6, 6, 2)), L.Conv2D(3, 3), norm, L.ReLU(), L.Dense(2)])
    q, x = qdq.quantize_model(zoo.randomize(model)), normal(8, 6, 6, 2)
    qdq.set_quantization(q, False)
    gradients = []
    for network in (q, model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(network(x, training=True) ** 2)
        gradients.append(tape.gradient(loss, network.trainable_weights))
    for ours, theirs in zip(*gradients, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    checks.assert_same_function(q, model, x)


@pytest.mark.parametrize(
    "weights",
    [
        qdq.QuantSpec(4, symmetric=True, narrow_range=True, per_channel=True),
        qdq.QuantSpec(3, symmetric=True, per_channel=True),
        qdq.QuantSpec(4, symmetric=True),
        qdq.QuantSpec(4, per_channel=True),
    ],
)
def test_frozen_training_computes_what_inference_computes(weights):
    x = normal(64, 8, 8, 1)
    scheme = qdq.Scheme(weights, qdq.QuantSpec(4))
    q = checks.quantized(zoo.randomize(zoo.convnet()), x, scheme)
    q = keras.Model(q.input, q.get_layer("pointwise").output)
    qdq.freeze_ranges(q)
    qdq.freeze_batch_norm(q)
    assert np.mean(np.abs(q(x, training=True) - q(x)) > 1e-5) < 0.002


def test_a_shared_layer_has_one_kernel_and_a_range_for_each_call(tmp_path):
    shared = keras.Sequential([L.Dense(4), L.BatchNormalization(), L.ReLU()])
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    model, x = keras.Model([a, b], [shared(a), shared(b)]), [normal(8, 4), 100 * normal(8, 4)]
    q = checks.quantized(model, x)
    checks.assert_same_function(q, model, x)
    assert checks.snr(q, model, x) > 30
    loaded = checks.reloaded(q, tmp_path)
    assert len(loaded.trainable_weights) == len(q.trainable_weights) == 4
    checks.assert_same_bits(loaded(x), q(x))


def test_tied_weights_stay_one_weight_also_after_loading(tmp_path):
    model, x = custom_models.language_model(), custom_models.padded_tokens()
    q = qdq.quantize_model(model, sample_input=x)
    checks.assert_same_function(q, model, x)
    train(q, x)
    loaded = checks.reloaded(q, tmp_path)
    assert len(loaded.trainable_weights) == len(model.trainable_weights)
    checks.assert_same_bits(loaded(x), q(x))


def test_two_layers_that_hold_one_variable_keep_one():
    class Scale(keras.Layer):
        def __init__(self, weight):
            super().__init__()
            self.weight = weight

        def call(self, x):
            return x * self.weight

    weight = keras.Variable(np.full(6, 2.0, "float32"))
    model = wrapping(zoo.chain(Scale(weight), Scale(weight)))
    assert len(qdq.quantize_model(model).trainable_weights) == len(model.trainable_weights) == 5


def test_masked_tokens_do_not_reach_the_others():
    tokens = keras.Input((None,), dtype="int32")
    x = L.Embedding(20, 8, mask_zero=True)(tokens)
    x = L.LayerNormalization()(L.MultiHeadAttention(2, 4)(x, x))
    model = keras.Model(tokens, [L.Dense(3)(x), L.GlobalAveragePooling1D()(x), L.LSTM(3)(x)])
    padded = custom_models.padded_tokens()
    q = checks.quantized(model, padded)
    checks.assert_same_function(q, model, padded)
    short, long = q(np.int32([[3, 4, 5]])), q(np.int32([[3, 4, 5, 0, 0, 0]]))
    np.testing.assert_array_equal(long[0][:, :3], short[0])
    checks.assert_same_bits(long[1:], short[1:])


def test_an_outputs_mask_still_reaches_the_loss():
    tokens = keras.Input((6,), dtype="int32")
    model = keras.Model(tokens, L.LayerNormalization()(L.Embedding(20, 4, mask_zero=True)(tokens)))
    q, x, y = qdq.quantize_model(model), custom_models.padded_tokens(), normal(32, 6, 4)
    qdq.set_quantization(q, False)
    for network in (q, model):
        network.compile(loss="mse")
    assert q.evaluate(x, y, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0), rel=1e-5)


def test_dict_inputs_and_named_outputs_are_kept():
    inputs = {
        "wide": keras.Input((3,), name="wide"),
        "id": keras.Input((1,), dtype="int32", name="id"),
    }
    x = L.Concatenate()([inputs["wide"], L.Flatten()(L.Embedding(5, 2)(inputs["id"]))])
    score = L.ReLU(name="score")(L.Dense(1)(x))
    model = keras.Model(inputs, [score, L.Dense(2, activation="swish", name="kind")(x)])
    q, data = (
        qdq.quantize_model(model),
        {"wide": normal(4, 3), "id": np.int32([[0], [1], [2], [3]])},
    )
    assert q.output_names == ["score", "kind"]
    assert {key: x.dtype for key, x in q.input.items()} == {"wide": "float32", "id": "int32"}
    checks.assert_same_function(q, model, data)
    nested = qdq.quantize_model(keras.Model(inputs, {"all": model(inputs)[1]}))
    assert list(nested(data)) == ["all"]


def test_regularizers_and_constraints_carry_over():
    l2, unit = keras.regularizers.L2(0.1), keras.constraints.UnitNorm()
    inputs = keras.Input((5, 4))
    x = L.Dense(4, kernel_regularizer=l2, kernel_constraint=unit, activity_regularizer=l2)(inputs)
    x = L.SeparableConv1D(4, 3, pointwise_regularizer=l2, activity_regularizer=l2)(L.ReLU()(x))
    x = L.LayerNormalization(gamma_regularizer=l2)(x)
    model = keras.Model(inputs, L.GRU(3, kernel_regularizer=l2, activity_regularizer=l2)(x))
    q, data = qdq.quantize_model(model), normal(8, 5, 4)
    with checks.switched_off(q):
        q(data), model(data)
        assert float(sum(q.losses)) == pytest.approx(float(sum(model.losses)), rel=1e-5)
    train(q, data)
    np.testing.assert_allclose(np.linalg.norm(q.trainable_weights[0].numpy(), axis=0), 1, atol=1e-5)


@pytest.mark.parametrize("how", ["trainable", "training"])
def test_a_frozen_backbone_is_observed_and_keeps_its_statistics(how):
    backbone = keras.Sequential([keras.Input((4,)), L.Dense(4), L.BatchNormalization()])
    backbone.trainable = how != "trainable"
    inputs = keras.Input((4,))
    features = backbone(inputs, **({"training": False} if how == "training" else {}))
    q = qdq.quantize_model(keras.Model(inputs, L.Dense(2)(features)))
    wrapper = layers_of(q, Quantized)[0]
    held = wrapper.batch_norm.weights[2:] + (wrapper.layer.weights if how == "trainable" else [])
    before = [weight.numpy() for weight in held]
    train(q, normal(8, 4))
    checks.assert_same_bits([weight.numpy() for weight in held], before)
    assert all(layer.scale > 0 for layer in checks.fake_quants(q))


@keras.saving.register_keras_serializable("tests")
class DropPath(keras.Layer):
    def call(self, x, training=None):
        return x * keras.random.uniform((ops.shape(x)[0], 1)) if training else x


@pytest.mark.parametrize("make", [lambda: L.Dropout(0.5), lambda: L.GaussianNoise(1.0), DropPath])
def test_noise_acts_in_training_only(make, tmp_path):
    model, x = wrapping(make()), normal(32, 6)
    q = checks.reloaded(checks.quantized(model, x), tmp_path)
    qdq.freeze_ranges(q)
    assert len(checks.fake_quants(q)) == 3
    checks.assert_same_bits(q(x), q(x))
    assert not np.array_equal(q(x, training=True), q(x, training=True))


def test_augmentation_and_recurrent_dropout_draw_anew_at_each_step():
    inputs = keras.Input((4, 4, 1))
    for layer in (L.RandomRotation(0.3), zoo.chain(L.Reshape((4, 4)), L.LSTM(4, dropout=0.5))):
        x = normal(8, 4, 4, 1)
        q = checks.quantized(keras.Model(inputs, L.Dense(2)(layer(inputs))), x)
        qdq.freeze_ranges(q)
        assert not np.array_equal(q(x, training=True), q(x, training=True))


def test_unknown_sizes_stay_unknown():
    model = custom_models.unet()
    q = checks.quantized(model, normal(2, 8, 8, 3))
    assert q.input_shape == (None, None, None, 3)
    assert checks.snr(q, model, normal(1, 16, 12, 3)) > 30


def test_code_that_reads_the_batch_size_works_with_any():
    model = custom_models.vision_transformer((8, 8, 1), patch=4, width=8, depth=1)
    q = qdq.quantize_model(model)
    assert len(q.trainable_weights) == len(model.trainable_weights)
    for batch in (1, 3):
        checks.assert_same_function(q, model, normal(batch, 8, 8, 1))


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(ops.sum(x))
        return x * 2.0


@pytest.mark.parametrize(
    ("make", "shape", "why"),
    [
        (lambda: custom_models.RawTensorFlow(name="odd"), (6,), "TensorFlow directly"),
        (lambda: L.Lambda(lambda x: tf.sin(x), name="odd"), (6,), "Lambda"),
        (lambda: L.TernaryDense(6, name="odd"), (6,), "a way of its own"),
        (lambda: Penalized(name="odd"), (6,), "adds a loss"),
    ],
)
def test_what_cannot_be_opened_works_in_float_and_is_named_once(make, shape, why):
    model, x = wrapping(make(), shape), normal(8, *(size or 5 for size in shape))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        q = checks.quantized(model, x)
    (message,) = [str(w.message) for w in caught if "stay in float" in str(w.message)]
    assert "odd" in message and why in message
    assert list(qdq.report(q).float_layers) == ["odd"]
    assert len(checks.fake_quants(q)) == 4
    checks.assert_same_function(q, model, x)
    before = model.get_weights()
    train(q, x)
    checks.assert_same_bits(model.get_weights(), before)


def test_a_registered_layer_gets_rounded_weights():
    class Mine(custom_models.RawTensorFlow):
        pass

    qdq.register_layer(Mine, weights={"w": -1})
    model, x = wrapping(Mine(name="mine")), normal(8, 6)
    q = checks.quantized(model, x)
    assert len(q.get_layer("mine").weight_quantizers) == 1
    assert checks.snr(q, model, x) > 25


def test_a_trace_that_differs_from_the_source_is_refused():
    class ByBatchSize(keras.Layer):
        def call(self, x):
            return x * (1.0 / (x.shape[0] or 1))

    with pytest.raises(ValueError, match="gives other outputs"):
        qdq.quantize_model(wrapping(ByBatchSize()), sample_input=normal(4, 6))


def test_concatenated_tensors_share_one_grid_that_covers_all():
    model, x = zoo.single("concatenate")
    q = checks.quantized(model, x)
    first, second = (w.output_quantizers[0] for w in layers_of(q, Quantized) if w.plan.row.linear)
    checks.assert_same_bits(first.range, second.range)
    assert checks.snr(q, model, x) > 30


def test_a_softmax_output_keeps_its_logits_for_the_loss():
    model = keras.Sequential([keras.Input((2,)), L.Dense(2, activation="softmax")])
    model.set_weights([np.float32([[9, -9], [0, 0]]), np.zeros(2, "float32")])
    q, x = qdq.quantize_model(model), np.float32([[1, 0], [-1, 0]])
    with tf.GradientTape() as tape:
        loss = keras.losses.sparse_categorical_crossentropy(np.int32([1, 0]), q(x, training=True))
    assert np.abs(tape.gradient(loss, q.trainable_weights)[0]).max() > 0.5


def test_clone_model_and_get_config_rebuild_the_links():
    x = normal(16, 8, 8, 1)
    q = checks.quantized(zoo.randomize(zoo.convnet()), x)
    for twin in (keras.models.clone_model(q), keras.Model.from_config(q.get_config())):
        twin.set_weights(q.get_weights())
        checks.assert_same_bits(twin(x), q(x))
        assert isinstance(twin.layers[1], FakeQuant)


def test_ids_that_arrive_as_floats_are_not_rounded():
    row = keras.Input((3,))
    x = L.Concatenate()([L.Embedding(1000, 4)(row[:, 0]), row[:, 1:]])
    model, data = keras.Model(row, L.Dense(2)(x)), normal(64, 3) / 20
    data[:, 0] = np.arange(64) * 15
    assert checks.snr(checks.quantized(model, data), model, data) > 30


def test_a_masking_layer_sees_its_mask_value_unrounded():
    layers = [L.Masking(-1.0), L.Dense(4), L.GlobalAveragePooling1D()]
    model, x = keras.Sequential([keras.Input((4, 2)), *layers]), normal(32, 4, 2)
    x[:, 2:] = -1
    assert checks.snr(checks.quantized(model, x), model, x) > 30


def test_a_model_that_cannot_be_opened_at_all_still_works_and_says_so():
    class Raw(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = L.Dense(2)

        def call(self, x):
            return tf.nn.relu(self.dense(x))

    model, x = Raw(name="raw"), normal(4, 3)
    model(x)
    with pytest.warns(UserWarning, match="raw: it calls TensorFlow directly"):
        q = qdq.quantize_model(model, sample_input=x)
    checks.assert_same_function(q, model, x)


def test_a_batch_norm_that_cannot_be_frozen_is_named():
    model = keras.Sequential([keras.Input((2,)), FakeQuant(), L.BatchNormalization(name="bare")])
    with pytest.warns(UserWarning, match="bare"):
        qdq.freeze_batch_norm(model)
