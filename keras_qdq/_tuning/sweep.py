"""Runs a model a few calls at a time over all batches, so that weights can change in between."""

import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.graph import substitute, tensors_in
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._quantized import Quantized

_BYTES_IN_MEMORY = 2**30

Tensors = dict[int, Any]
"""Values, by the id of the symbolic tensor that stands for each."""


class Stage(NamedTuple):
    """Consecutive calls that start at a layer to tune, and include all calls of that layer."""

    calls: list[Call]
    tuned: list[Quantized]
    reach: int
    """How many of the calls must run for those layers to see all of their inputs."""
    needed_later: set[int]

    def layers(self) -> list[keras.Layer]:
        return [call.operation for call in self.calls if isinstance(call.operation, keras.Layer)]


def graph_calls(model: keras.Layer, batch: Any) -> tuple[list[keras.KerasTensor], list[Call]]:
    """Returns the model's inputs and calls. A model that has no graph counts as a single call."""
    if graph := keras_api.graph_of(model):
        return graph.inputs, keras_api.calls_of(graph)
    inputs = keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape), batch)
    return tensors_in(inputs), [Call(model, (inputs,), {"training": False}, [])]


def stages_of(calls: list[Call], wrappers: Container[Quantized]) -> list[Stage]:
    """Splits the calls into stages, and leaves out those after the last of `wrappers`.

    The first stage may have no layer to tune.
    """
    layers = [c.operation if isinstance(c.operation, keras.Layer) else None for c in calls]
    inside = [[w for w in layers_of(x, Quantized) if w in wrappers] if x else [] for x in layers]
    last_call = {wrapper: n for n, own in enumerate(inside) for wrapper in own}
    starts, end = [0], 0
    for n, own in enumerate(inside):
        if own and n >= max(end, 1):
            starts.append(n)
        end = max([end, *(last_call[wrapper] + 1 for wrapper in own)])
    stages, needed = [], set[int]()
    for start, stop in reversed(list(itertools.pairwise([*starts, end]))):
        tuned = list(dict.fromkeys(itertools.chain(*inside[start:stop])))
        reach = max((last_call[wrapper] + 1 - start for wrapper in tuned), default=0)
        stages.append(Stage(calls[start:stop], tuned, reach, needed))
        made = {id(y) for call in calls[start:stop] for y in call.outputs}
        needed = (needed | {id(x) for call in calls[start:stop] for x in call.inputs}) - made
    return stages[::-1]


def run_calls(calls: Iterable[Call], tensors: Tensors) -> Tensors:
    """Runs the calls eagerly, adds their results to `tensors`, and returns `tensors`."""
    for call in calls:
        args, kwargs = substitute((call.args, call.kwargs), lambda x: tensors[id(x)])
        outputs = keras.tree.flatten(call.operation(*args, **kwargs))
        tensors.update(zip(map(id, call.outputs), outputs, strict=False))
    return tensors


def bound(inputs: list[keras.KerasTensor], batch: Any) -> Tensors:
    return dict(zip(map(id, inputs), map(tf.constant, keras.tree.flatten(batch)), strict=True))


class Shelf:
    """Keeps tensors in memory up to a budget, and beyond that in files."""

    def __init__(self, folder: Path) -> None:
        self._paths = (folder / str(n) for n in itertools.count())
        self._bytes_free = _BYTES_IN_MEMORY

    def put(self, x: Any) -> Callable[[], Any]:
        """Stores `x` and returns a function that reads it. Dropping that frees the space."""
        size = x.shape.num_elements() * x.dtype.size if isinstance(x, tf.Tensor) else 0
        if size <= self._bytes_free:
            read: Callable[[], Any] = functools.partial(lambda: x)
            self._reserve(size)
            weakref.finalize(read, self._reserve, -size)
            return read
        path = next(self._paths)
        path.write_bytes(tf.io.serialize_tensor(x).numpy())
        read = functools.partial(_load, path, x.dtype, keras_api.get_mask(x))
        weakref.finalize(read, path.unlink, missing_ok=True)
        return read

    def _reserve(self, size: int) -> None:
        self._bytes_free -= size


def _load(path: Path, dtype: tf.DType, mask: tf.Tensor | None) -> tf.Tensor:
    keras_api.set_mask(x := tf.io.parse_tensor(path.read_bytes(), dtype), mask)
    return x


class Frontier:
    """A position in the model. It holds, for each batch, the tensors that later stages read."""

    def __init__(self, inputs: list[keras.KerasTensor], batches: list[Any], shelf: Shelf) -> None:
        self._shelf = shelf
        self._kept = [
            {key: shelf.put(x) for key, x in bound(inputs, batch).items()} for batch in batches
        ]

    def preview(self, stage: Stage) -> Iterator[None]:
        """Runs the stage up to its layers to tune, without advancing. Yields after each batch."""
        for kept in self._kept:
            self._run(stage.calls[: stage.reach], kept)
            yield

    def advance(self, stage: Stage) -> Iterator[None]:
        """Runs the whole stage and moves past it. Yields after each batch."""
        for kept in self._kept:
            tensors = self._run(stage.calls, kept)
            for key in kept.keys() - stage.needed_later:
                del kept[key]
            for key in stage.needed_later - kept.keys():
                kept[key] = self._shelf.put(tensors[key])
            yield

    def _run(self, calls: list[Call], kept: dict[int, Callable[[], Any]]) -> Tensors:
        read = {id(x) for call in calls for x in call.inputs} & kept.keys()
        return run_calls(calls, {key: kept[key]() for key in read})
