"""Turns data in any form that `fit` or `predict` takes into batches of a model's inputs."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq.layers._fake_quant import FakeQuant

# An iterator can't be asked whether it ends, so one that gets this far is taken to be endless.
_LONGEST_STREAM = 10_000
_VALUES_IN_A_BATCH = 2**20


class Batch(NamedTuple):
    inputs: Any
    labels: Any = None


class ReadBatches(list[Any]):
    """Batches that this module has already produced. Reading them again leaves them unchanged."""


class Preprocessing(NamedTuple):
    """The preprocessing that a keras-hub task applies to its data in `fit` and `predict`."""

    model: keras.Layer

    def is_active(self) -> bool:
        is_task = hasattr(self.model, "preprocess_samples")
        return is_task and getattr(self.model, "preprocessor", None) is not None

    def applies_to(self, x: Any) -> bool:
        names = input_specs(self.model)
        is_done = isinstance(x, Mapping) and isinstance(names, Mapping) and set(names) <= set(x)
        return self.is_active() and not is_done

    def apply(self, batch: Batch, specs: Any) -> Batch:
        x = batch.inputs
        if self.applies_to(x):
            x = keras.tree.map_structure(lambda v: tf.constant(np.asarray(v)), x)
            x = keras.utils.unpack_x_y_sample_weight(self.model.preprocess_samples(x))[0]
        return Batch(_select(x, specs).inputs, batch.labels)


def input_batches(
    model: keras.Layer, data: Any, *, steps: int | None = None, batch_size: int = 32
) -> Iterator[Any]:
    """Lazily yields the inputs in `data`, without labels, as NumPy arrays.

    Each batch has the structure and dtypes of `model.input`. A model that does not know its
    inputs gets them as they were given.

    Args:
        model: The model, or layer, that will read the batches.
        data: Arrays, a list of samples or batches, a `tf.data.Dataset`, a `PyDataset` or any
            iterable of batches; each with or without labels, as in `(x, y)`.
        steps: The most batches to yield.
        batch_size: The size of the batches, if `data` is not batched already.

    Examples:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> [x.shape for x in input_batches(model, (np.ones((40, 3)), np.ones(40)))]
        [(32, 3), (8, 3)]
    """
    batches = labelled_batches(model, data, steps=steps, batch_size=batch_size)
    return (batch.inputs for batch in batches)


def labelled_batches(
    model: keras.Layer, data: Any, *, steps: int | None = None, batch_size: int = 32
) -> Iterator[Batch]:
    """Yields the batches of `input_batches`, each with its labels if the data has them."""
    if steps is not None:
        _check_count("steps", steps)
    _check_count("batch_size", batch_size)
    if isinstance(data, ReadBatches):
        return map(Batch, data[:steps])
    specs, preprocessing = input_specs(model), Preprocessing(model)
    given = None if preprocessing.is_active() else specs
    if _is_in_memory(data):
        batches = _from_memory(data, given, _batch_size(specs, batch_size))
    else:
        batches = (_select(batch, given) for batch in _stream(data, is_cut=steps is not None))
    if preprocessing.is_active():
        batches = (preprocessing.apply(batch, specs) for batch in batches)
    batches = (Batch(x, _like_outputs(model, labels)) for x, labels in batches)
    return _conformed(itertools.islice(batches, steps), specs)


def _like_outputs(model: keras.Layer, labels: Any) -> Any:
    """Arranges a dict of labels by output name in the structure of the outputs, as Keras does."""
    names = getattr(model, "output_names", None) if isinstance(labels, Mapping) else None
    if not names or isinstance(model.output, Mapping) or set(names) != set(labels):
        return labels
    return keras.tree.pack_sequence_as(model.output, [labels[name] for name in names])


def opening_batches(
    model: keras.Model, data: Any, samples: int, batch_size: int | None
) -> list[Any]:
    """Returns a list with only the first batch, of at most `samples` and `batch_size` samples."""
    batches = input_batches(model, data, steps=1, batch_size=min(batch_size or samples, samples))
    kept = slice(samples if takes_any_batch_size(model) else None)
    return [take_rows(batch, kept) for batch in whole_batches(model, batches)]


def count_batches(
    model: keras.Layer, data: Any, *, steps: int | None = None, batch_size: int = 32
) -> int | None:
    """Returns the most batches that `input_batches` yields, or None if only reading can tell."""
    specs, count = input_specs(model), None
    if isinstance(data, tf.data.Dataset):
        count = max(int(data.cardinality()), 0)
    elif isinstance(data, keras.utils.PyDataset):
        count = data.num_batches
    elif _is_in_memory(data):  # These batches are views, so counting them is cheap.
        given = None if Preprocessing(model).is_active() else specs
        count = sum(1 for _ in _from_memory(data, given, _batch_size(specs, batch_size)))
    return min(filter(None, (count, steps)), default=None)


def first_samples(model: keras.Layer, data: Any, samples: int) -> ReadBatches:
    """Returns the batches that hold the first `samples` samples of `data`, which may be endless."""
    _check_count("samples", samples)
    # Small samples go in few batches, since each call of a model has a fixed cost.
    sizes = [spec.shape[1:].num_elements() for spec in _flat_specs(input_specs(model), 0)]
    batch_size = max(32, _VALUES_IN_A_BATCH // sum(sizes)) if all(sizes) else 32
    if fixed := _batch_size(input_specs(model), 0):
        samples = max(samples - samples % fixed, fixed)
    batches = ReadBatches()
    stream = input_batches(model, data, steps=samples, batch_size=min(samples, batch_size))
    for batch in whole_batches(model, stream):
        batches.append(take_rows(batch, slice(samples)))
        samples -= length_of(batches[-1])
        if not samples:
            break
    return batches


def whole_batches(model: keras.Layer, batches: Iterable[Any]) -> Iterator[Any]:
    """Yields the batches. If the model has a fixed batch size, it skips the smaller batches."""
    fixed, sizes = _batch_size(input_specs(model), 0), set()
    for batch in batches:
        sizes.add(size := length_of(batch))
        if size > fixed > 0:
            break
        if size >= fixed:
            yield batch
    if fixed and max(sizes) != fixed:
        raise ValueError(
            f"The model takes batches of exactly {fixed} samples. Give at least that many, in "
            f"batches of that size. Received: a batch of {max(sizes)}"
        )


class EvenSample:
    """Keeps about `size` samples, from all over a stream of batches."""

    def __init__(self, model: keras.Layer, size: int) -> None:
        self._size = size
        self._may_cut = takes_any_batch_size(model)
        self._kept: list[Any] = []
        self._offered, self._stride = 0, 1

    def offer(self, batch: Any) -> Any:
        """Keeps some of the batch's samples if they are due, and returns the batch unchanged."""
        if self._offered % self._stride == 0:
            self._kept.append(keras.tree.map_structure(np.copy, self._thinned(batch, self._size)))
            if len(self._kept) > 4 and sum(map(length_of, self._kept)) > 2 * self._size:
                self._kept, self._stride = self._kept[::2], self._stride * 2
        self._offered += 1
        return batch

    def batches(self, size: int | None = None) -> list[Any]:
        """Returns the kept samples in batches. With `size`, it returns at most about that many."""
        kept = (
            self._kept[:: -(-len(self._kept) // size)] if size and size < self._size else self._kept
        )
        return [self._thinned(batch, -(-(size or self._size) // len(kept))) for batch in kept]

    def _thinned(self, batch: Any, size: int) -> Any:
        def thin(x: np.ndarray) -> np.ndarray:
            return x[np.linspace(0, len(x) - 1, size).astype(int)] if len(x) > size else x

        return keras.tree.map_structure(thin, batch) if self._may_cut else batch


def input_specs(model: keras.Layer) -> Any:
    """Returns `tf.TensorSpec`s in the structure of the model's input, or None if it is unknown."""
    if isinstance(model, FakeQuant):
        return tf.TensorSpec(None, model.compute_dtype, model.name)
    if not (isinstance(model, keras.Model) and hasattr(model, "inputs")):
        return None
    if isinstance(model, keras.Sequential):
        inputs = model.inputs[0] if len(model.inputs) == 1 else model.inputs
    else:
        inputs = model.input
    return keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs)


def takes_any_batch_size(model: keras.Layer) -> bool:
    return isinstance(model, keras.Model) and not _batch_size(input_specs(model), 0)


def length_of(batch: Any) -> int:
    return len(keras.tree.flatten(batch)[0])


def take_rows(batch: Any, rows: slice | np.ndarray) -> Any:
    return keras.tree.map_structure(lambda x: x[rows], batch)


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a whole number from 1 up. Received: {name}={value!r}")


# Finding the batches


def _is_in_memory(data: Any) -> bool:
    return isinstance(data, list | tuple | Mapping) or _is_array(data)


def _batch_size(specs: Any, wanted: int) -> int:
    """Returns the model's fixed batch size if it has one, and otherwise `wanted`."""
    shape = None if specs is None else keras.tree.flatten(specs)[0].shape
    return (shape and shape[0]) or wanted


def _stream(data: Any, is_cut: bool) -> Iterator[Any]:
    """Yields the batches of data that is already batched. Endless data raises, unless `is_cut`."""
    if isinstance(data, tf.data.Dataset):
        count = int(data.cardinality())
        is_endless, is_finite = count == tf.data.INFINITE_CARDINALITY, count >= 0
    elif isinstance(data, keras.utils.PyDataset):
        count = data.num_batches
        is_endless, is_finite = count is None, count is not None
        data = map(data.__getitem__, itertools.count() if is_endless else range(count))
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        is_endless, is_finite = isinstance(data, itertools.cycle), hasattr(data, "__len__")
    else:
        hint = " Call a generator function to get its generator." if callable(data) else ""
        raise TypeError(
            "The data must be arrays, a list, a tf.data.Dataset, a PyDataset or a generator."
            f"{hint} Received: {data!r}"
        )
    cure = "Pass `steps`, or a finite part such as `dataset.take(100)`."
    if is_endless and not is_cut:
        raise ValueError(f"The data is endless: it repeats forever. {cure}")
    for number, batch in enumerate(data):
        if number == _LONGEST_STREAM and not (is_finite or is_cut):
            raise ValueError(f"The data seems endless: it has given {number:,} batches. {cure}")
        yield batch


def _from_memory(data: Any, specs: Any, batch_size: int) -> Iterator[Batch]:
    labels = None
    if isinstance(data, tuple) and data and _match(data, specs) is None:
        labels = _as_given(data[1]) if len(data) in (2, 3) else None  # (x, y, sample_weight)
        data = data[0] if len(data) <= 3 else list(data)
    if isinstance(data, list | tuple | Mapping) and not data:
        return
    if isinstance(data, list) and _lists_items(data, specs):
        yield from _from_items([_select(item, specs) for item in data], specs, batch_size)
        return
    inputs = _select(data, specs).inputs
    whole = keras.tree.flatten(inputs)
    for array, spec in zip(whole, _flat_specs(specs, inputs), strict=True):
        _batch_shape(tuple(array.shape), spec)  # A slice would make the message misleading.
    count = _count_samples(whole)
    if any(getattr(y, "shape", ())[:1] != (count,) for y in keras.tree.flatten(labels)):
        labels = None
    for start in range(0, count, batch_size):
        cut = functools.partial(_rows, rows=slice(start, start + batch_size))
        yield keras.tree.map_structure(cut, Batch(inputs, labels))


def _rows(array: Any, rows: slice) -> Any:
    if isinstance(array, tf.SparseTensor):
        start = [rows.start] + [0] * (len(array.shape) - 1)
        return tf.sparse.slice(array, start, [rows.stop - rows.start, *array.shape[1:]])
    return None if array is None else array[rows]


def _lists_items(data: list[Any], specs: Any) -> bool:
    """Returns whether a list holds samples or batches, rather than one array for each input."""
    if specs is None:
        return isinstance(data[0], tuple | Mapping)
    if len(keras.tree.flatten(specs)) == 1:
        return not _is_number(data[0])
    if (inputs := _match(data, specs)) is None:
        return not _is_array(data[0])
    pairs = zip(keras.tree.flatten(inputs), keras.tree.flatten(specs), strict=True)
    return not (_is_array(data[0]) or all(_fit(tuple(x.shape), spec) for x, spec in pairs))


def _from_items(items: list[Batch], specs: Any, batch_size: int) -> Iterator[Batch]:
    """Yields batches from a list of batches, or from a list of samples."""
    shape = tuple(keras.tree.flatten(items[0].inputs)[0].shape)
    spec = _flat_specs(specs, items[0].inputs)[0]
    if spec.shape.rank is None or _fit(shape, spec) or not _fit((1, *shape), spec):
        yield from items
        return

    def shapes(item: Batch) -> list[Any]:
        return [getattr(array, "shape", None) for array in keras.tree.flatten(item)]

    def stack(*arrays: Any) -> Any:
        return None if arrays[0] is None else np.stack(arrays)

    for _, group in itertools.groupby(items, shapes):
        while samples := list(itertools.islice(group, batch_size)):
            yield keras.tree.map_structure(stack, *samples)


# Finding the inputs in a batch


def _select(batch: Any, specs: Any) -> Batch:
    """Returns the inputs in `batch`, in the structure of `specs`, and any labels."""
    inputs, labels = _match(batch, specs), None
    if inputs is None and isinstance(batch, tuple | list) and 1 <= len(batch) <= 3:
        inputs, labels = _match(batch[0], specs), _as_given(batch[1]) if batch[1:] else None
    if inputs is None:
        names = "arrays" if specs is None else keras.tree.map_structure(lambda s: s.name, specs)
        how = "in a dict with those keys" if isinstance(specs, Mapping) else "by position or name"
        raise ValueError(
            f"The data does not match the model's inputs, which are {names!r}. Give one array "
            f"for each, {how}. Received: {_describe(batch)}"
        )
    return Batch(inputs, labels)


def _match(value: Any, specs: Any) -> Any:
    """Returns `value` as arrays in the structure of `specs`, or None if its structure differs."""
    if specs is None:  # As in Keras, a tuple at the top then means (x, y).
        return None if isinstance(value, tuple) else _as_given(value)
    flat = keras.tree.flatten(specs)
    if len(flat) == 1 and (array := _as_array(value)) is not None:
        return keras.tree.pack_sequence_as(specs, [array])
    if isinstance(value, Mapping) and isinstance(specs, Mapping) and set(specs) <= set(value):
        parts = [_match(value[key], spec) for key, spec in specs.items()]
        return None if any(p is None for p in parts) else dict(zip(specs, parts, strict=True))
    if isinstance(value, Mapping) and all(spec.name in value for spec in flat):
        arrays = [_as_array(value[spec.name]) for spec in flat]
    elif isinstance(specs, Mapping) and list(specs) != sorted(specs):
        return None  # Keras would sort the keys, and the user may have meant their own order.
    elif isinstance(value, list | tuple) and len(value) == len(flat):
        arrays = [_as_array(entry) for entry in value]
    elif isinstance(value, list | tuple) and isinstance(specs, list | tuple):
        parts = [_match(entry, spec) for entry, spec in zip(value, specs, strict=False)]
        arrays = keras.tree.flatten(parts) if len(value) == len(specs) else [None]
    else:
        return None
    return None if any(x is None for x in arrays) else keras.tree.pack_sequence_as(specs, arrays)


def _as_given(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_given(entry) for key, entry in value.items()}
    if (array := _as_array(value)) is None and isinstance(value, list | tuple):
        return type(value)(map(_as_given, value))
    return array


def _as_array(value: Any) -> Any:
    """Returns `value` as an array, or None if it is neither an array nor nested lists of numbers.

    An existing array is not converted, since it may be on disk.
    """
    if isinstance(value, tf.RaggedTensor):
        raise ValueError(
            "The data is ragged, and a quantized model takes dense batches. Pad it first, as with "
            "`x.to_tensor()`."
        )
    if _is_array(value):
        return value.tocsr() if hasattr(value, "tocsr") else value  # SciPy slices only that form.
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    try:
        return np.asarray(value) if _is_number(first) else None
    except ValueError:  # The lists are ragged.
        return None


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number | str | np.generic)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple):
        start = f", starting with {_describe(value[0])}" if value else ""
        return f"a {type(value).__name__} of length {len(value)}{start}"
    return f"an array of shape {tuple(value.shape)}" if _is_array(value) else repr(value)


# Checking shapes


def _conformed(batches: Iterable[Batch], specs: Any) -> Iterator[Batch]:
    is_empty = True
    for inputs, labels in batches:
        arrays = []
        for value, spec in zip(keras.tree.flatten(inputs), _flat_specs(specs, inputs), strict=True):
            array = _dense(value) if specs is None else _in_type(_dense(value), spec)
            arrays.append(array.reshape(_batch_shape(array.shape, spec)))
        if _count_samples(arrays):
            is_empty = False
            yield Batch(keras.tree.pack_sequence_as(inputs, arrays), labels)
    if is_empty:
        raise ValueError(
            "The data is empty. Give at least one sample; if it is a generator, an earlier call "
            "may have used it up."
        )


def _dense(value: Any) -> np.ndarray:
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value)


def _in_type(array: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
    """Casts `array` to the input's type. Raises if a cast to an integer type changes a value."""
    if array.dtype == object and array.size and np.ndim(array.flat[0]):
        raise ValueError(
            f"The data for input {spec.name!r} is ragged: its samples differ in size. Pad them."
        )
    with np.errstate(invalid="ignore"):
        cast = np.asarray(array, spec.dtype.as_numpy_dtype)
    is_whole = spec.dtype.is_integer or spec.dtype.is_bool
    if is_whole and array.dtype.kind in "fiu" and (changed := array[cast != array]).size:
        raise ValueError(
            f"Input {spec.name!r} has the type {spec.dtype.name}, which can't hold the value "
            f"{changed[0]:g} in the data. Give it the whole numbers that the model will get, such "
            "as pixels from 0 to 255."
        )
    return cast


def _flat_specs(specs: Any, inputs: Any) -> list[tf.TensorSpec]:
    if specs is None:
        return [tf.TensorSpec(None, name="input") for _ in keras.tree.flatten(inputs)]
    return keras.tree.flatten(specs)


def _fit(shape: tuple[int, ...], spec: tf.TensorSpec) -> tuple[int, ...] | None:
    """Returns `shape` as a batch shape for `spec`, or None if it does not fit.

    As in Keras, a last axis of size 1 may be added or dropped.
    """
    if not shape or spec.shape.rank is None:
        return shape or None
    options = [shape]
    if shape[-1] == 1 and len(shape) > 1:
        options.append(shape[:-1])
    elif spec.shape[-1] == 1:
        options.append((*shape, 1))
    return next((s for s in options if spec.shape[1:].is_compatible_with(s[1:])), None)


def _batch_shape(shape: tuple[int, ...], spec: tf.TensorSpec) -> tuple[int, ...]:
    if fitted := _fit(shape, spec):
        return fitted
    if not shape or _fit((1, *shape), spec):
        raise ValueError(
            f"The data is not batched: input {spec.name!r} got one sample, of shape {shape}. "
            "Add a batch axis, as with `dataset.batch(32)` or `x[None]`."
        )
    raise ValueError(
        f"The data has the wrong shape: input {spec.name!r} takes batches of shape {spec.shape}. "
        f"Received: shape {shape}"
    )


def _count_samples(arrays: list[Any]) -> int:
    counts = [int(array.shape[0]) for array in arrays]
    if len(set(counts)) > 1:
        raise ValueError(f"All inputs must hold the same number of samples. Received: {counts}")
    return counts[0]
