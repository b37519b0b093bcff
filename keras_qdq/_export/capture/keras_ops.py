"""What stock layers call when they compute in float, where its trace would be hard to import.

TensorFlow traces a convolution or a loop as a different tangle of ops for each setting.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._export.capture.linear import convolve_floats
from keras_qdq._export.capture.recording import RecordedTrace
from keras_qdq._graph import Builder, Value
from keras_qdq._internals import keras_api
from keras_qdq._targets.rules.convolutions import channels_first, channels_last
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._loop import LoopStep
from keras_qdq.layers._probe import current_probe


@contextlib.contextmanager
def recording(trace: RecordedTrace, model: keras.Model) -> Iterator[None]:
    """Meanwhile, these functions record nodes. `model` must be export's own copy."""

    def convolution(
        op: str,
        inputs: Any,
        kernel: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Any = 1,
        output_padding: Any = None,
    ) -> tf.Tensor:
        is_first = (data_format or keras.config.image_data_format()) == "channels_first"

        def build(b: Builder, x: Value, kernel: Value) -> Value:
            x = channels_last(b, x) if is_first else x
            y = convolve_floats(b, op, x, kernel, strides, dilation_rate, padding, output_padding)
            return channels_first(b, y) if is_first else y

        return trace.record(build, inputs, kernel)

    def separable_conv(inputs: Any, depthwise: Any, pointwise: Any, **options: Any) -> tf.Tensor:
        y = convolution("depthwise", inputs, depthwise, **options)
        return convolution("conv", y, pointwise, data_format=options.get("data_format"))

    def gelu(x: Any, approximate: bool = True) -> tf.Tensor:
        return trace.record(lambda b, x: b.gelu(x, approximate=approximate), x)

    def take(x: Any, indices: Any, axis: int) -> tf.Tensor:
        return trace.record(lambda b, *inputs: b.gather(*inputs, axis=axis, wraps=True), x, indices)

    functions: dict[str, Any] = {
        "conv": functools.partial(convolution, "conv"),
        "depthwise_conv": functools.partial(convolution, "depthwise"),
        "conv_transpose": functools.partial(convolution, "transposed"),
        "separable_conv": separable_conv,
        "gelu": gelu,
        "hard_silu": lambda x: trace.record(lambda b, x: b.hard_silu(x), x),
        "take": take,
    }
    rnns = [rnn for rnn in layers_of(model, keras.layers.RNN) if not rnn.unroll]
    for rnn in rnns:
        vars(rnn)["inner_loop"] = functools.partial(_loop, rnn)
    try:
        with keras_api.replacing_ops_in_layers(functions, trace.is_current):
            yield
    finally:
        for rnn in rnns:
            del vars(rnn)["inner_loop"]


def _loop(
    rnn: keras.layers.RNN, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """Stands in for `RNN.inner_loop`. Returns the last output, all outputs, and the states."""
    states, mask = keras.tree.flatten(initial_state), keras.tree.flatten(mask)[0]
    count, repeats_output = len(states), mask is not None and not rnn.zero_output_for_mask

    def body(inputs: list[tf.Tensor], training: bool) -> list[tf.Tensor]:
        given = keras.tree.pack_sequence_as(initial_state, inputs[1 : 1 + count])
        y, updated = rnn.cell(inputs[0], given)
        return [y, *keras.tree.flatten(updated), y]

    if repeats_output:
        states.append(tf.zeros([1, *body([sequences[:, 0], *states], False)[0].shape[1:]]))
    step = LoopStep(
        path=rnn.name,
        body=body,
        frame=None,
        output=None,  # type: ignore[arg-type]
        states=[None] * len(states),  # type: ignore[list-item]
        go_backwards=rnn.go_backwards,
        return_sequences=rnn.return_sequences,
        repeats_output=repeats_output,
    )
    valid = None if mask is None else tf.cast(mask, tf.bool)
    y, *states = current_probe().loop(step, sequences, valid, states, training)
    return y, y, keras.tree.pack_sequence_as(initial_state, states[:count])
