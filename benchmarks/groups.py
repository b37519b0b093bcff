"""What groups cost in training, against one range per channel: on the kernels of a GPT-2 block."""

import dataclasses
import functools

import keras
import numpy as np
from timing import interleaved_medians

import keras_qdq as qdq

TOKENS, WIDTH = 256, 768


def main() -> None:
    layers = [keras.layers.Dense(4 * WIDTH, "relu"), keras.layers.Dense(WIDTH)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    for learn_range in (False, True):
        channels = qdq.QuantSpec(4, symmetric=True, per_channel=True, learn_range=learn_range)
        specs = {"channels": channels, "groups": dataclasses.replace(channels, group_size=32)}
        forms = {name: qdq.quantize_model(model, qdq.Scheme(spec)) for name, spec in specs.items()}
        for q in forms.values():
            q.compile(keras.optimizers.Adam(1e-5), "mse", jit_compile=False)
        for method, rows in (("train_on_batch", TOKENS), ("predict_on_batch", 1)):
            x = np.random.default_rng(0).normal(size=(rows, WIDTH)).astype("float32")
            args = (x, x) if method == "train_on_batch" else (x,)
            rivals = {n: functools.partial(getattr(q, method), *args) for n, q in forms.items()}
            times = interleaved_medians(rivals, seconds=5)
            ratio = times["groups"] / times["channels"]
            print(
                f"{learn_range=}, {method} of {rows}: {times['groups'] * 1e3:.1f} ms, {ratio:.2f}"
            )


if __name__ == "__main__":
    main()
