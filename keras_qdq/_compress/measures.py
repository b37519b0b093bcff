"""The measures of a model's quality: the user's metric, accuracy, or agreement with float."""

import abc
from typing import Any

import keras
import numpy as np

from keras_qdq._export.against_float import answers, is_right
from keras_qdq._internals import keras_api

Terms = list[np.ndarray]
"""Arrays with one row for each sample. Those of several batches can be concatenated."""


class Measure(abc.ABC):
    name: str
    higher_is_better: bool | None = True
    """Whether a higher score is better, or None if only the data can tell."""

    def kept(self, outputs: Any) -> Any:
        """Returns as much of the float model's outputs as `terms` needs."""
        return None

    @abc.abstractmethod
    def terms(self, outputs: Any, labels: Any, in_float: Any) -> Terms:
        """Reduces the outputs for one batch. `in_float` is what `kept` has returned for it."""

    def score(self, terms: Terms) -> float:
        """Returns the score. By default it is the mean of the worst output's per-sample shares."""
        return min(float(np.mean(shares)) for shares in terms)


def choose_measure(metric: Any, model: keras.Model, outputs: Any, labels: Any) -> Measure:
    """Returns the measure to use, given one batch's float `outputs` and its `labels`."""
    if metric is not None and labels is None:
        raise ValueError(
            "`metric` needs labels, and the data has none. Pass `(x, y)`. To compare with the "
            "float model by that metric, pass `(x, model.predict(x))`; or leave `metric` out."
        )
    if metric is not None and metric not in ("accuracy", "acc"):
        return UsersMetric(metric, outputs, labels)
    if (accuracy := Accuracy(outputs)).takes(outputs, labels):
        return accuracy
    if metric is not None:
        raise ValueError(
            "Accuracy needs labels that are classes, one for each answer of the model. Pass such "
            "labels, or another `metric`."
        )
    return Agreement(outputs) if labels is None and _classifies(model, outputs) else Closeness()


def _classifies(model: keras.Model, outputs: Any) -> bool:
    """Returns whether the loss is a cross-entropy, or the outputs are classes or probabilities."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    names = [str(getattr(loss, "name", None) or getattr(loss, "__name__", loss)) for loss in losses]
    if all("categorical" in name for name in names):
        return True

    def chooses(y: np.ndarray) -> bool:
        if y.dtype.kind != "f":
            return True
        if y.ndim > 1 and y.shape[-1] > 1:
            return bool(y.min() >= 0 and np.allclose(y.sum(axis=-1), 1, atol=1e-2))
        return all("binary" in name for name in names) and bool(np.all((y >= 0) & (y <= 1)))

    return all(map(chooses, keras.tree.flatten(outputs)))


class _ByAnswers(Measure):
    def __init__(self, outputs: Any) -> None:
        flat = keras.tree.flatten(outputs)
        self._are_probabilities = [bool(np.all((y >= 0) & (y <= 1))) for y in flat]

    def _each_output(self, outputs: Any) -> Any:
        return zip(keras.tree.flatten(outputs), self._are_probabilities, strict=True)


def _shares(holds: np.ndarray, samples: int) -> np.ndarray:
    """Returns each sample's share of true entries, as it may have one answer per token."""
    return holds.reshape(samples, -1).mean(axis=1)


class Accuracy(_ByAnswers):
    name = "accuracy"

    def takes(self, outputs: Any, labels: Any) -> bool:
        if labels is None or len(keras.tree.flatten(labels)) != len(self._are_probabilities):
            return False
        return all(marks is not None for _, marks in self._marks(outputs, labels))

    def terms(self, outputs: Any, labels: Any, in_float: Any) -> Terms:
        return [_shares(marks, len(y)) for y, marks in self._marks(outputs, labels)]

    def score(self, terms: Terms) -> float:
        return float(np.mean(terms))

    def _marks(self, outputs: Any, labels: Any) -> Any:
        pairs = zip(self._each_output(outputs), keras.tree.flatten(labels), strict=True)
        return [(y, is_right(y, given, is_probability)) for (y, is_probability), given in pairs]


class Agreement(_ByAnswers):
    """The share of answers that agree with the float model's."""

    name = "agreement with float"

    def kept(self, outputs: Any) -> Any:
        return [answers(*output) for output in self._each_output(outputs)]

    def terms(self, outputs: Any, labels: Any, in_float: Any) -> Terms:
        pairs = zip(self.kept(outputs), in_float, strict=True)
        return [_shares(ours == theirs, len(ours)) for ours, theirs in pairs]


class Closeness(Measure):
    """1 minus the relative RMS error of the worst output, for a model that is no classifier."""

    name = "closeness to float"

    def kept(self, outputs: Any) -> Any:
        return keras.tree.flatten(outputs)

    def terms(self, outputs: Any, labels: Any, in_float: Any) -> Terms:
        def powers(exact: np.ndarray, ours: np.ndarray) -> np.ndarray:
            """Returns the sums of squares of the error and of the signal, for each sample."""
            signal = np.square(exact, dtype=np.float64).reshape(len(exact), -1).sum(axis=1)
            noise = np.square(ours - np.float64(exact)).reshape(len(exact), -1).sum(axis=1)
            return np.stack([noise, signal], axis=1)

        return list(map(powers, in_float, keras.tree.flatten(outputs)))

    def score(self, terms: Terms) -> float:
        sums = (powers.sum(axis=0) for powers in terms)
        return 1 - max(float(np.sqrt(noise / max(signal, 1e-300))) for noise, signal in sums)


class UsersMetric(Measure):
    """The user's `metric`. Its terms are all labels and then all outputs, as AUC needs them all."""

    def __init__(self, metric: Any, outputs: Any, labels: Any) -> None:
        if isinstance(metric, str):
            metric = (keras.losses if hasattr(keras.losses, metric) else keras.metrics).get(metric)
        self._metric = metric() if isinstance(metric, type) else metric
        if not callable(self._metric):
            raise TypeError(
                "`metric` must be a Keras metric or loss, the name of one, or a function of "
                f"`(y_true, y_pred)`. Received: metric={metric!r}"
            )
        self.name = getattr(self._metric, "name", None) or getattr(metric, "__name__", "metric")
        self.higher_is_better = keras_api.is_higher_better(self._metric)
        self._structure = keras.tree.map_structure(lambda _: 0, (labels, outputs))
        self.label_count = len(keras.tree.flatten(labels))
        is_from_keras = getattr(self._metric, "__module__", "").startswith("keras.")
        if is_from_keras and len(keras.tree.flatten(outputs)) > 1:
            raise ValueError(
                f"The model has several outputs, and {self.name!r} takes one. Pass a function of "
                "`(y_true, y_pred)`, which gets all labels and all outputs."
            )

    def terms(self, outputs: Any, labels: Any, in_float: Any) -> Terms:
        """Returns labels and outputs. As in Keras, labels of shape (n,) match outputs of (n, 1)."""
        given, results = keras.tree.flatten(labels), keras.tree.flatten(outputs)
        if len(given) == len(results):
            pairs = zip(given, results, strict=True)
            given = [x.reshape(y.shape) if x.size == y.size else x for x, y in pairs]
        return given + results

    def score(self, terms: Terms) -> float:
        arguments = keras.tree.pack_sequence_as(self._structure, terms)
        if not isinstance(self._metric, keras.Metric):
            return float(np.mean(self._metric(*arguments)))
        self._metric.reset_state()
        try:
            return float(np.mean(self._metric(*arguments)))
        finally:
            self._metric.reset_state()
