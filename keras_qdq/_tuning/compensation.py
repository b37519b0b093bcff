"""Rounds a weight matrix to minimize the error of its products, and not of its entries.

For inputs `X`, target outputs `Y` and float weights `W`, it looks for the `Q` on the grid that
minimizes

    |X Q - Y|^2 + |sqrt(D) (Q - W)|^2.

The diagonal damping `D` keeps `Q` from overfitting the samples. With the Cholesky factor `U` of
`X'X + D`, the sum equals `|U (Q - W) - t|^2` plus a constant, where `U' t = X' (Y - X W)`. `U` is
triangular, so going up from its last row, each row has one weight left to choose. That weight is
rounded to the value that best compensates for the weights chosen before it. This is Babai's
nearest-plane algorithm. With `Y = X W` it is GPTQ (Frantar et al., 2023). A different `Y` lets it
undo a part of the error of earlier layers. A few sweeps of coordinate descent then revise the early
choices, which were made without knowing the later ones.

Every array has a leading axis for the groups of a convolution. Each group is a separate problem.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

_DAMPINGS = (0.01, 0.1, 1.0, 10.0)
"""The strengths of damping to try, as multiples of the diagonal of `X'X`."""
_WIDEST_PROBLEM = 6144
"""A matrix with more inputs than this is solved in parts, one after the other."""
_SWEEPS = 2
_PANEL = 128
"""Rows are rounded in blocks of this size. One matrix product passes a block's errors on."""


class Lattice(NamedTuple):
    """The values that each weight may take: `scale` times an integer from `low` to `high`."""

    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def nearest(self, values: np.ndarray) -> np.ndarray:
        codes = np.rint(values / self.scale)
        return np.minimum(np.maximum(codes, self.low), self.high) * self.scale

    def of_inputs(self, index: np.ndarray | slice | int) -> "Lattice":
        return Lattice(*(values[:, index] for values in self))


class Examples(NamedTuple):
    """Inputs of a layer, and the products that it should give for them."""

    x: np.ndarray
    """`[groups, rows, inputs]`"""
    y: np.ndarray
    """`[groups, rows, outputs]`"""

    def error(self, weights: np.ndarray) -> float:
        return float(np.square(self.y - self.x @ weights).sum(dtype=np.float64))


def compensated(
    weights: np.ndarray, lattice: Lattice, fitted: Examples, held_out: Examples
) -> np.ndarray:
    """Returns `weights`, of shape `[groups, inputs, outputs]`, rounded to `lattice`.

    The weights are fitted to the examples in `fitted`. Those in `held_out` choose the damping.
    """
    rounded, inputs = np.empty_like(weights), weights.shape[1]
    residual, held_residual = (own.y - own.x @ weights for own in (fitted, held_out))
    width = -(-inputs // -(-inputs // _WIDEST_PROBLEM))
    for start in range(0, inputs, width):
        part = np.s_[start : start + width]
        pairs = (fitted.x[..., part], residual), (held_out.x[..., part], held_residual)
        own = lattice.of_inputs(part)
        change = _best_change(weights[:, part], own, *(Examples(*pair) for pair in pairs))
        rounded[:, part] = own.nearest(weights[:, part] + change)
        for x, left in pairs if start + width < inputs else ():
            left -= x @ change
    return rounded


def _best_change(
    weights: np.ndarray, lattice: Lattice, fitted: Examples, held_out: Examples
) -> np.ndarray:
    """Returns the best `Q - W`. The `y` of the examples holds the residuals `Y - X W`."""
    transposed = fitted.x.swapaxes(1, 2)
    gram, pull = transposed @ fitted.x, transposed @ fitted.y
    # The weights of the strongest inputs are rounded first, while most others can still compensate.
    order = np.argsort(np.einsum("gii->i", gram), kind="stable")
    gram, pull = gram[:, order][:, :, order], pull[:, order]
    ordered, ordered_lattice = weights[:, order], lattice.of_inputs(order)
    energy = np.einsum("gii->gi", gram).copy()
    # Inputs that were rarely active hardly constrain their weights, so those get extra damping.
    stiffness = np.maximum(energy, np.median(energy, axis=1, keepdims=True))
    stiffness = np.maximum(stiffness, energy.mean(axis=1, keepdims=True) * 1e-3 + 1e-20)

    best = lattice.nearest(weights) - weights
    least, last = held_out.error(best), np.inf
    for damping in _DAMPINGS:
        np.einsum("gii->gi", gram)[:] = energy + damping * stiffness
        change = np.empty_like(weights)
        found = _nearest_plane(ordered, ordered_lattice, np.linalg.cholesky(gram), pull)
        for _ in range(_SWEEPS):
            _descend(found, ordered, ordered_lattice, gram, pull)
        change[:, order] = found
        if (error := held_out.error(change)) < least:
            best, least = change, error
        if error > last:
            break
        last = error
    return best


def _nearest_plane(
    weights: np.ndarray, lattice: Lattice, lower: np.ndarray, pull: np.ndarray
) -> np.ndarray:
    upper, target = lower.swapaxes(1, 2), np.asarray(tf.linalg.triangular_solve(lower, pull))
    change = np.zeros_like(weights)
    for stop in range(weights.shape[1], 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        panel = np.ascontiguousarray(upper[:, start:stop, start:stop])
        owed = target[:, start:stop] - upper[:, start:stop, stop:] @ change[:, stop:]
        own = change[:, start:stop]
        for n in reversed(range(stop - start)):
            wanted = owed[:, n] - (panel[:, n : n + 1, n + 1 :] @ own[:, n + 1 :])[:, 0]
            weight = weights[:, start + n]
            wanted = weight + wanted / panel[:, n, n, None]
            own[:, n] = lattice.of_inputs(start + n).nearest(wanted) - weight
    return change


def _descend(
    change: np.ndarray, weights: np.ndarray, lattice: Lattice, gram: np.ndarray, pull: np.ndarray
) -> None:
    """Does one sweep of coordinate descent: rounds each row again, given all other rows."""
    for start in range(0, weights.shape[1], _PANEL):
        rows = np.s_[start : start + _PANEL]
        panel, slope = gram[:, rows, rows].copy(), pull[:, rows] - gram[:, rows] @ change
        own, moved = weights[:, rows] + change[:, rows], np.zeros_like(slope)
        for n in range(own.shape[1]):
            left = slope[:, n] - (panel[:, n : n + 1, :n] @ moved[:, :n])[:, 0]
            wanted = own[:, n] + left / panel[:, n, n, None]
            moved[:, n] = lattice.of_inputs(start + n).nearest(wanted) - own[:, n]
        change[:, rows] += moved
