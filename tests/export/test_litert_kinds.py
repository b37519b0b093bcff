"""Each kind of layer alone, and random graphs, in the LiteRT interpreter."""

import checks
import keras
import numpy as np
import pytest
import zoo
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._export import litert
from keras_qdq._export.backend import Options
from keras_qdq._export.program import Program
from keras_qdq._export.verify import local_errors

INTEGER_SCHEMES = ["int8", "int8-symmetric", "w4a8", "w8a16"]
FLOAT_SCHEMES = ["weights-int8", "weights-int4", "dynamic-int8"]
ALL_KINDS = [*zoo.KINDS, *zoo.FLOAT_INSIDE]

# The most steps by which the output may differ, where that is more than 1; see docs/export.md.
ATTENTION = ["attention", "attention_causal", "attention_over_image"]
NORMS = ["layer_norm", "layer_norm_axis1", "layer_norm_two_axes", "rms_norm"]
SEPARABLE = ["separable1d", "separable2d"]
AT_8_BITS = dict.fromkeys(ATTENTION, 3) | dict.fromkeys(NORMS, 2)
EXCEPTIONS = {
    "int8": AT_8_BITS,
    "int8-symmetric": AT_8_BITS,
    "w4a8": AT_8_BITS | dict.fromkeys(SEPARABLE, 3),
    "w8a16": dict.fromkeys(ATTENTION, 25)
    | dict.fromkeys(NORMS, 6)
    | dict.fromkeys(SEPARABLE, 2)
    | dict.fromkeys(["softmax", "softmax_axis1", "dense_softmax", "tanh"], 3),
    "dynamic-int8": dict.fromkeys(SEPARABLE, 2.1),
}


def check(kind, scheme, folder):
    model, x = zoo.single(kind)
    if scheme in FLOAT_SCHEMES and not any(len(weight.shape) > 1 for weight in model.weights):
        return None
    q = qdq.quantize_model(model, scheme)
    q(x, training=True)
    report = qdq.export(q, folder / "m.tflite", verify=x, allow_float=kind in zoo.FLOAT_INSIDE)
    assert scheme in FLOAT_SCHEMES or kind in zoo.FLOAT_INSIDE or report.float_ops == []
    assert report.first_mismatch is None
    return report.max_error_steps


@pytest.mark.slow
@pytest.mark.parametrize("scheme", INTEGER_SCHEMES + FLOAT_SCHEMES)
def test_each_kind_is_within_a_step(scheme, tmp_path):
    errors = {}
    for kind in ALL_KINDS:
        keras.utils.set_random_seed(0)
        errors[kind] = check(kind, scheme, tmp_path) or 0
    allowed = EXCEPTIONS.get(scheme, {})
    assert {kind: error for kind, error in errors.items() if error > allowed.get(kind, 1)} == {}


@pytest.mark.parametrize(
    "kind",
    [
        "conv1d_causal",
        "conv2d_dilated",
        "conv3d",
        "depthwise2d",
        "transposed2d",
        "dense_rank3",
        "einsum",
        "batch_norm",
        "average_pool2d",
        "concatenate",
        "softmax",
        "sigmoid",
        "tanh",
        "hard_sigmoid",
        "elu",
        "mish",
    ],
)
def test_what_the_converter_leaves_in_float_or_gets_wrong(kind, tmp_path):
    assert check(kind, "int8", tmp_path) <= 1


STEPS = {
    "conv": lambda x, _: L.Conv2D(4, 3, padding="same")(x),
    "depthwise": lambda x, _: L.DepthwiseConv2D(3, padding="same", activation="relu6")(x),
    "dense": lambda x, _: L.Dense(4, activation="hard_swish")(x),
    "batch_norm": lambda x, _: L.BatchNormalization()(x),
    "layer_norm": lambda x, _: L.LayerNormalization()(x),
    "relu": lambda x, _: L.ReLU()(x),
    "swish": lambda x, _: L.Activation("swish")(x),
    "softmax": lambda x, _: L.Softmax()(x),
    "max_pool": lambda x, _: L.MaxPooling2D(2, 1, "same")(x),
    "average_pool": lambda x, _: L.AveragePooling2D(2, 1, "same")(x),
    "add": lambda x, y: L.Add()([x, y]),
    "multiply": lambda x, y: x * y,
    "maximum": lambda x, y: L.Maximum()([x, y]),
    "concatenate": lambda x, y: L.Concatenate()([x, y])[..., 2:6],
}


@pytest.mark.slow
@settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 7)), min_size=3, max_size=8),
    st.sampled_from(["int8", "int8-symmetric", "w4a8"]),
)
def test_every_tensor_of_a_random_graph_is_within_a_step(tmp_path, steps, scheme):
    keras.utils.set_random_seed(0)
    tensors = [keras.Input((5, 5, 4))]
    for name, earlier in steps:
        tensors.append(STEPS[name](tensors[-1], tensors[earlier % len(tensors)]))
    model = zoo.randomize(keras.Model(tensors[0], tensors[-1]))
    x = np.random.default_rng(0).normal(size=(16, 5, 5, 4)).astype("float32")
    program, path = Program(checks.quantized(model, x, scheme), None, None), tmp_path / "m.tflite"
    trained = litert.write(program, path, Options())
    assert litert.audit(path, trained) == []
    errors = local_errors(program, litert, path, trained, [x])
    assert errors and max(error for _, error in errors) <= 1
