"""Files and weights come back: through saving, and through `copy_weights`."""

import archived
import checks
import custom_models
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from checks import normal
from keras import layers as L

import keras_qdq as qdq
from keras_qdq.layers import FakeQuant, Quantized

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay in float")
WORDS, NUMBERS = np.array([["b"], ["a"], ["c"], ["?"]]), np.array([[3], [5], [9], [4]])


def adapted(layer, data):
    layer.adapt(data[:3])
    return layer


@keras.saving.register_keras_serializable("tests")
class Vocabulary(keras.Layer):
    """It stays whole, so it is copied, with a lookup that has no weights."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.lookup, self.table = L.IntegerLookup(), L.Embedding(4, 3)

    def build(self, shape):
        self.table.build(shape)

    def call(self, ids):
        return self.table(self.lookup(tf.abs(ids)))


def vocabulary():
    layer = Vocabulary()
    layer.lookup.adapt(NUMBERS[:3])
    return layer


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: [adapted(L.IntegerLookup(), NUMBERS), L.Embedding(4, 3)], NUMBERS),
        (lambda: [L.IntegerLookup(vocabulary=[3, 5], output_mode="one_hot")], NUMBERS),
        (lambda: [adapted(L.StringLookup(), WORDS), L.Embedding(4, 3)], WORDS),
        (lambda: [adapted(L.TextVectorization(output_mode="tf_idf"), WORDS)], WORDS),
        (lambda: [L.Hashing(4), L.Embedding(4, 3)], WORDS),
        (lambda: [adapted(L.Discretization(num_bins=3), NUMBERS), L.Embedding(4, 3)], NUMBERS),
        (lambda: [vocabulary()], NUMBERS),
    ],
)
def test_a_lookup_layer_reloads(make, x, tmp_path):
    x = tf.constant(x)
    inputs = keras.Input((1,), dtype=x.dtype.name)
    model = keras.Model(inputs, zoo.chain(*make(), L.Dense(2))(inputs))
    q = checks.quantized(model, tf.data.Dataset.from_tensors(x))
    checks.assert_same_function(q, model, x)
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))


def test_shared_weights_stay_tied_in_every_kind_of_copy(tmp_path):
    q, x = archived.compiled(archived.shared)
    q.fit(x, normal(16, 2), verbose=0)
    cut = keras.Model(q.input, q.output)
    for twin in (
        checks.reloaded(q, tmp_path),
        checks.reloaded(cut, tmp_path),
        keras.models.clone_model(q),
    ):
        assert len(twin.trainable_weights) == len(q.trainable_weights)
        assert not set(map(id, twin.weights)) & set(map(id, q.weights))


def test_two_copies_in_one_file_stay_apart(tmp_path):
    q, _ = archived.compiled(archived.shared)
    first, second = (checks.reloaded(q, tmp_path) for _ in range(2))
    second.name, inputs = "second", keras.Input((4,))
    both = checks.reloaded(keras.Model(inputs, [first(inputs), second(inputs)]), tmp_path)
    assert len(both.trainable_weights) == 2 * len(q.trainable_weights)


@pytest.mark.parametrize(
    "ends", [("x", "a"), ("a", "b"), ("join", "head"), ("x", "attention_matmul")]
)
def test_a_cut_reloads_with_its_scales_again_and_again(ends, tmp_path):
    x = keras.Input((3, 4), name="x")
    a = L.Dense(4, "relu", name="a")(x)
    joined = L.Concatenate(name="join")([a, L.Dense(4, name="b")(a) * 8.0])
    y = L.Dense(4, name="head")(joined)
    model = keras.Model(x, L.MultiHeadAttention(1, 2, name="attention")(y, y, use_causal_mask=True))
    q = checks.quantized(zoo.randomize(model), normal(64, 3, 4))
    cut = keras.Model(*(q.get_layer(name).output for name in ends))
    data = normal(64, *cut.input_shape[1:])
    checks.assert_same_bits(
        checks.reloaded(checks.reloaded(cut, tmp_path), tmp_path)(data), cut(data)
    )


# copy_weights


def built(model, x):
    model(x)
    return model, x


MODELS = {
    **{k: lambda k=k: zoo.single(k, 8) for k in ("separable2d", "layer_norm", "prelu", "lstm")},
    **{k: lambda k=k: zoo.single(k, 8) for k in ("einsum_transposed", "transposed2d")},
    "convnet": lambda: (zoo.convnet(), normal(8, 8, 8, 1)),
    "tied": lambda: (custom_models.language_model(), custom_models.padded_tokens()),
    "subclassed": lambda: built(custom_models.ResidualNetwork(), normal(8, 6, 6, 2)),
    "traced": lambda: archived.custom()[::2],
    "shared": lambda: archived.shared()[::2],
}


def disturb(model):
    for weight in model.weights:
        if weight.name in ("moving_mean", "moving_variance") or (
            weight.trainable and weight.name != "range_step"
        ):
            weight.assign(weight * np.random.uniform(0.5, 1.5, weight.shape) + 0.01)


@pytest.mark.parametrize("name", MODELS)
def test_weights_go_back_to_float_and_on_to_another_scheme(name, tmp_path):
    (model, x), (fresh, _) = MODELS[name](), MODELS[name]()  # These have other automatic names.
    q = qdq.quantize_model(zoo.randomize(model), sample_input=x)
    disturb(q)
    q = checks.reloaded(q, tmp_path)
    there, back = (qdq.quantize_model(fresh, "w8a16", sample_input=x) for _ in range(2))
    for source, destination in ((q, fresh), (q, there), (fresh, back)):
        qdq.copy_weights(source, destination)
    for twin in (q, there, back):
        checks.assert_same_function(twin, fresh, x)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("name", ["convnet", "einsum_transposed", "transposed2d", "lstm", "traced"])
def test_rounded_weights_make_the_float_model_predict_as_the_quantized_one(name, per_channel):
    model, x = MODELS[name]()
    scheme = qdq.Scheme(qdq.QuantSpec(3, per_channel=per_channel))
    q = qdq.quantize_model(zoo.randomize(model), scheme)
    assert checks.snr(q, model, x) < 50
    with checks.switched_off(q):
        qdq.copy_weights(q, model, rounded=True)
    assert checks.snr(q, model, x) > 100


def test_rounding_merges_lora():
    table, dense = L.Embedding(20, 4), L.Dense(3)
    model, x = (
        keras.Sequential([keras.Input((6,), dtype="int32"), table, dense]),
        custom_models.padded_tokens(),
    )
    for layer in (table, dense):
        layer.enable_lora(2, b_initializer="normal")
    q = qdq.quantize_model(model, "weights-int4")
    qdq.copy_weights(q, model, rounded=True)
    assert checks.snr(q, model, x) > 100


def test_the_same_scheme_gets_the_ranges_too_whatever_the_names():
    (model, x), (rebuilt, _) = MODELS["convnet"](), MODELS["convnet"]()
    q, twin = checks.quantized(model, x, "w4a8"), qdq.quantize_model(rebuilt, "w4a8")
    assert [layer.name for layer in q.layers] != [layer.name for layer in twin.layers]
    disturb(q)
    qdq.copy_weights(q, twin)
    checks.assert_same_bits(twin(x), q(x))


def test_the_float_model_may_be_part_of_a_larger_one_and_so_may_both():
    backbone, x = MODELS["convnet"]()
    q = qdq.quantize_model(backbone)
    task, quantized_task = (keras.Sequential([m, L.Dense(2)]) for m in (backbone, q))
    disturb(q)
    qdq.copy_weights(q, task)
    checks.assert_same_function(q, backbone, x)
    disturb(quantized_task)
    qdq.copy_weights(quantized_task, task)
    checks.assert_same_function(quantized_task, task, x)


def test_a_hand_built_model_is_matched_layer_by_layer():
    model = keras.Sequential([keras.Input((4,)), L.Dense(4), L.Dense(4)])
    wrapped = [Quantized(L.Dense(4)) for _ in range(2)]
    by_hand = keras.Sequential([keras.Input((4,)), FakeQuant(), *wrapped])
    qdq.copy_weights(model, by_hand)
    checks.assert_same_function(by_hand, model, normal(8, 4))


@pytest.mark.parametrize("make", archived.SAME_GRAPH[:3], ids=lambda make: make.__name__)
def test_a_model_of_format_version_1_goes_back_by_its_layers_names(make):
    keras.backend.clear_session(free_memory=False)
    for earlier in archived.SAME_GRAPH[: archived.SAME_GRAPH.index(make)]:
        earlier()  # As when the file was written.
    model, _, x = make()
    q = checks.archived_model(archived.FOLDER / f"v1_{make.__name__}.keras")
    qdq.copy_weights(q, model)
    checks.assert_same_function(q, model, x)


def test_a_mismatch_is_named_and_changes_nothing():
    q, other = qdq.quantize_model(zoo.convnet()), zoo.convnet(classes=3)
    before = other.get_weights()
    with pytest.raises(ValueError, match="not forms of one model"):
        qdq.copy_weights(q, other)
    with pytest.raises(ValueError, match="needs a quantized source"):
        qdq.copy_weights(other, q, rounded=True)
    with pytest.raises(TypeError, match="`destination`"):
        qdq.copy_weights(q, "model.keras")
    checks.assert_same_bits(other.get_weights(), before)


def test_opened_layers_keep_their_regularizers_and_constraints(tmp_path):
    def settings(*roles):
        kinds = {"regularizer": "l1", "constraint": "non_neg"}
        return {f"{role}_{kind}": value for role in roles for kind, value in kinds.items()}

    inputs, x = keras.Input((6, 4)), normal(4, 6, 4)
    y = L.SeparableConv1D(4, 3, **settings("depthwise", "pointwise", "bias"))(inputs)
    y = L.PReLU(**settings("alpha"))(L.LayerNormalization(**settings("gamma", "beta"))(y))
    y = L.MultiHeadAttention(2, 2, **settings("kernel", "bias"))(y, y)
    model = zoo.randomize(keras.Model(inputs, y))
    q = checks.reloaded(checks.reloaded(checks.quantized(model, x), tmp_path), tmp_path)
    assert float(sum(q.losses)) == pytest.approx(float(sum(model.losses)))
    assert all(weight.constraint for weight in q.trainable_weights)


@keras.saving.register_keras_serializable("tests")
class TokensAndPositions(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tokens, self.positions = L.Embedding(20, 4), L.Embedding(9, 4)

    def call(self, ids):
        return self.tokens(ids) + self.positions(keras.ops.arange(keras.ops.shape(ids)[-1]))


@pytest.mark.filterwarnings("ignore:`build")
def test_a_layer_that_builds_its_sublayers_by_calling_them_reloads(tmp_path):
    layers = [keras.Input((None,), dtype="int32"), TokensAndPositions(), L.Dense(2)]
    q = checks.quantized(keras.Sequential(layers), x := custom_models.padded_tokens())
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(x), q(x))
