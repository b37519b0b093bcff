"""Opening code that reads sizes, returns None, or has no config; and blocks that stay whole."""

import json
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from checks import assert_same_bits, assert_same_function, normal, outputs, reloaded, snr
from decoder_models import decoder, token_ids
from keras import layers as L
from keras import ops

import keras_qdq as qdq
from keras_qdq._catalog.sizes import FromSizes

pytestmark = pytest.mark.filterwarnings("error:These layers stay in float")


class Code(keras.Layer):
    def __init__(self, code):
        super().__init__(name="code")
        self.code, self.dense = code, L.Dense(4, name="dense")

    def call(self, x):
        return self.code(self.dense(x), *ops.shape(x)[:2])


def around(code, length=None):
    x = keras.Input((length, 4))
    return keras.Model(x, Code(code)(x))


USES_OF_SIZES = {
    "reshape": lambda x, b, n: ops.reshape(x, (b, n, 2, 2)),
    "merged axes": lambda x, b, n: ops.reshape(ops.reshape(x, (b * n, 4)) * 2, (b, n, 4)),
    "factor": lambda x, b, n: x * ops.rsqrt(ops.cast(n, "float32")) * ops.cast(b, "float32"),
    "slice": lambda x, b, n: x[:, n // 2 : n - 1],
    "tile": lambda x, b, n: x + ops.tile(x[:1, :1], (b, n, 1)),
    "pad": lambda x, b, n: ops.pad(x, [(0, 0), (0, 16 - n), (0, 0)]),
    "constant": lambda x, b, n: ops.concatenate([ops.ones((b, n, 1)), x], axis=-1),
    "band": lambda x, b, n: ops.matmul(tf.linalg.band_part(ops.ones((b, n, n)), 1, 0), x),
    "einsum": lambda x, b, n: ops.einsum("bnc,n->bnc", x, ops.arange(n, dtype="float32")),
    "like": lambda x, b, n: ops.where(x > 0, ops.zeros_like(x), x) + ops.full_like(x, 3.0),
}


@pytest.mark.parametrize("length", [None, 5])
@pytest.mark.parametrize("use", USES_OF_SIZES)
def test_code_that_reads_sizes_holds_for_every_size(use, length, tmp_path):
    model = around(USES_OF_SIZES[use], length)
    q = reloaded(qdq.quantize_model(model), tmp_path)
    for shape in ((3, length or 6, 4), (2, length or 9, 4)):
        assert_same_function(q, model, normal(*shape))


def test_a_long_mask_is_neither_made_for_a_large_batch_nor_spelled_out_in_the_config():
    def causal_sum(x, batch, length):
        mask = ops.broadcast_to(ops.tri(length, dtype="bool"), (batch, length, length))
        return ops.sum(ops.where(mask, x[..., :1], 0.0), axis=-1)

    q = qdq.quantize_model(model := around(causal_sum, 2048))
    assert len(json.dumps(q.get_config())) < 50_000
    assert_same_function(q, model, normal(2, 2048, 4))


def test_other_threads_do_not_see_the_tracer():
    seen = []

    def code(x, batch, length):
        look = threading.Thread(target=lambda: seen.append(ops.shape(keras.KerasTensor((None, 3)))))
        look.start()
        look.join()
        return x

    before = ops.shape, keras.Layer.__call__
    qdq.quantize_model(around(code))
    assert set(seen) == {(None, 3)}
    assert before == (ops.shape, keras.Layer.__call__)


def test_a_saved_recipe_runs_only_ops_that_compute():
    recipe = json.dumps([{"op": "ReadFile", "inputs": [], "attrs": {"filename": "x"}}])
    with pytest.raises(ValueError, match="has the op 'ReadFile'"):
        FromSizes(recipe=recipe, shape=(), result_type="float32")(np.zeros(1))


@pytest.mark.parametrize("length", [None, 7])
@pytest.mark.parametrize("options", [{}, {"tie_weights": False, "logit_soft_cap": 2.0}])
@pytest.mark.slow
def test_a_decoder_is_opened_and_loads_without_its_classes(length, options, tmp_path):
    model, ids = decoder(length, **options), token_ids(7)
    q = qdq.quantize_model(model, "w8a16")
    assert qdq.report(q).quantized_share == 1
    assert_same_function(q, model, ids)
    qdq.calibrate(q, ids, verbose=False)
    assert snr(q, model, ids) > 30
    assert_same_bits(outputs(reloaded(q, tmp_path), ids), outputs(q, ids))
    assert len({id(weight) for weight in q.trainable_weights}) == len(model.trainable_weights)


def test_with_no_target_a_model_that_has_no_config_is_opened_all_the_same():
    assert qdq.report(qdq.quantize_model(decoder(), "weights-int8")).quantized_share == 1


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1, "use_gate": True}, {"sliding_window": 2}])
def test_grouped_query_attention_is_opened(options):
    ids = keras.Input((None,), dtype="int32")
    x = L.ReversibleEmbedding(50, 8, mask_zero=True)(ids)
    model = keras.Model(ids, L.GroupQueryAttention(4, 4, 2, **options)(x, x, use_causal_mask=True))
    q = qdq.quantize_model(model)
    assert_same_function(q, model, token_ids(6))
    assert not any(
        isinstance(w.layer, L.GroupQueryAttention) for w in q.layers if hasattr(w, "layer")
    )


