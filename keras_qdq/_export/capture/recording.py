"""Records nodes as placeholders in a TensorFlow graph, and builds the nodes of linear layers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._export.program import Origins
from keras_qdq._export.result import ExportError
from keras_qdq._graph import Builder, Origin, Type, Value, constant, graph_input, shapes
from keras_qdq._graph.graph import nodes_behind
from keras_qdq._internals import keras_api
from keras_qdq._targets.rules.convolutions import channels_first, channels_last
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._hook import current_hook
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._loop import LoopStep


def _uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None) -> tf.Tensor:
    return tf.random.uniform(shape, minval, maxval, dtype or "float32")


def _normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None) -> tf.Tensor:
    return tf.random.normal(shape, mean, stddev, dtype or "float32")


def _randint(shape: Any, minval: Any, maxval: Any, dtype: Any = "int32") -> tf.Tensor:
    return tf.cast(tf.floor(_uniform(shape, float(minval), float(maxval))), dtype)


def _categorical(logits: Any, num_samples: int, dtype: Any = "int64") -> tf.Tensor:
    return tf.cast(tf.random.categorical(logits, num_samples), dtype)


_DRAWS = {own.__name__[1:]: own for own in (_uniform, _normal, _randint, _categorical)}
"""Replacements for Keras's random functions, which keep a generator's state in a variable.

In a file, the runtime's random op keeps the state instead.
"""


class Recording(NamedTuple):
    build: Callable[..., Any]
    """A function from a builder and a value for each input to a value for each result."""
    inputs: Sequence[tf.Tensor]
    results: list[tf.Tensor]


def type_of(x: tf.Tensor) -> Type:
    """Returns the type of `x` in the graph.

    A tensor of unknown rank counts as a vector. Only islands and quantizers can read such a tensor.
    """
    dtype = "object" if x.dtype == tf.string else x.dtype.name
    return Type(dtype, (None,) if x.shape.rank is None else tuple(x.shape))


@dataclasses.dataclass
class RecordedTrace:
    """A TensorFlow graph in which some placeholders stand for recorded nodes."""

    graph: tf.Graph
    watcher: Origins
    variables: list[tf.Variable]
    inputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    outputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    origins: dict[tf.Operation, Origin] = dataclasses.field(default_factory=dict)
    recordings: dict[tf.Operation, Recording] = dataclasses.field(default_factory=dict)

    def is_current(self) -> bool:
        """Returns whether this thread's ops go into `graph` itself, and not into a nested graph."""
        return tf.compat.v1.get_default_graph() is self.graph

    def record(self, build: Callable[..., Any], *inputs: Any, like: Any = None) -> Any:
        """Returns a placeholder for each value that `build` makes, in the same structure.

        To find the types of those values, `build` is called once immediately, unless `like` gives
        tensors of the same types.
        """
        if not self.is_current():
            raise ExportError(
                f"Layer {self.watcher.current.layer!r} has a quantizer inside a `tf.cond`, a "
                "`tf.while_loop` or a `tf.function`. Call it outside, or export with "
                "format='saved_model'."
            )
        tensors = list(map(tf.convert_to_tensor, inputs))
        if like is None:
            like = build(Builder(Origin()), *(graph_input(type_of(x)) for x in tensors))
        flat = [like] if isinstance(like, Value) else tf.nest.flatten(like)
        results = [tf.compat.v1.placeholder(y.dtype, y.shape) for y in flat]
        self.recordings |= {y.op: Recording(build, tensors, results) for y in results}
        return results if isinstance(like, list) else results[0]

    def live_ops(self) -> set[tf.Operation]:
        """Returns the ops that the outputs depend on."""

        def inputs_of(op: tf.Operation) -> Sequence[tf.Tensor]:
            return self.recordings[op].inputs if op in self.recordings else op.inputs

        return set(nodes_behind(self.outputs, lambda x: x.op, inputs_of))


@contextlib.contextmanager
def recording_ops(trace: RecordedTrace, model: keras.Model) -> Iterator[None]:
    """Patches the functions that Keras's layers call, so that they record nodes.

    `model` must be export's copy. Importing a float convolution or a loop from the trace would be
    hard, since each combination of settings traces to different TensorFlow ops.
    """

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

    def is_in_float_layer() -> bool:
        return trace.is_current() and not trace.watcher.current.may_be_integer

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
        with (
            keras_api.replacing_ops_in_layers(functions, trace.is_current),
            keras_api.replacing_random_draws(_DRAWS, is_in_float_layer),
        ):
            yield
    finally:
        for rnn in rnns:
            del vars(rnn)["inner_loop"]


