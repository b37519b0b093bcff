"""Random graphs in the real runtimes."""

import checks
import keras
import pytest
import zoo
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from keras import layers as L
from target_cases import assert_exact, targeted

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


def graphs(count, schemes):
    steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 7))
    seeded = settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # Each shrinking step would be an export.
        suppress_health_check=[HealthCheck.function_scoped_fixture],
    )
    drawn = given(steps=st.lists(steps, min_size=3, max_size=8), scheme=st.sampled_from(schemes))
    return lambda test: pytest.mark.slow(seeded(drawn(test)))


def build(steps):
    keras.utils.set_random_seed(0)
    tensors = [keras.Input((5, 5, 4))]
    for name, earlier in steps:
        tensors.append(STEPS[name](tensors[-1], tensors[earlier % len(tensors)]))
    return zoo.randomize(keras.Model(tensors[0], tensors[-1])), checks.normal(16, 5, 5, 4)


@pytest.mark.parametrize("target", ["micro", "litert", "onnxruntime"])
@graphs(8, ["int8", "int8-symmetric", "int8-per-tensor", "w4a8"])
def test_every_output_is_equal(target, tmp_path, steps, scheme):
    model, x = build(steps)
    assert_exact(targeted(model, x, target, scheme), x, target, tmp_path)