@pytest.mark.parametrize(
    "add_mask",
    [
        lambda scores, mask: scores + (1.0 - ops.cast(mask, "float32")) * -1e9,
        lambda scores, mask: (-1e4 * ops.cast(~mask, "float32"))[:, :, :] + 0.5 + scores,
        lambda scores, mask: scores + ops.where(mask, 0.0, -np.inf),
        lambda scores, mask: scores - 1e9 * (1 - ops.cast(mask, "float32")),
    ],
)
def test_a_mask_that_is_added_to_scores_does_not_drown_them(add_mask):
    x, mask = keras.Input((6, 6)), keras.Input((6, 6), dtype="bool")
    model = keras.Model([x, mask], ops.softmax(add_mask(x, mask)))
    data = [normal(8, 6, 6), np.tile(np.tri(6, dtype=bool), (8, 1, 1))]
    q = qdq.quantize_model(model)
    assert_same_function(q, model, data)
    qdq.calibrate(q, data, verbose=False)
    assert snr(q, model, data) > 30


@pytest.mark.parametrize("length", [None, 6, 70])
@pytest.mark.parametrize(
    "mask_scores",
    [
        lambda scores, lag: ops.where(lag < 0, -1e9, scores),
        lambda scores, lag: scores + ops.cast(lag < 0, "float32") * -1e9,
        lambda scores, lag: ops.where(lag < 0, -np.inf, ops.cast(lag, "float32") / -9) + scores,
    ],
    ids=["selected", "added", "with a bias"],
)
def test_nor_does_one_that_comes_from_the_length(mask_scores, length):
    def attend(x, batch, n):
        lag = ops.arange(n)[:, None] - ops.arange(n)[None]
        return ops.softmax(mask_scores(x @ ops.swapaxes(x, 1, 2) / 4, lag)) @ x

    q, x = qdq.quantize_model(model := around(attend, length)), normal(8, length or 6, 4)
    assert_same_function(q, model, x)
    qdq.calibrate(q, x, verbose=False)
    assert snr(q, model, x) > 25


def test_a_loss_that_is_added_in_training_is_kept(tmp_path):
    class Router(keras.Layer):
        def __init__(self):
            super().__init__()
            self.gate = L.Dense(4)

        def call(self, x, training=None):
            gates = ops.softmax(self.gate(x))
            if training:
                self.add_loss(ops.sum(ops.mean(gates, axis=0) ** 2))
            return x * gates

    model, x = keras.Sequential([keras.Input((4,)), Router()]), normal(8, 4)
    q = reloaded(qdq.quantize_model(model), tmp_path)
    qdq.set_quantization(q, False)
    for training, count in ((True, 1), (False, 0)):
        for network in (q, model):
            network(x, training=training)
        assert len(q.losses) == count
        np.testing.assert_allclose(q.losses, model.losses, rtol=1e-5)


