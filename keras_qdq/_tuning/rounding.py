"""Rounds each kernel of a model in turn, so that the layer's output is close to float."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._formats import Format, Grid
from keras_qdq._progress import progress_bar
from keras_qdq._running import restoring, running_state, switched
from keras_qdq._tuning import editing
from keras_qdq._tuning.compensation import Examples, Lattice, compensated
from keras_qdq._tuning.patches import Listening, Patches, as_groups, from_groups
from keras_qdq._tuning.samples import held_out
from keras_qdq._tuning.sweep import Frontier, Shelf, Stage, graph_calls, stages_of
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fitting import least_squares_bounds
from keras_qdq.layers._hook import using_hook
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantizer import Quantizer

# An error in the last bit must not double a scale that is rounded up to a power of two.
_JUST_INSIDE = np.float32(1 - 2**-20)

_Targets = list[Callable[[], tf.Tensor] | None]
"""For each batch, the float model's products at the places that `Patches` draws."""


def round_kernels(model: keras.Layer, batches: list[Any], verbose: bool) -> None:
    """Rounds the kernels in the model's order, each to compensate for the errors before it.

    Two frontiers move through the model, one in float and one rounded. The float frontier runs each
    layer first, before the layer's weights are changed.
    """
    steps = {w: step for w, step in editing.editable_steps(model).items() if step.weights}
    if not steps:
        return
    inputs, calls = graph_calls(model, batches[0])
    bar = progress_bar("Rounding the weights", len(steps), "layer", verbose)
    with tempfile.TemporaryDirectory(prefix="keras_qdq_") as folder:
        shelf = Shelf(Path(folder))
        exact, rounded = (Frontier(inputs, batches, shelf) for _ in range(2))
        for stage in stages_of(calls, steps):
            tuned = [Patches(steps[wrapper], len(batches)) for wrapper in stage.tuned]
            all_targets = _float_products(stage, exact, tuned, shelf)
            for patches, targets in zip(tuned, all_targets, strict=True):
                if examples := _examples(stage, rounded, patches, targets):
                    _round_kernel(patches.step, *examples)
                bar.add(1)
            with _running(stage, Listening()):
                list(rounded.advance(stage) if stage.needed_later else ())


@contextlib.contextmanager
def _running(stage: Stage, hook: Listening) -> Iterator[Listening]:
    with restoring([v for layer in stage.layers() for v in running_state(layer)]), using_hook(hook):
        yield hook


def _float_products(
    stage: Stage, frontier: Frontier, tuned: list[Patches], shelf: Shelf
) -> list[_Targets]:
    quantizers = [q for layer in stage.layers() for q in layers_of(layer, Quantizer)]
    kernels = [_to_round(patches.step) for patches in tuned]
    products: list[_Targets] = [[] for _ in tuned]
    with switched(quantizers, False), _running(stage, Listening(p.step for p in tuned)) as hook:
        for batch, _ in enumerate(frontier.advance(stage)):
            for patches, kernel, own in zip(tuned, kernels, products, strict=True):
                own.append(None)
                if inputs := hook.take(patches.step):
                    x = patches.draw(inputs, batch)
                    own[-1] = shelf.put(tf.constant(x @ as_groups(kernel, len(x))))
    return products


def _examples(
    stage: Stage, frontier: Frontier, patches: Patches, targets: _Targets
) -> tuple[Examples, Examples] | None:
    """Returns the examples to fit and those held out, or None if the layer saw no finite values."""
    fitted, judging = list[Examples](), list[Examples]()
    with _running(stage, Listening([patches.step])) as hook:
        for batch, (_, read) in enumerate(zip(frontier.preview(stage), targets, strict=True)):
            if not (inputs := hook.take(patches.step)) or read is None:
                continue
            x, y = patches.draw(inputs, batch), np.asarray(read())
            if x.shape[1] != y.shape[1]:  # The shape depends on values, as after a threshold.
                continue
            is_finite = np.isfinite(x.sum(axis=(0, 2)) + y.sum(axis=(0, 2)))
            if not is_finite.all():
                x, y = x[:, is_finite], y[:, is_finite]
            if is_finite.any():
                (judging if batch in held_out(len(targets)) else fitted).append(Examples(x, y))
    if not (fitted or judging):
        return None
    return _joined(fitted or judging), _joined(judging or fitted)


def _joined(parts: list[Examples]) -> Examples:
    return Examples(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))


def _to_round(step: LinearStep) -> np.ndarray:
    return np.asarray(step.weights_to_round()[0][1], np.float32)


def _round_kernel(step: LinearStep, fitted: Examples, judging: Examples) -> None:
    """Sets the kernel, its range and the bias, if that lowers the error on `judging`."""
    (quantizer,), kernel, groups = step.weights, _to_round(step), len(fitted.x)
    before = judging.error(as_groups(np.asarray(quantizer.apply(tf.constant(kernel)).y), groups))
    means = Examples(*(values.mean(axis=1, keepdims=True) for values in fitted))
    shifts = editing.can_shift(step)
    if shifts:  # The bias will take care of the means.
        for values, mean in zip((*fitted, *judging), means * 2, strict=True):
            values -= mean

    energy = np.einsum("gri,gri->gi", fitted.x, fitted.x)[..., None]
    energy = energy + np.median(energy) * 0.1 + 1e-20
    importance = np.broadcast_to(energy / energy.max(), as_groups(kernel, groups).shape)
    importance = from_groups(importance, kernel.shape)
    bounds = least_squares_bounds(tf.constant(kernel), quantizer.format, importance)
    grid = quantizer.grid_for(tf.constant(kernel), bounds)
    lattice = _lattice(kernel, grid, quantizer.learn_range)
    by_group = Lattice(*(as_groups(values, groups) for values in lattice))
    rounded = compensated(as_groups(kernel, groups), by_group, fitted, judging)
    if not judging.error(rounded) < before:
        return

    factor = 1 if (own := step.rounding_factor()) is None else np.asarray(own)
    editing.set_kernel(step, from_groups(rounded, kernel.shape) * _JUST_INSIDE / factor)
    if quantizer.learn_range:
        quantizer.bounds.assign(bounds)
    if shifts:
        editing.shift_product(step, np.ravel(means.y - means.x @ rounded) / factor)


def _lattice(kernel: np.ndarray, grid: Grid, stores_range: bool) -> Lattice:
    """Returns the values that each weight may take.

    Pruned weights stay 0. If the range follows the weights, the extreme weights are fixed at their
    nearest grid points, so that the range does not move.
    """
    scale, zero_point = (np.broadcast_to(v, kernel.shape) for v in grid.broadcast(kernel.shape))
    ends = grid.element.quant_min, grid.element.quant_max
    free = Lattice(scale, *(np.float32(end) - zero_point for end in ends))
    is_fixed = (kernel == 0) if stores_range else (kernel == 0) | _extremes(kernel, grid.format)
    steps = np.rint(free.nearest(kernel) / scale)
    return Lattice(scale, np.where(is_fixed, steps, free.low), np.where(is_fixed, steps, free.high))


def _extremes(kernel: np.ndarray, fmt: Format) -> np.ndarray:
    """Returns a mask of the weights that are the least or greatest of those sharing a scale."""
    matrix = kernel.reshape(-1, kernel.shape[-1] if fmt.per_channel else 1)
    size = fmt.group_size or len(matrix)
    starts = np.arange(0, len(matrix), size)
    low, high = (
        pick.reduceat(matrix, starts).repeat(size, axis=0)[: len(matrix)]
        for pick in (np.minimum, np.maximum)
    )
    return ((matrix == low) | (matrix == high)).reshape(kernel.shape)
