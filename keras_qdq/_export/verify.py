"""Runs the written file and the model on the same data, and finds where they start to differ."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import Batch
from keras_qdq._export.against_float import FloatTally, Share, answers
from keras_qdq._export.backend import Contents, Draft, Runner, backend_for
from keras_qdq._export.made_up_inputs import at_other_sizes
from keras_qdq._export.program import Output, Program, ResultNames
from keras_qdq._export.result import FLOAT_ROUNDING, ExportError, ExportReport
from keras_qdq._export.streaming.program import StreamingProgram, sequence_runner
from keras_qdq._graph.graph import nodes_behind
from keras_qdq._internals import tf_api
from keras_qdq._running import QUICK, Sandbox
from keras_qdq._targets.target import Target
from keras_qdq.layers._activation_quantizer import ActivationQuantizer, Pending
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._exactness import requantizing_kernels, why_inexact
from keras_qdq.layers._hook import (
    DEVICE,
    UNROUNDED,
    DeviceHook,
    LayerHook,
    LinearStep,
    OperationStep,
)
from keras_qdq.layers._links import Source
from keras_qdq.layers._loop import LoopStep
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer

_FLOAT_STEPS = 255
# The error allowed in a layer that gets the runtime's inputs, in quantization steps.
_ALLOWED_AT_8_BITS = 1.0
_ALLOWED_AT_16_BITS = 32.0  # A runtime's sigmoid, tanh and softmax are off by a few steps.
_ALLOWED_IF_DYNAMIC = 1.5  # One input that rounds the other way moves a result by about a step.
# The fraction of the allowed error that the mean error may reach. Rounding errors go both ways, so
# an error of one step in all values is a fault.
_ALLOWED_ON_AVERAGE = 0.75
_VALUES_FOR_AN_AVERAGE = 16
_MOST_EAGER_BATCHES = 3  # Tracing and optimizing a graph takes as long as several eager calls.
_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial", "StatelessRandom", "StatelessMulti")


@dataclasses.dataclass
class _Tally:
    samples: int = 0
    differing: int = 0
    agreement: Share = dataclasses.field(default_factory=Share)
    same_bits: Share = dataclasses.field(default_factory=Share)
    worst_error: float = 0.0
    worst_layer: str = ""
    worst_batch: list[np.ndarray] = dataclasses.field(default_factory=list)

    def add(self, inputs: Any, ours: Any, theirs: Any, output: Output) -> None:
        theirs = theirs.reshape(ours.shape)
        errors = _errors_in_steps(ours, theirs, output.step)
        self.differing += int(np.sum(errors >= 0.5))
        if (worst := float(errors.max(initial=0))) > self.worst_error:
            self.worst_error, self.worst_layer, self.worst_batch = worst, output.layer, inputs
        self.same_bits.add((ours == theirs) | ((ours != ours) & (theirs != theirs)))
        if (chosen := answers(ours, output.is_probability)) is not None:
            self.agreement.add(chosen == answers(theirs, output.is_probability))


def verify(
    draft: Draft, runner: Runner, batches: Iterable[Batch], is_exact: bool, max_error: float | None
) -> dict[str, Any]:
    """Returns the fields of an `ExportReport` that need data. Only a few batches stay in memory.

    `is_exact` says whether `runner` is the runtime whose arithmetic the model follows.
    """
    whole = program = draft.program
    run_whole = runner
    if isinstance(program, StreamingProgram):
        whole, run_whole = program.whole, sequence_runner(program, runner)
    parts = _parts(whole, batches)
    first, tally = list(itertools.islice(parts, _MOST_EAGER_BATCHES + 1)), _Tally()
    compiled = functools.cache(functools.partial(_compiled, whole))
    is_short = len(first) <= _MOST_EAGER_BATCHES

    def run(hook: LayerHook, inputs: list[np.ndarray]) -> list[tf.Tensor]:
        tensors = list(map(tf.constant, inputs))
        return whole(hook, tensors) if is_short else compiled(hook)(*tensors)

    outputs, against_float = list[Output](), FloatTally(whole.original)
    with (in_float := Sandbox(whole.model)):
        for quantizer in layers_of(whole.model, Quantizer):
            quantizer.enabled.assign(0)

    def compare(part: list[np.ndarray], kept: slice) -> list[list[np.ndarray]]:
        """Returns the outputs of `predict` and of the file."""
        sides = run(DEVICE, part), run_whole(part)
        ours, theirs = ([np.atleast_1d(y)[kept] for y in side] for side in sides)
        theirs = [y.reshape(like.shape) for y, like in zip(theirs, ours, strict=True)]
        outputs[:] = outputs or whole.outputs()
        for expected, found, output in zip(ours, theirs, outputs, strict=True):
            tally.add(part, expected, found, output)
        return [ours, theirs]

    for part, count, labels in itertools.chain(first, parts):
        tally.samples += count
        kept = slice(None) if count == len(part[0]) else slice(count)
        with in_float:
            exact = [np.atleast_1d(y)[kept] for y in run(QUICK, part)]
        against_float.add(whole.packed(part), labels, outputs, exact, *compare(part, kept))
    for part in at_other_sizes(whole, first[0][0]) if whole is program else ():
        compare(part, slice(None))

    mismatch = None
    # Two runs differ only if the model draws random numbers. Its graph shows which layer does.
    is_noisy = tally.worst_error and (not is_short or _is_noisy(whole, tally.worst_batch))
    if draws := _drawing_layers(whole) if is_noisy else []:
        warnings.warn(
            f"Layer {draws[0]!r} draws random numbers in inference, so `verify` "
            "can't tell whether the file is right. Verify a model without that noise.",
            stacklevel=3,
        )
    elif tally.worst_error > FLOAT_ROUNDING:
        if isinstance(program, StreamingProgram):
            tally.worst_batch = _worst_step(program, runner, tally.worst_batch)
        comparison = LayerComparison(draft, tally.worst_batch)
        if tally.differing and is_exact:
            _check_exact_layers(program, comparison, tally)
            mismatch = comparison.first_difference
        mismatch = mismatch or next(iter(comparison.faults), None)
        mismatch = mismatch or _faulty_output(program, runner, tally.worst_batch)
    if not draws:
        against_float.check(max_error, mismatch)
    return against_float.facts() | {
        "samples": tally.samples,
        "identical_fraction": tally.same_bits.value(),
        "top1_agreement": tally.agreement.value(),
        "max_error_steps": tally.worst_error,
        "mismatch_fraction": tally.differing / max(tally.same_bits.count, 1),
        "first_mismatch": mismatch,
    }


def _parts(program: Program, batches: Iterable[Batch]) -> Iterator[tuple[Any, int, Any]]:
    """Yields each part and its length, as `Program.parts` does, along with the part's labels."""
    for inputs, labels in batches:
        start = 0
        for part, count in program.parts(program.as_inputs(inputs)):
            own = [y if y is None else y[start : start + count] for y in keras.tree.flatten(labels)]
            yield part, count, own
            start += count


