"""The search behind `compress`.

Size and latency do not depend on tuning, so each scheme is first priced after a quick calibration.
The schemes are then tuned and scored from the cheapest up, until one meets the budget. Last, the
code of `search_rules` mixes narrower and wider schemes layer by layer, and a bisection on the cost
finds the cheapest mix that meets the budget.
"""

import math
import warnings
from typing import NamedTuple

import keras
import numpy as np

from keras_qdq._compress import result
from keras_qdq._compress.judge import Judge
from keras_qdq._compress.pricing import Price, Pricer
from keras_qdq._compress.ram import RamFitter
from keras_qdq._compress.result import Trial
from keras_qdq._compress.samples import few_of
from keras_qdq._compress.schemes import fineness, has_finer_weights, ladders_for
from keras_qdq._data import ReadBatches
from keras_qdq._diagnosis import verdict
from keras_qdq._schemes import NAMED_SCHEMES, Rule, Scheme, get_scheme
from keras_qdq._search.ladder import by_name
from keras_qdq._search.mixes import Costs
from keras_qdq._search.proposals import Proposer
from keras_qdq._search.trials import Bench, quietly_quantized, set_ranges_quickly
from keras_qdq._targets.target import Target
from keras_qdq._tuning.optimize import optimize_weights
from keras_qdq._tuning.ranges import calibrate
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._quantizer import Quantizer

_WORTHWHILE = 0.92
"""Fewer bits, or a mix, are tried only if they may cost at most this share of the alternative."""
_MOST_MIXES = 4
_SAMPLES_FOR_MIXES = 64


class Budget(NamedTuple):
    max_drop: float
    minimize: str
    flash: float
    ram: float

    def cost_of(self, trial: Trial) -> float:
        return (trial.latency if self.minimize == "latency" else trial.size_bytes) or 0

    def excess(self, trial: Trial) -> float:
        """Returns the trial's largest ratio of memory use to limit. It fits at 1 or less."""
        return max((trial.size_bytes or 0) / self.flash, (trial.ram_bytes or 0) / self.ram)


