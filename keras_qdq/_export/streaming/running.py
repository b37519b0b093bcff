"""A file of one time step, run as firmware would run it."""

import warnings

import numpy as np

from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.result import ExportError, Port, State
from keras_qdq._export.streaming.program import StreamingProgram, forgetful_layers


class SequenceRunner:
    """Streams whole sequences. Between two batches it keeps the states that Keras keeps."""

    def __init__(self, program: StreamingProgram, runner: Runner) -> None:
        self._program, self._runner = program, runner
        self._states: list[np.ndarray] = []

    def __call__(self, sequences: list[np.ndarray]) -> list[np.ndarray]:
        program, states = self._program, self._program.first_states(sequences)
        for n, old in enumerate(self._states):
            states[n] = old if program.slots[n].lasts else states[n]
        steps = [outputs for _, outputs in program.stream(self.step, sequences, states)]
        self._states = steps[-1][len(steps[-1]) - len(states) :]
        return program.joined(steps)

    def step(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """For a batch of any size, whatever that of the file."""
        return self._program.in_batches(self._runner, inputs)


def describe_states(program: StreamingProgram, draft: Draft) -> list[State]:
    count, states = len(program.slots), []
    ports = (own[len(own) - count :] for own in (draft.inputs, draft.outputs))
    starts = program.first_states()
    for slot, start, before, after in zip(program.slots, starts, *ports, strict=True):
        if _grid(before) != _grid(after):
            raise ExportError(
                f"A state of layer {slot.layer!r} enters the file as {before} and leaves it as "
                f"{after}. Drop the state if the cell does not read it, or pass integer_io=False."
            )
        shape = [before.shape[0] or 1, *slot.shape]
        states.append(State(before.name, after.name, np.broadcast_to(before.encode(start), shape)))
    if layers := forgetful_layers(program.slots):
        warnings.warn(
            f"The model is stateful, but in Keras these layers start afresh with each batch: "
            f"{layers}. In the file they keep their state, as they do within one long sequence.",
            stacklevel=3,
        )
    return states


def _grid(port: Port) -> tuple[str, float | None, int | None]:
    return port.dtype, port.scale, port.zero_point
