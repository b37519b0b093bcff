"""How long `quantize_model` takes: on DenseNet121, on chains of layers, and with a target."""

import sys
import time

import keras
import networks

import keras_qdq as qdq

_ROUNDS = 12


def chain(length: int) -> keras.Model:
    inputs = x = keras.Input((8,))
    for _ in range(length // 4):
        y = keras.layers.ReLU()(keras.layers.BatchNormalization()(keras.layers.Dense(8)(x)))
        x = keras.layers.Add()([x, y])
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 3 * length)  # Keras needs this to build the source.
    model = keras.Model(inputs, x)
    sys.setrecursionlimit(limit)
    return model


def main() -> None:
    makers = {"DenseNet121": lambda: keras.applications.DenseNet121(weights=None)}
    makers |= {f"Chain of {n:,}": lambda n=n: chain(n) for n in (500, 1500, 5000)}
    print("| Model | Seconds | Milliseconds per layer |\n|---|--:|--:|")
    for name, make in makers.items():
        model = make()
        start = time.perf_counter()
        qdq.quantize_model(model)
        seconds = time.perf_counter() - start
        print(f"| {name} | {seconds:.1f} | {1e3 * seconds / len(model.layers):.1f} |", flush=True)


def with_a_target() -> None:
    models = {"Chain of 20": chain(20), "Transformer": networks.transformer(keras)[0]}
    models["MobileNetV2"] = keras.applications.MobileNetV2(weights=None)
    targets = ("micro", "litert", "onnxruntime")
    print(f"| Model | Seconds | {' | '.join(targets)} |\n|---|" + "--:|" * 4)
    for name, model in models.items():
        times = dict.fromkeys((None, *targets), 0.0)
        # These are means, since a median would leave out Python's rare, long garbage collections.
        for target in list(times) * _ROUNDS:
            start = time.perf_counter()
            qdq.quantize_model(model, target=target)
            times[target] += (time.perf_counter() - start) / _ROUNDS
        ratios = " | ".join(f"{times[target] / times[None]:.2f}" for target in targets)
        print(f"| {name} | {times[None]:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
    with_a_target()
