"""Reads the samples for `compress`, and splits them into those to tune on and to score on."""

import itertools
import math
import sys
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_qdq._data import (
    Batch,
    ReadBatches,
    count_batches,
    input_specs,
    labelled_batches,
    length_of,
    take_rows,
    takes_any_batch_size,
    whole_batches,
)

_BATCH_SIZE = 32
_MOST_VALUES = 2**28
_MOST_TUNING_SAMPLES = 512
_MOST_REPEATED_BATCHES = 100
TUNING_SHARE = 1 / 4


class Split(NamedTuple):
    tuning: ReadBatches
    """Batches of inputs."""
    scoring: list[Batch]


def split_samples(model: keras.Model, data: Any, samples: int) -> Split:
    """Shuffles and splits the samples, so both parts get every class even from sorted data."""
    batches = _read(model, data, samples)
    total = sum(length_of(batch.inputs) for batch in batches)
    tuning_count = min(math.ceil(total * TUNING_SHARE), _MOST_TUNING_SAMPLES)
    rng = np.random.default_rng(0)
    shapes = {
        tuple(x.shape[1:] for x in keras.tree.flatten(batch) if x is not None) for batch in batches
    }
    if len(shapes) > 1 or not takes_any_batch_size(model):  # Then batches stay whole.
        batches = [batches[n] for n in rng.permutation(len(batches))]
        cut = math.ceil(len(batches) * tuning_count / total)
        return Split(ReadBatches(batch.inputs for batch in batches[:cut]), batches[cut:])
    whole = _map_arrays(lambda *parts: np.concatenate(parts), *batches)

    def in_batches(rows: np.ndarray) -> list[Batch]:
        parts = (rows[n : n + _BATCH_SIZE] for n in range(0, len(rows), _BATCH_SIZE))
        return [_take(whole, part) for part in parts]

    tuning, scoring = map(in_batches, np.split(rng.permutation(total), [tuning_count]))
    return Split(ReadBatches(batch.inputs for batch in tuning), scoring)


def _read(model: keras.Model, data: Any, samples: int) -> list[Batch]:
    """Takes batches from all over the data if its length is known, and else from its start."""
    first = next(stream := labelled_batches(model, data, steps=sys.maxsize))
    size, count = length_of(first.inputs), count_batches(model, data)
    wanted = min(samples, _MOST_VALUES * size // _count_values(first) + 1)
    share = wanted / (count * size) if count else 1.0
    batches, values, known, repeats = list[Batch](), 0, set[int](), 0
    for number, batch in enumerate(itertools.chain([first], stream)):
        if math.ceil(number * share) == math.ceil((number + 1) * share):
            continue  # This keeps an evenly spread share of the batches.
        batch = _map_arrays(np.array, batch)  # A generator may reuse its arrays.
        new = _new_rows(batch, known)
        repeats = 0 if len(new) else repeats + 1
        if len(new):
            batches.append(_take(batch, new) if takes_any_batch_size(model) else batch)
            values += _count_values(batches[-1])
        if repeats == _MOST_REPEATED_BATCHES:
            break
        if len(known) >= samples or values > _MOST_VALUES:
            if count is None and next(stream, None) is not None:
                _check_not_sorted(batches)
            break
    if input_specs(model) is None:
        return batches
    usable = set(map(id, whole_batches(model, (batch.inputs for batch in batches))))
    return [batch for batch in batches if id(batch.inputs) in usable]


def _count_values(batch: Batch) -> int:
    return max(sum(x.size for x in keras.tree.flatten(batch.inputs)), 1)


def _check_not_sorted(batches: list[Batch]) -> None:
    """Raises if the labels are sorted, since the stream's start then lacks the later classes."""
    if batches[0].labels is None:
        return
    labels = [row.tobytes() for batch in batches for row in keras.tree.flatten(batch.labels)[0]]
    runs = sum(1 for _ in itertools.groupby(labels))
    if runs == len(set(labels)) and runs < len(labels) / 2:
        raise ValueError(
            f"The data is sorted by class, and only its first {len(labels):,} samples are read, "
            "so the later classes would not be scored. Shuffle the data, or raise `samples`."
        )


def _new_rows(batch: Batch, known: set[int]) -> np.ndarray:
    """Returns the indices of the samples that are not in `known`, and adds them to it.

    A repeated sample, as in a dataset that repeats, says nothing new about unseen data.
    """
    arrays, new = keras.tree.flatten(batch.inputs), []
    for row in range(len(arrays[0])):
        if (key := hash(tuple(x[row : row + 1].tobytes() for x in arrays))) not in known:
            known.add(key)
            new.append(row)
    return np.array(new, int)


def _take(batch: Batch, rows: np.ndarray) -> Batch:
    return _map_arrays(lambda x: x[rows], batch)


def _map_arrays(function: Any, *batches: Batch) -> Batch:
    def apply(*arrays: Any) -> Any:
        return None if arrays[0] is None else function(*arrays)

    return keras.tree.map_structure(apply, *batches)


def few_of(model: keras.Model, batches: ReadBatches) -> ReadBatches:
    """Returns just enough samples to give each range a value, which is all that writing needs."""
    return ReadBatches([take_rows(batches[0], slice(2 if takes_any_batch_size(model) else None))])
