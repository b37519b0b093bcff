"""Float, post-training and QAT accuracy of a small MobileNet on Fashion-MNIST.

    python benchmarks/accuracy.py --tfmot-python tfmot-env/bin/python

Every model is kept in `--cache`, so an interrupted run goes on where it stopped. Delete that
folder after changing a recipe or the library. To tune anything, use `--split validation`.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import io
import json
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import fashion
import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import keras_qdq as qdq

Predict = Callable[[np.ndarray], np.ndarray]

PRETRAINING = fashion.Recipe(epochs=8, learning_rate=1e-2)
FINE_TUNING = fashion.Recipe(epochs=2, learning_rate=2e-3)
BRISK = dataclasses.replace(FINE_TUNING, learning_rate=PRETRAINING.learning_rate)
TEMPERATURE = 4.0
FREEZE_AT = 0.8
METHODS = ("minmax", "percentile", "mse", "entropy")
FIRST_AND_LAST_AT_8_BITS = [qdq.Rule("stem", "int8"), qdq.Rule("head*", "int8")]


def low_bit(num_bits: int) -> qdq.Scheme:
    weights = qdq.QuantSpec(num_bits, symmetric=True, per_channel=True, learn_range=True)
    return qdq.Scheme(weights, qdq.QuantSpec(num_bits, learn_range=True))


SCHEMES = {"int8": "int8", "w4a8": "w4a8", "w4a4": "w4a4", "w3a3": low_bit(3), "w2a2": low_bit(2)}
IN_LITERT = ("int8", "w4a8")  # The others run as plain C.


class Training(NamedTuple):
    title: str
    recipe: fashion.Recipe
    distills: bool = False
    pins: bool = False


TRAININGS = {
    "trained": Training("Fine-tuning", FINE_TUNING),
    "brisk": Training("+ the learning rate of float training", BRISK),
    "distilled": Training("+ distillation, with no labels", BRISK, distills=True),
    "pinned": Training("+ `FreezeOscillations`", BRISK, distills=True, pins=True),
    "long": Training("+ as many epochs as float training", PRETRAINING, distills=True, pins=True),
}
"""Each adds to the one before it. Schemes with 8-bit activations need only the first."""


@dataclasses.dataclass
class Trial:
    """Makes the models of one seed. All start from one float model and see the same batches.

    Each public method writes one model to the path that it is given.
    """

    options: argparse.Namespace
    data: dict[str, fashion.Split]
    seed: int

    def pretrain(self, path: Path) -> None:
        keras.utils.set_random_seed(self.seed)
        model = fashion.network(keras)
        fashion.train(keras, model, self.data["train"], PRETRAINING, self.seed)
        np.savez(path, *model.get_weights())

    def fine_tune(self, path: Path, training: str = "trained") -> None:
        """Always on the labels, since it has nothing to learn from itself."""
        self._fit(model := self._float_model(), TRAININGS[training]._replace(distills=False))
        np.savez(path, *model.get_weights())

    def calibrate(self, path: Path, scheme: str) -> None:
        """With the method that does best on the validation split."""
        q = self._quantized(scheme)

        def validate(method: str) -> float:
            qdq.calibrate(q, self._samples(), method=method, verbose=False)
            accuracy = score(q.predict_on_batch, self.data["validation"])
            print(f"  {method}: {accuracy:.2f} on validation", file=sys.stderr)
            return accuracy

        qdq.calibrate(q, self._samples(), method=max(METHODS, key=validate), verbose=False)
        export(q, path)

    def optimize(self, path: Path, scheme: str) -> None:
        q, samples = self._quantized(scheme), self._samples()
        qdq.optimize_weights(q, samples, samples=len(samples), verbose=False)
        export(q, path)

    def train(self, path: Path, scheme: str, training: str) -> None:
        q, how = self._quantized(scheme), TRAININGS[training]
        qdq.calibrate(q, self._samples(), method="mse", verbose=False)
        late = int(FREEZE_AT * how.recipe.steps(self.data["train"]))
        freezes = qdq.callbacks.FreezeRanges, qdq.callbacks.FreezeBatchNorm
        pinning = [qdq.callbacks.FreezeOscillations()] if how.pins else []
        self._fit(q, how, [*(freeze(after_steps=late) for freeze in freezes), *pinning])
        export(q, path)

    def convert(self, path: Path) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            path.write_bytes(fashion.convert(self._float_model(), self._samples()))

    def train_with_tfmot(self, path: Path) -> None:
        job = {
            "data": str(self.options.data),
            "weights": str(cached(self, "float.npz", Trial.pretrain)),
            "target": str(path),
            "recipe": dataclasses.asdict(FINE_TUNING),
            "seed": self.seed + 1,
        }
        script = Path(__file__).with_name("accuracy_tfmot.py")
        subprocess.run([self.options.tfmot_python, script, json.dumps(job)], check=True)

    def _samples(self) -> np.ndarray:
        return self.data["train"][0][: fashion.CALIBRATION_SIZE]

    def _float_model(self) -> keras.Model:
        return fashion.load_network(keras, cached(self, "float.npz", Trial.pretrain))

    def _quantized(self, scheme: str) -> keras.Model:
        rules = FIRST_AND_LAST_AT_8_BITS
        return qdq.quantize_model(self._float_model(), SCHEMES[scheme], rules=rules)

    def _fit(self, model: keras.Model, how: Training, callbacks: Sequence[object] = ()) -> None:
        if how.distills:
            loss = keras.distillation.LogitsDistillation(TEMPERATURE)
            teacher = self._float_model()
            model = keras.distillation.Distiller(teacher, model, loss, student_loss_weight=0.0)
        fashion.train(keras, model, self.data["train"], how.recipe, self.seed + 1, callbacks)


def cached(trial: Trial, name: str, make: Callable[..., None], *args: str) -> Path:
    path = trial.options.cache / f"seed{trial.seed}" / name
    if not path.exists():
        print(f"Seed {trial.seed}: making {name}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(trial, path, *args)
    return path


def export(q: keras.Model, path: Path) -> None:
    """A model for plain C is kept as it is, so that `predict` can be checked beside its source."""
    if path.suffix == ".tflite":
        qdq.export(q, path)
    else:
        q.save(path)


def load(path: Path) -> Predict:
    if path.suffix == ".npz":
        return fashion.load_network(keras, path).predict_on_batch
    return load_litert(path) if path.suffix == ".tflite" else load_c(path)


def load_c(path: Path) -> Predict:
    """Exports the model as plain C, and runs that. Each output must equal that of `predict`."""
    qdq.set_target(q := keras.saving.load_model(path), "c")
    # Under 8 bits, calibration alone may well ruin the model, and the table is to show that.
    report = qdq.export(q, path.with_suffix(".c"), max_error=np.inf)
    library, (source,), (target,) = path.with_suffix(".so"), report.inputs, report.outputs
    subprocess.run(["cc", "-O3", "-shared", "-fPIC", report.path, "-o", library], check=True)
    run = ctypes.CDLL(str(library.resolve()))[f"{path.stem.replace('-', '_')}_run"]
    arena = np.zeros(report.arena_bytes, np.uint8)

    def predict(images: np.ndarray) -> np.ndarray:
        scores = np.zeros((len(images), 10), np.int8)
        for x, y in zip(source.encode(images), scores, strict=True):
            run(arena.ctypes, x.ctypes, y.ctypes)
        np.testing.assert_array_equal(target.decode(scores), q.predict_on_batch(images))
        return scores

    return predict


def load_litert(path: Path) -> Predict:
    """Runs a fully integer file, one image at a time."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (target,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = source["quantization"]

    def predict_one(image: np.ndarray) -> np.ndarray:
        integers = np.clip(np.rint(image / np.float32(scale)) + zero_point, -128, 127)
        interpreter.set_tensor(source["index"], integers[None].astype(np.int8))
        interpreter.invoke()
        return interpreter.get_tensor(target["index"])[0]

    return lambda images: np.stack([predict_one(image) for image in images])


