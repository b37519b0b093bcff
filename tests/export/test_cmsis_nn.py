"""Files for a Cortex-M: the forms that CMSIS-NN gets right, the arena, and packed weights.

The conditions and the sizes were found with TFLite Micro 90b983c on emulated boards.
"""

import dataclasses
import re

import checks
import numpy as np
import pytest
import zoo
from ai_edge_litert import schema_py_generated as schema
from export_cases import stack
from keras import layers as L
from keras import ops
from target_cases import assert_exact, targeted
from tflite_micro.python.tflite_micro import runtime

import keras_qdq as qdq
from keras_qdq._export import pipeline
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro import arena
from keras_qdq._export.micro.running import MicroInterpreter
from keras_qdq._export.micro.scratch import buffers_of
from keras_qdq._targets.micro import cmsis_nn

VOLUME = (2, 3, 4, 5)
# For each: a part of the fault's source, the scheme, the input's shape, and the layer.
CASES = {
    "strided": ("1_x_n", "int8", (32, 8), lambda: L.Conv1D(4, 3, 2, "same")),
    "short": ("1_x_n", "int8", (2, 4), lambda: L.Conv1D(4, 5, padding="same")),
    "long stride": ("1_x_n", "int8", (33, 4), lambda: L.Conv1D(4, 9, 4)),
    "one channel": (
        "depthwise_conv.cc",
        "int8",
        (9, 1),
        lambda: L.DepthwiseConv1D(7, 2, "same", 4),
    ),
    "padded": ("transpose_conv", "int8", (6, 6, 8), lambda: L.Conv2DTranspose(4, 4, 2, "same")),
    "gaps": ("transpose_conv", "int8", (5, 3), lambda: L.Conv1DTranspose(4, 2, 3)),
    "extra": ("transpose_conv", "int8", (3, 3, 2), lambda: L.Conv2DTranspose(4, 3, 2, "valid", 1)),
    "packed groups": ("convolve_s4", "w4a8", (12, 12, 16), lambda: L.Conv2D(8, 3, groups=2)),
    "wide groups": ("convolve_s16", "w8a16", (6, 6, 9), lambda: L.Conv2D(6, 3, groups=3)),
    "one scale": ("fully", "int8-per-tensor", (3, 8), lambda: L.Dense(5)),
    "one unit": ("fully", "int8", (3, 8), lambda: L.Dense(1)),
    "dense volume": ("fully", "int8", VOLUME, lambda: L.Dense(2)),
    "one value": ("softmax", "w8a16", (3, 1), L.Softmax),
    "wide matrix": ("transpose_s8", "int8", (1, 8, 9400), lambda: L.Permute((1, 3, 2))),
    "permuted": ("transpose.cc", "int8", VOLUME, lambda: L.Permute((4, 2, 1, 3))),
    "padded volume": ("pad.cc", "int8", VOLUME, lambda: L.ZeroPadding3D(((1, 0), (0, 2), (1, 1)))),
    "maximum": ("maximum", "w8a16", VOLUME, lambda: lambda x: ops.maximum(x, x[:, :1, :, :1])),
    "product": ("matmul", "int8", (*VOLUME[:3], 4), lambda: lambda x: ops.matmul(x, x[:, :1])),
}


def faults_met(monkeypatch):
    """Returns a list that gets the source of each fault that a node meets."""
    met = []

    def noting(node, find=cmsis_nn.fault_met_by):
        met.extend([fault.source] if (fault := find(node)) else [])
        return fault

    monkeypatch.setattr(cmsis_nn, "fault_met_by", noting)
    return met


@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize("case", CASES)
def test_a_fault_is_avoided_and_no_code_changes(case, tmp_path, monkeypatch):
    source, scheme, shape, make = CASES[case]
    model, x = stack(shape, make())
    q, graphs = targeted(model, x := x[:4], "micro", scheme), []

    def keeping(graph, target, lower=pipeline.lower):
        graphs.append(lower(graph, target))
        return graphs[-1]

    met = faults_met(monkeypatch)
    monkeypatch.setattr(pipeline, "lower", keeping)
    assert assert_exact(q, x, "micro", tmp_path, predict=q).float_ops == []
    assert any(source in own for own in met)
    assert not any(map(cmsis_nn.fault_met_by, graphs[-1].all_operations()))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["strided", "long stride", "padded", "wide groups", "one scale"])
def test_the_safe_forms_stay_on_the_npu(case, tmp_path):
    _, scheme, shape, make = CASES[case]
    model, x = stack(shape, make())
    report = assert_exact(targeted(model, x, "ethos-u", scheme), x, "ethos-u", tmp_path)
    assert report.npu.cpu_ops == []


