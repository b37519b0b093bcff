"""The calibration methods, each of which chooses from a histogram where a range should clip."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_qdq._formats import IntType
from keras_qdq._tuning.histogram import Histogram
from keras_qdq.ops import _layer_ops as ops

Bounds = tuple[float, float]

# The shares of the widest range to try. They are dense near 1, and go far down in case of outliers.
_SHARES = np.concatenate([np.geomspace(1, 0.1, 64, endpoint=False), np.geomspace(0.1, 1e-3, 48)])
_ENTROPY_BINS = 2048


def by_percentile(histogram: Histogram, percentile: float) -> Bounds:
    """Returns the range that clips `100 - percentile` percent of the values at each end."""
    edges, counts = histogram.bins()
    edges[len(counts) // 2 : len(counts) // 2 + 2] = 0
    tail = histogram.total * (1 - percentile / 100)

    def cut(edges: np.ndarray, counts: np.ndarray) -> float:
        passed = np.cumsum(counts)
        i = int(np.argmax(passed > tail))
        return edges[i + 1] + (edges[i] - edges[i + 1]) * (passed[i] - tail) / counts[i]

    return min(cut(edges, counts), 0.0), max(cut(edges[::-1], counts[::-1]), 0.0)


def by_squared_error(histogram: Histogram, element: IntType) -> Bounds:
    """Returns the range with the least squared error from clipping and rounding together."""
    edges, counts = _nonzero_bins(histogram)
    used = counts > 0
    left, right, counts = edges[:-1][used], edges[1:][used], counts[used]
    # The bin of an extreme value may have been cut down to a point.
    right = np.maximum(right, left + np.abs(left) * 1e-6)
    ends, density = np.stack([left, right]), counts / (right - left)

    def error(scale: float, lowest: int, highest: int) -> float:
        steps = ends / scale
        nearest = np.clip(np.rint(steps), lowest, highest)
        offset = steps - nearest
        integral = nearest / 12 + offset * offset * offset / 3  # Integrates the error² from 0.
        return float(density @ (integral[1] - integral[0])) * scale**3

    return _search(error, histogram.widest(), element)


def by_entropy(histogram: Histogram, element: IntType) -> Bounds:
    """Returns the range with the least KL divergence, in the manner of TensorRT's calibrator."""
    edges, counts = _nonzero_bins(histogram)
    even_edges = np.linspace(*histogram.widest(), _ENTROPY_BINS + 1)
    # Interpolation can't see the counts at the very ends, where bins may be single points.
    passed = np.interp(even_edges[1:-1], edges[1:], np.cumsum(counts)) / counts.sum()
    shares = np.diff(passed, prepend=0, append=1)
    centers = (even_edges[:-1] + even_edges[1:]) / 2

    def divergence(scale: float, lowest: int, highest: int) -> float:
        start, stop = np.searchsorted(centers, [(lowest - 0.5) * scale, (highest + 0.5) * scale])
        if stop - start < min(highest - lowest, _ENTROPY_BINS // 2):
            return np.inf  # These bins are too coarse to judge so fine a grid.
        kept, clipped = shares[start:stop], shares[start:stop].copy()
        clipped[0] += shares[:start].sum()
        clipped[-1] += shares[stop:].sum()
        used = clipped > 0
        level = (np.rint(centers[start:stop][used] / scale) - lowest + 1).astype(int)
        # Each level's share is spread evenly over its bins. Clipped values are not added back.
        spread = np.bincount(level, kept[used])[level] / np.bincount(level)[level]
        return float(clipped[used] @ np.log(clipped[used] / np.maximum(spread, 1e-12)))

    return _search(divergence, histogram.widest(), element)


def _nonzero_bins(histogram: Histogram) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bins without the zeros, such as a ReLU's, since every grid holds zero exactly."""
    edges, counts = histogram.bins()
    counts[len(counts) // 2] = 0
    return edges, counts


def _search(cost: Callable[[float, int, int], float], widest: Bounds, element: IntType) -> Bounds:
    """Returns the range with the least `cost`.

    It shrinks both ends together and then, if the zero point is free, each end separately. `cost`
    takes a grid's scale, and its lowest and highest integer minus the zero point.
    """

    def cheapest(lows: Any, highs: Any) -> Bounds:
        candidates = np.stack(np.broadcast_arrays(lows, highs))
        scales, zeros = (v.numpy().tolist() for v in ops.grid(np.float32(candidates), element))
        ends, pairs = (element.quant_min, element.quant_max), zip(scales, zeros, strict=True)
        costs = [cost(scale, *(end - int(zero) for end in ends)) for scale, zero in pairs]
        return tuple(candidates[:, np.argmin(costs)])

    low, high = widest
    best = cheapest(low * _SHARES, high * _SHARES)
    if low < 0 < high and not element.symmetric:
        for _ in range(2):
            best = cheapest(low * _SHARES, best[1])
            best = cheapest(best[0], high * _SHARES)
    return best
