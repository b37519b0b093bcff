"""Groups, tied tables, LoRA, long sequences and large weights, from training to the file."""

import os

import keras
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from checks import assert_same_bits, normal, outputs, quantized, reloaded, run_python, snr
from custom_models import language_model, padded_tokens
from decoder_models import decoder, token_ids
from keras import layers as L
from target_cases import assert_exact, targeted

import keras_qdq as qdq
from keras_qdq._export import api
from keras_qdq._export import checks as export_checks
from keras_qdq._export.litert import writing as litert_writing
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.onnx import building as onnx_building
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._weight_quantizer import WeightQuantizer

FILES = ["m.tflite", "m.onnx"]


def mixed_network():
    """No layer but the last has a whole number of groups."""
    layers = [L.Conv1D(20, 3, name="conv"), L.BatchNormalization(), L.ReLU(), L.DepthwiseConv1D(2)]
    layers += [L.Flatten(), L.Dense(64, "tanh"), L.Dense(5)]
    model = keras.Sequential([keras.Input((8, 13)), *layers])
    model.layers[1].gamma.assign(normal(20))
    return model


@pytest.mark.parametrize("scheme", ["weights-int4-g32", "dynamic-int4-g32"])
def test_groups_are_packed_blocks_in_each_format(scheme, tmp_path):
    model, x = mixed_network(), normal(16, 8, 13)
    q = qdq.quantize_model(model, scheme)
    for name, format in [*zip(FILES, [None, None], strict=True), ("saved", "saved_model")]:
        report = qdq.export(q, tmp_path / name, verify=x, format=format)
        assert report.first_mismatch is None
        assert report.max_error_steps < (1.5 if "dynamic" in scheme else 0.01)
    blocks = [t for t in File.read(tmp_path / FILES[0]).tensors if t.type == schema.TensorType.INT4]
    assert [t.quantization.details.blockSize for t in blocks] == [32] * 4
    graph = onnx.load(tmp_path / FILES[1]).graph
    packed = [c for c in graph.initializer if c.data_type == onnx.TensorProto.INT4]
    kernels = [np.prod(c.dims) for c in packed if "zero" not in c.name]
    scales = [np.prod(c.dims) for c in graph.initializer if "/scale" in c.name]
    assert sorted(kernels) == sorted(32 * size for size in scales) and len(kernels) == 4


def test_groups_beat_channels_and_their_ranges_train(tmp_path):
    model, x = keras.Sequential([keras.Input((256,)), L.Dense(8)]), normal(64, 256)
    model.layers[0].kernel.assign(normal(256, 8) * np.repeat(np.geomspace(0.05, 1, 8), 32)[:, None])
    found = qdq.Scheme(qdq.QuantSpec(4, symmetric=True, group_size=32))
    forms = [qdq.quantize_model(model, s) for s in ("weights-int4", found, "weights-int4-g32")]
    assert (np.diff([snr(q, model, x) for q in forms]) > 0.3).all()
    q, bounds = forms[-1], forms[-1].layers[-1].weight_quantizers[0].bounds
    before = bounds.numpy()
    q.compile("adam", "mse", jit_compile=False)
    q.fit(x, model(x), verbose=0)
    assert bounds.shape == (2, 8, 8)
    assert np.mean(bounds.numpy() != before) > 0.4  # Of two ends, one sets a symmetric scale.
    assert_same_bits(outputs(reloaded(q, tmp_path), x), outputs(q, x))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (qdq.QuantSpec(8, True, True, group_size=32), "groups of 8-bit weights.*export to ONNX"),
        (qdq.QuantSpec(4, group_size=32), "with a zero point"),
        (qdq.QuantSpec(4, True, group_size=16), "a multiple of 32"),
    ],
)
def test_groups_that_litert_lacks_are_refused_there_and_run_in_onnx(weights, message, tmp_path):
    model, x = keras.Sequential([keras.Input((40,)), L.Dense(3)]), normal(8, 40)
    scheme = qdq.Scheme(weights, qdq.QuantSpec(observer="dynamic"))
    with pytest.raises(ValueError, match=message):
        qdq.quantize_model(model, scheme, target="litert")
    q = qdq.quantize_model(model, scheme)
    with pytest.raises(qdq.ExportError, match=message):
        qdq.export(q, tmp_path / "m.tflite")
    assert qdq.export(q, tmp_path / "m.onnx", verify=x).max_error_steps < 1


