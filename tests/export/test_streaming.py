"""Recurrences as loops, and models as one time step: both equal `predict` in the real runtimes."""

import checks
import keras
import numpy as np
import pytest
import recurrent_cases as cases
import target_cases
import tensorflow as tf
import zoo
from keras import layers as L
from keras import ops
from recurrent_cases import assert_streams_exactly, single
from target_cases import assert_exact, file_for, targeted

import keras_qdq as qdq
from keras_qdq._targets.litert.kernels.reference import ReferenceKernels
from keras_qdq.layers import _exact_operations

pytestmark = pytest.mark.filterwarnings("error:`predict` may differ")
slow = pytest.mark.slow

# Between them they have each op, and each way into and out of a loop.
ON_EVERY_RUNTIME = ["given_state", "custom_cell", "masking", "convolutions", "bidirectional_states"]


def export_step(q, target, folder, **options):
    report = qdq.export(q, file_for(target, folder), streaming=True, **options)
    count = len(report.states)
    for before, after in zip(report.inputs[-count:], report.outputs[-count:], strict=True):
        assert vars(before) | {"name": after.name} == vars(after)
    assert report.float_ops == []
    return report


@slow
@pytest.mark.parametrize("kind", cases.KINDS)
def test_each_kind_is_exact_in_micro_and_its_step_is_on_the_npu(kind, tmp_path):
    length = 300 if kind in ON_EVERY_RUNTIME else 30  # More steps than an 8-bit counter holds.
    length = length if kind in cases.STREAMING else 9
    model, x = single(kind, length, samples=2)
    q = qdq.quantize_model(model, target="micro")
    tf.function(q, autograph=False)(x, training=True)
    expected, report = q.predict_on_batch(x), assert_exact(q, x, "micro", tmp_path)
    assert report.float_ops == [] and report.size_bytes < 25_000
    if kind in cases.STREAMING:
        qdq.set_target(q, "ethos-u")
        report = export_step(q, "ethos-u", tmp_path)
        assert_streams_exactly(q, x, report, expected)
        assert report.npu.cpu_ops == []


@slow
@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
@pytest.mark.parametrize("kind", ON_EVERY_RUNTIME)
def test_other_runtimes_are_exact_at_any_length(kind, target, tmp_path):
    model, x = single(kind, length=None)
    q = targeted(model, x, target)
    longer = single(kind, 300, samples=3)[1]
    report = assert_exact(q, longer, target, tmp_path)
    assert report.float_ops == [] and report.inputs[0].shape == (None, None, cases.FEATURES)
    if kind in cases.STREAMING:
        assert_streams_exactly(q, longer, export_step(q, target, tmp_path))


@slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("target", "scheme"),
    [("micro", "w4a8"), ("micro", "w8a16"), ("ethos-u", "int8"), ("litert", "w8a16")],
)
def test_other_schemes_and_an_unrolled_loop(target, scheme, tmp_path):
    model, x = single(lambda x: L.GRU(5, go_backwards=True, return_sequences=True)(L.Masking()(x)))
    report = assert_exact(targeted(model, x, target, scheme), x, target, tmp_path)
    assert ("WHILE" in report.ops) == (target != "ethos-u")
    assert report.npu is None or report.npu.cpu_ops == []


@slow
@pytest.mark.parametrize("scheme", ["int8", "w4a8"])
def test_tokens_with_a_free_length_stream_through_micro(scheme, tmp_path):
    ids = np.random.default_rng(0).integers(0, 4, (4, 30), "int32")
    q = targeted(zoo.randomize(cases.token_model()), ids, "micro", scheme)
    assert_streams_exactly(q, ids, export_step(q, "micro", tmp_path))
    with pytest.raises(qdq.ExportError, match=r"fixed sizes.*`streaming=True`"):
        qdq.export(q, tmp_path / "whole.tflite")


@slow
def test_tensorrt_gets_a_loop_of_8_bits(tmp_path):
    model, x = single("simple")
    q = targeted(model, x, "tensorrt")
    assert {quantizer.num_bits for quantizer in checks.fake_quants(q)} == {8}
    report = qdq.export(q, tmp_path / "model.onnx", verify=x)
    assert (report.ops["Scan"], report.float_ops, report.first_mismatch) == (1, [], None)


@slow
def test_a_loop_stays_in_a_saved_model(tmp_path):
    model, x = single("simple")
    qdq.set_target(q := targeted(model, x, "litert"), None)
    report = qdq.export(q, tmp_path / "model", format="saved_model", verify=x)
    assert report.ops["MatMul"] == 2 and report.max_error_steps <= 1


