"""Follows the time axis through a model, to choose each call's form for one frame and its state.

No table says whether a layer can run without the rest of the sequence. Instead, each layer runs on
a random sequence and on a few single time steps of it, and the results are compared.
"""

import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.registry import operation_name
from keras_qdq._export.program import path_of
from keras_qdq._export.result import ExportError
from keras_qdq._export.streaming import steps
from keras_qdq._export.streaming.steps import FrameCall, Sample, Slot, Timing, agree, cut
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.graph import Values
from keras_qdq.layers._links import source_of
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._recurrence import Recurrence

Planned = tuple[FrameCall, list[Sample]]

_RESHAPES = ("Reshape", "Flatten")
_STEPS_TRIED = 5
_IN_FLOAT = (
    "it computes in float. Make it integer, with `quantize_model` and a scheme that has integer "
    "activations"
)
_NEEDS_THE_FUTURE = (
    "its result for one step depends on later steps, or on the whole sequence. Time is axis 1 of "
    "the inputs. Use recurrent layers that go forwards, and convolutions with a stride of 1 and "
    "padding='causal', or zeros in front only; to summarize a sequence, take `x[:, -1]`"
)


class CannotStream(ExportError):
    def __init__(self, layer: str, reason: str) -> None:
        super().__init__(f"Layer {layer!r} can't run one time step at a time, because {reason}.")