@keras.saving.register_keras_serializable("tests")
class Opaque(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = L.Embedding(50, 32, name="table")
        self.conv = L.Conv1D(32, 3, padding="same", activation="tanh", name="conv")
        self.attention = L.MultiHeadAttention(2, 16, name="attention")
        self.head, self.only_read = L.Dense(3, name="head"), L.Dense(3, name="only_read")

    def call(self, ids):
        x = tf.math.cumsum(self.conv(self.table(ids) * 20), axis=1)
        self.only_read.built or self.only_read.build(x.shape)
        return self.head(self.attention(x, x) + x) + x @ self.only_read.kernel


def with_opaque_block(scheme, **options):
    ids = keras.Input((6,), dtype="int32")
    model = keras.Model(ids, Opaque(name="block")(ids))
    why = r"block: it calls TensorFlow directly in test_free_sizes.py, line \d+.*quantized: table"
    with pytest.warns(UserWarning, match=why):
        return model, qdq.quantize_model(model, scheme, **options)


@pytest.mark.filterwarnings("ignore:.*(may differ|would run in float)")
@pytest.mark.parametrize(
    ("scheme", "form"), [("int8", "w8a8"), ("dynamic-int4-g32", "w4a8 dynamic g32")]
)
def test_a_block_that_stays_whole_has_its_layers_quantized_in_place(scheme, form, tmp_path):
    rules = [qdq.Rule("block/head", "weights-int4"), qdq.Rule("*/key", None)]
    model, q = with_opaque_block(scheme, rules=rules, target="litert")
    ids = token_ids(6, 16)
    assert_same_function(q, model, ids)
    q.compile(keras.optimizers.SGD(1e-6), "mse")
    q.fit(ids, model(ids), verbose=0)
    report = qdq.report(q)
    formats = {row.name: row.format for row in report.rows}
    assert (formats["block/attention/query"], formats["block/head"]) == (form, "w4")
    assert not {"block/attention/key", "block/only_read"} & formats.keys()
    matrices = sum(np.prod(w.shape) for w in model.weights if w.name != "bias")
    assert report.quantized_share == 1 - (32 * 32 + 32 * 3) / matrices
    assert 10 < snr(q, model, ids) < 45
    assert_same_bits(outputs(reloaded(q, tmp_path), ids), outputs(q, ids))
    written = qdq.export(q, tmp_path / "m.tflite", verify=ids, allow_float=scheme == "int8")
    assert written.max_error_steps < 4


@pytest.mark.parametrize("library", [tf, ops], ids=["whole", "opened"])
def test_a_kernel_that_is_also_read_transposed_is_owned_up_to(library):
    class Tied(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense = L.Dense(3, name="dense")

        def call(self, x):
            return library.matmul(self.dense(x), library.transpose(self.dense.kernel))

    model = keras.Sequential([keras.Input((4,)), Tied()])
    if library is tf:
        with pytest.warns(UserWarning, match="also reads the float weights of dense"):
            assert qdq.report(qdq.quantize_model(model)).quantized_share == 0
    else:
        with pytest.warns(UserWarning, match="round it in another way"):
            qdq.copy_weights(qdq.quantize_model(model, "weights-int4-g32"), model, rounded=True)


def test_a_whole_block_with_no_config_is_cloned_and_leaves_its_source_alone():
    class Network(keras.Model):
        def __init__(self, make_layer):
            super().__init__()
            self.dense = make_layer()

        def call(self, x):
            return tf.sin(self.dense(x))

    model, x = Network(lambda: L.Dense(2)), normal(8, 4)
    before = outputs(model, x)
    with pytest.warns(UserWarning) as caught:
        q = qdq.quantize_model(model, "weights-int4", sample_input=x)
    assert any("can't be rebuilt from its config" in str(w.message) for w in caught)
    assert qdq.report(q).quantized_share == 1
    q.compile("sgd", "mse")
    q.fit(x, x[:, :2], verbose=0)
    assert not np.array_equal(q.layers[-1].layer.dense.kernel, model.dense.kernel)
    assert_same_bits(outputs(model, x), before)