def _is_noisy(program: Program, inputs: list[np.ndarray]) -> bool:
    once, again = (program(DEVICE, list(map(tf.constant, inputs))) for _ in range(2))
    return not all(map(np.array_equal, once, again))


def _drawing_layers(program: Program) -> list[str]:
    """Returns the layers that draw random numbers on which the outputs depend."""
    with tf_api.scratch_graph() as graph, program.origins.following(graph) as origins:
        inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in program.input_specs]
        ops = nodes_behind(program(QUICK, inputs), lambda y: y.op, lambda op: op.inputs)
    return [origins[op].layer for op in ops if op.type.startswith(_RANDOM_OPS)]


def _compiled(program: Program, hook: LayerHook) -> tf.types.experimental.ConcreteFunction:
    simulate = tf.function(lambda *inputs: program(hook, list(inputs)), autograph=False)
    return simulate.get_concrete_function(*program.input_specs)


def _worst_step(program: StreamingProgram, runner: Runner, sequences: Any) -> list[np.ndarray]:
    """Returns the inputs, with the file's states, of the time step where the file differs most."""
    predict, outputs, tally = _compiled(program, DEVICE), program.outputs(), _Tally()
    for part, _ in program.parts(sequences):
        for inputs, results in program.stream(runner, part, program.first_states(part)):
            tally.worst_batch = tally.worst_batch or inputs
            expected = predict(*map(tf.constant, inputs))
            for ours, theirs, output in zip(expected, results, outputs, strict=True):
                tally.add(inputs, np.asarray(ours), theirs, output)
    return tally.worst_batch


