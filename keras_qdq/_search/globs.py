"""Finds a few short rules for a mix. They may widen extra layers, if that costs very little."""

import collections
import fnmatch
import glob
import itertools
import re
from collections.abc import Iterator

import numpy as np

from keras_qdq._search.mixes import Costs

_COST_OF_A_RULE = 0.02
"""The penalty per rule, in the units of `Costs.total`. Doubling all activation bits adds 1."""
_NUMBER = re.compile(r"\d+(?![a-zA-Z\d])")  # Matches in "block2_conv", but not in "conv2d".


class Globs:
    """Matches globs as a `Rule` does: against the name or path of a layer, or of a parent layer."""

    def __init__(self, costs: Costs, fused: dict[str, str]) -> None:
        """`fused` maps each fused batch norm to its layer's path. No rule may separate the two."""
        self._costs, self._fused = costs, fused
        self._under: dict[str, set[int]] = collections.defaultdict(set)
        for n, path in enumerate(costs.paths):
            for prefix in _prefixes(path):
                self._under[prefix].add(n)
                self._under[prefix.rpartition("/")[2]].add(n)
        self._names = list(self._under)
        self._matches: dict[str, np.ndarray] = {}

    def cover(
        self, mix: np.ndarray, spare_bytes: float
    ) -> tuple[list[tuple[str, int]], np.ndarray]:
        """Returns (glob, rung) pairs for `mix` by greedy set cover, and the mix that they give."""
        costs, rows = self._costs, np.arange(len(mix))
        needed, result, rules = costs.width[rows, mix], np.full(len(mix), -1), []
        for rung in reversed(range(costs.width.shape[1])):
            is_left = (mix == rung) & (needed != costs.width[:, costs.base]) & (result < 0)
            is_barred = (costs.width[:, rung] < needed) | ~costs.is_allowed[:, rung]
            extra = np.maximum(costs.total[:, rung] - costs.total[rows, mix], 0)
            more_bytes = np.maximum(costs.bytes[:, rung] - costs.bytes[rows, mix], 0)
            patterns = sorted(self._candidates(np.flatnonzero(is_left)), key=_plainness)
            matches = np.array([self._matched(pattern) for pattern in patterns])
            while is_left.any():
                reached = matches & (result < 0)
                counts = np.count_nonzero(reached & is_left, axis=1)
                fits = ~(reached & is_barred).any(axis=1) & (reached @ more_bytes <= spare_bytes)
                merit = fits * counts / (_COST_OF_A_RULE + reached @ extra)
                if not merit.max():
                    break
                rules.append((patterns[best := merit.argmax()], rung))
                spare_bytes -= reached[best] @ more_bytes
                result[reached[best]], is_left = rung, is_left & ~reached[best]
        return rules, np.where(result < 0, costs.base, result)

    def _candidates(self, wanted: np.ndarray) -> set[str]:
        prefixes = {prefix for n in wanted for prefix in _prefixes(self._costs.paths[n])}
        found, siblings = {"*"}, collections.defaultdict(set)
        for prefix in prefixes:
            whole = all(n in wanted for n in self._under[prefix])
            for form in _short_forms(glob.escape(prefix)):
                found |= {form, _NUMBER.sub("*", form)}
                for digit in _NUMBER.finditer(form) if whole else ():
                    if len(digit[0]) == 1:
                        siblings[form[: digit.start()], form[digit.end() :]].add(digit[0])
        for (head, tail), digits in siblings.items():
            found.add(f"{head}[{''.join(sorted(digits))}]{tail}")
        return found

    def _matched(self, pattern: str) -> np.ndarray:
        if pattern not in self._matches:
            matches = np.zeros(len(self._costs.paths), bool)
            is_match = re.compile(fnmatch.translate(pattern)).match
            matches[[n for name in filter(is_match, self._names) for n in self._under[name]]] = True
            owners = (self._fused[name] for name in filter(is_match, self._fused))
            keeps_fusion = all(matches[self._costs.number[path]] for path in owners)
            self._matches[pattern] = matches & keeps_fusion
        return self._matches[pattern]


def _plainness(pattern: str) -> tuple[int, int, str]:
    """Returns a sort key that puts the most readable glob first."""
    return pattern.count("*") + pattern.count("[") if pattern != "*" else 0, len(pattern), pattern


def _prefixes(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/"), lambda head, name: f"{head}/{name}")


def _short_forms(path: str) -> Iterator[str]:
    """Yields the path, its suffixes, and globs for the first and last words of its last name."""
    names = path.split("/")
    yield from (path, names[-1])
    yield from ("*/" + "/".join(names[n:]) for n in range(1, len(names) - 1))
    words = names[-1].split("_")
    for n in range(1, len(words)):
        yield from ("_".join([*words[:n], "*"]), "_".join(["*", *words[n:]]))
