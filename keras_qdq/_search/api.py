"""`search_rules`: simulates many mixes of schemes, and builds and measures the promising ones."""

import math
import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_qdq._progress import without_weights_progress
from keras_qdq._schemes import Rule, Scheme, check_choice, check_flags, get_scheme
from keras_qdq._search.ladder import by_name, narrower_schemes, wider_schemes
from keras_qdq._search.mixes import Costs
from keras_qdq._search.proposals import AS_GOOD, Proposer
from keras_qdq._search.trials import Bench, MeasuredRules, Rung
from keras_qdq._targets import NAMES

_DEFAULT_ERROR = 0.05
_MOST_TRIALS = 4
_MARGIN = 0.95


class FoundRules(list[Rule]):
    """The list of `Rule`s that `search_rules` returns. It prints as code that you can paste."""

    error: float
    """The relative RMS error of the worst output, measured on the calibrated model."""
    size_bytes: int
    """The size of the target's file or, without a target, of the weights, scales and biases."""

    def __repr__(self) -> str:
        lines = "".join(f"    Rule({rule.match!r}, {rule.scheme!r}),\n" for rule in self)
        return f"[  # {self.error:.2%} error, {self.size_bytes:,} bytes\n{lines}]"


def search_rules(
    model: keras.Model,
    data: Any,
    scheme: Scheme | str = "int8",
    *,
    target: str | None = None,
    max_error: float | None = None,
    max_bytes: int | None = None,
    samples: int = 128,
    verbose: bool = True,
) -> FoundRules:
    """Finds which layers need more bits than `scheme` has, and returns rules for them.

    It needs a few hundred samples, no labels and no training. Layers are widened from `scheme`
    through `"w4a8"` and `"int8"` to `"w8a16"`, as far as `target` can run them, and never to float.
    If the activations are float or dynamic, only the weights are widened. Layers are narrowed to
    4-bit weights only to meet `max_bytes`.

    With `max_error`, it looks for the cheapest mix of schemes that is accurate enough. With only
    `max_bytes`, it looks for the most accurate mix that fits. With both, it looks for the cheapest
    mix that meets both. The cost of a mix is

        cost = bytes / base_bytes + work / base_work

    Here `bytes` is the size of the weights, scales and biases. `work` is the sum over the layers of
    their multiply-adds times their activation bits. `base_bytes` and `base_work` are those of the
    model with `scheme` in every layer, which therefore costs 2. For example, from `"w4a8"`, 8-bit
    weights in a layer that has 10% of the bytes add about 0.1. Giving 16-bit activations to a layer
    that has 30% of the multiply-adds adds about 0.3.

    The search starts with every layer at its widest. There, one backward pass estimates the error
    that narrowing each tensor would cause, which also reveals errors that hide each other in the
    narrow model. A simulation then narrows the layers, first those that add the least error for the
    cost that they save. Last, up to four of these mixes are built and measured. They are calibrated
    by `"minmax"`, or by `"mse"` if activations have fewer than 8 bits.

    The search is greedy, so a cheaper mix may exist. A rule may widen a few more layers than it
    must, if that makes the list shorter.

    Args:
        model: The float model. It is not changed.
        data: Samples in any form that `calibrate` takes. The data may be endless.
        scheme: The scheme of the layers that no rule matches, as in `quantize_model`.
        target: Where the model will run, as in `quantize_model`.
        max_error: The largest relative RMS error that any output may have. For an integer output,
            it is the share of values that may differ. It defaults to 0.05 if there is no
            `max_bytes`.
        max_bytes: The largest size of the target's file. Without a target, it limits the weights,
            scales and biases, as `report` counts them.
        samples: The most samples to read, from the start of `data`.
        verbose: Whether to print each model that is tried, or why the target refuses a mix.

    Returns:
        A list of `Rule`s for `quantize_model`, with the measured `error` and `size_bytes` as
        attributes. It prints as code, so you can search once and paste the result. Name your
        layers for that, since Keras numbers unnamed layers anew in each model. If no mix meets
        the budget, the result is the nearest mix, and a warning says so.

    Raises:
        ValueError: If a budget is out of range, if the data is empty or does not match the model's
            inputs, or if the target can't run the model under `scheme`.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> x = np.random.default_rng(0).normal(size=(64, 4))
        >>> rules = search_rules(model, x, "w4a8", max_error=0.02, verbose=False)
        >>> q = qdq.quantize_model(model, "w4a8", rules=rules)
    """
    check_choice("target", target, (None, *NAMES))
    check_flags(verbose=verbose)
    check_budget("max_error", max_error, "a share from 0 to 1, such as 0.05 for 5%", below=1)
    check_budget("max_bytes", max_bytes, "a positive number of bytes")
    if max_error is None and max_bytes is None:
        max_error = _DEFAULT_ERROR
    with without_weights_progress():
        bench = Bench(model, data, get_scheme(scheme), target, samples)
        search = _Search(bench, max_error, math.inf if max_bytes is None else max_bytes, verbose)
        best = search.run()
    if miss := search.miss(best):
        warnings.warn(miss, stacklevel=2)
    found = FoundRules(best.rules)
    found.error, found.size_bytes = best.error, best.size_bytes
    return found