def _check_exact_layers(program: Program, comparison: "LayerComparison", tally: _Tally) -> None:
    """Raises, unless the differences start in layers that are not expected to be bit-exact."""
    layer = next(iter(comparison.broken), None)
    if layer is None and not comparison.has_inexact:
        layer = tally.worst_layer
    if layer is not None:
        raise ExportError(
            f"{tally.differing:,} of {tally.same_bits.count:,} outputs differ from `predict` in "
            f"{program.target.runtime}, and the largest difference in quantization steps is "
            f"{tally.worst_error:.3g}. The first layer that differs is {layer!r}. This CPU or this "
            "release of the runtime may compute that layer differently than keras_qdq expects; "
            "please report this. To write the file anyway, export without `verify`."
        )


def describe_mismatch(report: ExportReport, target: Target | None) -> str:
    """Returns the warning for a report that has a `first_mismatch`."""
    start = f"The file is up to {report.max_error_steps:.3g} steps off"
    if target and target.kernels:
        return (
            f"{start}. The first layer that differs is {report.first_mismatch!r}, whose results "
            f"in {report.runtime} can't be predicted bit for bit."
        )
    return (
        f"{start}, which is more than rounding explains. The first layer that differs is "
        f"{report.first_mismatch!r}. To keep that layer in float, use Rule(name, None)."
    )


