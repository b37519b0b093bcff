"""One contestant of `training.py`. It trains a step for each line that it reads.

Each has a process of its own, for an honest peak memory and because tfmot needs Keras 2.
"""

import gc
import json
import resource
import sys
import time
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf
from networks import NETWORKS


def with_stock_ops(keras: ModuleType, model: Any) -> Any:
    """TensorFlow's fake quantization on activations alone, with fixed ranges: a lower bound."""

    class StockFakeQuant(keras.Layer):
        def call(self, x: tf.Tensor) -> tf.Tensor:
            return tf.quantization.fake_quant_with_min_max_vars(x, -6.0, 6.0)

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        y = layer(*args, **kwargs)
        ends_kernel = isinstance(layer, keras.layers.ReLU | keras.layers.Add | keras.layers.Dense)
        return StockFakeQuant()(y) if ends_kernel and layer is not model.layers[-1] else y

    return keras.models.clone_model(model, call_function=call)


def main(network: str, variant: str) -> None:
    if variant in ("tfmot", "Keras 2 float"):
        import tf_keras as keras
    else:
        import keras
    model, batch_size = NETWORKS[network](keras)
    x = np.random.default_rng(0).normal(size=(batch_size, *model.input_shape[1:]))
    x, y = tf.constant(x, tf.float32), tf.range(batch_size) % 10
    if variant == "tfmot":
        import tensorflow_model_optimization as tfmot

        model = tfmot.quantization.keras.quantize_model(model)
    elif variant == "stock ops":
        model = with_stock_ops(keras, model)
    elif variant.startswith("keras_qdq"):
        import keras_qdq as qdq

        model = qdq.quantize_model(model)
    gc.collect()
    model.compile(keras.optimizers.SGD(1e-3), "sparse_categorical_crossentropy", jit_compile=False)
    model.make_train_function()
    batches = iter(tf.data.Dataset.from_tensors((x, y)).repeat())

    def step() -> None:
        model.train_function(batches)["loss"].numpy()

    start = time.perf_counter()
    step()
    first_step = time.perf_counter() - start
    if variant == "keras_qdq, frozen":
        qdq.freeze_ranges(model)
        qdq.freeze_batch_norm(model)
    while True:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # The parent is tiny.
        print(json.dumps({"first_step": first_step, "peak": peak}), flush=True)
        if not sys.stdin.readline():
            return
        step()


if __name__ == "__main__":
    main(*sys.argv[1:])