def test_sizes_beyond_16_bits_are_refused_before_training():
    with pytest.raises(ValueError, match=r"'audio' has an axis .* 65,535 .*streaming=True"):
        qdq.quantize_model(checks.chain((70_000, 1), L.Conv1D(2, 3, name="audio")), target="micro")


@pytest.mark.parametrize(("case", "loads"), [("strided", True), ("permuted", False)])
def test_a_file_for_litert_is_right_with_cmsis_nn_or_does_not_load(case, loads, tmp_path):
    _, scheme, shape, make = CASES[case]
    model, x = stack(shape, make())
    path = assert_exact(targeted(model, x, "litert", scheme), x, "litert", tmp_path).path
    if not loads:
        with pytest.raises(RuntimeError):
            runtime.Interpreter.from_file(str(path))
        return
    runtime.Interpreter.from_file(str(path))
    file = File.read(path)
    (conv,) = [op for op in file.graph.operators if file.kind(op) == "CONV_2D"]
    assert file.shape(conv.inputs[0]) == (1, 32, 1, 8)


def keyword_spotter():
    """MLPerf Tiny's DS-CNN."""
    steps = [L.Conv2D(64, (10, 4), 2, "same", activation="relu")]
    for _ in range(4):
        steps += [L.DepthwiseConv2D(3, padding="same"), L.Conv2D(64, 1, activation="relu")]
    head = L.AveragePooling2D((25, 5)), L.Flatten(), L.Dense(12, "softmax")
    return stack((49, 10, 1), *steps, *head)


def mlp():
    return stack((256,), L.Dense(128, "relu"), L.Dense(256, "relu"), L.Dense(10))


def convolution():
    return stack((8, 8, 64), L.Conv2D(64, 3, padding="same"))


@pytest.mark.parametrize(
    ("make", "scheme", "least"),
    [
        (keyword_spotter, "int8", (22_784, 22_832, 27_360)),
        (mlp, "int8", (5_968, 6_064, 7_600)),
        (convolution, "int8", (9_152, 11_456, 11_456)),
        (convolution, "w4a8", (14_992, 12_688, 12_688)),
    ],
)
def test_the_arena_is_a_little_above_the_least_that_works(make, scheme, least, tmp_path):
    """The least arenas are for the reference kernels, and for CMSIS-NN on an M4 and on an M55."""
    report = qdq.export(targeted(*make(), "micro", scheme), tmp_path / "m.tflite")
    spare = np.subtract(list(report.board_arena_bytes.values()), least)
    assert spare.min() >= 256 and spare.max() <= 800
    assert report.arena_bytes >= max(report.board_arena_bytes.values())


@pytest.mark.parametrize("kind", ["lstm", "attention", "transposed2d", "reductions"])
def test_the_plan_of_the_tensors_is_that_of_micro(kind, tmp_path):
    path = qdq.export(targeted(*zoo.single(kind), "micro"), tmp_path / "m.tflite").path
    file, log = File.read(path), MicroInterpreter(path.read_bytes())._logged()
    scratch = {id(op): buffers_of(own, op, "reference").scratch for own, op in file.ops_by_graph()}
    planned = arena._planned_bytes(arena._lifetimes(file.graphs(), scratch))
    assert planned == int(re.search(r"Arena allocation head (\d+) bytes", log)[1])


def tiny():
    return stack((16,), L.Dense(8))


def with_a_loop():
    return stack((5, 64), L.GRU(64))


@pytest.mark.parametrize(
    "make", [mlp, convolution, tiny, pytest.param(with_a_loop, marks=pytest.mark.slow)]
)
def test_packed_weights_cost_no_more_ram_than_they_save_in_flash(make, tmp_path):
    model, x = make()
    plain = qdq.export(targeted(model, x, "micro"), tmp_path / "plain.tflite")
    q = targeted(model, x, "micro", "w4a8")
    packed = assert_exact(q, x, "micro", tmp_path, predict=q)
    saved = plain.size_bytes - packed.size_bytes
    added = {key: packed.board_arena_bytes[key] - n for key, n in plain.board_arena_bytes.items()}
    assert dataclasses.astuple(packed.packing) == (saved, added) and plain.packing is None
    assert max(packed.arena_bytes - plain.arena_bytes, *added.values()) <= saved
    assert saved >= (0 if make is tiny else model.count_params() // 4)
    has_int4 = any(
        t.type == schema.TensorType.INT4 for g in File.read(packed.path).graphs() for t in g.tensors
    )
    assert has_int4 == (make is not tiny) and "4-bit weights:" in str(packed)
