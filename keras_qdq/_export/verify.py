"""Running the written file beside the model, and finding where they part."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import Backend
from keras_qdq._export.program import Grid, Grids, Program
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._probe import Probe

_FLOAT_STEPS = 255


@dataclasses.dataclass
class _Tally:
    samples: int = 0
    values: int = 0
    differing: int = 0
    answers: int = 0
    agreeing: int = 0
    worst_error: float = -1.0
    worst_batch: list[np.ndarray] = dataclasses.field(default_factory=list)

    def add(self, inputs: list[np.ndarray], ours: Any, theirs: Any, step: float | None) -> None:
        errors = _errors_in_steps(ours, theirs.reshape(ours.shape), step)
        self.values += errors.size
        self.differing += int(np.sum(errors >= 0.5))
        if (worst := float(errors.max(initial=0))) > self.worst_error:
            self.worst_error, self.worst_batch = worst, inputs
        if ours.ndim > 1:
            agree = ours.argmax(-1) == theirs.reshape(ours.shape).argmax(-1)
            self.answers += agree.size
            self.agreeing += int(agree.sum())


def verify(
    program: Program, backend: Backend, path: Path, trained: dict[str, Grid], batches: Iterable[Any]
) -> dict[str, Any]:
    """The fields of an `ExportReport` that need data. Holds one batch at a time."""
    runner, steps, tally = backend.load(path, program), program.output_steps(), _Tally()
    simulate = tf.function(lambda x: program(None, x), autograph=False, reduce_retracing=True)
    for batch in batches:
        inputs = [
            np.asarray(x, spec.dtype.as_numpy_dtype)
            for x, spec in zip(keras.tree.flatten(batch), program.input_specs, strict=True)
        ]
        for part, count in _in_parts(inputs, program.input_specs[0].shape[0]):
            tally.samples += count
            for ours, theirs, step in zip(simulate(part), runner(part), steps, strict=True):
                kept = slice(None) if count == len(part[0]) else slice(count)
                tally.add(part, np.atleast_1d(ours)[kept], np.atleast_1d(theirs)[kept], step)
    mismatch = None
    if tally.worst_error > 1:
        errors = local_errors(program, backend, path, trained, tally.worst_batch)
        mismatch = next((grid.layer for grid, error in errors if error > _allowance(grid)), None)
    return {
        "samples": tally.samples,
        "top1_agreement": tally.agreeing / tally.answers if tally.answers else 1.0,
        "max_error_steps": tally.worst_error,
        "mismatch_fraction": tally.differing / max(tally.values, 1),
        "first_mismatch": mismatch,
    }


def local_errors(
    program: Program, backend: Backend, path: Path, trained: dict[str, Grid], inputs: Any
) -> list[tuple[Grid, float]]:
    """How many steps each activation is off, when its layer is fed the runtime's own inputs.

    In a deep network one value that rounds the other way moves many after it. That is harmless,
    and this comparison does not see it.
    """
    names = [name for name, grid in trained.items() if name == grid.name and ":output" in name]
    if (runner := backend.load_activations(path, program, names)) is None:
        return []
    probe = _Teacher(program, dict(zip(names, runner(inputs), strict=True)))
    program(probe, [tf.constant(x) for x in inputs])
    return probe.errors


class _Teacher(Probe):
    """Compares each activation with the runtime's, and then goes on with the runtime's."""

    def __init__(self, program: Program, theirs: dict[str, np.ndarray]) -> None:
        self.errors: list[tuple[Grid, float]] = []
        self._grids = Grids(program)
        self._theirs = theirs

    def activation(self, quantizer: FakeQuant, x: tf.Tensor) -> tf.Tensor:
        grid, ours = self._grids.of_activation(quantizer), quantizer.snap(x)
        if grid.name not in self._theirs:
            return ours
        theirs = self._theirs[grid.name].reshape(ours.shape)
        errors = _errors_in_steps(np.asarray(ours), theirs, float(grid.scale))
        self.errors.append((grid, float(errors.max(initial=0))))
        return tf.constant(theirs, ours.dtype)


def _allowance(grid: Grid) -> float:
    """One step, or for 16 bits the few that a runtime's own sigmoid, tanh and softmax take."""
    return 1 if grid.num_bits <= 8 else 32


def _errors_in_steps(ours: np.ndarray, theirs: np.ndarray, step: float | None) -> np.ndarray:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    difference = np.where(same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf))
    if step:
        return np.round(difference / step)
    finite = ours[np.isfinite(ours)]
    span = finite.max(initial=0) - finite.min(initial=0)
    return difference / (span / _FLOAT_STEPS or 1)


def _in_parts(inputs: list[np.ndarray], size: int | None) -> Iterable[tuple[list[np.ndarray], int]]:
    """The batch in parts of a fixed size, the last one filled up, each with its real length."""
    total = len(inputs[0])
    for start in range(0, total, size or total):
        rows = np.minimum(np.arange(start, start + (size or total)), total - 1)
        yield [x[rows] for x in inputs], min(len(rows), total - start)
