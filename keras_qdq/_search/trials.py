"""Builds real models under given rules, checks them against the target, and measures them."""

import collections
import contextlib
import dataclasses
import glob
import tempfile
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_qdq._data import first_samples
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._export import checks
from keras_qdq._export.api import write_draft
from keras_qdq._export.backend import Draft, Options
from keras_qdq._export.pipeline import exporting
from keras_qdq._running import Sandbox, traced
from keras_qdq._schemes import Rule, Scheme
from keras_qdq._search.ladder import by_name
from keras_qdq._targeting.api import quantize_model
from keras_qdq._targets import assuming_target, get_target
from keras_qdq._targets.target import Target
from keras_qdq._tuning import ranges
from keras_qdq._tuning.histogram import Extremes, Histogram
from keras_qdq._tuning.samples import Reference, small_batches
from keras_qdq.layers._control import layers_of, target_holders
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import DEVICE
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._recurrence import Recurrence
from keras_qdq.layers._storage import stored_bytes


class Member(NamedTuple):
    """A wrapper, or a quantizer that is outside any wrapper."""

    path: str
    """The path that a rule must match to change the member's format."""
    layer: Any


def members_of(model: keras.Model) -> dict[Hashable, Member]:
    """Returns the model's members, under keys that are the same for every scheme."""
    loops = {
        holder: loop.step.path
        for loop in layers_of(model, Recurrence)
        for holder in target_holders(loop)
    }
    members, counts = dict[Hashable, Member](), collections.Counter[Hashable]()
    for holder in target_holders(model):
        if isinstance(holder, Quantized):
            path, kind = holder.source_path(), type(holder.layer).__name__
            counts[path, kind] += 1
            key = path, kind, counts[path, kind]
            if holder.plan.row.is_operand:  # An operand has the scheme of its parent layer.
                path = path.rpartition("/")[0]
            members[key] = Member(loops.get(holder, path), holder)
        elif reader := loops.get(holder, holder.arrival.reader):
            members[reader, holder.name] = Member(reader, holder)
    return members


class MeasuredRules(NamedTuple):
    rules: list[Rule]
    error: float
    size_bytes: int


@dataclasses.dataclass
class Rung:
    """The model with one scheme in all layers that the target can run in that scheme."""

    scheme: Scheme
    model: keras.Model
    trial: MeasuredRules
    refused: set[str]
    """The paths of the layers that the target can't run in this scheme."""


def quietly_quantized(
    model: keras.Model, scheme: Scheme | str, rules: list[Rule], target: str | None, batch: Any
) -> keras.Model:
    """Calls `quantize_model` with its warnings off. Only a subclassed model needs `batch`."""
    sample = None if hasattr(model, "inputs") else batch
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user's own call repeats any warning that matters.
        return quantize_model(model, scheme, rules=rules, sample_input=sample, target=target)


def set_ranges_quickly(model: keras.Model, batches: list[Any]) -> None:
    """Calibrates with no diagnosis, by "mse" where activations have fewer than 8 bits."""
    if quantizers := layers_of(model, FakeQuant):
        summary = Histogram if any(q.num_bits < 8 for q in quantizers) else Extremes
        tap = Tap(model, has_one_batch=len(batches) == 1)
        with Sandbox(model):
            ranges.set_ranges(model, ranges.observe(model, tap, batches, summary), "mse")


@contextlib.contextmanager
def drafted(model: keras.Model, target: Target) -> Iterator[Draft]:
    """Writes the model's file into a temporary folder. The model must have its ranges."""
    with assuming_target(target.name), exporting(), tempfile.TemporaryDirectory() as folder:
        checks.check_size(model, target)
        program = checks.program_to_check(model, target, batch=None)
        yield write_draft(program, Path(folder, "trial"), Options())


class Bench:
    def __init__(
        self, model: keras.Model, data: Any, scheme: Scheme, target: str | None, samples: int
    ) -> None:
        self._source, self._scheme, self._target = model, scheme, target
        self.batches: list[Any] = first_samples(model, data, samples)
        quantized = self._quantized([])
        self.batches = small_batches(quantized, self.batches, samples)
        self.reference = Reference(model, self.batches, traced(model))
        error, (size, self._old_complaint) = self._error_of(quantized), self._written(quantized)
        self.base = Rung(scheme, quantized, MeasuredRules([], error, size), set())

    def climb(self, schemes: list[Scheme]) -> list[Rung]:
        """Returns a rung for each scheme that the target runs.

        `schemes` must be in order of their distance from the base scheme.
        """
        rungs = [self.base]
        for scheme in schemes:
            if rung := self._rung(scheme, beside=rungs[-1]):
                rungs.append(rung)
        return rungs[1:]

    def _rung(self, scheme: Scheme, beside: Rung) -> Rung | None:
        """Builds the rung for `scheme`. Layers that the target refuses stay as in `beside`."""
        members, refused = members_of(self.base.model).values(), set[str]()
        while True:
            kept = [rule for rule in beside.trial.rules if rule.match != "*"]
            kept += [Rule(glob.escape(path), by_name(beside.scheme)) for path in sorted(refused)]
            try:
                model, trial = self.run([*kept, Rule("*", by_name(scheme))])
                return Rung(scheme, model, trial, refused | beside.refused)
            except ValueError as error:
                if not (more := set(_like_those_named(str(error), list(members))) - refused - {""}):
                    return None
                refused |= more

    def run(self, rules: list[Rule]) -> tuple[keras.Model, MeasuredRules]:
        """Builds and measures the model under `rules`.

        Raises a `ValueError` if the target runs less of this model than of the base model.
        """
        quantized = self._quantized(rules)
        error, (size, complaint) = self._error_of(quantized), self._written(quantized)
        if complaint and not self._old_complaint:
            raise ValueError(complaint)
        return quantized, MeasuredRules(rules, error, size)

    def _quantized(self, rules: list[Rule]) -> keras.Model:
        return quietly_quantized(self._source, self._scheme, rules, self._target, self.batches[0])

    def _written(self, model: keras.Model) -> tuple[int, str | None]:
        """Returns the file's size and any warning about float ops. The model must have ranges."""
        if not self._target:
            return stored_bytes(model), None
        with drafted(model, target := get_target(self._target)) as draft:
            return draft.size_bytes, checks.check_float_ops(draft.float_ops, target)

    def _error_of(self, model: keras.Model) -> float:
        set_ranges_quickly(model, self.batches)
        return self.reference.error_of(model, traced(model, DEVICE))


def _like_those_named(message: str, members: list[Member]) -> Iterator[str]:
    """Yields the paths of all layers of the kinds that a refusal names, as it names only a few."""

    def kind(layer: Any) -> Any:
        if isinstance(layer, Quantized):
            return type(layer.layer), layer.plan.row.function, (op := layer.links[0].op) and op.name
        return layer

    def names(member: Member) -> list[str]:
        return [member.path, getattr(member.layer, "source_path", lambda: member.layer.name)()]

    kinds = {kind(m.layer) for m in members if any(repr(name) in message for name in names(m))}
    return (member.path for member in members if kind(member.layer) in kinds)