@pytest.mark.parametrize("length", [1, pytest.param(4, marks=slow)])
def test_a_stateful_model_exports_one_step_and_keeps_its_own_state(length, tmp_path):
    def layer(x):
        return L.Dense(2)(L.SimpleRNN(4, stateful=True, return_sequences=True)(x))

    model, x = single(layer, length, samples=12, batch_size=2)
    q = targeted(model, x[:2], "micro")
    for chunk in np.split(x, 6):
        q(chunk, training=True)
    (state,) = q.layers[2].states
    before = state.numpy()
    report = qdq.export(q, tmp_path / "model.tflite", verify=x)
    assert before.any() and np.array_equal(state, before)
    assert (report.inputs[0].shape, report.samples, report.mismatch_fraction) == ((1, 1, 5), 12, 0)
    qdq.reset_states(q)
    in_chunks = np.concatenate([q(chunk) for chunk in np.split(x, 6)], axis=1)
    assert_streams_exactly(q, np.concatenate(np.split(x, 6), axis=1), report, in_chunks)


@slow
def test_a_stateful_model_that_needs_the_future_takes_a_whole_call(tmp_path):
    layer = L.Bidirectional(L.SimpleRNN(3, stateful=True), name="both")
    model, x = single(layer, length=4, batch_size=2)
    with pytest.warns(UserWarning, match="as many steps at once as the model"):
        report = qdq.export(q := targeted(model, x[:2], "micro"), tmp_path / "m.tflite", verify=x)
    assert (report.inputs[0].shape, len(report.states), report.mismatch_fraction) == (
        (1, 4, 5),
        2,
        0,
    )
    with pytest.raises(qdq.ExportError, match=r"'both/backward_simple_rnn.*goes backwards"):
        qdq.export(q, tmp_path / "m.tflite", streaming=True)


@slow
def test_a_stateful_model_is_told_what_keras_forgets(tmp_path):
    layers = L.Conv1D(3, 2, padding="causal", name="early"), L.SimpleRNN(2, stateful=True)
    model, x = single(zoo.chain(*layers), batch_size=4)
    with pytest.warns(UserWarning, match=r"start afresh with each batch: \['early'\]"):
        report = qdq.export(targeted(model, x[:4], "litert"), tmp_path / "m.tflite", verify=x)
    assert report.mismatch_fraction == 0


@pytest.mark.parametrize("scheme", ["int8", "weights-int8"])
def test_convolutions_stream_without_a_target(scheme, tmp_path):
    layers = L.Conv1D(4, 3, padding="causal", dilation_rate=2), L.Conv1D(2, 2, padding="causal")
    model, x = single(zoo.chain(*layers))
    (q := qdq.quantize_model(model, scheme))(x, training=True)
    report = qdq.export(q, tmp_path / "model.tflite", streaming=True, verify=x)
    assert [state.initial.shape for state in report.states] == [(1, 4, 5), (1, 1, 4)]
    assert report.first_mismatch is None and report.max_error_steps <= 1


@pytest.mark.parametrize(
    "start",
    [
        lambda _, batch: ops.ones((batch, 4)),
        pytest.param(lambda rnn, batch: rnn.get_initial_state(batch), marks=slow),
    ],
)
def test_constants_of_the_size_of_the_batch_stream(start, tmp_path):
    model, x = single(cases.SizedByTheBatch(start))
    q = targeted(model, x, "micro", sample_input=x)
    assert_streams_exactly(q, x, export_step(q, "micro", tmp_path))


