"""Compares the native kernels, on any device, with the portable implementation on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq.ops import _portable, _portable_raw
from keras_qdq.ops._types import Affine, RangeOptions, compute_dtype

# One case for each loop of the native kernels: channels that fill whole vectors, an odd number of
# channels, and long runs.
SMALL_CASES = [((70, 24), tf.float32), ((9, 13), tf.float16), ((3, 301), tf.float32)]

_ELEMENT = IntType.of_width(8)
_RELU6 = 0.0, 6.0


class Job(NamedTuple):
    """One use of a native kernel and its portable implementation, as functions of one tensor."""

    native: Callable[[tf.Tensor], Sequence[tf.Tensor]]
    portable: Callable[[tf.Tensor], Sequence[tf.Tensor]]
    has_sums: bool = False
    """Whether the results have sums, which vary with their order. Other results must be equal."""


def sample(shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    return tf.cast(2 * np.random.default_rng(0).standard_normal(shape, np.float32), dtype)


def differences(
    ops: Any, device: str, cases: Sequence[tuple[Sequence[int], tf.DType]] = SMALL_CASES
) -> list[str]:
    """Returns the names of the jobs with wrong results on `device`. An op's error propagates."""
    wrong = []
    for shape, dtype in cases:
        with tf.device("CPU"):
            x, all_jobs = sample(shape, dtype), jobs(ops, shape, dtype)
        for name, job in all_jobs.items():
            with tf.device(device):
                results = job.native(x)
            with tf.device("CPU"):
                pairs = zip(results, job.portable(x), strict=True)
                if not all(_agree(result, wanted, job.has_sums) for result, wanted in pairs):
                    wrong.append(f"{name} ({dtype.name}{list(shape)})")
    return wrong


def _agree(result: tf.Tensor, wanted: tf.Tensor, has_sums: bool) -> bool:
    share = (1e-4 if wanted.dtype.size >= 4 else 2**-7) if has_sums else 0
    result, wanted = (tensor.numpy().astype(np.float64) for tensor in (result, wanted))
    return bool(np.all(np.abs(result - wanted) <= share * np.abs(wanted).max()))


def jobs(ops: Any, shape: Sequence[int], dtype: tf.DType) -> dict[str, Job]:
    """Returns jobs for tensors of this shape, which together run every pass of the kernels."""
    real = compute_dtype(dtype)
    ramp = tf.cast(tf.linspace(0.5, 1.5, shape[-1]), real)
    batch_norm = Affine(ramp - 1, ramp, ramp / 9, ramp / 4, tf.ones([], real))
    known, blank = tf.constant([-1.0, 3.0]), tf.zeros([2, shape[0]])
    low, high = tf.constant(-1, dtype), tf.constant(3, dtype)
    return {
        "frozen": _quantize(ops, known, None, 0.0, None),
        "observing": _quantize(ops, known, None, 1.0, None),
        "observing, after batch norm": _quantize(ops, known, None, 1.0, batch_norm),
        "first batch, per channel": _quantize(ops, blank, 0, 1.0, None),
        "gradient": _gradient(ops, real, "mask", None),
        "gradient, learned range": _gradient(ops, real, "learned", Affine(ramp - 1, ramp)),
        "gradient, through batch norm": _gradient(ops, real, "mask", batch_norm),
        "batch statistics": Job(
            lambda x: ops.keras_qdq_channel_moments(x, 1.0, real),
            lambda x: _portable.channel_moments(x, tf.constant(1.0)),
            has_sums=True,
        ),
        "bounds": Job(
            lambda x: [ops.keras_qdq_finite_bounds(x, [-1])],
            lambda x: [_portable.finite_bounds(x, -1)],
        ),
        "fake_quantize": _fake_quantize(ops, ramp / 16),
        "V4, given range": _v4(ops, low, high, given=True),
        "V4, found range": _v4(ops, low, high, given=False),
        "V4Grad": Job(
            lambda x: ops.keras_qdq_quantize_and_dequantize_v4_grad(x, x, low, high)[:1],
            lambda x: _portable_raw.range_gradient(x, x, low, high, None)[:1],
        ),
    }


def _quantize(
    ops: Any, bounds: tf.Tensor, axis: int | None, observe: float, affine: Affine | None
) -> Job:
    attrs = {"axis": [] if axis is None else [axis], "floor": _RELU6[0], "ceiling": _RELU6[1]}
    attrs |= {**vars(_ELEMENT), "gradient": "mask", "momentum": 0.75}
    options = _ELEMENT, axis, 1.0, observe, 0.75, None, _RELU6, affine, "mask"
    return Job(
        lambda x: ops.keras_qdq_quantize(x, bounds, 1.0, observe, [], list(affine or ()), **attrs),
        lambda x: _portable.quantize(x, bounds, *options),
    )


def _gradient(ops: Any, real: tf.DType, gradient: str, affine: Affine | None) -> Job:
    """Returns a job for the backward pass, in which `x` also serves as the upstream gradient."""
    grid = [tf.constant(0.02, real), tf.constant(-100, real)]
    fields = [field for field in affine or () if field is not None]
    sources = [*(grid if gradient == "learned" else ()), *fields[:2]]

    def native(x: tf.Tensor) -> Sequence[tf.Tensor]:
        dx, *others = ops.keras_qdq_snap_grad(
            x, x, *grid, fields, -128, 127, gradient=gradient, floor=_RELU6[0], ceiling=_RELU6[1]
        )
        return [dx, *(others if gradient == "learned" else others[2:])[: len(sources)]]

    def portable(x: tf.Tensor) -> Sequence[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([x, *sources])
            t = _portable.activate(x, affine, _RELU6)
            y = tf.cast(_portable.snap(t, grid[0], grid[1], _ELEMENT, None, gradient), x.dtype)
        return tape.gradient(y, [x, *sources], x)

    return Job(native, portable, has_sums=affine is not None)


def _fake_quantize(ops: Any, scale: tf.Tensor) -> Job:
    zero_point = tf.zeros_like(scale)
    return Job(
        lambda x: [ops.keras_qdq_snap(x, scale, zero_point, -128, 127, [-1])],
        lambda x: [_portable.snap(x, scale, zero_point, _ELEMENT, -1, "mask")],
    )


def _v4(ops: Any, low: tf.Tensor, high: tf.Tensor, given: bool) -> Job:
    options = RangeOptions(True, False, given, "HALF_TO_EVEN", None)
    return Job(
        lambda x: [ops.keras_qdq_quantize_and_dequantize_v4(x, low, high, range_given=given)],
        lambda x: [_portable_raw.quantize_and_dequantize(x, low, high, 8, options, True)],
    )