def test_bad_group_sizes_are_refused():
    for size in (0, 1, 32.0, True):
        with pytest.raises(ValueError, match="`group_size` must be"):
            qdq.QuantSpec(group_size=size)
    with pytest.raises(ValueError, match="Only weights have groups"):
        qdq.Scheme(activations=qdq.QuantSpec(group_size=32))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_decoder_exports_for_any_length(name, tmp_path):
    q = qdq.quantize_model(decoder(), "weights-int4-g32")
    report = qdq.export(q, tmp_path / name, verify=iter([(token_ids(5),), (token_ids(9, 3),)]))
    assert (report.samples, report.first_mismatch) == (7, None)
    assert report.max_error_steps < 0.01


def tables_in(path, shape):
    """How many arrays the file has of that shape, or of its transpose."""
    if path.suffix == ".onnx":
        return sum(sorted(t.dims) == sorted(shape) for t in onnx.load(path).graph.initializer)
    tensors = File.read(path).tensors
    return len({t.buffer for t in tensors if t.buffer and sorted(t.shape) == sorted(shape)})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*may differ")
@pytest.mark.parametrize("scheme", ["dynamic-int4-g32", "weights-int4", "w8a16"])
def test_a_tied_table_is_rounded_once_and_stored_once(scheme, tmp_path):
    model, ids = language_model(), padded_tokens()
    q = quantized(model, ids, scheme, target="litert")
    q.compile(keras.optimizers.Adam(0.01), "mse", run_eagerly=True)
    q.train_on_batch(ids, np.ones((32, 6, 20)))
    for target, name in zip(["litert", "onnxruntime"], FILES, strict=True):
        qdq.set_target(q, target)
        qdq.export(q, tmp_path / name, verify=ids)
        assert tables_in(tmp_path / name, (20, 8)) == 1
    sizes = [row.size_bytes for row in qdq.report(q).rows if row.kind in ("Embedding", "TableHead")]
    assert len(sizes) == 2 and min(sizes) == 0 < max(sizes)


@pytest.mark.parametrize("scheme", ["weights-int4-g32", "weights-int4"])
@pytest.mark.slow
def test_lora_trains_with_the_merged_kernel_rounded_and_goes_back_to_the_source(scheme, tmp_path):
    model, ids = decoder(), token_ids(7)
    adapted = [model.get_layer("table"), model.get_layer("block").cached.query_dense]
    model.trainable = False
    for layer in adapted:
        layer.trainable = True
        layer.enable_lora(2)
    q = qdq.quantize_model(model, scheme)
    assert {w.name for w in q.trainable_weights if "lora" not in w.name} == {"bias", "range_step"}
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    q.compile(keras.optimizers.Adam(0.02), loss)
    history = q.fit(ids[:, :-1], ids[:, 1:], epochs=10, verbose=0).history["loss"]
    assert history[-1] < 0.9 * history[0]
    qdq.copy_weights(q, model, rounded=True)
    assert len(np.unique(np.reshape(adapted[1].kernel, (32, 32))[:, 0])) <= 16
    assert snr(q, model, ids) > 100
    assert snr(reloaded(q, tmp_path), model, ids) > 100


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("target", "name"), [("litert", FILES[0]), ("onnxruntime", FILES[1]), ("micro", FILES[0])]
)
def test_int8_attention_keeps_30_db_at_1024_tokens(target, name, is_causal, tmp_path):
    length = 1024 if target != "micro" else 128
    tokens, x = keras.Input((length, 32)), normal(4, length, 32)
    attention = L.MultiHeadAttention(2, 16)(tokens, tokens, use_causal_mask=is_causal)
    model = keras.Model(tokens, attention)
    q = quantized(model, x, target=target)
    # Under a causal mask the first outputs are 30 times the last, and all share one range.
    assert snr(q, model, x) > (25 if is_causal else 30)
    report = qdq.export(q, tmp_path / name, verify=x[:1])
    assert (report.float_ops, report.max_error_steps) == ([], 0)


