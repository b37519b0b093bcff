"""Random graphs in the real runtimes, inside and far outside of their ranges.

`python tests/export/test_random_graphs.py 0 2000` tries that many seeds, with `tests` on the path.
"""

import collections
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import zoo
from keras import layers as L
from keras import ops
from target_cases import differences, file_for, targeted

import keras_qdq as qdq

SCHEMES = ["int8", "int8", "int8-symmetric", "int8-per-tensor", "w4a8"]


def of_rank(x, name):
    return getattr(L, name.format(len(x.shape) - 2))


def positions(x):
    return list(range(1, len(x.shape) - 1))


def masked_mean(x, _):
    mean = L.GlobalAveragePooling1D(keepdims=True)(x, mask=x[..., 0] > 0)
    return x + mean


def convolution(x, pick):
    geometry = pick([{"strides": pick([1, 2, 4])}, {"dilation_rate": 2}])
    return of_rank(x, "Conv{}D")(pick([1, 3, 4]), pick([1, 2, 3]), padding="same", **geometry)(x)


def pooling(name):
    return lambda x, pick: of_rank(x, name)(pick([2, 3]), pick([1, 2, 4]), "same")(x)


def function(apply):
    return lambda x, _: apply(x)


# Each takes a tensor, and a function that picks one entry of a list.
ANY_RANK = {
    "dense": lambda x, pick: L.Dense(pick([1, 2, 4]), pick([None, "relu6", "hard_swish"]))(x),
    "activation": lambda x, pick: L.Activation(pick([*zoo.ACTIVATIONS, "log_softmax"]))(x),
    "function": lambda x, pick: pick([ops.arctan, ops.floor, ops.cbrt, lambda x: x**3])(x),
    "batch_norm": lambda x, _: L.BatchNormalization()(x),
    "layer_norm": lambda x, _: L.LayerNormalization()(L.Dense(4)(x)),
    "group_norm": lambda x, pick: L.GroupNormalization(pick([1, 2]))(L.Dense(4)(x)),
    "unit_norm": lambda x, pick: pick([L.UnitNormalization(), ops.rms_normalization])(x),
    "norm": function(lambda x: x * ops.norm(x, axis=1, keepdims=True)),
    "mean": lambda x, pick: x + ops.mean(x, pick([-1, 1, positions(x)]), keepdims=True),
    "spatial_softmax": function(lambda x: L.Softmax([1, -1])(x)),
    "logsumexp": function(lambda x: x + ops.logsumexp(x, -1, keepdims=True)),
    "glu": function(lambda x: ops.glu(L.Dense(4)(x))),
    "threshold": lambda x, pick: ops.where(x > pick([0.0, 0.1]), x, 0.5),
    "top_k": function(lambda x: ops.top_k(x, min(2, x.shape[-1]))[0]),
    "take": function(lambda x: ops.take_along_axis(x, ops.argmin(x, -1, keepdims=True), -1)),
    "one_hot": function(lambda x: x + ops.one_hot(ops.argmax(x, -1), x.shape[-1])),
    "roll": lambda x, pick: ops.roll(x, pick([1, -2]), 1),
    "diff": function(lambda x: ops.diff(ops.concatenate([ops.zeros_like(x[:, :1]), x], 1), 1, 1)),
}
RESIZING = {
    "conv": convolution,
    "transposed": lambda x, pick: of_rank(x, "Conv{}DTranspose")(2, pick([2, 3]), pick([1, 2]))(x),
    "adaptive": lambda x, pick: of_rank(
        x, pick(["AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D"])
    )([min(n or 2, 2) for n in x.shape[1:-1]])(x),
    "max_pool": pooling("MaxPooling{}D"),
    "average_pool": pooling("AveragePooling{}D"),
}
BY_RANK = {
    3: {
        "recurrence": lambda x, pick: pick([L.LSTM, L.GRU])(2, return_sequences=True)(x),
        "attention": function(lambda x: L.MultiHeadAttention(2, 2)(x, x)),
        "plain_attention": lambda x, pick: pick([L.Attention, L.AdditiveAttention])()([x, x]),
        "masked_mean": masked_mean,
    },
    4: {
        "depthwise": function(lambda x: L.DepthwiseConv2D(3, padding="same")(x)),
        "center_crop": lambda x, pick: L.CenterCrop(pick([1, 3]), 4)(x),
        "upsampling": lambda x, pick: L.UpSampling2D((pick([1, 3]), 2), None, "bilinear")(x),
        "resizing": lambda x, pick: L.Resizing(
            3, pick([1, 5]), pick(["bilinear", "nearest"]), True
        )(x),
    },
    5: {"each_frame": function(lambda x: L.TimeDistributed(L.Conv2D(2, 2, padding="same"))(x))},
}
WITH_FIXED_FRAMES = {
    "conv_lstm": lambda x, _: getattr(L, f"ConvLSTM{len(x.shape) - 3}D")(
        2, 2, padding="same", return_sequences=True
    )(x)
}
MERGES = {
    "add": ops.add,
    "multiply": ops.multiply,
    "maximum": ops.maximum,
    "concatenate": lambda x, y: L.Concatenate()([x, y])[..., 1 : 1 + x.shape[-1]],
    "larger": lambda x, y: ops.where(x > y, x, y),
}
CHANGE_SIZES = {*RESIZING, "upsampling", "resizing", "center_crop"}


