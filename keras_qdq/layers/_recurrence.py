"""The layer that replaces a recurrent layer, and computes every gate in integers."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._saving import BaseLayer, serializable
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import current_hook
from keras_qdq.layers._links import Linked, Source, source_of
from keras_qdq.layers._loop import LoopStep


@serializable
class Entry(FakeQuant):
    """Holds the grid of an input of a loop's body. Values are rounded to it before the loop."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return tf.identity(inputs)

    def admit(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return super().call(tf.cast(x, tf.float32), training)


@dataclasses.dataclass(frozen=True)
class LoopOptions:
    """The options of a `Recurrence`. They are saved, so a new field needs a default.

    An option that Keras's `RNN` also has means the same as there.
    """

    go_backwards: bool = False
    return_sequences: bool = False
    return_state: bool = False
    stateful_batch: int | None = None
    """The batch size, if the layer is stateful."""
    repeats_output: bool = False
    """See `LoopStep`."""

    def returned(self, results: list[Any]) -> Any:
        """Picks what Keras's layer would return from the output and the states."""
        count = len(results) - self.repeats_output
        return tuple(results[:count]) if self.return_state else results[0]

    def output_spec(self, sequences: keras.KerasTensor, results: list[keras.KerasTensor]) -> Any:
        """Returns the layer's symbolic outputs, given the output and states of one time step."""
        heads = [sequences.shape[: 1 + self.return_sequences]]
        heads += [sequences.shape[:1]] * (len(results) - 1)
        pairs = zip(heads, results, strict=True)
        return self.returned([keras.KerasTensor((*head, *y.shape[1:])) for head, y in pairs])


@serializable
class Recurrence(keras_api.DeeplyTrainable, BaseLayer, Linked):
    """Runs `body` over the time steps of a sequence.

    `body` takes a frame and the states. It returns the output, the next states, and then each of
    its inputs after that input's `Entry` layer.
    """

    def __init__(
        self, body: keras.Model, options: LoopOptions, source_path: str, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.body, self.options = body, options
        count = len(body.inputs)
        output, *updated = map(source_of, body.outputs[:count])
        frame, *states = map(source_of, body.outputs[count:])
        for entry, source in zip(states, updated, strict=True):
            _unite(entry, source)
        grids: dict[str, Any] = {"frame": frame, "output": output, "states": states}
        same = "go_backwards", "return_sequences", "repeats_output"
        settings = {name: getattr(options, name) for name in same}
        self._step = LoopStep(path=source_path, body=body, **grids, **settings)
        variables = [
            keras.Variable(tf.zeros((size, *x.shape[1:])), trainable=False, name="rnn_state")
            for x in body.inputs[1 : count - options.repeats_output]
            if (size := options.stateful_batch)
        ]
        keras_api.set_untracked(self, states=variables)  # As in Keras, they are not saved.
        self._is_linked = False
        self.built = True

    @property
    def step(self) -> LoopStep:
        return dataclasses.replace(self._step, body=self.body)  # Export's copy has another body.

    @property
    def stateful(self) -> bool:
        return self.options.stateful_batch is not None

    def reset_state(self) -> None:
        for state in self.states:
            state.assign(tf.zeros(state.shape))

    reset_states = reset_state

    def output_source(self, site: int, index: int) -> Source | None:
        return [self.step.output, *self.step.states][index]

    def __call__(self, sequences: Any, initial_state: Any = None, **kwargs: Any) -> Any:
        if isinstance(sequences, keras.KerasTensor) and not self._is_linked:
            operands = [sequences, *(initial_state or ())]
            for entry, x in zip([self.step.frame, *self.step.states], operands, strict=False):
                _unite(entry, source_of(x))
            self._is_linked = True
        return super().__call__(sequences, initial_state=initial_state, **kwargs)

    def call(
        self,
        sequences: tf.Tensor,
        initial_state: list[tf.Tensor] | None = None,
        valid: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> Any:
        step, size = self.step, self.options.stateful_batch
        if size and sequences.shape[0] not in (None, size):
            raise ValueError(
                f"Layer {step.path!r} is stateful, so its batches must have {size} samples. "
                f"Received: {sequences.shape[0]}"
            )
        known = initial_state or list(map(tf.convert_to_tensor, self.states))
        sequences, *states = self.admitted(sequences, known, training)
        y, *states = current_hook().loop(step, sequences, valid, states, bool(training))
        for variable, state in zip(self.states, states, strict=False):
            variable.assign(state)
        return self.options.returned([y, *states])

    def admitted(
        self, sequences: tf.Tensor, states: list[tf.Tensor], training: bool | None = None
    ) -> list[tf.Tensor]:
        """Rounds the sequences and all states to their grids. Missing states start from zero."""
        zeros = [tf.zeros((1, *x.shape[1:])) for x in self.body.inputs[1 + len(states) :]]
        entries: list[Any] = [self.step.frame, *self.step.states]
        pairs = zip(entries, [sequences, *states, *zeros], strict=True)
        return [x if entry is None else entry.quantizer.admit(x, training) for entry, x in pairs]

    def compute_output_spec(self, sequences: keras.KerasTensor, *_: Any, **__: Any) -> Any:
        return self.options.output_spec(sequences, self.body.outputs[: len(self.body.inputs)])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # The rewrite attaches the mask that the source layer would give.

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "body": keras.saving.serialize_keras_object(self.body),
            "options": dataclasses.asdict(self.options),
            "source_path": self.step.path,
        }

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any], version: int) -> dict[str, Any]:
        body = keras.saving.deserialize_keras_object(config["body"])
        return config | {"body": body, "options": LoopOptions(**config["options"])}


def _unite(entry: Any, source: Any) -> None:
    """Gives an entry and its source one grid. In a cut of the model, the source may be missing."""
    if entry and source and source.last.asked_format == entry.last.asked_format:
        source.quantizer.share_with(entry.quantizer)
