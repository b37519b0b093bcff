"""Random graphs in both runtimes, compared with training tensor by tensor."""

import checks
import keras
import numpy as np
import pytest
import zoo
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from keras import layers as L

from keras_qdq._export import litert, onnx
from keras_qdq._export.backend import Options
from keras_qdq._export.program import Program
from keras_qdq._export.verify import LayerComparison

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
@pytest.mark.parametrize("backend", [litert, onnx], ids=["litert", "onnx"])
@settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # Each shrinking step would be an export.
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 7)), min_size=3, max_size=8),
    st.sampled_from(["int8", "int8-symmetric", "w4a8"]),
)
def test_every_tensor_of_a_random_graph_is_within_a_step(backend, tmp_path, steps, scheme):
    keras.utils.set_random_seed(0)
    tensors = [keras.Input((5, 5, 4))]
    for name, earlier in steps:
        tensors.append(STEPS[name](tensors[-1], tensors[earlier % len(tensors)]))
    model = zoo.randomize(keras.Model(tensors[0], tensors[-1]))
    x = np.random.default_rng(0).normal(size=(16, 5, 5, 4)).astype("float32")
    program, path = Program(checks.quantized(model, x, scheme), None, None), tmp_path / "model"
    trained = backend.write(program, path, Options())
    assert backend.audit(path, trained) == []
    errors = LayerComparison(program, backend, path, trained, [x]).errors
    assert errors and max(error for _, error in errors) <= 1
