"""Proposes rules that should meet a budget, by simulation alone."""

import bisect
import itertools
from typing import NamedTuple

import numpy as np

from keras_qdq._schemes import Rule
from keras_qdq._search.globs import Globs
from keras_qdq._search.ladder import by_name
from keras_qdq._search.mixes import Costs, Harms
from keras_qdq._search.simulation import Simulation
from keras_qdq._search.trials import Bench, Rung, members_of

AS_GOOD = 1.05
"""Without `max_error`, a cheaper mix is preferred if it has at most this times the least error."""


class Proposal(NamedTuple):
    rules: list[Rule]
    cost: float
    weight_bytes: float
    error: float


class Proposer:
    def __init__(self, bench: Bench, rungs: list[Rung], costs: Costs) -> None:
        self._bench, self._rungs, self._costs = bench, rungs, costs
        self._simulation = simulation = Simulation(rungs)
        self._harms = Harms(costs, simulation.knobs, simulation.harms(bench.batches))
        members = members_of(bench.base.model).values()
        norms = ((getattr(member.layer, "batch_norm", None), member.path) for member in members)
        self._globs = Globs(costs, {norm.name: path for norm, path in norms if norm})
        self._errors: dict[bytes, float] = {}

    def propose(self, max_error: float | None, weight_bytes: float) -> Proposal:
        costs, start = self._costs, self._widest_within(weight_bytes)
        is_open = costs.is_allowed
        if max_error is None:  # Then the weights keep all the bits that fit the size limit.
            max_error = self._error(start) * AS_GOOD
            is_open = is_open & (costs.bytes == costs.bytes[np.arange(len(start)), start, None])
        mix = self._cheapest(start, is_open, max_error, np.inf)
        # The next move adds too much error, but some later moves may not.
        mix = self._cheapest(mix, is_open, max_error, max_error**2 - self._error(mix) ** 2)
        return self._as_rules(mix, weight_bytes)

    def propose_within(self, weight_bytes: float, times: np.ndarray, time: float) -> Proposal:
        """Returns the most accurate mix within both limits. `times` is a table as in `Costs`."""
        costs = self._costs
        for mix in self._harms.descent(self._widest_within(weight_bytes), times, costs.is_allowed):
            if costs.of(times, mix) <= time:
                break
        return self._as_rules(mix, weight_bytes)

    def _as_rules(self, mix: np.ndarray, weight_bytes: float) -> Proposal:
        costs = self._costs
        patterns, mix = self._globs.cover(mix, weight_bytes - costs.of(costs.bytes, mix))
        rules = [Rule(pattern, by_name(self._rungs[rung].scheme)) for pattern, rung in patterns]
        cost, size = (costs.of(table, mix) for table in (costs.total, costs.bytes))
        return Proposal(rules, cost, size, self._error(mix))

    def _cheapest(
        self, start: np.ndarray, is_open: np.ndarray, max_error: float, slack: float
    ) -> np.ndarray:
        mixes = list(self._harms.descent(start, self._costs.total, is_open, slack))
        return mixes[bisect.bisect_right(mixes, max_error, lo=1, key=self._error) - 1]

    def _widest_within(self, weight_bytes: float) -> np.ndarray:
        """Returns the widest mix whose weights fit in `weight_bytes`, or else the smallest mix."""
        costs, mixes = self._costs, []
        for mix in self._harms.descent(costs.widest(), costs.bytes, costs.is_allowed):
            mixes.append(mix)
            if costs.of(costs.bytes, mix) <= weight_bytes:
                break
        # The last move may have freed more than was needed.
        for earlier, later in reversed(list(itertools.pairwise(mixes))):
            undone = np.where(earlier != later, earlier, mix)
            mix = undone if costs.of(costs.bytes, undone) <= weight_bytes else mix
        return mix

    def _error(self, mix: np.ndarray) -> float:
        knobs, model = self._harms.knobs_on(mix), self._rungs[-1].model
        if (key := knobs.tobytes()) not in self._errors:
            self._simulation.set(knobs)
            self._errors[key] = self._bench.reference.error_of(model, self._simulation.infer)
        return self._errors[key]
