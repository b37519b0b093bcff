"""The program of one time step, and a runner that feeds it whole sequences as firmware would."""

import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.moving import RepeatBatch
from keras_qdq._catalog.tables import TiedWeight, Weight
from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.program import Output, Program
from keras_qdq._export.result import ExportError, State
from keras_qdq._export.streaming.planning import CannotStream, Planner
from keras_qdq._export.streaming.steps import Sample, Slot, Timing
from keras_qdq._internals import keras_api
from keras_qdq._rewrite.graph import Values, calls_behind
from keras_qdq.layers._control import effective_row, reset_states, stateful_layers
from keras_qdq.layers._hook import DEVICE, UNROUNDED, LayerHook, using_hook
from keras_qdq.layers._recurrence import Recurrence

_TRIAL_LENGTH = 37  # Stands in for a free size. A prime is unlikely to equal another size.


class StreamingProgram(Program):
    """A model as one time step. The states follow the model's inputs and the model's outputs."""

    def __init__(
        self, model: keras.Model, sample: Any, batch_size: int | None, *, by_calls: bool = False
    ) -> None:
        """With `by_calls`, the file takes all time steps of a stateful model's call at once."""
        super().__init__(model, sample, batch_size)
        self.whole = Program(model, sample, None, default_batch=None)
        """The same model, on whole sequences."""
        reset_states(self.whole.model)
        if (graph := keras_api.graph_of(self.model)) is None:
            raise ExportError(
                f"Model {model.name!r} is subclassed, so its time axis can't be traced. "
                "Export what `quantize_model` returned, or build the model from `keras.Input`."
            )
        timed = [] if by_calls else _timed_inputs(graph)
        length = (timed[0].shape[1] or _TRIAL_LENGTH) if timed else 1
        if length == 1 and not stateful_layers(model):
            raise ExportError(
                f"Model {model.name!r} takes sequences of one step, and is not stateful, so it "
                "remembers nothing. Export the model that was trained on whole sequences."
            )
        self._graph = graph
        self._is_timed = [length > 1 and any(x is y for y in timed) for x in graph.inputs]
        self._plan(length)
        is_fixed = self.target and self.target.has_fixed_shapes
        self._keep_ports(batch_size or (1 if is_fixed else None))
        self.sample_shapes = []

    def _plan(self, length: int) -> None:
        rng, samples = np.random.default_rng(0), []
        for x, is_timed in zip(self._graph.inputs, self._is_timed, strict=True):
            shape = (1, *(size or _TRIAL_LENGTH for size in x.shape[1:]))
            value = tf.constant(rng.uniform(0, 2, shape).astype(x.dtype))
            samples.append(Sample(value, Timing(1) if is_timed else None))
        planner = Planner(length)
        with using_hook(UNROUNDED), keras_api.within_a_call(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras has already shown these warnings.
            self._step, outputs = planner.plan(self._graph, samples)
        self.slots, self._timings = planner.slots, [y.timing for y in outputs]
        for y, timing in zip(self._graph.outputs, self._timings, strict=True):
            if timing and timing.lead:
                layer = self.layer_behind(y)
                raise CannotStream(layer, "its output has more steps than the model's input")

    def _keep_ports(self, batch: int | None) -> None:
        """Chooses the file's inputs. An input that is only an initial state becomes that state."""
        inputs, starts = self._graph.inputs, {slot: _input_behind(slot) for slot in self.slots}
        read = _inputs_read(self._graph, [slot.start for slot in self.slots])
        self._kept = [n for n, x in enumerate(inputs) if id(x) in read or self._is_timed[n]]
        names = [self.input_names[n] for n in self._kept]
        by_input = dict(zip(map(id, inputs), self.input_names, strict=True))
        for slot, x in starts.items():
            stem = by_input.get(id(x)) or re.sub(r"\W", "_", f"{slot.layer}_{slot.name}")
            names.append(stem if stem not in names else f"{stem}_{len(names)}")
        self._frame_specs = [
            tf.TensorSpec((batch, 1, *x.shape[2:]) if is_timed else (batch, *x.shape[1:]), x.dtype)
            for x, is_timed in zip(inputs, self._is_timed, strict=True)
        ]
        self.input_names = names
        self.input_specs = [self._frame_specs[n] for n in self._kept]
        self.input_specs += [tf.TensorSpec((batch, *slot.shape)) for slot in self.slots]

    def __call__(self, hook: LayerHook, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(self._kept, inputs, strict=False))
        frames = [
            given[n] if n in given else tf.zeros([size or 1 for size in spec.shape], spec.dtype)
            for n, spec in enumerate(self._frame_specs)
        ]
        memory = dict(zip(self.slots, inputs[len(given) :], strict=True))
        with using_hook(hook), keras_api.within_a_call(False):
            outputs = self._step([frames], {}, memory)
        self.name_outputs(keras_api.output_structure(self._graph))
        self.output_names += [f"next_{name}" for name in self.input_names[len(given) :]]
        return [*outputs, *memory.values()]

    def outputs(self) -> list[Output]:
        return super().outputs() + [Output.on(slot.layer, slot.source) for slot in self.slots]

    def first_states(self, sequences: list[np.ndarray] | None = None) -> list[np.ndarray]:
        """Returns the initial states for the model's inputs, by default for one sample of zeros."""
        sequences = sequences or [
            np.zeros([1, *(size or 1 for size in x.shape[1:])], x.dtype) for x in self._graph.inputs
        ]
        values = Values()
        values.bind(self._graph.inputs, list(map(tf.constant, sequences)))
        with using_hook(DEVICE), keras_api.within_a_call(False):
            for call in calls_behind([slot.start for slot in self.slots]):
                values.bind(call.outputs, call.operation(*values[call.args], **values[call.kwargs]))
        return [slot.filled(values[slot.start], len(sequences[0])) for slot in self.slots]

    def stream(
        self, run: Runner, sequences: list[np.ndarray], states: list[np.ndarray]
    ) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
        """Yields the inputs and outputs of each time step, feeding the states back into `run`."""
        timed = itertools.compress(sequences, self._is_timed)
        for time in range(next((x.shape[1] for x in timed), 1)):
            frames = [
                sequences[n][:, time : time + 1] if self._is_timed[n] else sequences[n]
                for n in self._kept
            ]
            outputs = run(inputs := frames + states)
            yield inputs, outputs
            states = outputs[len(self._timings) :]

    def joined(self, steps: list[list[np.ndarray]]) -> list[np.ndarray]:
        """Returns the outputs of the whole model, assembled from the outputs of all time steps."""
        pairs = zip(self._timings, zip(*steps, strict=True), strict=False)
        return [np.concatenate(parts, own.axis) if own else parts[-1] for own, parts in pairs]


def stateful_program(model: keras.Model, sample: Any, batch_size: int | None) -> StreamingProgram:
    """Returns the program of one time step if the model can stream, or else of one whole call."""
    try:
        return StreamingProgram(model, sample, batch_size)
    except CannotStream as error:
        reason = error
    try:
        program = StreamingProgram(model, sample, batch_size, by_calls=True)
    except CannotStream as error:
        raise ExportError(
            f"Layer {stateful_layers(model)[0].name!r} keeps state from one call to the next, "
            f"which the file must take as an input. {error} Or export with format='saved_model'."
        ) from error
    warnings.warn(
        f"{reason} The file of this stateful model therefore takes as many steps at once as the "
        "model.",
        stacklevel=3,
    )
    return program


def _timed_inputs(model: keras.Model) -> list[keras.KerasTensor]:
    """Returns the inputs with time on axis 1, which are usually sequences of features or ids."""
    loops = [call for call in keras_api.calls_of(model) if isinstance(call.operation, Recurrence)]
    starts = [call.kwargs.get("initial_state") for call in loops]
    read = _inputs_read(model, keras.tree.flatten(starts))
    candidates = [x for x in model.inputs if len(x.shape) > 1 and id(x) in read]
    likely = [x for x in candidates if len(x.shape) > 2 or "float" not in x.dtype] or candidates
    if not likely:
        raise ExportError(
            f"No input of model {model.name!r} has a time axis, so there is nothing to stream. "
            "Give it inputs of shape (batch, time, ...), or export without `streaming`."
        )
    length = max(likely, key=lambda x: (len(x.shape), x.shape[1] or np.inf)).shape[1]
    return [x for x in likely if x.shape[1] == length]


def _inputs_read(model: keras.Model, skipped: list[Any]) -> set[int]:
    """Returns the ids of the inputs that the outputs depend on, other than through `skipped`."""
    ends = set(map(id, skipped))
    calls = calls_behind(model.outputs, lambda x: None if id(x) in ends else _reader(x))
    return {id(x) for call in calls for x in call.inputs} | set(map(id, model.outputs))


def _reader(tensor: keras.KerasTensor) -> keras_api.Call | None:
    """Returns the call that made `tensor`, or None if its values do not depend on the inputs."""
    call = keras_api.producer(tensor)
    layer = call and getattr(call.operation, "layer", call.operation)
    return None if isinstance(layer, Weight | TiedWeight | RepeatBatch) else call


def _input_behind(slot: Slot) -> keras.KerasTensor | None:
    """Returns the model input that is the slot's initial value, or None.

    Raises if the initial value is computed from an input, rather than being one.
    """
    calls = calls_behind(slot.start, _reader)
    inputs = [x for call in calls for x in call.inputs if keras_api.producer(x) is None]
    if inputs and not all(effective_row(call.operation).is_inert for call in calls):
        raise CannotStream(
            slot.layer,
            "its initial state is computed from an input. Make that state an input of the model, "
            "and export what computes it as a model of its own",
        )
    return next(iter(inputs), None)


def sequence_runner(program: StreamingProgram, runner: Runner) -> Runner:
    """Returns a runner that streams whole sequences.

    Between batches, it keeps the same states that Keras keeps.
    """
    kept: dict[Slot, np.ndarray] = {}

    def step(inputs: list[np.ndarray]) -> list[np.ndarray]:  # The file may take another batch size.
        results = [[y[:count] for y in runner(part)] for part, count in program.parts(inputs)]
        return list(map(np.concatenate, zip(*results, strict=True)))

    def run(sequences: list[np.ndarray]) -> list[np.ndarray]:
        starts = zip(program.slots, program.first_states(sequences), strict=True)
        states = [kept.get(slot, start) for slot, start in starts]
        steps = [outputs for _, outputs in program.stream(step, sequences, states)]
        ends = zip(program.slots, steps[-1][len(steps[-1]) - len(states) :], strict=True)
        kept.update((slot, state) for slot, state in ends if slot.lasts)
        return program.joined(steps)

    return run


def describe_states(program: StreamingProgram, draft: Draft) -> list[State]:
    count, states = len(program.slots), []
    ports = (own[len(own) - count :] for own in (draft.inputs, draft.outputs))
    starts = program.first_states()
    for slot, start, before, after in zip(program.slots, starts, *ports, strict=True):
        if len({(port.dtype, port.scale, port.zero_point) for port in (before, after)}) > 1:
            raise ExportError(
                f"A state of layer {slot.layer!r} enters the file as {before} and leaves it as "
                f"{after}. Drop the state if the cell does not read it, or pass integer_io=False."
            )
        shape = [before.shape[0] or 1, *slot.shape]
        states.append(State(before.name, after.name, np.broadcast_to(before.encode(start), shape)))
    lasting = {slot.layer for slot in program.slots if slot.lasts}
    layers = list(dict.fromkeys(s.layer for s in program.slots if s.layer not in lasting))
    if lasting and layers:
        warnings.warn(
            f"The model is stateful, but in Keras these layers start afresh with each batch: "
            f"{layers}. In the file they keep their state, as they do within one long sequence.",
            stacklevel=3,
        )
    return states
