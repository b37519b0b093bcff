"""Where TensorFlow may place an op."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


@functools.cache
def gpus() -> list[str]:
    """Returns the names of the GPUs that TensorFlow can use."""
    return [f"GPU:{index}" for index in range(len(tf.config.get_visible_devices("GPU")))]


def may_be_on_gpu(x: tf.Tensor) -> bool:
    # A node with no device yet is placed after its graph is built.
    return bool(gpus()) and "CPU" not in x.device


class OnCpu:
    """Pins ops to the CPU. Otherwise TensorFlow would place any op with a GPU kernel on the GPU."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with tf.device("CPU"):
                return getattr(self._ops, name)(*args, **kwargs)

        return pinned
