"""`compress` on trained models, against the files that one could make by hand.

make budgets ARGS="distilbert test.tsv dev.tsv"

Each result is scored on its file, with data that `compress` has not seen.
"""

import argparse
import runpy
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import fashion
import keras
import numpy as np
import post_training as pretrained
from latency import one_inference
from timing import interleaved_medians

import keras_qdq as qdq
from keras_qdq._schemes import NAMED_SCHEMES

_CLEARLY_BETTER = 0.9


class Task(NamedTuple):
    model: keras.Model
    seen: tuple[Any, np.ndarray]
    unseen: tuple[Any, np.ndarray]


def small_cnn(folder: Path) -> Task:
    data = fashion.load(folder)
    keras.utils.set_random_seed(0)
    fashion.train(keras, model := fashion.network(keras), data["train"], fashion.Recipe(3, 1e-2), 0)
    return Task(model, data["validation"], data["test"])


def _on_photos(model: keras.Model, images: np.ndarray) -> Task:
    """There is one photograph for each class, in class order."""
    labels = np.arange(len(images))
    return Task(model, (images[::2], labels[::2]), (images[1::2], labels[1::2]))


def resnet(photos: Path) -> Task:
    return _on_photos(pretrained.load_resnet(), pretrained.load_photos(photos))


def vit(photos: Path) -> Task:
    return _on_photos(pretrained.load_vit(), pretrained.load_photos_for_vit(photos))


def distilbert(*files: Path) -> Task:
    tokenize = pretrained.tokenizer_of(pretrained.DISTILBERT)
    splits = [(tokenize(texts), labels) for texts, labels in map(pretrained.read_sentences, files)]
    return Task(pretrained.load_sentiment_model(pretrained.DISTILBERT), *splits)


def first(task: Task, count: int) -> Any:
    return keras.tree.map_structure(lambda x: x[:count], task.seen[0])


def by_hand(task: Task, best: Any, minimize: str, folder: Path) -> dict[str, float]:
    """Returns the cost of each named scheme's file, as a multiple of that of the result."""
    paths = {"result": qdq.export(best.model, folder / "result.tflite", batch_size=1).path}
    for scheme in NAMED_SCHEMES.keys() - {"w4a4"}:  # LiteRT has no activations of 4 bits.
        q = qdq.quantize_model(task.model, scheme, target="litert")
        qdq.calibrate(q, first(task, 2), verbose=False)
        paths[scheme] = folder / f"{scheme}.tflite"
        qdq.export(q, paths[scheme], max_error=np.inf, batch_size=1)
    costs: dict[str, float] = {name: path.stat().st_size for name, path in paths.items()}
    if minimize == "latency":
        sample = x if isinstance(x := first(task, 1), dict) else {"": x}
        runs = {name: one_inference(path, sample) for name, path in paths.items()}
        costs = interleaved_medians(runs, seconds=5, burst=2)
    return {name: costs[name] / costs["result"] for name in sorted(costs, key=costs.__getitem__)}


def in_litert(task: Task, **options: Any) -> None:
    with pretrained.timed("compress"):
        print(best := qdq.compress(task.model, task.seen, target="litert", **options))
    x, labels = task.unseen
    pretrained.show_scores("float", expected := task.model.predict(x, verbose=0), expected, labels)
    pretrained.show_scores("result", pretrained.predict_with_file(best.model, x), expected, labels)
    warnings.filterwarnings("ignore", "Rounding ruins")  # The scores show that.
    with tempfile.TemporaryDirectory() as folder:
        costs = by_hand(task, best, options["minimize"], Path(folder))
    print(", ".join(f"{name}: {cost:.2f}" for name, cost in costs.items()), flush=True)
    for scheme in (name for name, cost in costs.items() if cost < _CLEARLY_BETTER):
        q = qdq.quantize_model(task.model, scheme, target="litert")
        qdq.optimize_weights(q, first(task, 128), verbose=False)
        pretrained.show_scores(scheme, pretrained.predict_with_file(q, x), expected, labels)


def on_a_board(task: Task, **options: Any) -> None:
    run = runpy.run_path(str(Path(__file__).parents[1] / "examples/board/emulator.py"))["run"]
    with pretrained.timed("compress"):
        print(best := qdq.compress(task.model, task.seen, target="c", **options))
    x, labels = task.unseen
    pretrained.show_scores("float", expected := task.model.predict(x, verbose=0), expected, labels)
    with tempfile.TemporaryDirectory() as folder:
        board = run(qdq.export(best.model, Path(folder, "net.c")), [x])
    pretrained.show_scores("on the board", board.outputs[0], expected, labels)
    print(f"{board.flash_bytes:,} bytes of flash, {board.ram_bytes:,} of RAM,", end=" ")
    print(f"and {board.instructions:,} instructions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = {make.__name__: make for make in (small_cnn, resnet, distilbert, vit)}
    parser.add_argument("model", choices=tasks)
    parser.add_argument("data", type=Path, nargs="+", help="see docs/measurements.md")
    parser.add_argument("--minimize", choices=["latency", "size"], default="latency")
    parser.add_argument("--max-drop", type=float, default=0.01)
    parser.add_argument("--flash", type=int, help="with --ram, for plain C on an emulated board")
    parser.add_argument("--ram", type=int)
    given = vars(parser.parse_args())
    task = tasks[given.pop("model")](*given.pop("data"))
    (on_a_board if given["ram"] else in_litert)(task, **given)
