"""Measures how far a model's score drops against float, and how uncertain that drop is.

Both models are scored on the same samples, so only their difference is uncertain. Its standard
error comes from a jackknife over groups of samples, which works for any metric.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_qdq._compress.measures import Accuracy, Closeness, Terms, UsersMetric, choose_measure
from keras_qdq._compress.samples import TUNING_SHARE
from keras_qdq._data import Batch, length_of
from keras_qdq._running import restoring, running_state, traced
from keras_qdq.layers._hook import DEVICE
from keras_qdq.layers._settled import settled

_MARGIN = 1.28
"""The margin in standard errors. The true drop is under `drop + margin` 9 times in 10."""
_CLEAR_MARGIN = 3.0
"""Scoring stops early once the drop is this many standard errors over the budget."""
_GROUPS = 32
_FIRST_LOOK = 256
_MOST_VALUES = 2**27


class Score(NamedTuple):
    drop: float
    margin: float
    samples: int


class Judge:
    def __init__(
        self,
        model: keras.Model,
        batches: list[Batch],
        metric: Any,
        higher_is_better: bool | None,
        max_drop: float,
    ) -> None:
        self._max_drop, self._batches = max_drop, batches
        self._check_count(_GROUPS)
        self._in_float: list[Any] = []
        self._float_terms: list[Terms] = []
        self._score_float(model, metric)
        terms = _joined(self._float_terms)
        self.float_score = self.measure.score(terms)
        if not math.isfinite(self.float_score):
            raise ValueError(
                f"The float model's {self.measure.name} is {self.float_score}, so nothing can be "
                "compared with it. Remove NaN and infinity from the data and the labels."
            )
        known = self.measure.higher_is_better
        if isinstance(self.measure, UsersMetric) and higher_is_better is not None:
            known = higher_is_better
        self.higher_is_better = self._prefers_higher(terms) if known is None else known
        is_share = self.higher_is_better and 0 <= self.float_score <= 1
        self._counts_samples = is_share and not isinstance(self.measure, Closeness)
        if self._counts_samples:  # With fewer, not even a flawless model would pass.
            self._check_count(math.ceil(_MARGIN / max_drop))
        if isinstance(self.measure, Accuracy | UsersMetric) and is_share:
            self._check_baseline()

    def score(self, model: keras.Model) -> Score:
        """Scores `model` on all the samples, unless it has clearly failed on the first ones.

        It never passes a model early: the first of many trials to pass would often be a lucky one.
        """
        with settled():
            infer = traced(model, DEVICE)
            results = zip(self._outputs(model, infer), self._batches, self._in_float, strict=True)
            terms, samples, next_look = list[Terms](), 0, _FIRST_LOOK
            for outputs, batch, in_float in results:
                terms.append(self.measure.terms(outputs, batch.labels, in_float))
                samples += length_of(batch.inputs)
                if samples >= next_look or len(terms) == len(self._batches):
                    drop, error = self._drop(_joined(terms), self._float_terms[: len(terms)])
                    if drop - self._max_drop > _CLEAR_MARGIN * error:
                        break
                    next_look *= 2
        return Score(drop, _MARGIN * error, samples)

    def _outputs(self, model: keras.Model, infer: Callable[[Any], Any]) -> Iterator[Any]:
        for batch in self._batches:
            with restoring(running_state(model)):
                outputs = infer(batch.inputs)
            yield keras.tree.map_structure(_as_array, outputs)

    def _score_float(self, model: keras.Model, metric: Any) -> None:
        values = 0
        for outputs, batch in zip(self._outputs(model, traced(model)), self._batches, strict=True):
            if not self._in_float:
                self.measure = choose_measure(metric, model, outputs, batch.labels)
            self._in_float.append(kept := self.measure.kept(outputs))
            self._float_terms.append(terms := self.measure.terms(outputs, batch.labels, kept))
            values += sum(map(np.size, keras.tree.flatten([kept, terms])))
            if values > _MOST_VALUES:
                break
        self._batches = self._batches[: len(self._in_float)]
        self._check_count(min(_GROUPS, length_of(self._batches[0].inputs)))

    def _drop(self, terms: Terms, float_terms: list[Terms]) -> tuple[float, float]:
        """Returns the drop and its standard error."""
        gain, error = self._difference(terms, _joined(float_terms))
        if not math.isfinite(gain + error):
            return math.inf, 0.0
        # A share such as accuracy is uncertain by one sample, even if no answer has changed here.
        error = math.hypot(error, self._counts_samples / len(terms[0]))
        return (-gain if self.higher_is_better else gain) + 0.0, error

    def _difference(self, first: Terms, second: Terms) -> tuple[float, float]:
        """Returns the first score minus the second, and the standard error of that difference."""

        def on(rows: Any) -> float:
            ours, theirs = (self.measure.score([x[rows] for x in own]) for own in (first, second))
            return ours - theirs

        groups = np.arange(len(first[0])) % (count := min(_GROUPS, len(first[0])))
        without_each = [on(groups != n) for n in range(count)]
        return on(slice(None)), float(np.std(without_each) * math.sqrt(count - 1))

    def _prefers_higher(self, terms: Terms) -> bool:
        """Returns whether higher scores are better.

        It relies on a trained model scoring better on the right labels than on mismatched ones.
        """
        assert isinstance(self.measure, UsersMetric)
        count = self.measure.label_count
        mismatched = [np.roll(labels, 1, axis=0) for labels in terms[:count]] + terms[count:]
        gain, error = self._difference(terms, mismatched)
        if not abs(gain) > 2 * error:
            raise ValueError(
                f"It is not clear whether a higher {self.measure.name!r} is better, since the "
                "float model scores about as well on shuffled labels. Pass `higher_is_better`."
            )
        return gain > 0

    def _check_baseline(self) -> None:
        if self.float_score <= self._max_drop:
            raise ValueError(
                f"The float model's {self.measure.name} is {self.float_score:.3g}, so with "
                f"max_drop={self._max_drop:g} any model would pass. One percentage point is "
                "`max_drop=0.01`. Also check that the metric suits the labels, and that classes "
                "are numbered from 0."
            )

    def _check_count(self, needed: int) -> None:
        if (count := sum(length_of(batch.inputs) for batch in self._batches)) < needed:
            raise ValueError(
                f"There are too few samples to tell whether a model drops by {self._max_drop:g}: "
                f"scoring needs {needed}, and only {count} are left for it, since some are used "
                "for tuning. Give `compress` at least "
                f"{math.ceil(needed / (1 - TUNING_SHARE)) + 1} different samples, and set "
                "`samples` no lower than that. Or allow a larger `max_drop`."
            )


def _as_array(y: Any) -> np.ndarray:
    return np.asarray(y, np.float32 if y.dtype.is_floating and y.dtype.size < 4 else None)


def _joined(by_batch: list[Terms]) -> Terms:
    if len({tuple(x.shape[1:] for x in terms) for terms in by_batch}) > 1:
        raise ValueError(
            "`metric` is computed on all samples at once, and their outputs differ in shape. Pad "
            "the batches to one length, or leave `metric` out."
        )
    return [np.concatenate(parts) for parts in zip(*by_batch, strict=True)]