def score(predict: Predict, split: fashion.Split) -> float:
    """Top-1 accuracy in percent."""
    images, labels = split
    logits = np.concatenate([predict(batch) for batch in np.split(images, len(images) // 200)])
    return float(100 * np.mean(logits.argmax(axis=1) == labels))


def summary(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}"


def print_table(columns: list[str], rows: dict[str, list[list[float]]]) -> None:
    if rows:
        print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(summary(values) if values else '' for values in cells)} |")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of the four .gz files (default: where Debian's package puts them)",
    )
    add("--cache", type=Path, default="out/accuracy", help="default: %(default)s")
    add("--tfmot-python", metavar="PATH", help="an interpreter with tfmot and tf_keras")
    add("--split", choices=("test", "validation"), default="test")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--schemes", choices=SCHEMES, nargs="*", default=list(SCHEMES))
    options = parser.parse_args()
    if not (options.data / "train-images-idx3-ubyte.gz").is_file():
        parser.error("no Fashion-MNIST: run `apt install dataset-fashion-mnist`, or pass --data")
    return options


def main() -> None:
    options = parse_options()
    warnings.filterwarnings("ignore", "Rounding ruins")  # It does, at 2 bits before training.
    data = fashion.load(options.data)
    trials = [Trial(options, data, seed) for seed in options.seeds]

    def results(name: str, make: Callable[..., None], *args: str) -> list[float]:
        paths = [cached(trial, name, make, *args) for trial in trials]
        scores = [score(load(path), data[options.split]) for path in paths]
        print(name, *(f"{value:.2f}" for value in scores), file=sys.stderr)
        return scores

    before = results("float.npz", Trial.pretrain)
    after = results("float-tuned.npz", Trial.fine_tune)
    rows = {"float": [before, [], after]}
    ladder = {}
    for scheme in options.schemes:
        suffix = ".tflite" if scheme in IN_LITERT else ".keras"
        names = list(TRAININGS)[: 1 if scheme in IN_LITERT else None]
        trained = [results(f"{scheme}-{name}{suffix}", Trial.train, scheme, name) for name in names]
        rows[scheme] = [
            results(f"{scheme}-calibrated{suffix}", Trial.calibrate, scheme),
            results(f"{scheme}-optimized{suffix}", Trial.optimize, scheme),
            trained[-1],
        ]
        if scheme not in IN_LITERT:
            ladder[scheme] = trained
    rows["int8, TensorFlow's converter"] = [results("converter.tflite", Trial.convert), [], []]
    if options.tfmot_python:
        rows["int8, tfmot"] = [[], [], results("tfmot.tflite", Trial.train_with_tfmot)]
    if ladder:
        rows["float, trained as long"] = [
            [],
            [],
            results("float-long.npz", Trial.fine_tune, "long"),
        ]

    def loss(scores: list[float]) -> list[float]:
        return [] if scores is after else [a - b for a, b in zip(after, scores, strict=False)]

    print(f"Accuracy in % on the {options.split} split: mean ± deviation of seeds {options.seeds}")
    columns = ["Model", "`calibrate`", "`optimize_weights`", "After training", "Loss against float"]
    print_table(columns, {name: [*cells, loss(cells[-1])] for name, cells in rows.items()})
    steps = zip(TRAININGS.values(), *ladder.values(), strict=True)
    losses = {how.title: list(map(loss, cells)) for how, *cells in steps}
    print_table(["Loss against float", *ladder], losses if ladder else {})


if __name__ == "__main__":
    main()
