"""Models that the tests of ONNX and of SavedModel share, each with its data."""

import collections
import dataclasses

import keras
import numpy as np
import onnx
import onnxruntime
import zoo
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._export import pipeline
from keras_qdq._graph.rewriting import rewrite, rule


def normal(*shape):
    return np.random.default_rng(1).normal(0.3, 1, shape).astype("float32")


def quantized(model, x, scheme="int8", **options):
    """With ranges from one training pass, which is quicker than `calibrate`."""
    q = qdq.quantize_model(model, scheme, **options)
    q(x, training=True)
    return q


def optimized_ops(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    return collections.Counter(node.op_type for node in nodes)


def stack(shape, *layers):
    """In the data, an axis of unknown size has 7 entries."""
    inputs = keras.Input(shape, name="x")
    model = zoo.randomize(keras.Model(inputs, zoo.chain(*layers)(inputs)))
    return model, normal(32, *(size or 7 for size in shape))


def convnet():
    return zoo.randomize(zoo.convnet()), normal(64, 8, 8, 1)


def mobilenet():
    """Inverted residuals, with explicit padding before the stride as in keras.applications."""
    inputs = keras.Input((16, 16, 3), name="image")
    x = zoo.conv_bn(inputs, L.Conv2D(8, 3, padding="same", use_bias=False))
    for stride in (2, 1):
        y = zoo.conv_bn(x, L.Conv2D(16, 1, use_bias=False))
        y = L.ZeroPadding2D(((0, 1), (0, 1)))(y) if stride == 2 else y
        y = zoo.conv_bn(y, L.DepthwiseConv2D(3, stride, "valid" if stride == 2 else "same"))
        y = zoo.conv_bn(y, L.Conv2D(8, 1, use_bias=False), activation=False)
        x = y if stride == 2 else L.Add()([x, y])
    logits = L.Dense(10, name="logits")(L.GlobalAveragePooling2D()(x))
    return zoo.randomize(keras.Model(inputs, logits)), normal(32, 16, 16, 3)


def transformer():
    """One causal block over any number of token ids, of which 0 is padding."""
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = L.Embedding(20, 8, mask_zero=True)(ids)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = x + L.Dense(8)(L.Dense(16, activation="gelu")(x))
    model = zoo.randomize(keras.Model(ids, L.Dense(5, name="logits")(x)))
    tokens = np.random.default_rng(2).integers(1, 20, (32, 6)).astype("int32")
    tokens[::2, 4:] = 0
    return model, tokens


def two_heads():
    """Takes `left` and `right`, and returns `sum` and `score`."""
    inputs = {name: keras.Input((4,), name=name) for name in ("left", "right")}
    total = L.Add()([L.Dense(3)(x) for x in inputs.values()])
    model = zoo.randomize(keras.Model(inputs, {"sum": total, "score": L.Dense(1)(total)}))
    return model, {"left": normal(16, 4), "right": normal(16, 4)[::-1] * 2}


def damage(monkeypatch, layer, change):
    """Makes the writers get a graph in which `change` has been applied to one layer's kernel."""

    @rule("dense", "conv", "dequantize", "cast")
    def change_kernel(b, node):
        if node.origin.layer != layer or "is_damaged" in node.attrs:
            return None
        inputs = [
            (x.node.attrs.get("role") == "kernel" and replace_data(x.node)) or x
            for x in node.inputs
        ]
        return b.node(node.op, inputs, node.types, node.attrs | {"is_damaged": True})

    def replace_data(node):
        data = change(node.attrs["data"])
        return dataclasses.replace(node, attrs=node.attrs | {"data": data}).output

    def damaged(graph, target, lower=pipeline.lower):
        return rewrite(lower(graph, target), [change_kernel])

    monkeypatch.setattr(pipeline, "lower", damaged)