@pytest.mark.parametrize("scheme", ["weights-int4-g32", "dynamic-int8", "int8"])
@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_the_checks_of_a_target_round_no_weight(scheme, target, monkeypatch):
    ids, table = keras.Input((None,), dtype="int32"), L.ReversibleEmbedding(50, 32)
    model = keras.Model(ids, table(L.Dense(32)(table(ids)), reverse=True))
    monkeypatch.setattr(WeightQuantizer, "deployed", None)
    monkeypatch.setattr(LinearStep, "deployed", None)
    assert qdq.quantize_model(model, scheme, target=target).output_shape == (None, None, 50)


def test_a_target_without_16_bits_gives_long_attention_a_range_of_its_own():
    tokens, x = keras.Input((1024, 32)), normal(2, 1024, 32)
    model = keras.Model(tokens, L.MultiHeadAttention(2, 16)(tokens, tokens))
    assert snr(quantized(model, x, target="tensorrt"), model, x) > 15


@pytest.mark.parametrize("name", FILES)
def test_two_layers_with_equal_kernels_stay_integer(name, tmp_path):
    x, same = keras.Input((3, 4)), keras.initializers.GlorotUniform(seed=1)
    model = keras.Model(x, [L.Dense(2, kernel_initializer=same)(x) for _ in range(2)])
    assert qdq.export(quantized(model, normal(8, 3, 4)), tmp_path / name).float_ops == []


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_export_adds_less_than_the_float_weights_to_memory(name, tmp_path):
    code = """
        import re, sys, keras, keras_qdq as qdq
        def memory(field):
            status = open("/proc/self/status").read()
            return int(re.findall(field + r":\\s*(\\d+)", status)[0]) * 1024
        def export(width):
            layers = [keras.layers.Dense(width) for _ in range(16)]
            model = keras.Sequential([keras.Input((width,)), *layers])
            q = qdq.quantize_model(model, "dynamic-int8")
            open("/proc/self/clear_refs", "w").write("5")
            before = memory("VmRSS")
            qdq.export(q, sys.argv[1])
            return (memory("VmHWM") - before) / (4 * model.count_params())
        export(4)  # Loads the runtime.
        print(export(1536))
    """
    # With its own moving threshold, malloc keeps a share of the freed arrays that varies by run.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    *progress, added = run_python(code, tmp_path / name, env=environment).splitlines()
    assert float(added) < 0.6
    assert progress[0].startswith("Converting") and "/million weights" in progress[1]


def test_a_model_that_no_file_holds_is_refused_before_any_work(tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((100,)), L.Dense(100)])
    q = qdq.quantize_model(model, "weights-int8")
    monkeypatch.setattr(export_checks, "LARGEST_MESSAGE", 10_000)
    monkeypatch.setattr(api, "_program_for", None)
    with pytest.raises(qdq.ExportError, match=r"take 10,800 bytes.*fewer bits"):
        qdq.export(q, tmp_path / "folder", format="saved_model")
    with pytest.raises(ValueError, match="holds at most"):
        qdq.quantize_model(model, "int8", target="micro")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("scheme", ["int8", "dynamic-int4-g32"])
def test_weights_beyond_the_reach_of_a_format_give_the_same_outputs(
    name, scheme, tmp_path, monkeypatch
):
    """With a lower limit, a small model takes the path of one over 2 GB."""
    model = keras.Sequential([keras.Input((512,)), L.Dense(640, "relu"), L.Dense(96)])
    x = np.random.default_rng(0).normal(size=(8, 512)).astype("float32")
    q = qdq.quantize_model(model, scheme)
    if scheme == "int8":
        qdq.calibrate(q, x, verbose=False)
    whole = qdq.export(q, tmp_path / "whole" / name, verify=x)
    for module in (litert_writing, onnx_building):
        monkeypatch.setattr(module, "LARGEST_MESSAGE", 10_000)
    apart = qdq.export(q, tmp_path / name, verify=x)
    assert (apart.max_error_steps, apart.float_error) == (whole.max_error_steps, whole.float_error)
    files = list(tmp_path.glob(f"{name}*"))
    assert apart.size_bytes == sum(file.stat().st_size for file in files)
    if name.endswith(".onnx"):
        assert len(files) == 2 and apart.path.stat().st_size < 10_000
        onnx.checker.check_model(apart.path)
    else:
        assert any(buffer.offset for buffer in File.read(apart.path).model.buffers)


