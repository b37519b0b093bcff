"""Integer GRU and LSTM on spoken digits, beside float and TensorFlow's converter; and their speed.

python benchmarks/spoken_digits.py [RECORDINGS]

RECORDINGS is as for examples/keyword_spotter.py. With it, this measures accuracy and
files; without it, speed.
"""

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
import runpy
import tempfile
from pathlib import Path
from typing import Any

import fashion
import keras
import numpy as np
import tensorflow as tf
from mlperf_tiny import run_in_micro
from timing import interleaved_medians

import keras_qdq as qdq
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro.running import arena_bytes

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/keyword_spotter.py"))
network, train = EXAMPLE["network"], EXAMPLE["train"]
KINDS, SEEDS, UNITS, EPOCHS, TUNING_EPOCHS = ("GRU", "LSTM"), (0, 1, 2), 64, 20, 8


def converted(kind: str, weights: Any, x: np.ndarray, *, unroll: bool) -> bytes:
    """For a batch of one, since TFLite Micro can't make the initial state of any other."""
    model = network(getattr(keras.layers, kind)(UNITS, unroll=unroll))
    model.set_weights(weights)
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, input_signature=[tf.TensorSpec((1, *x.shape[1:]))], verbose=False)
        return fashion.convert(Path(folder), x[:: len(x) // 500])


def converted_apart(*args: Any, unroll: bool) -> bytes | None:
    """In a process of its own. None if the converter takes that down."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(converted, *args, unroll=unroll).result()
        except concurrent.futures.BrokenExecutor:
            return None


def trial(kind: str, seed: int, data: Any, test: Any, folder: Path) -> dict[str, Any]:
    """For each row, its accuracy and the facts of its file."""

    def accuracy(scores: np.ndarray) -> float:
        return 100 * float(np.mean(scores.argmax(1) == test[1]))

    keras.utils.set_random_seed(seed)
    model = network(getattr(keras.layers, kind)(UNITS))
    train(model, data, EPOCHS, rate=5e-3)
    q, calibrated = (qdq.quantize_model(model, target="micro") for _ in range(2))
    for tuned in (model, q):
        keras.utils.set_random_seed(seed)
        train(tuned, data, TUNING_EPOCHS, rate=1e-3)
    qdq.copy_weights(model, calibrated)
    qdq.calibrate(calibrated, data[0][:: len(data[0]) // 500], verbose=False)
    rows = {"float": (accuracy(model.predict(test[0], verbose=0)),)}
    rows["calibrated"] = (accuracy(calibrated.predict(test[0], verbose=0)),)
    for name, streaming in (("QAT, one step", True), ("QAT, whole sequence", False)):
        report = qdq.export(q, folder / "q.tflite", streaming=streaming, verify=test[0])
        assert report.mismatch_fraction == 0  # So `predict` has the file's accuracy.
        facts = len(report.float_ops), report.size_bytes, report.arena_bytes
        rows[name] = (accuracy(q.predict(test[0], verbose=0)), *facts)
    for name, unroll in (("converter, `unroll=True`", True), ("converter", False)):
        rows[name] = ()
        if content := converted_apart(kind, model.get_weights(), data[0], unroll=unroll):
            facts = len(File.read(content).float_ops()), len(content), arena_bytes(content)
            rows[name] = (accuracy(run_in_micro(content, test[0])), *facts)
    return rows


def compare(recordings: Path, folder: Path) -> None:
    data, test = EXAMPLE["load"](recordings)
    print(
        "| Layer | Model | Accuracy | By seed | Float ops | File | Arena |\n|---|---|", "--:|" * 5
    )
    for kind in KINDS:
        runs = collections.defaultdict(list)
        for seed in SEEDS:
            for name, row in trial(kind, seed, data, test, folder).items():
                runs[name].append(row)
        for name, rows in runs.items():
            cells = ["crashes"]
            if all(rows):
                scores = [row[0] for row in rows]
                cells = [f"{np.mean(scores):.2f}%", ", ".join(f"{score:.1f}" for score in scores)]
                cells += [f"{fact:,}" for fact in rows[0][1:]]
            print("|", " | ".join([kind, name, *cells, *[""] * (5 - len(cells))]), "|", flush=True)


def speed() -> None:
    x, y = np.random.default_rng(0).normal(size=(32, 49, 20)).astype("float32"), np.arange(32) % 10
    print(
        "| Layer | Float step | QAT step | Float `predict` | Exact `predict` |\n|---|", "--:|" * 4
    )
    for kind in KINDS:
        models = {"float": (model := network(getattr(keras.layers, kind)(128)))}
        models["integer"] = qdq.quantize_model(model, target="micro")
        for each in models.values():
            each.compile("adam", "sparse_categorical_crossentropy")
        cells = []
        for method, args in (("train_on_batch", (x, y)), ("predict_on_batch", (x,))):
            runs = {n: functools.partial(getattr(m, method), *args) for n, m in models.items()}
            seconds = interleaved_medians(runs, seconds=8)
            ratio = seconds["integer"] / seconds["float"]
            cells += [f"{seconds['float'] * 1e3:.0f} ms", f"{ratio:.2f}"]
        print("|", " | ".join([kind, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="?")
    if (recordings := parser.parse_args().recordings) is None:
        return speed()
    with tempfile.TemporaryDirectory() as folder:
        compare(recordings, Path(folder))


if __name__ == "__main__":
    main()