def random_case(seed):
    """Returns a model, the names of its steps, a target and a scheme."""
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    target = pick(["micro", "litert", "onnxruntime"])
    sizes = [1, 4, 5] if target == "micro" else [1, 4, 5, None, None]
    inputs = keras.Input([*(pick(sizes) for _ in range(pick([1, 1, 2, 2, 3]))), pick([1, 3])])
    alike, names = [x := L.Dense(pick([1, 4]))(inputs)], []
    for _ in range(rng.integers(2, 6)):
        steps = ANY_RANK | RESIZING | BY_RANK[len(x.shape)]
        steps |= WITH_FIXED_FRAMES if len(x.shape) > 3 and None not in x.shape[2:] else {}
        partners = [y for y in alike[:-1] if y.shape == x.shape]
        is_merge = partners and rng.random() < 0.4
        names.append(name := pick(sorted(MERGES if is_merge else steps)))
        x = MERGES[name](x, pick(partners)) if is_merge else steps[name](x, pick)
        alike = [x] if name in CHANGE_SIZES else [*alike, x]
    scheme = pick(SCHEMES + ["w8a16"] * (target == "litert"))
    return zoo.randomize(keras.Model(inputs, x), seed), names, target, scheme


def try_seed(seed, folder):
    """Returns "exact", or else a refusal's message. Raises an AssertionError for a wrong result."""
    model, names, target, scheme = random_case(seed)
    rng = np.random.default_rng(seed)

    def data(count, free_size, spread):
        shape = [size or free_size for size in model.input_shape[1:]]
        return np.float32(rng.normal(0, spread, (count, *shape)))

    try:
        q = targeted(model, data(32, 6, 1), target, scheme)
        report = qdq.export(q, file_for(target, folder))
    except (ValueError, qdq.ExportError) as error:
        return f"{target} {scheme} {model.input_shape} {names}: {error}"
    for x in (data(4, rng.integers(1, 10), spread) for spread in (1, 30)):
        found = report.float_ops, differences(q, report, x, predict=q)
        assert found == ([], {}), (
            f"{target} {scheme} {x.shape} of {model.input_shape} {names}: {found}"
        )
    return "exact"


@pytest.mark.slow
@pytest.mark.filterwarnings("error:`predict` may differ")
@pytest.mark.parametrize("seed", [*range(24), 812])  # That one transposes a slice at a free size.
def test_every_output_is_equal(seed, tmp_path):
    assert try_seed(seed, tmp_path) == "exact"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        keras.backend.clear_session(free_memory=False)
        try:
            with tempfile.TemporaryDirectory() as folder:
                result = try_seed(seed, Path(folder))
            counts["exact" if result == "exact" else "refused"] += 1
        except Exception as error:
            result, counts["wrong"] = f"WRONG {error!r}", counts["wrong"] + 1
        if result != "exact":
            print(seed, " ".join(result.split())[:400], flush=True)
    print(dict(counts))