def test_the_report_names_the_formats_that_the_file_has(tmp_path):
    ids = keras.Input((6,), dtype="int32")
    x = L.Conv1D(5, 3, name="conv")(L.Embedding(20, 8, name="table")(ids))
    x = L.Conv1DTranspose(4, 2, name="transposed")(L.Dense(4, name="odd")(x))
    spec = qdq.QuantSpec(4, True, True, True)
    scheme = qdq.Scheme(spec, qdq.QuantSpec(observer="dynamic"))
    q = qdq.quantize_model(keras.Model(ids, L.Dense(8, name="even")(x)), scheme)
    formats = {row.name: row.format for row in qdq.report(q).rows}
    assert formats == {
        "table": "w4",
        "conv": "w4a8 dynamic, stored as int8",
        "odd": "w4a8 dynamic, stored as int8",
        "transposed": "w4",
        "even": "w4a8 dynamic",
    }
    assert qdq.export(q, tmp_path / "m.tflite", verify=padded_tokens()).first_mismatch is None
    tensors = File.read(tmp_path / "m.tflite").tensors
    packed = {
        t.name.decode().partition(":")[0] for t in tensors if t.type == schema.TensorType.INT4
    }
    assert packed == {name for name, form in formats.items() if "int8" not in form}


def test_a_mask_enters_no_range_before_a_maximum():
    tokens, keeps = keras.Input((6, 8)), np.arange(6)[:, None] < 4
    masked = keras.ops.where(keeps, L.Dense(8)(tokens), -1e9)
    model, x = keras.Model(tokens, L.Dense(3)(keras.ops.max(masked, axis=1))), normal(16, 6, 8)
    assert snr(targeted(model, x, None, rules=[qdq.Rule("where*", None)]), model, x) > 30


@pytest.mark.filterwarnings("ignore:`predict` may differ")
@pytest.mark.parametrize("target", [None, "litert", "onnxruntime"])
@pytest.mark.parametrize(
    ("scheme", "part", "other"),
    [
        ("int8", "matmul", "w8a16"),
        ("int8", "softmax", "w8a16"),
        ("int8", "where", None),
        ("w8a16", "matmul", "int8"),
        ("w8a16", "softmax", "int8"),
    ],
)
@pytest.mark.slow
def test_a_mask_enters_no_range_in_attention_of_mixed_formats(
    scheme, part, other, target, tmp_path
):
    tokens = keras.Input((12, 8))
    attention = L.MultiHeadAttention(2, 8, name="attention")
    model = keras.Model(tokens, attention(tokens, tokens, use_causal_mask=True))
    for kernel in model.weights[:4:2]:  # Sharp attention, which drowned scores would miss.
        kernel.assign(kernel * 4)
    x, rules = normal(16, 12, 8), [qdq.Rule(f"attention/{part}", other)]
    q = qdq.quantize_model(model, scheme, rules=rules, target=target)
    qdq.calibrate(q, x, verbose=False)  # With rounding off, which lets -1e9 through.
    assert snr(q, model, x) > snr(targeted(model, x, target, "int8"), model, x) - 1
    if target == "litert":  # ONNX Runtime has no 16-bit products to be exact with.
        assert_exact(q, x, target, tmp_path)


def test_a_dynamic_head_that_only_xnnpack_runs_loads_beside_dequantized_weights(tmp_path):
    model = keras.Sequential([keras.Input((32,)), L.Dense(32, name="first"), L.Dense(2)])
    q = qdq.quantize_model(model, "dynamic-int4-g32", rules=[qdq.Rule("first", "weights-int8")])
    assert qdq.export(q, tmp_path / "m.tflite", verify=normal(8, 32)).first_mismatch is None
