"""Where TensorFlow may place an op."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


@functools.cache
def gpus() -> list[str]:
    """The names of those that TensorFlow can use."""
    return [f"GPU:{index}" for index in range(len(tf.config.get_visible_devices("GPU")))]


def may_be_on_gpu(x: tf.Tensor) -> bool:
    # A node with no device yet is placed after its graph is built.
    return bool(gpus()) and "CPU" not in x.device


class OnCpu:
    """Ops that stay on the CPU. Unpinned, one with a GPU kernel would go there with any tensor."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with tf.device("CPU"):
                return getattr(self._ops, name)(*args, **kwargs)

        return pinned