class Search:
    def __init__(
        self,
        model: keras.Model,
        tuning: ReadBatches,
        target: Target,
        budget: Budget,
        judge: Judge,
        verbose: bool,
    ) -> None:
        self._source, self._tuning, self._target = model, tuning, target
        self._budget, self._judge, self._verbose = budget, judge, verbose
        self.pricer = Pricer(target, tuning[0])
        self.trials: list[Trial] = []
        self.best: tuple[Trial, keras.Model] | None = None
        """The cheapest trial that meets the budget or, until there is one, the nearest trial."""
        self._ram_fitter = RamFitter(budget.ram)

    def run(self) -> None:
        ladders = ladders_for(self._target)
        uniform = self._price_all([scheme for ladder in ladders for scheme in ladder])
        for trial in self._worth_scoring(uniform):
            if self._score(trial):
                break
        if self.best is None:
            self._score(min(uniform.values(), key=self._budget.excess))
        elif start := self._start_of_mixes(uniform):
            ladder = next(ladder for ladder in ladders if start in ladder)
            self._mix([scheme for scheme in ladder if scheme in uniform], start, uniform)

    def _worth_scoring(self, uniform: dict[Scheme, Trial]) -> list[Trial]:
        """Returns the trials that fit, cheapest first, except where fewer bits save too little."""
        budget = self._budget
        costs = {s: budget.cost_of(t) for s, t in uniform.items() if budget.excess(t) <= 1}
        kept: list[Scheme] = []
        for scheme in sorted(costs, key=fineness, reverse=True):
            finer = (costs[other] for other in kept if has_finer_weights(other, scheme))
            if costs[scheme] < min(finer, default=math.inf) * _WORTHWHILE:
                kept.append(scheme)
        return [uniform[scheme] for scheme in sorted(kept, key=costs.__getitem__)]

    def _price_all(self, schemes: list[Scheme]) -> dict[Scheme, Trial]:
        """Prices each scheme. If the target refuses them all, it raises the error for int8."""
        priced, refusals = {}, []
        for scheme in dict.fromkeys([NAMED_SCHEMES["int8"], *schemes]):
            try:
                priced[scheme] = self._priced(scheme, [])
                self._add(priced[scheme])
            except ValueError as error:
                refusals.append(error)
                self._add(Trial(by_name(scheme), [], result.REFUSED))
        if not priced:
            raise refusals[0]
        return priced

    def _priced(self, scheme: Scheme, rules: list[Rule]) -> Trial:
        model, price = self._price(scheme, rules)
        for_ram: list[Rule] = []
        if scheme.activations and scheme.activations.num_bits == 8:
            for_ram, price = self._ram_fitter.fit(
                model, price, lambda more: self._price(scheme, more + rules)[1]
            )
        trial = Trial(by_name(scheme), for_ram + rules, result.NOT_SCORED, *price[:3])
        if self._budget.excess(trial) > 1:
            trial.outcome = result.TOO_LARGE
        return trial

    def _price(self, scheme: Scheme, rules: list[Rule]) -> tuple[keras.Model, Price]:
        model = self._quantized(scheme, rules)
        set_ranges_quickly(model, few_of(model, self._tuning))
        return model, self.pricer.price(model)

    def _quantized(self, scheme: Scheme | str, rules: list[Rule]) -> keras.Model:
        return quietly_quantized(self._source, scheme, rules, self._target.name, self._tuning[0])

    def _score(self, trial: Trial) -> bool:
        """Tunes the trial's model as far as needed, and returns whether it meets the budget."""
        model = self._quantized(trial.scheme, trial.rules)
        widths = [quantizer.format.element.num_bits for quantizer in layers_of(model, Quantizer)]
        steps = (calibrate, optimize_weights) if min(widths, default=8) >= 8 else [optimize_weights]
        for tune in steps if widths else [None]:
            if tune:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # The score says more than the warnings do.
                    tune(model, self._tuning, verbose=False)
                trial.tuning = tune.__name__
            self._judge_model(trial, model, is_float=not widths)
            self._tell(trial)
            if trial.outcome == result.WITHIN:
                break
        if self.best is None or self._rank(trial) < self._rank(self.best[0]):
            self.best = trial, model
        return trial.outcome == result.WITHIN

    def _judge_model(self, trial: Trial, model: keras.Model, is_float: bool) -> None:
        judge, max_drop = self._judge, self._budget.max_drop
        drop, margin, _ = score = (0.0, 0.0, None) if is_float else judge.score(model)
        trial.drop, trial.margin, trial.samples = score
        trial.score = judge.float_score + (-drop if judge.higher_is_better else drop)
        if self._budget.excess(trial) > 1:
            trial.outcome = result.TOO_LARGE
        elif drop + margin > max_drop:
            trial.outcome = result.OVER if drop > max_drop else result.UNSURE
        else:  # Export would refuse a ruined model.
            found = None if is_float else verdict.recall(model)
            trial.outcome = result.RUINED if found and found.is_ruined else result.WITHIN

    def _rank(self, trial: Trial) -> tuple[bool, float]:
        if trial.outcome == result.WITHIN:
            return False, self._budget.cost_of(trial)
        return True, (trial.drop or 0) + (trial.margin or 0)

    def _cost_to_beat(self) -> float:
        has_failed, cost = self._rank(self.best[0]) if self.best else (True, 0)
        return math.inf if has_failed else cost * _WORTHWHILE

    def _start_of_mixes(self, uniform: dict[Scheme, Trial]) -> Scheme | None:
        """Returns the scheme nearest to the budget, among those cheaper than the best model."""
        limit = self._cost_to_beat()
        cheaper = [trial for trial in uniform.values() if self._budget.cost_of(trial) < limit]
        if scored := [trial for trial in cheaper if trial.drop is not None]:
            return get_scheme(min(scored, key=self._rank).scheme)
        # Each cheaper scheme exceeds the memory limits, but some of the layers may still use one.
        return get_scheme(self.best[0].scheme) if cheaper and self.best else None

    def _mix(self, ladder: list[Scheme], start: Scheme, uniform: dict[Scheme, Trial]) -> None:
        """Bisects on the cost, between a model that missed the budget and the best model so far.

        Each round tries the most accurate mix of schemes for the chosen cost.
        """
        position, budget = ladder.index(start), self._budget
        wider = ladder[position + 1 :]
        if start.weights and start.weights.num_bits < 8:  # Only the weights need more bits.
            wider = [scheme for scheme in wider if scheme.activations == start.activations]
        if not wider:
            return
        self._say("Measuring what fewer bits save in each layer, and how much error they add.")
        bench = Bench(self._source, self._tuning, start, self._target.name, _SAMPLES_FOR_MIXES)
        below = bench.climb(ladder[:position][::-1])[::-1]
        rungs = [*below, bench.base, *bench.climb(wider)]
        costs = Costs(rungs, len(below), bench.batches[0])
        proposer = Proposer(bench, rungs, costs)
        times = np.outer(costs.share_of_work, [uniform[rung.scheme].latency or 0 for rung in rungs])
        other_bytes = (uniform[start].size_bytes or 0) - costs.bytes[:, costs.base].sum()
        least = min(budget.cost_of(uniform[rung.scheme]) for rung in rungs[: costs.base + 1])
        cost, proposed = self._cost_to_beat(), [list[Rule]()]
        for _ in range(_MOST_MIXES):
            by_size = budget.minimize == "size"
            room = min(budget.flash, cost if by_size else math.inf) - other_bytes
            proposal = proposer.propose_within(room, times, math.inf if by_size else cost)
            if proposal.rules in proposed:
                return
            proposed.append(proposal.rules)
            try:
                self._add(trial := self._priced(start, proposal.rules))
            except ValueError:  # The target runs each of the schemes, but not this mix of them.
                return self._add(Trial(by_name(start), proposal.rules, result.REFUSED))
            other_bytes = (trial.size_bytes or 0) - proposal.weight_bytes
            if budget.excess(trial) > 1:
                continue
            if budget.cost_of(trial) * _WORTHWHILE >= self._cost_to_beat():
                return
            if not self._score(trial):
                least = budget.cost_of(trial)
            if not least < (limit := self._cost_to_beat()) < math.inf:
                return
            cost = min(limit, (least + limit / _WORTHWHILE) / 2)

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._tell(trial)

    def _tell(self, trial: Trial) -> None:
        cells = trial.cells(unit := self.pricer.latency_unit)
        if trial.score is None:
            facts = [cells[unit] and f"about {cells[unit]} {unit}"]
            facts += [cells["Bytes"] and f"{cells['Bytes']} bytes"]
            facts += [cells["RAM"] and f"{cells['RAM']} of RAM"]
        else:
            after = f" after `{trial.tuning}`" * bool(trial.tuning)
            facts = [f"a drop of {cells['Drop']}{after}"]
        facts += [trial.outcome] * (trial.outcome != result.NOT_SCORED)
        self._say(f"{trial.name}: {', '.join(filter(None, facts))}")

    def _say(self, text: str) -> None:
        if self._verbose:
            print(text, flush=True)