def test_a_model_built_by_hand_streams(tmp_path):
    layers = [qdq.layers.FakeQuant(), L.ZeroPadding1D((2, 0)), qdq.layers.Quantized(L.Conv1D(2, 3))]
    (q := keras.Sequential([keras.Input((9, 5), name="x"), *layers]))(x := checks.normal(4, 9, 5))
    q(x, training=True)
    qdq.set_target(q, "litert")
    assert_streams_exactly(q, x, export_step(q, "litert", tmp_path))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: L.Conv1D(2, 3, padding="same", name="odd")(x),
        lambda x: L.Conv1D(2, 3, name="odd")(x),
        lambda x: L.Conv1D(2, 2, strides=2, padding="causal", name="odd")(x),
        lambda x: L.ZeroPadding1D((1, 1), name="odd")(x),
        lambda x: L.ZeroPadding1D((1, 0), name="odd")(x),
        lambda x: L.MaxPooling1D(name="odd")(x),
        lambda x: L.GlobalAveragePooling1D(name="odd")(x),
        lambda x: L.GlobalMaxPooling1D(name="odd")(x),
        lambda x: L.Flatten(name="odd")(x),
        lambda x: L.Softmax(axis=1, name="odd")(x),
        lambda x: L.BatchNormalization(axis=1, name="odd")(x),
        lambda x: L.Add(name="odd")([x, x[:, -1:]]),
        lambda x: L.Multiply(name="odd")([x, ops.expand_dims(x[:, -1], 1)]),
        lambda x: L.MultiHeadAttention(1, 2, name="odd")(x, x),
        lambda x: L.Cropping1D((1, 0), name="odd")(x),
        lambda x: L.SimpleRNN(2, go_backwards=True, name="odd")(x),
        lambda x: L.Bidirectional(L.SimpleRNN(2), name="odd")(x),
        lambda x: L.SimpleRNN(2, name="odd")(x, initial_state=L.SimpleRNN(2)(x)),
    ],
)
def test_a_layer_that_needs_the_future_is_refused_by_name(make, tmp_path):
    model, x = single(make)
    with pytest.raises(qdq.ExportError, match=r"Layer '(odd.*|get_item.*)' can't run one time st"):
        qdq.export(targeted(model, x, "litert"), tmp_path / "model.tflite", streaming=True)
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_stream_at_all_names_a_cure(tmp_path):
    def export(model, x, path="model.tflite", **options):
        (q := qdq.quantize_model(model))(x, training=True)
        qdq.export(q, tmp_path / path, **{"streaming": True, **options})

    with pytest.raises(qdq.ExportError, match="remembers nothing"):
        export(*single(L.Dense(2), length=1))
    with pytest.raises(ValueError, match="`streaming` is an option of"):
        export(*single(L.Dense(2)), "folder", format="saved_model")
    with pytest.raises(ValueError, match=r"(?s)fixed sizes.*'odd' can't run one time step"):
        qdq.quantize_model(single(L.Conv1D(2, 3, name="odd"), None)[0], target="micro")
    with pytest.raises(ValueError, match="Pad with zeros"):
        qdq.quantize_model(single(zoo.chain(L.Masking(-1), L.SimpleRNN(2)))[0], target="micro")


@slow
@pytest.mark.parametrize(("streaming", "layer"), [(True, "'rnn/add'"), (False, "'rnn'")])
def test_verify_names_the_first_layer_that_differs(streaming, layer, tmp_path, monkeypatch):
    model, x = single(L.SimpleRNN(4, return_sequences=True, name="rnn"))
    q, add = targeted(model, x, "micro"), ReferenceKernels.add
    monkeypatch.setattr(ReferenceKernels, "add", lambda *a, **k: add(*a, **k) + 200)
    monkeypatch.setattr(_exact_operations._run, "_programs", {})  # Others have the right sum.
    with pytest.raises(qdq.ExportError, match=f"first layer that differs is {layer}"):
        qdq.export(q, tmp_path / "model.tflite", streaming=streaming, verify=x)


@pytest.mark.parametrize("size", [7, pytest.param(16, marks=slow)])
def test_a_16_bit_sum_of_any_size_is_exact_in_litert(size, tmp_path):
    a, b = keras.Input((size,)), keras.Input((size,))
    x = [checks.normal(301, size), checks.normal(301, size)[::-1] * 3]
    q = targeted(keras.Model([a, b], [a + b, L.ReLU()(b + a)]), x, "litert", "w8a16")
    report = assert_exact(q, [2 * x[0], 2 * x[1]], "litert", tmp_path)
    assert target_cases.differences(q, report, x) == {} and ("SUB" in report.ops) == (size == 7)


@slow
@pytest.mark.parametrize("target", ["micro", "litert", "onnxruntime"])
def test_a_conv_lstm_streams_frames(target, tmp_path):
    rnn = L.ConvLSTM2D(2, 3, padding="same", return_sequences=True)
    model = checks.chain((None, 5, 5, 1), rnn, L.TimeDistributed(L.Conv2D(1, 3, padding="same")))
    q = targeted(model, x := checks.normal(2, 20, 5, 5, 1), target)
    assert_streams_exactly(q, x, export_step(q, target, tmp_path))