class Planner:
    """Plans the calls for one frame. It runs the layers, so use it under a non-rounding hook."""

    def __init__(self, length: int) -> None:
        """If no input has a `Timing`, a frame is a whole call. Only stateful layers get slots."""
        self.slots: list[Slot] = []
        self._length = length
        self._rng = np.random.default_rng(0)

    def plan(self, model: keras.Model, inputs: list[Sample]) -> Planned:
        samples, calls = Values(), []
        samples.bind(model.inputs, inputs)
        for call in keras_api.calls_of(model):
            frame_call, outputs = self._plan_call(call, samples[call.args, call.kwargs])
            samples.bind(call.outputs, outputs)
            calls.append((call, frame_call))
        return steps.graph(model, calls), samples[list(model.outputs)]

    def _plan_call(self, call: Call, arguments: Any) -> Planned:
        operation, name = call.operation, path_of(call.operation)
        given = [x for x in keras.tree.flatten(arguments) if isinstance(x, Sample)]
        if (inner := keras_api.graph_of(operation)) is not None:
            return self.plan(inner, given[: len(inner.inputs)])
        layer = operation.layer if isinstance(operation, Quantized) else operation
        is_summary = any(x.is_summary for x in given)
        if is_summary and any(x.timing for x in given):
            raise CannotStream(name, "it reads a summary of a whole sequence at each of its steps")
        if isinstance(layer, Recurrence):
            return self._recurrent(call, given[0])
        arguments = steps.each_sample(arguments, Sample.scrambled, self._rng)
        timed = [x for x in keras.tree.flatten(arguments) if isinstance(x, Sample) and x.timing]
        is_float_rnn = isinstance(layer, keras.layers.RNN) and given[0].timing == Timing(1)
        if is_float_rnn or getattr(layer, "stateful", False):
            raise CannotStream(name, _IN_FLOAT)
        args, kwargs = steps.each_sample(arguments, lambda x: x.value)
        wholes = keras.tree.flatten(operation(*args, **kwargs))
        if not timed:
            return steps.unchanged(operation), [Sample(y, None, is_summary) for y in wholes]
        if getattr(layer, "padding", None) == "causal" and timed[0].timing == Timing(1):
            (rows, _, channels), reach = timed[0].value.shape, layer.kernel_size[0] - 1
            if reach and layer.strides[0] == 1:
                shape = rows, reach * layer.dilation_rate[0], channels
                slot = self._history(call, call.inputs[0], shape)
                return steps.causal(operation, layer, slot), [Sample(wholes[0], Timing(1))]
        frame_call = self._candidate(operation, layer, arguments[0], timed[0], wholes[0])
        if planned := self._tried(call, frame_call, arguments, timed[0], wholes):
            return planned
        raise CannotStream(name, _NEEDS_THE_FUTURE)

    def _candidate(
        self, operation: Any, layer: Any, args: Any, first: Sample, whole: tf.Tensor
    ) -> FrameCall:
        """Returns a form of the call that does not depend on the length of the sequence."""
        assert first.timing is not None
        axis, before, after = first.timing.axis, list(first.value.shape), list(whole.shape)
        if (operation_name(layer) or type(layer).__name__) in _RESHAPES:
            for new, size in enumerate(after):
                if size == before[axis] and math.prod(after[:new]) == math.prod(before[:axis]):
                    return steps.reshaped(after, Timing(new, first.timing.lead))
        from_end = axis - len(before)
        repeating = {
            n: len(x.value.shape) + from_end
            for n, x in enumerate(keras.tree.flatten(args))
            if isinstance(x, Sample) and not x.timing and len(x.value.shape) >= -from_end
            if x.value.shape[from_end] == before[axis] and len(after) == len(before)
        }
        plain = steps.unchanged(operation)
        return steps.with_first_steps(plain, repeating) if repeating else plain

    def _tried(
        self, call: Call, frame_call: FrameCall, arguments: Any, first: Sample, wholes: list[Any]
    ) -> Planned | None:
        """Returns the plan if single frames reproduce the whole sequence's result, or else None."""
        last, frames = self._length - 1, {}
        for time in set(np.linspace(0, last, _STEPS_TRIED, dtype=int).tolist()):
            args, kwargs = steps.each_sample(arguments, Sample.at, time)
            try:
                frames[time] = keras.tree.flatten(frame_call(args, kwargs, {}))
            # The layer needs more than one frame.
            except (ValueError, IndexError, tf.errors.OpError):
                return None
        timings = [Timing.of(*pair, self._length) for pair in zip(wholes, frames[0], strict=True)]
        outputs = [
            Sample(y, timing, is_summary=not timing and not agree(early, late))
            for y, timing, early, late in zip(wholes, timings, frames[0], frames[last], strict=True)
        ]

        def expected(number: int, time: int) -> tf.Tensor:
            """Returns an output at `time`. One with no time axis may depend only on that step."""
            if outputs[number].timing:
                return outputs[number].at(time)
            args, kwargs = steps.each_sample(arguments, Sample.ending_at, time)
            return keras.tree.flatten(call.operation(*args, **kwargs))[number]

        if all(agree(expected(n, t), y) for t in frames for n, y in enumerate(frames[t])):
            return frame_call, outputs
        return self._as_padding(call, frame_call, first, outputs[0], frames[last][0])

    def _as_padding(
        self, call: Call, frame_call: FrameCall, x: Sample, y: Sample, last_frame: tf.Tensor
    ) -> Planned | None:
        """Returns a plan that stores earlier frames, if the call pads zeros before the sequence."""
        if not (x.timing and y.timing and y.timing.axis and y.timing.lead > x.timing.lead):
            return None
        axis, added = y.timing.axis, y.timing.lead - x.timing.lead
        zeros, rest = cut(y.value, axis, 0, added), cut(last_frame, axis, added)
        if np.any(zeros) or not agree(cut(y.at(self._length - 1), axis, added), rest):
            return None
        slot = self._history(call, call.outputs[0], tuple(zeros.shape))
        does_more = len(call.inputs) > 1 or not agree(x.at(self._length - 1), rest)
        return steps.padded(frame_call if does_more else None, axis, slot), [y]

    def _history(self, call: Call, tensor: keras.KerasTensor, shape: tuple[int, ...]) -> Slot:
        self.slots.append(Slot(path_of(call.operation), "history", shape, source_of(tensor)))
        return self.slots[-1]

    def _recurrent(self, call: Call, x: Sample) -> Planned:
        layer, step = call.operation, call.operation.step
        given, is_streamed = call.kwargs.get("initial_state") or [], x.timing == Timing(1)
        is_within_a_frame = x.timing in (None, Timing(0))
        if not (is_streamed or is_within_a_frame) or (x.timing == Timing(0) and layer.stateful):
            raise CannotStream(step.path, "its time axis is not that of the model's input")
        if is_streamed and step.go_backwards:
            raise CannotStream(step.path, "it goes backwards, and so needs later time steps")
        rows, lasting = x.value.shape[0], 0 if given else len(layer.states)
        slots = []
        for n, (state, start) in enumerate(itertools.zip_longest(layer.body.inputs[1:], given)):
            if is_streamed or n < lasting:
                shape, source = (rows, *state.shape[1:]), step.states[n]
                slots.append(Slot(step.path, f"state_{n}", shape, source, n < lasting, start))
        self.slots += slots
        outputs = []
        for n, y in enumerate(call.outputs):
            is_sequence = n == 0 and step.return_sequences
            shape = (*x.value.shape[: 1 + is_sequence], *y.shape[1 + is_sequence :])
            value = tf.constant(self._rng.normal(size=shape), y.dtype)
            is_summary = is_streamed and not is_sequence
            timing = None if is_summary else x.timing
            outputs.append(Sample(value, timing, is_summary or x.is_summary))
        return steps.recurrent(layer, slots), outputs
