"""Everything that keras_qdq needs from TensorFlow and that TensorFlow does not make public."""

import inspect
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf
from tensorflow.python.saved_model import save_context

_Function = TypeVar("_Function", bound=Callable[..., object])


def in_xla() -> bool:
    """Whether XLA will compile the graph that is being built."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_export() -> bool:
    """Whether the graph that is being built is bound for a file."""
    if save_context.in_save_context():
        return True
    # Keras traces its endpoints before TensorFlow's save context opens, and sets no flag.
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("keras.src.export"):
            return True
        frame = frame.f_back
    return False


def needs_gradient(op: tf.Operation, *inputs: int) -> bool:
    """Inside a gradient function: whether anyone asked for the gradient of one of these inputs."""
    unwanted = getattr(op, "skip_input_indices", None) or ()
    return any(index not in unwanted for index in inputs)


def without_autograph(function: _Function) -> _Function:
    """Spares `function` and its callees AutoGraph's rewriting, which is slow to trace.

    Unlike `tf.autograph.experimental.do_not_convert`, this adds nothing to an eager call.
    """
    function.__dict__["autograph_info__"] = None
    return function