def _loop(
    rnn: keras.layers.RNN, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """Replaces `RNN.inner_loop`. Returns the last output, all outputs, and the states."""
    states, mask = keras.tree.flatten(initial_state), keras.tree.flatten(mask)[0]
    count, repeats_output = len(states), mask is not None and not rnn.zero_output_for_mask

    def body(inputs: list[tf.Tensor], training: bool) -> list[tf.Tensor]:
        given = keras.tree.pack_sequence_as(initial_state, inputs[1 : 1 + count])
        y, updated = rnn.cell(inputs[0], given)
        return [y, *keras.tree.flatten(updated), y]

    if repeats_output:
        states.append(tf.zeros([1, *body([sequences[:, 0], *states], False)[0].shape[1:]]))
    grids: dict[str, Any] = {"frame": None, "output": None, "states": [None] * len(states)}
    options = {name: getattr(rnn, name) for name in ("go_backwards", "return_sequences")}
    step = LoopStep(path=rnn.name, body=body, repeats_output=repeats_output, **grids, **options)
    valid = None if mask is None else tf.cast(mask, tf.bool)
    y, *states = current_hook().loop(step, sequences, valid, states, training)
    return y, y, keras.tree.pack_sequence_as(initial_state, states[:count])


def builder_of(
    step: LinearStep,
    kernel: Any,
    bias: np.ndarray | None,
    packed_bits: int | None,
    attrs: dict[str, Any],
) -> Callable[[Builder, Value], Value]:
    """Returns a function that builds the node of a linear layer call.

    `kernel` and `bias` are the results of `LinearStep.deployed`.
    """
    op, layer = step.device_product(), step.layer
    codes, grid = getattr(kernel, "codes", kernel), getattr(kernel, "grid", None)
    if op != "scaling":
        codes, grid = np.moveaxis(codes, -1, 0), grid and grid.along(0)
    shape = (len(codes), -1) if op == "dense" else codes.shape
    size = codes.size // len(codes)
    missing = -size % ((grid and grid.format.group_size) or 1)
    if grid and grid.format.group_size:  # Pad the last group, since LiteRT needs whole groups.
        codes = codes.reshape(len(codes), size)
        codes = np.hstack([codes, grid.zero_point[:, [-1] * missing]]) if missing else codes
    else:
        codes = codes.reshape(shape)
    weights = constant(codes, grid, role="kernel", packed_bits=packed_bits)
    offsets = constant(np.float32(np.zeros(step.channels) if bias is None else bias), role="bias")

    def build(b: Builder, x: Value) -> Value:
        if op in ("dense", "scaling"):
            return b.op(op, x, weights, offsets, **attrs)
        own = weights
        if own.shape != shape:  # Neither LiteRT nor ONNX has scales per group in a convolution.
            own = b.reshape(b.index(b.dequantize(own), 1, np.s_[:size]), shape)
        extra = getattr(layer, "output_padding", None)
        geometry = layer.strides, layer.dilation_rate, layer.padding, extra
        return _convolve(b, op, [x, own, offsets], geometry, **attrs)

    return build


def convolve_floats(b: Builder, op: str, x: Value, kernel: Value, *geometry: Any) -> Value:
    """Builds a float convolution from a kernel in Keras's layout.

    `geometry` is the strides, the dilations, the padding and the output padding.
    """
    if op == "depthwise":
        kernel = b.reshape(kernel, [*kernel.shape[:-2], -1])
    outputs = kernel.rank - (2 if op == "transposed" else 1)
    kernel = b.transpose(kernel, axes=(outputs, *(n for n in range(kernel.rank) if n != outputs)))
    bias = constant(np.zeros(kernel.shape[:1], np.float32), role="bias")
    return _convolve(b, op, [x, kernel, bias], geometry)


def _convolve(b: Builder, op: str, inputs: list[Value], geometry: Any, **attrs: Any) -> Value:
    """Builds a convolution of a channels-last image with a kernel whose output axis is first."""
    (x, kernel, bias), (strides, dilations, padding, output_padding) = inputs, geometry
    rank = x.rank - 2
    strides, dilations = (tuple(np.broadcast_to(v, rank).tolist()) for v in (strides, dilations))
    attrs |= {"window": kernel.shape[1 : 1 + rank], "strides": strides, "dilations": dilations}
    attrs["padding"] = "same" if padding == "same" else ((0, 0),) * rank
    if op == "depthwise":
        columns = b.transpose(b.reshape(kernel, [kernel.shape[0], -1]), axes=(1, 0))
        kernel = b.rearranged(b.reshape(columns, [1, *attrs["window"], -1]))
    if op == "transposed":
        extras = np.broadcast_to(output_padding, rank).tolist()
        rows = zip(shapes.reaches(**attrs), strides, extras, strict=True)
        attrs["crops"] = tuple(_crops(*row, padding == "same") for row in rows)
    return b.op(op, x, kernel, bias, **attrs)


def _crops(reach: int, stride: int, extra: int | None, is_same: bool) -> Sequence[int]:
    """Returns how much to crop from each end of a full transposed convolution for Keras's size."""
    if extra is None:
        size_from_one = stride if is_same else max(reach, stride)
    else:
        size_from_one = (reach % 2 if is_same else reach) + extra
    before = max(reach - size_from_one, 0) // 2 * is_same
    return before, reach - size_from_one - before
