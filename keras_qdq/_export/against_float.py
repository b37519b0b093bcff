"""Compares a file with the float model, and refuses a model that quantization has ruined."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_qdq._diagnosis import verdict
from keras_qdq._diagnosis.errors import Gap, Noise, least_size, without_masked
from keras_qdq._diagnosis.findings import Diagnosis, adapted_quantizers, diagnose, listed
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._export.program import Output
from keras_qdq._export.result import ExportError
from keras_qdq._running import Sandbox

_MOST_SAMPLES_KEPT, _MOST_VALUES_KEPT = 128, 2**22
_FEWEST_LABELS = 16


@dataclasses.dataclass
class Share:
    """Counts the fraction of comparisons that are true."""

    holding: int = 0
    count: int = 0

    def add(self, holds: np.ndarray) -> None:
        self.holding += int(np.sum(holds))
        self.count += holds.size

    def value(self) -> float | None:
        return self.holding / self.count if self.count else None


def answers(y: np.ndarray, is_probability: bool) -> np.ndarray | None:
    """Returns the predicted classes for the output `y`, or None if it does not classify."""
    if y.dtype.kind != "f":
        return y
    if y.ndim > 1 and y.shape[-1] > 1:
        return y.argmax(-1)
    return y >= 0.5 if is_probability else None


def is_right(y: np.ndarray, labels: np.ndarray, is_probability: bool) -> np.ndarray | None:
    """Returns whether each prediction matches its label, or None if the labels are not classes.

    The labels may be in any form that Keras's losses take: class ids, one-hot or binary.
    """
    if labels.dtype.kind not in "fiub" or np.any(labels != np.round(labels)):
        return None
    is_binary = labels.size == y.size and np.isin(labels, (0, 1)).all()
    has_classes = y.dtype.kind == "f" and y.ndim > 1 and y.shape[-1] > 1
    if has_classes and is_binary and np.all(labels.reshape(y.shape).sum(-1) == 1):
        labels = labels.reshape(y.shape).argmax(-1)
    elif is_binary and y.dtype.kind == "f":
        return (y >= 0.5 if is_probability else y >= 0) == labels.reshape(y.shape)
    chosen = answers(y, is_probability)
    if chosen is None or chosen.size != labels.size:
        return None
    return chosen.ravel() == labels.ravel()


class FloatTally:
    """Accumulates the error against the float model over the batches of `verify`.

    For a later diagnosis, it keeps only the first few batches and the worst one.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._symbols = getattr(model, "outputs", None) or []
        self._model_noise: list[Noise] = []
        self._file_noise: list[Noise] = []
        self._agreement, self._accuracy, self._float_accuracy = Share(), Share(), Share()
        self._kept: list[tuple[Any, list[np.ndarray], list[np.ndarray]]] = []
        self._worst: tuple[float, Any] = (0.0, None)

    def add(
        self, inputs: Any, labels: Any, outputs: list[Output], *results: list[np.ndarray]
    ) -> None:
        """Adds a batch. `results` are the outputs of the float model, `predict` and the file."""
        if not self._file_noise:
            self._model_noise, self._file_noise = ([Noise() for _ in outputs] for _ in range(2))
        before = sum(noise.error for noise in self._model_noise)
        given = keras.tree.flatten(labels)
        for n, (exact, ours, theirs, output) in enumerate(zip(*results, outputs, strict=True)):
            # Data can decide a shape, as after a threshold.
            if not exact.shape == ours.shape == theirs.shape:
                continue
            counted = without_masked(self._symbols[n], exact) if self._symbols else exact
            self._model_noise[n].add(counted, ours)
            self._file_noise[n].add(counted, theirs)
            if (chosen := answers(exact, output.is_probability)) is not None:
                self._agreement.add(chosen == answers(theirs, output.is_probability))
            if len(given) == len(outputs) and given[n] is not None:
                for share, y in ((self._float_accuracy, exact), (self._accuracy, theirs)):
                    marks = is_right(y, np.asarray(given[n]), output.is_probability)
                    share.add(np.zeros(0) if marks is None else marks)
        samples = sum(len(exact[0]) for _, exact, _ in self._kept)
        values = sum(y.size for _, exact, _ in self._kept for y in exact)
        has_room = samples < _MOST_SAMPLES_KEPT and values < _MOST_VALUES_KEPT
        error = sum(noise.error for noise in self._model_noise) - before
        if not (has_room or error > self._worst[0]):
            return
        entry = keras.tree.map_structure(np.copy, inputs), results[0], results[1]
        if has_room:
            self._kept.append(entry)
        else:
            self._worst = error, entry

    def facts(self) -> dict[str, Any]:
        """Returns the fields of the `ExportReport` that compare the file with the float model."""
        return {
            "float_error": self._error(self._file_noise),
            "float_agreement": self._agreement.value(),
            "accuracy": self._accuracy.value(),
            "float_accuracy": self._float_accuracy.value(),
        }

    def _error(self, noises: list[Noise]) -> float:
        symbols = self._symbols or [None] * len(noises)
        return max(map(Noise.relative_error, noises, map(least_size, symbols)))

    def check(self, max_error: float | None, first_mismatch: str | None) -> None:
        """Raises if the model or the file is ruined, or is further from float than `max_error`."""
        batches, *outputs = zip(*self._kept, *filter(None, self._worst[1:]), strict=True)
        gap = Gap(self._model, *(list(map(list, zip(*side, strict=True))) for side in outputs))
        error = self._error(self._model_noise)
        limit = gap.limit if max_error is None else max_error
        if gap.drowned or any(gap.has_outliers):
            error = max(error, gap.worst_error(gap.rounded))
        ours, theirs = self._accuracy.value() or 0, self._float_accuracy.value() or 0
        is_wrong = self._accuracy.count >= _FEWEST_LABELS and ours < min(theirs / 2, theirs - 0.3)
        has_lost = max_error is None and is_wrong
        if not (has_lost or error > limit or (max_error is None and gap.drowned)):
            if first_mismatch and (error := self._error(self._file_noise)) > limit:
                raise ExportError(
                    f"The file's output is {error:.0%} off the float model's, although the output "
                    "of `predict` is within the limit. The first layer that differs is "
                    f"{first_mismatch!r}. Keep that layer in float with Rule(name, None)."
                )
            return
        may_be_adapted = max_error is None and not has_lost and adapted_quantizers(self._model)
        tolerated = None if may_be_adapted else 0.0
        with Sandbox(self._model):
            found = diagnose(self._model, list(batches), Tap(self._model), tolerated)
        if found.is_ruined:
            refuse(dataclasses.replace(found, error=error), max_error, "the `verify` data")


def check_last_measurement(model: keras.Model, max_error: float | None) -> float | None:
    """Checks the stored diagnosis when there is no data. Returns its error, or None if none."""
    if (found := verdict.recall(model)) is None:
        if max_error not in (None, np.inf):
            raise ExportError(
                "`max_error` needs data to measure the error on, since the model has changed or "
                "was never measured. Pass `verify=data`."
            )
        return None
    check_diagnosis(found, max_error, "the data that it was last calibrated or trained on")
    return found.error


def check_diagnosis(found: Diagnosis, max_error: float | None, data: str) -> None:
    if found.is_ruined if max_error is None else found.error > max_error:
        refuse(found, max_error, data)


def refuse(found: Diagnosis, max_error: float | None, data: str) -> None:
    ruined = "Rounding has ruined this model"
    state = ruined if max_error is None else f"`max_error` is {max_error:g}"
    hint = "" if found.findings else " With `verify=data`, this message names the worst layers."
    raise ExportError(
        f"{state}: on {data}, its output is {found.error:.1%} off float.{hint}"
        f"{listed(found.findings)} "
        'To write the file anyway, pass `max_error=float("inf")`.'
    )