class LayerComparison(DeviceHook):
    """Compares each activation with the runtime's, and then continues with the runtime's values.

    In a deep network, one value that rounds the other way changes many later values. That is
    harmless, and continuing with the runtime's values keeps it out of the comparison.
    """

    def __init__(self, draft: Draft, inputs: Any) -> None:
        self.errors: list[tuple[str, float]] = []
        """For each result, its layer and its largest error in quantization steps."""
        self.faults: list[str] = []
        """The layers that differ by more than rounding explains."""
        self.first_difference: str | None = None
        self.broken: list[str] = []
        """The layers that differ although they are expected to be bit-exact on the target."""
        self.has_inexact = False
        """Whether any layer is not expected to be bit-exact."""
        self._is_exact: bool | None = None  # None between layer calls.
        self._names, self._program = ResultNames(), (program := draft.program)
        # Writing is deterministic, so this second file has the same ops as the draft.
        if program.target:
            backend, path = backend_for(program.target), draft.beside("layers")
            options = dataclasses.replace(draft.options, contents=Contents.EVERY_LAYER)
            shown = backend.write(program, path, options)
            results = backend.load(shown)(inputs) if shown.outputs else []
            self._theirs = {port.name: y for port, y in zip(shown.outputs, results, strict=True)}
            program(self, [tf.constant(x) for x in inputs])

    def run(self, step: LinearStep | OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        outer, self._is_exact = self._is_exact, _is_exact(step)
        self.has_inexact |= not self._is_exact
        outputs, self._is_exact = super().run(step, args, kwargs, training), outer
        return outputs

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        ours, layer = super().activation(quantizer, x, training), self._program.owner(quantizer)
        is_exact = bool(requantizing_kernels(quantizer) or self._is_exact)
        return self._compare_codes(layer, Source(quantizer), ours, is_exact)

    def loop(self, step: LoopStep, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
        """Compares only a loop's results, since no runtime exposes the tensors inside a loop.

        Small differences inside the loop can add up.
        """
        results = super().loop(step, *args, **kwargs)
        inner = [wrapper.step() for wrapper in layers_of(step.body, Quantized)]
        is_exact = all(map(_is_exact, inner))
        pairs = zip((step.output, *step.states), results, strict=True)
        return [self._compare_codes(step.path, source, y, is_exact) for source, y in pairs]

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        ours = super().linear(step, x, training)
        if step.plan.arithmetic is Arithmetic.INTEGER or not step.weights:
            return ours
        y, allowed = ours.value(), FLOAT_ROUNDING
        if step.dynamic and step.dynamic.element.num_bits == 8:
            # Inputs from a lookup table often lie on rounding ties, a whole row of them at once.
            unrounded = dataclasses.replace(step, dynamic=None).run(x, training).value()
            errors = _errors_in_steps(np.asarray(y), np.asarray(unrounded), None)
            allowed = 2 * errors.max(initial=0)
        allowed = max(allowed, _ALLOWED_IF_DYNAMIC) if step.dynamic else allowed
        return Pending(self._compare(step.path, y, None, allowed, is_exact=False))

    def _compare_codes(self, layer: str, source: Source, y: tf.Tensor, is_exact: bool) -> tf.Tensor:
        step, allowed = float(source.coding().scale), _allowed_at(source.quantizer.num_bits)
        return self._compare(layer, y, step, allowed, is_exact)

    def _compare(
        self, layer: str, ours: tf.Tensor, step: float | None, allowed: float, is_exact: bool
    ) -> tf.Tensor:
        if (theirs := self._theirs.get(self._names.next_for(layer))) is None:
            return ours
        errors = _errors_in_steps(np.asarray(ours), theirs := theirs.reshape(ours.shape), step)
        self.errors.append((layer, worst := float(errors.max(initial=0))))
        if worst >= 0.5:
            self.first_difference = self.first_difference or layer
            self.broken += [layer] * is_exact
            self.has_inexact |= not is_exact
        has_average = errors.size >= _VALUES_FOR_AN_AVERAGE
        if worst > allowed or (has_average and errors.mean() > allowed * _ALLOWED_ON_AVERAGE):
            self.faults.append(layer)
        return tf.constant(theirs, ours.dtype)


def _is_exact(step: LinearStep | OperationStep) -> bool:
    return bool(step.target and step.target.kernels and not why_inexact(step))


def _allowed_at(num_bits: int) -> float:
    return _ALLOWED_AT_8_BITS if num_bits <= 8 else _ALLOWED_AT_16_BITS


def _faulty_output(program: Program, runner: Runner, inputs: list[np.ndarray]) -> str | None:
    """Returns the layer of the first output whose error is more than rounding noise explains.

    Two independent roundings differ by sqrt(2) times the noise of one. This check finds faults that
    occur after the last intermediate tensor that a runtime exposes.
    """
    tensors = [tf.constant(x) for x in inputs]
    outputs = program(DEVICE, tensors), runner(inputs), program(UNROUNDED, tensors)
    for *results, (layer, step, bits, _) in zip(*outputs, program.outputs(), strict=True):
        ours, *others = (np.reshape(y, -1) for y in results)
        if ours.dtype.kind == "f":
            errors = [_errors_in_steps(ours, other, step) for other in others]
            floor = _allowed_at(bits) * _ALLOWED_ON_AVERAGE if step and bits else FLOAT_ROUNDING
        else:
            errors, floor = [ours != other for other in others], 0.5
        error, noise = (np.sqrt(np.mean(np.square(e, dtype=np.float64))) for e in errors)
        if error > max(2 * noise, floor):
            return layer
    return None


def _errors_in_steps(ours: np.ndarray, theirs: np.ndarray, step: float | None) -> np.ndarray:
    if ours.dtype.kind not in "fiub":  # Strings are either equal or not.
        return (ours != theirs).astype(np.float64)
    step = step if ours.dtype.kind == "f" else 1
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    difference = np.where(same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf))
    if step:
        return np.round(difference / step)
    finite = ours[np.isfinite(ours)]
    span = finite.max(initial=0) - finite.min(initial=0)
    return difference / (span / _FLOAT_STEPS or 1)
