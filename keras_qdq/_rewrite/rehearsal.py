"""Runs a layer in a scratch graph, to see what its symbolic call does not show."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api, tf_api
from keras_qdq._rewrite.graph import substitute, tensors_and_masks, tensors_in


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    stand_ins: list[tuple[keras.KerasTensor, tf.Tensor]]
    """Each symbolic argument and mask, with the placeholder that stood for it."""
    outputs: Any
    next_mode: bool | None
    """The `training` that Keras would give to the layer that is called next."""

    variables: list[keras.Variable]
    """The variables that the layer read."""

    def symbol_for(self, tensor: Any) -> keras.KerasTensor | None:
        return next((x for x, stand_in in self.stand_ins if stand_in is tensor), None)

    def reaches(
        self,
        x: keras.KerasTensor,
        is_goal: Callable[[tf.Operation, tf.Tensor], bool],
        passes: Callable[[tf.Operation], bool],
    ) -> bool:
        """Whether `x` reaches an op that `is_goal` accepts, through ops that `passes` accepts."""
        pending = [stand_in for symbol, stand_in in self.stand_ins if symbol is x]
        seen = set()
        while pending:
            tensor = pending.pop()
            for op in tensor.consumers():
                if is_goal(op, tensor):
                    return True
                if op not in seen and passes(op):
                    seen.add(op)
                    pending += op.outputs
        return False


class ReadDetector(keras.StatelessScope):
    """Keeps all variables unchanged, and notes which are read."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.read: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Any:
        self.read[id(variable)] = variable
        return super().get_current_value(variable)


def rehearse(
    operation: keras.Operation, args: Any, kwargs: dict[str, Any], training: bool = False
) -> Rehearsal | None:
    """Runs a layer on placeholders, changing no variable. Returns None if the layer fails."""
    try:
        return run_on_placeholders(operation, args, kwargs, training)
    except Exception:  # A user's code may need real values.
        return None


def run_on_placeholders(
    operation: keras.Operation, args: Any, kwargs: dict[str, Any], training: bool = False
) -> Rehearsal:
    """Does what `rehearse` does, but lets the layer's errors through."""
    symbols = {id(x): x for x in tensors_and_masks(args, kwargs)}
    with (
        ReadDetector() as detector,
        tf_api.scratch_graph(),
        keras_api.within_a_call(training) as read_mode,
    ):
        made = {key: tf.compat.v1.placeholder(x.dtype, x.shape) for key, x in symbols.items()}
        for x in tensors_in((args, kwargs)):
            keras_api.set_mask(made[id(x)], made.get(id(keras_api.get_mask(x))))
        args, kwargs = substitute((args, kwargs), lambda x: made[id(x)])
        outputs = operation(*args, **kwargs)
        stand_ins = [(symbols[key], stand_in) for key, stand_in in made.items()]
        return Rehearsal(stand_ins, outputs, read_mode(), [*detector.read.values()])
