"""Summaries of a stream of values, which do not depend on its order or on how it is batched."""

import numpy as np

# The high 16 bits of a float32 magnitude are the index of its bin. That gives 128 bins per octave.
_DROPPED_BITS = 16
_BINS = 20 * 128


class Extremes:
    """Tracks the least and greatest finite value. Until it has seen one, `least > greatest`."""

    def __init__(self) -> None:
        self.least, self.greatest = np.inf, -np.inf

    def add(self, values: np.ndarray) -> None:
        self._take_extremes(values)

    def _take_extremes(self, values: np.ndarray) -> np.ndarray:
        """Updates the extremes, and returns the finite values."""
        least, greatest = values.min(initial=np.inf), values.max(initial=-np.inf)
        if values.size and not (np.isfinite(least) and np.isfinite(greatest)):
            return self._take_extremes(values[np.isfinite(values)])
        self.least, self.greatest = min(self.least, least), max(self.greatest, greatest)
        return values

    def widest(self) -> tuple[float, float]:
        """Returns the smallest range that holds zero and all values."""
        return min(float(self.least), 0.0), max(float(self.greatest), 0.0)


class Histogram(Extremes):
    """Counts in log-spaced bins, each under 0.8% wide, for the 20 octaves below the largest value.

    The edges are fixed, so a larger value never splits a bin: it only pushes the smallest
    magnitudes out, and they count as zeros from then on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self._top = _BINS
        # Positive values in row 0 and negative ones in row 1; column `i` is bin `_top - i`.
        self._counts = np.zeros((2, _BINS), np.int64)

    def add(self, values: np.ndarray) -> None:
        values = self._take_extremes(values).ravel()
        self.total += values.size
        low, high = self.widest()
        top = max(int(np.float32(max(abs(low), high)).view(np.uint32)) >> _DROPPED_BITS, self._top)
        if top > self._top:
            shift = min(top - self._top, _BINS)
            self._counts = np.pad(self._counts, [(0, 0), (shift, 0)])[:, :_BINS]
            self._top = top
        keys = values.view(np.uint32) >> _DROPPED_BITS
        by_sign = np.bincount(keys, minlength=2 ** (32 - _DROPPED_BITS)).reshape(2, -1)
        self._counts += by_sign[:, top : top - _BINS : -1]

    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ascending edges and the counts between them. The middle bin holds zeros."""
        keys = np.arange(self._top - _BINS + 1, self._top + 2, dtype=np.uint32)
        magnitudes = (keys << _DROPPED_BITS).view(np.float32).astype(np.float64)
        edges = np.clip(np.concatenate([-magnitudes[::-1], magnitudes]), *self.widest())
        positive, negative = self._counts
        zeros = self.total - self._counts.sum()
        return edges, np.concatenate([negative, [zeros], positive[::-1]])
