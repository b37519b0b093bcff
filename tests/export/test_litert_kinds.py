"""Each kind of layer alone, in the LiteRT interpreter."""

import keras
import pytest
import zoo

import keras_qdq as qdq

FLOAT_SCHEMES = ["weights-int8", "weights-int4", "dynamic-int8"]
ALL_KINDS = [*zoo.KINDS, *zoo.RECURRENT]


def has_kernel(kind):
    """A kind without one is the same under all schemes that differ only in their weights."""
    return any(weight.name.endswith("kernel") for weight in zoo.single(kind)[0].weights)


def check(kind, scheme, folder):
    keras.utils.set_random_seed(0)
    model, x = zoo.single(kind)
    q = qdq.quantize_model(model, scheme)
    q(x, training=True)
    report = qdq.export(q, folder / "m.tflite", verify=x)
    assert scheme in FLOAT_SCHEMES or report.float_ops == []
    assert report.first_mismatch is None or (scheme in FLOAT_SCHEMES and kind in zoo.RECURRENT)
    return report.max_error_steps


@pytest.mark.slow
@pytest.mark.parametrize("scheme", FLOAT_SCHEMES)
def test_each_kernel_with_float_activations_is_within_a_step(scheme, tmp_path):
    """test_exactness.py has every kind under the schemes with integer activations."""
    kinds = list(filter(has_kernel, ALL_KINDS))
    assert len(kinds) >= 43
    errors = {kind: check(kind, scheme, tmp_path) for kind in kinds}
    most = 0.01 if scheme.startswith("weights") else 1  # A dynamic input may round the other way.
    allowed = dict.fromkeys(["separable1d", "separable2d"], 2.1) if "dynamic" in scheme else {}
    assert {kind: error for kind, error in errors.items() if error > allowed.get(kind, most)} == {}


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
def test_a_kind_of_each_family_is_exact(kind, tmp_path):
    assert check(kind, "int8", tmp_path) == 0
