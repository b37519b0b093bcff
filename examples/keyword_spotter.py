"""Trains a GRU on spoken digits, and streams it through TFLite Micro, 20 ms at a time.

python examples/keyword_spotter.py RECORDINGS [--board m4]

RECORDINGS is that folder of the Free Spoken Digit Dataset, by Zohar Jackson and its contributors
(CC BY-SA 4.0): github.com/Jakobovski/free-spoken-digit-dataset. This needs the extra `micro`.
With `--board`, the model also streams as plain C on an emulated Cortex-M, by examples/board/run.
"""

import argparse
import runpy
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tflite_micro.python.tflite_micro import runtime

import keras_qdq as qdq

RATE, WINDOW, HOP, BANDS, BATCH = 8000, 320, 160, 20, 32
Split = tuple[np.ndarray, np.ndarray]


def log_mel(path: Path) -> np.ndarray:
    """49 frames, for the second that ends with the word."""
    sound = np.ravel(tf.audio.decode_wav(path.read_bytes()).audio)[:RATE]
    sound = np.pad(sound / np.abs(sound).max(), (RATE - len(sound), 0))
    spectrum = tf.abs(tf.signal.stft(sound, WINDOW, HOP))
    bands = tf.signal.linear_to_mel_weight_matrix(BANDS, spectrum.shape[-1], RATE)
    return np.log(spectrum @ bands + 0.05) / 2


def load(folder: Path) -> tuple[Split, Split]:
    """The training and the test set. A file is named `digit_speaker_number.wav`."""
    if not (paths := sorted(folder.glob("*_*_*.wav"))):
        raise SystemExit(f"{folder} has no recordings. Pass the data set's folder `recordings`.")
    x, y = np.stack(list(map(log_mel, paths))), np.array([int(path.name[0]) for path in paths])
    is_test = np.array([int(path.stem.rpartition("_")[2]) < 5 for path in paths])
    return (x[~is_test], y[~is_test]), (x[is_test], y[is_test])


def network(recurrent: keras.Layer) -> keras.Model:
    head = keras.layers.Dense(10, "softmax", name="digit")
    return keras.Sequential([keras.Input((49, BANDS), name="frame"), recurrent, head])


def train(model: keras.Model, data: Split, epochs: int, rate: float) -> None:
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * len(data[0]) // BATCH + 1)
    model.compile(keras.optimizers.Adam(schedule, clipnorm=1), "sparse_categorical_crossentropy")
    model.fit(*data, batch_size=BATCH, epochs=epochs, verbose=0)


def listen(micro: runtime.Interpreter, report: qdq.ExportReport, frames: np.ndarray) -> int:
    """What firmware does: it gives the file a frame and the states, and keeps the new states."""
    states = [state.initial.copy() for state in report.states]
    for frame in frames:
        for number, x in enumerate([report.inputs[0].encode(frame[None, None]), *states]):
            micro.set_input(x, number)
        micro.invoke()
        scores, *states = (micro.get_output(number) for number in range(len(report.outputs)))
    return int(scores.argmax())


def listen_on_board(q: keras.Model, test: Split, core: str) -> None:
    """The firmware resets the state before each recording, and then runs one frame at a time."""
    run = runpy.run_path(str(Path(__file__).with_name("board") / "emulator.py"))["run"]
    qdq.set_target(q, "c")
    report, (count, length, _) = qdq.export(q, "spotter.c", streaming=True), test[0].shape
    board = run(report, [test[0].reshape(-1, 1, BANDS)], core, steps=length)
    scores = board.outputs[0].reshape(count, length, -1)[:, -1]
    print(f"accuracy on {core}:    {np.mean(scores.argmax(1) == test[1]):.2%}")
    print(f"{np.sum(scores != q.predict(test[0], verbose=0))} outputs differ from predict")
    print(f"{board.flash_bytes:,} bytes of flash, {board.ram_bytes:,} of RAM")
    print(f"{board.instructions:,} instructions for each frame")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--board", choices=("m0", "m4", "m55"))
    options = parser.parse_args()
    training, (x_test, y_test) = load(options.recordings)

    keras.utils.set_random_seed(0)
    model = network(keras.layers.GRU(64, name="gru"))
    train(model, training, options.epochs, rate=5e-3)
    print(f"float accuracy:    {np.mean(model.predict(x_test, verbose=0).argmax(1) == y_test):.2%}")

    q = qdq.quantize_model(model, target="micro")
    train(q, training, options.epochs // 3 + 1, rate=1e-3)
    report = qdq.export(q, "digits.tflite", streaming=True, verify=x_test)
    qdq.export(q, "digits.cc", streaming=True, verify=x_test[:1])

    micro = runtime.Interpreter.from_file(report.path, arena_size=report.arena_bytes)
    heard = [listen(micro, report, frames) for frames in x_test]
    print(f"streamed accuracy: {np.mean(heard == y_test):.2%}")
    print(report)
    if options.board:
        listen_on_board(q, (x_test, y_test), options.board)


if __name__ == "__main__":
    main()
