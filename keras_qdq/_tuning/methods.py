"""Ways to choose, from a histogram, where a range should clip."""

from collections.abc import Callable

import numpy as np

from keras_qdq._tuning.histogram import Histogram
from keras_qdq.ops._layer_ops import IntType

Bounds = tuple[float, float]

# Shares of the widest range to try: finely near the top, and far down for data with outliers.
_SHARES = np.concatenate([np.geomspace(1, 0.1, 64, endpoint=False), np.geomspace(0.1, 1e-3, 48)])
_ENTROPY_BINS = 2048


def by_percentile(histogram: Histogram, percentile: float) -> Bounds:
    """Clips `100 - percentile` percent of the values at each end."""
    edges, counts = histogram.bins()
    edges[len(counts) // 2 : len(counts) // 2 + 2] = 0
    tail = histogram.total * (1 - percentile / 100)

    def cut(edges: np.ndarray, counts: np.ndarray) -> float:
        passed = np.cumsum(counts)
        i = int(np.argmax(passed > tail))
        return edges[i + 1] + (edges[i] - edges[i + 1]) * (passed[i] - tail) / counts[i]

    return min(cut(edges, counts), 0.0), max(cut(edges[::-1], counts[::-1]), 0.0)


def by_squared_error(histogram: Histogram, fmt: IntType) -> Bounds:
    """The range with the least error from clipping and rounding together."""
    edges, counts = _nonzero_bins(histogram)
    used = counts > 0
    left, right, counts = edges[:-1][used], edges[1:][used], counts[used]
    # The bin of an extreme value may have been cut down to a point.
    right = np.maximum(right, left + np.abs(left) * 1e-6)
    ends, density = np.stack([left, right]), counts / (right - left)

    def error(bounds: Bounds) -> float:
        scale, lowest, highest = _grid(bounds, fmt)
        steps = ends / scale
        nearest = np.clip(np.rint(steps), lowest, highest)
        offset = steps - nearest
        integral = nearest / 12 + offset * offset * offset / 3  # Of the squared error, from 0.
        return float(density @ (integral[1] - integral[0])) * scale**3

    return _search(error, histogram.widest(), fmt)


def by_entropy(histogram: Histogram, fmt: IntType) -> Bounds:
    """The range that loses the least information: the KL divergence of TensorRT's calibrator."""
    edges, counts = _nonzero_bins(histogram)
    even_edges = np.linspace(*histogram.widest(), _ENTROPY_BINS + 1)
    # Interpolation can't see the counts at the very ends, where bins may be single points.
    passed = np.interp(even_edges[1:-1], edges[1:], np.cumsum(counts)) / counts.sum()
    shares = np.diff(passed, prepend=0, append=1)
    centers = (even_edges[:-1] + even_edges[1:]) / 2

    def divergence(bounds: Bounds) -> float:
        scale, lowest, highest = _grid(bounds, fmt)
        start, stop = np.searchsorted(centers, [(lowest - 0.5) * scale, (highest + 0.5) * scale])
        if stop - start < min(highest - lowest, _ENTROPY_BINS // 2):
            return np.inf  # These bins are too coarse to judge so fine a grid.
        kept, clipped = shares[start:stop], shares[start:stop].copy()
        clipped[0] += shares[:start].sum()
        clipped[-1] += shares[stop:].sum()
        used = clipped > 0
        level = (np.rint(centers[start:stop][used] / scale) - lowest + 1).astype(int)
        # Each level's share is spread evenly over its bins. What was clipped is not made up for.
        spread = np.bincount(level, kept[used])[level] / np.bincount(level)[level]
        return float(clipped[used] @ np.log(clipped[used] / np.maximum(spread, 1e-12)))

    return _search(divergence, histogram.widest(), fmt)


def _nonzero_bins(histogram: Histogram) -> tuple[np.ndarray, np.ndarray]:
    """Every grid holds zero exactly, so the zeros that a ReLU makes have no say."""
    edges, counts = histogram.bins()
    counts[len(counts) // 2] = 0
    return edges, counts


def _search(cost: Callable[[Bounds], float], widest: Bounds, fmt: IntType) -> Bounds:
    """Shrinks both ends together and then, if the grid can be lopsided, each by itself."""
    low, high = widest
    best = min(((low * share, high * share) for share in _SHARES), key=cost)
    if low < 0 < high and not fmt.symmetric:
        for _ in range(2):
            best = min([(low * share, best[1]) for share in _SHARES], key=cost)
            best = min([(best[0], high * share) for share in _SHARES], key=cost)
    return best


def _grid(bounds: Bounds, fmt: IntType) -> tuple[float, int, int]:
    """The scale, and the ends in steps from zero. `ops.grid` is too slow for a search."""
    low, high = bounds
    if fmt.symmetric:
        scale = max(high / fmt.quant_max, low / fmt.quant_min if fmt.quant_min else 0)
        return scale or 1 / fmt.quant_max, fmt.quant_min, fmt.quant_max
    steps = fmt.quant_max - fmt.quant_min
    scale = (high - low) / steps
    lowest = round(low / scale)
    return scale, lowest, lowest + steps