def check_budget(name: str, value: Any, meaning: str, below: float = math.inf) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 < value < below):
        raise ValueError(f"`{name}` must be {meaning}. Received: {name}={value!r}")


class _Search:
    def __init__(
        self, bench: Bench, max_error: float | None, max_bytes: float, verbose: bool
    ) -> None:
        self._bench, self._verbose = bench, verbose
        self._max_error, self._max_bytes = max_error, max_bytes

    def run(self) -> MeasuredRules:
        base = self._bench.base
        self._tell(repr(by_name(base.scheme)), base.trial)
        is_too_large = base.trial.size_bytes > self._max_bytes
        if self._max_error and base.trial.error <= self._max_error and not is_too_large:
            return base.trial
        below = self._climb(narrower_schemes(base.scheme) if is_too_large else [])
        rungs = [*below, base, *self._climb(wider_schemes(base.scheme))]
        costs = Costs(rungs, len(below), self._bench.batches[0])
        tried = [
            (rung.trial, costs.of(costs.total, np.where(costs.is_allowed[:, n], n, len(below))))
            for n, rung in enumerate(rungs)
        ]
        could_fit = rungs[0].trial.size_bytes <= self._max_bytes
        could_meet = rungs[-1].trial.error <= (self._max_error or math.inf)
        is_bound_by_size = rungs[-1].trial.size_bytes > self._max_bytes
        if len(rungs) > 1 and could_fit and (could_meet or is_bound_by_size):
            other_bytes = base.trial.size_bytes - costs.bytes[:, costs.base].sum()
            least_bytes = np.where(costs.is_allowed, costs.bytes, np.inf).min(axis=1).sum()
            tried += self._mixes(Proposer(self._bench, rungs, costs), other_bytes, least_bytes)
        return self._best(tried)

    def _climb(self, schemes: list[Scheme]) -> list[Rung]:
        for rung in (rungs := self._bench.climb(schemes)):
            self._tell(repr(by_name(rung.scheme)), rung.trial)
        return rungs

    def _mixes(
        self, proposer: Proposer, other_bytes: float, least_bytes: float
    ) -> Iterator[tuple[MeasuredRules, float]]:
        """Yields each mix that it builds, with its cost. Each one corrects the next one's budgets.

        `other_bytes` is the part of the size that is not weights. `least_bytes` is the size of the
        weights in their narrowest formats.
        """
        goal, room = self._max_error, self._max_bytes - other_bytes
        proposed: list[list[Rule]] = []
        while len(proposed) < _MOST_TRIALS:
            if (proposal := proposer.propose(goal, room)).rules in proposed:
                return
            proposed.append(proposal.rules)
            yield (trial := self._tried(proposal.rules)), proposal.cost
            if (excess := trial.size_bytes - self._max_bytes) > 0:
                room = proposal.weight_bytes - excess
                if room < least_bytes:  # Some layers save bytes only when narrowed together.
                    room = (proposal.weight_bytes + least_bytes) / 2
            elif goal and self._max_error and trial.error:
                corrected = proposal.error * max(self._max_error / trial.error, 0.5) * _MARGIN
                if trial.error <= self._max_error and corrected < goal / _MARGIN**2:
                    return
                goal = corrected
            else:
                return

    def _tried(self, rules: list[Rule]) -> MeasuredRules:
        title = f"{len(rules)} rule{'s' * (len(rules) != 1)}"
        try:
            _, trial = self._bench.run(rules)
        except ValueError as error:  # The target runs each scheme, but not this mix of them.
            if self._verbose:
                print(f"{title}: refused. {error}")
            return MeasuredRules(rules, math.inf, self._bench.base.trial.size_bytes)
        self._tell(title, trial)
        return trial

    def _best(self, tried: list[tuple[MeasuredRules, float]]) -> MeasuredRules:
        fitting = [(trial, cost) for trial, cost in tried if trial.size_bytes <= self._max_bytes]
        if not fitting:
            return min((trial for trial, _ in tried), key=lambda t: (t.size_bytes, t.error))
        least = min(trial.error for trial, _ in fitting)
        limit = max(self._max_error, least) if self._max_error else least * AS_GOOD**2
        return min((pair for pair in fitting if pair[0].error <= limit), key=lambda p: p[1])[0]

    def miss(self, best: MeasuredRules) -> str | None:
        if best.size_bytes > self._max_bytes:
            return (
                f"No mix of formats fits in max_bytes={self._max_bytes:,}. These rules give the "
                f"smallest, of {best.size_bytes:,} bytes. Raise the budget, or shrink the model."
            )
        if self._max_error and best.error > self._max_error:
            within = f" in {self._max_bytes:,} bytes" * math.isfinite(self._max_bytes)
            return (
                f"No mix of integer formats meets max_error={self._max_error:g}{within}. These "
                f"rules give the least error, {best.error:.3g}. `optimize_weights` or training may "
                "lower it, and `report` names the layers to keep in float."
            )
        return None

    def _tell(self, title: str, trial: MeasuredRules) -> None:
        if self._verbose:
            print(f"{title}: {trial.error:.2%} error, {trial.size_bytes:,} bytes")
