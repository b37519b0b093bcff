"""Real models under given rules: built, checked against the target, calibrated and measured."""

import collections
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
from keras_qdq._export.backend import Options
from keras_qdq._export.pipeline import exporting
from keras_qdq._running import traced
from keras_qdq._schemes import Rule, Scheme
from keras_qdq._search.ladder import by_name
from keras_qdq._targeting.api import quantize_model
from keras_qdq._targets import assuming_target, get_target
from keras_qdq._tuning import ranges
from keras_qdq._tuning.histogram import Extremes, Histogram
from keras_qdq._tuning.samples import Reference, small_batches
from keras_qdq.layers._control import layers_of, target_holders
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._probe import DEVICE
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._recurrence import Recurrence
from keras_qdq.layers._storage import stored_bytes


class Member(NamedTuple):
    """A wrapper, or a quantizer outside of one."""

    path: str
    """What a rule must match to change its format."""
    layer: Any


def members_of(model: keras.Model) -> dict[Hashable, Member]:
    """By keys that are the same under every scheme."""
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
            if holder.plan.row.is_operand:  # It has the scheme of the layer around it.
                path = path.rpartition("/")[0]
            members[key] = Member(loops.get(holder, path), holder)
        elif reader := loops.get(holder, holder.arrival.reader):
            members[reader, holder.name] = Member(reader, holder)
    return members


class Trial(NamedTuple):
    rules: list[Rule]
    error: float
    size_bytes: int


@dataclasses.dataclass
class Rung:
    """The model with one scheme in all layers that can have it."""

    scheme: Scheme
    model: keras.Model
    trial: Trial
    refused: set[str]
    """The paths at which the target does not run it."""


class Bench:
    def __init__(
        self, model: keras.Model, data: Any, scheme: Scheme, target: str | None, samples: int
    ) -> None:
        self._source, self._scheme, self._target = model, scheme, target
        batches = first_samples(model, data, samples)
        self._sample = None if hasattr(model, "inputs") else batches[0]
        quantized = self._quantized([])
        self.batches = small_batches(quantized, batches, samples)
        self.reference = Reference(model, self.batches, traced(model))
        error, (size, self._old_complaint) = self._error_of(quantized), self._written(quantized)
        self.base = Rung(scheme, quantized, Trial([], error, size), set())

    def rung(self, scheme: Scheme, beside: Rung) -> Rung | None:
        """Where the target refuses `scheme`, layers stay as they are in the rung `beside` it."""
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

    def run(self, rules: list[Rule]) -> tuple[keras.Model, Trial]:
        """Raises a `ValueError` if the target runs less of it than of the base."""
        quantized = self._quantized(rules)
        error, (size, complaint) = self._error_of(quantized), self._written(quantized)
        if complaint and not self._old_complaint:
            raise ValueError(complaint)
        return quantized, Trial(rules, error, size)

    def _quantized(self, rules: list[Rule]) -> keras.Model:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user's own call will give those that matter.
            options: dict[str, Any] = {"sample_input": self._sample, "target": self._target}
            options["rules"] = rules
            return quantize_model(self._source, self._scheme, **options)

    def _written(self, model: keras.Model) -> tuple[int, str | None]:
        """Returns the size of its file, and a warning of float ops. It must have its ranges."""
        if not self._target:
            return stored_bytes(model), None
        target = get_target(self._target)
        with assuming_target(self._target), exporting(), tempfile.TemporaryDirectory() as folder:
            program = checks.program_to_check(model, target, batch=None)
            draft = write_draft(program, Path(folder, "trial"), Options())
            return draft.size_bytes, checks.check_float_ops(draft.float_ops, target)

    def _error_of(self, model: keras.Model) -> float:
        """After `calibrate`, by "mse" where activations have fewer than 8 bits."""
        if quantizers := layers_of(model, FakeQuant):
            is_coarse = any(quantizer.num_bits < 8 for quantizer in quantizers)
            summary = Histogram if is_coarse else Extremes
            ranges.set_ranges(
                model, ranges.observe(model, Tap(model), self.batches, summary), "mse"
            )
        return self.reference.error_of(model, traced(model, DEVICE))


def _like_those_named(message: str, members: list[Member]) -> Iterator[str]:
    """A refusal names only a few layers, and holds for all of their kind."""

    def kind(layer: Any) -> Any:
        if isinstance(layer, Quantized):
            return type(layer.layer), layer.plan.row.function, (op := layer.links[0].op) and op.name
        return layer

    def names(member: Member) -> list[str]:
        return [member.path, getattr(member.layer, "source_path", lambda: member.layer.name)()]

    kinds = {kind(m.layer) for m in members if any(repr(name) in message for name in names(m))}
    return (member.path for member in members if kind(member.layer) in kinds)
